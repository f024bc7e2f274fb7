"""Wrappers that record a PettingZoo environment into buffers, with no other change to the loop."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ._errors import SchemaError
from ._extras import require
from ._info_obs import InfoObs, key_list, other_defaults
from ._infos import final_obs, own_info
from ._recording import ANY_LENGTH, BufferOrName, Extras, ExtrasReader, check_fit, opened
from ._rows import copied, member
from ._schema import Field, Fields, Schema, _space_fields, _with_info

if TYPE_CHECKING:
    import pettingzoo
    from pettingzoo.utils import wrappers
else:
    pettingzoo = require("pettingzoo", "pettingzoo")
    wrappers = require("pettingzoo.utils.wrappers", "pettingzoo")

__all__ = ["RecordParallel", "RecordTurns", "agent_schema", "joint_schema"]

_AGENT_FLAGS = ("active", "agent_terminated", "agent_truncated")


def joint_schema(
    env: Any,
    *,
    state: bool = False,
    extras: Mapping[str, Fields] | None = None,
    max_length: int | None = None,
    obs_info: Mapping[str, Fields] | None = None,
) -> Schema:
    """The schema in which a step holds every agent of a parallel env.

    `obs`, `action`, `reward` and the flags `active`, `agent_terminated` and `agent_truncated` each
    have a key for every agent. With `state`, `obs["state"]` is `env.state()`. `max_length` and
    `obs_info`, which goes into each agent's observation, are as in `Schema.from_env`.
    """
    agents = {str(agent): _agent_fields(env, agent, max_length) for agent in _agents(env)}
    obs = {key: _with_info(fields["obs"], obs_info) for key, fields in agents.items()}
    if state:
        if "state" in obs or not hasattr(env, "state_space"):
            raise SchemaError("state=True needs an env with a state_space, and no agent so named")
        obs["state"] = _space_fields(env.state_space, "obs/state", max_length)
    flags = dict.fromkeys(_AGENT_FLAGS, dict.fromkeys(agents, Field((), "bool")))
    action = {key: fields["action"] for key, fields in agents.items()}
    return Schema(obs, action, dict.fromkeys(agents, Field((), "float32")), _with(flags, extras))


def agent_schema(
    env: Any,
    agent: Any = None,
    *,
    extras: Mapping[str, Fields] | None = None,
    max_length: int | None = None,
    obs_info: Mapping[str, Fields] | None = None,
) -> Schema:
    """The schema in which a step is one agent's: that of `agent`, or the one that all share.

    The extra `agent` is the agent's place in `env.possible_agents`. `max_length` and `obs_info` are
    as in `Schema.from_env`.
    """
    agents = _agents(env)
    if agent is not None and agent not in agents:
        raise SchemaError(f"the env has no agent {agent!r}: choose among {agents}")
    first, *others = agents if agent is None else [agent]
    fields = _agent_fields(env, first, max_length)
    for other in others:
        if _agent_fields(env, other, max_length) != fields:
            raise SchemaError(
                f"{first!r} and {other!r} have different spaces: give each agent a buffer of its "
                "own, with agent_schema(env, agent)"
            )
    fields["obs"] = _with_info(fields["obs"], obs_info)
    return Schema(**fields, extras=_with({"agent": Field((), "int64")}, extras))


def _agents(env: Any) -> list[Any]:
    if not hasattr(env, "possible_agents"):
        raise SchemaError(
            f"{type(env).__name__} has no possible_agents: a buffer's layout is fixed, so it needs "
            "a PettingZoo env that names all of its agents"
        )
    return list(env.possible_agents)


def _agent_fields(env: Any, agent: Any, max_length: int | None) -> dict[str, Any]:
    return {
        "obs": _space_fields(env.observation_space(agent), "obs", max_length),
        "action": _space_fields(env.action_space(agent), "action", max_length),
    }


def _with(own: Mapping[str, Fields], extras: Mapping[str, Fields] | None) -> dict[str, Fields]:
    if clashes := sorted(own.keys() & (extras or {}).keys()):
        raise SchemaError(f"the wrapper writes {clashes} itself: give those extras other names")
    return {**own, **(extras or {})}


def _zeros(fields: Any) -> Any:
    if isinstance(fields, Field):
        shape = [axis or 0 for axis in fields.shape]
        return "" if fields.dtype.kind == "U" else np.zeros(shape, fields.dtype)
    return {key: _zeros(member) for key, member in fields.items()}


class _Readers:
    """Makes what reads the infos, from a wrapper's options."""

    def __init__(self, extras: Extras | None, defaults: Any, obs_info: Iterable[str]) -> None:
        self._extras, self._defaults, self._keys = extras, defaults, key_list(obs_info)

    def extras(self, schema: Schema, own: Any) -> ExtrasReader:
        """For a schema's extras, but for those that the wrapper writes."""
        defaults = other_defaults(self._defaults, self._keys)
        return ExtrasReader(schema.extras, self._extras, defaults, own)

    def obs(self, stored: Any, own: Any) -> InfoObs:
        return InfoObs(self._keys, stored, own, self._defaults)


