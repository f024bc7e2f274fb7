"""What the adapters share: checking options, and sizing a buffer by its steps."""

from __future__ import annotations

import math
import operator
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from . import Buffer, Field, Schema, SchemaError
from ._paths import flattened, nested

Name: TypeAlias = "str | os.PathLike[str] | None"
Codecs: TypeAlias = "str | Mapping[Any, Any] | None"
Ints: TypeAlias = npt.NDArray[np.int64]

# A first guess at the rows for episodes' first observations: as many as fit these bytes, and
# enough for episodes of this mean length.
_START_ROW_BYTES = 32 << 20
_EPISODE_LENGTH = 16
_CHUNK_BYTES = 16 << 20
_PRIORITY_EPSILON = 1e-6


def whole_number(name: str, value: Any, least: int) -> int:
    """Sizes are often written as 1e6."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not hasattr(value, "__index__") or value < least:
        raise SchemaError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


def refuse_options(options: dict[str, Any], known: str) -> None:
    if options:
        raise SchemaError(f"{', '.join(options)}: no such option here; there are {known}")


def checked_codecs(compression: Any) -> Codecs:
    """A copy in plain dicts. The fields are not known yet, so this checks just the names."""
    if isinstance(compression, Mapping):
        return {key: checked_codecs(inner) for key, inner in compression.items()}
    Schema.table({"image": Field((8, 8), "uint8", compression=compression)})
    return cast("str | None", compression)


def with_fields(schema: Schema, fields: Mapping[str, Field]) -> Schema:
    """`schema` with these fields, by path, added or in place of its own."""
    both = nested(flattened(schema.fields) | dict(fields))
    if not schema.has_episodes:
        return Schema.table(both)
    return Schema(both.pop("obs"), both.pop("action"), both.pop("reward"), both)


def text_field(field: Field, texts: npt.NDArray[Any]) -> Field:
    """`field`, or one that takes longer text if any of `texts` needs it."""
    assert field.max_length is not None
    longest = most_bytes(texts)
    # Doubling keeps the moves few.
    longer = Field((), "str", max_length=1 << longest.bit_length())
    return field if longest <= field.max_length else longer


def most_bytes(texts: npt.NDArray[Any]) -> int:
    """The length of the longest in UTF-8. The writer refuses a string that has no such form."""
    return max((len(text.encode(errors="replace")) for text in texts.flat), default=0)


def leaves(fields: Any) -> list[Field]:
    return list(flattened({"": fields}).values())


def row_bytes(schema: Schema) -> int:
    """The size of a row's arrays before compression. Values that vary in length do not count."""
    fixed = (field for field in leaves(schema.fields) if field.max_length is None)
    return sum(math.prod(field.shape) * field.dtype.itemsize for field in fixed)


def deepest_stack(schema: Schema) -> int:
    return max(field.stack for field in leaves(schema.fields))


def lane_bits(lanes: int) -> int:
    """The low bits of an id that hold its lane. The bits above them hold its row's number."""
    return (lanes - 1).bit_length()


def most_lane_rows(schema: Schema, steps: int) -> int:
    """The rows that `steps` steps take if each begins an episode."""
    stack = deepest_stack(schema)
    return steps + (steps + 2) * stack if schema.has_episodes else steps


def lane_rows(
    schema: Schema, steps: int, lanes: int, episode_length: int | None, guess: bool
) -> int:
    """The rows in which a lane keeps `steps` steps and their episodes' first observations.

    Without an `episode_length`, and unless it may `guess` one, every step gets room to begin one.
    """
    stack, starts = deepest_stack(schema), steps
    if episode_length is not None or guess:
        starts = math.ceil(1.125 * steps / (episode_length or _EPISODE_LENGTH)) + 2 * stack
    if episode_length is None:
        starts = max(starts, _START_ROW_BYTES // max(row_bytes(schema) * lanes, 1))
    return min(steps + starts + 2 * stack, most_lane_rows(schema, steps))


def as_given(priorities: Any) -> Any:
    """Stored priorities without the epsilon, which writing them will add again."""
    return (priorities.astype(np.float64) - _PRIORITY_EPSILON).clip(0)


def steps_held(buffer: Buffer, most: int) -> Ints:
    """For each lane, up to `most`."""
    return np.array([min(lane["steps"], most) for lane in buffer.stats()["lanes"]], np.int64)


def writer_pids(buffer: Buffer) -> list[int | None]:
    """For each lane, the process that writes it."""
    return [lane["writer_pid"] for lane in buffer.stats()["lanes"]]


def chunks(steps: Ints, schema: Schema) -> list[Ints]:
    """Pieces to read at a time, so that whole stacks never exist for all steps at once."""
    size = 1 + _CHUNK_BYTES // (64 + 2 * row_bytes(schema) * deepest_stack(schema))
    return [steps[start : start + size] for start in range(0, len(steps), size)]


@contextmanager
def scratch_file() -> Iterator[Path]:
    """A file with no folder of its own, which NFS could not remove while the file is mapped."""
    descriptor, path = tempfile.mkstemp(".h5", "stepring-")
    os.close(descriptor)
    try:
        yield Path(path)
    finally:
        os.unlink(path)
