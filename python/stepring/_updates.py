"""Keeps a snapshotter's metadata function from seeing half of a learner's update."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator

from ._errors import Timeout
from ._metadata import Metadata, as_json


class HalfUpdate(Timeout):
    """Takes the place of metadata, so that the snapshot gets the last good metadata."""


class Updates:
    """Lets updates and the metadata function take turns.

    Neither waits longer than `max_stall` for the other, since the function may need a lock that the
    learner holds. The metadata is then given up, and never the update.
    """

    def __init__(self, max_stall: float | None) -> None:
        self._max_stall, self._pid = max_stall, os.getpid()
        self._changed = threading.Condition()
        #: The thread of each update that is under way.
        self._updaters: list[int] = []
        self._begun = 0
        #: The thread that calls the function, or waits to, until an update gives up on it.
        self._reader: int | None = None
        self.has_failed = False

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        """The block of one update."""
        if self._pid != os.getpid():
            # A forked child takes no snapshots, and lacks the thread that it would wait for.
            yield
            return
        self._begin(1)
        try:
            yield
        except BaseException:
            self.has_failed = True
            raise
        else:
            self.has_failed = False
        finally:
            self._end(1)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a snapshot that is asked for inside an update, and so must not wait for its end."""
        depth = self._updaters.count(threading.get_ident())
        self._end(depth)
        try:
            yield
        finally:
            self._begin(depth)

    def metadata_between(self, metadata: Metadata) -> str:
        """The metadata as JSON, read while no update is under way."""
        try:
            with self._changed:
                self._reader = threading.get_ident()
                if not self._wait_for(lambda: not self._updaters):
                    raise HalfUpdate("an uninterrupted() block took longer than max_stall")
                begun = self._begun
            if self.has_failed:
                raise HalfUpdate(
                    "an exception left an uninterrupted() block, perhaps with half an update"
                )
            text = as_json(metadata)
            if self._begun != begun:
                raise HalfUpdate("the metadata function held up an update for max_stall")
            return text
        finally:
            with self._changed:
                self._reader = None
                self._changed.notify_all()

    def _wait_for(self, condition: Callable[[], bool]) -> bool:
        seconds = math.inf if self._max_stall is None else float(self._max_stall)
        return self._changed.wait_for(condition, min(seconds, threading.TIMEOUT_MAX))

    def _begin(self, depth: int) -> None:
        thread = threading.get_ident()
        with self._changed:
            if depth and thread != self._reader and thread not in self._updaters:
                self._wait_for(lambda: self._reader is None)
                self._reader, self._begun = None, self._begun + 1
            self._updaters += [thread] * depth

    def _end(self, depth: int) -> None:
        with self._changed:
            for _ in range(depth):
                self._updaters.remove(threading.get_ident())
            self._changed.notify_all()
