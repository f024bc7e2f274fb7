"""Wrappers that record a Gymnasium environment into a buffer, with no other change to the loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _infos
from ._errors import SchemaError
from ._extras import require
from ._info_obs import InfoObs, key_list, other_defaults
from ._recording import ANY_LENGTH, BufferOrName, Extras, ExtrasReader, check_fit, opened
from ._rows import copied, member
from ._schema import Field, Schema

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gymnasium")

__all__ = ["Record", "RecordVector"]


def _checked(env: Any, kind: type, schema: Schema, obs_info: list[str], defaults: Any) -> InfoObs:
    """Refuse an env that does not fit the schema, and give what completes its observations."""
    if not isinstance(env, kind):
        raise SchemaError(
            f"{type(env).__name__} is no {kind.__name__}: wrap a single Gymnasium environment "
            "in Record, and a vector one in RecordVector"
        )
    spaces = Schema.from_env(env, max_length=ANY_LENGTH)
    obs = InfoObs(obs_info, schema.obs, spaces.obs, defaults)
    remedy = "Schema.from_env(env), and give it and this wrapper the same obs_info"
    check_fit(schema, {"obs": obs.fields, "action": spaces.action}, remedy)
    return obs


def _actions_taken(fields: Any, chosen: Any, infos: Any, path: list[str], rows: int) -> Any:
    """A vector env's actions, replaced for each env whose info has one at `path`."""
    if not isinstance(fields, Field):
        return {
            key: _actions_taken(inner, member(chosen, key), infos, [*path, key], rows)
            for key, inner in fields.items()
        }
    taken, given = _infos.column(infos, path, rows)
    return _infos.replaced(chosen, taken, given) if given.any() else chosen


