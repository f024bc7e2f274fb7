"""Batch: nested named arrays that share a first axis."""

from __future__ import annotations

import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping
from typing import Any

import numpy as np

from . import _arrays, _ragged
from ._errors import SchemaError
from ._ragged import Ragged

# Deeper than any schema, and well short of Python's recursion limit.
_MAX_DEPTH = 64


class Batch:
    """Nested named arrays that share a first axis. Every draw and read returns one.

    `batch.obs`, `batch["obs"]["pixels"]` and `batch["obs/pixels"]` give columns. Any other index
    picks rows, as in NumPy. `len` and iteration go by rows, and `in` goes by keys. You can assign
    to both keys and rows, and make a Batch from a dict of columns or a list of rows.

    A single item, such as `batch[0]`, is a Batch too. Its arrays share no axis, so it has no
    length. The arrays may be NumPy's or torch's, and to JAX and torch a Batch is a pytree. A field
    that varies in length is a `Ragged`, and text is an object array of `str`.
    """

    __slots__ = ("_data",)
    _data: dict[str, Any]

    def __init__(
        self, data: Batch | Mapping[str, Any] | Iterable[Batch | Mapping[str, Any]] = (), /
    ) -> None:
        made = _convert(data) if isinstance(data, Batch | Mapping) else Batch.stack(data)
        _check_columns(_leaves(made))
        _set_data(self, made._data)

    def __getattr__(self, key: str) -> Any:
        if key == "_data":
            raise AttributeError(key)
        try:
            return self._data[key]
        except KeyError:
            raise AttributeError(self._no_key(key)) from None

    def __setattr__(self, key: str, value: Any) -> None:
        if key == "_data":
            _set_data(self, value)
        elif callable(getattr(Batch, key, None)):
            raise AttributeError(f"{key!r} is a method of Batch: assign to batch[{key!r}] instead")
        else:
            self[key] = value

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            len(self)
            return self._map(lambda array: array[_arrays.index_for(array, index)])
        try:
            return self._data[index]
        except KeyError:
            parent, last = self._parent_of(index)
            return parent._data[last]

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, str):
            self._set_rows(index, value)
            return
        addition = _convert({index: value})
        kept = {
            key: array
            for key, array in _leaves(self).items()
            if not f"{key}/".startswith(f"{index}/")
        }
        if len(lengths := set(map(_length, kept.values()))) == 1 and None not in lengths:
            _shared_length(kept | _leaves(addition))
        _insert(self, index, addition[index])

    def __delitem__(self, key: str) -> None:
        parent, last = self._parent_of(key)
        del parent._data[last]

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, str):
            return False
        try:
            self[key]
        except KeyError:
            return False
        return True

    def __len__(self) -> int:
        return _shared_length(_leaves(self))

    def __bool__(self) -> bool:
        return any(_length(array) != 0 for array in _leaves(self).values())

    def __iter__(self) -> Iterator[Batch]:
        return (self._map(operator.itemgetter(row)) for row in range(len(self)))

    def __dir__(self) -> list[str]:
        return [*filter(lambda name: name not in _COMMON_KEYS, dir(Batch)), *self._data]

    def __repr__(self) -> str:
        lines = [f"    {key!r}: {_describe(array)},\n" for key, array in _leaves(self).items()]
        return f"Batch(\n{''.join(lines)})" if lines else "Batch()"

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (), self._data

    def __setstate__(self, data: dict[str, Any]) -> None:
        _set_data(self, dict(data))

    def keys(self) -> KeysView[str]:
        """The top-level keys."""
        return self._data.keys()

    def items(self) -> ItemsView[str, Any]:
        """The top-level keys, each with its array or nested Batch."""
        return self._data.items()

    def to_dict(self) -> dict[str, Any]:
        """Plain nested dicts of the same arrays."""
        return {
            key: value.to_dict() if isinstance(value, Batch) else value
            for key, value in self._data.items()
        }

    def map_arrays(self, function: Callable[[Any], Any]) -> Batch:
        """A Batch of what `function` gives for each array, under the same keys.

        Of a Ragged it gets the `values`, whose number it must keep. The offsets stay, and become a
        tensor beside them if they become one.
        """
        return self._map(
            lambda it: (
                it._with_values(function(it.values)) if isinstance(it, Ragged) else function(it)
            )
        )

    def to_torch(self, device: Any = None, dtype: Any = None) -> Batch:
        """Return a Batch of tensors.

        Tensors share memory with writable arrays that need no conversion. Text and byte strings,
        which torch cannot hold, stay NumPy arrays.

        Args:
            device: The device to move them to. By default they stay where they are.
            dtype: The type for all floats. By default they keep theirs, and integers always do.
        """
        if device is None and dtype is None:
            return self._map_parts(_arrays.to_tensor)
        return self._map_parts(lambda array: _arrays.to_tensor(array, device, dtype))

    def pin_memory(self) -> Batch:
        """The same with its tensors in pinned memory, as a DataLoader's `pin_memory` asks."""
        return self._map_parts(
            lambda array: array.pin_memory() if _arrays.is_tensor(array) else array
        )

    def split(self, size: int) -> list[Batch]:
        """Views of `size` rows each, in order. The last may be shorter."""
        if operator.index(size) < 1:
            raise SchemaError(f"cannot split a batch into parts of {size} rows: give 1 or more")
        return [self[start : start + size] for start in range(0, len(self), size)]

    def group_by(self, key: str) -> dict[Any, Batch]:
        """The rows for each value of the column `key`, by rising value, each in their order."""
        column = self[key]
        if isinstance(column, Batch | Ragged) or tuple(column.shape) not in {
            (len(self),),
            (len(self), 1),
        }:
            raise SchemaError(f"cannot group by {key!r}: choose a key with one value for each row")
        column = _arrays.to_numpy(column).ravel()
        order = np.argsort(column, kind="stable")
        values, starts = np.unique(column[order], return_index=True)
        groups = np.split(order, starts)[1:]
        return {value: self[rows] for value, rows in zip(values.tolist(), groups, strict=True)}

    @staticmethod
    def cat(batches: Iterable[Batch | Mapping[str, Any]]) -> Batch:
        """Join the rows of all `batches`, in order. A key that some lack is zero or empty there."""
        return _join(batches, None)

    @staticmethod
    def stack(batches: Iterable[Batch | Mapping[str, Any]], axis: int = 0) -> Batch:
        """Join `batches` along a new `axis`. A key that some lack is zero or empty there.

        Stacking single items gives a `Ragged` where their lengths differ, and a regular array where
        they do not.
        """
        return _join(batches, operator.index(axis))

    def _map(self, function: Callable[[Any], Any]) -> Batch:
        return _wrap(
            {
                key: value._map(function) if isinstance(value, Batch) else function(value)
                for key, value in self._data.items()
            }
        )

    def _map_parts(self, function: Callable[[Any], Any]) -> Batch:
        """Like `_map`, but of a Ragged it takes the values and the offsets."""
        mapped: dict[str, Any] = {}
        for key, value in self._data.items():
            if isinstance(value, Batch):
                mapped[key] = value._map_parts(function)
            else:
                mapped[key] = value._map(function) if isinstance(value, Ragged) else function(value)
        return _wrap(mapped)

    def _parent_of(self, path: str) -> tuple[Batch, str]:
        node: Any = self
        for key in path.split("/"):
            if not isinstance(node, Batch) or key not in node._data:
                raise KeyError(self._no_key(path))
            parent, node = node, node._data[key]
        return parent, key

    def _no_key(self, key: str) -> str:
        return f"the batch has no key {key!r}; it has {list(_leaves(self))}"

    def _set_rows(self, index: Any, rows: Any) -> None:
        len(self)
        targets = _leaves(self)
        values = _leaves(_convert(rows) if isinstance(rows, Batch | Mapping) else Batch.stack(rows))
        if odd := sorted(targets.keys() ^ values.keys()):
            raise SchemaError(f"only one side of the assignment has {odd}: give the batch's keys")
        # Everything is checked first, so that an error leaves no row half assigned.
        for key, target in targets.items():
            if isinstance(target, np.ndarray) and not target.flags.writeable:
                raise SchemaError(f"cannot assign to {key!r}, which is read-only: copy it first")
            place = _arrays.index_for(target, index)
            try:
                values[key] = _fitted(values[key], target, place)
            except (TypeError, ValueError) as error:
                raise SchemaError(f"cannot assign to rows of {key!r}: {error}") from None
        for key, target in targets.items():
            if isinstance(target, Ragged):
                vars(target).update(vars(values[key]))
            else:
                target[_arrays.index_for(target, index)] = values[key]


