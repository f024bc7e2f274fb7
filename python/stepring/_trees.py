"""A nested mapping of arrays, as the tree that the native module loads steps from."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ._errors import SchemaError
from ._leaves import Leaf, Unreadable, as_array, is_array


@dataclasses.dataclass
class DataSet:
    """What a reader has made of a path."""

    #: Nested, or flat with "/" in its keys. Each array is sliced in rising order.
    arrays: Any
    #: A short name in lower case.
    format: str
    #: What the path has and `arrays` lacks, each as a quoted name and a reason in brackets.
    left_out: Sequence[str] = ()
    #: Called once nothing more will be read.
    close: Callable[[], object] | None = None


class WithAttrs(dict[str, Any]):
    """A group with attributes, as h5py and zarr have them."""

    def __init__(self, members: Mapping[str, Any], attrs: Mapping[str, Any]) -> None:
        super().__init__(members)
        self.attrs = attrs


def is_group(value: object) -> bool:
    return isinstance(value, Mapping) or (hasattr(value, "keys") and not is_array(value))


def is_list_of_groups(value: object) -> bool:
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        value = value.tolist()
    return isinstance(value, list | tuple) and bool(value) and all(map(is_group, value))


class Tree:
    """A group at `place` in the source that messages call `source`."""

    def __init__(self, group: Any, source: str, place: str = "") -> None:
        if is_list_of_groups(group):
            group = _of_rows(group) if place.endswith(("info", "infos")) else dict(enumerate(group))
        self._group, self._source, self._place = group, source, place
        self.label = self._label(place)
        #: For each name, its key or, of keys that are paths, the rest of each with its key.
        self._keys: dict[str, dict[str, Any]] = {}
        self._kept: dict[str, Any] = {}
        self._newest = "/"
        for key in group.keys():  # noqa: SIM118 (a Batch iterates over rows)
            name, _, rest = str(key).strip("/").partition("/")
            below = self._keys.setdefault(name, {})
            if rest in below or "" in below or (below and not rest):
                raise SchemaError(f"{self.label} has {name!r} twice; rename one")
            below[rest] = key

    def names(self) -> list[str]:
        return list(self._keys)

    def get(self, name: str) -> Tree | Leaf | str | None:
        """The member, the reason why it cannot be read, or None."""
        if name not in self._keys:
            return None
        place = f"{self._place}/{name}".lstrip("/")
        try:
            member = self._kept[name] if name in self._kept else self._open(name, place)
            is_leaf = not (member is None or isinstance(member, Tree))
            return Leaf(member, self._label(place)) if is_leaf else member
        except Unreadable as reason:
            return str(reason)

    def attr_names(self) -> list[str]:
        return [name for name in self._attrs() if isinstance(name, str)]

    def attr(self, name: str) -> Leaf | None:
        with contextlib.suppress(KeyError, Unreadable):
            value = self._attrs()[name]
            if isinstance(value, bytes):
                value = value.decode(errors="replace")
            if isinstance(value, np.generic):
                value = np.asarray(value)
            return Leaf(as_array(value), self.label)
        return None

    def _attrs(self) -> Mapping[Any, Any]:
        attrs = getattr(self._group, "attrs", None)
        return attrs if isinstance(attrs, Mapping) else {}

    def _label(self, place: str) -> str:
        quoted = json.dumps(place, ensure_ascii=False)
        return f"{quoted} in {self._source}" if place else self._source

    def _open(self, name: str, place: str) -> Any:
        keys = self._keys[name]
        try:
            members = {rest: self._group[key] for rest, key in keys.items()}
        except KeyError as error:
            raise Unreadable(f"a link that leads nowhere: {error}") from None
        value = members.get("", members)
        if isinstance(value, np.ndarray) and value.dtype == object and not value.shape:
            value = value.item()
        if value is None:
            return None
        is_inner = is_group(value) or is_list_of_groups(value)
        member = Tree(value, self._source, place) if is_inner else as_array(value)
        # What was converted or read whole is kept. A file has too many groups to keep all open,
        # but listing one again for each episode in it would take quadratic time.
        if isinstance(value, dict | list | tuple | np.ndarray):
            self._kept[name] = member
        elif is_inner:
            self._kept.pop(self._newest, None)
            self._kept[name], self._newest = member, name
        return member


def _of_rows(rows: Sequence[Any]) -> dict[Any, list[Any]]:
    """The columns of a dict for each step. Where a step lacks a key, it has None."""
    keys = dict.fromkeys(key for row in rows for key in row.keys())  # noqa: SIM118
    return {key: [row[key] if key in row else None for row in rows] for key in keys}  # noqa: SIM401
