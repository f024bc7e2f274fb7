"""Asking the shards for rows: what a sampler's threads share, and what each has to itself."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping

import numpy as np

from .._errors import NotEnoughData
from .._options import Episodes
from . import _merge
from ._link import Link, routed
from ._shard import Columns, Part, Policy, Priorities, Recipe, Shard


class Channel:
    """One sampler's calls. Priorities that were held back travel with the next, in their order."""

    def __init__(self, link: Link, recipe: Recipe) -> None:
        self.link, self.recipe = link, recipe
        self.held: deque[Priorities] = deque()
        self.policy = Policy()
        self.no_rows: Columns = {}
        self._attached: dict[int, Shard] = {}
        self._lock = threading.RLock()

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.recipe.unit, Episodes) and self.recipe.unit.max_length is None

    def assign_version(self, version: int) -> None:
        with self._lock:
            self.policy = Policy(version, self.policy.assignments + 1)

    def _raise_version(self, seen: Policy) -> None:
        """Follow what a shard has seen, unless the learner has assigned a version since."""
        with self._lock:
            version, assignments = self.policy
            is_current = seen.version is not None and seen.assignments == assignments
            if is_current and (version is None or seen > self.policy):
                self.policy = seen

    def ask(self, counts: Mapping[int, int], random: np.random.Generator) -> dict[int, Part]:
        # Seeds from here keep a seeded learner's batches the same, whoever else samples.
        seeds = random.bit_generator.random_raw((len(counts), 4)).tolist()
        with self._lock:
            priorities, policy = self._take_held(), self.policy
            arguments = {
                number: (self.recipe, n, seed, policy, priorities.pop(number, None))
                for (number, n), seed in zip(counts.items(), seeds, strict=True)
            }
            if priorities:
                self.link.call("update_priorities", priorities)
            finish = self.link.start("draw", arguments, self._attached)
        parts: dict[int, Part] = finish()
        for part in parts.values():
            self._raise_version(policy._replace(version=part.policy_version))
            if not len(part):
                self.no_rows = part.rows
        return parts

    def send_held(self) -> None:
        with self._lock:
            if priorities := self._take_held():
                self.link.call("update_priorities", priorities)

    def _take_held(self) -> dict[int, Priorities]:
        if not self.held:
            return {}
        ids, values = zip(*[self.held.popleft() for _ in range(len(self.held))], strict=True)
        return routed((np.concatenate(ids), np.concatenate(values)))


class Drawer:
    """A sequence of draws, which its generator and the shards' last shares decide."""

    def __init__(
        self, channel: Channel, random: np.random.Generator, shares: dict[int, float]
    ) -> None:
        self.channel, self.random, self.shares = channel, random, shares
        self.lock = threading.Lock()

    def spawn(self) -> Drawer:
        with self.lock:
            seed = self.random.integers(1 << 63, size=4)
            return Drawer(self.channel, np.random.default_rng(seed), self.shares)

    def draw(self, n: int, count: int, beta: float | None) -> Columns:
        """`count` batches of `n`, end to end."""
        with self.lock:
            while (rows := self._try(n, count, beta)) is None:
                pass
        return rows

    def _try(self, n: int, count: int, beta: float | None) -> Columns | None:
        """None if the shards changed under the draw.

        One round of calls is usually enough. Each shard is asked for a little more than its share
        of last time, and answers with its present mass too. Those masses decide where each item
        comes from; as a shard's rows are independent draws, its first few are as good as any.
        """
        channel, total = self.channel, n * count
        replace, members = channel.recipe.order.replace, channel.link.members()
        counts = dict.fromkeys(members, total)
        if replace:
            for number, member in members.items():
                # This node's rows can wait until their number is known.
                share = 0 if member.node == channel.link.node else self.shares.get(number, 0)
                counts[number] = _merge.enough(total, share)
        parts = channel.ask(counts, self.random)
        if len({part.policy_version for part in parts.values()}) > 1:
            return None
        if total == 0 and channel.no_rows:
            return {key: column.copy() for key, column in channel.no_rows.items()}
        items = sum(part.items for part in parts.values())
        if items < (1 if replace else max(total, 1)):
            raise NotEnoughData(
                f"{n} items were asked for, and the {len(parts)} shards that answer have {items} "
                "eligible; wait for the collectors, or give a timeout"
            )
        self.shares = _merge.shares_of(parts)
        if replace:
            sources = _merge.with_replacement(self.random, self.shares, total)
        elif all(len(part) == min(total, part.items) for part in parts.values()):
            sources = _merge.without_replacement(self.random, parts, total)
        else:
            return None

        places = {number: np.flatnonzero(sources == number) for number in self.shares}
        pieces = [(at[: len(parts[number])], parts[number].rows) for number, at in places.items()]
        unfilled = {number: at[len(parts[number]) :] for number, at in places.items()}
        if missing := {number: len(at) for number, at in unfilled.items() if len(at)}:
            more = channel.ask(missing, self.random)
            if {number: len(part) for number, part in more.items()} != missing:
                return None
            pieces += [(unfilled[number], part.rows) for number, part in more.items()]
        rows = _merge.scatter([piece for piece in pieces if len(piece[0])], total)
        if beta is not None:
            _merge.weigh(rows, sources, parts, n, beta)
        return _merge.trimmed(rows) if channel.is_ragged else rows
