"""What `imitation` saves with Hugging Face's `datasets`: Arrow tables with a row for an episode."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ._errors import FormatError
from ._extras import require
from ._trees import DataSet


def read(folder: Path) -> DataSet | None:
    info, state = folder / "dataset_info.json", folder / "state.json"
    if not (info.is_file() and state.is_file()):
        return None
    if not {"obs", "acts", "terminal"} <= set(json.loads(info.read_bytes()).get("features", ())):
        return None
    arrow = require("pyarrow", "lerobot")
    episodes: list[dict[str, Any]] = []
    for entry in json.loads(state.read_bytes())["_data_files"]:
        name = entry["filename"]
        if Path(name).name != name:
            raise FormatError(f"{str(state)!r} names {name!r}, which is not in its folder")
        table = arrow.ipc.open_stream(arrow.memory_map(str(folder / name))).read_all()
        for row in range(table.num_rows):
            episodes.append({key: _values(key, table[key][row]) for key in table.column_names})
    return DataSet(episodes or {}, "imitation")


def _values(key: str, cell: Any) -> Any:
    """One episode's part of a column. Numbers stay in the file's map."""
    if key == "infos":
        # jsonpickle writes an object as a dict of instructions, which are never followed.
        def inert(members: dict[str, Any]) -> Any:
            return None if any(name.startswith("py/") for name in members) else members

        return [json.loads(text, object_hook=inert) or {} for text in cell.as_py()]
    values: Any = getattr(cell, "values", None)
    if not hasattr(values, "to_numpy"):
        return cell.as_py()
    shape = [len(values)]
    while hasattr(values, "value_lengths"):
        if len(lengths := set(values.value_lengths().to_numpy())) > 1:
            return cell.as_py()
        shape.append(int(max(lengths, default=0)))
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)
