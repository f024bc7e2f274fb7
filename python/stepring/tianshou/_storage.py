"""Putting steps in: the stepring buffer, its writer, and following other writers."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from tianshou import data
from tianshou.data.batch import alloc_by_keys_diff

from .. import (
    AlreadyExists,
    Buffer,
    Fifo,
    NotEnoughData,
    Sampler,
    Schema,
    SchemaError,
    VectorWriter,
    _adapters,
    create,
    load,
)
from ._columns import assign, batch_of, fields_of, to_stepring
from ._slots import Ints, Slots

# Tianshou's names for the columns that only the stepring buffer has.
SHARED = {"obs": "obs", "obs_next": "next_obs", "act": "action"}
_OUTCOME = ("rew", "terminated", "truncated")
_NOT_LOCAL = {*SHARED, *_OUTCOME, "done"}
# With other writers, rows beyond those kept let a step outlive its draw until its target is read.
_GRACE_BYTES, _GRACE_ROWS = 16 << 20, 1 << 16


class Storage(data.ReplayBuffer):  # type: ignore[misc]
    """The half of a buffer that writes steps and gives them slots.

    Tianshou's `_meta` has the columns of this process, by slot: a copy of the rewards and flags,
    and `info`, `policy` and any others.
    """

    _envs = 1

    def __init__(
        self,
        size: int,
        stack_num: int = 1,
        ignore_obs_next: bool = False,
        save_only_last_obs: bool = False,
        sample_avail: bool = False,
        random_seed: int = 42,
        *,
        name: _adapters.Name = None,
        extra_lanes: int = 0,
        episode_length: int | None = None,
        **unknown: Any,
    ) -> None:
        _adapters.refuse_options(
            unknown,
            "stack_num, ignore_obs_next, save_only_last_obs, sample_avail, random_seed, name, "
            "extra_lanes and episode_length",
        )
        size = _adapters.whole_number("size", size, 1)
        stack_num = _adapters.whole_number("stack_num", stack_num, 1)
        lanes = self._envs + _adapters.whole_number("extra_lanes", extra_lanes, 0)
        if extra_lanes and name is None:
            raise SchemaError("extra_lanes needs a name, by which other processes can attach")
        if episode_length is not None:
            _adapters.whole_number("episode_length", episode_length, 1)
        data.ReplayBuffer.__init__(
            self,
            size * lanes,
            stack_num,
            ignore_obs_next,
            save_only_last_obs,
            sample_avail,
            random_seed,
        )
        self._name, self._episode_length = name, episode_length
        self._slots = Slots(size, lanes)
        # Each lane's open episode, and its steps that are known to have no NaN.
        self._returns: Any = None
        self._lengths, self._checked = np.zeros((2, lanes), np.int64)
        self._starts = np.arange(lanes) * size
        self._buffer: Buffer | None = None
        self._forget_handles()
        self._catch_up()

    @property
    def buffer(self) -> Buffer:
        """The stepring buffer. The first step creates it, as that shows what the fields are."""
        if self._buffer is None and not self._attach():
            raise NotEnoughData("no step has been added to this buffer: collect some first")
        assert self._buffer is not None
        return self._buffer

    # Writing

    def add(self, batch: Any, buffer_ids: Any = None) -> tuple[Ints, Any, Ints, Ints]:
        """Write a step for each env. Gives its slot, and its episode's return, length and start."""
        has_env_axis = buffer_ids is not None or isinstance(self, data.ReplayBufferManager)
        row = self._row_of(batch, ... if has_env_axis else None, self._save_only_last_obs)
        writer = self._writer or self._claim(row)
        envs = None if buffer_ids is None else np.asarray(buffer_ids, np.int64)
        ids = writer.add(row, envs=envs)
        done = np.logical_or(row["terminated"], row["truncated"]).reshape(-1).tolist()
        rewards = row["reward"].reshape(len(ids), *self._returns.shape[1:])
        returns, (slots, lengths, starts) = np.zeros(rewards.shape), np.zeros((3, len(ids)), int)
        for at, step_id in enumerate(ids.tolist()):
            lane, slots[at], begins = self._slots.append(step_id, done[at])
            if begins:
                self._returns[lane], self._lengths[lane], self._starts[lane] = 0, 0, slots[at]
            self._returns[lane] += rewards[at]
            self._lengths[lane] += 1
            starts[at] = self._starts[lane]
            if done[at]:
                returns[at], lengths[at] = self._returns[lane], self._lengths[lane]
        self._keep_outcomes(slots, rewards, row["terminated"], row["truncated"])
        self._keep_local(slots, batch, has_env_axis)
        return slots, returns, lengths, starts

    def update(self, buffer: Any) -> Ints:
        """Append the steps of another buffer, ours or Tianshou's, and give their slots."""
        if isinstance(self, data.ReplayBufferManager):
            raise NotImplementedError("as in Tianshou, only a buffer of one lane can be updated")
        if len(buffer) == 0:
            return np.zeros(0, np.int64)
        stack_num, buffer.stack_num = buffer.stack_num, 1
        try:
            steps = buffer[buffer.sample_indices(0)]
        finally:
            buffer.stack_num = stack_num
        if hasattr(buffer, "update_weight"):
            steps.pop("weight")
        return self._extend(None, [(self._row_of(steps), steps)])

    @classmethod
    def from_data(
        cls, obs: Any, act: Any, rew: Any, terminated: Any, truncated: Any, done: Any, obs_next: Any
    ) -> Any:
        """Make a buffer that holds just these steps."""
        buffer = cls(max(len(obs), 1))
        steps = {"obs": obs, "act": act, "rew": rew, "obs_next": obs_next}
        steps |= {"terminated": terminated, "truncated": truncated}
        if len(obs):
            buffer._extend(0, [(buffer._row_of(steps), {})])
        return buffer

    def reset(self, keep_statistics: bool = False) -> None:
        """Drop every step, those of other processes too."""
        if self._buffer is not None:
            self._buffer.clear()
        self._slots.clear()
        self._checked.fill(0)
        self._starts = self.subbuffer_edges[:-1]
        if not keep_statistics and self._returns is not None:
            self._returns.fill(0)
            self._lengths.fill(0)

    def set_array_at_key(
        self, seq: Any, key: str, index: Any = None, default_value: float | None = None
    ) -> None:
        """Set a column of this process, as an episode hook does."""
        if key in SHARED:
            raise SchemaError(f"{key!r} cannot change once it is written: use another key")
        self._meta.set_array_at_key(seq, key, index, default_value)
        self._checked.fill(0)

    def set_batch(self, batch: Any) -> None:
        """Not supported: use `update` or `from_data`."""
        raise NotImplementedError("set_batch cannot replace shared rows: use update or from_data")

    def dropnull(self) -> None:
        """Not supported: steps leave a ring only by age."""
        raise NotImplementedError("dropnull cannot take steps out of a ring: use reset")

    def _row_of(self, batch: Any, index: Any = ..., last_frames: bool = False) -> dict[str, Any]:
        """`index` is None to add the axis of envs."""
        columns = batch if isinstance(batch, dict) else vars(batch)
        if missing := [key for key in (*SHARED, *_OUTCOME) if key not in columns]:
            raise SchemaError(
                f"the batch lacks {', '.join(missing)}; obs_next is needed with ignore_obs_next "
                "too, and takes no more memory"
            )
        frame = (None if index is None else slice(None), -1) if last_frames else index
        return {
            "obs": to_stepring(columns["obs"], "obs", frame),
            "next_obs": to_stepring(columns["obs_next"], "obs_next", frame),
            "action": to_stepring(columns["act"], "act", index),
            "reward": to_stepring(columns["rew"], "rew", index),
            "terminated": to_stepring(columns["terminated"], "terminated", index),
            "truncated": to_stepring(columns["truncated"], "truncated", index),
        }

    def _keep_outcomes(self, slots: Ints, reward: Any, terminated: Any, truncated: Any) -> None:
        """Tianshou's n-step returns read these from arrays as long as the buffer."""
        columns = vars(self._meta)
        columns["rew"][slots] = reward
        columns["terminated"][slots], columns["truncated"][slots] = terminated, truncated
        columns["done"][slots] = np.logical_or(terminated, truncated)

    def _keep_local(self, slots: Ints, batch: Any, has_rows: bool = True) -> None:
        given = {key: it for key, it in batch.items() if key not in _NOT_LOCAL}
        kept = {key: it for key, it in self._meta.items() if key not in _NOT_LOCAL}
        if not assign(kept, slots, given):
            grown = batch_of(kept)
            alloc_by_keys_diff(grown, batch_of(given), self.maxsize, not has_rows)
            vars(self._meta).update(vars(grown))
            grown[slots] = batch_of(given)

    def _extend(self, lane: int | None, parts: Iterable[tuple[dict[str, Any], Any]]) -> Ints:
        """Write a run of steps into one lane. A part has its rows, and its local columns."""
        if self._writer is not None:
            self._writer.close()
            self._forget_handles()
        writer, slots = None, [np.zeros(0, np.int64)]
        with ExitStack() as stack:
            for rows, local in parts:
                if writer is None:
                    self._create(rows)
                    writer = stack.enter_context(self.buffer.writer(lane, timeout=0))
                    self._catch_up()
                ids = writer.extend(rows)
                lane = writer.lane
                slots.append(self._slots.at(lane, self._slots.written[lane] + np.arange(len(ids))))
                self._index_run(lane, ids, rows["reward"], rows["terminated"], rows["truncated"])
                self._keep_local(slots[-1], local)
        return np.concatenate(slots)

    def _index_run(self, lane: int, ids: Ints, *outcomes: Any) -> None:
        surplus = max(len(ids) - self._slots.size, 0)
        self._slots.written[lane] += surplus
        reward, terminated, truncated = (column[surplus:] for column in outcomes)
        done = np.logical_or(terminated, truncated)
        slots = self._slots.extend(lane, ids[surplus:], done)
        self._keep_outcomes(slots, reward, terminated, truncated)

    # The stepring buffer and its handles

    def _forget_handles(self) -> None:
        self._writer: VectorWriter | None = None
        self._sampler: Sampler | None = None
        self._follower: Sampler | None = None

    def _attach(self) -> bool:
        found = _adapters.find(self._name, self._slots.size, self._slots.lanes)
        if found is None:
            return False
        schema = found.schema
        stacks = {field.stack for field in _adapters.leaves(schema.obs)}
        if stacks != {self.stack_num} or schema.extras or isinstance(schema.reward, dict):
            raise AlreadyExists(
                f"{str(self._name)!r} holds {schema}, and this buffer needs stacks of "
                f"{self.stack_num}, one reward array and no extras: choose another name, or "
                "remove that buffer"
            )
        self._use(found)
        return True

    def _create(self, rows: dict[str, Any]) -> None:
        if self._buffer is not None or self._attach():
            return
        schema = Schema(
            fields_of(rows["obs"], self.stack_num),
            fields_of(rows["action"]),
            fields_of(np.asarray(rows["reward"], np.float64)),
        )
        size, lanes = self._slots.size, self._slots.lanes
        lane_rows = _adapters.lane_rows(schema, size, lanes, self._episode_length)
        if lanes > self._envs:
            lane_rows += min(_GRACE_BYTES // lanes // _adapters.row_bytes(schema), _GRACE_ROWS)
        self._use(create(self._name, schema, lane_rows * lanes, lanes))

    def _use(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._slots.fit(buffer.capacity // buffer.lanes)
        reward = buffer.schema.reward.shape
        flags = {key: np.zeros(self.maxsize, bool) for key in ("terminated", "truncated", "done")}
        self._meta = batch_of({"rew": np.zeros((self.maxsize, *reward)), **flags})
        self._returns = np.zeros((buffer.lanes, *reward))

    def _claim(self, row: dict[str, Any]) -> VectorWriter:
        self._create(row)
        writer = _adapters.claim(self.buffer, self._envs)
        self._catch_up()
        self._writer, self._follower, self._own_lanes = writer, None, writer.lanes
        return writer

    def _catch_up(self) -> None:
        """Give slots to the steps that others wrote."""
        if self._buffer is None and not self._attach():
            return
        if self._follower is None:
            own = self._own_lanes if self._writer else ()
            if len(own) == self._slots.lanes:
                return
            self._follower = self.buffer.sampler(
                order=Fifo(partial=True),
                fields=["reward", "terminated", "truncated"],
                lanes=sorted(set(range(self._slots.lanes)) - set(own)),
            )
        try:
            steps = self._follower.sample(self.buffer.capacity)
        except NotEnoughData:
            return
        lanes = self._slots.lane_of(steps.id)
        unseen = steps.id > self._slots.newest[lanes]
        for lane in np.unique(lanes[unseen]):
            run = steps[unseen & (lanes == lane)]
            self._index_run(lane, run.id, run.reward, run.terminated, run.truncated)

    def __len__(self) -> int:
        return int(self._held().sum())

    def _held(self) -> Ints:
        self._catch_up()
        if self._buffer is None:
            return self._slots.written
        held = _adapters.steps_held(self._buffer, self._slots.size)
        return np.minimum(held, self._slots.written)

    @property
    def subbuffer_edges(self) -> Ints:
        """The first slot of each lane, and then the number of slots."""
        return np.arange(self._slots.lanes + 1) * self._slots.size

    @property
    def last_index(self) -> Ints:
        """The slot of each lane's newest step."""
        return self._slots.at(np.arange(self._slots.lanes), (self._slots.written - 1).clip(0))

    @last_index.setter
    def last_index(self, _: Any) -> None:
        """Tianshou's constructor assigns it; here it follows from the slots."""

    def __getstate__(self) -> dict[str, Any]:
        rows = None if self._buffer is None else _adapters.snapshot_bytes(self._buffer)
        handles = dict.fromkeys(("_writer", "_sampler", "_follower", "_name"))
        return {**vars(self), **handles, "_buffer": rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if state["_buffer"] is not None:
            with _adapters.scratch_file() as path:
                state["_buffer"].tofile(path)
                self._buffer = load(path)
