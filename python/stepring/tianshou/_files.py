"""Tianshou's HDF5 files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from tianshou import data

from .. import AlreadyExists, Buffer, FormatError, SchemaError, _adapters, _core, remove
from .. import load as load_rows
from .._adapters import chunks
from ._columns import SHARED, batch_of, to_stepring, to_tianshou
from ._objects import read_objects
from ._writing import Writing

_KEPT_AS_THEY_ARE = ("reward", "terminated", "truncated", "has_next")


def save(buffer: Writing, path: str, compression: str | None) -> None:
    """Tianshou's own class writes the file, from a copy: only it can pickle what `info` holds."""
    twin = _as_tianshous(buffer)
    _core.replace_file(
        os.path.expanduser(path), lambda draft: twin.save_hdf5(str(draft), compression)
    )


def _as_tianshous(buffer: Writing) -> Any:
    slots, prioritized = buffer._slots, hasattr(buffer, "update_weight")
    options = buffer.options | ({"beta": buffer._beta} if prioritized else {})
    if slots.lanes > 1 or isinstance(buffer, data.ReplayBufferManager):
        kind = data.PrioritizedVectorReplayBuffer if prioritized else data.VectorReplayBuffer
        twin = kind(buffer.maxsize, slots.lanes, **options)
    else:
        kind = data.PrioritizedReplayBuffer if prioritized else data.ReplayBuffer
        twin = kind(buffer.maxsize, **options)
    buffer._take_assigned_rewards()
    held = buffer._held()
    if not held.any():
        return twin

    # A ring of Tianshou's that is not full begins at its first slot.
    sources = slots.newest_of(held)
    ends = np.where(held == slots.size, slots.written, held)
    lanes = sources // slots.size
    targets = slots.at(lanes, np.arange(len(lanes)) + (ends - np.cumsum(held))[lanes])
    columns = None
    for chunk in chunks(np.arange(len(sources)), buffer._get().schema):
        steps = buffer._get().get(slots.ids[sources[chunk]])
        part = _stored_form(buffer, steps, sources[chunk])
        if columns is None:
            columns = data.batch.create_value(part, buffer.maxsize, stack=False)
        columns[targets[chunk]] = part
        if prioritized:
            twin.update_weight(targets[chunk], _adapters.as_given(steps.priority))
    assert columns is not None
    # `set_batch` refuses the keys that hooks set, although the file can hold them.
    twin.set_batch(batch_of({key: it for key, it in columns.items() if key in twin._reserved_keys}))
    twin._meta = columns
    if prioritized:
        twin._max_prio = max(twin._max_prio, buffer._max_prio)

    newest = (ends - 1).clip(0) % slots.size
    for lane, ring in enumerate(vars(twin).get("buffers", [twin])):
        ring._size = int(held[lane])
        ring._insertion_idx = int(ends[lane] % slots.size)
        ring._ep_return, ring._ep_len, start = buffer._episodes[lane]
        ring._ep_start_idx = int((start - slots.written[lane] + ends[lane]) % slots.size)
        ring.last_index = newest[lane : lane + 1].copy()
    if isinstance(twin, data.ReplayBufferManager):
        twin._lengths, twin.last_index = held, twin._offset + newest
    return twin


def _stored_form(buffer: Writing, steps: Any, slots: Any) -> Any:
    frame = (slice(None), -1) if buffer.options["stack_num"] > 1 else ...
    part = batch_of({key: it for key, it in buffer._meta.items() if not buffer._is_lost(key, ...)})
    part = part[slots]
    part.obs, part.act = to_tianshou(steps.obs, frame), to_tianshou(steps.action)
    if not buffer.options["ignore_obs_next"]:
        part.obs_next = to_tianshou(steps.next_obs, frame)
    # The format has no cuts, and would join the episodes on either side of one.
    cut = buffer._slots.unfinished[slots] & ~np.isin(slots, buffer.last_index)
    part.truncated |= cut
    part.done |= cut
    return part