Batch.__module__ = "stepring"
_set_data = Batch.__dict__["_data"].__set__


def _wrap(data: dict[str, Any]) -> Batch:
    batch = Batch.__new__(Batch)
    _set_data(batch, data)
    return batch


def _leaves(batch: Batch, prefix: str = "") -> dict[str, Any]:
    leaves = {}
    for key, value in batch._data.items():
        if isinstance(value, Batch):
            leaves.update(_leaves(value, f"{prefix}{key}/"))
        else:
            leaves[prefix + key] = value
    return leaves


def _fitted(value: Any, target: Any, place: Any) -> Any:
    """What to assign to `target[place]`. For a Ragged, whose items move, it is a whole one."""
    if isinstance(target, Ragged):
        return target._replaced(place, value)
    # The ellipsis keeps a single element an array, with the column's own dtype.
    fitted = _arrays.fit(value, target[place if isinstance(place, tuple) else (place, ...)])
    # An object array would keep an array without axes as its element.
    return fitted[()] if fitted.dtype == object else fitted


def _length(array: Any) -> int | None:
    shape = getattr(array, "shape", ())
    return shape[0] if shape else None


def _shared_length(leaves: dict[str, Any]) -> int:
    key_by_length = {_length(array): key for key, array in leaves.items()}
    if None in key_by_length:
        raise _NoRows(f"{key_by_length[None]!r} is a scalar, not a column with a value per row")
    if len(key_by_length) > 1:
        found = ", ".join(f"{key!r} has {length}" for length, key in key_by_length.items())
        raise _NoRows(f"the arrays differ in their number of rows: {found}")
    return next(iter(key_by_length), 0) or 0


