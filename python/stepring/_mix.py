"""Mix: batches that several samplers fill."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from . import _core
from ._batch import Batch
from ._batches import Transform, iterate_native
from ._errors import SchemaError
from ._sampler import Sampler, _state_json


class Mix:
    """Draws each batch from several samplers. Get one from `mix`.

    The samplers' items are spread evenly over the batch, and `batch.source` says which sampler gave
    each. A draw that fails takes nothing from any of them.
    """

    # Setting any other attribute would have no effect, so it is an error.
    __slots__ = ("__weakref__", "_native", "_samplers")

    def __init__(self, native: _core.Mix, samplers: tuple[Sampler, ...]) -> None:
        self._native = native
        self._samplers = samplers

    @property
    def samplers(self) -> tuple[Sampler, ...]:
        """The samplers, in the order that `source` numbers them."""
        return self._samplers

    @property
    def weights(self) -> tuple[float, ...] | None:
        """What the shares follow, which can be set. None stands for the buffers' lengths."""
        weights = self._native.weights()
        return None if weights is None else tuple(weights)

    @weights.setter
    def weights(self, weights: Sequence[float] | None) -> None:
        self._native.set_weights(weights)

    @property
    def beta(self) -> float | None:
        """That of the first Prioritized sampler, if there is one. Setting it sets all of theirs."""
        return next((it.beta for it in self._samplers if it.beta is not None), None)

    @beta.setter
    def beta(self, beta: float) -> None:
        prioritized = [sampler for sampler in self._samplers if sampler.beta is not None]
        if not prioritized:
            raise SchemaError("only a Prioritized sampler has a beta, and this mix has none")
        for sampler in prioritized:
            sampler.beta = beta

    def sample(self, n: int, *, timeout: float | None = 0) -> Batch:
        """Draw `n` items. `timeout` is as for `Sampler.sample`."""
        # A mix has no passes, so its loop never ends.
        return cast(Batch, self._native.batches(n, timeout).draw())

    def batches(
        self,
        n: int,
        *,
        prefetch: int = 0,
        device: Any = None,
        timeout: float | None = None,
        transform: Transform | None = None,
    ) -> Iterator[Batch]:
        """Batches of `n` without end, with the options of `Sampler.batches`."""
        return iterate_native(self._native.batches(n, timeout), prefetch, device, transform)

    def update_priorities(self, ids: Any, values: Any, source: Any) -> int:
        """Set the priorities of a batch, given its `id` and `source`, and return how many were set.

        If one value is bad, none is set.
        """
        return self._native.update_priorities(ids, values, source)

    def state_dict(self) -> dict[str, Any]:
        """The samplers' states, the weights and what rounding owes, as plain data."""
        state: dict[str, Any] = json.loads(self._native.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the `state_dict` of a like mix. If a sampler refuses, nothing changes."""
        self._native.set_state(_state_json(state, "mix"))

    def __reduce__(self) -> Any:
        raise TypeError("a mix cannot be pickled: pass its buffers, and make the samplers there")

    def __repr__(self) -> str:
        return f"<stepring.Mix of {len(self._samplers)} samplers>"


Mix.__module__ = "stepring"


def mix(
    samplers: Iterable[Sampler], weights: Sequence[float] | None = None, *, fill_up: bool = False
) -> Mix:
    """Return a `Mix`, which shares every batch among several samplers.

    The shares are exact and add up to the batch size: the largest remainders round up, and later
    batches make up the difference. Where a pass of `Epochs` ends, the next pass fills the share,
    and the batch is short only if there can be no next pass.

    Args:
        samplers: The samplers. They must give the same keys, shapes and types, which their `fields`
            can see to. But a missing `weight` is 1, `probability` is dropped unless all have it,
            floats take the widest type, and episodes are padded alike.
        weights: The proportions of the shares. By default they follow the buffers' lengths. A
            sampler with a weight of 0 never gives an item.
        fill_up: By default a draw fails if one sampler has too little for its share, even a partial
            `Fifo`. With True that sampler gives what it has, and the others make up the rest by
            their weights. It gets its share again as soon as it has enough, and nothing is paid
            back. A rate limit still makes the draw wait.

    Raises:
        SchemaError: The samplers do not fit together.
    """
    chosen = tuple(samplers) if isinstance(samplers, Iterable) else None
    if chosen is None or not all(isinstance(sampler, Sampler) for sampler in chosen):
        raise SchemaError("mix takes a list of samplers: make each with buffer.sampler()")
    if fill_up not in (False, True):
        raise SchemaError(f"fill_up cannot be {fill_up!r:.60}: give True or False")
    return Mix(_core.Mix([sampler._native for sampler in chosen], weights, bool(fill_up)), chosen)
