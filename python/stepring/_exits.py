"""The end of the process: owned buffers at its exit, and signals inside a Snapshotter's blocks.

SIGTERM's handler raises SystemExit and saves nothing itself. It can run between any two bytecodes,
while the main thread holds a lock that the metadata needs, and the exception lets go of that first.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_STATUS = 128 + signal.SIGTERM
#: How long a program has to leave the block after SIGTERM, and later to exit once its code is done.
_GRACE_SECONDS = 3

#: What closes each open Snapshotter, Recorder and owned buffer, oldest first.
closers: list[Callable[[], None]] = []


def close_at_exit(close: Callable[[], None]) -> Callable[[], None]:
    """Has an owned buffer closed when the process exits. Gives the function that does so sooner."""
    # Unlike atexit, this runs in multiprocessing's children too, and before the process waits for
    # children of its own, which may be waiting for the buffer to end.
    import multiprocessing.util

    def close_now() -> None:
        at_exit.cancel()
        with contextlib.suppress(ValueError):
            closers.remove(close_now)
        close()

    def close_after_daemons() -> None:
        # They are about to be stopped anyway, and would otherwise print a traceback first.
        _stop_daemons()
        close_now()

    at_exit = multiprocessing.util.Finalize(None, close_after_daemons, exitpriority=0)
    closers.append(close_now)
    return close_now


def _stop_daemons() -> None:
    import multiprocessing

    for child in multiprocessing.active_children():
        if child.daemon:
            child.terminate()


class _Sigterm:
    """Turns SIGTERM into SystemExit while the main thread is in a Snapshotter's block."""

    def __init__(self) -> None:
        self._blocks: list[object] = []
        self._deferrals = 0
        self._has_come = self._was_raised = False

    def enter(self, block: object) -> None:
        if not _is_main_thread():
            return
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._has_come = self._was_raised = False
            signal.signal(signal.SIGTERM, self._handle)
        self._blocks.append(block)

    def leave(self, block: object) -> None:
        if block in self._blocks:
            self._blocks.remove(block)
            if not self._blocks and _is_main_thread():
                self._restore()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Holds SIGTERM back until the main thread has left this block."""
        counts = _is_main_thread()
        self._deferrals += counts
        try:
            yield
        finally:
            self._deferrals -= counts
            if is_due := counts and self._is_due():
                self._start_guard()
        # An error on its way out has more to say, and the guard ends the process all the same.
        if is_due:
            raise SystemExit(_STATUS)

    def _is_due(self) -> bool:
        return self._has_come and not self._was_raised and not self._deferrals

    def _handle(self, *_: Any) -> None:
        # A launcher often passes on a signal that its whole job has got, so a second is ignored.
        self._has_come = True
        if self._is_due():
            self._start_guard()
            raise SystemExit(_STATUS)

    def _start_guard(self) -> None:
        self._was_raised = True
        threading.Thread(target=self._guard, name="stepring-sigterm", daemon=True).start()

    def _guard(self) -> None:
        """Ends a process that swallows the exception, or whose exit waits for a thread or child."""
        time.sleep(_GRACE_SECONDS)
        while self._deferrals:
            time.sleep(0.05)
        if not self._blocks:
            threading.main_thread().join()
            time.sleep(_GRACE_SECONDS)
        for finish in [_stop_daemons, *reversed(closers), sys.stdout.flush, sys.stderr.flush]:
            try:
                finish()
            except Exception:
                with contextlib.suppress(Exception):
                    traceback.print_exc()
        os._exit(_STATUS)

    def _restore(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def before_fork(self) -> None:
        # Python forgets a signal that reaches a child before it has run `in_child`.
        if self._blocks:
            _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def in_parent(self) -> None:
        if (mask := vars(_forking).pop("mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def in_child(self) -> None:
        self._restore()
        _restore_ctrl_c()
        self._blocks, self._has_come, self._deferrals = [], False, 0
        closers.clear()
        self.in_parent()


class _HeldInterrupt:
    """A handler of SIGINT that notes the first, and raises at the second."""

    has_come = False

    def __call__(self, *_: Any) -> None:
        self.has_come = not self.has_come
        if not self.has_come:
            raise KeyboardInterrupt


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Holds one Ctrl-C back until the main thread has left this block."""
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    held = _HeldInterrupt()
    signal.signal(signal.SIGINT, held)
    try:
        yield
    finally:
        _restore_ctrl_c()
        # Even over another error, which the program might catch and go on.
        if held.has_come:
            raise KeyboardInterrupt


def _restore_ctrl_c() -> None:
    if isinstance(signal.getsignal(signal.SIGINT), _HeldInterrupt):
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


_forking = threading.local()
sigterm = _Sigterm()
os.register_at_fork(
    before=sigterm.before_fork, after_in_parent=sigterm.in_parent, after_in_child=sigterm.in_child
)
