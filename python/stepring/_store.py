"""Snapshotter and Recorder, which write files in the background."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from pathlib import Path
from typing import TypeVar

from . import _core, _exits
from ._buffer import Buffer, Name, _saving
from ._metadata import Metadata, as_json

_Self = TypeVar("_Self", bound="_Background")


class _Background:
    """Runs from its construction until `close`, which the interpreter's exit calls at last."""

    def __init__(self, folder: Name) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._pid: int | None = None
        self._closing = threading.RLock()

    def _started(self) -> None:
        self._pid = os.getpid()
        atexit.register(self.close)
        _exits.closers.append(self.close)

    def _finish(self) -> None:
        raise NotImplementedError

    @property
    def folder(self) -> Path:
        """Where its files go."""
        return self._folder

    def close(self) -> None:
        """Stop, write a last file, and raise if that fails. It does nothing in a forked child."""
        if self.close not in _exits.closers:
            return
        with _exits.sigterm.deferred(), self._closing:
            if self._pid == os.getpid():
                self._pid = None
                atexit.unregister(self.close)
                try:
                    self._finish()
                finally:
                    _exits.closers.remove(self.close)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._pid is None else "running"
        return f"<stepring.{type(self).__name__} {str(self._folder)!r}: {state}>"


class Snapshotter(_Background):
    """Takes snapshots into `folder` in the background, and keeps the newest `keep`.

    One is due after `every_seconds` or `every_steps`, whichever comes first. After a failure it
    warns and tries again next time. Leaving the `with` block takes a last one, and raises if that
    fails. It refuses a folder whose newest snapshot is another run's, or is ahead of this buffer.
    The other options are those of `Buffer.save`.

    A `metadata` function is called before each snapshot, in the thread that takes it. If it fails,
    a periodic or last snapshot is taken with the last good metadata, whose own snapshot is kept.

    While the main thread is in the `with` block, SIGTERM raises SystemExit(143) there, and so takes
    the last snapshot. A program that has a handler of its own keeps it.
    """

    def __init__(
        self,
        buffer: Buffer,
        folder: Name,
        *,
        every_seconds: float | None = None,
        every_steps: int | None = None,
        keep: int = 3,
        metadata: Metadata | None = None,
        compression: str | None = None,
        max_stall: float | None = 10,
    ) -> None:
        super().__init__(folder)
        saving = _saving(compression, max_stall)
        if metadata is None:
            get_json = None
        elif callable(metadata):
            get_json = functools.partial(as_json, metadata)
        else:
            get_json = functools.partial(str, _core.check_metadata(as_json(metadata)))
        self._native = _core.Snapshotter(
            buffer._native, self._folder, every_seconds, every_steps, keep, saving, get_json
        )
        self._started()

    def save_now(self) -> Path:
        """Take a snapshot in this thread, and return its path. If the metadata fails, take none."""
        with self.uninterrupted():
            return self._native.save_now()

    def uninterrupted(self) -> contextlib.AbstractContextManager[None]:
        """A `with` block that SIGTERM waits for, so that the last snapshot sees no half update."""
        return _exits.sigterm.deferred()

    def __enter__(self) -> Snapshotter:
        _exits.sigterm.enter(self)
        return self

    def __exit__(self, *exception: object) -> None:
        with self.uninterrupted():
            try:
                self.close()
            finally:
                _exits.sigterm.leave(self)

    def _finish(self) -> None:
        self._native.finish()


class Recorder(_Background):
    """Archives every step into `folder` in the background, from where its recording ends.

    What is new goes into a file of its own after `every_seconds`, once it takes `file_bytes`, and
    once it is half a lane, in rows or bytes. Collectors wait rather than overwrite a step that it
    lacks: for as long as it lives, or for `max_stall` seconds. `load` opens the folder. It refuses
    a folder that holds another run's recording.
    """

    def __init__(
        self,
        buffer: Buffer,
        folder: Name,
        *,
        every_seconds: float = 60,
        file_bytes: int = 256 << 20,
        compression: str | None = None,
        max_stall: float | None = None,
    ) -> None:
        super().__init__(folder)
        saving = _saving(compression, max_stall)
        self._native = _core.Recorder(
            buffer._native, self._folder, every_seconds, file_bytes, saving
        )
        self._last: tuple[int, int] | None = None
        self._started()

    @property
    def steps(self) -> int:
        """The steps in the folder's files, those of earlier recorders too."""
        return (self._last or self._native.totals())[0]

    @property
    def missed(self) -> int:
        """The steps that were overwritten or cleared while no recorder held them."""
        return (self._last or self._native.totals())[1]

    def _finish(self) -> None:
        self._last = self._native.totals()
        self._last = self._native.finish()


Snapshotter.__module__ = Recorder.__module__ = "stepring"
