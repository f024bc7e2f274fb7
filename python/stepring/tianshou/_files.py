"""Tianshou's HDF5 files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from tianshou import data

from .. import AlreadyExists, Buffer, Fifo, FormatError, SchemaError, _adapters
from .. import load as load_rows
from ._columns import batch_of, to_stepring, to_tianshou
from ._slots import chunks

if TYPE_CHECKING:
    from ._plain import ReplayBuffer

# Each option, with the attribute that holds it.
_OPTIONS = {
    "stack_num": "stack_num",
    "save_only_last_obs": "_save_only_last_obs",
    "sample_avail": "_sample_avail",
}
_PRIORITY_OPTIONS = {"alpha": "_alpha", "beta": "_beta", "weight_norm": "_weight_norm"}
_KEPT_AS_THEY_ARE = ("reward", "terminated", "truncated", "priority", "has_next")


def save(buffer: ReplayBuffer, path: str, compression: str | None) -> None:
    """Tianshou's own class writes the file, from a copy: only it can pickle what `info` holds."""
    twin = _as_tianshous(buffer)
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(prefix=".stepring-", dir=target.parent) as folder:
        draft = Path(folder, "draft.hdf5")
        twin.save_hdf5(str(draft), compression)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)


def _as_tianshous(buffer: ReplayBuffer) -> Any:
    slots, prioritized = buffer._slots, hasattr(buffer, "update_weight")
    options = buffer.options | ({"beta": buffer._beta} if prioritized else {})
    if slots.lanes > 1 or isinstance(buffer, data.ReplayBufferManager):
        kind = data.PrioritizedVectorReplayBuffer if prioritized else data.VectorReplayBuffer
        twin = kind(buffer.maxsize, slots.lanes, **options)
    else:
        kind = data.PrioritizedReplayBuffer if prioritized else data.ReplayBuffer
        twin = kind(buffer.maxsize, **options)
    held = buffer._held()
    if not held.any():
        return twin

    # A ring of Tianshou's that is not full begins at its first slot.
    sources = slots.newest_of(held)
    ends = np.where(held == slots.size, slots.written, held)
    lanes = sources // slots.size
    targets = slots.at(lanes, np.arange(len(lanes)) + (ends - np.cumsum(held))[lanes])
    columns = None
    for chunk in chunks(np.arange(len(sources))):
        steps = buffer.buffer.get(slots.ids[sources[chunk]])
        part = _stored_form(buffer, steps, sources[chunk])
        if columns is None:
            columns = data.batch.create_value(part, buffer.maxsize, stack=False)
        columns[targets[chunk]] = part
        if prioritized:
            twin.update_weight(targets[chunk], steps.priority.astype(np.float64))
    twin.set_batch(columns)

    newest = (ends - 1).clip(0) % slots.size
    for lane, ring in enumerate(vars(twin).get("buffers", [twin])):
        ring._size = int(held[lane])
        ring._insertion_idx = ring._ep_start_idx = int(ends[lane] % slots.size)
        ring.last_index = newest[lane : lane + 1].copy()
    if isinstance(twin, data.ReplayBufferManager):
        twin._lengths, twin.last_index = held, twin._offset + newest
    return twin


def _stored_form(buffer: ReplayBuffer, steps: Any, slots: Any) -> Any:
    frame = (slice(None), -1) if buffer.options["stack_num"] > 1 else ...
    part = buffer._meta[slots]
    part.obs, part.act = to_tianshou(steps.obs, frame), to_tianshou(steps.action)
    if not buffer.options["ignore_obs_next"]:
        part.obs_next = to_tianshou(steps.next_obs, frame)
    # The format has no cuts, and would join the episodes on either side of one.
    cut = buffer._slots.unfinished[slots] & ~np.isin(slots, buffer.last_index)
    part.truncated |= cut
    part.done |= cut
    return part


def load(cls: Any, path: str, device: str | None, options: dict[str, Any]) -> Any:
    if device not in (None, "cpu"):
        raise SchemaError(f"device is {device!r}, but steps are kept as arrays: leave it out")
    arguments, oldest_slots = _settings(cls, path)
    buffer = cls(**arguments | options)
    if buffer._buffer is not None:
        raise AlreadyExists(f"{options['name']!r} exists: remove it, or choose another name")
    if oldest_slots:
        source = load_rows(path)
        for lane, oldest in oldest_slots.items():
            buffer._slots.written[lane] = oldest
            buffer._extend(lane, _parts(source, lane))
    return buffer


def _settings(cls: Any, path: str) -> tuple[dict[str, Any], dict[int, int]]:
    """The constructor's arguments, and the oldest slot of each lane that has steps."""
    with h5py.File(path, "r") as file:
        found = {key: np.asarray(value).tolist() for key, value in file.attrs.items()}
        if not {"maxsize", *_OPTIONS.values()} <= found.keys() or "last_index" not in file:
            raise FormatError(
                f"{str(path)!r} is not from save_hdf5 of Tianshou 0.4 or newer: use stepring.load"
            )
        newest = file["last_index"][()].tolist()
        held = file["_lengths"][()].tolist() if "_lengths" in file else [found["_size"]]
    if "cached_buffer_num" in found:
        raise FormatError(f"{str(path)!r} is from a CachedReplayBuffer: use stepring.load")

    arguments = {option: found[key] for option, key in _OPTIONS.items()}
    arguments["ignore_obs_next"] = not found.get("_save_obs_next", True)
    if issubclass(cls, data.PrioritizedReplayBuffer):
        if "_alpha" not in found:
            raise FormatError(f"{str(path)!r} has no priorities: load it with a uniform class")
        arguments |= {name: found[key] for name, key in _PRIORITY_OPTIONS.items() if key in found}
    if issubclass(cls, data.ReplayBufferManager):
        arguments |= {"total_size": found["maxsize"], "buffer_num": len(held)}
    elif len(held) == 1:
        arguments["size"] = found["maxsize"]
    else:
        raise FormatError(f"{str(path)!r} has {len(held)} lanes: load it with a vector class")
    size = found["maxsize"] // len(held)
    return arguments, {
        lane: (newest[lane] + 1) % size if steps == size else 0
        for lane, steps in enumerate(held)
        if steps
    }


def _parts(source: Buffer, lane: int) -> Iterator[tuple[dict[str, Any], Any]]:
    sampler = source.sampler(order=Fifo(partial=True), lanes=[lane], fields=["lane"])
    ids = sampler.sample(source.capacity).id
    stacked = _adapters.leaves(source.schema.obs)[0].stack > 1
    frame = (slice(None), -1) if stacked else ...
    for steps in map(source.get, chunks(ids)):
        rows = {key: steps[key] for key in _KEPT_AS_THEY_ARE}
        rows |= {key: to_stepring(steps[key], key, frame) for key in ("obs", "next_obs")}
        rows["action"] = to_stepring(steps.action, "act")
        yield rows, batch_of({key: to_tianshou(steps[key]) for key in source.schema.extras})
