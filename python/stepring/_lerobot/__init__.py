"""LeRobot's data sets: numbers in Parquet files, and cameras in videos beside them.

`read` shows one as a mapping of arrays, from which the native module loads. `_folder` reads the
metadata, and `_names` gives each feature its key. Every array is a `_stream` whose rows come from
`_columns` or `_cameras` as they are asked for. `_export` writes a data set.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .._extras import require
from .._trees import DataSet


def read(path: Path) -> DataSet | None:
    """The data set in the folder `path`, if it is LeRobot's."""
    if not (path / "meta" / "info.json").is_file():
        return None
    require("pyarrow", "lerobot")
    from ._steps import steps_of

    return steps_of(path)


def start_export(folder: Path, schema: str, fps: int | None, video: bool) -> Any:
    """For the native module: what writes steps of this schema into an empty folder."""
    require("pyarrow", "lerobot")
    from ._export import Export

    return Export(Path(folder), schema, fps, video)
