"""What the TorchRL adapter shows as its `sampler`."""

from __future__ import annotations

from typing import Any

from . import Prioritized, SchemaError, Uniform
from ._step_store import StepStore


class AdjustableSampler:
    """`alpha` and `beta`, which can be set at any time. The rest is the stepring sampler's."""

    __slots__ = ("_beta", "_steps", "order")

    def __init__(self, steps: StepStore, alpha: float | None, beta: float | None) -> None:
        self._steps, self._beta = steps, None if beta is None else float(beta)
        self.order = self._checked(alpha, beta)

    def _checked(self, alpha: float | None, beta: float | None) -> Prioritized | Uniform:
        order: Prioritized | Uniform = Uniform()
        if alpha is not None and beta is not None:
            order = Prioritized(float(alpha), float(beta), normalize="buffer")
        elif alpha is not None or beta is not None:
            raise SchemaError("priorities need both alpha and beta: give the ReplayBuffer both")
        self._steps.check(order)
        return order

    @property
    def alpha(self) -> float | None:
        return getattr(self.order, "alpha", None)

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        if alpha != self.alpha:
            self.order = self._checked(alpha, self._beta)
            self._steps.drop_samplers()

    @property
    def beta(self) -> float | None:
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        if self.alpha is None or self._steps.find() is None:
            self._checked(self.alpha, beta)
        else:
            self.current().beta = float(beta)
        self._beta = float(beta)

    def current(self) -> Any:
        sampler = self._steps.sampler(self.order)
        if self._beta is not None:
            sampler.beta = self._beta
        return sampler

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.current(), name)
