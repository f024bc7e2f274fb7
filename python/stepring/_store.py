"""Snapshotter and Recorder, which write files in the background."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from . import _core, _exits
from ._buffer import Buffer, Name, _saving
from ._errors import SchemaError, warn
from ._metadata import Metadata, as_json
from ._updates import HalfUpdate, Updates

_Self = TypeVar("_Self", bound="_Background")


class _Background:
    """Runs from its construction until `close`, which the interpreter's exit calls at last."""

    def __init__(self, buffer: Buffer, folder: Name) -> None:
        if not isinstance(buffer, Buffer):
            raise SchemaError(
                f"a {type(self).__name__} takes a stepring.Buffer, not {buffer!r:.80}: give an "
                "adapter's `buffer`, and save a cluster's buffer with its `save`"
            )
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
    """Takes snapshots of a buffer in a background thread, until it is closed.

    The files are `snapshot-000001.h5` and so on, and an old one is removed only once the new one is
    on the disk. After a failure it warns, and tries again next time. Leaving the `with` block,
    `close` or the interpreter's exit takes a last snapshot, and raises if that fails.

    While the main thread is in the `with` block, SIGTERM raises SystemExit(143) there, and so takes
    the last snapshot too. A program that has a handler of its own keeps it.

    Args:
        buffer: The buffer to save.
        folder: The folder for the files, which you give to `create` as `restore` after a restart.
        every_seconds: Takes a snapshot after so many seconds.
        every_steps: Takes one after so many new steps. With both, whichever comes first counts.
            With neither, there are only those of `save_now` and the last one.
        keep: The number of newest snapshots to keep.
        metadata: As in `Buffer.save`. A function is called before each snapshot, in the thread that
            takes it. If it fails, `save_now` raises and writes nothing. A periodic snapshot warns
            and is taken with the last good metadata, whose own snapshot is kept. The last snapshot
            does the same, and raises afterwards.
        compression: As in `Buffer.save`.
        max_stall: As in `Buffer.save`. It also limits how long an `uninterrupted` block and the
            metadata's function wait for each other.

    Raises:
        AlreadyExists: The folder's newest snapshot is of another run, or has steps that the buffer
            lacks. Restore from the folder, or choose another.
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
        super().__init__(buffer, folder)
        saving = _saving(compression, max_stall)
        self._updates = Updates(max_stall)
        if metadata is None:
            get_json = None
        elif callable(metadata):
            get_json = functools.partial(self._updates.metadata_between, metadata)
        else:
            get_json = functools.partial(str, _core.check_metadata(as_json(metadata)))
        self._native = _core.Snapshotter(
            buffer._native, self._folder, every_seconds, every_steps, keep, saving, get_json
        )
        self._started()

    def save_now(self) -> Path:
        """Take a snapshot in this thread, and return its path. If the metadata fails, take none."""
        with _exits.sigterm.deferred(), self._updates.paused():
            self._updates.has_failed = False
            return self._native.save_now()

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """A `with` block for one update, so that no snapshot's metadata has half of it.

        A periodic snapshot calls the metadata's function between two such blocks, and the next one
        waits for the function to return. SIGTERM and Ctrl-C wait for the block's end too, and a
        second Ctrl-C is raised at once.

        If an exception leaves the block, the function is not called again until another such block
        has ended well, or you call `save_now`. A periodic or last snapshot meanwhile warns, and has
        the last good metadata. So does one for which either side has waited for `max_stall`.
        """
        with _exits.sigterm.deferred(), _exits.ctrl_c_deferred(), self._updates.one():
            yield

    def __enter__(self) -> Snapshotter:
        _exits.sigterm.enter(self)
        return self

    def __exit__(self, *exception: object) -> None:
        with _exits.sigterm.deferred():
            try:
                self.close()
            finally:
                _exits.sigterm.leave(self)

    def _finish(self) -> None:
        try:
            with self._updates.paused():
                self._native.finish()
        except HalfUpdate as reason:
            # Raising would hide the exception that ended the update.
            warn(f"the last snapshot was saved with the last good metadata: {reason}")


class Recorder(_Background):
    """Archives every step of a buffer in a background thread, until it is closed.

    It writes the new steps as `part-000001.h5` and so on, and goes on from where the folder's
    recording ends. `load` opens the folder. Besides the limits below, it writes a file once the new
    steps are half a lane, in rows or in bytes, so a small ring that fills quickly makes many files.
    Priorities and mutable fields are recorded as they are when the file is written.

    Args:
        buffer: The buffer to record.
        folder: The folder for the files. One that holds another run's recording is refused.
        every_seconds: Writes a file after so many seconds.
        file_bytes: Writes a file once the new steps take so many bytes, by default 256 MiB.
        compression: As in `Buffer.save`.
        max_stall: The most seconds for which collectors wait rather than overwrite a step that is
            in no file yet. By default they wait for as long as the recorder lives.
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
        super().__init__(buffer, folder)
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
