"""The fields for Tianshou's steps, whose types and keys only the steps themselves show."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from .. import Field, Schema
from .._adapters import most_bytes, text_field

# The first width of text in arrays and stacks.
_TEXT_BYTES = 64
_PARTS = {"obs": "obs", "next_obs": "obs", "action": "action"}


def schema_for(rows: dict[str, Any], stack: int, mutable_reward: bool) -> Schema:
    """A schema for these columns. An env may reset to integers, so `next_obs` comes first."""
    obs = _widened(_widened(None, rows["next_obs"], stack), rows["obs"], stack)
    reward = Field(rows["reward"].shape[1:], rows["reward"].dtype, mutable=mutable_reward)
    return Schema(obs, _widened(None, rows["action"], 1), reward)


def widened(schema: Schema, rows: dict[str, Any], stack: int) -> Schema:
    """`schema`, with the keys and the wider types that these columns need."""
    obs = _widened(_widened(schema.obs, rows["next_obs"], stack), rows["obs"], stack)
    action = _widened(schema.action, rows["action"], 1)
    return Schema(obs, action, _widened(schema.reward, rows["reward"], 1))


def completed(rows: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """As in Tianshou, a key that a step lacks is zero."""
    count, fields = len(rows["reward"]), schema.fields
    return rows | {key: _completed(rows[key], fields[part], count) for key, part in _PARTS.items()}


def _widened(fields: Any, values: Any, stack: int) -> Any:
    """A mistake that no type can mend, such as another shape, is left for the writer to name."""
    if isinstance(values, dict):
        if isinstance(fields, Field):
            return fields
        fields = fields or {}
        wider = {key: _widened(fields.get(key), it, stack) for key, it in values.items()}
        return fields | wider
    if isinstance(fields, dict):
        return fields
    if values.dtype == object:
        return _for_text(fields, values, stack)
    if fields is None:
        return Field(values.shape[1:], values.dtype, stack=stack)
    if fields.dtype.kind in "SU" or _holds(fields.dtype, values):
        return fields
    # JPEG takes no type that is wider than a byte.
    wider_type, codec = np.promote_types(fields.dtype, values.dtype), fields.compression
    return replace(fields, dtype=wider_type, compression=codec and "lossless")


def _for_text(field: Field | None, texts: Any, stack: int) -> Field:
    """A text field has one string and no stack, so any other text is bytes of a fixed width."""
    if field is None and texts.ndim == stack == 1:
        field = Field((), "str")
    elif field is None:
        field = Field(texts.shape[1:], f"S{_TEXT_BYTES}", stack=stack)
    if field.dtype.kind == "U":
        return text_field(field, texts)
    if field.dtype.kind != "S" or (longest := most_bytes(texts)) <= field.dtype.itemsize:
        return field
    # Doubling keeps the moves few.
    return replace(field, dtype=np.dtype(f"S{1 << (longest - 1).bit_length()}"))


def _holds(dtype: np.dtype[Any], values: Any) -> bool:
    """Floats may lose digits, as in Tianshou, but no value may be cut off or overflow."""
    with np.errstate(all="ignore"):
        stored = values.astype(dtype)
    if dtype.kind == "f":
        return np.array_equal(np.isfinite(stored), np.isfinite(values))
    return np.array_equal(stored, values)


def _completed(values: Any, fields: Any, count: int) -> Any:
    if values is None and isinstance(fields, Field):
        return np.zeros((count, *fields.shape), fields.dtype)
    if isinstance(fields, Field) or not isinstance(values, dict | None):
        return values
    return {key: _completed((values or {}).get(key), it, count) for key, it in fields.items()}
