"""One column of a mapping, as the native module reads it: by ranges of rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _arrays
from ._errors import SchemaError
from ._ragged import Ragged

#: The most that is kept of an array's chunks, which are decompressed whole to get any row.
_BAND_BYTES = 128 << 20
_OBJECTS = "it holds None, Python objects or values of several shapes"


class Unreadable(Exception):
    """No field can hold a value, for the reason given."""


class _Rows:
    """A list of arrays of one shape, which is stacked only a few rows at a time."""

    def __init__(self, rows: Sequence[Any]) -> None:
        if len({tuple(row.shape) for row in rows}) > 1:
            raise Unreadable("its rows differ in shape; if they vary in length, give a Ragged")
        examples = {str(row.dtype): row for row in rows}.values()
        self.dtype = np.result_type(*map(_arrays.to_stored, examples))
        self.rows, self.shape = rows, (len(rows), *rows[0].shape)

    def __getitem__(self, rows: slice) -> Any:
        arrays = [_arrays.to_stored(row) for row in self.rows[rows]]
        return np.array(arrays, self.dtype).reshape(len(arrays), *self.shape[1:])


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def as_array(value: Any) -> Any:
    """`value` with a shape, a dtype and slices. Raises Unreadable if it can have none."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if is_array(value):
        return value
    items = [value]
    shape: list[int] = []
    while items and all(isinstance(item, list | tuple) for item in items):
        if len(shape) > 32 or len(lengths := {len(item) for item in items}) > 1:
            raise Unreadable("its rows differ in shape; if they vary in length, give a Ragged")
        items = list(itertools.chain.from_iterable(items))
        shape += lengths
    if items and any(all(isinstance(item, kind) for item in items) for kind in (str, bytes)):
        return np.array(items, object).reshape(shape)
    if len(shape) == 1 and items and all(is_array(item) and item.shape for item in items):
        return _Rows(items)
    if any(isinstance(item, str | bytes) for item in items):
        raise Unreadable(_OBJECTS)
    try:
        return _arrays.plain(value, "")
    except SchemaError:
        raise Unreadable(_OBJECTS) from None


class Leaf:
    """An array with a `kind`: one of our dtypes, "strings" of bytes, "blobs" or "records"."""

    def __init__(self, array: Any, label: str) -> None:
        self.label, self._array = label, array
        self.shape: tuple[int, ...] = tuple(map(int, array.shape))
        self.kind = _kind(array)
        #: The longest value, if they vary in length.
        self.longest: int | None = None
        self._band: tuple[int, Any] | None = None
        self._height = 1
        if isinstance(array, Ragged):
            self.shape += tuple(array.values.shape[1:])
            self.longest = int(_arrays.to_numpy(array.lengths).max(initial=1))
        elif self.kind == "str":
            texts = array.flat if isinstance(array, np.ndarray) else ()
            self.longest = max((len(it.encode(errors="replace")) for it in texts), default=0)
        elif (chunks := getattr(array, "chunks", None)) and isinstance(chunks[0], int):
            row_bytes = math.prod(self.shape[1:]) * np.dtype(array.dtype).itemsize
            self._height = math.ceil(chunks[0] / (1 + chunks[0] * row_bytes // _BAND_BYTES))

    def read(self, start: int, stop: int) -> Any:
        """Those rows: as a batch would hold them or, of strings and blobs, as a list of bytes."""
        rows = self._rows(start, stop)
        if self.kind in ("strings", "blobs"):
            items = [rows] if isinstance(rows, bytes) else np.asarray(rows, object).ravel()
            return [bytes(item) for item in items]
        if self.kind == "str":
            return np.asarray(rows).astype(object)
        return rows

    def _rows(self, start: int, stop: int) -> Any:
        if not self.shape:
            return self._array[()]
        if stop - start >= self._height or start == stop:
            return self._array[start:stop]
        parts = []
        for first in range(start - start % self._height, stop, self._height):
            if self._band is None or self._band[0] != first:
                self._band = None
                self._band = first, self._array[first : min(first + self._height, self.shape[0])]
            parts.append(np.array(self._band[1][max(start - first, 0) : stop - first]))
        return np.concatenate(parts)


def _kind(array: Any) -> str:
    if isinstance(array, Ragged):
        if len(array.shape) > 1:
            raise Unreadable("it has several values of varying length in a row")
        return _kind(array.values)
    try:
        dtype = np.dtype(array.dtype)
    except TypeError:
        # A tensor, whose type only its own library can translate.
        dtype = _arrays.to_stored(array[:0] if array.shape else array).dtype
    if dtype.kind in "UT":
        return "str"
    if dtype.names or dtype.kind == "c":
        return "records"
    if dtype.kind == "O":
        return _kind_of_objects(array, (dtype.metadata or {}).get("vlen"))
    try:
        dtype = _arrays.plain(np.zeros(1, dtype), "").dtype
    except SchemaError:
        raise Unreadable("neither plain numbers nor strings") from None
    return f"S{dtype.itemsize}" if dtype.kind == "S" else dtype.name


def _kind_of_objects(array: Any, h5py_type: Any) -> str:
    if h5py_type is not None:
        return "strings" if h5py_type is str or h5py_type is bytes else "blobs"
    first = np.asarray(array[:1] if array.shape else array[()], object).ravel()[:1]
    for kind, name in ((str, "str"), (bytes, "strings")):
        if all(isinstance(item, kind) for item in first):
            return name
    raise Unreadable(_OBJECTS)
