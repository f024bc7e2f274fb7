"""The arrays of SB3's ring, for callbacks that read them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import Batch, SchemaError
from ._adapters import chunks


class RingArray:
    """An attribute that gives a read-only copy of a column, by position and env as in SB3."""

    def __init__(self, column: Callable[[Batch], Any]) -> None:
        self._column = column

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __set__(self, adapter: Any, value: Any) -> None:
        raise SchemaError(f"{self._name} cannot be assigned: reset the buffer, and add new steps")

    def __get__(self, adapter: Any, _: type | None = None) -> Any:
        if adapter is None:
            return self
        size, pos, buffer = adapter.buffer_size, adapter.pos, adapter._find()
        arrays = {
            key: np.zeros((size, adapter._lanes, *shape), dtype)
            for key, (dtype, shape) in self._forms(adapter).items()
        }
        for lane in range(0 if buffer is None else buffer.lanes):
            ids = buffer.read(lane, fields=["priority"]).id[-size:]
            oldest = pos if len(ids) == size else 0
            for chunk in chunks(np.arange(len(ids)), buffer.schema):
                values = self._column(buffer.get(ids[chunk]))
                for key, array in arrays.items():
                    part = (values[key] if key else values).reshape(-1, *array.shape[2:])
                    array[(oldest + chunk) % size, lane] = part
        for array in arrays.values():
            array.flags.writeable = False
        return arrays.get("", arrays)

    def _forms(self, adapter: Any) -> dict[str, tuple[Any, Any]]:
        """The type and shape of one value, for each key of a Dict or else for the empty key."""
        if self._name == "actions":
            return {"": (adapter._action.dtype, (adapter.action_dim,))}
        if not self._name.endswith("observations"):
            return {"": (np.float32, ())}
        shapes = (
            adapter.obs_shape if isinstance(adapter.obs_shape, Mapping) else {"": adapter.obs_shape}
        )
        return {key: (adapter._spaces[key].dtype, shape) for key, shape in shapes.items()}
