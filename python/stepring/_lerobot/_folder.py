"""A data set's metadata: its features, its tasks, and where each episode's rows and frames are."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._errors import Error, FormatError

#: A place in a template of paths. `str.format` would also look up attributes, at any width.
_PLACE = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")


def quoted(name: object) -> str:
    return json.dumps(str(name), ensure_ascii=False)


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Makes a FormatError that names `file` of whatever its contents cause."""
    try:
        yield
    except (Error, ImportError, MemoryError):
        raise
    except KeyError as error:
        raise FormatError(f"{quoted(file)} lacks {error}") from error
    except Exception as error:
        raise FormatError(f"{quoted(file)} cannot be read: {error}") from error


def open_parquet(file: Path) -> pq.ParquetFile:
    """With these options a column is read page by page, however large its row group is."""
    return pq.ParquetFile(pa.OSFile(bytes(file)), buffer_size=1 << 20, pre_buffer=False)


@dataclasses.dataclass
class Episode:
    index: int
    length: int
    file: Path
    #: For each camera, its video and the second of it at which the episode starts.
    clips: dict[str, tuple[Path, float]]
    #: Where its rows start in `file`.
    first_row: int = 0


class Folder:
    """Raises FormatError unless every file is there, and every episode has its rows."""

    def __init__(self, path: Path) -> None:
        self.path, self.info_file = path.absolute(), path.absolute() / "meta" / "info.json"
        self.left_out: list[str] = []
        self._files: dict[str, Path] = {}
        with reading(self.info_file):
            self._info = info = json.loads(self.info_file.read_bytes())
            version, storage = str(info["codebase_version"]), info.get("storage_format")
            if not re.match(r"v?[23]\b", version) or storage not in (None, "lerobot"):
                kind = f"version {quoted(version)}" if storage is None else quoted(storage)
                raise FormatError(
                    f"{quoted(path)} is a LeRobot data set of {kind}, which is not read; convert "
                    "it with lerobot to version 3 in Parquet"
                )
            self.fps = float(info["fps"])
            if not 0 < self.fps < math.inf:
                raise ValueError(f"its fps is {self.fps}")
            self.features: dict[str, dict[str, Any]] = dict(info["features"])
            self.videos = [name for name, it in self.features.items() if it["dtype"] == "video"]
            is_old = version.lstrip("v").startswith("2")
            episodes = list(self._own_files() if is_old else self._shared_files())
            self.tasks = self._old_tasks() if is_old else self._tasks()
            if len(episodes) < info.get("total_episodes", 0):
                raise FormatError(
                    f"{quoted(self.info_file)} counts {info['total_episodes']} episodes, and the "
                    f"files beside it list {len(episodes)}; copy or download the data set again"
                )
        self.episodes = sorted((it for it in episodes if it.length), key=lambda it: it.index)
        if not self.episodes:
            raise FormatError(f"{quoted(path)} has no episodes; record one, and call finalize()")
        self._find_rows(is_old)
        with reading(file := self.episodes[0].file), open_parquet(file) as parquet:
            self.columns: list[str] = parquet.schema_arrow.names
        unlisted = (name for name in self.columns if name not in self.features)
        self.left_out += [f"{quoted(name)} (the metadata lacks it)" for name in unlisted]
        #: The step at which each episode starts, and then the number of steps.
        self.starts = np.cumsum([0, *(episode.length for episode in self.episodes)])

    def file(self, name: str, named_in: Path) -> Path:
        """A file inside the folder. Links are followed, since Hugging Face's cache is all links."""
        if name not in self._files:
            file = self.path / name
            if ".." in PurePosixPath(name).parts or not file.is_relative_to(self.path):
                raise FormatError(
                    f"{quoted(named_in)} names {quoted(name)}, which leads outside the data set's "
                    "folder; move that file inside, and correct the path"
                )
            if not file.is_file():
                raise FormatError(f"{quoted(file)} is missing; copy or download it again")
            self._files[name] = file
        return self._files[name]

    def episodes_from(self, step: int) -> Iterator[tuple[Episode, int]]:
        """Each episode from the one that holds `step`, with how many of its steps lie before."""
        for at in range(int(self.starts.searchsorted(step, "right")) - 1, len(self.episodes)):
            yield self.episodes[at], max(0, step - int(self.starts[at]))

    def _templated(self, template: str, **values: object) -> Path:
        name = _PLACE.sub(lambda it: format(values[it[1]], it[2] or ""), self._info[template])
        return self.file(name, self.info_file)

    def _lines(self, name: str, *keys: str) -> list[tuple[Any, ...]]:
        file = self.file(name, self.info_file)
        with reading(file), file.open("rb") as lines:
            rows = (json.loads(line) for line in lines if line.strip())
            return [tuple(row[key] for key in keys) for row in rows]

    def _own_files(self) -> Iterator[Episode]:
        """In version 2, an episode has a Parquet file and videos of its own."""
        for index, length in self._lines("meta/episodes.jsonl", "episode_index", "length"):
            place = {"episode_chunk": index // self._info["chunks_size"], "episode_index": index}
            clips = {
                key: (self._templated("video_path", video_key=key, **place), 0.0)
                for key in self.videos
            }
            yield Episode(index, int(length), self._templated("data_path", **place), clips)

    def _shared_files(self) -> Iterator[Episode]:
        """In version 3, episodes follow each other in a few large files."""

        def place(row: dict[str, Any], group: str) -> dict[str, Any]:
            return {key: int(row[f"{group}/{key}"]) for key in ("chunk_index", "file_index")}

        for file in sorted(self.path.glob("meta/episodes/*/*.parquet")):
            file = self.file(str(file), self.info_file)
            with reading(file), open_parquet(file) as parquet:
                names = [it for it in parquet.schema_arrow.names if not it.startswith("stats/")]
                for row in parquet.read(names, use_threads=False).to_pylist():
                    clips = {
                        key: (
                            self._templated(
                                "video_path", video_key=key, **place(row, f"videos/{key}")
                            ),
                            float(row[f"videos/{key}/from_timestamp"]),
                        )
                        for key in self.videos
                    }
                    data = self._templated("data_path", **place(row, "data"))
                    yield Episode(int(row["episode_index"]), int(row["length"]), data, clips)

    def _old_tasks(self) -> dict[int, str]:
        tasks = self._lines("meta/tasks.jsonl", "task_index", "task")
        return {index: str(task) for index, task in tasks}

    def _tasks(self) -> dict[int, str]:
        if not self._info.get("total_tasks", 1):
            return {}
        file = self.file("meta/tasks.parquet", self.info_file)
        with reading(file), open_parquet(file) as parquet:
            columns = parquet.read(use_threads=False).to_pydict()
            # The texts are the index of a pandas frame, which had no name at first.
            texts = columns["task" if "task" in columns else "__index_level_0__"]
            return dict(zip(columns["task_index"], map(str, texts), strict=True))

    def _find_rows(self, has_own_files: bool) -> None:
        found: dict[int, tuple[Path, int, int]] = {}
        for file, episode in {it.file: it for it in self.episodes}.items():
            with reading(file), open_parquet(file) as parquet:
                if has_own_files:
                    found[episode.index] = file, 0, parquet.metadata.num_rows
                    continue
                table = parquet.read(["episode_index"], use_threads=False)
                indices = table["episode_index"].to_numpy()
                starts = np.flatnonzero(np.diff(indices, prepend=indices[:1] - 1))
                for start, length in zip(starts, np.diff(starts, append=len(indices)), strict=True):
                    if (index := int(indices[start])) in found:
                        raise ValueError(f"episode {index} has rows in two places")
                    found[index] = file, int(start), int(length)
        for episode in self.episodes:
            episode.file, episode.first_row, rows = found.pop(episode.index, (episode.file, 0, 0))
            if rows != episode.length:
                raise FormatError(
                    f"{quoted(episode.file)} has {rows} rows of episode {episode.index}, whose "
                    f"length in the metadata is {episode.length}"
                )
        if found:
            self.left_out.append(f'"data" of {len(found)} episodes (the metadata lacks them)')
