"""An array whose rows are made in order, as they are asked for."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
#: Consecutive rows, some at a time.
Blocks = Generator[Array, None, None]


class Stream:
    """`blocks_from(row)` gives the rows from there on. A slice that goes back starts it again.

    A thread of its own keeps `ahead` blocks ready, so that cameras are decoded side by side.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: npt.DTypeLike,
        blocks_from: Callable[[int], Blocks],
        ahead: int = 0,
    ) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._blocks_from, self._ahead = blocks_from, ahead
        self._blocks: Blocks | None = None
        self._next_row = 0
        self._rest: Array = np.empty(0)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        if self._blocks is None or start != self._next_row:
            self.close()
            self._blocks, self._next_row = self._blocks_from(start), start
            if self._ahead:
                self._blocks = _in_thread(self._blocks, self._ahead)
        parts = []
        while self._next_row < stop:
            block = self._rest if len(self._rest) else next(self._blocks)
            parts.append(block[: stop - self._next_row])
            self._rest = block[len(parts[-1]) :]
            self._next_row += len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def close(self) -> None:
        """Stop the thread, and close the open file."""
        blocks, self._blocks, self._rest = self._blocks, None, np.empty(0)
        if blocks is not None:
            blocks.close()


def _in_thread(blocks: Blocks, ahead: int) -> Blocks:
    thread = ThreadPoolExecutor(1, "stepring-camera")
    coming: deque[Future[Array | None]] = deque()
    try:
        while True:
            while len(coming) <= ahead:
                coming.append(thread.submit(lambda: next(blocks, None)))
            if (block := coming.popleft().result()) is None:
                return
            yield block
    finally:
        thread.shutdown(cancel_futures=True)
        blocks.close()
