"""Sampler: draws batches and leases from one buffer."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from . import _core
from ._batch import Batch
from ._batches import Transform, iterate_native
from ._errors import SchemaError
from ._options import Order, Unit


class Sampler:
    """Draws batches from a buffer while others write to it. Get one from `Buffer.sampler`.

    Keep a sampler rather than make one for each batch, since its first draw has to find its items.
    Threads may share a sampler, but it cannot be pickled: pass the buffer to another process, and
    make a sampler there.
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
        """Draw `n` items, and return a `Batch` of their fields and their `id`.

        A draw that fails leaves the sampler and the rate limit as they were.

        Args:
            n: The number of items.
            out: An earlier batch, or a dict of your own arrays, to fill. By default the batch is
                new, and no later call changes it. Leave fields of varying length and text out of
                `out`, and take them from the batch that is returned.
            timeout: The most seconds to wait for enough data. By default it does not wait, and with
                None it waits for ever.

        Raises:
            NotEnoughData: There are too few items, and `timeout` is 0. The message says how many
                there are, and why the other steps cannot be drawn.
            Timeout: The wait ran out, or is for more distinct items than the buffer can hold.
        """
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
        """Iterate over batches of `n` items: without end or, with `Epochs`, until the pass ends.

        Args:
            n: The number of items in a batch.
            prefetch: The number of batches that a thread draws ahead. By default there is no
                thread. A batch counts as drawn only when the loop gets it, so leaving the loop
                loses nothing. A new priority, `beta` or weight of a mix shows up to `prefetch`
                batches later. Any other draw from this sampler, a loaded state or a new
                `policy_version` holds at once, and what was drawn ahead is drawn again. The thread
                ends when the iterator is closed or collected. After a fork, call `batches` again in
                the child. A queue's `Fifo` refuses to prefetch.
            device: A torch device, on which the arrays become tensors. By default they are NumPy's.
            timeout: The most seconds to wait for a batch, from when the loop asks for it. By
                default it waits for ever.
            transform: A function of a Batch, such as a random crop. The loop gets what it returns,
                which for a `device` must be a Batch or a dict. The prefetching thread calls it,
                unless the loop had to wait for the batch, and its errors are raised in the loop. It
                may run on a batch that is then drawn again.
        """
        return iterate_native(self._native.batches(n, timeout), prefetch, device, transform)

    def lease(self, n: int, timeout: float | None = 0) -> _core.Lease:
        """Draw `n` items without copying them, and return a `Lease` for a `with` block.

        `timeout` is as for `sample`. A writer that comes round to the items waits until the block
        ends, so hold a lease briefly.
        """
        return self._native.lease(n, timeout)

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Set the priorities of drawn items, and return how many were set.

        It stores `abs(value) + 1e-6`, as `Buffer.update_priorities` does, so you can give it TD
        errors. The priority of a sequence is that of its first step after the burn-in, and that of
        an episode is its first step's.

        Args:
            ids: The batch's `id`. Give those of sequences whole, with their burn-in.
            values: An array or a tensor with a value for each item. For the [n, T] ids of sequences
                and episodes, [n, T] values set the priority of every step after the burn-in.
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
        """The number of steps that were overwritten before this `Fifo` came to them."""
        return self._native.missed()

    @property
    def passed_over(self) -> int:
        """The number of steps that this sampler has skipped although they were held.

        A `Fifo` counts the steps that it moved past because they were stale or disabled, or because
        their episode was cut short. Other orders count each step that a draw found stale. A queue's
        `Buffer.stats` has the sum over all of its consumers.
        """
        return self._native.passed_over()

    @property
    def epoch(self) -> int:
        """The number of passes that `Epochs` has finished."""
        return self._native.epoch()

    def batches_per_epoch(self, n: int) -> int:
        """How many batches of `n` this sampler gets in the current pass of Epochs, or the next."""
        return self._native.batches_per_epoch(n)

    @property
    def policy_version(self) -> int | None:
        """The version from which `max_staleness` counts. It can be set.

        By default it follows the highest version that is stored. A learner may set it, also to a
        lower one when it resumes from an older checkpoint. After that, only a version above all
        that were stored before raises it.
        """
        return self._native.policy_version()

    @policy_version.setter
    def policy_version(self, version: int) -> None:
        self._native.set_policy_version(version)

    def state_dict(self) -> dict[str, Any]:
        """Return the random generator, the position and the use counts, as data that JSON can hold.

        Inside a prefetching loop, it is the state after the last batch that the loop got.
        """
        state: dict[str, Any] = json.loads(self._native.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the `state_dict` of a sampler with the same order and lanes.

        Most states load into any buffer. A Fifo's position, a pass that has begun and the counts of
        `max_uses` name rows, so for those it matters which buffer they meet:

        - In the same buffer, or a restore of it at the same size, the sampler goes on where it was.
          After an older snapshot, rows written since the restore count as new.
        - It also goes on in a new buffer with the same steps under the same ids, as when each run
          loads one data set. It compares up to 32 steps, spread over the buffer.
        - In a new buffer that was never written, it starts from the beginning.
        - In any other buffer, or a restore that renumbered the rows, it raises `SchemaError` and
          stays as it was.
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
