"""A replay buffer for TorchRL's collectors, losses and trainers."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import Batch, Buffer, Prioritized, SchemaError, Uniform, _arrays
from ._deferred import Deferred, Location, refuse
from ._extras import require
from ._tensordict_keys import as_entries, as_rows, infer_schema

tensordict = require("tensordict", "torchrl")
if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torchrl")

__all__ = ["ReplayBuffer"]

_REMEDIES = {
    "storage": "give the size instead",
    "sampler": "give alpha and beta for priorities, or make a sampler from the `buffer` attribute",
    "transform": "apply it to the samples",
    "generator": "give a seed instead",
    "eps": "priorities are stored as |value| + 1e-6",
}


@dataclasses.dataclass
class _Storage:
    """What TorchRL's collectors and trainers ask of a buffer's storage."""

    device: Any
    initialized: bool


class ReplayBuffer:
    """Takes and gives TensorDicts, like `TensorDictReplayBuffer`; with `alpha`, by priority.

    The first TensorDict fixes the fields of `size` rows, in a lane for each of its envs unless
    `lanes` is given. If the buffer `name` exists it is used instead, and `size` may be left out.
    Samples are put on `device`.
    """

    shared = True

    def __init__(
        self,
        size: int | None = None,
        *,
        name: Location | None = None,
        lanes: int | None = None,
        batch_size: int | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        priority_key: str | tuple[str, ...] = "td_error",
        device: Any = "cpu",
        seed: int | None = None,
        **unsupported: Any,
    ) -> None:
        refuse(unsupported, _REMEDIES)
        if (alpha is None) != (beta is None):
            raise SchemaError("priorities need both alpha and beta: give both, or neither")
        self._order: Prioritized | Uniform = Uniform()
        if alpha is not None and beta is not None:
            self._order = Prioritized(alpha, beta, normalize="buffer")
        self._rows = Deferred(name, size, lanes, {"seed": seed})
        self._rows.check(self._order)
        self.batch_size, self.priority_key = batch_size, priority_key
        self.device = torch.device(device)
        self._written_before = 0

    @property
    def buffer(self) -> Buffer:
        """The stepring buffer, which exists from the first write on."""
        return self._rows.get()

    @property
    def sampler(self) -> Any:
        """This process's stepring sampler, whose `beta` can be set."""
        return self._rows.sampler(self._order)

    @property
    def storage(self) -> _Storage:
        """Tells TorchRL the device, and whether the fields are known yet."""
        return _Storage(self.device, self._rows.find() is not None)

    _storage = storage

    @property
    def write_count(self) -> int:
        """The steps that all processes have written since `empty`."""
        buffer = self._rows.find()
        return 0 if buffer is None else buffer.steps_written - self._written_before

    def add(self, data: Any) -> Any:
        """Write one step, or one for each env. Gives their ids."""
        return self.extend(_checked(data).unsqueeze(-1)).squeeze(-1)

    def extend(self, data: Any) -> Any:
        """Write steps, with time on the last batch axis and envs on any before. Gives their ids."""
        if not _checked(data).batch_dims:
            raise SchemaError("this TensorDict has no batch size: set one, or add() a single step")
        if not data.numel():
            return torch.zeros(data.shape, dtype=torch.int64)
        flat, steps = data.reshape(-1), data.shape[-1]
        columns = _columns(flat.exclude("index", "priority_weight", self.priority_key))
        buffer = self._rows.find()
        if buffer is None:
            buffer = self._rows.open(infer_schema(columns), len(flat) // steps)
        rows = as_rows(columns, buffer.schema)
        priorities = self._priorities(flat)
        if priorities is not None:
            rows["priority"] = priorities
        parts = rows.split(steps)
        writers = [self._rows.writer(env) for env in range(len(parts))]
        ids = [writer.extend(part) for writer, part in zip(writers, parts, strict=True)]
        return torch.from_numpy(np.concatenate(ids)).reshape(data.shape)

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Draw steps with their `index` and, by priority, their `priority_weight`."""
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise SchemaError("give a batch_size, to sample() or to the ReplayBuffer")
        data = self._tensordict(self.sampler.sample(batch_size))
        if return_info:
            return data, {key: data[key] for key in ("index", "priority_weight") if key in data}
        return data

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of the steps with these ids, skipping those that are gone."""
        index, priority = torch.as_tensor(index).reshape(-1), torch.as_tensor(priority).reshape(-1)
        if len(priority) == 1:
            priority = priority.expand_as(index)
        self.buffer.update_priorities(index, priority)

    def update_tensordict_priority(self, data: Any) -> None:
        """Set a sample's priorities from its `priority_key`, where a loss has put its errors."""
        if isinstance(self._order, Prioritized):
            flat = data.reshape(-1)
            if (priorities := self._priorities(flat)) is None:
                raise SchemaError(
                    f"the sample has no {self.priority_key!r}: run the loss on it first, "
                    "or set priority_key to the loss's"
                )
            self.update_priority(flat["index"], priorities)

    def empty(self) -> None:
        """Drop every step, and give this process's lanes back."""
        self._rows.clear()
        self._written_before += self.write_count

    def share(self) -> ReplayBuffer:
        """Do nothing: the rows are always in shared memory."""
        return self

    def dumps(self, path: Location) -> None:
        """Write a snapshot to the file `path`."""
        self.buffer.save(path)

    def loads(self, path: Location) -> None:
        """Replace the rows with those of a snapshot, or of any file that `stepring.load` reads."""
        self._rows.load(path)

    def state_dict(self) -> dict[str, Any]:
        """The rows and priorities, as a snapshot's bytes in a tensor."""
        if self._rows.find() is None:
            return {}
        with tempfile.TemporaryDirectory() as folder:
            self.dumps(path := Path(folder, "rows.h5"))
            return {"snapshot": torch.from_numpy(np.fromfile(path, np.uint8))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the rows with those of a `state_dict`."""
        if not state:
            return self.empty()
        if "snapshot" not in state:
            raise SchemaError(
                "this is not a stepring buffer's state: load it into a TorchRL buffer, "
                "and extend() this one with that[:]"
            )
        with tempfile.TemporaryDirectory() as folder:
            _arrays.to_numpy(state["snapshot"]).tofile(path := Path(folder, "rows.h5"))
            self.loads(path)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        """The steps with these ids; a slice goes over all steps, lane after lane, oldest first."""
        if isinstance(index, slice):
            return self._tensordict(self.buffer.read()[index])
        ids = _arrays.to_numpy(index)
        return self._tensordict(self.buffer.get(ids.ravel())).reshape(torch.Size(ids.shape))

    def __repr__(self) -> str:
        return f"stepring.torchrl.ReplayBuffer({self._rows.find()!r}, {self._order!r})"

    def _priorities(self, flat: Any) -> Any:
        errors = flat.get(self.priority_key, None)
        return None if errors is None else errors.detach().reshape(len(flat), -1).abs().amax(1)

    def _tensordict(self, batch: Batch) -> Any:
        entries = as_entries(batch, self.buffer.schema) | {"index": batch.id}
        if "weight" in batch:
            entries["priority_weight"] = batch.weight
        return tensordict.TensorDict(
            Batch(entries).to_torch().to_dict(), [len(batch)], device=self.device
        )


def _checked(data: Any) -> Any:
    if not isinstance(data, tensordict.TensorDictBase):
        raise SchemaError(f"this buffer takes a TensorDict, not {type(data).__name__}")
    return data


def _columns(data: Any, prefix: str = "") -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for key, value in data.items():
        if "/" in key:
            raise SchemaError(f'{prefix + key!r} cannot be a key: rename it without "/"')
        if isinstance(value, tensordict.TensorDictBase):
            columns |= _columns(value, f"{prefix}{key}/")
        elif isinstance(value, torch.Tensor) and not value.is_nested:
            columns[prefix + key] = _arrays.to_numpy(value)
        else:
            raise SchemaError(f"{prefix + key!r} is not a dense tensor: exclude() it, or encode it")
    return columns
