"""LeRobot data sets made with pyarrow and av alone. A frame's brightness tells its step."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS, TOP = 10, "observation.images.top"
DATA = {
    2: "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    3: "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
}
VIDEOS = {
    2: "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    3: "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def brightness(steps):
    return 16 + np.asarray(steps) % 28 * 8


def shown_steps(images):
    """The steps that these frames were made for, modulo 28."""
    return np.rint((images.mean((1, 2, 3)) - 16) / 8).astype(int).tolist()


def write_video(file, steps, size=(32, 48)):
    """With keyframes far apart, and frames that are stored out of order."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as video:
        stream = video.add_stream("libx264", FPS, options={"g": "12", "bf": "2", "crf": "10"})
        stream.codec_context.height, stream.codec_context.width = size
        for level in brightness(steps):
            frame = av.VideoFrame.from_ndarray(np.full((*size, 3), level, np.uint8), "rgb24")
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


def write_table(file, columns, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), file, **options)


def change_info(folder, **changes):
    file = folder / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write(folder, lengths, version=3, *, columns=None, per_file=2, gap=0, size=(32, 48)):
    """Step i has the state [i, -i] and the action [i, 1]. `gap` frames lie before each clip.

    `columns` adds or replaces features, or removes those that are None.
    """
    starts, steps = np.cumsum([0, *lengths]), np.arange(sum(lengths))
    episode = np.repeat(np.arange(len(lengths)), lengths)
    table = {
        "observation.state": np.float32([steps, -steps]).T.tolist(),
        "action": np.float32([steps, steps * 0 + 1]).T.tolist(),
        "timestamp": np.float32((steps - starts[episode]) / FPS),
        "frame_index": steps - starts[episode],
        "episode_index": episode,
        "index": steps,
        "task_index": episode % 2,
        TOP: "video",
    } | (columns or {})
    kinds = {key: kind for key, kind in table.items() if isinstance(kind, str)}
    table = pa.table({key: it for key, it in table.items() if it is not None and key not in kinds})
    features = {key: {"dtype": kind} for key, kind in kinds.items()} | {
        it.name: {"dtype": "image" if pa.types.is_struct(it.type) else "float32"}
        for it in table.schema
    }
    rows = [{"episode_index": at, "length": length} for at, length in enumerate(lengths)]
    for group in ["data", *(f"videos/{key}" for key in kinds)]:
        # Videos are divided among files otherwise than rows are.
        each = 1 if version == 2 else per_file + (group != "data")
        for number, first in enumerate(range(0, len(lengths), each)):
            own, frames = range(first, min(first + each, len(lengths))), []
            place = {"chunk_index": number // 2, "file_index": number % 2}
            for at in own:
                frames += [0] * gap
                rows[at] |= {f"{group}/{key}": index for key, index in place.items()}
                rows[at][f"{group}/from_timestamp"] = len(frames) / FPS
                frames += range(starts[at], starts[at + 1])
            place |= {"episode_chunk": number // 2, "episode_index": number, "video_key": group[7:]}
            if group == "data":
                part = table[starts[own[0]] : starts[own[-1] + 1]]
                write_table(folder / DATA[version].format(**place), part, row_group_size=5)
            else:
                write_video(folder / VIDEOS[version].format(**place), frames, size)
    tasks = [{"task_index": 0, "task": "Push."}, {"task_index": 1, "task": "Zieh, bitte schön."}]
    (folder / "meta").mkdir()
    for name, place, lines in [("episodes", "/chunk-000/file-000", rows), ("tasks", "", tasks)]:
        if version == 2:
            (folder / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        else:
            write_table(folder / f"meta/{name}{place}.parquet", pa.Table.from_pylist(lines))
    info = {
        "codebase_version": {2: "v2.1", 3: "v3.0"}[version],
        "fps": FPS,
        "chunks_size": 2,
        "total_episodes": len(lengths),
        "data_path": DATA[version],
        "video_path": VIDEOS[version],
        "features": features,
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder
