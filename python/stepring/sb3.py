"""A replay buffer for Stable-Baselines3: `replay_buffer_class=stepring.sb3.ReplayBuffer`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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
    VectorWriter,
    _adapters,
    load,
)
from ._extras import require

require("stable_baselines3", "sb3")

from gymnasium import spaces  # noqa: E402
from stable_baselines3.common import buffers, preprocessing, type_aliases, utils  # noqa: E402

__all__ = ["ReplayBuffer"]

_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """Stands in for SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`.

    The options after `optimize_memory_usage` go in `replay_buffer_kwargs`:

    - `n_steps` and `gamma` give n-step returns.
    - `name` lets other processes attach. A buffer that has the name already is used as it is.
    - `extra_lanes` adds a lane for each environment that another process writes. Every lane keeps
      `buffer_size // n_envs` steps.
    - `frame_stack` is the number of frames along an observation's first axis, or a dict of them by
      key. By default, stacks of images are recognised from the first step.
    - `episode_length` is the shortest mean length of episodes to leave room for.
    """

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
        extra_lanes: int = 0,
        frame_stack: int | Mapping[str, int] | None = None,
        episode_length: int | None = None,
        **unknown: Any,
    ) -> None:
        _adapters.refuse_options(
            unknown,
            "handle_timeout_termination, n_steps, gamma, name, extra_lanes, frame_stack and "
            "episode_length",
        )
        if optimize_memory_usage:
            raise SchemaError("leave out optimize_memory_usage: each observation is stored once")
        self.n_steps = _adapters.whole_number("n_steps", n_steps, 1)
        if n_steps > 1 if gamma is None else not 0 <= gamma <= 1:
            raise SchemaError(f"n_steps needs the algorithm's gamma, from 0 to 1, not {gamma!r}")
        self._spaces = _observation_spaces(observation_space)
        _check_space(action_space, "the action space")

        # SB3's constructors would allocate its arrays, so none is called.
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = preprocessing.get_obs_shape(observation_space)
        self.action_dim = preprocessing.get_action_dim(action_space)
        self.device = utils.get_device(device)
        self.n_envs = _adapters.whole_number("n_envs", n_envs, 1)
        self.buffer_size = max(_adapters.whole_number("buffer_size", buffer_size, 1) // n_envs, 1)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.gamma = gamma
        if n_steps > self.buffer_size:
            raise SchemaError(f"n_steps is {n_steps}, and an env keeps {self.buffer_size} steps")

        self._name = name
        self._lanes = self.n_envs + _adapters.whole_number("extra_lanes", extra_lanes, 0)
        if extra_lanes and name is None:
            raise SchemaError("extra_lanes needs a name, by which other processes can attach")
        if episode_length is not None:
            _adapters.whole_number("episode_length", episode_length, 1)
        self._episode_length = episode_length
        self._use(None)
        if frame_stack is not None or not any(map(_may_be_stack, self._spaces.values())):
            self._open(self._declared_fields(1 if frame_stack is None else frame_stack))
        elif (found := _adapters.find(name, self.buffer_size, self._lanes)) is not None:
            stored = _by_key(found.schema.obs)
            self._open({key: _field(it, stored.get(key)) for key, it in self._spaces.items()})

    @property
    def buffer(self) -> Buffer:
        """The stepring buffer. For images without `frame_stack`, the first step creates it."""
        if self._buffer is None:
            raise NotEnoughData("no step has been added: add one first, or give frame_stack")
        return self._buffer

    @property
    def pos(self) -> int:
        """Where SB3's ring would write next."""
        written = 0 if self._buffer is None else self._buffer.steps_written
        return self.size() if not self.full else written // self._lanes % self.buffer_size

    @property
    def full(self) -> bool:
        """Whether `buffer_size` steps are kept for each env."""
        return self.size() == self.buffer_size

    def size(self) -> int:
        """The steps kept for each env: those of the fullest lane."""
        if self._buffer is None:
            return 0
        return int(_adapters.steps_held(self._buffer, self.buffer_size).max())

    def reset(self) -> None:
        """Drop every step."""
        if self._buffer is not None:
            self._buffer.clear()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict[str, Any]],
    ) -> None:
        """Write one step of every env."""
        writer = self._writer or self._claim(obs, next_obs)
        terminated, truncated = np.asarray(done, bool).reshape(-1), self._no_timeouts
        if self.handle_timeout_termination and np.count_nonzero(terminated):
            truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
            terminated, truncated = terminated & ~truncated, terminated & truncated
        writer.add(
            {
                "obs": _reshaped(obs, self._stored_shapes),
                "next_obs": _reshaped(next_obs, self._stored_shapes),
                "action": np.asarray(action).reshape(self._action_shape),
                "reward": np.asarray(reward).reshape(-1),
                "terminated": terminated,
                "truncated": truncated,
            }
        )

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw uniformly. `env` is a VecNormalize whose statistics apply to the result."""
        discounts = None
        if self.n_steps == 1:
            batch = self._sampler("step", Transitions).sample(batch_size)
            rewards = self._normalize_reward(batch.reward[:, None], env)
        else:
            batch, rewards, discounts = self._sample_returns(batch_size, env)
        shapes, nested = self._sampled_shapes, isinstance(self.obs_shape, dict)
        kind = type_aliases.DictReplayBufferSamples if nested else type_aliases.ReplayBufferSamples
        return kind(
            observations=self._tensors(self._normalize_obs(_reshaped(batch.obs, shapes), env)),
            actions=self._tensors(batch.action.reshape(batch_size, self.action_dim)),
            next_observations=self._tensors(
                self._normalize_obs(_reshaped(batch.next_obs, shapes), env)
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
        return batch, self._normalize_reward(batch.reward[:, None], env), batch.discount[:, None]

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
        return batch, returns, (powers[lengths] * ~batch.terminated)[:, None]

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        raise NotImplementedError("steps have ids here, not positions: use .buffer.get(ids)")

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.to_torch(array, copy=False) for key, array in value.items()}
        return self.to_torch(value, copy=False)

    def _sampler(self, purpose: str, unit: Callable[[], Any]) -> Sampler:
        if purpose not in self._samplers:
            # An algorithm's `seed` reaches its buffer through NumPy's global generator.
            seed = int(np.random.randint(2**62))
            self._samplers[purpose] = self.buffer.sampler(
                unit(), seed=seed, newest=self.buffer_size
            )
        return self._samplers[purpose]

    def _declared_fields(self, frame_stack: int | Mapping[str, int]) -> dict[str, Field]:
        if not isinstance(frame_stack, Mapping):
            frame_stack = dict.fromkeys(self._spaces, frame_stack)
        fields = {key: _field(space) for key, space in self._spaces.items()}
        for key, frames in frame_stack.items():
            if key not in fields:
                raise SchemaError(f"frame_stack names {key!r}, which observations do not have")
            shape = fields[key].shape
            if _adapters.whole_number("frame_stack", frames, 1) > 1:
                if not shape or shape[0] % frames:
                    raise SchemaError(
                        f"frame_stack is {frames}, which does not divide the first axis of "
                        f"{key or 'the observation'}, of shape {shape}"
                    )
                fields[key] = _stacked(self._spaces[key], frames, "zero")
        return fields

    def _open(self, fields: dict[str, Field]) -> None:
        action = self.action_space
        dtype = self._maybe_cast_dtype(action.dtype)
        schema = Schema(fields.get("", fields), Field(action.shape or (), dtype))
        rows = _adapters.lane_rows(schema, self.buffer_size, self._lanes, self._episode_length)
        self._use(_adapters.find_or_create(self._name, schema, self.buffer_size, self._lanes, rows))

    def _use(self, buffer: Buffer | None) -> None:
        self._buffer = buffer
        self._writer: VectorWriter | None = None
        self._samplers: dict[str, Sampler] = {}
        if buffer is not None:
            stored = _by_key(buffer.schema.obs).items()
            self._stored_shapes = {
                key: (self.n_envs, *[field.stack] * (field.stack > 1), *field.shape)
                for key, field in stored
            }
            self._sampled_shapes = {key: (-1, *it) for key, it in _by_key(self.obs_shape).items()}
            self._action_shape = (self.n_envs, *buffer.schema.action.shape)
            self._no_timeouts = np.zeros(self.n_envs, bool)

    def _claim(self, obs: Any, next_obs: Any) -> VectorWriter:
        """Lanes are claimed by the first step, so that loading a model disturbs no trainer."""
        if self._buffer is None:
            before, after = _by_key(obs), _by_key(next_obs)
            self._open(
                {key: _seen_field(it, before[key], after[key]) for key, it in self._spaces.items()}
            )
        elif self._name is not None and self._buffer.name is None:
            self._take_name()
        self._writer = _adapters.claim(self.buffer, self.n_envs)
        return self._writer

    def _take_name(self) -> None:
        """Put the rows that were loaded in place of those that the name has."""
        loaded = self.buffer
        rows = loaded.capacity // self._lanes
        named = _adapters.find_or_create(
            self._name, loaded.schema, self.buffer_size, self._lanes, rows
        )
        with _adapters.scratch_file() as path:
            loaded.save(path)
            # This fails, before anything is dropped, while another trainer has the lanes.
            _adapters.claim(named, self.n_envs).close()
            named.clear()
            named.load(path)
        self._use(named)

    def __getstate__(self) -> dict[str, Any]:
        rows = None if self._buffer is None else _adapters.snapshot_bytes(self._buffer)
        return {**vars(self), "_buffer": rows, "_writer": None, "_samplers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if state["_buffer"] is not None:
            with _adapters.scratch_file() as path:
                state["_buffer"].tofile(path)
                try:
                    self._use(load(path, self._name))
                except AlreadyExists:
                    self._use(load(path))


def _by_key(value: Any) -> Mapping[str, Any]:
    """An observation that is no Dict has the one key ""."""
    return value if isinstance(value, Mapping) else {"": value}


def _reshaped(value: Any, shapes: dict[str, tuple[int, ...]]) -> Any:
    if "" in shapes:
        return np.asarray(value).reshape(shapes[""])
    return {key: np.asarray(value[key]).reshape(shape) for key, shape in shapes.items()}


def _check_space(space: Any, what: str) -> None:
    if not isinstance(space, _SPACES):
        raise SchemaError(
            f"{what} is a {type(space).__name__}, and SB3's algorithms take Box, Discrete, "
            "MultiDiscrete and MultiBinary, or a flat Dict of observations: flatten it"
        )


def _observation_spaces(space: Any) -> dict[str, Any]:
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    for key, part in parts.items():
        _check_space(part, f"the observation {key!r}" if key else "the observation space")
    return parts


def _may_be_stack(space: Any) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) >= 3 and space.shape[0] > 1


def _field(space: Any, like: Field | None = None) -> Field:
    if like is not None and like.stack > 1 and _may_be_stack(space):
        return _stacked(space, like.stack, like.pad)
    return Field(space.shape, space.dtype)


def _stacked(space: Any, frames: int, pad: Any) -> Field:
    channels, rest = space.shape[0] // frames, space.shape[1:]
    return Field(rest if channels == 1 else (channels, *rest), space.dtype, stack=frames, pad=pad)


def _seen_field(space: Any, obs: Any, next_obs: Any) -> Field:
    """A stack, if in this step frames that differ moved along the first axis."""
    channels = space.shape[0] if _may_be_stack(space) else 0
    for shift in range(1, channels // 2 + 1):
        if channels % shift == 0:
            before, after = (np.reshape(it, (-1, *space.shape)) for it in (obs, next_obs))
            moved = np.array_equal(before[:, shift:], after[:, :-shift])
            if moved and before[:, shift:].any() and not np.array_equal(before, after):
                return _stacked(
                    space, channels // shift, "repeat" if before[:, 0].any() else "zero"
                )
    return _field(space)
