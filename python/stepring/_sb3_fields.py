"""The fields in which the SB3 adapter keeps observations, with stacks as their frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from . import Field, SchemaError
from ._adapters import whole_number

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


def may_be_stack(space: Any, pictures_only: bool) -> bool:
    if not (isinstance(space, spaces.Box) and len(space.shape) >= 3 and space.shape[0] > 1):
        return False
    is_picture = space.dtype == np.uint8 and min(space.shape[1:3]) >= _PICTURE_SIDE
    return bool(is_picture or not pictures_only)


def field_of(space: Any, frames: int = 1, pad: Any = "zero") -> Field:
    if frames == 1:
        return Field(space.shape, space.dtype)
    channels, rest = space.shape[0] // frames, space.shape[1:]
    return Field(rest if channels == 1 else (channels, *rest), space.dtype, stack=frames, pad=pad)


def holds(field: Any, space: Any) -> bool:
    """Whether `field` is one of the ways to keep this space."""
    if not isinstance(field, Field) or (field.stack > 1 and not _divides(field.stack, space)):
        return False
    return field == field_of(space, field.stack, field.pad)


def declared_fields(parts: dict[str, Any], stacks: int | Mapping[str, int]) -> dict[str, Field]:
    fields = {key: field_of(space) for key, space in parts.items()}
    by_part = stacks if isinstance(stacks, Mapping) else dict.fromkeys(parts, stacks)
    for key, given in by_part.items():
        if key not in parts:
            raise SchemaError(f"frame_stack names {key!r}, which observations do not have")
        frames = whole_number("frame_stack", given, 1)
        if frames > 1 and not _divides(frames, parts[key]):
            raise SchemaError(
                f"frame_stack is {frames}, which does not divide the first axis of "
                f"{key or 'the observation'}, of shape {parts[key].shape}"
            )
        fields[key] = field_of(parts[key], frames)
    return fields


def seen_field(space: Any, obs: Any, next_obs: Any) -> Field:
    """A stack, if in this step frames that differ moved along the first axis."""
    channels = space.shape[0]
    before, after = (np.reshape(it, (-1, *space.shape)) for it in (obs, next_obs))
    for shift in range(1, channels // 2 + 1):
        is_telling = before[:, shift:].any() and not np.array_equal(before, after)
        if channels % shift == 0 and is_telling and moves_on(before, after, shift):
            return field_of(space, channels // shift, "repeat" if before[:, 0].any() else "zero")
    return field_of(space)


def moves_on(before: Any, after: Any, shift: int) -> bool:
    """Whether each env's observation moved by `shift` along its first axis, to the bit."""
    return bool(before[:, shift:].tobytes() == after[:, :-shift].tobytes())


def formed(value: Any, forms: Mapping[str, tuple[Any, Any]]) -> Any:
    """An observation in the type and shape that `forms` has for each key."""
    if "" in forms:
        return np.asarray(value, forms[""][0]).reshape(forms[""][1])
    return {key: np.asarray(value[key], it).reshape(shape) for key, (it, shape) in forms.items()}


def _divides(frames: int, space: Any) -> bool:
    return bool(space.shape) and space.shape[0] % frames == 0