class _ByAgent:
    """A lane for each agent, in which its steps look like those of a single-agent env."""

    def __init__(self, env: Any, buffers: Any, readers: _Readers, timeout: float | None):
        agents = _agents(env)
        if not isinstance(buffers, Mapping):
            buffers = dict.fromkeys(agents, buffers)
        if unknown := [agent for agent in buffers if agent not in agents]:
            raise SchemaError(f"the env has no agents {unknown}: choose among {agents}")
        buffers = {agent: opened(buffer, timeout) for agent, buffer in buffers.items()}
        users = Counter(map(_identity, buffers.values()))
        self.writers, self._extras, self._numbers, self._obs = {}, {}, {}, {}
        with contextlib.ExitStack() as claimed:
            for agent, buffer in buffers.items():
                schema, needed = buffer.schema, _agent_fields(env, agent, ANY_LENGTH)
                self._obs[agent] = readers.obs(schema.obs, needed["obs"])
                needed["obs"] = self._obs[agent].fields
                check_fit(schema, needed, "agent_schema(env, agent)")
                if (sharing := users[_identity(buffer)]) > buffer.lanes:
                    raise SchemaError(
                        f"{sharing} agents need a lane each, and their buffer has {buffer.lanes}: "
                        "create it with more lanes"
                    )
                self._extras[agent] = readers.extras(schema, own=["agent"])
                self._numbers[agent] = (
                    {"agent": agents.index(agent)} if "agent" in schema.extras else {}
                )
                self.writers[agent] = claimed.enter_context(buffer.writer(timeout=timeout))
            self.close = claimed.pop_all().close
        self._open: set[Any] = set()

    def restart(self) -> None:
        self._open.clear()

    def begin(self, agent: Any, obs: Any, info: Any) -> None:
        """Start the agent's episode, unless it has one or is not recorded."""
        if agent in self.writers and agent not in self._open and obs is not None:
            self.writers[agent].reset(self._obs[agent].joined(obs, info))
            self._open.add(agent)

    def write(self, agent: Any, action: Any, *outcome: Any) -> None:
        """Write what `action` led to: obs, reward, terminated, truncated and info."""
        if agent in self._open:
            # If this fails, the next observation starts another episode.
            self._open.remove(agent)
            ended = outcome[2] or outcome[3]
            extras = {**self._extras[agent].of_step(outcome[4], ended), **self._numbers[agent]}
            self.writers[agent].step(action, *self._obs[agent].outcome(*outcome), extras=extras)
            if not ended:
                self._open.add(agent)

    def reset(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any], agents: list[Any]) -> None:
        self.restart()
        for agent in agents:
            self.begin(agent, obs.get(agent), infos.get(agent))

    def step(self, acted: list[Any], actions: Any, result: Any, agents: list[Any]) -> None:
        obs, rewards, terminations, truncations, infos = result
        try:
            for agent in acted:
                if actions.get(agent) is None:
                    # An agent that made no move has no step, and its episode is cut.
                    self._open.discard(agent)
                elif agent in self._open:
                    outcome = rewards[agent], terminations[agent], truncations[agent]
                    self.write(agent, actions[agent], obs.get(agent), *outcome, infos.get(agent))
        except BaseException:
            # The other agents' steps are lost too.
            self.restart()
            raise
        for agent in agents:
            self.begin(agent, obs.get(agent), infos.get(agent))


def _identity(buffer: Any) -> Any:
    return id(buffer) if buffer.name is None else buffer.name


