"""What can be loaded besides the files that the native module reads itself."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _imitation, _lerobot, _zarr
from ._errors import SchemaError
from ._trees import DataSet, Tree, is_group, is_list_of_groups

#: Each gives None for a folder or a zip file that is not of its kind.
READERS: list[Callable[[Path], DataSet | None]] = [_lerobot.read, _zarr.read, _imitation.read]


def source_of(source: Any) -> str | Tree:
    """A path, or the tree of a mapping or of a list of episodes."""
    if isinstance(source, str | bytes | os.PathLike):
        return os.path.expanduser(os.fsdecode(source))
    if is_group(source) or is_list_of_groups(source):
        return Tree(source, "the mapping")
    raise SchemaError(
        "give a path, a mapping of arrays or a list with one for each episode, not "
        f"{type(source).__name__}"
    )


def read_path(
    path: Path, label: str
) -> tuple[Tree, str, list[str], Callable[[], object] | None] | None:
    """For the native module: the tree, format, losses and closing of a data set, if it is one."""
    for read in READERS:
        if (found := read(Path(path))) is not None:
            return Tree(found.arrays, label), found.format, list(found.left_out), found.close
    return None
