"""DI-engine's nested values, taken apart into arrays and put together as the types they were."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import SchemaError, _arrays
from ._extras import require

easydict = require("easydict", "ding")
torch = require("torch", "ding")
trees = require("treevalue.tree.common", "ding")
ttorch = require("treetensor.torch", "ding")
treevalue = require("treevalue", "ding")
_Tree, _Storage, _storage_of = ttorch.Tensor, trees.TreeStorage, treevalue.TreeValue._detach

_MAX_DEPTH = 12
# Values whose `dtype` and `shape` say which column holds them, and that a writer takes unconverted.
_ARRAYS = {torch.Tensor, np.ndarray, *(np.dtype(code).type for code in "?bhilBHILefd")}
_INT64 = range(-(2**63), 2**63)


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
    return [_storage_of(it) if type(it) is _Tree else it for it in column]


def _trees(rows: list[dict[str, Any]]) -> list[Any]:
    """A treetensor's constructor would take up to a millisecond to convert what are tensors."""
    make, fill = treevalue.TreeValue.__new__, treevalue.TreeValue.__init__
    made = []
    for storage in map(_Storage, rows):
        fill(tree := make(_Tree, storage), storage)
        made.append(tree)
    return made


def _tensors(column: Any) -> Any:
    """A tensor for each row. Making these objects is most of the work of a draw."""
    if column.ndim == 1:
        return _arrays.to_tensor(column).unbind()
    count, length, *rest = column.shape
    # This takes three quarters of the time of `unbind`, since autograd is not told that the rows
    # are views. They do not overlap, and nobody else has the whole, so it need not know.
    whole = _arrays.to_tensor(column.reshape(count * length, *rest))
    return whole.unsafe_split_with_sizes([length] * count)


# These turn the dicts of many rows into their containers.
CONTAINERS: dict[int, Callable[[list[dict[str, Any]]], Iterable[Any]]] = {
    Kind.DICT: iter,
    Kind.TREE: _trees,
    Kind.LIST: lambda rows: map(_in_order, rows),
    Kind.TUPLE: lambda rows: map(tuple, map(_in_order, rows)),
    Kind.ORDERED_DICT: lambda rows: map(OrderedDict, rows),
    Kind.EASY_DICT: lambda rows: map(easydict.EasyDict, rows),
}
# These split a column into its rows' values.
LEAVES: dict[int, Callable[[Any], list[Any]]] = {
    Kind.TENSOR: _tensors,
    Kind.BFLOAT16: lambda column: _arrays.to_tensor(column).bfloat16().unbind(),
    Kind.ARRAY: lambda column: list(column if column.ndim > 1 else map(np.asarray, column)),
    Kind.SCALAR: list,
    Kind.NUMBER: np.ndarray.tolist,
    Kind.TEXT: lambda column: list(map(bytes.decode, column.tolist())),
}
_KIND_OF_CONTAINER = {
    _Tree: Kind.TREE,
    list: Kind.LIST,
    tuple: Kind.TUPLE,
    OrderedDict: Kind.ORDERED_DICT,
    easydict.EasyDict: Kind.EASY_DICT,
}


def is_mapping(value: Any) -> bool:
    return isinstance(value, (_Tree, dict, Mapping))


def outline(members: dict[str, Any], form: list[Any], arrays: list[Any], depth: int = 0) -> bool:
    """A quick `take_apart` for the usual records, of dicts, treetensors, arrays and numbers.

    It adds to `form` all that the paths, kinds, shapes and types of the parts follow from, and to
    `arrays` the parts' values, unconverted. It says False if there is a value of another class.
    """
    form.append(tuple(members))
    for value in members.values():
        kind = type(value)
        if kind in _ARRAYS:
            form += kind, value.dtype, value.shape
            arrays.append(value)
            continue
        form.append(kind)
        if kind is _Tree:
            kind, value = dict, _storage_of(value).detach()
        elif kind is _Storage:
            kind, value = dict, value.detach()
        if kind is dict:
            if not value:
                form.append(())
            elif depth > _MAX_DEPTH or not outline(value, form, arrays, depth + 1):
                return False
        elif kind is float or kind is bool or (kind is int and value in _INT64):
            arrays.append(value)
        elif value is not None:
            return False
    return True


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
