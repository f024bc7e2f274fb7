"""Which lanes an adapter writes to, and which it may therefore empty."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from . import Batch, Buffer, NoFreeLane, VectorWriter
from ._adapters import Ints, writer_pids


class _EnvWriter:
    """One env of a vector writer, in the place of a writer of that lane."""

    def __init__(self, vector: VectorWriter, env: int, lane: int, envs: int) -> None:
        self.vector, self.env, self.lane, self.envs = vector, env, lane, envs

    def extend(self, rows: Any) -> Ints:
        return self.vector.extend(rows, env=self.env)

    def close(self) -> None:
        self.vector.close()


class LaneWriters:
    """Claims a lane for each env that writes in this process, and keeps it.

    An adapter that chose the number of lanes itself `has_all_lanes`. It spreads any number of envs
    over them and, once `shared`, takes turns at them with its handles in other processes.
    """

    def __init__(self) -> None:
        self.has_all_lanes = False
        self.shared = False
        self._pid = os.getpid()
        self._held: dict[int, Any] = {}
        self._written: set[int] = set()
        self._next_lane = 0

    def _own_writers(self) -> dict[int, Any]:
        if self._pid != os.getpid():
            self._pid, self._held, self._written = os.getpid(), {}, set()
        return self._held

    def share(self) -> None:
        self.shared = True
        if self.has_all_lanes:
            self.release()

    def release(self) -> None:
        writers = self._own_writers()
        while writers:
            writers.popitem()[1].close()

    def adopt(self, buffer: Buffer, all_ours: bool) -> None:
        """Count the steps in the lanes that have no writer as this adapter's."""
        self.has_all_lanes = all_ours
        self._written = {lane for lane, pid in enumerate(writer_pids(buffer)) if pid is None}

    def has_rivals(self, buffer: Buffer) -> bool:
        return sum(pid is not None for pid in writer_pids(buffer)) > len(self._own_writers())

    def writer(self, buffer: Buffer, env: int) -> Any:
        """The writer for `env`, for the length of a `with` block."""
        if self.shared and self.has_all_lanes:
            return buffer.writer(env)
        writers = self._own_writers()
        if env not in writers:
            writers[env] = _claim(buffer, env if self.has_all_lanes else None)
            self._written.add(writers[env].lane)
        return contextlib.nullcontext(writers[env])

    def add(self, buffer: Buffer, row: Any, priority: Any) -> int:
        if (writer := self._own_writers().get(0)) is not None:
            return int(writer.add(row, priority=priority))
        with self.writer(buffer, 0) as writer:
            return int(writer.add(row, priority=priority))

    def extend(self, buffer: Buffer, rows: dict[str, Any], count: int, envs: int) -> Ints:
        """Write columns that have `count` rows, those of one env after another."""
        takes_turns = self.shared and self.has_all_lanes
        if envs == buffer.lanes or (envs < buffer.lanes and not self.has_all_lanes):
            vector = None if takes_turns else self._vector_writer(buffer, envs)
            if vector is not None:
                return vector.add(rows) if count == envs else vector._extend_all(rows)
            shares = dict.fromkeys(range(envs), count // envs)
        else:
            each, odd = divmod(count, buffer.lanes)
            turns = range(min(count, buffer.lanes))
            shares = {(self._next_lane + at) % buffer.lanes: each + (at < odd) for at in turns}
            self._next_lane = (self._next_lane + odd) % buffer.lanes
        if not takes_turns:
            for env in sorted(shares.keys() - self._own_writers().keys()):
                self.writer(buffer, env)  # If a lane cannot be had, nothing has been written.
        ids, start = [], 0
        for env, share in shares.items():
            span = slice(start, start + share)
            part = rows if share == count else {key: it[span] for key, it in rows.items()}
            with self.writer(buffer, env) as writer:
                ids.append(writer.extend(part))
            start += share
        return np.concatenate(ids)

    def _vector_writer(self, buffer: Buffer, envs: int) -> VectorWriter | None:
        """One writer for all of `envs`, unless an earlier write had another number of them."""
        writers = self._own_writers()
        if envs > 1 and not writers:
            vector = _claim_together(buffer, envs)
            writers |= {at: _EnvWriter(vector, at, it, envs) for at, it in enumerate(vector.lanes)}
            self._written.update(vector.lanes)
        first = writers.get(0)
        return first.vector if isinstance(first, _EnvWriter) and first.envs == envs else None

    def _own_lanes(self, buffer: Buffer) -> set[int]:
        held = {writer.lane for writer in self._own_writers().values()}
        pids = writer_pids(buffer)
        if not self.shared:
            return held | {lane for lane in self._written if pids[lane] is None}
        children = {None, *(child.pid for child in multiprocessing.active_children())}
        return held | {lane for lane, pid in enumerate(pids) if pid in children}

    def clear(self, buffer: Buffer) -> None:
        if lanes := self._own_lanes(buffer):
            buffer.clear(sorted(lanes))
        self.release()
        self._written = set()

    def lanes_to_refill(self, buffer: Buffer) -> list[int]:
        """Our own and the empty ones, unless another writer holds them."""
        own, held = self._own_lanes(buffer), {writer.lane for writer in self._held.values()}
        return [
            number
            for number, lane in enumerate(buffer.stats()["lanes"])
            if number in held
            or (lane["writer_pid"] is None and (number in own or not lane["steps"]))
        ]

    def refill(self, buffer: Buffer, steps: dict[int, Iterable[Batch]]) -> None:
        """Replace the steps of these lanes."""
        self.release()
        with contextlib.ExitStack() as claims:
            writers = [claims.enter_context(_claim(buffer, lane)) for lane in steps]
            buffer.clear(list(steps))
            self._written = set(steps)
            for writer, batches in zip(writers, steps.values(), strict=True):
                for batch in batches:
                    writer.extend(batch)


def _claim(buffer: Buffer, lane: int | None) -> Any:
    with _naming_the_remedy(buffer), buffer.writer(lane, timeout=0) as probe:
        lane = probe.lane
    # A writer keeps its timeout. With 0, a write would fail whenever a reader is in its way.
    return buffer.writer(lane)


def _claim_together(buffer: Buffer, envs: int) -> VectorWriter:
    with _naming_the_remedy(buffer):
        buffer.vector_writer(envs, autoreset="disabled", timeout=0).close()
    return buffer.vector_writer(envs, autoreset="disabled")


@contextlib.contextmanager
def _naming_the_remedy(buffer: Buffer) -> Iterator[None]:
    try:
        yield
    except NoFreeLane as error:
        raise NoFreeLane(
            f"other writers hold the lanes that this one needs, of {buffer.lanes}: set lanes= to "
            "the number of environments in all the processes that write"
        ) from error
