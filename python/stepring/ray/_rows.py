"""Rows on their way from a shard to a learner, in as few bytes as is cheap."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from .. import Batch, Schema, _core
from .._batch import _leaves


@dataclass
class Rows:
    """Columns by path. That of a compressed field has only the numbers of coded `frames`."""

    columns: dict[str, Any]
    frames: npt.NDArray[np.uint8] | None

    def __getstate__(self) -> dict[str, Any]:
        """A stack in `next_obs` is mostly its `obs` again, so only its newest frame is sent."""
        columns, shifted = dict(self.columns), []
        for key, later in self.columns.items():
            earlier = columns.get(key.removeprefix("next_")) if key.startswith("next_obs") else None
            if earlier is not None and _is_shifted(earlier, later):
                columns[key] = np.ascontiguousarray(later[:, -1:])
                shifted.append(key)
        return vars(self) | {"columns": columns, "shifted": shifted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        columns = state["columns"]
        for key in state.pop("shifted"):
            earlier = columns[key.removeprefix("next_")]
            columns[key] = np.concatenate([earlier[:, 1:], columns[key]], axis=1)
        vars(self).update(state)


def decoded(batch: Batch, schema: Schema, sources: Mapping[int, Rows]) -> Batch:
    """`batch`, which has rows of these shards, with its frames in place of their numbers."""
    frames = {number: rows.frames for number, rows in sources.items() if rows.frames is not None}
    if frames:
        numbers = {key: it for key, it in _leaves(batch).items() if it.dtype == np.uint64}
        for key, column in _leaves(_core.decode_frames(schema._json, numbers, frames)).items():
            batch[key] = column
    return batch


def _is_shifted(earlier: Any, later: Any) -> bool:
    """Whether `later` goes on from `earlier` by one place on the second axis, bit for bit."""
    if not isinstance(later, np.ndarray) or later.ndim < 3:
        return False
    if (later.shape, later.dtype) != (earlier.shape, earlier.dtype):
        return False
    earlier, later = earlier.view(np.uint8)[:, 1:], later.view(np.uint8)[:, :-1]
    return later.size > 0 and all(np.array_equal(earlier[:n], later[:n]) for n in (1, None))
