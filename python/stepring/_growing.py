"""The writer of an adapter. When the steps outgrow their buffer, it has the core move them."""

from __future__ import annotations

import gc
import sys
from contextlib import ExitStack, suppress

from . import Buffer, NoFreeLane, Schema, VectorWriter
from ._adapters import most_lane_rows
from ._lazy_buffer import LazyBuffer


class GrowingWriter:
    """A vector writer whose lanes keep their newest `steps` steps, however short episodes are.

    Before a write, call `make_room` if `room` is 0. After it, lower `room` by the most steps that
    one lane took.
    """

    def __init__(self, rows: LazyBuffer, envs: int, steps: int) -> None:
        self._rows, self._steps, buffer = rows, steps, rows.get()
        #: False if other processes write to the buffer too, since they could not follow a move.
        self.can_move = not rows.shared and envs == buffer.lanes
        #: The steps that each lane can take without losing one of its newest.
        self.room = 0
        if self.can_move and not rows.is_exposed:
            # A restore cuts every open episode. That can be taken back while no sampler knows it.
            rows.cache.clear()
            self.writer = buffer._native.continuing_writer()
        else:
            self.writer = _claim(buffer, envs)

    def make_room(self) -> None:
        """Make `room` positive, by a move to more rows if need be."""
        buffer = self._rows.get()
        if not self.can_move:
            self.room = sys.maxsize
        while not self.room:
            most_rows = most_lane_rows(buffer.schema, self._steps)
            self.room, capacity = buffer._native.room_for(self._steps, most_rows)
            if not self.room:
                self.move(buffer.schema, capacity)

    def move(self, schema: Schema, capacity: int | None = None) -> None:
        """Move the steps to a buffer with more rows, new keys, wider types or whole stacks.

        They keep their ids, and open episodes go on. If it fails, nothing has changed.
        """
        buffer, old_writer = self._rows.get(), self.writer
        self.writer = buffer._native.move_to(schema._json, capacity or buffer.capacity)
        self.room = 0
        old_writer.close()
        # The samplers of the old buffer would keep its memory.
        self._rows.cache.clear()

    def clear(self) -> None:
        """Drop the steps of this writer's lanes, and no others."""
        buffer, lanes = self._rows.get(), self.writer.lanes
        buffer.clear(None if len(lanes) == buffer.lanes else lanes)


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
