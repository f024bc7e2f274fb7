"""Writing an adapter's steps, and moving them to a buffer that fits when theirs does not."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import Batch, Buffer, NoFreeLane, NotFound, Schema, VectorWriter, attach, create, remove
from ._adapters import Ints, as_given, chunks, deepest_stack, lane_bits, most_lane_rows
from ._lazy_buffer import LazyBuffer

Convert = Callable[[Batch], Any]


class Moved(NamedTuple):
    """The ids that the steps had before a move, ascending, and those that they have now."""

    before: Ints
    after: Ints

    def new_ids(self, ids: Ints) -> Ints:
        """-1 for a step that was left behind."""
        if not len(self.before):
            return np.full_like(ids, -1)
        at = np.searchsorted(self.before, ids).clip(max=len(self.before) - 1)
        return np.where(self.before[at] == ids, self.after[at], -1)


class GrowingWriter:
    """A vector writer whose lanes keep their newest `steps` steps, however short episodes are.

    Before a write, call `make_room` if `room` is 0. After it, lower `room` by the most steps that
    one lane took.
    """

    def __init__(self, rows: LazyBuffer, envs: int, steps: int) -> None:
        self._rows, self._steps = rows, steps
        self.writer = _claim(rows.get(), envs)
        #: The steps that each lane can take without losing one of its newest.
        self.room = 0

    @property
    def can_move(self) -> bool:
        """Other processes would go on writing to the old buffer, so a shared one stays."""
        return not self._rows.shared and len(self.writer.lanes) == self._rows.get().lanes

    def make_room(self) -> Moved | None:
        """Make `room` positive, by a move to more rows if need be."""
        buffer = self._rows.get()
        rows, most = buffer.capacity // buffer.lanes, most_lane_rows(buffer.schema, self._steps)
        if rows >= most or not self.can_move:
            self.room = sys.maxsize
            return None
        stack, spare = deepest_stack(buffer.schema), rows - self._steps
        ids, starts, ends = self._newest(buffer)
        starts, ends = starts[ends > starts], ends[ends > starts]
        spans = (ids[ends - 1] - ids[starts] >> lane_bits(buffer.lanes)) + 1
        used, starts_per_step = (
            int(spans.max(initial=0)),
            (spans / (ends - starts)).max(initial=1) - 1,
        )
        # A step that begins an episode takes a row, and up to a whole stack before it.
        free = rows - used - stack
        # Growing a little early keeps these counts rare, as each reads every id.
        if free > stack + spare // 16:
            self.room = free // (stack + 1)
            return None
        spare = max(2 * spare + 2 * stack, int(1.5 * starts_per_step * self._steps))
        moved = self.move(buffer.schema, lane_rows=min(self._steps + spare, most))
        self.room = 1
        return moved

    def clear(self) -> None:
        """Drop the steps of this writer's lanes, and no others."""
        buffer, lanes = self._rows.get(), self.writer.lanes
        buffer.clear(None if len(lanes) == buffer.lanes else lanes)

    def rejoin(self, obs: Any, envs: Any = None) -> Moved | None:
        """Let restored episodes go on, if the first observations written after it may do so.

        A restore cuts every open episode, and only a move opens them again. A cut does no harm,
        so it is not worth leaving behind whoever else holds the buffer.
        """
        buffer = self._rows.get()
        if self._rows.is_watched or not self.can_move:
            return None
        row_of = {env: row for row, env in enumerate(range(buffer.lanes) if envs is None else envs)}
        for lane, ids in enumerate(self._newest_ids(buffer)):
            if len(ids):
                last = buffer.get(ids[-1:])[0]
                is_open = not (last.terminated or last.truncated)
                if is_open and (lane not in row_of or _ends_with(last.next_obs, obs, row_of[lane])):
                    return self.move(buffer.schema)
        return None

    def move(
        self, schema: Schema, convert: Convert | None = None, lane_rows: int | None = None
    ) -> Moved:
        """Copy the steps, through `convert`, to a new buffer that takes the old one's place.

        Priorities are kept, and open episodes go on. If it fails, nothing has changed.
        """
        old = self._rows.get()
        draft = None if old.name is None else _draft_name(old.name)
        before, after = self._newest_ids(old), [np.zeros(0, np.int64)]
        try:
            _discard(draft)
            capacity = old.capacity if lane_rows is None else lane_rows * old.lanes
            new = create(draft, schema, capacity, old.lanes)
            writer = _claim(new, old.lanes)
            for lane, ids in enumerate(before):
                for steps in map(old.get, chunks(ids, old.schema)):
                    steps.priority = as_given(steps.priority)
                    after.append(writer.extend(convert(steps) if convert else steps, env=lane))
            if old.name is not None and draft is not None:
                os.replace(_file_of(draft), _file_of(old.name))
                new = attach(old.name)
        finally:
            _discard(draft)
        self.writer.close()
        self.writer, self.room = writer, 0
        self._rows.use(new)
        if self._rows.is_watched:
            warnings.warn(
                f"the steps have moved to {new!r}. A snapshotter or another process that holds the "
                "old buffer sees no new steps until it is started again",
                stacklevel=4,
            )
        ids = np.concatenate(before)
        order = np.argsort(ids)
        return Moved(ids[order], np.concatenate(after)[order])

    def _newest(self, buffer: Buffer) -> tuple[Ints, Ints, Ints]:
        """All ids, and where each lane's newest `steps` start and end among them."""
        held = buffer.read(fields=["lane"])
        counts = np.bincount(held.lane, minlength=buffer.lanes)
        ends = np.cumsum(counts)
        return held.id, ends - np.minimum(counts, self._steps), ends

    def _newest_ids(self, buffer: Buffer) -> list[Ints]:
        ids, starts, ends = self._newest(buffer)
        return [ids[start:end] for start, end in zip(starts, ends, strict=True)]


def _ends_with(stored: Any, given: Any, row: int) -> bool:
    """Whether a row of `given` is the observation `stored`, or the newest frame of it."""
    if isinstance(given, dict):
        return all(key in stored and _ends_with(stored[key], it, row) for key, it in given.items())
    values = np.ravel(given[row])
    return np.array_equal(np.ravel(stored)[-values.size :], values)


def _claim(buffer: Buffer, envs: int) -> VectorWriter:
    """The first lanes if they are free, since the later ones hold other processes' steps."""
    with ExitStack() as later_lanes:
        for lane in range(envs, buffer.lanes if buffer.steps_written else 0):
            with suppress(NoFreeLane):
                later_lanes.enter_context(buffer.writer(lane, timeout=0))
        with suppress(NoFreeLane):
            return buffer.vector_writer(envs, autoreset="disabled", timeout=0)
    # Trainers are full of reference cycles, so one that was dropped may still hold its lanes.
    gc.collect()
    return buffer.vector_writer(envs, autoreset="disabled", timeout=0)


def _draft_name(name: str) -> str:
    return f"{_file_of(name) if '/' in name else name}.moving"


def _file_of(name: str) -> Path:
    if "/" in name:
        return Path(name).resolve()
    return Path(os.environ.get("STEPRING_DIR") or "/dev/shm", f"stepring.{name}")


def _discard(name: str | None) -> None:
    if name is not None:
        with suppress(NotFound):
            remove(name)
