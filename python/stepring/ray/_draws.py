"""Asking the shards for rows: what a sampler's threads share, and what each has to itself."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from .. import Batch, Episodes, NotEnoughData, _core
from ._client import Client
from ._ids import Ids, Priorities, by_shard, priorities_by_shard
from ._items import Fetched
from ._rows import decoded
from ._shard import PolicyVersion, SamplerSpec, Shard, ShardDraw


class SamplerCalls:
    """One sampler's calls to the shards. Queued priorities travel with the next, in their order."""

    def __init__(self, client: Client, spec: SamplerSpec) -> None:
        self.client, self.spec = client, spec
        self.queued: deque[Priorities] = deque()
        self.policy = PolicyVersion()
        self.is_ragged = isinstance(spec.unit, Episodes) and spec.unit.max_length is None
        self._attached: dict[int, Shard] = {}
        self._lock = threading.RLock()

    @property
    def limits(self) -> list[int]:
        """Those of `max_total`."""
        return list((self.spec.options["max_total"] or {}).values())

    def assign_version(self, version: int) -> None:
        with self._lock:
            self.policy = PolicyVersion(version, self.policy.assignments + 1)

    def _raise_version(self, seen: PolicyVersion) -> None:
        """Follow what a shard has seen, unless the learner has assigned a version since."""
        with self._lock:
            is_current = seen.version is not None and seen.assignments == self.policy.assignments
            if is_current and (self.policy.version is None or seen > self.policy):
                self.policy = seen

    def draw(self, counts: Mapping[int, int], random: Generator) -> dict[int, ShardDraw]:
        # Learners share a shard's sampler, so each call brings its own seed.
        seeds = random.bit_generator.random_raw((len(counts), 4)).tolist()
        with self._lock:
            priorities, policy = self._take_queued(), self.policy
            arguments = {
                number: (self.spec, n, seed, policy, priorities.pop(number, None))
                for (number, n), seed in zip(counts.items(), seeds, strict=True)
            }
            if priorities:
                self.client.call("update_priorities", priorities)
            finish = self.client.start("draw", arguments, self._attached)
        draws: dict[int, ShardDraw] = finish(self.client.spec.patience)
        for draw in draws.values():
            self._raise_version(policy._replace(version=draw.policy_version))
        return draws

    def ask(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call a method of each shard's `ShardItems`, and again until all judge by one version."""
        while True:
            with self._lock:
                policy = self.policy
                calls = {it: (self.spec, policy, method, own) for it, own in arguments.items()}
                finish = self.client.start("items", calls, self._attached)
            answers = finish(self.client.spec.patience)
            for _, version in answers.values():
                self._raise_version(policy._replace(version=version))
            if len({version for _, version in answers.values()}) < 2:
                return {number: answer for number, (answer, _) in answers.items()}

    def silent(self, numbers: Collection[int]) -> str:
        """Names those of these shards that still exist, although they gave no answer."""
        shards = self.client.shard_map().shards
        return ", ".join(str(shards[number]) for number in numbers if number in shards)

    def fitting(self, lengths: Ids) -> tuple[int, bool]:
        """How many of these items a batch takes under `max_total`, and whether it is then full."""
        sums, limits = np.cumsum(lengths, axis=0), np.array(self.limits, float)
        count = max(int((sums <= limits).all(axis=1).sum()), min(len(lengths), 1))
        return count, bool((sums >= limits).any())

    def fetch(
        self, ids: Ids, positions: Mapping[int, str]
    ) -> tuple[Batch, dict[int, Fetched]] | None:
        """These items as a batch, and each shard's answer. None unless all can still be drawn."""
        return self._fetch(by_shard(ids), positions)

    def fetch_nothing(self) -> Batch:
        nothing = np.empty(0, np.int64)
        for number in self.client.shards():
            if found := self._fetch({number: (nothing, nothing)}, {}):
                return found[0]
        raise NotEnoughData(f"no shard of buffer {self.client.spec.name!r} answers")

    def _fetch(
        self, parts: Mapping[int, tuple[Any, Ids]], positions: Mapping[int, str]
    ) -> tuple[Batch, dict[int, Fetched]] | None:
        fetched = self.ask("fetch", {it: (parts[it][1], positions.get(it), it) for it in parts})
        if not all(map(fetched.get, parts)):
            return None
        sources = {number: fetched[number].rows for number in parts}
        columns = [rows.columns for rows in sources.values()]
        batch = _core.join_shard_rows(columns, [places.tolist() for places, _ in parts.values()])
        return decoded(batch, self.client.spec.schema, sources), fetched

    def send_queued(self) -> None:
        with self._lock:
            if priorities := self._take_queued():
                self.client.call("update_priorities", priorities)

    def _take_queued(self) -> dict[int, Priorities]:
        taken = [self.queued.popleft() for _ in range(len(self.queued))]
        return priorities_by_shard(*map(np.hstack, zip(*taken, strict=True))) if taken else {}


class DrawStream:
    """One thread's draws. Its generator and the shards' last shares of the mass decide the next."""

    def __init__(self, calls: SamplerCalls, random: Generator, shares: dict[int, float]) -> None:
        self.calls, self.random, self.shares, self.lock = calls, random, shares, threading.Lock()

    def spawn(self) -> DrawStream:
        with self.lock:
            seed = self.random.integers(1 << 63, size=4)
            return DrawStream(self.calls, np.random.default_rng(seed), self.shares)

    def draw(self, n: int, count: int, beta: float | None) -> Batch:
        """`count` batches of `n`, end to end."""
        with self.lock:
            while (batch := self._try_draw(n, count, beta)) is None:
                pass
        return batch

    def _try_draw(self, n: int, count: int, beta: float | None) -> Batch | None:
        """None if the shards changed during the draw.

        One round of calls is usually enough, as each shard is asked for a little more than its
        last share. One that gave fewer rows than the merge needs is asked again.
        """
        calls, replace = self.calls, self.calls.spec.replaces
        counts = {}
        for number, shard in calls.client.shards().items():
            # This node's rows cost no call, so they can wait until their number is known.
            share = 0 if shard.node == calls.client.node else self.shares.get(number, 0)
            counts[number] = _rows_to_request(n * count, share if replace else 1)
        draws = calls.draw(counts, self.random)
        if len({draw.policy_version for draw in draws.values()}) > 1:
            return None
        supplies = [draw.supply for draw in draws.values()]
        how = (n, count, replace, self.random.bit_generator.random_raw())

        def merge() -> tuple[list[int], Batch | None]:
            rows = [draw.rows.columns for draw in draws.values()]
            return _core.merge_shard_draws(supplies, rows, how, beta, calls.is_ragged)

        needed, batch = merge()
        total = sum(mass for _, mass, _ in supplies)
        self.shares = {number: it.supply[1] / total for number, it in draws.items() if it.supply[0]}
        if batch is None:
            short = {
                it: rows for it, rows in zip(draws, needed, strict=True) if rows > len(draws[it])
            }
            draws |= calls.draw(short, self.random)
            _, batch = merge()
        sources = {number: draw.rows for number, draw in draws.items()}
        return None if batch is None else decoded(batch, calls.client.spec.schema, sources)


def _rows_to_request(n: int, share: float) -> int:
    """Nearly always enough for a shard's part of `n` items: its mean and three deviations."""
    return min(n, math.ceil(n * share + 3 * math.sqrt(n * share * (1 - share))))
