"""The buffer behind an adapter: created by the first write, and never another run's unasked."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt

from . import (
    AlreadyExists,
    Buffer,
    NotEnoughData,
    NotFound,
    Schema,
    SchemaError,
    attach,
    create,
    load,
)
from ._adapters import (
    Codecs,
    Name,
    checked_codecs,
    deepest_stack,
    lane_rows,
    scratch_file,
    whole_number,
    writer_pids,
)


class LazyBuffer:
    """Finds, creates and stores the buffer of one adapter.

    A buffer that has the name already is written to only with `resume`, or while it has no steps.
    One that another run is still writing may be read, and with `join_live` written too.
    Other processes then write to it, as they do to `extra_lanes`.
    """

    def __init__(
        self,
        name: Name,
        resume: bool = False,
        *,
        join_live: bool = False,
        extra_lanes: int = 0,
        episode_length: int | None = None,
        compression: Codecs = None,
    ) -> None:
        self.extra_lanes = whole_number("extra_lanes", extra_lanes, 0)
        if extra_lanes and name is None:
            raise SchemaError("extra_lanes needs a name, by which other processes can attach")
        self.name = name
        self.set_resume(resume)
        if episode_length is not None:
            episode_length = whole_number("episode_length", episode_length, 1)
        self.episode_length = episode_length
        self.compression = checked_codecs(compression)
        self.shared, self.join_live = join_live or extra_lanes > 0, join_live
        #: Whether anything but the adapter may hold the buffer.
        self.is_exposed = name is not None
        #: The buffer as it was last found.
        self.current: Buffer | None = None
        self._cache: dict[Any, Any] = {}
        self._cached_for: object = None
        self._is_ours = False
        self._name_is_left_over = not resume and _is_left_over(self._named())

    def set_resume(self, resume: bool) -> None:
        """Say whether it may go on from the steps under its name."""
        if resume and self.name is None:
            raise SchemaError("resume needs the name of the buffer to go on from")
        self.resume = resume

    @property
    def cache(self) -> dict[Any, Any]:
        """For samplers, and all else that holds only until the buffer is replaced or moves."""
        native = None if self.current is None else self.current._native
        if native is not self._cached_for:
            self._cached_for, self._cache = native, {}
        return self._cache

    def check_name(self) -> None:
        """Refuse now a name that the first write would refuse because an earlier run left it."""
        if self._name_is_left_over and (found := self._named()) is not None:
            raise self._taken(found)

    def find(self) -> Buffer | None:
        """The buffer to read, if there is one yet."""
        if self.current is None and not self._name_is_left_over:
            self.current = self._named()
        return self.current

    def get(self) -> Buffer:
        """The buffer to read."""
        if (buffer := self.find()) is None:
            self.check_name()
            raise NotEnoughData("the buffer is created with its first step: add one first")
        return buffer

    def open(self, schema: Schema, steps: int, lanes: int, spare_rows: int = 0) -> Buffer:
        """The buffer to write. A new one gets `schema`, compressed, and keeps `steps` steps a lane.

        One that exists keeps its own schema and size, which the caller checks.
        """
        if self._is_ours:
            assert self.current is not None
            if self.name is not None and self.current.name is None:
                self._take_name(self.current)
        elif (found := self._named() if self.current is None else self.current) is None:
            # A move ends the samplers that others have made, so only stacks are worth the risk.
            guess = not self.shared and (not self.is_exposed or deepest_stack(schema) > 1)
            rows = lane_rows(schema, steps, lanes, self.episode_length, guess) + spare_rows
            schema = schema._compressed(self.compression)
            self.use(create(self.name, schema, rows * lanes, lanes, exist_ok=self.join_live))
        elif self._may_write(found):
            self.use(found)
        else:
            raise self._taken(found)
        return self.get()

    def check_size(self, buffer: Buffer, steps: int, lanes: int) -> None:
        """Refuse a buffer that was found, unless it has episodes and room for `steps` a lane."""
        fits = buffer.lanes == lanes and buffer.capacity > steps * lanes
        if not (fits and buffer.schema.has_episodes):
            raise AlreadyExists(
                f"{str(self.name)!r} has {buffer.lanes} lanes and {buffer.capacity} rows, and this "
                f"trainer needs episodes, {lanes} lanes and more than {steps * lanes} rows: choose "
                "another name, or remove that buffer"
            )

    def check_compression(self, buffer: Buffer, wanted: Callable[[Schema], Schema]) -> None:
        """Refuse a buffer that was found, unless it is compressed as `wanted` would have it."""
        if wanted(buffer.schema) != buffer.schema:
            raise AlreadyExists(
                f"{str(self.name)!r} holds {buffer.schema}, which is not compressed as asked: "
                "leave out compression to take it as it is, or choose another name"
            )

    def compressed(self, schema: Schema) -> Schema:
        """A later schema with the codecs, or as it is if its images no longer suit them."""
        with suppress(SchemaError):
            return schema._compressed(self.compression)
        return schema

    def use(self, buffer: Buffer) -> None:
        """Make `buffer` this run's own. One without a name gets the name at the next `open`."""
        self.current, self._is_ours = buffer, True

    def snapshot(self) -> npt.NDArray[np.uint8] | None:
        """The rows as a file's bytes, mapped so that pickle needs no second copy in memory."""
        if (buffer := self.find()) is None:
            return None
        with scratch_file() as path:
            buffer.save(path)
            return np.asarray(np.memmap(path, np.uint8, "r"))

    def restore(self, snapshot: npt.NDArray[np.uint8] | None) -> None:
        """Take the rows of a `snapshot`. They stay private until something is written."""
        if snapshot is not None:
            with scratch_file() as path:
                snapshot.tofile(path)
                self.use(load(path))

    def _named(self) -> Buffer | None:
        try:
            return None if self.name is None else attach(self.name)
        except NotFound:
            return None

    def _may_write(self, found: Buffer) -> bool:
        is_this_run = self.join_live and not self._name_is_left_over
        return self.resume or is_this_run or found.steps_written == 0

    def _take_name(self, loaded: Buffer) -> None:
        """Put loaded rows under the name, unless that would lose or mix in steps."""
        found = self._named()
        if found is not None and found._lineage == loaded._lineage:
            ahead = found.steps_written - loaded.steps_written
            if (ahead == 0 and len(found) == len(loaded)) or (ahead > 0 and self.resume):
                return self.use(found)
        if found is not None and (found.steps_written or found.schema != loaded.schema):
            raise AlreadyExists(
                f"{str(self.name)!r} holds other steps than those that were loaded. To go on from "
                f"the loaded ones, run `stepring rm {self.name}`; to go on from those under the "
                "name, load nothing and pass resume=True, or set SB3's `replay_buffer.resume`"
            )
        with scratch_file() as path:
            loaded.save(path)
            if found is None:
                found = load(path, self.name)
            else:
                found.load(path)
        self.use(found)

    def _taken(self, found: Buffer) -> AlreadyExists:
        return AlreadyExists(
            f"{str(self.name)!r} holds {len(found):,} steps of another run. Pass resume=True to go "
            f"on from them, choose another name, or run `stepring rm {self.name}`"
        )


def _is_left_over(buffer: Buffer | None) -> bool:
    """Whether it has had steps, and nobody writes to it any more."""
    if buffer is None or buffer.steps_written == 0:
        return False
    if os.getpid() in writer_pids(buffer):
        # Trainers are full of reference cycles, so one that was dropped may still hold its lanes.
        gc.collect()
    return not any(writer_pids(buffer))
