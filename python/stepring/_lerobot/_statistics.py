"""The statistics of a feature that lerobot's policies normalise with."""

from __future__ import annotations

from typing import Any

import numpy as np

from ._stream import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
#: The most numbers that are kept to find quantiles in.
_SAMPLE = 1 << 19
#: An image counts with about so many pixels along each side.
_SIDE = 32


class Statistics:
    """For each position on the last axis, in bounded memory. Images count from 0 to 1."""

    def __init__(self, is_image: bool) -> None:
        self._is_image, self._steps, self._count = is_image, 0, 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._least: Any = np.inf
        self._most: Any = -np.inf
        #: Each row is in the sample with the same chance.
        self._sample: list[Array] = []
        self._chance, self._kept, self._random = 1.0, 0, np.random.default_rng(0)

    @np.errstate(all="ignore")
    def add(self, values: Array) -> None:
        self._steps += len(values)
        if self._is_image:
            down, across = (max(1, side // _SIDE) for side in values.shape[1:3])
            values = values[:, ::down, ::across] / 255
        rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(np.float64)
        share, mean = len(rows) / (self._count + len(rows)), rows.mean(0)
        self._squares += len(rows) * rows.var(0) + (mean - self._mean) ** 2 * self._count * share
        self._mean += (mean - self._mean) * share
        self._count += len(rows)
        self._least = np.minimum(self._least, rows.min(0))
        self._most = np.maximum(self._most, rows.max(0))
        if len(chosen := rows[self._random.random(len(rows)) < self._chance]):
            self._sample.append(chosen)
            self._kept += len(chosen)
        if self._kept > max(64, _SAMPLE // rows.shape[1]):
            kept = self._random.permutation(np.concatenate(self._sample))[: self._kept // 2]
            self._sample, self._kept, self._chance = [kept], len(kept), self._chance / 2

    @np.errstate(all="ignore")
    def result(self) -> dict[str, list[Any]]:
        quantiles = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
        found = {
            "min": self._least,
            "max": self._most,
            "mean": self._mean,
            "std": np.sqrt(self._squares / self._count),
            **dict(zip(_QUANTILES, quantiles, strict=True)),
        }
        shape = (-1, 1, 1) if self._is_image else (-1,)
        lists = {name: values.reshape(shape).tolist() for name, values in found.items()}
        return lists | {"count": [self._steps]}
