"""One node's segment. Ray runs this class as an actor; a learner on that node calls it directly."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .. import (
    Batch,
    Buffer,
    NotEnoughData,
    NotFound,
    Sampler,
    Schema,
    _core,
    attach,
    create,
    remove,
)
from .._batch import _leaves
from .._options import (
    Episodes,
    Epochs,
    Fifo,
    Order,
    Prioritized,
    Sequences,
    Transitions,
    Uniform,
    Unit,
)
from . import _ids, _janitor
from ._items import Receipts, ShardItems
from ._rows import Rows

# A prioritized sampler has a tree over the whole shard, so only the last few used are kept.
_SAMPLERS_KEPT = 16
_ORDERED_SAMPLERS_KEPT = 256


@dataclass(frozen=True)
class BufferSpec:
    """What `create` was given."""

    name: str
    schema: Schema
    capacity: int
    lanes: int
    resource: str | None
    patience: float
    token: str
    """Tells this buffer from earlier ones of its name."""
    lineage: str
    """Shared with the snapshots that it saves, and with the buffers restored from those."""
    origin: str | None
    """Tells the snapshot that it was restored from, if any, from every other."""
    max_bytes: int | None = None
    metadata: str = field(default="{}", kw_only=True)
    """That of the snapshot that it was restored from, as JSON."""
    queue: Transitions | Sequences | Episodes | None = None


@dataclass(unsafe_hash=True)
class SamplerSpec:
    """The arguments of a shard's sampler. Those with the same `key` are equal."""

    key: str
    unit: Unit = field(compare=False)
    order: Order = field(compare=False)
    options: dict[str, Any] = field(compare=False)

    @property
    def replaces(self) -> bool:
        return isinstance(self.order, Uniform | Prioritized) and self.order.replace


class PolicyVersion(NamedTuple):
    """What `max_staleness` counts from."""

    version: int | None = None
    assignments: int = 0
    """How often the learner has set the version. Only that can lower it."""


@dataclass
class _ShardSampler:
    """A shard's sampler, and how many of its learner's assignments it has followed."""

    sampler: Sampler
    assignments: int = 0

    def prepared(self, seed: list[int] | None, policy: PolicyVersion) -> Sampler:
        sampler = self.sampler
        if seed is not None:
            state = {"generator": {"s": seed}, "policy_version": None}
            sampler.load_state_dict(sampler.state_dict() | state)
        if policy.version is None:
            return sampler
        if policy.assignments > self.assignments:
            self.assignments, sampler.policy_version = policy.assignments, policy.version
        elif policy.version != sampler.policy_version:
            # An assignment overrides all versions stored so far, so the sampler reads those first.
            sampler._supply()
            seen = sampler.policy_version
            sampler.policy_version = policy.version if seen is None else max(policy.version, seen)
        return sampler


@dataclass
class ShardDraw:
    """What a shard has to draw from, and the rows that it drew."""

    supply: tuple[int, float, float | None]
    """Its eligible items, their mass, and the least mass of one if weights need that."""
    policy_version: int | None
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows.columns["id"])


