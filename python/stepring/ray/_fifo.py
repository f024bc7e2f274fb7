"""Fifo over all shards: with a position of the learner's own, or taking from a queue.

The shards name their next items, the learner chooses among those, and only their rows are sent.
From a queue they are claimed last, once the learner has them, so no failure before that loses any.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.exceptions import RayError

from .. import Batch, NotEnoughData, Timeout
from . import _calls, _ids
from ._draws import SamplerCalls
from ._ids import Ids
from ._items import SERIAL_BITS, NextItems

# By shard. One that is missing has not been drawn from.
Positions = Mapping[int, str]


class FifoDraws:
    """Each item once for this learner. A draw gives the position that it leads to."""

    def __init__(self, calls: SamplerCalls, partial: bool) -> None:
        self.calls, self._partial = calls, partial

    def first_position(self) -> Positions:
        return self.calls.ask("position", dict.fromkeys(self.calls.client.shards(), (None,)))

    def draw(self, positions: Positions, n: int) -> tuple[Batch, Positions]:
        if n == 0:
            return self.calls.fetch_nothing(), positions
        while (found := self.calls.fetch(self.choose(positions, n), positions)) is None:
            pass
        batch, fetched = found
        return batch, {**positions, **{number: it.position for number, it in fetched.items()}}

    def choose(self, positions: Positions, n: int, without: Any = ()) -> Ids:
        """The cluster's ids of the next items. Its lanes get equal shares, as one machine's do."""
        shards = self.calls.client.shards().keys() - without
        found: dict[int, NextItems] = self.calls.ask(
            "next_items", {number: (positions.get(number), n) for number in shards}
        )
        if not found:
            raise NotEnoughData(f"no shard of buffer {self.calls.client.spec.name!r} answers")
        ids = np.concatenate([_ids.of_cluster(number, it.ids) for number, it in found.items()])
        depths = np.concatenate([it.depths for it in found.values()])
        lengths = np.concatenate([it.lengths for it in found.values()])
        # Lanes take turns in an order that changes as the items do, so that none starves.
        turns = np.random.default_rng(ids.view(np.uint64).sum()).permutation(len(ids))
        order = np.lexsort((turns, depths))[:n]
        count, is_full = self.calls.fitting(lengths[order])
        is_full |= any(it.is_full for it in found.values())
        is_stalled = {it.writers_wait for it in found.values()} - {None} == {True}
        if count < n and not (count and (self._partial or is_full or is_stalled)):
            raise NotEnoughData(
                f"{n} items were asked for, and the {len(found)} shards that answer have {count} "
                "that were not drawn; wait for the collectors, or give a timeout"
            )
        return ids[np.sort(order[:count])]

    def stored(self, positions: Positions) -> dict[str, Any]:
        shards = self.calls.client.shard_map(fresh=True).shards.keys() & positions.keys()
        states = self._ask_all("state", {number: (positions[number],) for number in shards})
        return {"fifo": [[number, state] for number, state in states.items()]}

    def loaded(self, stored: Mapping[str, Any]) -> Positions:
        states = {int(number): dict(state) for number, state in stored["fifo"]}
        shards = self.calls.client.shard_map(fresh=True).shards
        return self._ask_all("position", {number: (states.get(number),) for number in shards})

    def _ask_all(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        answers = self.calls.ask(method, arguments)
        if silent := self.calls.silent(arguments.keys() - answers.keys()):
            raise Timeout(f"nothing was done, as there is no answer from {silent}: try again")
        return answers


@dataclass
class _Claim:
    """Rows of a batch that count as taken once their shard says so."""

    arguments: tuple[Ids, int, float]
    batch: Batch
    rows: Any
    is_won: bool = False


class QueueDraws(FifoDraws):
    """Each item once among all learners. The positions are the shards' own."""

    def __init__(self, calls: SamplerCalls, partial: bool) -> None:
        super().__init__(calls, partial)
        self._name = secrets.randbits(63 - SERIAL_BITS) + 1
        self._serial = 0
        self._claims: dict[int, _Claim] = {}
        self._was_short = False

    def first_position(self) -> Positions:
        return {}

    def draw(self, positions: Positions, n: int) -> tuple[Batch, Positions]:
        if n == 0:
            return self.calls.fetch_nothing(), positions
        # A draw that was interrupted, or met a silent shard, may have left claims open.
        while (batch := self._settle(n)) is None:
            # A learner that waits for items asks for no turn until there are enough.
            if self._was_short:
                self.choose({}, n, self._claims.keys())
            with self._turn():
                self._was_short = True
                ids = self.choose({}, n, self._claims.keys())
                self._was_short = False
                self._begin_claims(ids)
                self._send_claims(self.calls.client.spec.patience)
        return batch, positions

    def _begin_claims(self, ids: Ids) -> None:
        if (found := self.calls.fetch(ids, {})) is None:
            return
        batch, fetched = found
        self._serial = (self._serial + 1) % (1 << SERIAL_BITS)
        receipt, patience = (
            self._name << SERIAL_BITS | self._serial,
            self.calls.client.spec.patience,
        )
        self._claims |= {
            number: _Claim((own, receipt, fetched[number].at + patience), batch, rows)
            for number, (rows, own) in _ids.by_shard(ids).items()
        }

    def _send_claims(self, seconds: float) -> None:
        """Ask until each claim has an answer, for up to `seconds` while an actor is replaced."""
        deadline = time.monotonic() + seconds
        while open_ := {
            it: claim.arguments for it, claim in self._claims.items() if not claim.is_won
        }:
            answers = self.calls.ask("claim", open_)
            for number in open_:
                if answers.get(number):
                    self._claims[number].is_won = True
                elif number in answers or not self.calls.silent([number]):
                    del self._claims[number]
            if open_.keys() - answers.keys():
                if time.monotonic() >= deadline:
                    return
                time.sleep(0.05)

    def _settle(self, n: int) -> Batch | None:
        """Up to `n` rows that have been won, of one batch."""
        self._send_claims(0)
        won = {number: claim for number, claim in self._claims.items() if claim.is_won}
        if not won:
            return None
        whole = next(iter(won.values())).batch
        won = {number: claim for number, claim in won.items() if claim.batch is whole}
        rows = np.sort(np.concatenate([claim.rows for claim in won.values()]))[:n]
        batch = whole if len(rows) == len(whole) else whole[rows]
        for number, claim in won.items():
            claim.rows = claim.rows[claim.rows > rows[-1]]
            if not len(claim.rows):
                del self._claims[number]
        return batch

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Keeps other learners from choosing the same items, which would leave both a short batch.

        Nothing is lost or repeated without it, so a directory that does not answer stops nobody.
        """
        client = self.calls.client
        try:
            with contextlib.suppress(RayError):
                ask = client.directory.has_turn.remote
                while not _calls.result(ask(self._name), client.spec.patience):
                    time.sleep(0.001)
            yield
        finally:
            client.directory.end_turn.remote(self._name)

    def stored(self, positions: Positions) -> dict[str, Any]:
        return {"queue": True}

    def loaded(self, stored: Mapping[str, Any]) -> Positions:
        if "queue" not in stored:
            raise KeyError("queue")
        return {}
