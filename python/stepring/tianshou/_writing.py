"""Putting steps into a Tianshou adapter."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from tianshou import data
from tianshou.data.batch import alloc_by_keys_diff

from .. import Buffer, Schema, SchemaError, _adapters
from .._adapters import Ints
from .._growing import GrowingWriter
from ._columns import FLAGS, SHARED, assign, batch_of, check_changeable, to_stepring
from ._fields import completed, schema_for, widened
from ._storage import Storage
from ._stored import Stored

_REQUIRED = (*SHARED, "rew", "terminated", "truncated")
_NOT_LOCAL = {*SHARED, "rew", *FLAGS}
# With other writers, rows beyond those kept let a step outlive its draw until its target is read.
_GRACE_BYTES, _GRACE_ROWS = 16 << 20, 1 << 16


class Writing(Storage):
    """The part of a buffer that writes and changes steps."""

    @property
    def buffer(self) -> Buffer:
        """The stepring buffer. The first step creates it, as that shows what the fields are.

        Raises:
            NotEnoughData: There has been no step yet.
        """
        self._take_assigned_rewards()
        self._rows.is_exposed = True
        return self._get()

    def add(self, batch: Any, buffer_ids: Any = None) -> tuple[Ints, Any, Ints, Ints]:
        """Write a step for each env.

        Args:
            batch: A Batch with `obs`, `act`, `rew`, `terminated`, `truncated` and `obs_next`, and
                perhaps `info` and `policy`.
            buffer_ids: The env of each row. By default a vector buffer takes a row for every env,
                and a plain one a single step without an axis of envs.

        Returns:
            For each step, its slot, its episode's return and length, and its episode's first slot.
            The return and the length are 0 unless the step ends the episode.

        Raises:
            SchemaError: A key is missing, a value has another shape or holds Python objects, or a
                buffer with `extra_lanes` would need a new key or a wider type.
            AlreadyExists: At the first step, `name` holds another run's steps.
            NoFreeLane: At the first step, other writers hold the lanes.
        """
        is_vector = isinstance(self, data.ReplayBufferManager)
        has_env_axis, envs = is_vector or buffer_ids is not None, None
        if is_vector and buffer_ids is not None:
            envs = np.arange(self._envs)[np.asarray(buffer_ids, np.int64)]
            if len(set(envs.tolist())) < len(envs):
                each = [self.add(batch[[at]], envs[[at]]) for at in range(len(envs))]
                slots, returns, lengths, starts = map(np.concatenate, zip(*each, strict=True))
                return slots, returns, lengths, starts
        row = self._row_of(batch, ... if has_env_axis else None, self._save_only_last_obs)
        rewards = row["reward"]
        row["reward"] = rewards.astype(np.float64, copy=False)
        writer = self._ready(row)
        ids = self._write(row, lambda rows: writer.writer.add(rows, envs=envs), 1)
        done = np.logical_or(row["terminated"], row["truncated"]).reshape(-1).tolist()
        rewards = rewards.reshape(len(ids), *self._outcomes["rew"].shape[1:])
        results = [self._count(*step) for step in zip(ids.tolist(), rewards, done, strict=True)]
        slots, returns, lengths, starts = map(np.array, zip(*results, strict=True))
        self._keep_outcomes(slots, rewards, row["terminated"], row["truncated"])
        if is_vector:
            # Tianshou's vector buffers keep no other keys.
            batch = {key: it for key, it in batch.items() if key in ("info", "policy")}
        self._keep_local(slots, batch, has_env_axis)
        return slots, returns, lengths, starts

    def _count(self, step_id: int, reward: Any, done: bool) -> tuple[int, Any, int, int]:
        """One step's part of what `add` gives. Returns add up in the rewards' own type."""
        lane, slot = self._slots.append(step_id, done)
        total, length, start = self._episodes[lane]
        total = total + reward
        if done:
            size = self._slots.size
            self._episodes[lane] = 0.0, 0, lane * size + (slot + 1) % size
            return slot, total, length + 1, start
        self._episodes[lane] = total, length + 1, start
        return slot, np.zeros_like(total) if total.ndim else type(total)(0), 0, start

    def update(self, buffer: Any) -> Ints:
        """Append the steps of another buffer, ours or Tianshou's, and return their slots.

        Raises:
            NotImplementedError: This is a vector buffer.
        """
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
        return self._extend(0, self._row_of(steps), steps)

    @classmethod
    def from_data(
        cls, obs: Any, act: Any, rew: Any, terminated: Any, truncated: Any, done: Any, obs_next: Any
    ) -> Any:
        """Make a buffer that holds just these steps. One that is only `done` is truncated.

        Each argument is a column with a row for every step, in time order.
        """
        buffer = cls(max(len(obs), 1))
        steps = {"obs": obs, "act": act, "rew": rew, "obs_next": obs_next}
        terminated, truncated, done = (np.asarray(it, bool) for it in (terminated, truncated, done))
        steps |= {"terminated": terminated, "truncated": truncated | (done & ~terminated)}
        if len(obs):
            buffer._extend(0, buffer._row_of(steps), {})
        return buffer

    def reset(self, keep_statistics: bool = False) -> None:
        """Drop the steps of this trainer's envs. Those of other processes stay.

        Args:
            keep_statistics: With True, the returns and lengths of open episodes go on counting. By
                default they start again from 0.
        """
        has_steps_of_its_own = self._rows.name is None or self._rows.resume
        if self._writer is None and has_steps_of_its_own and (buffer := self._find()) is not None:
            self._claim(buffer.schema)
        if self._writer is not None:
            self._writer.clear()
        lanes = self._own_lanes()
        self._slots.clear(lanes)
        self._checked[lanes], self._lacks_info = 0, None
        for lane in lanes:
            total, length, _ = self._episodes[lane] if keep_statistics else (0.0, 0, 0)
            self._episodes[lane] = total, length, lane * self._slots.size

    def set_array_at_key(
        self, seq: Any, key: str, index: Any = None, default_value: float | None = None
    ) -> None:
        """Set rewards, or a column of this process, as an episode hook does.

        Args:
            seq: The values.
            key: "rew", or any key but those of observations, actions and flags.
            index: The slots, by default all.
            default_value: The value of a new column in the other slots. By default it is None,
                which a column of floats holds as NaN.

        Raises:
            SchemaError: The key cannot change. That is so for "rew" too if the buffer has a name.
        """
        check_changeable(key)
        if key == "rew":
            self._take_assigned_rewards()
            self._set_rewards(self._indices[... if index is None else index], seq)
        else:
            self._meta.set_array_at_key(seq, key, index, default_value)
        self._checked.fill(0)

    def set_batch(self, batch: Any) -> None:
        """Not supported: use `update` or `from_data`."""
        raise NotImplementedError("set_batch cannot replace shared rows: use update or from_data")

    def dropnull(self) -> None:
        """Not supported: steps leave a ring only by age."""
        raise NotImplementedError("dropnull cannot take steps out of a ring: use reset")

    def __getstate__(self) -> Stored:
        self._take_assigned_rewards()
        return super().__getstate__()

    def _set_rewards(self, slots: Ints, values: Any) -> None:
        if self._rows.name is not None:
            raise SchemaError(
                "'rew' cannot change in a buffer with a name, since other processes may have read "
                "it: use another key, or no name"
            )
        schema, rewards = self._get().schema, self._outcomes["rew"]
        if not schema.reward.mutable:
            reward = dataclasses.replace(schema.reward, mutable=True)
            self._move(
                self._writer or self._claim(schema), Schema(schema.obs, schema.action, reward)
            )
        slots, new = np.ravel(slots), np.empty_like(rewards[slots])
        new[...] = values
        new = new.reshape(len(slots), *rewards.shape[1:])
        self._get().update(self._slots.ids[slots], {"reward": new})
        self._outcomes["rew"][slots] = new

    def _take_assigned_rewards(self) -> None:
        """Tianshou's multi-agent algorithms swap `_meta.rew` for a while, so it can be assigned."""
        assigned = vars(self._columns).get("rew")
        if assigned is not self._reward_view:
            self._columns.__dict__["rew"] = self._reward_view
            self._set_rewards(self._indices, assigned)

    def _row_of(self, batch: Any, index: Any = ..., last_frames: bool = False) -> dict[str, Any]:
        """`index` is None to add the axis of envs."""
        columns = batch if isinstance(batch, dict) else vars(batch)
        if missing := [key for key in _REQUIRED if key not in columns]:
            raise SchemaError(
                f"the batch lacks {', '.join(missing)}; obs_next is needed with ignore_obs_next "
                "too, and takes no more memory"
            )
        frame = (None if index is None else slice(None), -1) if last_frames else index
        return {
            "obs": to_stepring(columns["obs"], "obs", frame),
            "next_obs": to_stepring(columns["obs_next"], "obs_next", frame),
            "action": to_stepring(columns["act"], "act", index),
            "reward": np.asarray(to_stepring(columns["rew"], "rew", index)),
            "terminated": to_stepring(columns["terminated"], "terminated", index),
            "truncated": to_stepring(columns["truncated"], "truncated", index),
        }

    def _keep_local(self, slots: Ints, batch: Any, has_rows: bool = True) -> None:
        given = {key: it for key, it in batch.items() if key not in _NOT_LOCAL}
        kept = {key: it for key, it in vars(self._columns).items() if key not in _NOT_LOCAL}
        if not assign(kept, slots, given):
            grown = batch_of(kept)
            alloc_by_keys_diff(grown, batch_of(given), self.maxsize, not has_rows)
            self._columns.__dict__.update(vars(grown))
            grown[slots] = batch_of(given)
        if self._lacks_info is not None:
            self._lacks_info[slots] = False

    def _extend(self, env: int, rows: dict[str, Any], local: Any) -> Ints:
        """Write a run of one env's steps, with their local columns, and give their slots."""
        writer, left = self._ready(rows), rows
        lane, count = self._own_lanes()[env], len(rows["reward"])
        slots = self._slots.at(lane, self._slots.written[lane] + np.arange(count))
        while len(left["reward"]):
            room = self._ready(left).room
            part, left = _rows_at(left, slice(room)), _rows_at(left, slice(room, None))
            ids = self._write(
                part, lambda it: writer.writer.extend(it, env=env), len(part["reward"])
            )
            self._index_run(lane, ids, part["reward"], part["terminated"], part["truncated"])
        self._keep_local(slots, local)
        return slots

    def _ready(self, rows: dict[str, Any]) -> GrowingWriter:
        """The writer, with room for a step in each lane."""
        self._take_assigned_rewards()
        if (writer := self._writer) is None:
            stack, is_private = self.options["stack_num"], self._rows.name is None
            writer = self._claim(schema_for(rows, stack, mutable_reward=is_private))
        if not writer.room:
            writer.make_room()
            self._find()
        return writer

    def _write(self, rows: dict[str, Any], write: Callable[[Any], Ints], count: int) -> Ints:
        """Write `count` steps a lane. If they have wider types or new keys, move the rest first."""
        writer = self._writer
        assert writer is not None
        try:
            ids = write(rows)
        except SchemaError as error:
            schema = self._get().schema
            if (wider := widened(schema, rows, self.options["stack_num"])) != schema:
                self._move(writer, self._rows.compressed(wider), f"{error}, and ")
            ids = write(completed(rows, wider))
        writer.room = max(writer.room - count, 0)
        return ids

    def _move(self, writer: GrowingWriter, schema: Schema, cause: str = "") -> None:
        if not writer.can_move:
            raise SchemaError(
                f"{cause}a buffer with extra_lanes cannot change its fields: give the first step "
                "the keys and types of all later ones"
            )
        writer.move(schema)
        self._find()

    def _claim(self, schema: Schema) -> GrowingWriter:
        size, lanes = self._slots.size, self._slots.lanes
        grace = min(_GRACE_BYTES // lanes // _adapters.row_bytes(schema), _GRACE_ROWS)
        self._rows.open(schema, size, lanes, grace * self._rows.shared)
        self._find()
        writer = GrowingWriter(self._rows, self._envs, size)
        self._catch_up()
        self._writer, self._follower = writer, None
        if self._rows.resume:
            own = np.isin(self._indices // size, writer.writer.lanes)
            self._lacks_info = own & (self._slots.ids >= 0)
            for lane in writer.writer.lanes:
                self._episodes[lane] = 0.0, 0, int(self._slots.at(lane, self._slots.written[lane]))
        return writer


def _rows_at(rows: Any, index: slice) -> Any:
    if isinstance(rows, dict):
        return {key: _rows_at(it, index) for key, it in rows.items()}
    return rows[index]
