"""Ragged: arrays that differ in the length of their first axis, stored end to end."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from . import _arrays
from ._errors import SchemaError


class Ragged:
    """The column of a field that varies in length. Make one from a list of arrays.

    `ragged[i]` is one item's array, or for [n, T] a Ragged of T items. Any other NumPy index picks
    items along `shape`, and a slice is a view. Assigning to rows gives it new `values` and
    `offsets`, which earlier views do not see.

    To JAX and torch it is a pytree of `values` and `offsets`. The length of `values` differs from
    batch to batch, so give a jitted function `padded(length)` to spare it a new trace each time.
    After `Batch.to_torch`, `values`, `offsets` and `lengths` are tensors.

    Attributes:
        values: All items end to end.
        offsets: int64, one more than there are items. Item `i` is `values[offsets[i]:offsets[i +
            1]]`.
        shape: The batch's axes, [n] or [n, T].
    """

    values: Any
    offsets: Any
    shape: tuple[int, ...]

    def __init__(self, items: Iterable[Any]) -> None:
        try:
            arrays = [_as_item(item) for item in items]
            self.values = _end_to_end(arrays) if arrays else np.zeros(0)
        except (RuntimeError, TypeError, ValueError) as error:
            raise SchemaError(
                f"a Ragged takes a list of arrays that differ only in their first axis: {error}"
            ) from None
        self.offsets = _beside(self.values, _offsets([len(array) for array in arrays]))
        self.shape = (len(arrays),)

    @staticmethod
    def _of(values: Any, offsets: Any, shape: tuple[int, ...]) -> Ragged:
        ragged = Ragged.__new__(Ragged)
        ragged.values, ragged.offsets, ragged.shape = values, offsets, shape
        return ragged

    @property
    def dtype(self) -> Any:
        """The type of `values`."""
        return self.values.dtype

    @property
    def lengths(self) -> Any:
        """The length of each item, in the batch's shape. Padding has length 0."""
        return (self.offsets[1:] - self.offsets[:-1]).reshape(self.shape)

    def padded(
        self, length: int | None = None, value: Any = 0, *, side: Literal["left", "right"] = "right"
    ) -> Any:
        """One regular array, in which `value` fills each item up to `length` or to the longest.

        The padding comes after each item or, with `side="left"`, before it, as a decoder's prompts
        need. Nothing is cut short: a `length` below the longest is a SchemaError.
        """
        if side not in ("left", "right"):
            raise SchemaError(f'side is {side!r}: give "left" or "right"')
        lengths = _arrays.to_numpy(self.lengths)
        longest = int(lengths.max(initial=0))
        length = longest if length is None else operator.index(length)
        if length < longest:
            raise SchemaError(
                f"cannot pad to {length}: an item has {longest}, so give that or more"
            )
        padded = _arrays.zeros(self.values, (*self.shape, length, *self.values.shape[1:]))
        try:
            padded[...] = _arrays.fit(value, padded)
        except (OverflowError, TypeError, ValueError) as error:
            raise SchemaError(f"cannot pad with {value!r}: {error}") from None
        from_edge = np.arange(length)[:: -1 if side == "left" else 1]
        padded[_beside(self.values, from_edge < lengths[..., None])] = self.values
        return padded

    def reshape(self, *shape: Any) -> Ragged:
        """The same items under other batch axes: `reshape(-1)` makes [n, T] flat."""
        return Ragged._of(
            self.values, self.offsets, np.empty(self.shape, bool).reshape(*shape).shape
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        # A row or a run of rows costs no time in the length of the rest.
        each = math.prod(self.shape[1:])
        if isinstance(index, int | np.integer) and not isinstance(index, bool):
            return self._run(range(len(self))[index] * each, self.shape[1:])
        if isinstance(index, slice) and (rows := range(len(self))[index]).step == 1:
            return self._run(rows.start * each, (len(rows), *self.shape[1:]))
        return self._take(np.asarray(self._numbers()[_on_host(index)]))

    def __setitem__(self, index: Any, items: Any) -> None:
        vars(self).update(vars(self._replaced(index, items)))

    def __repr__(self) -> str:
        entry = "".join(f", {axis}" for axis in getattr(self.values, "shape", ())[1:])
        dtype = getattr(self.values, "dtype", "")
        return f"Ragged({dtype}[{', '.join(map(str, self.shape))}, None{entry}])"

    def _map(self, function: Callable[[Any], Any]) -> Ragged:
        return Ragged._of(function(self.values), function(self.offsets), self.shape)

    def _with_values(self, values: Any) -> Any:
        """The same items, made of other values. A summary such as a mean stays as it is."""
        if not getattr(values, "shape", ()):
            return values
        if values.shape[0] != len(self.values):
            raise SchemaError(
                f"the function made {values.shape[0]} values of the {len(self.values)} in {self}: "
                "keep their number, and pick rows with batch[...]"
            )
        if _arrays.is_tensor(values):
            return Ragged._of(values, _arrays.to_tensor(self.offsets, values.device), self.shape)
        return Ragged._of(values, _on_host(self.offsets), self.shape)

    def _numbers(self, first: int = 0) -> npt.NDArray[np.int64]:
        """The position of each item among the offsets, in the batch's shape."""
        return np.arange(first, first + math.prod(self.shape), dtype=np.int64).reshape(self.shape)

    def _run(self, first: int, shape: tuple[int, ...]) -> Any:
        """A view of neighbouring items."""
        offsets = self.offsets[first : first + math.prod(shape) + 1]
        values = self.values[int(offsets[0]) : int(offsets[-1])]
        return Ragged._of(values, offsets - offsets[0], shape) if shape else values

    def _take(self, numbers: npt.NDArray[np.int64]) -> Any:
        """A copy of the items with these positions."""
        if not numbers.ndim:
            return self._run(int(numbers), ())
        offsets = _arrays.to_numpy(self.offsets)
        starts, ends = offsets[numbers.ravel()], offsets[numbers.ravel() + 1]
        items = map(self.values.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        values = _arrays.join([self.values[:0], *items], None)
        return Ragged._of(values, _beside(values, _offsets(ends - starts)), numbers.shape)

    def _replaced(self, index: Any, items: Any) -> Any:
        """A copy that has `items` at `index`. One array goes to every position."""
        numbers, index = self._numbers(), _on_host(index)
        if not numbers[index].ndim or getattr(items, "ndim", None) == self.values.ndim:
            new = Ragged([items]).reshape(())
        else:
            new = _as_ragged(items, numbers[index].ndim)
        like = _arrays.zeros(self.values, (len(new.values), *self.values.shape[1:]))
        if len(like) and tuple(new.values.shape) != tuple(like.shape):
            raise ValueError(f"items of shape {tuple(new.values.shape[1:])} do not fit {self}")
        values = _arrays.fit(new.values, like) if len(like) else like
        numbers[index] = new._numbers(numbers.size)
        return _flat([self, Ragged._of(values, new.offsets, new.shape)])._take(numbers)


Ragged.__module__ = "stepring"


def _as_item(item: Any) -> Any:
    if isinstance(item, bytes):
        return np.frombuffer(item, np.uint8)
    array = item if _arrays.is_tensor(item) else np.asarray(item)
    if not array.ndim or array.dtype == object:
        raise TypeError(f"an item is a {type(item).__name__}")
    return array


def _as_ragged(column: Any, axes: int) -> Ragged:
    """A regular array has items of one length, along the axis after its first `axes`."""
    if isinstance(column, Ragged):
        return column
    if not hasattr(column, "shape") or column.dtype == object:
        return Ragged(column)
    shape, length, entry = column.shape[:axes], column.shape[axes], column.shape[axes + 1 :]
    values = column.reshape(math.prod(shape) * length, *entry)
    return Ragged._of(values, _offsets([length] * math.prod(shape)), tuple(shape))


def _end_to_end(arrays: Sequence[Any]) -> Any:
    # An empty list shows neither the type nor the shape of its entries.
    shown = [array for array in arrays if len(array)]
    return _arrays.join(shown or [max(arrays, key=lambda array: array.ndim)], None)


def _offsets(lengths: Any) -> npt.NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = np.cumsum(lengths)
    return offsets


def _beside(values: Any, array: npt.NDArray[Any]) -> Any:
    """`array` as a tensor on the device of `values`, if they are one."""
    return _arrays.to_tensor(array, values.device) if _arrays.is_tensor(values) else array


def _on_host(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_on_host, index))
    return _arrays.to_numpy(index) if _arrays.is_tensor(index) else index


def _flat(parts: Sequence[Ragged]) -> Ragged:
    values = _end_to_end([part.values for part in parts])
    lengths = np.concatenate([_arrays.to_numpy(part.lengths).ravel() for part in parts])
    return Ragged._of(values, _beside(values, _offsets(lengths)), lengths.shape)


def is_text(column: Any) -> bool:
    """Whether it is text as a sampler gives it: a `str`, or an object array of them."""
    if isinstance(column, np.ndarray):
        return column.dtype == object and all(isinstance(item, str) for item in column.flat)
    return isinstance(column, str)


def blank(like: Any, shape: tuple[int, ...]) -> Any:
    """A column of zeros, of empty items or of empty text."""
    if isinstance(like, Ragged):
        offsets = np.zeros(math.prod(shape) + 1, np.int64)
        return Ragged._of(like.values[:0], _beside(like.values, offsets), shape)
    return np.full(shape, "", object) if is_text(like) else _arrays.zeros(like, shape)


def join(parts: Sequence[Any], new_axis: int | None) -> Any:
    """Like `_arrays.join`, for columns of any kind. One Ragged among the parts makes a Ragged."""
    ragged = next((part for part in parts if isinstance(part, Ragged)), None)
    if ragged is None:
        parts = [np.array(part, object) if isinstance(part, str) else part for part in parts]
        return _arrays.join(parts, new_axis)
    parts = [_as_ragged(part, len(ragged.shape)) for part in parts]
    firsts = itertools.accumulate((math.prod(part.shape) for part in parts), initial=0)
    numbers = _arrays.join(list(map(Ragged._numbers, parts, firsts)), new_axis)
    return _flat(parts)._take(numbers) if new_axis else _flat(parts).reshape(numbers.shape)


def parts(column: Any) -> tuple[Any, Any, tuple[int, ...]] | None:
    """For the native module: a Ragged's values, offsets and shape, or text as a flat list."""
    if isinstance(column, Ragged):
        return column.values, column.offsets, column.shape
    if isinstance(column, np.ndarray) and is_text(column):
        return column.ravel().tolist(), None, column.shape
    return None
