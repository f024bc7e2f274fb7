"""The prioritized and the vector buffers."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np
from tianshou import data

from .. import Batch, NotEnoughData, Prioritized, SchemaError, _adapters, _arrays
from ._plain import ReplayBuffer


class PrioritizedReplayBuffer(ReplayBuffer, data.PrioritizedReplayBuffer):  # type: ignore[misc]
    """Tianshou's `PrioritizedReplayBuffer`. Other processes see and may set the priorities.

    Args:
        size: The steps to keep.
        alpha: The exponent of the priorities, above 0.
        beta: The exponent of the importance weights, 0 or more.
        weight_norm: With True, the default, a batch's weights are divided by its largest, and
            otherwise by the largest in the buffer.
        **kwargs: The further arguments of `stepring.tianshou.ReplayBuffer`.

    Raises:
        SchemaError: `alpha` or `beta` is out of range.
    """

    #: The largest priority that this process has set, under Tianshou's name for it.
    _max_prio = 1.0

    def __init__(
        self, size: int, alpha: float, beta: float, weight_norm: bool = True, **kwargs: Any
    ) -> None:
        if not 0 < alpha < math.inf:
            raise SchemaError(f"alpha must be above 0, not {alpha!r}")
        self._alpha, self._weight_norm = alpha, weight_norm
        self.set_beta(beta)
        ReplayBuffer.__init__(self, size, **kwargs)
        self.options.update(alpha=alpha, beta=beta, weight_norm=weight_norm)

    def set_beta(self, beta: float) -> None:
        """Set the exponent of the weights. It raises SchemaError unless `beta` is 0 or more."""
        if not 0 <= beta < math.inf:
            raise SchemaError(f"beta must be 0 or more, not {beta!r}")
        self._beta = beta

    def update_weight(self, index: Any, new_weight: Any) -> None:
        """Set priorities. Each is stored as its absolute value plus 1e-6.

        Args:
            index: The slots.
            new_weight: An array or tensor with a value for each slot, or one number for all.

        Raises:
            SchemaError: A value is not finite. None is set then.
        """
        ids = self._slots.ids[index]
        values = _arrays.to_numpy(new_weight)
        values = values.reshape(ids.shape) if values.size > 1 else np.full(ids.shape, values.item())
        self._get().update_priorities(ids, values)
        self._max_prio = float(np.abs(values).max(initial=self._max_prio))

    def init_weight(self, index: Any) -> None:
        """Give these slots the largest priority so far, which new steps have anyway."""
        self.update_weight(index, self._max_prio)

    def reset(self, keep_statistics: bool = False) -> None:
        """Drop the steps of this trainer's envs, and with them the largest priority."""
        super().reset(keep_statistics)
        self._max_prio = 1.0

    def get_weight(self, index: Any) -> Any:
        """Importance weights, over the largest in the buffer."""
        priorities = self._steps_at(index).priority
        return self._weights(priorities, False).reshape(np.shape(index))[()]

    def _order(self) -> Any:
        # With beta 1, the weight of any item tells the smallest priority in the buffer.
        return Prioritized(self._alpha, 1.0, normalize="buffer")

    def _weights(self, priorities: Any, by_batch: bool) -> Any:
        shares = priorities.astype(np.float64) ** self._alpha
        least = shares.min(initial=math.inf, where=shares > 0)
        if not by_batch:
            with suppress(NotEnoughData):
                one = self._ensure_sampler().sample(1)
                least = float(one.weight[0]) * float(one.priority[0]) ** self._alpha
        return np.divide(least, shares, np.zeros_like(shares), where=shares > 0) ** self._beta

    def _batch(self, steps: Batch, slots: Any) -> Any:
        batch = super()._batch(steps, slots)
        weights = self._weights(steps.priority, self._weight_norm)
        vars(batch)["weight"] = weights.reshape(slots.shape)[()]
        return batch


class VectorReplayBuffer(ReplayBuffer, data.VectorReplayBuffer):  # type: ignore[misc]
    """Tianshou's `VectorReplayBuffer`: a lane for each env.

    Args:
        total_size: The steps to keep, which is rounded up to a multiple of `buffer_num`.
        buffer_num: The number of envs.
        **kwargs: The further arguments of `stepring.tianshou.ReplayBuffer`.
    """

    def __init__(self, total_size: int, buffer_num: int, **kwargs: Any) -> None:
        self.buffer_num = _adapters.whole_number("buffer_num", buffer_num, 1)
        total_size = _adapters.whole_number("total_size", total_size, 1)
        super().__init__(math.ceil(total_size / self.buffer_num), **kwargs)


class PrioritizedVectorReplayBuffer(
    VectorReplayBuffer,
    PrioritizedReplayBuffer,
    data.PrioritizedVectorReplayBuffer,  # type: ignore[misc]
):
    """Tianshou's `PrioritizedVectorReplayBuffer`: draws go by priority over all lanes.

    Args:
        total_size: The steps to keep, which is rounded up to a multiple of `buffer_num`.
        buffer_num: The number of envs.
        **kwargs: `alpha` and `beta`, and the further arguments of
            `stepring.tianshou.PrioritizedReplayBuffer`.
    """
