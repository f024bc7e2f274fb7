"""Taking steps out, by slot or by a draw."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from tianshou import data

from .. import Batch, Sampler, Transitions, Uniform
from .._adapters import Ints, chunks
from . import _files
from ._columns import SHARED, batch_of, read_only, to_tianshou
from ._writing import Writing


class ReplayBuffer(Writing):
    """Tianshou's `ReplayBuffer`, with its steps in a stepring buffer.

    Besides Tianshou's arguments:

    - `name` lets other processes attach. `resume` goes on from the steps that the name holds.
    - `extra_lanes` adds a lane for each environment that another process writes.
    - `episode_length` is the mean length of episodes to leave room for at first.
    - `compression` is a codec for every image among the observations, or a dict of codecs by key.

    `info`, `policy` and other keys stay in this process, since they may hold any object and may
    appear at any time.
    """

    def unfinished_index(self) -> Ints:
        """The steps that are not done and that no step follows: the newest, and cut ones."""
        return np.flatnonzero(self._slots.unfinished)

    def prev(self, index: Any) -> Any:
        """The step before in the same episode, or `index` itself."""
        return self._slots.neighbours(index, -1)

    def next(self, index: Any) -> Any:
        """The step after in the same episode, or `index` itself."""
        return self._slots.neighbours(index, 1)

    def sample(self, batch_size: int | None) -> tuple[Any, Ints]:
        """Draw steps with replacement, and give their slots too. 0 gives all, oldest first."""
        if batch_size is None:
            batch_size = 0 if isinstance(self, data.ReplayBufferManager) else len(self)
        if batch_size <= 0:
            slots = self.sample_indices(batch_size)
            return self[slots], slots
        steps, slots = self._draw(batch_size)
        return self._batch(steps, slots), slots

    def sample_indices(self, batch_size: int | None) -> Ints:
        """The slots alone."""
        if batch_size is None or batch_size > 0:
            return self.sample(batch_size)[1]
        slots = oldest = self._slots.newest_of(self._held() * (batch_size == 0))
        if not self._sample_avail or self.stack_num == 1:
            return slots
        for _ in range(self.stack_num - 2):
            oldest = self.prev(oldest)
        available: Ints = slots[oldest != self.prev(oldest)]
        return available

    def _order(self) -> Any:
        return Uniform()

    def _ensure_sampler(self) -> Sampler:
        buffer = self._get()
        sampler: Sampler | None = self._rows.cache.get("draws")
        if sampler is None:
            sampler = self._rows.cache["draws"] = buffer.sampler(
                Transitions(min_step=(self.options["stack_num"] - 1) * self._sample_avail),
                self._order(),
                seed=int(self._random_state.randint(2**62)),
                fields=[*SHARED.values(), "priority"],
                newest=self._slots.size,
            )
        return sampler

    def _draw(self, count: int) -> tuple[Batch, Ints]:
        steps = self._ensure_sampler().sample(count)
        while True:
            self._catch_up()
            slots, found = self._slots.find(steps.id)
            if found.all():
                return steps, slots
            # Another process has pushed these out of their slots since the draw.
            steps[~found] = self._ensure_sampler().sample(count - int(found.sum()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = self.sample_indices(0) if index == slice(None) else np.arange(len(self))[index]
        if self._buffer is None and np.size(index) == 0:
            return data.Batch()
        slots = self._indices[index]
        return self._batch(self._steps_at(slots), slots)

    def _steps_at(self, slots: Any) -> Batch:
        steps = self._get().get(self._slots.ids[slots].reshape(-1))
        if not steps.has_next.all():
            # A file saved with ignore_obs_next has no last observations. These steps are never
            # drawn, but an n-step return may end at one: give it what Tianshou would.
            unknown = ~steps.has_next
            Batch({"it": steps.next_obs})[unknown] = Batch({"it": steps.obs})[unknown]
        return steps

    def _batch(self, steps: Batch, slots: Any) -> Any:
        """`steps` has a row for each of `slots`, which may have any shape."""
        rows = ... if slots.ndim == 1 else np.arange(slots.size).reshape(slots.shape)[()]
        # As in Tianshou, `stack_num` may be set to 1 for a while, to read single frames.
        frames: Any = rows
        if self.stack_num < self.options["stack_num"]:
            frames = (slice(None) if rows is ... else rows, -1)
        columns = {
            key: to_tianshou(steps[ours], rows if key == "act" else frames)
            for key, ours in SHARED.items()
        }
        for key in ("info", "policy"):
            columns[key] = self.get(slots, key, batch_of({}))
        columns |= {key: it[slots] for key, it in self._meta.items() if key not in columns}
        return batch_of(columns)

    def get(
        self, index: Any, key: str, default_value: Any = None, stack_num: int | None = None
    ) -> Any:
        """One key at these slots, in stacks of `stack_num`."""
        if self._is_lost(key, index):
            return batch_of({})
        if key not in SHARED:
            return data.ReplayBuffer.get(self, index, key, default_value, stack_num)
        stack_num, slots = stack_num or self.stack_num, self._indices[index]
        stored = 1 if key == "act" else self.options["stack_num"]
        if stack_num not in (1, stored):
            history = [slots]
            for _ in range(stack_num - 1):
                history.insert(0, self.prev(history[0]))
            slots = np.stack(history, -1)
        rows = np.arange(slots.size).reshape(slots.shape)[()]
        column = self._steps_at(slots)[SHARED[key]]
        return to_tianshou(column, rows if stored in (1, stack_num) else (rows, -1))

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in (*SHARED, *self._meta.get_keys()):
            raise AttributeError(f"{type(self).__name__} has no attribute {key!r}")
        if key not in SHARED:
            return batch_of({}) if self._is_lost(key, ...) else self._meta[key]
        if self._buffer is None:
            raise AttributeError(f"there is no {key!r} until a step has been added")
        return self._whole_column(key).apply_values_transform(read_only)[key]

    def _whole_column(self, key: str) -> Any:
        """A Batch with a copy of one shared column, unstacked, by slot."""
        slots = self._slots.newest_of(self._held())
        whole = data.Batch()
        for chunk in chunks(slots, self._get().schema) or [slots]:
            part = batch_of({key: self.get(chunk, key, stack_num=1)})
            if key not in whole:
                whole = data.batch.create_value(part, self.maxsize, stack=False)
            whole[chunk] = part
        return whole

    def hasnull(self) -> bool:
        """Whether a step has a NaN. The trainer asks often, so clean steps are not read again."""
        self._catch_up()
        if self._buffer is None:
            return False
        unchecked = self._slots.written - self._checked
        while True:
            try:
                slots = self._slots.newest_of(unchecked)
                found = any(map(self._has_null_at, chunks(slots, self._buffer.schema)))
                break
            except KeyError:
                # Some of them have been overwritten, or cleared by another process.
                held = self._held()
                unchecked = np.minimum(self._slots.written - self._checked, held)
        if not found:
            self._checked = self._slots.written.copy()
        return found

    def _has_null_at(self, slots: Ints) -> bool:
        batch = self[slots]
        if self._slots.lanes == self._envs:
            return _has_null(batch)
        # Steps of other processes have no `info`, which shows as None in a column of objects.
        own = np.isin(slots // self._slots.size, self._own_lanes())
        return _has_null(batch[own]) or any(_has_null(batch[key]) for key in (*SHARED, "rew"))

    def __repr__(self) -> str:
        name = "" if self._rows.name is None else f"{str(self._rows.name)!r}, "
        return f"{type(self).__name__}({name}{len(self)} of {self.maxsize} steps)"

    def save_hdf5(self, path: str, compression: str | None = None) -> None:
        """Write the file that Tianshou's buffer would, replacing `path` atomically."""
        _files.save(self, path, compression)

    @classmethod
    def load_hdf5(
        cls,
        path: str,
        device: str | None = None,
        *,
        leave_out: Collection[str] = (),
        **options: Any,
    ) -> Any:
        """Read a file of ours or Tianshou's, running none of its pickles.

        `leave_out` names columns of Python objects to do without, such as "info/env". `options`,
        such as `name`, go to the constructor, in place of those in the file.
        """
        return _files.load(cls, path, device, leave_out, options)


def _has_null(value: Any) -> bool:
    if isinstance(value, data.Batch):
        return any(map(_has_null, value.values()))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.dtype.kind == "f" and bool(np.isnan(value).any())
    return bool(batch_of({"value": value}).hasnull())