class _Jointly:
    """One lane, whose steps hold all agents. Those that are absent have zeros, or empty values."""

    def __init__(self, env: Any, buffer: Any, readers: _Readers, timeout: float | None):
        buffer = opened(buffer, timeout)
        self._env, self._keys = env, {agent: str(agent) for agent in _agents(env)}
        obs = buffer.schema.obs
        self._has_state = isinstance(obs, dict) and "state" in obs.keys() - self._keys.values()
        needed = joint_schema(env, state=self._has_state, max_length=ANY_LENGTH).fields
        self._obs = {
            agent: readers.obs(member(obs, key), needed["obs"][key])
            for agent, key in self._keys.items()
        }
        needed["obs"] |= {key: self._obs[agent].fields for agent, key in self._keys.items()}
        check_fit(buffer.schema, needed, "joint_schema(env), or give a dict of buffers by agent")
        self._absent = _zeros(needed)
        self._extras = readers.extras(buffer.schema, own=_AGENT_FLAGS)
        self._writer = buffer.writer(timeout=timeout)
        self._ended: dict[str, dict[Any, Any]] = {}
        self.writers = dict.fromkeys(self._keys, self._writer)
        self.close = self._writer.close

    def _filled(self, part: str, values: Mapping[Any, Any]) -> dict[str, Any]:
        # Some envs add entries that belong to no agent.
        given = {key: values.get(agent) for agent, key in self._keys.items()}
        given = {key: value for key, value in given.items() if value is not None}
        state = {"state": self._env.state()} if part == "obs" and self._has_state else {}
        return {**self._absent[part], **given, **state}

    def reset(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any], agents: list[Any]) -> None:
        self._ended = {"agent_terminated": {}, "agent_truncated": {}}
        self._writer._cut()
        self._writer.reset(self._filled("obs", self._joined(obs, infos, finals=())))

    def _joined(self, obs: Any, infos: Any, finals: Any) -> dict[Any, Any]:
        """The observations with their infos' values. `finals` has the agents with a final one."""
        return {
            agent: joiner.joined(obs.get(agent), infos.get(agent), ended=agent in finals)
            for agent, joiner in self._obs.items()
        }

    def step(self, acted: list[Any], actions: Any, result: Any, agents: list[Any]) -> None:
        try:
            self._write(acted, actions, result, agents)
        except BaseException:
            # The env has moved on, so its next step does not follow the last one written.
            self._writer._cut()
            raise

    def _write(self, acted: list[Any], actions: Any, result: Any, agents: list[Any]) -> None:
        obs, rewards, terminations, truncations, infos = result
        ended = [agent for agent in acted if terminations.get(agent) or truncations.get(agent)]
        finals = {agent: final_obs(infos.get(agent)) for agent in ended}
        finals = {agent: last for agent, last in finals.items() if last is not None}
        has_restarted = bool(agents and finals) and ended == acted
        is_over = has_restarted or not agents
        seen = self._joined(finals if has_restarted else {**obs, **finals}, infos, finals)
        unseen = [agent for agent in acted if seen.get(agent) is None]
        # Zeros stand in for a terminated agent's last observation, as no learner bootstraps there.
        is_unknown = is_over and (unseen == acted or not all(map(terminations.get, unseen)))
        is_unknown |= has_restarted and self._has_state
        infos = {**infos, **{agent: own_info(infos[agent]) for agent in ended if agent in infos}}
        moves = {agent: actions[agent] for agent in acted if actions.get(agent) is not None}
        # An agent's flags stay up once it has left, so that an n-step return's last step has them.
        self._ended["agent_terminated"].update(terminations)
        self._ended["agent_truncated"].update(truncations)
        flags = {"active": dict.fromkeys(moves, True), **self._ended}
        terminated = is_over and all(terminations.get(agent) for agent in acted)
        self._writer.step(
            self._filled("action", moves),
            None if is_unknown else self._filled("obs", seen),
            self._filled("reward", rewards),
            terminated,
            is_over and not terminated,
            extras={
                **self._extras.of_step(infos, ended=False),
                **{key: self._filled(key, flags[key]) for key in flags},
            },
        )
        if has_restarted:
            self.reset(obs, result[4], agents)


def _check_kind(env: Any, kind: type) -> None:
    if not isinstance(env, kind):
        raise SchemaError(
            f"{type(env).__name__} is no {kind.__name__}: wrap a parallel PettingZoo env in "
            "RecordParallel, and a turn-based (AEC) one in RecordTurns"
        )


