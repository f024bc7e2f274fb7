"""A shard's side of Fifo and Epochs: naming its items, and sending those that a learner names.

An item's name is the shard's own id of its anchor. Ray may run any call twice, so only `claim`
changes anything that lasts, and it knows a repeat by its receipt.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import Sampler, _core
from ._ids import Ids
from ._rows import Rows

# A receipt is a consumer's random number, above a count of its claims.
SERIAL_BITS = 24
_RECEIPT = struct.Struct("Q")


class NextItems(NamedTuple):
    """The items that a shard's Fifo would give next, lane after lane."""

    ids: Ids
    depths: Ids
    """How many of them come before each in its lane."""
    lengths: Ids
    """A column for each key of `max_total`."""
    is_full: bool
    """Whether they reach `max_total`."""
    writers_wait: bool | None
    """Whether all of a queue's live writers wait for room. None if it has none."""


class Fetched(NamedTuple):
    """The rows of some items."""

    rows: Rows
    position: str
    """That of a Fifo which has drawn them."""
    at: float
    """The time on the shard's node."""


class Receipts:
    """Each consumer's last claim that took items, kept in a file if there is a `path`.

    The queue's position has the newest receipt, stored in the very swap that took the items. Each
    is copied here before the next replaces it, so no death of the actor can lose one.
    """

    def __init__(self, path: str | None) -> None:
        self._last: dict[int, tuple[int, int]] = {}
        self._file = None
        if path is not None:
            self._file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
            for place, (receipt,) in enumerate(_RECEIPT.iter_unpack(self._file.readall())):
                self._last[receipt >> SERIAL_BITS] = place, receipt

    @property
    def is_lasting(self) -> bool:
        return self._file is not None

    def __contains__(self, receipt: int) -> bool:
        return self._last.get(receipt >> SERIAL_BITS, (0, None))[1] == receipt

    def add(self, receipt: int) -> None:
        if receipt not in self:
            place, _ = self._last.get(receipt >> SERIAL_BITS, (len(self._last), None))
            if self._file is not None:
                os.pwrite(self._file.fileno(), _RECEIPT.pack(receipt), place * _RECEIPT.size)
            self._last[receipt >> SERIAL_BITS] = place, receipt


class ShardItems:
    """One learner's calls on its sampler of a shard. A `position` of None is the first."""

    def __init__(
        self, sampler: Sampler, rows: Callable[[Any], Rows], receipts: Callable[[], Receipts]
    ) -> None:
        self._sampler, self._items = sampler, _core.NamedItems(sampler._native)
        self._rows, self._receipts = rows, receipts
        self._first = self._items.position()

    def _move_to(self, position: str | None) -> None:
        self._items.set_position(position or self._first)

    def next_items(self, position: str | None, n: int) -> NextItems:
        self._move_to(position)
        # Writers may add items before they come to wait, so they are looked at first.
        writers_wait = self._items.writers_wait()
        ids, depths, is_full = self._items.next_items(n)
        _, lengths = self.measure(ids)
        return NextItems(ids, depths, lengths, is_full, writers_wait)

    def all_items(self) -> tuple[Ids, Ids, int]:
        """Runs of items: the first id and the count of each, and the step between their ids."""
        return self._items.all_items()

    def measure(self, ids: Ids) -> tuple[Any, Ids]:
        """Which items may be drawn, and their lengths."""
        return self._items.measure(ids)

    def fetch(self, ids: Ids, position: str | None, number: int) -> Fetched | None:
        """None if one of the items may no longer be drawn."""
        self._move_to(position)
        coded = self._items.fetch(ids, number)
        return coded and Fetched(self._rows(coded), self._items.position(), time.monotonic())

    def claim(self, ids: Ids, receipt: int, until: float) -> bool:
        """Take all of these items from the queue, or none. After `until`, nobody waits for them."""
        receipts = self._receipts()
        if receipts.is_lasting:
            receipts.add(self._items.receipt())
        if receipt in receipts or time.monotonic() >= until:
            return receipt in receipts
        # A learner on this node calls directly, and leaves the actor's receipt in place.
        if self._items.claim(ids, receipt if receipts.is_lasting else None):
            receipts.add(receipt)
        return receipt in receipts

    def counts(self, position: str | None) -> tuple[int, int]:
        self._move_to(position)
        return self._sampler.missed, self._sampler.passed_over

    def state(self, position: str | None) -> dict[str, Any]:
        self._move_to(position)
        return self._sampler.state_dict()

    def position(self, state: dict[str, Any] | None) -> str:
        """Where a `state` is, in the rows that this shard has now."""
        if state is None:
            return self._first
        self._sampler.load_state_dict(state | {"policy_version": None})
        return self._items.position()
