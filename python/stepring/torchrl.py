"""A replay buffer for TorchRL's collectors, losses and trainers."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import Batch, Buffer, FormatError, Schema, SchemaError, _arrays, _core
from ._adapters import Codecs, Name, checked_codecs
from ._extras import require
from ._handles import HandleInChildren
from ._step_store import StepStore, refuse
from ._tensordict_keys import Entries, Layout, compressed, layout_of
from ._torchrl_sampler import AdjustableSampler

tensordict = require("tensordict", "torchrl")
if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torchrl")

__all__ = ["ReplayBuffer"]

_OTHER_SAMPLERS = (
    "give alpha and beta for priorities, or make a sampler from the `buffer` attribute"
)
_REMEDIES = {
    **dict.fromkeys(("storage", "set_storage"), "give the size instead"),
    **dict.fromkeys(("sampler", "set_sampler", "sample_unit"), _OTHER_SAMPLERS),
    **dict.fromkeys(
        ("transform", "append_transform", "insert_transform"), "apply it to the samples"
    ),
    **dict.fromkeys(("generator", "set_rng"), "give a seed instead"),
    "eps": "priorities are stored as |value| + 1e-6",
}
_NOT_OURS = (
    "this is not a stepring buffer's checkpoint: load it into a TorchRL buffer, and extend() this "
    "one with that[:]"
)
_ROWS_FILE, _STATE_FILE = "rows.h5", "state.json"


@dataclasses.dataclass
class _Storage:
    """What TorchRL's collectors and trainers ask of a buffer's storage."""

    device: Any
    initialized: bool
    max_size: int


class ReplayBuffer(HandleInChildren):
    """Takes and gives TensorDicts, like `TensorDictReplayBuffer`; with `alpha`, by priority.

    `len` counts its steps, and iterating over it draws samples without end. `replay[ids]` reads
    steps, and a key, a slice, a mask or a negative number goes over all that are held.

    Args:
        size: The steps to keep, which is rounded up to a multiple of the lanes. Leave it out to
            join the buffer `name` and take it as it is.
        name: A name or path by which other processes attach. The buffer then stays until it is
            removed. One that a running trainer writes is joined. By default it has no name.
        resume: With True, go on from the steps that an earlier run left under `name`. By default
            such a name is refused, unless `size` is left out.
        lanes: The number of lanes, each of which holds an equal part of `size`. By default there
            is one for each env of the first TensorDict, and a collector's processes take turns at
            them. For feeders that write at the same time, give the total of their envs.
        batch_size: The size of a sample if `sample` is given none. By default it needs one.
        alpha: The exponent of the priorities. By default draws are uniform.
        beta: The exponent of the importance weights, which `alpha` needs. As in TorchRL, weights
            are divided by the largest in the buffer.
        priority_key: The entry that priorities are taken from, by default "td_error".
        device: The device of the samples, by default "cpu".
        seed: The seed of the draws. By default they differ from run to run.
        shared: With True, it calls `share` at once. By default it does not.
        compression: "lossless" or "jpeg" for every image among the observations, or in a table for
            every image. A dict names entries or groups of the first TensorDict, as in
            `{("camera", "pixels"): "jpeg"}`, and covers their twins under "next". By default
            nothing is compressed.

    Raises:
        SchemaError: An option of TorchRL's, such as `storage`, `sampler`, `transform` or
            `prefetch`, was given, or a value is out of range.
        AlreadyExists: `name` holds an earlier run's steps, or has too few rows, other lanes or
            other codecs.
        NotFound: `size` was left out, and there is no buffer of that name.
    """

    # Earlier pickles lack it.
    _compression: Codecs = None

    def __init__(
        self,
        size: int | None = None,
        *,
        name: Name = None,
        resume: bool = False,
        lanes: int | None = None,
        batch_size: int | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        priority_key: str | tuple[str, ...] = "td_error",
        device: Any = "cpu",
        seed: int | None = None,
        shared: bool = False,
        compression: Codecs = None,
        **unsupported: Any,
    ) -> None:
        refuse(unsupported, _REMEDIES)
        self._compression = checked_codecs(compression)
        self._steps = StepStore(name, size, lanes, {"seed": seed}, resume)
        self._steps.check_compression(self._compressed)
        self._sampler = AdjustableSampler(self._steps, alpha, beta)
        self.batch_size, self.priority_key = batch_size, priority_key
        self.device = torch.device(device)
        self._sample_calls = self._samples_returned = 0
        self.share(shared)

    @property
    def buffer(self) -> Buffer:
        """The stepring buffer. It raises NotEnoughData until the first write has created it."""
        return self._steps.expose()

    @property
    def sampler(self) -> Any:
        """This process's sampler, whose `alpha` and `beta` can be set."""
        return self._sampler

    @property
    def storage(self) -> _Storage:
        """Tells TorchRL the device and size, and whether the fields are known yet."""
        return _Storage(self.device, self._steps.find() is not None, self._steps.size)

    _storage = storage

    @property
    def shared(self) -> bool:
        """Whether child processes may write to it."""
        return self._steps.shared

    def share(self, shared: bool = True) -> ReplayBuffer:
        """Let child processes write to it, as TorchRL's collectors do. Its keys are then fixed.

        It returns this buffer. With `shared=False` it does nothing.
        """
        if shared:
            self._steps.share()
        return self

    @property
    def write_count(self) -> int:
        """The steps that all processes have written since `empty`."""
        return self._steps.steps_written

    def stats(self) -> dict[str, Any]:
        """The counts that TorchRL's buffers give. Those of samples are this process's."""
        held, size = len(self), self._steps.size
        return dict.fromkeys(("size", "storage_size", "sampleable_size"), held) | {
            "write_count": self.write_count,
            "sample_calls": self._sample_calls,
            "samples_returned": self._samples_returned,
            "prefetch_queue_size": 0,
            "initialized": True,
            "capacity": size,
            "utilization": held / size,
        }

    def add(self, data: Any) -> Any:
        """Write one step, or with batch axes one for each env, and return their ids.

        It raises what `extend` does.
        """
        ids = self._write(data, _checked(data).shape.numel(), None)
        return ids if ids.ndim else int(ids)

    def extend(self, data: Any, *, update_priority: bool | None = None) -> Any:
        """Write steps, and return their ids in the shape of the batch.

        Args:
            data: A TensorDict with time on its last batch axis, and envs on any before.
            update_priority: With False, the steps get the default priority even if they have the
                entry `priority_key`. By default that entry gives their priorities.

        Raises:
            SchemaError: An entry is missing, cannot be stored or has changed its shape, a priority
                is not finite, or a key is new while other processes may write. No step is written.
            NoFreeLane: Other writers hold the lanes that these envs need.
        """
        if not _checked(data).batch_dims:
            raise SchemaError("this TensorDict has no batch size: set one, or add() a single step")
        return self._write(data, data.shape[:-1].numel(), update_priority)

    def _write(self, data: Any, envs: int, update_priority: bool | None) -> Any:
        if 0 in data.shape:
            return torch.zeros(data.shape, dtype=torch.int64)
        priorities = None if update_priority is False else self._priorities(data)
        if priorities is not None and not np.isfinite(priorities).all():
            if self._sampler.alpha is not None:
                raise SchemaError(f"{self.priority_key!r} is not finite, and cannot be a priority")
            priorities = None
        entries = self._entries(data, envs)
        rows = self._layout.rows(entries)
        if priorities is not None:
            rows["priority"] = priorities
        return torch.from_numpy(self._steps.extend(rows, entries.count, envs).reshape(data.shape))

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        **unsupported: Any,
    ) -> Any:
        """Draw steps with their `index` and, by priority, their `priority_weight`.

        Args:
            batch_size: The number of steps, by default the buffer's `batch_size`.
            return_info: With True, return a pair of the sample and a dict of those two entries. By
                default it returns the sample alone.
            wait: With True, wait for a step if there is none. By default it does not wait.
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            NotEnoughData: The buffer is empty, and `wait` is False.
            Timeout: No step came in time.
            SchemaError: There is no batch size, or another of TorchRL's options was given.
        """
        refuse({key: value for key, value in unsupported.items() if value is not None}, {})
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise SchemaError("give a batch_size, to sample() or to the ReplayBuffer")
        if wait:
            self._steps.wait_for_buffer(timeout)
        batch = self._sampler.current().sample(batch_size, timeout=timeout if wait else 0)
        data = self._tensordict(batch)
        self._sample_calls += 1
        self._samples_returned += len(data)
        if return_info:
            return data, {key: data[key] for key in self._added_keys}
        return data

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether there is a step to draw. Draws replace, so one is enough for any batch."""
        return len(self) > 0

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of the steps with these ids, skipping those that are gone.

        Args:
            index: The ids, such as a sample's "index".
            priority: A value for each, or one for all. Its absolute value plus 1e-6 is stored.

        Raises:
            SchemaError: A value is not finite. None is set then.
        """
        ids, priority = _arrays.to_numpy(index).ravel(), _arrays.to_numpy(priority)
        priority = np.broadcast_to(priority.ravel(), ids.shape) if priority.size == 1 else priority
        self._steps.get().update_priorities(ids, priority.ravel())

    def update_tensordict_priority(self, data: Any) -> None:
        """Set a sample's priorities from its `priority_key`, where a loss has put its errors.

        A step with several errors gets the largest. Without `alpha`, this does nothing.

        Raises:
            SchemaError: The sample lacks that entry, or a value is not finite.
        """
        if self._sampler.alpha is not None:
            if (priorities := self._priorities(data)) is None:
                raise SchemaError(
                    f"the sample has no {self.priority_key!r}: run the loss on it first, "
                    "or set priority_key to the loss's"
                )
            self.update_priority(data["index"], priorities)

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop the steps that it and its child processes wrote or loaded, and free its lanes.

        Args:
            empty_write_count: With True, the default, `write_count` starts again from 0.
        """
        self._steps.clear()
        if empty_write_count:
            self._steps.uncounted -= self.write_count

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint. `save` and `dump` are other names for this.

        Args:
            path: A folder, which gets the steps and priorities in the snapshot `rows.h5`, and the
                counters, `alpha`, `beta` and a seeded generator in `state.json`. A path that is a
                file, or ends in `.h5` or `.hdf5`, gets the snapshot alone.
        """
        path = Path(path).expanduser()
        if path.is_file() or (path.suffix in (".h5", ".hdf5") and not path.is_dir()):
            return self._steps.save(path)
        _core.make_folder(path)
        self._steps.save(path / _ROWS_FILE)
        progress = json.dumps(self._progress())
        _core.replace_file(path / _STATE_FILE, lambda draft: draft.write_text(progress))

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace its steps with those of a checkpoint. `load` is another name for this.

        Args:
            path: What `dumps` wrote, or any file that `stepring.load` reads.

        Raises:
            SchemaError: It is TorchRL's own checkpoint, or its entries do not fit this buffer's.
            FormatError: It is damaged.
            NoFreeLane: Other writers' steps leave no room for it.
        """
        path, progress = Path(path).expanduser(), {}
        if (path / _ROWS_FILE).is_file():
            if (path / _STATE_FILE).is_file():
                progress = _parsed((path / _STATE_FILE).read_text(errors="replace"))
            path /= _ROWS_FILE
        elif (path / "buffer_metadata.json").exists():
            raise SchemaError(_NOT_OURS)
        self._steps.load(path, keep_fields=True, compressed=self._compressed)
        self._resume(progress)

    save = dump = dumps
    load = loads

    def state_dict(self) -> dict[str, Any]:
        """The steps and priorities, as a snapshot's bytes in a tensor, and the counters.

        `torch.load` reads it with `weights_only=True`.
        """
        snapshot = self._steps.snapshot()
        rows = {} if snapshot is None else {"snapshot": torch.from_numpy(snapshot.copy())}
        return rows | {"progress": json.dumps(self._progress())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace its steps with those of a `state_dict`. It raises what `loads` does."""
        if state and not ("snapshot" in state or "progress" in state):
            raise SchemaError(_NOT_OURS)
        progress = _parsed(state["progress"]) if "progress" in state else {}
        if "snapshot" in state:
            snapshot = _arrays.to_numpy(state["snapshot"])
            self._steps.load_snapshot(snapshot, keep_fields=True, compressed=self._compressed)
        else:
            self.empty()
        self._resume(progress)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        """The steps with these ids. A key, slice, mask or negative number goes over all steps."""
        if _is_key(index):
            return self[:][index]
        index = self._index_for(index)
        return self._tensordict(self._steps.read(index.ravel())).reshape(torch.Size(index.shape))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Rewrite the entries that may change. The others must be as they were."""
        if _is_key(index):
            self.set_(index, value)
            return
        index = self._index_for(index)
        if _checked(value).shape != index.shape:
            value = value.expand(*index.shape)
        if index.size:
            # A refusal must come before any new key is added.
            self._layout.changes(Entries(value, ["index"]), self._steps.read(index.ravel()))
            entries = self._entries(value)
            changes = self._layout.changes(entries, self._steps.read(index.ravel()))
            if changes:
                self._steps.get().update(index.ravel(), Batch(changes))

    def set_at_(self, key: Any, value: Any, index: Any) -> ReplayBuffer:
        """Rewrite one entry of some steps, or add a new one, and return this buffer.

        Args:
            key: The entry.
            value: A tensor with a row for each step.
            index: Their ids, or a slice or mask over all steps.

        Raises:
            SchemaError: The entry cannot change, as an observation, an action, a reward, a flag, a
                string or a compressed entry cannot.
            KeyError: One of the steps is gone.
        """
        index = self._index_for(index)
        self[index] = tensordict.TensorDict({key: value}, index.shape)
        return self

    def set_(self, key: Any, value: Any) -> ReplayBuffer:
        """Like `set_at_`, for all steps."""
        return self.set_at_(key, value, slice(None))

    def __getattr__(self, name: str) -> Any:
        if name in _REMEDIES:
            raise AttributeError(f"stepring does not support {name}: {_REMEDIES[name]}")
        raise AttributeError(f"stepring's ReplayBuffer has no {name!r}")

    def __repr__(self) -> str:
        return f"stepring.torchrl.ReplayBuffer({self._steps.find()!r}, {self._sampler.order!r})"

    def _progress(self) -> dict[str, Any]:
        """What a checkpoint holds besides the steps. These keys must open for ever."""
        draws = self._steps.is_seeded and self._steps.find() is not None
        return {
            "write_count": self.write_count,
            "sample_calls": self._sample_calls,
            "samples_returned": self._samples_returned,
            "batch_size": None if self.batch_size is None else int(self.batch_size),
            "alpha": self._sampler.alpha,
            "beta": self._sampler.beta,
            "sampler": self._sampler.current().state_dict() if draws else None,
        }

    def _resume(self, progress: dict[str, Any]) -> None:
        if not progress:
            return
        self._steps.uncounted += progress["write_count"] - self.write_count
        self._sample_calls = progress["sample_calls"]
        self._samples_returned = progress["samples_returned"]
        self.batch_size = progress["batch_size"] or self.batch_size
        if self._sampler.alpha is not None and progress["alpha"] is not None:
            self._sampler.alpha, self._sampler.beta = progress["alpha"], progress["beta"]
        if progress["sampler"] is not None:
            # The same draws cannot follow in another order, or from steps that lie elsewhere.
            with contextlib.suppress(SchemaError):
                self._sampler.current().load_state_dict(progress["sampler"])

    def _pickled(self, as_handle: bool) -> dict[str, Any]:
        progress = self._progress() | ({"sampler": None} if as_handle else {})
        public = {key: value for key, value in vars(self).items() if key not in _PRIVATE}
        return {"steps": self._steps.state(as_handle), "progress": progress, "attributes": public}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "steps" not in state:
            state = _from_first_release(state)
        vars(self).update(state["attributes"], _sample_calls=0, _samples_returned=0)
        self._steps = StepStore.from_state(state["steps"])
        progress = state["progress"]
        self._sampler = AdjustableSampler(self._steps, progress["alpha"], progress["beta"])
        if "write_count" in progress:
            # The store has its own count, which others may have added to by now.
            self._resume(progress | {"write_count": self.write_count})

    @property
    def _layout(self) -> Layout:
        return self._steps.derived(layout_of)

    @property
    def _added_keys(self) -> tuple[str, ...]:
        return ("index",) if self._sampler.alpha is None else ("index", "priority_weight")

    def _entries(self, data: Any, envs: int = 1) -> Entries:
        """The entries of `data`, once the buffer has a field for each."""
        entries = Entries(data, self._added_keys)
        if self._steps.find() is None:
            self._steps.open(self._compressed(entries.schema()), envs)
        if new := self._layout.new_keys(entries):
            # These two have done their work by now, so a buffer with fixed keys can do without.
            served = {"priority_weight", "/".join(np.atleast_1d(self.priority_key))}
            if not new <= served or self._steps.can_add_fields():
                self._steps.add_fields(self._layout.new_fields(entries), new)
        if longer := self._layout.longer_text(entries):
            self._steps.add_fields(longer, longer)
        return entries

    def _compressed(self, schema: Schema) -> Schema:
        return compressed(schema, self._compression)

    def _index_for(self, index: Any) -> Any:
        if isinstance(index, tuple):
            if len(index) != 1:
                raise SchemaError(f"steps lie along one axis, and {index!r} has {len(index)}")
            (index,) = index
        if index is Ellipsis or isinstance(index, slice):
            return self._steps.listing().id[index]
        index = _arrays.to_numpy(index)
        if index.dtype == bool:
            return self._index_for(...)[index]
        if index.size and index.dtype.kind not in "iu":
            raise SchemaError(f"an index is made of whole numbers, not of {index.dtype}")
        index = index.astype(np.int64)
        if (from_end := index < 0).any():
            index[from_end] = self._index_for(...)[index[from_end]]
        return index

    def _priorities(self, data: Any) -> Any:
        """For each step, the largest of its errors."""
        if (errors := data.get(self.priority_key, None)) is None:
            return None
        return np.abs(_arrays.to_numpy(errors)).reshape(data.shape.numel(), -1).max(1)

    def _tensordict(self, batch: Batch) -> Any:
        added = {"index": batch.id}
        if "weight" in batch:
            added["priority_weight"] = batch.weight
        return self._layout.tensordict(batch, added, self.device)


_PRIVATE = ("_steps", "_sampler", "_sample_calls", "_samples_returned")


def _from_first_release(old: dict[str, Any]) -> dict[str, Any]:
    return {
        "steps": old["_rows"].store_state() | {"uncounted": -old["_written_before"]},
        "progress": {key: getattr(old["_order"], key, None) for key in ("alpha", "beta")},
        "attributes": {key: old[key] for key in ("batch_size", "priority_key", "device")},
    }


def _parsed(text: str) -> dict[str, Any]:
    keys = ("write_count", "sample_calls", "samples_returned", "batch_size", "alpha", "beta")
    try:
        progress = json.loads(text)
        return {key: progress[key] for key in (*keys, "sampler")}
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"the checkpoint's counters are damaged ({error!r}): load its {_ROWS_FILE} alone"
        ) from None


def _is_key(index: Any) -> bool:
    return isinstance(index[0] if isinstance(index, tuple) and index else index, str)


def _checked(data: Any) -> Any:
    if not isinstance(data, tensordict.TensorDictBase):
        raise SchemaError(f"this buffer takes a TensorDict, not {type(data).__name__}")
    return data
