"""Wrappers that record a Gymnasium environment into a buffer, with no other change to the loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._errors import SchemaError
from ._extras import require
from ._recording import ANY_LENGTH, BufferOrName, Extras, ExtrasReader, check_fit, opened
from ._rows import copied
from ._schema import Schema

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gymnasium")

__all__ = ["Record", "RecordVector"]


def _check(env: Any, kind: type, schema: Schema) -> None:
    if not isinstance(env, kind):
        raise SchemaError(
            f"{type(env).__name__} is no {kind.__name__}: wrap a single Gymnasium environment "
            "in Record, and a vector one in RecordVector"
        )
    spaces = Schema.from_env(env, max_length=ANY_LENGTH)
    check_fit(schema, {"obs": spaces.obs, "action": spaces.action}, "Schema.from_env(env)")


class Record(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Writes every step of `env` to a lane of `buffer`, a Buffer or a name, until `close`.

    The schema's extras come from `extras(info)` or, without that function, from the same keys of
    `info`. `defaults` has the values to store for those that a step lacks. `timeout` bounds the
    waits for the buffer, for a lane and for readers.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        buffer: BufferOrName,
        *,
        lane: int | None = None,
        extras: Extras | None = None,
        defaults: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        # An env that is made from this one's spec cannot share its lane, and takes a free one.
        options = {"buffer": buffer, "extras": extras, "defaults": defaults, "timeout": timeout}
        gymnasium.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **options)
        buffer = opened(buffer, timeout)
        _check(env, gymnasium.Env, buffer.schema)
        super().__init__(env)
        self._extras = ExtrasReader(buffer.schema, extras, defaults)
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
        self._writer.reset(obs)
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
                self._writer.reset(obs)
            else:
                self._writer.step(chosen, *result, extras=self._extras.of_step(info, ended))
        except BaseException:
            # The env has moved on, so its next step does not follow the last one written.
            self._writer._cut()
            raise
        return result

    def close(self) -> None:
        """Free the lane, and close the environment."""
        self._writer.close()
        self.env.close()


class RecordVector(gymnasium.vector.VectorWrapper):
    """Writes each of a vector environment's envs to a lane of its own, in any autoreset mode.

    The options are those of `Record`, and `autoreset` is that of `Buffer.vector_writer`. Extras
    have a leading axis of envs, and defaults have none.
    """

    def __init__(
        self,
        env: gymnasium.vector.VectorEnv[Any, Any, Any],
        buffer: BufferOrName,
        *,
        autoreset: Any = None,
        extras: Extras | None = None,
        defaults: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        buffer = opened(buffer, timeout)
        _check(env, gymnasium.vector.VectorEnv, buffer.schema)
        super().__init__(env)
        self._extras = ExtrasReader(buffer.schema, extras, defaults)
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
        self._writer.reset(obs, envs=mask)
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the environments, and write the steps."""
        chosen = copied(actions)
        result = self.env.step(actions)
        try:
            _, _, terminated, truncated, infos = result
            extras = self._extras.of_steps(infos, terminated, truncated, self._writer)
            self._writer.step(chosen, *result, extras=extras)
        except BaseException:
            self._writer._cut()
            raise
        return result

    def close(self, **kwargs: Any) -> None:
        """Free the lanes, and close the environments."""
        self._writer.close()
        self.env.close(**kwargs)
