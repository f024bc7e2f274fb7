"""A cluster's sampler in the orders that have a position: Fifo and Epochs."""

from __future__ import annotations

import operator
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, cast

from .. import Batch, Epochs, Fifo, NotEnoughData, SchemaError
from .._batches import Transform, iterate
from .._options import Unit
from . import _calls
from ._client import Client
from ._epochs import EpochsDraws
from ._fifo import FifoDraws, QueueDraws
from ._sampler import Sampler, _copied, _count


class OrderedSampler(Sampler):
    """The position is a value that a draw replaces, so a draw that fails has changed nothing."""

    __slots__ = ("_draws", "_lock", "_position")
    _PREFETCH = 0

    def __init__(
        self,
        client: Client,
        unit: Unit,
        order: Fifo | Epochs,
        seed: int | None,
        options: dict[str, Any],
    ) -> None:
        # The shards draw nothing at random, but refuse a shared pass that has no seed.
        super().__init__(client, unit, order, seed, options | {"seed": None if seed is None else 0})
        self._draws: Any
        if isinstance(order, Epochs):
            self._draws = EpochsDraws(
                self._calls, order, int(self._stream.random.integers(1 << 63))
            )
        else:
            kind = QueueDraws if client.spec.queue else FifoDraws
            self._draws = kind(self._calls, bool(order.partial))
        self._lock = threading.RLock()
        self._position = self._draws.first_position()

    def _next(self, n: int, timeout: float | None, epoch: int | None = None) -> Batch | None:
        """None if the pass `epoch` has ended."""
        wait = _calls.Wait(timeout)
        while True:
            try:
                with self._lock:
                    if epoch not in (None, self.epoch):
                        return None
                    batch, self._position = self._draws.draw(self._position, n)
                if batch is not None:
                    return cast(Batch, batch)
            except NotEnoughData as shortage:
                wait.pause(shortage)

    def _sample(self, n: int, timeout: float | None, out: Batch | None) -> Batch:
        if out is not None:
            self._check_fits(out)
        batch = self._next(n, timeout)
        assert batch is not None
        return _copied(batch, out)

    def _check_fits(self, out: Batch) -> None:
        """Items that are drawn and then cannot be put in `out` would be lost."""
        if self._calls.is_ragged:
            raise SchemaError("episodes fit in `out` only if they have a max_length: give one")
        out[:0] = self._calls.fetch_nothing()

    def _batches(
        self, n: int, prefetch: int, device: Any, timeout: float | None, transform: Transform | None
    ) -> Iterator[Batch]:
        if prefetch and isinstance(self._draws, QueueDraws):
            raise SchemaError(
                "batches that are drawn ahead from a queue would be lost when the loop ends; "
                "leave out prefetch"
            )
        loop = _Loop(self, n, timeout)
        return iterate(loop.draw, prefetch, device, lambda: cast(Any, _Prefetch(loop)), transform)

    @property
    def epoch(self) -> int:
        return _epoch_of(self._position)

    def batches_per_epoch(self, n: int) -> int:
        if not isinstance(self._draws, EpochsDraws):
            return super().batches_per_epoch(n)
        if self._calls.limits:
            raise SchemaError("with max_total, the number of batches depends on the pass's order")
        if _count("n", n) == 0:
            raise SchemaError("n is 0; use 1 or more")
        return self._draws.batches(self._position, n)

    def _positions(self) -> Mapping[int, str]:
        return {} if isinstance(self._draws, EpochsDraws) else self._position

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {**self._draws.stored(self._position), "policy_version": self.policy_version}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            try:
                version = state["policy_version"]
                version = None if version is None else operator.index(version)
                self._position = self._draws.loaded(state)
            except SchemaError:
                raise
            except (KeyError, OverflowError, TypeError, ValueError) as error:
                raise SchemaError(f"this is no state_dict of such a sampler: {error!r}") from None
            if version is not None and self._calls.spec.options["max_staleness"] is not None:
                self._calls.assign_version(version)


def _epoch_of(position: Any) -> int:
    return int(getattr(position, "epoch", 0))


class _Loop:
    """One call of `batches`, which ends with the pass that its first batch is of."""

    def __init__(self, sampler: OrderedSampler, n: int, timeout: float | None) -> None:
        self.sampler, self.n, self._timeout = sampler, n, timeout
        self.epoch: int | None = None

    def draw(self) -> Batch | None:
        while True:
            epoch = self.sampler.epoch if self.epoch is None else self.epoch
            batch = self.sampler._next(self.n, self._timeout, epoch)
            if batch is not None or self.epoch is not None:
                self.epoch = epoch
                return batch


class _Prefetch:
    """Draws ahead from a position of its own. The sampler's moves as the loop gets each batch."""

    def __init__(self, loop: _Loop) -> None:
        self._loop, self._position = loop, loop.sampler._position
        self._epoch = _epoch_of(self._position) if loop.epoch is None else loop.epoch
        self._assignments = loop.sampler._calls.policy.assignments
        self._moves: deque[tuple[Any, Any]] = deque()

    def draw(self) -> Batch | None:
        """None leaves the next batch, and any wait for it, to the loop."""
        before = self._position
        if _epoch_of(before) != self._epoch:
            return None
        try:
            batch, self._position = self._loop.sampler._draws.draw(before, self._loop.n)
        except NotEnoughData:
            return None
        self._moves.append((before, self._position))
        return cast("Batch | None", batch)

    def ask(self) -> None:
        """The thread never waits for data, so it need not know that the loop does."""

    def deliver(self) -> bool:
        sampler, (before, after) = self._loop.sampler, self._moves.popleft()
        with sampler._lock:
            is_current = sampler._calls.policy.assignments == self._assignments
            if is_current := is_current and sampler._position is before:
                sampler._position, self._loop.epoch = after, self._epoch
        return is_current
