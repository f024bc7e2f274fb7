"""Between Tianshou's Batch and stepring's columns."""

from __future__ import annotations

from typing import Any

import numpy as np
from tianshou import data

from .. import Batch, Field, SchemaError, _arrays

# Room for the agent's name in an observation from PettingZoo.
_TEXT = "S64"


def batch_of(columns: dict[str, Any]) -> Any:
    """Tianshou's constructor would check each column again, which takes longer than a draw."""
    batch = data.Batch.__new__(data.Batch)
    vars(batch).update(columns)
    return batch


def assign(columns: dict[str, Any], slots: Any, values: dict[str, Any]) -> bool:
    """Set rows in the usual case, when both have the same keys. Otherwise say False."""
    if columns.keys() != values.keys():
        return False
    for key, column in columns.items():
        value = values[key]
        if isinstance(column, data.Batch):
            if not (isinstance(value, data.Batch) and assign(vars(column), slots, vars(value))):
                return False
        else:
            column[slots] = value
    return True


def to_stepring(value: Any, key: str, index: Any = ...) -> Any:
    """Nested dicts of arrays, with `index` applied to each."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value[index]
    if isinstance(value, data.Batch | Batch | dict):
        return {name: to_stepring(it, f"{key}/{name}", index) for name, it in value.items()}
    array = _arrays.to_numpy(value)[index]
    if array.dtype.kind not in "OU":
        return array
    if not all(isinstance(it, str) for it in array.flat):
        raise SchemaError(
            f"{key!r} holds Python objects, which shared memory cannot: give numbers, text, or "
            "arrays of one shape"
        )
    return np.char.encode(array.astype(str))


def to_tianshou(value: Any, index: Any = ...) -> Any:
    """Arrays or a Batch of Tianshou's, with `index` applied to each."""
    if isinstance(value, Batch):
        return batch_of({key: to_tianshou(it, index) for key, it in value.items()})
    value = value[index]
    return np.char.decode(value).astype(object)[()] if value.dtype.kind == "S" else value


def fields_of(rows: Any, stack: int = 1) -> Any:
    """The Fields for columns as `to_stepring` gives them."""
    if isinstance(rows, dict):
        return {key: fields_of(it, stack) for key, it in rows.items()}
    return Field(rows.shape[1:], _TEXT if rows.dtype.kind == "S" else rows.dtype, stack=stack)
