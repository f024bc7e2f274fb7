"""The steps of an adapter that learns its fields from the first write, and that processes share."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from . import (
    AlreadyExists,
    Batch,
    Buffer,
    Error,
    Field,
    NoFreeLane,
    Schema,
    SchemaError,
    attach,
    create,
    load,
)
from ._adapters import (
    Name,
    as_given,
    chunks,
    leaves,
    most_lane_rows,
    scratch_file,
    steps_held,
    whole_number,
    with_fields,
)
from ._errors import Gone
from ._lane_writers import LaneWriters
from ._lazy_buffer import LazyBuffer
from ._paths import flattened

_Derived = TypeVar("_Derived")

# The schema of a file that was saved before the first write.
_NO_FIELDS = Schema.table({"no_fields_yet": Field((), "bool")})


def refuse(options: Mapping[str, Any], remedies: Mapping[str, str]) -> None:
    """Raise for any of `options`, with its remedy if there is one."""
    for option in options:
        remedy = remedies.get(option, "leave it out")
        raise SchemaError(f"stepring does not support the option {option!r}: {remedy}")


class StepStore:
    """Holds the newest `size` steps, split evenly over the lanes.

    Each step has room to begin an episode, so the buffer may have older steps too. They are never
    counted or drawn. Without `size`, it joins the buffer `name` and takes it as it is.
    """

    def __init__(
        self, name: Name, size: Any, lanes: Any, sampling: dict[str, Any], resume: bool = False
    ) -> None:
        if name is None and size is None:
            raise SchemaError("give a size for a new buffer, or the name of an existing one")
        self._size = None if size is None else whole_number("size", size, 1)
        self._lanes = None if lanes is None else whole_number("lanes", lanes, 1)
        self._sampling, self._home = sampling, os.getpid()
        self._lazy = LazyBuffer(name, resume or size is None, join_live=True)
        self._lazy.check_name()
        self._writers = LaneWriters()
        self._has_room = size is None
        #: The steps ever written, less the buffer's own count of them.
        self.uncounted = 0
        if name is not None and size is None:
            self._lazy.use(attach(name))
        if (found := self.find()) is not None and resume:
            self._writers.adopt(found, all_ours=lanes is None and size is not None)

    @property
    def size(self) -> int:
        return self.get().capacity if self._size is None else self._size

    @property
    def shared(self) -> bool:
        """Whether child processes may hold this store too."""
        return self._writers.shared

    @property
    def is_seeded(self) -> bool:
        return self._sampling["seed"] is not None

    def share(self) -> None:
        self._writers.share()

    def check(self, order: Any) -> None:
        """Have the core judge the sampling options now, rather than at the first sample."""
        with create(None, _NO_FIELDS, 1) as probe:
            probe.sampler(order=order, **self._sampling)

    def check_compression(self, wanted: Callable[[Schema], Schema]) -> None:
        if (buffer := self.find()) is not None:
            self._lazy.check_compression(buffer, wanted)

    def find(self) -> Buffer | None:
        """The buffer, if this or another process has created it."""
        buffer = self._lazy.find()
        if buffer is not None and not self._has_room:
            self._check_room(buffer)
        return buffer

    def get(self) -> Buffer:
        return self._lazy.get() if (buffer := self.find()) is None else buffer

    def wait_for_buffer(self, timeout: float | None) -> None:
        """Wait until another process has created it under its name."""
        if self.find() is None and self._lazy.name is not None:
            attach(self._lazy.name, timeout=timeout)

    def expose(self) -> Buffer:
        """The buffer, for a user who may keep it."""
        self._lazy.is_exposed = True
        return self.get()

    def open(self, schema: Schema, envs: int = 1) -> Buffer:
        """Create the buffer, with a lane for each of `envs` unless the user gave their number."""
        self._check_home()
        lanes = self._lanes or envs
        buffer = self._lazy.open(schema, self._lane_steps(lanes), lanes)
        self._check_room(buffer)
        self._writers.has_all_lanes = self._lanes is None
        return buffer

    def _check_home(self) -> None:
        if self._lazy.name is None and os.getpid() != self._home:
            raise Error(
                "this buffer was still empty when it left its process, which would never see "
                "these rows: give it a name"
            )

    def _lane_steps(self, lanes: int) -> int:
        return -(-self.size // lanes)

    def _check_room(self, buffer: Buffer) -> None:
        rows = most_lane_rows(buffer.schema, self._lane_steps(buffer.lanes)) * buffer.lanes
        if buffer.capacity < rows or self._lanes not in (None, buffer.lanes):
            raise AlreadyExists(
                f"{buffer!r} does not have the lanes or the {rows:,} rows that {self.size:,} steps "
                "may need: leave size and lanes out to take it as it is, or choose another name"
            )
        self._has_room = True

    def add(self, row: Any, priority: Any) -> int:
        """Write a step, and give its id."""
        return self._writers.add(self.get(), row, priority)

    def extend(self, rows: dict[str, Any], count: int, envs: int) -> Any:
        """Write `count` steps, those of one of `envs` after another, and give their ids."""
        return self._writers.extend(self.get(), rows, count, envs)

    def read(self, ids: Any) -> Batch:
        """The steps with these ids. KeyError if one is gone, or is -1."""
        if ((ids := np.asarray(ids)) < 0).any():
            raise Gone(f"the buffer holds no step with the index {ids[ids < 0][0]}")
        return self.get().get(ids)

    def derived(self, make: Callable[[Schema], _Derived]) -> _Derived:
        """What `make` gives for the schema. It is kept until the buffer is replaced or moves."""
        found: _Derived | None = self._lazy.cache.get(make)
        if found is None:
            found = make(self.get().schema)
            self._lazy.cache[make] = found
        return found

    def listing(self, *keys: str) -> Batch:
        """The id, priority and `keys` of every step, lane after lane, oldest first."""
        buffer = self.get()
        newest = self._lane_steps(buffer.lanes)
        lanes = [buffer.read(lane, fields=["priority", *keys]) for lane in range(buffer.lanes)]
        return Batch.cat([lane[-newest:] for lane in lanes])

    def sampler(self, order: Any, fields: Any = None) -> Any:
        """This process's sampler for `order`."""
        buffer, key = self.get(), (os.getpid(), order)
        if (sampler := self._lazy.cache.get(key)) is None:
            newest = self._lane_steps(buffer.lanes)
            sampler = self._lazy.cache[key] = buffer.sampler(
                order=order,
                fields=fields,
                newest=newest if newest * buffer.lanes < buffer.capacity else None,
                **self._sampling,
            )
        return sampler

    def drop_samplers(self) -> None:
        self._lazy.cache.clear()

    def __len__(self) -> int:
        if (buffer := self.find()) is None:
            return 0
        if buffer.lanes == 1:
            return min(len(buffer), self.size)
        return int(steps_held(buffer, self._lane_steps(buffer.lanes)).sum())

    @property
    def steps_written(self) -> int:
        return self.uncounted + (0 if (buffer := self.find()) is None else buffer.steps_written)

    def _may_be_in_a_child(self) -> bool:
        """A child that was forked to fill a lane leaves no trace until it writes."""
        forked = self._lazy.name is None and (self._lanes or 1) > 1
        return forked or self.shared or os.getpid() != self._home

    def can_add_fields(self) -> bool:
        joined = self._size is None or self._writers.has_rivals(self.get())
        return not joined and not self._may_be_in_a_child()

    def add_fields(self, fields: dict[str, Field], keys: Any) -> None:
        """Move to a buffer that also has `fields`, which are zero in the steps so far."""
        old = self.get()
        if not self.can_add_fields():
            raise SchemaError(
                f"{sorted(keys)} are new to the buffer, or of a new type or length, and its fields "
                "are fixed while other processes may use it: write them so from the first step on"
            )
        schema = with_fields(old.schema, fields)
        self._writers.release()
        with old.vector_writer(old.lanes, autoreset="disabled", timeout=0):
            old._native.move_to(schema._json, old.capacity).close()
        self.drop_samplers()

    def clear(self) -> None:
        """Drop the steps of this adapter's own lanes, and give those back."""
        if (buffer := self.find()) is not None:
            self._writers.clear(buffer)

    def save(self, path: Any) -> None:
        (create(None, _NO_FIELDS, 1) if self.find() is None else self.get()).save(path)

    def snapshot(self) -> Any:
        """What `save` writes, as an array of bytes. None before the first write."""
        return self._lazy.snapshot()

    def load_snapshot(self, snapshot: Any, **options: Any) -> None:
        with scratch_file() as path:
            snapshot.tofile(path)
            self.load(path, **options)

    def load(
        self,
        path: Any,
        *,
        lanes: int | None = None,
        keep_fields: bool = False,
        compressed: Callable[[Schema], Schema] | None = None,
    ) -> None:
        """Replace the steps of our own lanes with a file's, or refuse and change nothing.

        `lanes` is for a new buffer. With `keep_fields`, no field may change its shape or type.
        `compressed` gives the codecs for the file's fields, unless the buffer must stay in place.
        """
        loaded, old = load(path), self.find()
        if loaded.schema == _NO_FIELDS:
            return self.clear()
        in_place = old is not None and (self._lazy.is_exposed or self._may_be_in_a_child())
        if old is not None:
            ours, theirs = _forms(old.schema), _forms(loaded.schema)
            cannot_copy = ours != theirs or not _has_room_for_text(old.schema, loaded.schema)
            if (in_place and cannot_copy) or (keep_fields and ours | theirs != theirs | ours):
                raise SchemaError(
                    f"the file holds {loaded.schema}, but the buffer {old.schema}: load it into a "
                    "new one"
                )
        if in_place:
            self._copy(loaded, self.get())
        else:
            if compressed and (schema := compressed(loaded.schema)) != loaded.schema:
                loaded._native.move_to(schema._json, loaded.capacity).close()
            self._adopt(self._resized(loaded, self._lanes or lanes))
        self.uncounted = loaded.steps_written - self.get().steps_written

    def _resized(self, loaded: Buffer, lanes: int | None) -> Buffer:
        """The steps in a buffer of this store's size. Where they fit, ids and lineage are kept."""
        steps = self._lane_steps(loaded.lanes)
        rows = most_lane_rows(loaded.schema, steps) * loaded.lanes
        held = steps_held(loaded, steps + 1)
        if lanes in (None, loaded.lanes):
            if loaded.capacity == rows:
                return loaded
            if loaded.capacity < rows and (held.max() <= steps or held.min() >= steps):
                loaded._native.move_to(loaded.schema._json, rows).close()
                return loaded
        lanes = lanes or loaded.lanes
        rows = most_lane_rows(loaded.schema, self._lane_steps(lanes)) * lanes
        resized = create(None, loaded.schema, rows, lanes)
        self._copy(loaded, resized, LaneWriters())
        return resized

    def _adopt(self, buffer: Buffer) -> None:
        self._check_home()
        self._writers.release()
        self._lazy.use(buffer)
        try:
            self.open(buffer.schema, buffer.lanes)
        except Error:
            # The name could not be had, and there was no buffer before.
            self._lazy = LazyBuffer(self._lazy.name, join_live=True)
            raise
        self._writers.adopt(self.get(), all_ours=self._lanes is None)

    def _copy(self, source: Buffer, target: Buffer, writers: LaneWriters | None = None) -> None:
        """Put the newest steps of `source` in place of those in our lanes of `target`."""
        writers = writers or self._writers
        lanes = writers.lanes_to_refill(target)
        steps = self._lane_steps(target.lanes)
        parts = [source.read(lane, fields=["priority"]).id for lane in range(source.lanes)]
        room = steps * len(lanes)
        if room < max(1, min(len(source), self.size)):
            raise NoFreeLane(
                f"the file has {len(source):,} steps, and the lanes that hold no other writer's "
                f"steps have room for {room:,}: load it before the others begin"
            )
        # A step's age is its distance from the end of its lane.
        ages = np.concatenate([np.arange(len(ids))[::-1] for ids in parts])
        kept = np.concatenate(parts)[np.sort(np.argsort(ages, kind="stable")[:room])]
        shares = [chunks(ids, source.schema) for ids in np.array_split(kept, len(lanes))]
        batches = [map(_as_written, map(source.get, pieces)) for pieces in shares]
        writers.refill(target, dict(zip(lanes, batches, strict=True)))

    def state(self, as_handle: bool) -> dict[str, Any]:
        """Plain data for a pickle: a handle, or the rows for a copy that has no name."""
        buffer = self.find()
        settings: dict[str, Any] = {
            "size": self._size,
            "lanes": self._lanes,
            "sampling": self._sampling,
        }
        state = {"uncounted": self.uncounted}
        if not as_handle:
            settings |= {"name": None, "size": self.size}
            return state | {"settings": settings, "snapshot": self.snapshot()}
        self.share()
        settings |= {"name": self._lazy.name, "resume": self._lazy.name is not None}
        handle = {"buffer": buffer, "home": self._home, "all_lanes": self._writers.has_all_lanes}
        return state | handle | {"settings": settings}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> StepStore:
        settings, buffer = state["settings"], state.get("buffer")
        if buffer is None:
            store = cls(**settings)
        else:
            # A handle finds its buffer by itself, whatever has become of the name.
            store = cls(None, buffer.capacity, settings["lanes"], settings["sampling"])
            store._lazy.use(buffer)
            store._size, store._has_room = settings["size"], True
        if "buffer" in state:
            store.share()
            store._home = state.get("home", store._home)
            store._writers.has_all_lanes = state.get("all_lanes", False)
        elif state["snapshot"] is not None:
            store._lazy.restore(state["snapshot"])
            store._has_room = True
            store._writers.adopt(store.get(), all_ours=store._lanes is None)
        store.uncounted = state.get("uncounted", 0)
        return store


def _forms(schema: Schema) -> dict[str, Any]:
    """What the values of each field look like, however they are stored."""
    return {
        path: (it.shape, it.dtype, it.stack, it.pad, it.join_axis, schema.has_episodes)
        for path, it in flattened(schema.fields).items()
    }


def _has_room_for_text(target: Schema, source: Schema) -> bool:
    pairs = zip(leaves(target.fields), leaves(source.fields), strict=True)
    return all((ours.max_length or 0) >= (theirs.max_length or 0) for ours, theirs in pairs)


def _as_written(steps: Batch) -> Batch:
    steps["priority"] = as_given(steps.priority)
    return steps
