"""The class that the first release's pickles of the TorchRL and DI-engine adapters name."""

from __future__ import annotations

from typing import Any


class Deferred:
    """Those pickles hold settings and a handle, and no rows."""

    def store_state(self) -> dict[str, Any]:
        """The same as the state of a `StepStore`."""
        old = vars(self)
        settings = {key: old[f"_{key}"] for key in ("name", "size", "lanes", "sampling")}
        return {
            "settings": settings | {"resume": old["_name"] is not None},
            "buffer": old["_buffer"],
        }
