"""What the wrappers that record environments share."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _arrays, _infos
from ._buffer import Buffer
from ._core import VectorWriter
from ._errors import SchemaError
from ._opening import attach
from ._ragged import Ragged
from ._rows import members
from ._schema import Field, Schema, _flatten, written_shape

BufferOrName: TypeAlias = "Buffer | str | os.PathLike[str]"
Extras: TypeAlias = Callable[[Any], Mapping[str, Any]]

#: A `max_length` for the fields given to `check_fit`, which compares only keys and shapes.
ANY_LENGTH = 1


def opened(buffer: BufferOrName, timeout: float | None) -> Buffer:
    """The buffer itself, or the one with this name."""
    return buffer if isinstance(buffer, Buffer) else attach(buffer, timeout=timeout)


def check_fit(schema: Schema, needed: Mapping[str, Any], remedy: str) -> None:
    """Refuse a schema that lacks the keys and shapes of the `needed` top-level fields."""
    if not schema.has_episodes:
        raise SchemaError(f"a table has no episodes to record: make the buffer with {remedy}")
    ours, theirs = _shapes(needed, needed), _shapes(schema.fields, needed)
    for key in {**ours, **theirs}:
        field = theirs.get(key)
        if key not in ours or field is None or not _holds(field, ours[key].shape):
            found = f"{field} in the buffer" if field else "missing from the buffer"
            wanted = ours.get(key, "no such key")
            raise SchemaError(
                f"{key!r} is {found}, and the env has {wanted}: make the buffer with {remedy}"
            )


def _shapes(fields: Mapping[str, Any], keys: Collection[str]) -> dict[str, Field]:
    flat = (entry for key in keys if key in fields for entry in _flatten(fields[key], key))
    return {entry.pop("key"): Field(**entry) for entry in flat}


def _holds(field: Field, shape: tuple[Any, ...]) -> bool:
    if field.shape[:1] == (None,):
        return bool(shape) and shape[1:] == field.shape[1:]
    # A writer takes one frame or a whole stack, which for a plain scalar is shape (1,).
    return shape in (field.shape, (field.stack, *field.shape), written_shape(field))


class ExtrasReader:
    """Gets a step's extras from its info: by the caller's function, or by the schema's keys.

    `fields` are the extras of a schema, of which the wrapper writes its `own` itself.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        function: Extras | None,
        defaults: Mapping[str, Any] | None,
        own: Collection[str] = (),
    ) -> None:
        if function is not None and not callable(function):
            raise SchemaError("extras must be a function from a step's info to a dict of values")
        self._function = function
        self._top_keys = [key for key in fields if key not in own]
        fields = _shapes(fields, self._top_keys)
        self._paths = {key: key.split("/") for key in fields}
        self._defaults = {
            key: np.zeros(field.shape, field.dtype)
            for key, field in fields.items()
            if field.mutable
        }
        for key, value in _flat(defaults or {}).items():
            if key not in fields:
                raise SchemaError(f"defaults has {key!r}, which is no extra: use {list(fields)}")
            try:
                self._defaults[key] = _default(value, fields[key], key)
            except ValueError as error:
                raise SchemaError(f"the default of {key!r} does not fit: {error}") from None
        self._has_defaults = bool(defaults)

    def of_step(self, info: Any, ended: Any) -> Mapping[str, Any]:
        """The extras of one env's step."""
        if self._function is None and not self._paths:
            return {}
        if ended:
            info = _infos.own_info(info)
        if self._function is not None:
            extras = self._function(info)
            if not self._has_defaults:
                return extras
            info = extras
        extras = {}
        for key, path in self._paths.items():
            value = _infos.lookup(info, path)
            extras[key] = self._defaults.get(key) if value is None else value
            if extras[key] is None:
                raise _infos.missing(key, "the env")
        return extras

    def of_steps(self, infos: Any, terminated: Any, truncated: Any, writer: VectorWriter) -> Any:
        """The extras of a vector env's step."""
        if self._function is None and not self._paths:
            return None
        is_step = writer._stepping()
        if not is_step.any():
            return None
        ended = _infos.ended(terminated, truncated)
        if ended.any():
            infos = _infos.own_infos(infos, ended, None if self._function else self._top_keys)
        if self._function is not None:
            extras = self._function(infos)
            if not self._has_defaults:
                return extras
            infos = extras
        return self.columns(infos, is_step)

    def columns(self, infos: Any, is_step: _infos.Mask) -> dict[str, Any]:
        """Each key's values in a vector env's infos. Only the rows of `is_step` need be right."""
        columns = {}
        for key, path in self._paths.items():
            values, given = _infos.column(infos, path, len(is_step))
            columns[key] = _infos.filled(key, values, given, is_step, self._defaults.get(key))
        return columns


def _default(value: Any, field: Field, key: str) -> Any:
    """`value` as one step's value of `field`."""
    if field.max_length is None:
        like = np.empty(field.shape, field.dtype)
        return np.broadcast_to(_arrays.fit(_arrays.plain(value, key), like), like.shape)
    if not field.shape:
        if not isinstance(value, str) or len(value.encode()) > field.max_length:
            raise ValueError(f"give a str of up to {field.max_length} bytes")
        return np.array(value, object)
    array = Ragged([value]).values
    if len(array) > field.max_length:
        raise ValueError(f"it is longer than the max_length of {field.max_length}")
    like = np.empty((len(array), *field.shape[1:]), field.dtype)
    return _arrays.fit(array, like).reshape(like.shape) if len(array) else like


def _flat(values: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts, by their full keys."""
    entries = members(values)
    if entries is None:
        raise SchemaError(f"defaults come as a dict, not as {type(values).__name__}")
    flat: dict[str, Any] = {}
    for key, value in entries.items():
        is_group = members(value) is not None
        flat |= _flat(value, f"{prefix}{key}/") if is_group else {f"{prefix}{key}": value}
    return flat
