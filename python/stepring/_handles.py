"""Adapters that pickle with their rows, except on their way to a child process."""

from __future__ import annotations

from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any


class HandleInChildren:
    """A base for a class whose `_pickled(as_handle)` gives what its `__setstate__` takes."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, _reduce_to_handle)

    def _pickled(self, as_handle: bool) -> dict[str, Any]:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # A closure in a new process's arguments is pickled by cloudpickle, not by ForkingPickler.
        return self._pickled(get_spawning_popen() is not None)


def _reduce_to_handle(adapter: HandleInChildren) -> Any:
    return object.__new__, (type(adapter),), adapter._pickled(True)
