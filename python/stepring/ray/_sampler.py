"""Sampler: draws from every shard, as if they were one buffer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import secrets
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import Batch, NotEnoughData, NotFound, Ragged, SchemaError, _core
from .._batch import _leaves, _wrap
from .._batches import Transform, checked_transform, iterate
from .._options import Episodes, Fifo, Order, Prioritized, Sequences, Unit
from . import _calls, _ids
from ._client import Client
from ._draws import DrawStream, SamplerCalls
from ._shard import SamplerSpec

# A call costs the same for one batch as for dozens, until it carries about this much.
_BLOCK_BYTES = 8 << 20
# With two threads, the rows of one cross the network while those of the other are merged.
_THREADS = 2
_UPDATES_QUEUED = 256
_LARGEST_BATCH = 1 << 27


class _StoredState(NamedTuple):
    """What `state_dict` gives, since release 0.1. `generator` is the state of NumPy's PCG64."""

    generator: Mapping[str, Any]
    shares: list[list[float]]
    beta: Any
    policy_version: int | None


class Sampler:
    """Draws from all nodes. Get one from `Buffer.sampler`; threads may share it.

    Distribution, `probability` and `weight` are those of one buffer that holds every shard's rows.
    """

    # Setting any other attribute would have no effect, so it is an error.
    __slots__ = ("__weakref__", "_beta", "_calls", "_counts", "_order", "_prefetching", "_stream")
    _PREFETCH = 64

    def __init__(
        self, client: Client, unit: Unit, order: Order, seed: int | None, options: dict[str, Any]
    ) -> None:
        try:
            random = np.random.default_rng(seed)
        except (TypeError, ValueError):
            raise SchemaError(f"the seed is {seed!r}: give an integer, 0 or more") from None
        self._order = order
        self._beta: float | None = None
        if isinstance(order, Prioritized):
            self.beta = order.beta
            order = dataclasses.replace(order, beta=0)
        if isinstance(order, Fifo):
            # The learner decides whether the shards have enough together.
            order = Fifo(partial=True)
        # A policy version or a count belongs to one learner, so a shard must not share its sampler.
        is_own = options["max_staleness"] is not None or isinstance(order, Fifo)
        owner = secrets.token_hex(8) if is_own else None
        spec = SamplerSpec(repr((unit, order, options, owner)), unit, order, options)
        self._calls = SamplerCalls(client, spec)
        self._stream = DrawStream(self._calls, random, {})
        self._prefetching: set[threading.Event] = set()
        self._counts: dict[int, tuple[int, int]] = {}
        # Any call has the shards check the unit and the options now.
        self._calls.ask("position", dict.fromkeys(client.shards(fresh=True), (None,)))

    def sample(
        self, n: int, *, out: Batch | Mapping[str, Any] | None = None, timeout: float | None = 0
    ) -> Batch:
        """Draw `n` items from the rows and priorities of this moment, with a call to each node.

        `out` is an earlier batch, or arrays of your own, to fill. `timeout` bounds the wait for
        data.
        """
        n = _count("n", n)
        filled = out if out is None or isinstance(out, Batch) else Batch(out)
        # Assignment to rows would broadcast a batch of one.
        if filled is not None and len(filled) != n:
            raise SchemaError(f"out has {len(filled)} rows: give {n}")
        return self._sample(n, timeout, filled)

    def _sample(self, n: int, timeout: float | None, out: Batch | None) -> Batch:
        batch = self._draw(self._stream, n, 1, timeout, threading.Event())
        assert batch is not None
        return _copied(batch, out)

    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        device: Any = None,
        timeout: float | None = None,
        transform: Transform | None = None,
    ) -> Iterator[Batch]:
        """Batches of `n` without end or, with Epochs, until a pass ends.

        With `device`, the arrays are torch tensors there. `prefetch` is 64 by default, but 0 with
        Fifo and Epochs, which draw ahead as on one machine. In the other orders, threads draw up to
        `prefetch` batches ahead, many in each call, which is what makes remote rows cheap.
        Meanwhile `update_priorities` does not wait, and its values travel with the next call. With
        `prefetch=0`, each batch is a `sample`. The same threads call `transform` on each Batch,
        before it goes to the device.
        """
        prefetch = self._PREFETCH if prefetch is None else _count("prefetch", prefetch)
        _calls.Wait(timeout)
        return self._batches(_count("n", n), prefetch, device, timeout, transform)

    def _batches(
        self, n: int, prefetch: int, device: Any, timeout: float | None, transform: Transform | None
    ) -> Iterator[Batch]:
        closed, change = threading.Event(), checked_transform(transform, device)
        # Batches that exclude repeats, or differ in shape, cannot be cut from one draw.
        is_divisible = n > 0 and self._calls.spec.replaces and not self._calls.is_ragged
        most = max(prefetch // (_THREADS + 1), 1) if is_divisible else 1

        def blocks(stream: DrawStream) -> Iterator[Batch]:
            count = 1
            while (block := self._draw(stream, n, count, timeout, closed)) is not None:
                size = sum(map(_nbytes, _arrays_of(block))) / count
                # What was transformed may no longer join, so each batch gets a key of its own.
                yield (
                    block
                    if change is None
                    else _wrap({str(at): change(it) for at, it in enumerate(_parts(block, n))})
                )
                # The count starts low, so that few batches come from a buffer that is nearly empty.
                count = max(min(2 * count, most, int(_BLOCK_BYTES / max(size, 1))), 1)

        streams = [self._stream.spawn() for _ in range(min(prefetch, _THREADS))] or [self._stream]
        iterators = [
            iterate(functools.partial(next, blocks(stream), None), min(prefetch, 1), device)
            for stream in streams
        ]
        cut = functools.partial(_parts, n=n) if change is None else lambda it: it._data.values()
        return self._cut(iterators, cut, closed, queues_updates=prefetch > 0)

    def _cut(
        self, iterators: list[Any], cut: Transform, closed: threading.Event, *, queues_updates: bool
    ) -> Iterator[Batch]:
        if queues_updates:
            self._prefetching.add(closed)
        try:
            for block in map(next, itertools.cycle(iterators)):
                yield from cut(block)
        finally:
            closed.set()
            self._prefetching.discard(closed)
            for iterator in iterators:
                iterator.close()
            # An iterator may be closed after its buffer, or Ray, is gone.
            with contextlib.suppress(NotFound):
                self._calls.send_queued()

    def _draw(
        self, stream: DrawStream, n: int, count: int, timeout: float | None, closed: threading.Event
    ) -> Batch | None:
        wait = _calls.Wait(timeout)
        while not closed.is_set():
            try:
                return stream.draw(n, count, self._beta)
            except NotEnoughData as shortage:
                wait.pause(shortage)
        return None

    def lease(self, n: int, timeout: float | None = 0) -> contextlib.AbstractContextManager[Batch]:
        """`n` read-only items for a `with` block. Rows of a cluster are copies, and pin nothing."""
        batch = self.sample(n, timeout=timeout)
        for array in _arrays_of(batch):
            array.flags.writeable = False
        return contextlib.nullcontext(batch)

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Set priorities in the shards that hold the steps, and return how many were set.

        For the [n, T] ids of sequences and episodes, [n] values set each item's priority, and
        [n, T] values that of every step after the burn-in. While `batches` prefetches, this
        returns at once, with the number that it will send.
        """
        unit = self._calls.spec.unit
        burn_in: Any = (0, None) if isinstance(unit, Episodes) else None
        if isinstance(unit, Sequences):
            burn_in = (unit.burn_in, unit.burn_in + unit.length)
        update = _core.checked_priorities(_ids.checked(ids), values, burn_in)
        if self._prefetching and len(self._calls.queued) < _UPDATES_QUEUED:
            self._calls.queued.append((update.id, update.priority))
            return len(update.id)
        self._calls.send_queued()
        return self._calls.client.update_priorities(update.id, update.priority)

    @property
    def beta(self) -> float | None:
        """The exponent of the importance weights, which can be set. None unless Prioritized."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        if not isinstance(self._order, Prioritized):
            raise SchemaError("only a Prioritized sampler has a beta")
        if not 0 <= beta < math.inf:
            raise SchemaError(f"beta is {beta}; use 0 or more")
        self._beta = float(beta)

    @property
    def missed(self) -> int:
        """The steps that were overwritten before a Fifo read them."""
        return self._count_steps()[0]

    @property
    def passed_over(self) -> int:
        """The steps that were held and left out, as one machine's sampler counts them."""
        return self._count_steps()[1]

    def _count_steps(self) -> list[int]:
        """A shard that does not answer keeps the counts that it last gave."""
        positions, shards = self._positions(), self._calls.client.shards()
        self._counts |= self._calls.ask("counts", {it: (positions.get(it),) for it in shards})
        return [sum(counts[at] for counts in self._counts.values()) for at in (0, 1)]

    def _positions(self) -> Mapping[int, str]:
        return {}

    @property
    def epoch(self) -> int:
        """The passes that Epochs has done."""
        return 0

    def batches_per_epoch(self, n: int) -> int:
        """How many batches of `n` the current pass has, or one that began now."""
        raise SchemaError("only a sampler in the order Epochs has passes")

    @property
    def policy_version(self) -> int | None:
        """What `max_staleness` counts from: what was last set, or a higher one written since."""
        return self._calls.policy.version

    @policy_version.setter
    def policy_version(self, version: int) -> None:
        if self._calls.spec.options["max_staleness"] is None:
            raise SchemaError("only a sampler with max_staleness has a policy version")
        self._calls.assign_version(operator.index(version))

    def state_dict(self) -> dict[str, Any]:
        """The generator and what else decides the next draw, as plain data."""
        with self._stream.lock:
            generator, shares = self._stream.random.bit_generator.state, self._stream.shares
        pairs = [[number, share] for number, share in shares.items()]
        return _StoredState(generator, pairs, self._beta, self.policy_version)._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the `state_dict` of a cluster's sampler with the same order."""
        random = np.random.default_rng()
        try:
            stored = _StoredState(*(state[key] for key in _StoredState._fields))
            random.bit_generator.state, version = stored.generator, stored.policy_version
            shares = {int(n): min(max(0.0, float(share)), 1.0) for n, share in stored.shares}
            version = None if version is None else operator.index(version)
            if stored.beta is not None or self._beta is not None:
                self.beta = stored.beta
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise SchemaError(f"this is no state_dict of such a sampler: {error!r}") from None
        with self._stream.lock:
            self._stream.random, self._stream.shares = random, shares
            if version is not None and self._calls.spec.options["max_staleness"] is not None:
                self._calls.assign_version(version)

    def __reduce__(self) -> Any:
        raise TypeError("a sampler cannot be pickled: pass its buffer, and make a sampler there")

    def __repr__(self) -> str:
        return f"<stepring.ray.Sampler of {self._calls.spec.unit} in order {self._order}>"


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) <= _LARGEST_BATCH:
        raise SchemaError(f"{name} is {value!r}: give a whole number from 0 to {_LARGEST_BATCH}")
    return operator.index(value)


def _parts(block: Batch, n: int) -> Iterator[Batch]:
    for start in range(0, len(block), n) if n else [0]:
        yield block._map(operator.itemgetter(slice(start, start + n)))


def _arrays_of(batch: Batch) -> Iterator[Any]:
    for column in _leaves(batch).values():
        yield from (column.values, column.offsets) if isinstance(column, Ragged) else (column,)


def _nbytes(array: Any) -> int:
    """Text counts by its characters."""
    return int(array.nbytes) + (sum(map(len, array.flat)) if array.dtype == object else 0)


def _copied(batch: Batch, out: Batch | None) -> Batch:
    if out is None:
        return batch
    out[: len(batch)] = batch
    return out if len(batch) == len(out) else out[: len(batch)]
