"""The fields in which the SB3 adapter keeps observations, with stacks as their frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from . import Field, SchemaError
from ._adapters import whole_number
from ._schema import written_shape

_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# The least that SB3's CnnPolicy takes.
_PICTURE_SIDE = 36


def by_key(value: Any) -> Mapping[str, Any]:
    """An observation that is no Dict has the one key ""."""
    return value if isinstance(value, Mapping) else {"": value}


def check_space(space: Any, what: str) -> None:
    if not isinstance(space, _SPACES):
        raise SchemaError(
            f"{what} is a {type(space).__name__}, and SB3's algorithms take Box, Discrete, "
            "MultiDiscrete and MultiBinary, or a flat Dict of observations: flatten it"
        )


def observation_spaces(space: Any) -> dict[str, Any]:
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    for key, part in parts.items():
        check_space(part, f"the observation {key!r}" if key else "the observation space")
    return parts


def stack_axes(space: Any, pictures_only: bool) -> list[int]:
    """The axes along which an image may be a stack, the likelier first."""
    if not (isinstance(space, spaces.Box) and len(space.shape) >= 3):
        return []
    last = len(space.shape) - 1
    axes = [last, 0] if space.shape[last] < space.shape[0] else [0]
    axes = [axis for axis in axes if space.shape[axis] > 1]
    return [axis for axis in axes if not pictures_only or _is_picture(space, axis)]


def field_of(space: Any, frames: int = 1, axis: int = 0, pad: Any = "zero") -> Field:
    if frames == 1:
        return Field(space.shape, space.dtype)
    if axis == 0 and space.shape[0] == frames:
        return Field(space.shape[1:], space.dtype, stack=frames, pad=pad)
    frame = [size // frames if at == axis else size for at, size in enumerate(space.shape)]
    return Field(frame, space.dtype, stack=frames, pad=pad, join_axis=axis)


def holds(field: Any, space: Any) -> bool:
    """Whether `field` is one of the ways to keep this space."""
    if not isinstance(field, Field) or field.dtype != space.dtype or field.mutable:
        return False
    shape = written_shape(field)
    # The first release gave the frames of a stack of channels an axis of their own.
    is_apart = field.stack > 1 and field.join_axis is None and bool(field.shape)
    return shape == space.shape or (is_apart and (shape[0] * shape[1], *shape[2:]) == space.shape)


def declared_fields(parts: dict[str, Any], stacks: int | Mapping[str, int]) -> dict[str, Field]:
    fields = {key: field_of(space) for key, space in parts.items()}
    by_part = stacks if isinstance(stacks, Mapping) else dict.fromkeys(parts, stacks)
    for key, given in by_part.items():
        if key not in parts:
            raise SchemaError(f"frame_stack names {key!r}, which observations do not have")
        space, frames = parts[key], whole_number("frame_stack", given, 1)
        if frames == 1:
            continue
        ends = [*stack_axes(space, True), 0, len(space.shape) - 1] if space.shape else []
        if not (axes := [axis for axis in ends if space.shape[axis] % frames == 0]):
            raise SchemaError(
                f"frame_stack is {frames}, which divides neither the first nor the last axis of "
                f"{key or 'the observation'}, of shape {space.shape}"
            )
        fields[key] = field_of(space, frames, axes[0])
    return fields


def seen_field(space: Any, axes: list[int], obs: Any, next_obs: Any) -> Field:
    """A stack, if in this step frames that differ moved along one of `axes`."""
    for axis in axes:
        before, after = (
            _axis_first(np.reshape(it, (-1, *space.shape)), axis) for it in (obs, next_obs)
        )
        channels = space.shape[axis]
        for shift in range(1, channels // 2 + 1):
            is_telling = before[:, shift:].any() and not np.array_equal(before, after)
            if channels % shift == 0 and is_telling and _has_moved(before, after, shift):
                pad = "repeat" if before[:, 0].any() else "zero"
                return field_of(space, channels // shift, axis, pad)
    return field_of(space)


def moves_on(field: Field, obs: Any, next_obs: Any) -> bool:
    """Whether each env's stack, in the form that a writer takes, moved on by one frame."""
    before, after = (_axis_first(it, field.join_axis or 0) for it in (obs, next_obs))
    return _has_moved(before, after, before.shape[1] // field.stack)


def formed(value: Any, forms: Mapping[str, tuple[Any, Any]]) -> Any:
    """An observation in the type and shape that `forms` has for each key."""
    if "" in forms:
        dtype, shape = forms[""]
        return np.asarray(value, dtype).reshape(shape)
    return {key: np.asarray(value[key], it).reshape(shape) for key, (it, shape) in forms.items()}


def _is_picture(space: Any, channel_axis: int) -> bool:
    sides = space.shape[1:3] if channel_axis == 0 else space.shape[:2]
    return bool(space.dtype == np.uint8 and min(sides) >= _PICTURE_SIDE)


def _axis_first(observations: Any, axis: int) -> Any:
    """A view with this axis of each observation right after the axis of envs."""
    return np.moveaxis(observations, axis + 1, 1)


def _has_moved(before: Any, after: Any, shift: int) -> bool:
    """Whether each env's observation moved by `shift` along its first axis, to the bit."""
    return bool(before[:, shift:].tobytes() == after[:, :-shift].tobytes())
