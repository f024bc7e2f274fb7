"""The forms in which rows reach a writer, besides dicts of arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import _arrays
from ._batch import Batch
from ._errors import SchemaError


def columns(rows: Any, path: str = "") -> Any:
    """Turn a list of rows into columns. Unlike Batch.stack, this fills in no missing key."""
    if not isinstance(rows, Iterable):
        raise SchemaError(f"rows come as a dict, a Batch or a list, not as {type(rows).__name__}")
    rows = list(rows)
    if not rows:
        return {}
    if all(isinstance(row, Batch | Mapping) for row in rows):
        for row in rows:
            if odd := row.keys() ^ rows[0].keys():
                raise SchemaError(f"only some rows have {[f'{path}{key}' for key in odd]}")
        keys = rows[0].keys()
        return {key: columns([row[key] for row in rows], f"{path}{key}/") for key in keys}
    if path and all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows):
        return _Tuples(rows, path)
    return [_arrays.to_numpy(row) if _arrays.is_tensor(row) else row for row in rows]


class _Tuples(list[Any]):
    """A column of tuples: its members' columns for a nested field, else one array."""

    def __init__(self, rows: list[tuple[Any, ...]], path: str) -> None:
        super().__init__(columns(member, path) for member in zip(*rows, strict=True))
        self._rows = rows

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._rows, dtype)


def final_obs(info: Any, row: int) -> Any:
    """The last observation of the env in `row`, which has ended in `same_step` mode."""
    try:
        obs = _row_of(info["final_obs"], row)
    except (IndexError, KeyError, TypeError):
        obs = None
    if obs is None:
        raise SchemaError(
            f'the episode in row {row} ended, and info["final_obs"] has no observation for it; '
            "pass the env's info on, or choose another autoreset mode"
        )
    return obs


def _row_of(value: Any, row: int) -> Any:
    if isinstance(value, Batch | Mapping):
        return {key: _row_of(member, row) for key, member in value.items()}
    if isinstance(value, tuple):
        return tuple(_row_of(member, row) for member in value)
    return value[row]