def load(
    cls: Any, path: str, device: str | None, leave_out: Collection[str], options: dict[str, Any]
) -> Any:
    if device not in (None, "cpu"):
        raise SchemaError(f"device is {device!r}, but steps are kept as arrays: leave it out")
    path = os.path.expanduser(path)
    settings, lanes, pickles = _core.read_tianshou(path)
    buffer = cls(**_arguments(cls, path, settings, len(lanes)) | options)
    oldest_slots = {lane: oldest for lane, (steps, oldest) in enumerate(lanes) if steps}
    if buffer._buffer is not None:
        raise AlreadyExists(f"{options['name']!r} exists: remove it, or choose another name")
    if not oldest_slots:
        return buffer
    if buffer._envs <= max(oldest_slots):
        raise SchemaError(f"{str(path)!r} has steps of more envs: leave out buffer_num")
    with warnings.catch_warnings():
        # It warns of the columns that it leaves out, and each of those is read or refused below.
        warnings.simplefilter("ignore")
        source = load_rows(path)
    objects = {}
    for name in (it for it in pickles if it.partition("/")[0] not in SHARED):
        column = read_objects(pickles[name])
        if column is not None and column.shape[:1] == (settings["maxsize"],):
            objects[name] = column.reshape(len(lanes), -1, *column.shape[1:])
        elif name not in leave_out:
            raise FormatError(
                f"{name!r} in {str(path)!r} holds Python objects, which only running its "
                f"pickle could make: pass leave_out=[{name!r}] to do without it"
            )
    try:
        for lane, oldest in oldest_slots.items():
            _load_lane(buffer, source, lane, oldest, objects)
    except BaseException:
        if buffer._writer is not None and buffer._rows.name is not None:
            remove(buffer._rows.name)
        raise
    return buffer


def _load_lane(
    buffer: Any, source: Buffer, lane: int, oldest: int, objects: dict[str, Any]
) -> None:
    """Put a lane's steps into the slots that they had, and count its open episode."""
    buffer._slots.written[lane] = position = oldest
    total, length, start = 0.0, 0, int(buffer._slots.at(lane, oldest))
    for rows, local in _parts(source, lane):
        positions = position + np.arange(len(rows["reward"]))
        for name, column in objects.items():
            *parents, key = name.split("/")
            node = local
            for parent in parents:
                node = vars(node).setdefault(parent, data.Batch())
            vars(node)[key] = column[lane, positions % column.shape[1]]
        buffer._extend(lane, rows, local)
        position += len(positions)
        ends = np.flatnonzero(rows["terminated"] | rows["truncated"]) + 1
        if len(ends):
            total, length, start = 0.0, 0, int(buffer._slots.at(lane, positions[0] + ends[-1]))
        rewards = rows["reward"][ends.max(initial=0) :]
        total, length = total + rewards.sum(axis=0), length + len(rewards)
    buffer._episodes[lane] = total, length, start


def _arguments(cls: Any, path: str, settings: dict[str, float], lanes: int) -> dict[str, Any]:
    """What the constructor needs to make a buffer like the one that was saved."""
    if not {"maxsize", "stack_num", "_save_only_last_obs", "_sample_avail"} <= settings.keys():
        raise FormatError(
            f"{str(path)!r} is not from save_hdf5 of Tianshou 0.4 or newer: use stepring.load"
        )
    if "cached_buffer_num" in settings:
        raise FormatError(f"{str(path)!r} is from a CachedReplayBuffer: use stepring.load")
    arguments: dict[str, Any] = {
        "stack_num": int(settings["stack_num"]),
        "save_only_last_obs": bool(settings["_save_only_last_obs"]),
        "sample_avail": bool(settings["_sample_avail"]),
        "ignore_obs_next": not settings.get("_save_obs_next", True),
    }
    if issubclass(cls, data.PrioritizedReplayBuffer):
        if "_alpha" not in settings:
            raise FormatError(f"{str(path)!r} has no priorities: load it with a uniform class")
        arguments |= {"alpha": settings["_alpha"], "beta": settings["_beta"]}
        arguments["weight_norm"] = bool(settings.get("_weight_norm", True))
    if issubclass(cls, data.ReplayBufferManager):
        return arguments | {"total_size": int(settings["maxsize"]), "buffer_num": lanes}
    if lanes > 1:
        raise FormatError(f"{str(path)!r} has {lanes} lanes: load it with a vector class")
    return arguments | {"size": int(settings["maxsize"])}


def _parts(source: Buffer, lane: int) -> Iterator[tuple[dict[str, Any], Any]]:
    ids = source.read(lane, fields=["priority"]).id
    stacked = _adapters.leaves(source.schema.obs)[0].stack > 1
    frame = (slice(None), -1) if stacked else ...
    for steps in map(source.get, chunks(ids, source.schema)):
        rows = {key: steps[key] for key in _KEPT_AS_THEY_ARE}
        rows |= {key: to_stepring(steps[key], key, frame) for key in ("obs", "next_obs")}
        rows["priority"] = _adapters.as_given(steps.priority)
        rows["action"] = to_stepring(steps.action, "act")
        yield rows, batch_of({key: to_tianshou(steps[key]) for key in source.schema.extras})
