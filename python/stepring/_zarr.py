"""zarr stores, in a folder or a zip file, as Diffusion Policy and UMI save them."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ._extras import require
from ._leaves import Unreadable, is_array
from ._trees import DataSet

_GROUP_FILES = (".zgroup", "zarr.json")


def read(path: Path) -> DataSet | None:
    root = _root(path)
    if root is None:
        return None
    zarr = require("zarr", "zarr")
    if path.is_dir():
        # In a string, zarr would take "::" for the start of an address.
        stores = zarr.storage
        store = (getattr(stores, "LocalStore", None) or stores.DirectoryStore)(path.absolute())
    else:
        store = zarr.storage.ZipStore(path, mode="r")
    # Consolidated metadata may be older than the arrays.
    options = {} if zarr.__version__.startswith("2") else {"use_consolidated": False}
    group = zarr.open_group(store, mode="r", path=root, **options)
    return DataSet(_Group(group), "zarr", close=store.close)


def _root(path: Path) -> str | None:
    """Where in `path` the outermost group lies. A zip file may have the store's folder in it."""
    if path.is_dir():
        return "" if any((path / name).is_file() for name in _GROUP_FILES) else None
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = [PurePosixPath(it) for it in archive.namelist() if it.endswith(_GROUP_FILES)]
    groups = [name.parts[:-1] for name in names if name.name in _GROUP_FILES]
    outermost = min(groups, key=len, default=None)
    return None if outermost is None else "/".join(outermost)


class _Group(Mapping[str, Any]):
    """A group without the arrays that decoding would execute."""

    def __init__(self, group: Any) -> None:
        self._group, self.attrs = group, dict(group.attrs)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._group.keys()))

    def __len__(self) -> int:
        return len(self._group)

    def __getitem__(self, name: str) -> Any:
        member = self._group[name]
        if not is_array(member):
            return _Group(member)
        if hasattr(member, "metadata"):
            stated = member.metadata.to_dict()
            codecs = [stated.get(key) for key in ("filters", "compressor", "codecs")]
        else:
            codecs = [member.filters, member.compressor]
        if "pickle" in str(codecs).lower():
            raise Unreadable("it is coded as pickles, which are never executed")
        return member