class Record(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """A wrapper that writes every step of a Gymnasium env to a lane of a buffer, until `close`.

    It records what passes through it, so put it outside the wrappers whose effect the learner
    should see. Gymnasium's `Autoreset` may be on either side. The action is stored as you gave it,
    even if the env changes it in place. An env that is made from `env.spec` records into the same
    buffer, in a free lane.

    Args:
        env: The env to record.
        buffer: A Buffer, or its name.
        lane: The lane to claim. By default it is the free lane that was written least.
        extras: A function from a step's `info` to a dict of the schema's extras. By default they
            are taken from the same keys of `info`. Where an env has reset itself within the step,
            the step's own info is used, from `final_info`.
        defaults: The values to store for extras and `obs_info` keys that a step lacks. Without a
            default, a mutable extra is zero there, and any other is a `SchemaError`.
        obs_info: The keys of `info` to store as part of the observation that they came with.
            Declare them in `Schema.from_env` too. Your loop still gets the env's own observations.
        action_key: Where a step's `info` has this key, its value is stored as the action, as when a
            person has intervened. By default the action is always the one that you gave.
        timeout: The most seconds to wait for the buffer to exist, for a free lane, and later for a
            reader or a rate limit. By default it waits for ever.

    Raises:
        SchemaError: The buffer's `obs` or `action` does not fit the env's spaces.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        buffer: BufferOrName,
        *,
        lane: int | None = None,
        extras: Extras | None = None,
        defaults: Mapping[str, Any] | None = None,
        obs_info: Iterable[str] = (),
        action_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        # An env that is made from this one's spec cannot share its lane, and takes a free one.
        options = {"buffer": buffer, "extras": extras, "defaults": defaults, "timeout": timeout}
        obs_info = key_list(obs_info)
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, obs_info=obs_info, action_key=action_key, **options
        )
        buffer = opened(buffer, timeout)
        joiner = _checked(env, gymnasium.Env, buffer.schema, obs_info, defaults)
        super().__init__(env)
        self._obs, self._action_key = joiner, action_key
        self._extras = ExtrasReader(
            buffer.schema.extras, extras, other_defaults(defaults, obs_info)
        )
        self._writer = buffer.writer(lane, timeout=timeout)
        self._autoresets = self._is_resetting = False
        while isinstance(env, gymnasium.Wrapper):
            self._autoresets |= isinstance(env, gymnasium.wrappers.Autoreset)
            env = env.env

    @property
    def lane(self) -> int:
        """The lane that it writes."""
        return self._writer.lane

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environment, and start an episode."""
        obs, info = self.env.reset(seed=seed, options=options)
        self._is_resetting = False
        # If the info is refused, no step may follow the old episode's.
        self._writer._cut()
        self._writer.reset(self._obs.joined(obs, info))
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the environment, and write the step."""
        chosen = copied(action)
        result = self.env.step(action)
        try:
            obs, _, terminated, truncated, info = result
            ended, was_resetting = terminated or truncated, self._is_resetting
            self._is_resetting = self._autoresets and ended
            if was_resetting:
                self._writer.reset(self._obs.joined(obs, info))
                return result
            if self._action_key is not None:
                taken = member(_infos.own_info(info) if ended else info, self._action_key)
                chosen = chosen if taken is None else taken
            extras = self._extras.of_step(info, ended)
            self._writer.step(chosen, *self._obs.outcome(*result), extras=extras)
        except BaseException:
            # The env has moved on, so its next step does not follow the last one written.
            self._writer._cut()
            raise
        return result

    def end(self, *, terminated: bool = False) -> None:
        """End the episode after its last step, as `Writer.end` does. Reset before the next step."""
        self._writer.end(terminated=terminated)

    def close(self) -> None:
        """Free the lane, and close the environment."""
        self._writer.close()
        self.env.close()


class RecordVector(gymnasium.vector.VectorWrapper):
    """A wrapper that writes each env of a Gymnasium vector env to a lane of its own.

    It stores the true final observation in all three autoreset modes, and follows a `reset` with
    `options={"reset_mask": mask}`. Infos may be a dict or, under `DictInfoToList`, a list.

    The options are those of `Record`. Extras have a leading axis of envs, and defaults have none.
    Give `autoreset`, as for `Buffer.vector_writer`, if the env does not state its mode.
    """

    def __init__(
        self,
        env: gymnasium.vector.VectorEnv[Any, Any, Any],
        buffer: BufferOrName,
        *,
        autoreset: Any = None,
        extras: Extras | None = None,
        defaults: Mapping[str, Any] | None = None,
        obs_info: Iterable[str] = (),
        action_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        buffer = opened(buffer, timeout)
        obs_info = key_list(obs_info)
        joiner = _checked(env, gymnasium.vector.VectorEnv, buffer.schema, obs_info, defaults)
        super().__init__(env)
        self._obs, self._action_key, self._action = joiner, action_key, buffer.schema.action
        self._extras = ExtrasReader(
            buffer.schema.extras, extras, other_defaults(defaults, obs_info)
        )
        self._writer = buffer.vector_writer(env, autoreset=autoreset, timeout=timeout)

    @property
    def lanes(self) -> list[int]:
        """The lane of each env."""
        return self._writer.lanes

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`, and start their episodes."""
        # Gymnasium takes the mask out of the options.
        mask = None if options is None else options.get("reset_mask")
        obs, info = self.env.reset(seed=seed, options=options)
        try:
            needed = np.ones(self.num_envs, bool) if mask is None else np.asarray(mask, bool)
            joined = self._obs.all_joined(obs, info, needed)
        except BaseException:
            self._writer._cut()
            raise
        self._writer.reset(joined, envs=mask)
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the environments, and write the steps."""
        chosen = copied(actions)
        result = self.env.step(actions)
        try:
            _, _, terminated, truncated, infos = result
            extras = self._extras.of_steps(infos, terminated, truncated, self._writer)
            if (key := self._action_key) is not None:
                own = _infos.own_infos(infos, _infos.ended(terminated, truncated), [key])
                chosen = _actions_taken(self._action, chosen, own, [key], self.num_envs)
            self._writer.step(chosen, *self._obs.outcomes(*result), extras=extras)
        except BaseException:
            self._writer._cut()
            raise
        return result

    def end(self, *, terminated: bool = False, envs: Any = None) -> None:
        """End episodes after their last steps, as `VectorWriter.end` does. Reset them next."""
        self._writer.end(terminated=terminated, envs=envs)

    def close(self, **kwargs: Any) -> None:
        """Free the lanes, and close the environments."""
        self._writer.close()
        self.env.close(**kwargs)
