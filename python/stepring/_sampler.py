"""Sampler: draws batches and leases from one buffer."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from . import _core
from ._batch import Batch
from ._batches import Transform, iterate
from ._errors import SchemaError
from ._options import Order, Unit


class Sampler:
    """Draws from a buffer while others write to it. Get one from `Buffer.sampler`.

    With `timeout=0`, too little data raises NotEnoughData at once. A positive timeout waits so many
    seconds and then raises Timeout, and None waits for ever. Threads may share a sampler.
    """

    # Setting any other attribute would have no effect, so it is an error.
    __slots__ = ("__weakref__", "_native", "_order", "_unit")

    def __init__(self, native: _core.Sampler, unit: Unit, order: Order) -> None:
        self._native = native
        self._unit = unit
        self._order = order

    def sample(
        self, n: int, *, out: Batch | Mapping[str, Any] | None = None, timeout: float | None = 0
    ) -> Batch:
        """Draw `n` items. `out` is an earlier batch, or arrays of your own, to fill."""
        return self._native.sample(n, out, timeout)

    def batches(
        self,
        n: int,
        *,
        prefetch: int = 0,
        device: Any = None,
        timeout: float | None = None,
        transform: Transform | None = None,
    ) -> Iterator[Batch]:
        """Batches of `n` without end or, with Epochs, until a pass ends.

        A thread draws up to `prefetch` ahead, but a batch counts as drawn only when the loop gets
        it. That thread also calls `transform` on each Batch, and the loop gets what it returns.
        With `device`, the arrays then become torch tensors there.
        """
        batches = self._native.batches(n, timeout)
        if prefetch:
            batches.check_may_prefetch()
        return iterate(batches.draw, prefetch, device, batches.prefetch, transform)

    def lease(self, n: int, timeout: float | None = 0) -> _core.Lease:
        """Draw `n` items without copying them, for the length of a `with` block."""
        return self._native.lease(n, timeout)

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Set priorities as `Buffer.update_priorities` does.

        For the [n, T] ids of sequences and episodes, [n] values set each item's priority, and
        [n, T] values that of every step after the burn-in.
        """
        return self._native.update_priorities(ids, values)

    @property
    def beta(self) -> float | None:
        """The exponent of the importance weights, which can be set. None unless Prioritized."""
        return self._native.beta()

    @beta.setter
    def beta(self, beta: float) -> None:
        self._native.set_beta(beta)

    @property
    def missed(self) -> int:
        """The steps that were overwritten before a Fifo read them."""
        return self._native.missed()

    @property
    def passed_over(self) -> int:
        """The steps that a Fifo has moved past although they were held, as no item could have them.

        They were stale or disabled, or their episode was cut short. A queue's `stats()` has the
        sum over all of its consumers. In other orders, it counts each step that a draw found stale.
        """
        return self._native.passed_over()

    @property
    def epoch(self) -> int:
        """The passes that Epochs has done."""
        return self._native.epoch()

    def batches_per_epoch(self, n: int) -> int:
        """How many batches of `n` this sampler gets in the current pass of Epochs, or the next."""
        return self._native.batches_per_epoch(n)

    @property
    def policy_version(self) -> int | None:
        """What `max_staleness` counts from: the version set here, or a higher one stored since.

        It can be set lower too, as by a learner that resumes from an older checkpoint.
        """
        return self._native.policy_version()

    @policy_version.setter
    def policy_version(self, version: int) -> None:
        self._native.set_policy_version(version)

    def state_dict(self) -> dict[str, Any]:
        """The generator, the position and the use counts, as plain data, for a restart.

        Inside a prefetching loop it is the state after the last batch that the loop got.
        """
        state: dict[str, Any] = json.loads(self._native.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the `state_dict` of a sampler with the same order and lanes.

        A position is refused in a buffer that holds other rows than those it was taken in.
        """
        self._native.set_state(_state_json(state, "sampler"))

    def _supply(self) -> tuple[int, float, float | None]:
        return self._native.supply()

    def __reduce__(self) -> Any:
        raise TypeError("a sampler cannot be pickled: pass its buffer, and make a sampler there")

    def __repr__(self) -> str:
        return f"<stepring.Sampler of {self._unit} in order {self._order}>"


Sampler.__module__ = "stepring"


def _state_json(state: Mapping[str, Any], noun: str) -> str:
    try:
        return json.dumps(dict(state))
    except (TypeError, ValueError) as error:
        raise SchemaError(f"this is no state_dict of a {noun}: {error}") from None
