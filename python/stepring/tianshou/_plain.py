"""Taking steps out, by slot or by a draw."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from tianshou import data

from .. import Batch, Sampler, Transitions, Uniform
from .._adapters import Ints, chunks
from . import _files
from ._columns import SHARED, batch_of, is_flat, read_only, to_tianshou
from ._writing import Writing

_READ_KEYS = [*SHARED.values(), "priority", "has_next"]


class ReplayBuffer(Writing):
    """Tianshou's `ReplayBuffer`, with its steps in a stepring buffer.

    A step's index, which is called its slot here, is the same as in Tianshou. `info`, `policy` and
    other keys stay in this process, since they may hold any object and may appear at any time.

    Args:
        size: The steps to keep.
        stack_num: The frames in each observation of a batch, by default 1.
        ignore_obs_next: With True, `save_hdf5` leaves `obs_next` out. It saves no memory, since
            each observation is stored once anyway, and `add` still needs `obs_next`. By default
            it is False.
        save_only_last_obs: With True, `add` is given stacks, and keeps the last frame of each. By
            default it is False.
        sample_avail: With True, only steps whose stack needs no padding are drawn. By default it
            is False.
        random_seed: The seed of the draws, by default 42.
        name: A name or path by which other processes attach. The buffer then stays until it is
            removed. By default it has no name, and ends with the trainer.
        resume: With True, go on from the steps that `name` holds, if there are any. By default a
            name under which an earlier run left steps is refused.
        extra_lanes: The number of envs that other processes write, by default 0. It needs a
            `name`. Each gets a lane that is as large as one of the trainer's.
        episode_length: The mean length of episodes to leave room for at first. By default it is
            guessed. The buffer grows if episodes prove shorter, unless it has `extra_lanes`.
        compression: "lossless" or "jpeg" for every image among the observations, or a dict of
            codecs by key. By default nothing is compressed.

    Raises:
        SchemaError: An argument or its value is not supported.
        AlreadyExists: `name` holds an earlier run's steps, or a buffer of another size or kind.
    """

    def unfinished_index(self) -> Ints:
        """The steps that are not done and that no step follows: the newest, and cut ones."""
        return self._slots.unfinished.nonzero()[0]

    def prev(self, index: Any) -> Any:
        """The step before in the same episode, or `index` itself."""
        return self._slots.neighbours(index, -1)

    def next(self, index: Any) -> Any:
        """The step after in the same episode, or `index` itself."""
        return self._slots.neighbours(index, 1)

    def sample(self, batch_size: int | None) -> tuple[Any, Ints]:
        """Draw steps with replacement, and return a Batch of them and their slots.

        Args:
            batch_size: The number of steps. 0 gives all, oldest first, and a negative number none.
                None gives all of a vector buffer, and otherwise draws as many as are held.

        Raises:
            NotEnoughData: There is no step to draw.
        """
        if batch_size is None:
            batch_size = 0 if isinstance(self, data.ReplayBufferManager) else len(self)
        if batch_size <= 0:
            slots = self.sample_indices(batch_size)
            return self[slots], slots
        steps, slots = self._draw(batch_size)
        return self._batch(steps, slots), slots

    def sample_indices(self, batch_size: int | None) -> Ints:
        """Like `sample`, but return only the slots."""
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
        steps = self._get().get(self._slots.ids[slots].reshape(-1), fields=_READ_KEYS)
        if np.count_nonzero(has_next := steps["has_next"]) < has_next.size:
            # A file saved with ignore_obs_next has no last observations. These steps are never
            # drawn, but an n-step return may end at one: give it what Tianshou would.
            unknown = ~has_next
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
        """Read one key of some steps.

        Args:
            index: The slots.
            key: The key, such as "obs".
            default_value: What to return if the steps have no such key. By default that raises.
            stack_num: The steps to stack for each slot, by default the buffer's `stack_num`.

        Raises:
            KeyError: There is no such key, or another process has overwritten one of the steps.
        """
        if self._is_lost(key, index):
            return batch_of({})
        if key not in SHARED:
            column = vars(self._columns).get(key)
            if (self.stack_num if stack_num is None else stack_num) == 1 and is_flat(column):
                return batch_of({name: it[index] for name, it in vars(column).items()})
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
        if key.startswith("_") or not (key in SHARED or key in vars(self._columns)):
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
        """Write the file that Tianshou's buffer would, replacing `path` atomically.

        Args:
            path: The file.
            compression: A compression of h5py's, such as "gzip". By default there is none.
        """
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

        Args:
            path: A file of `save_hdf5`, from Tianshou 0.4 or newer.
            device: It must stay None, since steps are kept as arrays.
            leave_out: Columns of Python objects to do without, such as "info/env". By default
                there are none.
            **options: Arguments for the constructor, such as `name`, in place of the file's.

        Raises:
            FormatError: The file is of another kind or from another class of buffer, or it has a
                column of Python objects that `leave_out` does not name.
            AlreadyExists: `name` is taken.
            SchemaError: `device` was given, or the options leave no lane for one of its envs.
        """
        return _files.load(cls, path, device, leave_out, options)


def _has_null(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.dtype.kind == "f" and bool(np.isnan(value).any())
    if isinstance(value, data.Batch):
        return any(map(_has_null, value.values()))
    return bool(batch_of({"value": value}).hasnull())