class _NoRows(SchemaError, TypeError):
    """Also a TypeError, which is how Python and NumPy learn that something has no length."""

    def __str__(self) -> str:
        return f"{self.args[0]}. To make a batch of a single item, use Batch([item])"


def _check_columns(leaves: dict[str, Any]) -> None:
    # A scalar marks a single item, whose arrays need share no axis.
    if None not in map(_length, leaves.values()):
        _shared_length(leaves)


def _insert(batch: Batch, path: str, value: Any) -> None:
    *parents, last = path.split("/")
    for key in parents:
        batch = batch._data.setdefault(key, _wrap({}))
        if not isinstance(batch, Batch):
            raise SchemaError(f"cannot add {path!r}: {key!r} is an array, and has no keys")
    batch._data[last] = value


def _convert(data: Batch | Mapping[str, Any], prefix: str = "") -> Batch:
    """New nodes around the same arrays, with keys split at "/"."""
    batch = _wrap({})
    for key, value in data.items():
        if not isinstance(key, str) or "" in key.split("/"):
            raise SchemaError(f"{key!r} cannot be a key of a batch: use a non-empty string")
        path = prefix + key
        if path.count("/") >= _MAX_DEPTH:
            raise SchemaError(f"a batch nests {_MAX_DEPTH} deep at most: does it contain itself?")
        if key in batch:
            raise SchemaError(f"{path!r} is given twice, or as both an array and a dict")
        _insert(batch, key, _convert_value(value, path))
    return batch


def _convert_value(value: Any, path: str) -> Any:
    if isinstance(value, Batch | Mapping):
        return _convert(value, f"{path}/")
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return value
    if isinstance(value, list | tuple) and value:
        if all(isinstance(row, Batch | Mapping) for row in value):
            return Batch.stack([_convert(row, f"{path}/") for row in value])
        if any(map(_arrays.is_tensor, value)):
            return Batch.stack([{path: row} for row in value])[path]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise SchemaError(
            f"{path!r} is not a regular array; if its rows differ in length, make it a Ragged: "
            f"{error}"
        ) from None
    if array.dtype == object:
        raise SchemaError(f"{path!r} holds Python objects: a batch takes arrays, numbers and text")
    return array


def _join(batches: Iterable[Batch | Mapping[str, Any]], new_axis: int | None) -> Batch:
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise SchemaError(f"expected a list of batches or dicts, not {type(batches).__name__}")
    parts = []
    for batch in batches:
        if not isinstance(batch, Batch | Mapping):
            raise SchemaError(f"expected a batch or a dict in the list, not {type(batch).__name__}")
        parts.append(_leaves(batch if isinstance(batch, Batch) else _convert(batch)))
    # Stacked parts agree in every axis; concatenated ones each have their own number of rows.
    leads = [(_shared_length(part),) if new_axis is None else () for part in parts]
    examples = {key: array for part in parts for key, array in part.items()}
    examples |= {key: it for part in parts for key, it in part.items() if isinstance(it, Ragged)}
    # Only a single item has a scalar. Its arrays may be those of a field that varies in length.
    stacks_items = new_axis == 0 and None in map(_length, examples.values())
    columns = {}
    for key, example in examples.items():
        shape = tuple(getattr(example, "shape", ()))
        arrays = [
            part[key] if key in part else _ragged.blank(example, lead + shape[len(lead) :])
            for part, lead in zip(parts, leads, strict=True)
        ]
        try:
            varies = stacks_items and len(set(map(_length, arrays))) > 1
            columns[key] = Ragged(arrays) if varies else _ragged.join(arrays, new_axis)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise SchemaError(f"cannot join the arrays of {key!r}: {error}") from None
    return _convert(columns)


def _describe(array: Any) -> str:
    if isinstance(array, Ragged) or not hasattr(array, "dtype"):
        return repr(array)
    text = f"{array.dtype}{list(array.shape)}"
    if _arrays.is_tensor(array):
        return f"{text} on {array.device}"
    if isinstance(array, np.ndarray | np.generic) and 0 < array.size <= 8:
        return f"{text} = {' '.join(np.array2string(np.asarray(array), precision=4).split())}"
    return text


def _shortcut(key: str) -> property:
    def get(batch: Batch) -> Any:
        try:
            return batch._data[key]
        except KeyError:
            raise AttributeError(key) from None

    return property(get)


# Python reaches __getattr__ only after a failed lookup, which costs several times a property.
_COMMON_KEYS = (
    *("obs", "action", "reward", "next_obs", "terminated", "truncated"),
    *("id", "discount", "weight", "mask"),
)
for _key in _COMMON_KEYS:
    setattr(Batch, _key, _shortcut(_key))
