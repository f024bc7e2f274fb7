"""Between Tianshou's Batch and stepring's columns."""

from __future__ import annotations

from typing import Any

import numpy as np
from tianshou import data

from .. import Batch, SchemaError, _arrays

# Tianshou's names for the columns that only the stepring buffer has.
SHARED = {"obs": "obs", "obs_next": "next_obs", "act": "action"}
FLAGS = ("terminated", "truncated", "done")


class LocalColumns(data.Batch):  # type: ignore[misc]
    """Tianshou's `_meta`. It refuses an assignment that the stepring buffer would not see."""

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str) and value is not vars(self).get(index):
            check_changeable(index)
        super().__setitem__(index, value)


def check_changeable(key: str) -> None:
    if key in SHARED or key in FLAGS:
        raise SchemaError(
            f"{key!r} cannot change once it is written: use another key, or make a new buffer "
            "with from_data"
        )


def read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def batch_of(columns: dict[str, Any]) -> Any:
    """Tianshou's constructor would check each column again, which takes longer than a draw."""
    batch = data.Batch.__new__(data.Batch)
    vars(batch).update(columns)
    return batch


def is_flat(column: Any) -> bool:
    """Whether it is a Batch of plain arrays or of nothing, as `info` and `policy` mostly are."""
    return type(column) is data.Batch and set(map(type, vars(column).values())) <= {np.ndarray}


def assign(columns: dict[str, Any], slots: Any, values: dict[str, Any]) -> bool:
    """Set rows in the usual case, when both have the same keys. Otherwise say False."""
    if columns.keys() != values.keys():
        return False
    for key, column in columns.items():
        value = values[key]
        # Tianshou's Batch is a protocol, so asking whether an array is one takes microseconds.
        if type(column) is not np.ndarray and isinstance(column, data.Batch):
            if not (isinstance(value, data.Batch) and assign(vars(column), slots, vars(value))):
                return False
        else:
            column[slots] = value
    return True


def to_stepring(value: Any, key: str, index: Any = ...) -> Any:
    """Nested dicts of arrays, with `index` applied to each. Only text has the type `object`."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value[index]
    if isinstance(value, data.Batch | Batch | dict):
        return {name: to_stepring(it, f"{key}/{name}", index) for name, it in value.items()}
    array = (np.array(value, object) if isinstance(value, str) else _arrays.to_numpy(value))[index]
    if array.dtype.kind not in "OSU":
        return array
    array = np.char.decode(array) if array.dtype.kind == "S" else array
    if not all(isinstance(it, str) for it in array.flat):
        raise SchemaError(
            f"{key!r} holds Python objects, which shared memory cannot: give numbers, text, or "
            "arrays of one shape"
        )
    return array.astype(object)


def to_tianshou(value: Any, index: Any = ...) -> Any:
    """Arrays or a Batch of Tianshou's, with `index` applied to each."""
    if isinstance(value, Batch):
        return batch_of({key: to_tianshou(it, index) for key, it in value.items()})
    if value.dtype.kind == "S":
        return np.char.decode(value[index]).astype(object)[()]
    return value[index]
