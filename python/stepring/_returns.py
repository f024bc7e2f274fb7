"""Discounted returns and GAE, over steps in time order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import _arrays, _core
from ._batch import Batch


def discounted_returns(
    batch: Batch | Mapping[str, Any], *, gamma: float, next_values: Any = None
) -> Any:
    """Return each step's discounted sum of rewards, up to its episode's last step in `batch`.

    Args:
        batch: As for `gae`, which also describes the result.
        gamma: The discount factor.
        next_values: Your estimate of the value of each `next_obs`. It is added at an episode's last
            step in the batch, unless that step terminated. By default nothing is added.
    """
    returns = _core.discounted_returns(batch, gamma, next_values)
    return _beside(returns, next_values, batch["reward"])


def gae(
    batch: Batch | Mapping[str, Any],
    values: Any,
    next_values: Any,
    *,
    gamma: float,
    lam: float,
    bootstrap_unknown: bool = False,
) -> tuple[Any, Any]:
    """Return generalised advantage estimates, and the returns that go with them.

    A return is the advantage plus the value. Both results have the shape of `values`, and are
    float32 unless an input is float64. They are tensors without gradients if `values` or `reward`
    is a tensor.

    Nothing flows back over an episode's end, a cut or the seam between two lanes, and only a
    terminated step does not bootstrap. Padding gets zeros, whatever its values are.

    Args:
        batch: Sequences, episodes or a whole `Buffer.read`. It may also be any dict of `reward`,
            `terminated` and `truncated` with time along the flags' last axis.
        values: Your estimate of the value of each `obs`, in the shape of `reward`, which may be a
            vector for each step. With one reward for each step the values may have further axes, as
            for the agents of a team, and each agent then gets that reward.
        next_values: The same for each `next_obs`.
        gamma: The discount factor.
        lam: GAE's lambda.
        bootstrap_unknown: Whether a step whose `has_next` is false uses its entry in `next_values`
            too. Its `next_obs` is unknown, so put a stand-in there, such as the step's own value.
            By default such a step has no advantage unless it is terminated.

    Raises:
        SchemaError: The batch has n-step rewards or closing rows, or a shape does not fit.
    """
    if bootstrap_unknown and isinstance(batch, Batch | Mapping):
        batch = {key: value for key, value in batch.items() if key != "has_next"}
    advantages, returns = _core.gae(batch, values, next_values, gamma, lam)
    return _beside(advantages, values, batch["reward"]), _beside(returns, values, batch["reward"])


def _beside(result: Any, *inputs: Any) -> Any:
    """`result` on the device of the first tensor among `inputs`, if there is one."""
    tensor = next(filter(_arrays.is_tensor, inputs), None)
    return result if tensor is None else _arrays.to_tensor(result, tensor.device)