class RecordParallel(wrappers.BaseParallelWrapper):  # type: ignore[misc]
    """Records a parallel env until `close`: jointly, or by agent if `buffer` is a dict.

    One Buffer or name, of `joint_schema`, gets every agent's part in each step of one lane. A dict
    gives the agents that it names a lane each, in buffers of `agent_schema`, which they may share.

    Further extras come from `extras(info)` or, without that function, from the same keys of `info`:
    the dict of all infos for a joint step, and otherwise the agent's own. `defaults` has the values
    to store for those that a step lacks. `obs_info` names the keys of each agent's info that are
    stored as part of its observation, as the schema has declared them.
    """

    def __init__(
        self,
        env: Any,
        buffer: BufferOrName | Mapping[Any, BufferOrName],
        *,
        extras: Extras | None = None,
        defaults: Mapping[str, Any] | None = None,
        obs_info: Iterable[str] = (),
        timeout: float | None = None,
    ) -> None:
        _check_kind(env, pettingzoo.ParallelEnv)
        super().__init__(env)
        kind = _ByAgent if isinstance(buffer, Mapping) else _Jointly
        self._recorder = kind(env, buffer, _Readers(extras, defaults, obs_info), timeout)

    @property
    def lanes(self) -> dict[Any, int]:
        """The lane of each agent that is recorded."""
        return {agent: writer.lane for agent, writer in self._recorder.writers.items()}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment, and start the episodes."""
        result = self.env.reset(seed=seed, options=options)
        self._recorder.reset(result[0], result[1], self.env.agents)
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        """Step the environment, and write the steps."""
        acted, chosen = list(self.env.agents), copied(actions)
        result = self.env.step(actions)
        if acted:
            self._recorder.step(acted, chosen, result, self.env.agents)
        return result

    def close(self) -> None:
        """Free the lanes, and close the environment."""
        self._recorder.close()
        self.env.close()


class RecordTurns(wrappers.BaseWrapper):  # type: ignore[misc]
    """Records a turn-based (AEC) env until `close`, with a lane for each player.

    A player's step runs from its move to its next turn, or to the end of the game: `next_obs` is
    what it sees then, and `reward` all that it got meanwhile. `buffer` is one Buffer or name of
    `agent_schema`, or a dict of them for the players to record. The options are `RecordParallel`'s.
    """

    def __init__(
        self,
        env: Any,
        buffer: BufferOrName | Mapping[Any, BufferOrName],
        *,
        extras: Extras | None = None,
        defaults: Mapping[str, Any] | None = None,
        obs_info: Iterable[str] = (),
        timeout: float | None = None,
    ) -> None:
        _check_kind(env, pettingzoo.AECEnv)
        super().__init__(env)
        self._recorder = _ByAgent(env, buffer, _Readers(extras, defaults, obs_info), timeout)
        # The moves whose outcome is yet to come.
        self._moves: dict[Any, Any] = {}

    @property
    def lanes(self) -> dict[Any, int]:
        """The lane of each player that is recorded."""
        return {agent: writer.lane for agent, writer in self._recorder.writers.items()}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Reset the environment. Moves whose outcome never came are dropped."""
        self._play_out()
        self.env.reset(seed=seed, options=options)
        self._recorder.restart()
        self._settle()

    def step(self, action: Any) -> None:
        """Make a move, and write the steps whose outcome is now known."""
        agent = self.env.agent_selection
        is_move = agent in self.env.agents and not self._is_over(agent)
        # The env or the caller may change the action before this player's next turn.
        move = copied(action)
        self.env.step(action)
        if is_move and agent in self._recorder.writers:
            self._moves[agent] = move
        self._settle()

    def close(self) -> None:
        """Free the lanes, and close the environment."""
        with contextlib.closing(self.env), contextlib.closing(self._recorder):
            self._play_out()

    def _is_over(self, agent: Any) -> bool:
        return bool(self.env.terminations[agent] or self.env.truncations[agent])

    def _settle(self) -> None:
        """Record what the player whose turn has come is about to learn."""
        agent = self.env.agent_selection
        if agent in self.env.agents and agent in self._recorder.writers:
            obs, *outcome = self.env.last()
            if agent in self._moves:
                self._recorder.write(agent, self._moves.pop(agent), obs, *outcome)
            if not self._is_over(agent):
                self._recorder.begin(agent, obs, outcome[3])

    def _play_out(self) -> None:
        """Take the empty last turns, which many loops skip. Only in them do players see the end."""
        for _ in self.env.possible_agents:
            if self._moves and self.env.agents and self._is_over(self.env.agent_selection):
                self.step(None)
        self._moves.clear()
