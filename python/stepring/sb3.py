"""A replay buffer for Stable-Baselines3: `replay_buffer_class=stepring.sb3.ReplayBuffer`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from . import (
    AlreadyExists,
    Batch,
    Buffer,
    Field,
    NotEnoughData,
    Sampler,
    Schema,
    SchemaError,
    Sequences,
    Transitions,
    _adapters,
)
from ._extras import require
from ._growing import GrowingWriter
from ._lazy_buffer import LazyBuffer
from ._sb3_arrays import RingArray
from ._sb3_stored import PUBLIC_ARGUMENTS, Stored, from_first_release

require("stable_baselines3", "sb3")

from gymnasium import spaces  # noqa: E402
from stable_baselines3.common import buffers, preprocessing, type_aliases, utils  # noqa: E402

from . import _sb3_fields as fields  # noqa: E402
from ._sb3_fields import by_key, formed  # noqa: E402
from ._schema import written_shape  # noqa: E402

__all__ = ["ReplayBuffer"]


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """Stands in for SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`.

    An algorithm gives the arguments up to `optimize_memory_usage` itself. The others go in its
    `replay_buffer_kwargs`. Nothing is created before the first step.

    The arrays `observations`, `next_observations`, `actions`, `rewards`, `dones` and `timeouts`
    are read-only copies, which are made each time that they are asked for.

    Args:
        buffer_size: The steps to keep. Each env keeps `buffer_size // n_envs` of them.
        observation_space: A Box, Discrete, MultiDiscrete or MultiBinary, or a flat Dict of them.
        action_space: A Box, Discrete, MultiDiscrete or MultiBinary.
        device: The device of the samples. The default, "auto", is a GPU if there is one.
        n_envs: The envs of which each `add` has a step, by default 1.
        optimize_memory_usage: It must stay False, since each observation is stored once anyway.
        handle_timeout_termination: With True, the default, a step that a time limit ended is not
            `done` in a sample, so the learner bootstraps from it.
        n_steps: The steps that a sample's return covers, by default 1. SB3 does not pass the
            algorithm's `n_steps` on to a custom class, so give it here.
        gamma: The algorithm's discount, from 0 to 1. It is needed if `n_steps` is above 1.
        name: A name or path by which other processes attach. The buffer then stays until it is
            removed. By default it has no name, and ends with the trainer.
        resume: With True, go on from the steps that `name` holds, if there are any. By default the
            first step refuses a name that has had steps.
        extra_lanes: The number of envs that other processes write, by default 0. It needs a
            `name`. Each gets a lane that is as large as one of the trainer's.
        frame_stack: The number of frames in an observation, or a dict of such numbers by key. Each
            frame is then stored once. They lie along the first axis, or along the last if the
            number does not divide the first or a picture has its channels last. By default, images
            are taken for stacks if the first step shows their frames moving on.
        episode_length: The mean length of episodes to leave room for at first. By default it is
            guessed. The buffer grows if episodes prove shorter, unless it has `extra_lanes`.
        compression: "lossless" or "jpeg" for every image among the observations, or a dict of
            codecs by key. By default nothing is compressed.

    Raises:
        SchemaError: A space, an option or its value is not supported.
    """

    observations = RingArray(lambda steps: steps.obs)
    next_observations = RingArray(lambda steps: steps.next_obs)
    actions = RingArray(lambda steps: steps.action)
    rewards = RingArray(lambda steps: steps.reward)
    dones = RingArray(lambda steps: np.float32(steps.terminated | steps.truncated))
    timeouts = RingArray(lambda steps: np.float32(steps.truncated))

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        name: _adapters.Name = None,
        resume: bool = False,
        extra_lanes: int = 0,
        frame_stack: int | Mapping[str, int] | None = None,
        episode_length: int | None = None,
        compression: _adapters.Codecs = None,
        **unknown: Any,
    ) -> None:
        _adapters.refuse_options(
            unknown,
            "handle_timeout_termination, n_steps, gamma, name, resume, extra_lanes, frame_stack, "
            "episode_length and compression",
        )
        if optimize_memory_usage:
            raise SchemaError("leave out optimize_memory_usage: each observation is stored once")
        given = set(vars(self))
        self.n_steps = _adapters.whole_number("n_steps", n_steps, 1)
        if n_steps > 1 if gamma is None else not 0 <= gamma <= 1:
            raise SchemaError(f"n_steps needs the algorithm's gamma, from 0 to 1, not {gamma!r}")
        self._spaces = fields.observation_spaces(observation_space)
        fields.check_space(action_space, "the action space")

        # SB3's constructors would allocate its arrays, so none is called.
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = preprocessing.get_obs_shape(observation_space)
        self.action_dim = preprocessing.get_action_dim(action_space)
        self.device = utils.get_device(device)
        self._envs = _adapters.whole_number("n_envs", n_envs, 1)
        self._steps = max(_adapters.whole_number("buffer_size", buffer_size, 1) // self._envs, 1)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.gamma = gamma
        if n_steps > self._steps:
            raise SchemaError(f"n_steps is {n_steps}, and an env keeps {self._steps} steps")

        self._frame_stack = frame_stack
        self._declared = fields.declared_fields(
            self._spaces, 1 if frame_stack is None else frame_stack
        )
        self._action = Field(action_space.shape or (), self._maybe_cast_dtype(action_space.dtype))
        self._action_shape = (-1, *self._action.shape)
        # Loading a model calls this too, so nothing is created or refused before the first step.
        self._rows = LazyBuffer(
            name,
            resume,
            extra_lanes=extra_lanes,
            episode_length=episode_length,
            compression=compression,
        )
        if not self._guessed_axes():
            # The fields are known, so a codec that suits none is refused before training begins.
            self._schema(self._declared)._compressed(compression)
        self._lanes = self._envs + self._rows.extra_lanes
        self._writer: GrowingWriter | None = None
        #: How far `_written` is ahead of the steps since the last reset.
        self._uncounted = 0
        self._stored_forms: dict[str, tuple[Any, Any]] = {}
        self._sampled_forms = {key: (None, (-1, *it)) for key, it in by_key(self.obs_shape).items()}
        self._no_timeouts = np.zeros(self._envs, bool)
        self._own_attributes = {*vars(self), "_own_attributes"} - given

    @property
    def resume(self) -> bool:
        """The option of that name. `load_replay_buffer` restores it, so set it after that."""
        return self._rows.resume

    @resume.setter
    def resume(self, resume: bool) -> None:
        self._rows.set_resume(resume)

    @property
    def buffer(self) -> Buffer:
        """The stepring buffer. Asking for it creates it, if its fields are known already.

        Raises:
            NotEnoughData: The observations are images, `frame_stack` was not given, and there has
                been no step to show whether they are stacks.
        """
        self._rows.is_exposed = True
        if self._find() is None and not self._guessed_axes():
            self._open(self._declared)
        return self._rows.get()

    @property
    def n_envs(self) -> int:
        """The envs of which each `add` has a step."""
        return self._envs

    @property
    def buffer_size(self) -> int:
        """The most steps that are kept for each env."""
        return self._steps

    @property
    def pos(self) -> int:
        """Where SB3's ring would write next."""
        if not self.full:
            return self.size()
        return (self._written() - self._uncounted) // self._envs % self._steps

    @property
    def full(self) -> bool:
        """Whether `buffer_size` steps are kept for each env."""
        return self.size() == self._steps

    def size(self) -> int:
        """The steps kept for each env: those of the fullest lane."""
        if (buffer := self._find()) is None:
            return 0
        if self._lanes == self._envs:
            return min(-(-len(buffer) // self._lanes), self._steps)
        return int(_adapters.steps_held(buffer, self._steps).max())

    def reset(self) -> None:
        """Drop the steps of this trainer's envs. Those of other processes stay."""
        if (buffer := self._find()) is None:
            return
        if self._writer is None and buffer.name is None:
            buffer.clear()
        elif self._writer is not None or self._rows.resume:
            (self._writer or self._claim(self._declared)).clear()
        self._uncounted = self._written()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict[str, Any]],
    ) -> None:
        """Write one step of every env. As in SB3, values take the types of their spaces.

        Args:
            obs: The observations before the step. Each argument has a row for every env.
            next_obs: The observations after it, and the final one where an episode ended.
            action: The actions.
            reward: The rewards, which are stored as float32.
            done: Whether each episode ended.
            infos: The envs' infos, of which only "TimeLimit.truncated" is read.

        Raises:
            SchemaError: The step has another number of envs than the buffer, or it shows that the
                observations of a buffer with `extra_lanes` are no stacks.
            AlreadyExists: At the first step, `name` holds another run's steps or has other fields.
            NoFreeLane: At the first step, other writers hold the lanes.
        """
        terminated, truncated = np.asarray(done, bool).ravel(), self._no_timeouts
        if len(terminated) != self._envs:
            raise SchemaError(
                f"this step has {len(terminated)} envs, and the buffer was made or saved for "
                f"{self._envs}: train with as many envs, or with a new buffer"
            )
        # Comparing the bytes is several times quicker than `any`.
        if self.handle_timeout_termination and terminated.tobytes() != truncated.tobytes():
            truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
            terminated, truncated = terminated & ~truncated, terminated & truncated
        writer = self._writer or self._start(obs, next_obs)
        if not writer.room:
            writer.make_room()
        row = {
            "obs": formed(obs, self._stored_forms),
            "next_obs": formed(next_obs, self._stored_forms),
            "action": np.asarray(action, self._action.dtype).reshape(self._action_shape),
            "reward": np.asarray(reward, np.float32).ravel(),
            "terminated": terminated,
            "truncated": truncated,
        }
        try:
            writer.writer.add(row)
        except SchemaError:
            if not self._unstack(writer, row):
                raise
            ReplayBuffer.add(self, obs, next_obs, action, reward, done, infos)
        else:
            writer.room -= 1

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw steps uniformly and with replacement, and return SB3's named tuple of tensors.

        Args:
            batch_size: The number of steps.
            env: A VecNormalize whose statistics apply to the result. By default none do.

        Raises:
            NotEnoughData: The buffer is empty.
        """
        discounts = None
        if self.n_steps == 1:
            batch = self._sampler("step", Transitions).sample(batch_size)
            rewards = self._normalize_reward(batch.reward[:, None], env)
        else:
            batch, rewards, discounts = self._sample_returns(batch_size, env)
        shapes, nested = self._sampled_forms, isinstance(self.obs_shape, dict)
        kind = type_aliases.DictReplayBufferSamples if nested else type_aliases.ReplayBufferSamples
        return kind(
            observations=self._tensors(self._normalize_obs(formed(batch.obs, shapes), env)),
            actions=self._tensors(batch.action.reshape(batch_size, self.action_dim)),
            next_observations=self._tensors(
                self._normalize_obs(formed(batch.next_obs, shapes), env)
            ),
            dones=self._tensors(batch.terminated[:, None].astype(np.float32)),
            rewards=self._tensors(rewards),
            discounts=None if discounts is None else self._tensors(discounts),
        )

    def _sample_returns(self, count: int, env: Any) -> tuple[Batch, Any, Any]:
        """A batch, and as columns its n-step returns and their discounts."""
        try:
            if env is not None and env.norm_reward:
                return self._sample_clipped_returns(count, env)
            sampler = self._sampler("returns", lambda: Transitions(self.n_steps, self.gamma))
            batch = sampler.sample(count)
        except NotEnoughData:
            # Learning may start before any env has taken n steps.
            batch = self._sampler("first steps", lambda: Transitions(1, self.gamma)).sample(count)
        return batch, self._normalize_reward(batch.reward[:, None], env), self._discounts(batch)

    def _discounts(self, batch: Batch) -> Any:
        """SB3 gives gamma to the power of the steps covered even where the episode terminated."""
        discounts, ending = batch.discount, np.flatnonzero(batch.terminated)
        next_row, covered = 1 << _adapters.lane_bits(self._lanes), 0
        # If another process has overwritten them since the draw, the discount stays 0.
        with suppress(KeyError):
            while len(ending):
                is_last = self._rows.get().get(batch.id[ending] + covered * next_row).terminated
                covered += 1
                discounts[ending[is_last]] = np.float32(self.gamma) ** covered
                ending = ending[~is_last]
        return discounts[:, None]

    def _sample_clipped_returns(self, count: int, env: Any) -> tuple[Batch, Any, Any]:
        """VecNormalize clips each reward, so they cannot be summed before it has seen them."""
        steps = self._sampler(
            "sequences", lambda: Sequences(self.n_steps, pad=True, first_only=["obs", "action"])
        ).sample(count)
        powers = np.float32(self.gamma) ** np.arange(self.n_steps + 1, dtype=np.float32)
        returns = (self._normalize_reward(steps.reward, env) * steps.mask) @ powers[:-1, None]
        lengths = steps.mask.sum(axis=1)
        outcomes = Batch({"next_obs": steps.next_obs, "terminated": steps.terminated})
        batch = outcomes[np.arange(count), lengths - 1]
        batch.obs, batch.action = steps.obs, steps.action
        return batch, returns, powers[lengths][:, None]

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        raise NotImplementedError("steps have ids here, not positions: use .buffer.get(ids)")

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.to_torch(array, copy=False) for key, array in value.items()}
        return self.to_torch(value, copy=False)

    def _sampler(self, purpose: str, unit: Callable[[], Any]) -> Sampler:
        key = (purpose, self.n_steps, self.gamma)
        sampler: Sampler | None = self._rows.cache.get(key)
        if sampler is None:
            self._find()
            buffer = self._rows.get()
            # An algorithm's `seed` reaches its buffer through NumPy's global generator.
            seed = int(np.random.randint(2**62))
            sampler = self._rows.cache[key] = buffer.sampler(unit(), seed=seed, newest=self._steps)
        return sampler

    def _written(self) -> int:
        """All steps that the buffer has counted in this trainer's lanes."""
        buffer = self._rows.get()
        if self._lanes == self._envs:
            return buffer.steps_written
        own = range(self._envs) if self._writer is None else self._writer.writer.lanes
        lanes = buffer.stats()["lanes"]
        return int(sum(lanes[lane]["steps_written"] for lane in own))

    def _find(self) -> Buffer | None:
        """The buffer, if there is one yet. Each new one is checked against the spaces."""
        buffer = self._rows.find()
        if buffer is not None and "checked" not in self._rows.cache:
            self._rows.check_size(buffer, self._steps, self._lanes)
            stored = by_key(buffer.schema.obs)
            fits = all(fields.holds(stored.get(key), it) for key, it in self._spaces.items())
            if not fits or buffer.schema != self._schema(
                {key: stored[key] for key in self._spaces}
            ):
                raise AlreadyExists(
                    f"{str(self._rows.name)!r} holds {buffer.schema}, and this trainer needs "
                    f"{self._schema(self._declared)}: choose another name, or remove that buffer"
                )
            self._rows.check_compression(buffer, self._rows.compressed)
            self._rows.cache["checked"] = True
            self._stored_forms = {
                key: (it.dtype, (-1, *written_shape(it))) for key, it in stored.items()
            }
        return buffer

    def _schema(self, obs: Mapping[str, Field]) -> Schema:
        return Schema(obs.get("", obs), self._action)

    def _guessed_axes(self) -> dict[str, list[int]]:
        """The keys that the first step may show to be stacks, and along which axes."""
        if self._frame_stack is not None:
            return {}
        # A shared buffer cannot move if the guess proves wrong, so it is made for pictures only.
        axes = {key: fields.stack_axes(it, self._rows.shared) for key, it in self._spaces.items()}
        return {key: it for key, it in axes.items() if it}

    def _open(self, obs: Mapping[str, Field]) -> None:
        self._rows.open(self._schema(obs), self._steps, self._lanes)
        self._find()

    def _claim(self, obs: Mapping[str, Field]) -> GrowingWriter:
        self._open(obs)
        self._writer = GrowingWriter(self._rows, self._envs, self._steps)
        return self._writer

    def _start(self, obs: Any, next_obs: Any) -> GrowingWriter:
        """Lanes are claimed by the first step, so that loading a model disturbs no trainer."""
        before, after = by_key(obs), by_key(next_obs)
        seen = {
            key: fields.seen_field(self._spaces[key], axes, before[key], after[key])
            for key, axes in self._guessed_axes().items()
        }
        return self._claim(self._declared | seen)

    def _unstack(self, writer: GrowingWriter, row: dict[str, Any]) -> bool:
        """Move to whole observations for the keys that `row` shows to be no stacks, if any are."""
        stored = by_key(self._rows.get().schema.obs)
        before, after = by_key(row["obs"]), by_key(row["next_obs"])
        whole = {
            key: replace(
                fields.field_of(self._spaces[key]), compression=field.compression and "lossless"
            )
            for key, field in stored.items()
            if field.stack > 1 and not fields.moves_on(field, before[key], after[key])
        }
        if not whole:
            return False
        if not writer.can_move:
            raise SchemaError(
                "the observations are no stacks of frames, and a buffer with extra_lanes cannot "
                "change its fields: start again with frame_stack=1"
            )
        writer.move(self._rows.compressed(self._schema({**stored, **whole})))
        self._find()
        return True

    def __getstate__(self) -> Stored:
        arguments = {key: getattr(self, key) for key in PUBLIC_ARGUMENTS}
        options = ("name", "resume", "episode_length", "compression")
        arguments |= {key: getattr(self._rows, key) for key in options}
        arguments |= {"extra_lanes": self._lanes - self._envs, "frame_stack": self._frame_stack}
        return Stored(
            version=2,
            arguments=arguments | {"buffer_size": self._steps * self._envs},
            snapshot=self._rows.snapshot(),
            uncounted=self._uncounted,
            attributes={
                key: it for key, it in vars(self).items() if key not in self._own_attributes
            },
        )

    def __setstate__(self, state: Any) -> None:
        stored: Stored = state if "snapshot" in state else from_first_release(state)
        self.__dict__.update(stored["attributes"])
        ReplayBuffer.__init__(self, **stored["arguments"])
        self._rows.restore(stored["snapshot"])
        self._uncounted = stored["uncounted"]
