"""DI-engine's nested values, taken apart into arrays and put together as the types they were."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import SchemaError, _arrays
from ._extras import require

easydict = require("easydict", "ding")
torch = require("torch", "ding")
trees = require("treevalue.tree.common", "ding")
ttorch = require("treetensor.torch", "ding")

_MAX_DEPTH = 12


class Kind(enum.IntEnum):
    """The Python type of a value. Snapshots hold these numbers, which must never change."""

    ABSENT = 1
    NONE = 2
    TENSOR = 3
    BFLOAT16 = 4
    ARRAY = 5
    SCALAR = 6  # NumPy's
    NUMBER = 7  # Python's, or a list of them
    TEXT = 8
    DICT = 9
    TREE = 10
    LIST = 11
    TUPLE = 12
    ORDERED_DICT = 13
    EASY_DICT = 14


# A value's path, joined with "/", its kind, and its array if it has one.
Part: TypeAlias = tuple[str, Kind, Any]


def _in_order(members: dict[str, Any]) -> list[Any]:
    return [members[str(place)] for place in range(len(members))]


def tree_members(column: list[Any]) -> list[Any]:
    """Values as a treetensor's storage takes them: a subtree as its own storage."""
    if ttorch.Tensor not in set(map(type, column)):
        return column
    return [it._detach() if type(it) is ttorch.Tensor else it for it in column]


CONTAINERS: dict[int, Callable[[dict[str, Any]], Any]] = {
    Kind.DICT: dict,
    # Given a dict, the constructor would take a millisecond to convert what are tensors already.
    Kind.TREE: lambda members: ttorch.Tensor(trees.create_storage(members)),
    Kind.LIST: _in_order,
    Kind.TUPLE: lambda members: tuple(_in_order(members)),
    Kind.ORDERED_DICT: OrderedDict,
    Kind.EASY_DICT: easydict.EasyDict,
}
# These split a column into its rows' values.
LEAVES: dict[int, Callable[[Any], list[Any]]] = {
    Kind.TENSOR: lambda column: _arrays.to_tensor(column).unbind(),
    Kind.BFLOAT16: lambda column: _arrays.to_tensor(column).bfloat16().unbind(),
    Kind.ARRAY: lambda column: list(column if column.ndim > 1 else map(np.asarray, column)),
    Kind.SCALAR: list,
    Kind.NUMBER: np.ndarray.tolist,
    Kind.TEXT: lambda column: list(map(bytes.decode, column.tolist())),
}
_KIND_OF_CONTAINER = {
    ttorch.Tensor: Kind.TREE,
    list: Kind.LIST,
    tuple: Kind.TUPLE,
    OrderedDict: Kind.ORDERED_DICT,
    easydict.EasyDict: Kind.EASY_DICT,
}


def is_mapping(value: Any) -> bool:
    return isinstance(value, (dict, ttorch.Tensor, Mapping))


def take_apart(value: Any, path: str) -> list[Part]:
    """A part for `value`, followed by those of all that it contains."""
    if isinstance(value, torch.Tensor):
        kind = Kind.BFLOAT16 if value.dtype is torch.bfloat16 else Kind.TENSOR
        return [(path, kind, _arrays.to_numpy(value))]
    if value is None:
        return [(path, Kind.NONE, None)]
    if isinstance(value, str) and not value.endswith("\0"):
        return [(path, Kind.TEXT, np.asarray(value.encode()))]
    if isinstance(value, np.ndarray | np.generic):
        return [_numbers(path, Kind.ARRAY if isinstance(value, np.ndarray) else Kind.SCALAR, value)]
    is_vector = type(value) is list and {*map(type, value)} in ({bool}, {int}, {float})
    if is_vector or isinstance(value, int | float):
        return [_numbers(path, Kind.NUMBER, value)]
    if is_mapping(value):
        members = value.items()
    elif type(value) in (list, tuple):
        members = ((str(place), member) for place, member in enumerate(value))
    else:
        raise _unstorable(path, f"a {type(value).__name__}")
    if path.count("/") >= _MAX_DEPTH:
        raise SchemaError(f"{path!r} is nested more than {_MAX_DEPTH} deep: flatten it")
    parts: list[Part] = [(path, _KIND_OF_CONTAINER.get(type(value), Kind.DICT), None)]
    for key, member in members:
        if not isinstance(key, str) or "/" in key or not key:
            raise SchemaError(f'{key!r} in {path!r} cannot be a key: use a string without "/"')
        parts += take_apart(member, f"{path}/{key}")
    return parts


def _numbers(path: str, kind: Kind, value: Any) -> Part:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise _unstorable(path, f"of the type {array.dtype}")
    return path, kind, array


def _unstorable(path: str, what: str) -> SchemaError:
    return SchemaError(
        f"{path!r} is {what}, which a buffer cannot hold: use tensors, arrays, numbers, text and "
        "None, in dicts, lists or tuples"
    )
