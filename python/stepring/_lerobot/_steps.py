"""A data set as one flat mapping, with a row for each step and a flag at each episode's end."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from .._errors import FormatError
from .._extras import require
from .._trees import DataSet
from ._columns import column, tasks
from ._folder import Folder, quoted, reading
from ._names import FLAGS, keys_of
from ._stream import Stream


def steps_of(path: Path) -> DataSet:
    folder = Folder(path)
    cameras = [name for name, it in folder.features.items() if it["dtype"] in ("image", "video")]
    with reading(folder.info_file):
        found = {name: column(folder, name) for name in folder.features if name not in cameras}
        if cameras:
            require("av", "lerobot")
            from ._cameras import camera

            found |= {name: camera(folder, name) for name in cameras}
    keys = keys_of(found, cameras)
    streams = {name: it for name, it in found.items() if isinstance(it, Stream)}
    for name in found.keys() - streams.keys():
        if keys[name].partition("/")[0] in ("obs", "action") and name not in cameras:
            raise FormatError(f"{quoted(name)} in {quoted(path)} cannot be loaded: {found[name]}")
    left_out = [f"{quoted(name)} ({it})" for name, it in found.items() if isinstance(it, str)]

    own: dict[str, Any] = {key: _take_flag(folder, streams, FLAGS[key]) for key in FLAGS}
    last = folder.starts[1:] - 1
    own["truncated"][last] |= ~own["terminated"][last]
    if folder.tasks and "task_index" in streams:
        own["task"] = tasks(folder, streams["task_index"])
    arrays = {
        (f"info/{keys[name]}" if keys[name].partition("/")[0] in own else keys[name]): stream
        for name, stream in streams.items()
    } | own

    def close() -> None:
        for array in arrays.values():
            if isinstance(array, Stream):
                array.close()

    return DataSet(arrays, "lerobot", [*folder.left_out, *left_out], close)


def _take_flag(folder: Folder, streams: dict[str, Stream], names: tuple[str, ...]) -> Any:
    """A flag on the last steps of episodes. One that is set elsewhere too stays in `streams`.

    The metadata says where episodes end. PushT, for one, sets `next.done` on the last two steps.
    """
    flag, last = np.zeros(folder.starts[-1], bool), folder.starts[1:] - 1
    for name in names:
        stream = streams.get(name)
        if stream is not None and stream.dtype.kind != "U" and np.prod(stream.shape[1:]) == 1:
            values = stream[:].ravel() != 0
            stream.close()
            flag[last] = values[last]
            if np.array_equal(flag, values):
                del streams[name]
            break
    return flag
