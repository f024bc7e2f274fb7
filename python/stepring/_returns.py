"""Discounted returns and GAE, over steps in time order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import _arrays, _core
from ._batch import Batch


def discounted_returns(
    batch: Batch | Mapping[str, Any], *, gamma: float, next_values: Any = None
) -> Any:
    """Each step's discounted sum of rewards, up to the last step of its episode in `batch`.

    Where that step is not terminated, its entry in `next_values`, the value of its `next_obs`, is
    added; without them, nothing is. See `gae` for what `batch` may be, and for the result.
    """
    returns = _core.discounted_returns(batch, gamma, next_values)
    return _beside(returns, next_values, batch["reward"])


def gae(
    batch: Batch | Mapping[str, Any], values: Any, next_values: Any, *, gamma: float, lam: float
) -> tuple[Any, Any]:
    """Generalised advantage estimates, and the returns that go with them: advantage plus value.

    `batch` has sequences, episodes or a whole `read`. `values` and `next_values` are those of
    `obs` and `next_obs`. They and the results have the shape of `reward`. The results are float32
    unless an input is float64, and tensors without gradients if `values` or `reward` is a tensor.
    With one reward for each step, the values may have further axes, as of the agents in a team:
    each of them gets that reward, and the results have their shape.

    Nothing flows back over an episode's end, a cut or the seam between two lanes, and only a
    terminated step does not bootstrap. Padding gets zeros.
    """
    advantages, returns = _core.gae(batch, values, next_values, gamma, lam)
    return _beside(advantages, values, batch["reward"]), _beside(returns, values, batch["reward"])


def _beside(result: Any, *inputs: Any) -> Any:
    """`result` on the device of the first tensor among `inputs`, if there is one."""
    tensor = next(filter(_arrays.is_tensor, inputs), None)
    return result if tensor is None else _arrays.to_tensor(result, tensor.device)
