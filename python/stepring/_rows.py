"""The forms in which rows reach a writer, besides dicts of arrays."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _arrays
from ._errors import SchemaError
from ._ragged import Ragged

_IMMUTABLE = (int, np.generic, float, str, bytes, type(None))


def columns(rows: Any, path: str = "") -> Any:
    """Turn a list of rows into columns. Unlike Batch.stack, this fills in no missing key."""
    if (named := members(rows)) is not None:
        return named
    if not isinstance(rows, Iterable):
        raise SchemaError(f"rows come as a dict, a Batch or a list, not as {type(rows).__name__}")
    rows = list(rows)
    if not rows:
        return {}
    if path and all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows):
        return _Tuples(rows, path)
    if members(rows[0]) is not None:
        rows = [row if isinstance(row, dict) else members(row) or {} for row in rows]
        for row in rows:
            if odd := row.keys() ^ rows[0].keys():
                raise SchemaError(f"only some rows have {[f'{path}{key}' for key in odd]}")
        return {key: columns([row[key] for row in rows], f"{path}{key}/") for key in rows[0]}
    return [_arrays.to_numpy(row) if _arrays.is_tensor(row) else row for row in rows]


class _Tuples(list[Any]):
    """A column of tuples: its members' columns for a nested field, else one array."""

    def __init__(self, rows: list[tuple[Any, ...]], path: str) -> None:
        super().__init__(columns(list(inner), path) for inner in zip(*rows, strict=True))
        self._rows, self._fields = rows, getattr(rows[0], "_fields", None)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._rows, dtype)


def varying_rows(column: Any, key: str) -> Any:
    """The rows of a field that varies in length: as a list, a Ragged, or one array of numbers."""
    if isinstance(column, _Tuples):
        return column._rows
    if isinstance(column, Ragged):
        return column
    if isinstance(column, str | bytes):
        raise SchemaError(f'"{key}" is one value, and this call takes many rows; give a list')
    if _arrays.is_tensor(column):
        return list(column.unbind()) if column.is_nested else column
    if isinstance(column, Sequence):
        return list(column)
    array = np.asarray(column)
    return list(array) if array.ndim and array.dtype.kind in "OTU" else array


def members(value: Any) -> dict[Any, Any] | None:
    """The entries of a mapping, a Batch, a named tuple or a dataclass; None for anything else."""
    # A pandas Series has keys too, but is an array.
    if isinstance(value, Mapping) or (hasattr(value, "keys") and not hasattr(value, "dtype")):
        return dict(value.items())
    if isinstance(value, tuple | list) and getattr(value, "_fields", None):
        return dict(zip(value._fields, value, strict=True))  # type: ignore[union-attr]
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def member(value: Any, name: Any) -> Any:
    """The entry that a schema would call `name`, or None."""
    if isinstance(value, dict):
        return value.get(name)
    if isinstance(value, tuple | list) and str(name).isdecimal():
        return value[int(name)] if int(name) < len(value) else None
    return (members(value) or {}).get(name)


def row_of(value: Any, row: int, varying: Collection[str] = (), key: str = "obs") -> Any:
    """One row of a column, or of each in a group of columns.

    A tuple is a group, except at the `varying` keys: Gymnasium gives their rows as a tuple.
    """
    if isinstance(value, np.ndarray) or key in varying:
        return value[row]
    if isinstance(value, tuple):
        names = getattr(value, "_fields", range(len(value)))
        rows = (
            row_of(it, row, varying, f"{key}/{name}") for name, it in zip(names, value, strict=True)
        )
        return getattr(value, "_make", tuple)(rows)
    if (entries := members(value)) is not None:
        return {name: row_of(it, row, varying, f"{key}/{name}") for name, it in entries.items()}
    return value[row]


def copied(value: Any) -> Any:
    """A copy of an action, which an env may change in place."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    if _arrays.is_tensor(value):
        return value.detach().clone()
    if isinstance(value, tuple | list):
        make = getattr(value, "_make", tuple if isinstance(value, tuple) else list)
        return make(map(copied, value))
    if (entries := members(value)) is not None:
        return {key: copied(inner) for key, inner in entries.items()}
    return copy.deepcopy(value)
