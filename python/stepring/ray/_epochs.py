"""Epochs over all shards. The learner has the pass, so a shard keeps nothing that it could lose."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import Batch, Epochs, NotEnoughData, SchemaError
from . import _ids
from ._draws import SamplerCalls
from ._ids import Ids

# So many items are looked at in one round of calls, which then serves many batches.
_WINDOW = 4096


class _Pass:
    """The items of a pass, as runs of the cluster's ids, and this learner's order of them."""

    def __init__(self, runs: Ids, step: int, order: Epochs, seed: list[int]) -> None:
        self.runs, self.step = runs, step
        self._ends = np.cumsum(runs[:, 1])
        total = int(runs[:, 1].sum())
        ranks = (
            np.random.default_rng(seed).permutation(total) if order.shuffle else np.arange(total)
        )
        rank, world = order.share or (0, 1)
        each = total // world if order.drop_last else -(-total // world)
        self.ranks = (
            ranks if world == 1 else ranks[(rank + world * np.arange(each)) % max(total, 1)]
        )
        self.is_shared = world > 1
        self.window: _Window | None = None

    def ids(self, start: int, end: int) -> Ids:
        ranks = self.ranks[start:end]
        run = np.searchsorted(self._ends, ranks, side="right")
        firsts, counts = self.runs[run].T
        ids: Ids = firsts + (ranks + counts - self._ends[run]) * self.step
        return ids


class _Window(NamedTuple):
    """Of the items from `start` to `end` of a pass, those that the shards last allowed."""

    start: int
    end: int
    places: Ids
    ids: Ids
    lengths: Ids


class Progress(NamedTuple):
    """How far the passes have come."""

    seed: int
    epoch: int = 0
    items: _Pass | None = None
    """None between passes."""
    done: int = 0


class EpochsDraws:
    """Each item once in a pass. A draw gives the progress that it leads to."""

    def __init__(self, calls: SamplerCalls, order: Epochs, seed: int) -> None:
        self.calls, self._order, self._seed = calls, order, seed

    def first_position(self) -> Progress:
        return Progress(self._seed)

    def draw(self, progress: Progress, n: int) -> tuple[Batch | None, Progress]:
        """No batch if all that was left of the pass is gone."""
        if n == 0:
            return self.calls.fetch_nothing(), progress
        items = progress.items or self.begin_pass(progress)
        least, ended = (
            n if self._order.drop_last else 1,
            Progress(progress.seed, progress.epoch + 1),
        )
        while True:
            ids, done = self._choose(items, progress.done, n)
            if len(ids) < least:
                if progress.items is not None:
                    return None, ended
                raise NotEnoughData(
                    f"the shards have {len(ids)} items for a pass, and a batch needs {least}; "
                    "wait for the collectors, or give a timeout"
                )
            if found := self.calls.fetch(ids, {}):
                is_last = len(items.ranks) - done < least
                return found[0], ended if is_last else progress._replace(items=items, done=done)
            items.window = None

    def _choose(self, items: _Pass, done: int, n: int) -> tuple[Ids, int]:
        """The next batch's ids, and the place at which the batch after it begins."""
        places, ids, lengths = self._next_items(items, done, n + 1)
        if items.is_shared:
            # The shares stay in step whatever each finds gone, so other items fill the gaps.
            count = min(n, len(items.ranks) - done)
            ids = ids if len(ids) else self._next_items(items, 0, n)[1]
            return np.resize(ids, count if len(ids) else 0), done + count
        count, _ = self.calls.fitting(lengths[:n])
        return ids[:count], int(places[count]) if count < len(ids) else len(items.ranks)

    def batches(self, progress: Progress, n: int) -> int:
        items = len((progress.items or self.begin_pass(progress)).ranks)
        return items // n if self._order.drop_last else -(-items // n)

    def begin_pass(self, progress: Progress) -> _Pass:
        shards = self.calls.client.shard_map(fresh=True).shards
        runs, step = [np.empty((0, 2), np.int64)], 1
        for number, answer in self._ask("all_items", dict.fromkeys(shards, ())).items():
            firsts, counts, step = answer
            runs.append(np.stack([_ids.of_cluster(number, firsts), counts], axis=1))
        return _Pass(np.concatenate(runs), step, self._order, [progress.seed, progress.epoch])

    def _next_items(self, items: _Pass, start: int, n: int) -> tuple[Ids, Ids, Ids]:
        """The places, ids and lengths of the next `n` items, or of enough to pass `max_total`."""
        found: list[tuple[Ids, ...]] = [self._measure(items, start, start)[2:]]
        while start < len(items.ranks):
            window = items.window
            if window is None or not window.start <= start < window.end:
                window = items.window = self._measure(items, start, start + _WINDOW)
            first = int(np.searchsorted(window.places, start))
            found.append(tuple(column[first : first + n] for column in window[2:]))
            start, n = window.end, n - len(found[-1][0])
            lengths = np.concatenate([it[2] for it in found])
            if n == 0 or self.calls.fitting(lengths)[0] < len(lengths):
                break
        places, ids, lengths = map(np.concatenate, zip(*found, strict=True))
        return places, ids, lengths

    def _measure(self, items: _Pass, start: int, end: int) -> _Window:
        ids = items.ids(start, end)
        parts, is_allowed = _ids.by_shard(ids), np.zeros(len(ids), bool)
        lengths = np.zeros((len(ids), len(self.calls.limits)), np.int64)
        for number, answer in self._ask("measure", {it: parts[it][1:] for it in parts}).items():
            is_allowed[parts[number][0]], lengths[parts[number][0]] = answer
        places = start + np.flatnonzero(is_allowed)
        return _Window(start, start + len(ids), places, ids[is_allowed], lengths[is_allowed])

    def _ask(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        """A pass goes on without a node that is dead, but waits for one that is only silent."""
        answers = self.calls.ask(method, arguments) if arguments else {}
        if silent := self.calls.silent(arguments.keys() - answers.keys()):
            raise NotEnoughData(f"the pass needs {silent}, from which there is no answer")
        return answers

    def stored(self, progress: Progress) -> dict[str, Any]:
        items, spec = progress.items, self.calls.client.spec
        stored: dict[str, Any] = {
            "seed": progress.seed,
            "epoch": progress.epoch,
            "done": progress.done,
        }
        if items is not None:
            stored |= {"runs": items.runs.tolist(), "step": items.step}
            stored |= {"lineage": spec.lineage, "origin": spec.origin}
        return {"epochs": stored}

    def loaded(self, stored: Mapping[str, Any]) -> Progress:
        stored, spec = stored["epochs"], self.calls.client.spec
        seed, epoch, done = (operator.index(stored[key]) for key in ("seed", "epoch", "done"))
        if min(seed, epoch, done) < 0:
            raise ValueError("it has a negative count")
        if "runs" not in stored:
            return Progress(seed, epoch)
        if stored["lineage"] != spec.lineage and not (
            spec.origin and stored["origin"] == spec.origin
        ):
            raise SchemaError(
                f"the state is in a pass over another buffer than {spec.name!r}: restore that "
                "buffer's snapshot, or start without the state"
            )
        runs, step = (
            np.array(stored["runs"], np.int64).reshape(-1, 2),
            operator.index(stored["step"]),
        )
        shards = np.unique(_ids.checked(runs[:, 0]) >> _ids.LOCAL_BITS)
        if (
            runs.min(initial=0) < 0
            or step < 1
            or runs[:, 1].sum(dtype=float) > len(shards) * spec.capacity
        ):
            raise ValueError("its pass is for a buffer of another size")
        return Progress(seed, epoch, _Pass(runs, step, self._order, [seed, epoch]), done)
