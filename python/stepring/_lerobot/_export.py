"""Writing a data set of version 3. The native module passes in the steps, a few MB at a time."""

from __future__ import annotations

import collections
import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._batch import Batch
from ._features import Feature, features_of
from ._names import NUMBERING
from ._statistics import Statistics
from ._stream import Array

_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEOS = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
#: Sizes after which the next episode begins a new file, and the files in a folder, as in lerobot.
_DATA_MB, _VIDEO_MB, _CHUNK = 100, 200, 1000
_ROW_GROUP_BYTES = 8 << 20
_USUAL_FPS = 30
#: So many calls' steps may wait for one that tells the rate.
_MOST_WAITING = 8
#: What has pandas take the texts for the index of the frame of tasks, as lerobot expects.
_TASKS_FRAME = {
    "index_columns": ["task"],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": {}}
        for name, kind, dtype in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


class _Parquet:
    """A file that is being written, in row groups of a few MB."""

    def __init__(self, file: Path) -> None:
        self.nbytes, self._written, self._file = 0, 0, pa.OSFile(bytes(file), "w")
        self._tables: list[pa.Table] = []
        self._writer: pq.ParquetWriter | None = None

    def add(self, table: pa.Table) -> None:
        self._tables.append(table)
        self.nbytes += table.get_total_buffer_size()
        if self.nbytes - self._written > _ROW_GROUP_BYTES or len(self._tables) >= 256:
            self._flush()

    def finish(self) -> None:
        self._flush()
        self.close()

    def close(self) -> None:
        with contextlib.closing(self._file):
            if self._writer is not None:
                self._writer.close()

    def _flush(self) -> None:
        if self._tables:
            table, self._tables = pa.concat_tables(self._tables), []
            self._writer = self._writer or pq.ParquetWriter(self._file, table.schema)
            self._writer.write_table(table)
            self._written = self.nbytes


class Export:
    """Takes `append` for every step, then `finish` unless the export failed, and then `close`."""

    def __init__(self, folder: Path, schema: str, fps: int | None, video: bool) -> None:
        self._folder, self._fps = folder, fps
        self._features, self._is_numbered = features_of(schema, video)
        self._tasks: dict[str, int] = {}
        self._waiting: list[tuple[Batch, list[int]]] = []
        self._steps = self._episodes = 0
        self._totals = self._statistics()
        #: The open file of "data" and of each "videos/NAME", and how many each has finished.
        self._open: dict[str, Any] = {}
        self._finished: collections.Counter[str] = collections.Counter()
        self._listing = _Parquet(self._made("meta/episodes/chunk-000/file-000.parquet"))
        self._start_episode()

    def append(self, steps: Batch, ends: list[int]) -> None:
        """`ends` has the row after each step that is the last of its episode."""
        self._waiting.append((steps, ends))
        self._fps = self._fps or self._rate_of(steps)
        if self._fps or len(self._waiting) > _MOST_WAITING:
            self._write_waiting()

    def finish(self) -> None:
        self._write_waiting()
        for file in [*self._open.values(), self._listing]:
            file.finish()
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        file = _Parquet(self._made("meta/tasks.parquet"))
        with contextlib.closing(file):
            file.add(tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_FRAME)}))
            file.finish()
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "fps": self._fps,
            "total_episodes": self._episodes,
            "total_frames": self._steps,
            "total_tasks": len(self._tasks),
            "splits": {"train": f"0:{self._episodes}"},
            "chunks_size": _CHUNK,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "data_path": _DATA,
            "video_path": _VIDEOS if any(it.dtype == "video" for it in self._features) else None,
            "features": {it.name: it.description(self._fps or 0) for it in self._features},
        }
        totals = {name: statistics.result() for name, statistics in self._totals.items()}
        for name, contents in [("info", info), ("stats", totals)]:
            self._made(f"meta/{name}.json").write_text(json.dumps(contents, indent=4))

    def close(self) -> None:
        for file in [*self._open.values(), self._listing]:
            # Only after a failure is a file still open, and that failure is the one to report.
            with contextlib.suppress(Exception):
                file.close()

    def _rate_of(self, steps: Batch) -> int | None:
        """The rate of the LeRobot data set that the steps came from. A first step does not tell."""
        if not self._is_numbered:
            return _USUAL_FPS
        places = zip(steps["frame_index"], steps["timestamp"], strict=True)
        rates = (float(frame / time) for frame, time in places if frame > 0 and time > 0)
        return next((round(rate) for rate in rates if 1 <= rate <= 5000), None)

    def _write_waiting(self) -> None:
        fps = self._fps = self._fps or _USUAL_FPS
        while self._waiting:
            (steps, ends), start = self._waiting.pop(0), 0
            for stop in sorted({*ends, len(steps)}):
                self._add(steps, slice(start, stop), fps)
                if stop in ends:
                    self._end_episode(fps)
                start = stop

    def _statistics(self) -> dict[str, Statistics]:
        numeric = (it for it in self._features if it.dtype != "string")
        return {it.name: Statistics(it.dtype in ("image", "video")) for it in numeric}

    def _made(self, name: str) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def _place(self, group: str) -> dict[str, int]:
        chunk, file = divmod(self._finished[group], _CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def _start_episode(self) -> None:
        self._first_step, self._own_statistics = self._steps, self._statistics()
        self._own_tasks: dict[str, None] = {}

    def _add(self, steps: Batch, rows: slice, fps: int) -> None:
        count = rows.stop - rows.start
        has_task = "task" in steps and not isinstance(steps["task"], Batch)
        given = steps["task"][rows].tolist() if has_task else [""] * count
        tasks = [it.decode(errors="replace") if isinstance(it, bytes) else it for it in given]
        self._own_tasks |= dict.fromkeys(tasks)
        index = np.arange(self._steps, self._steps + count)
        numbering = (
            ((index - self._first_step) / fps).astype(np.float32),
            index - self._first_step,
            np.full(count, self._episodes),
            index,
            np.array([self._tasks.setdefault(task, len(self._tasks)) for task in tasks]),
        )
        made, columns = dict(zip(NUMBERING, numbering, strict=True)), {}
        for feature in self._features:
            values = made[feature.name] if feature.name in made else feature.values(steps, rows)
            if feature.name in self._totals:
                self._totals[feature.name].add(values)
                self._own_statistics[feature.name].add(values)
            if feature.dtype == "video":
                self._add_frames(feature, values, fps)
            else:
                columns[feature] = feature.cells(values)
        if "data" not in self._open:
            self._open["data"] = _Parquet(self._made(_DATA.format(**self._place("data"))))
        schema = pa.schema(feature.field(cells) for feature, cells in columns.items())
        self._open["data"].add(pa.table(list(columns.values()), schema=schema))
        self._steps += count

    def _add_frames(self, feature: Feature, images: Array, fps: int) -> None:
        from ._encoders import Video

        if (group := f"videos/{feature.name}") not in self._open:
            file = self._made(_VIDEOS.format(video_key=feature.name, **self._place(group)))
            self._open[group] = Video(file, feature.shape[0], feature.shape[1], fps)
        self._open[group].add(images)

    def _end_episode(self, fps: int) -> None:
        length = self._steps - self._first_step
        row: dict[str, Any] = {
            "episode_index": self._episodes,
            "tasks": list(self._own_tasks),
            "length": length,
            "dataset_from_index": self._first_step,
            "dataset_to_index": self._steps,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        for group, file in sorted(self._open.items()):
            row |= {f"{group}/{key}": index for key, index in self._place(group).items()}
            if group != "data":
                row[f"{group}/from_timestamp"] = (file.frames - length) / fps
                row[f"{group}/to_timestamp"] = file.frames / fps
            if file.nbytes > (_DATA_MB if group == "data" else _VIDEO_MB) * 2**20:
                file.finish()
                del self._open[group]
                self._finished[group] += 1
        for name, statistics in self._own_statistics.items():
            row |= {f"stats/{name}/{key}": it for key, it in statistics.result().items()}
        self._listing.add(pa.Table.from_pylist([row]))
        self._episodes += 1
        self._start_episode()