class Shard:
    """Its lasting state is the segment and a queue's receipts, which a restarted actor opens."""

    def __init__(self, spec: BufferSpec, number: int, path: str | None = None) -> None:
        self._spec, self._number = spec, number
        self._segment = f"{spec.name}.{spec.token}.{number}"
        # Collectors attach by path, as their own STEPRING_DIR may differ.
        folder = os.environ.get("STEPRING_DIR") or "/dev/shm"
        self._path = path or os.path.abspath(f"{folder}/stepring.{self._segment}")
        self._is_actor = path is None
        self._sampler = functools.lru_cache(_SAMPLERS_KEPT)(self._new_sampler)
        self._items = functools.lru_cache(_ORDERED_SAMPLERS_KEPT)(self._new_items)

    @functools.cached_property
    def buffer(self) -> Buffer:
        return attach(self._path)

    @property
    def _receipts_path(self) -> str:
        return os.path.join(os.path.dirname(self._path), f".receipts.{self._segment}")

    @functools.cached_property
    def _receipts(self) -> Receipts:
        return Receipts(self._receipts_path if self._is_actor else None)

    def open(self, files: Sequence[str]) -> str:
        """Make the segment from `files`, in place of whatever an earlier try left."""
        if missing := [file for file in files if not Path(file).is_file()]:
            raise NotFound(
                f"there is no file {missing[0]!r}: a snapshot must be whole, "
                "and in a folder that all nodes share"
            )
        self.close()
        spec, first = self._spec, next(iter(files), None)
        self.buffer = create(
            self._segment,
            spec.schema,
            spec.capacity,
            spec.lanes,
            restore=first,
            max_bytes=spec.max_bytes,
            queue=spec.queue,
        )
        if raylet := _janitor.find_raylet():
            _janitor.start(_core.pidfd_open(raylet), self._path, self._receipts_path)
        for file in files[1:]:
            self.buffer.load(file)
        return self._path

    def close(self) -> None:
        with contextlib.suppress(NotFound):
            remove(self._segment)
        Path(self._receipts_path).unlink(missing_ok=True)

    def _new_sampler(self, spec: SamplerSpec) -> _ShardSampler:
        return _ShardSampler(self.buffer.sampler(spec.unit, spec.order, **spec.options))

    def _new_items(self, spec: SamplerSpec) -> tuple[_ShardSampler, ShardItems]:
        own = self._new_sampler(spec)
        return own, ShardItems(own.sampler, self._rows, lambda: self._receipts)

    def items(
        self, spec: SamplerSpec, policy: PolicyVersion, method: str, arguments: tuple[Any, ...]
    ) -> tuple[Any, int | None]:
        """What that method of `ShardItems` gives, and the policy version that it judged by."""
        if isinstance(spec.order, Fifo | Epochs):
            own, items = self._items(spec)
        else:
            own = self._sampler(spec)
            items = ShardItems(own.sampler, self._rows, lambda: self._receipts)
        sampler = own.prepared(None, policy)
        return getattr(items, method)(*arguments), sampler.policy_version

    def draw(
        self,
        spec: SamplerSpec,
        n: int,
        seed: list[int],
        policy: PolicyVersion,
        priorities: _ids.Priorities | None,
    ) -> ShardDraw:
        """Set `priorities`, then draw `n` items, or as many as there are to be had.

        Learners with the same `spec` share a sampler, which each draw seeds anew.
        """
        if priorities is not None:
            self.update_priorities(*priorities)
        sampler = self._sampler(spec).prepared(seed, policy)
        while True:
            items, _, _ = supply = sampler._supply()
            if not (items and spec.replaces):
                n = min(n, items)
            try:
                rows = self._rows(_core.draw_coded(sampler._native, n, self._number))
                return ShardDraw(supply, sampler.policy_version, rows)
            except NotEnoughData:
                # Rows have gone since they were counted.
                n //= 2

    def _rows(self, coded: tuple[Batch, Any]) -> Rows:
        batch, frames = coded
        batch["id"] = _ids.of_cluster(self._number, batch.id)
        return Rows(_leaves(batch), frames)

    def update_priorities(self, ids: _ids.Ids, values: npt.NDArray[Any]) -> int:
        return self.buffer.update_priorities(ids, values)

    def update(self, ids: _ids.Ids, values: Any) -> npt.NDArray[np.bool_]:
        return self.buffer.update(ids, values)

    def episodes(self) -> Rows:
        return self._rows((self.buffer.episodes(), None))

    def episode(self, id: _ids.Ids, fields: list[str] | None) -> Rows:
        return self._rows((self.buffer.episode(id, fields=fields), None))

    def disable(self, ids: _ids.Ids) -> int:
        return self.buffer.disable(ids)

    def enable(self, ids: _ids.Ids) -> int:
        return self.buffer.enable(ids)

    def is_enabled(self, ids: _ids.Ids) -> npt.NDArray[np.bool_]:
        return self.buffer.is_enabled(ids)

    def get(self, ids: _ids.Ids, fields: list[str] | None = None) -> Rows:
        if fields is not None:
            return self._rows((self.buffer.get(ids, fields=fields), None))
        return self._rows(_core.read_coded(self.buffer._native, ids, self._number))

    def read(self) -> Rows:
        return self._rows(_core.read_coded(self.buffer._native, None, self._number))

    def clear(self) -> None:
        self.buffer.clear()

    def counts(self) -> tuple[int, int]:
        return len(self.buffer), self.buffer.steps_written

    def nbytes(self) -> int:
        return self.buffer.nbytes

    def stats(self) -> dict[str, Any]:
        return self.buffer.stats()
