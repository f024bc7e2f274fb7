"""The line that shows how far long work has come. The native module finds it here by name."""

import contextlib
import shutil
import sys
import time

_QUIET_SECONDS = 1.0


class Line:
    """Rewrites one line of a terminal or a notebook, once the work has taken a while."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._shown = ""

    def show(self, task: str, done: int, total: int) -> None:
        """Say that `done` of `total` bytes are finished."""
        if time.monotonic() - self._start < _QUIET_SECONDS:
            return
        figures = f": {done / max(total, 1):.0%} of {total / 1e6:,.0f} MB"
        room = max(shutil.get_terminal_size().columns - len(figures) - 1, 0)
        text = task[:room] + figures
        if text != self._shown:
            width, self._shown = len(self._shown), text
            _write(f"\r{text:<{width}}")

    def clear(self) -> None:
        """Leave the line empty."""
        if self._shown:
            _write(f"\r{' ' * len(self._shown)}\r")
            self._shown = ""


def _write(text: str) -> None:
    # A stream that is missing or closed is no reason to stop the work.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            sys.stderr.write(text)
            sys.stderr.flush()
