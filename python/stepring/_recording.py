"""What the wrappers that record environments share."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from ._buffer import Buffer, attach
from ._errors import SchemaError
from ._schema import Field, Schema, _flatten

BufferOrName: TypeAlias = "Buffer | str | os.PathLike[str]"
Extras: TypeAlias = Callable[[Any], Mapping[str, Any]]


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


def _holds(field: Field, shape: tuple[int, ...]) -> bool:
    # A writer takes one frame or a whole stack, which for a plain scalar is shape (1,).
    return shape in (field.shape, (field.stack, *field.shape))


def extras_reader(schema: Schema, extras: Extras | None, own: Collection[str] = ()) -> Extras:
    """`extras`, or else what picks from an `info` the schema's extras other than our `own`."""
    if extras is not None:
        if not callable(extras):
            raise SchemaError("extras must be a function from a step's info to a dict of values")
        return extras
    keys = [key for key in schema.extras if key not in own]
    return lambda info: {key: info[key] for key in keys if key in info}
