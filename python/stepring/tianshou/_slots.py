"""Tianshou's slot numbers, as an index of stepring's ids.

Its algorithms look steps up in arrays as long as the buffer, so a step needs a number below that.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from .._adapters import Ints, lane_bits


# The first release's pickles name this class, and hold its `ids`, `unfinished`, `written` and
# `newest`.
class Slots:
    """A ring of `size` slots for each lane. Two steps of an episode have neighbouring rows."""

    def __init__(self, size: int, lanes: int) -> None:
        self.size, self.lanes = size, lanes
        self.ids = np.full(size * lanes, -1)
        #: Steps that are not done and have no successor: the newest, and those that were cut.
        self.unfinished = np.zeros(size * lanes, bool)
        #: For each lane, the steps appended, and the id of the last.
        self.written = np.zeros(lanes, np.int64)
        self.newest = np.full(lanes, -1)
        self._lane_bits = lane_bits(lanes)
        self.row_stride = 1 << self._lane_bits
        #: Slots by the low bits of their ids.
        self._by_row, self._low_bits = np.zeros(1, np.int64), 0

    def fit(self, lane_rows: int) -> None:
        """Prepare for a buffer with so many rows in a lane."""
        self._low_bits = (self.row_stride << (lane_rows - 1).bit_length()) - 1
        self._by_row = np.zeros(self._low_bits + 1, np.int64)
        held = np.flatnonzero(self.ids >= 0)
        self._by_row[self.ids[held] & self._low_bits] = held

    def clear(self, lanes: list[int]) -> None:
        self.ids.reshape(self.lanes, -1)[lanes] = -1
        self.unfinished.reshape(self.lanes, -1)[lanes] = False
        self.written[lanes] = 0

    def lane_of(self, ids: Ints) -> Ints:
        return ids & (self.row_stride - 1)

    def at(self, lanes: Any, count: Any) -> Ints:
        """The slot of a lane's step number `count`."""
        slots: Ints = lanes * self.size + count % self.size
        return slots

    def append(self, step_id: int, done: bool) -> tuple[int, int]:
        """Give a slot to a new step, and return its lane and that slot.

        This is `extend` for one step, in plain integers, for speed.
        """
        lane = step_id & (self.row_stride - 1)
        count, first = self.written.item(lane), lane * self.size
        slot = first + count % self.size
        if step_id == self.newest.item(lane) + self.row_stride:
            self.unfinished[first + (count - 1) % self.size] = False
        self.ids[slot], self.unfinished[slot] = step_id, not done
        self._by_row[step_id & self._low_bits] = slot
        self.written[lane], self.newest[lane] = count + 1, step_id
        return lane, slot

    def extend(self, lane: int, ids: Ints, done: Any) -> Ints:
        """Give slots to a run of one lane's new steps, no longer than the ring."""
        counts = self.written[lane] + np.arange(len(ids))
        slots, before = self.at(lane, counts), self.at(lane, counts - 1)
        self.ids[slots], self.unfinished[slots] = ids, ~done
        self.unfinished[before[self.ids[before] == ids - self.row_stride]] = False
        self._by_row[ids & self._low_bits] = slots
        self.written[lane], self.newest[lane] = counts[-1] + 1, ids[-1]
        return slots

    def find(self, ids: Ints) -> tuple[Ints, npt.NDArray[np.bool_]]:
        """The slots of these ids, and which of them still have one."""
        slots = self._by_row[ids & self._low_bits]
        return slots, self.ids[slots] == ids

    def neighbours(self, slots: Any, direction: int) -> Any:
        """The next (1) or previous (-1) step in each episode, or the step itself if none is."""
        others, found = self.find(self.ids[slots] + direction * self.row_stride)
        return np.where(found, others, slots)[()]

    def newest_of(self, counts: Ints) -> Ints:
        """Each lane's newest `counts` slots, lane after lane, oldest first."""
        counts = np.minimum(counts, np.minimum(self.written, self.size))
        lanes = np.repeat(np.arange(self.lanes), counts)
        return self.at(lanes, np.arange(len(lanes)) + (self.written - np.cumsum(counts))[lanes])
