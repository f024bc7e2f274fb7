import numpy as np
import pytest
from gymnasium.spaces import Box
from mpe2.simple_speaker_listener import simple_speaker_listener
from mpe2.simple_spread import simple_spread
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from pettingzoo.utils import ParallelEnv, parallel_to_aec

import stepring as sr
from stepring.pettingzoo import RecordParallel, RecordTurns, agent_schema, joint_schema

assert_equal = np.testing.assert_array_equal


class Relay(ParallelEnv):
    """`a` is terminated at time 2, when `c` joins. `b` and `c` end at time 4, in the given way."""

    def __init__(self, truncates):
        self.metadata, self.render_mode = {"name": "relay"}, None
        self.possible_agents, self.truncates = ["a", "b", "c"], truncates

    def observation_space(self, agent):
        return rps.raw_env().observation_space("player_0")

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        present = self.agents + ["c"] * (self.time == 2)
        truncated = dict.fromkeys(present, self.time == 4 and self.truncates)
        ends = {agent: self.time == (2 if agent == "a" else 4) for agent in present}
        terminated = {agent: ends[agent] and not truncated[agent] for agent in present}
        self.agents = [agent for agent in present if not ends[agent]]
        obs, rewards = dict.fromkeys(present, self.time), dict.fromkeys(present, 10 * self.time)
        return obs, rewards, terminated, truncated, {agent: {"t": self.time} for agent in present}


def play_parallel(env, episodes=3):
    """Each agent's steps, as the loop sees them."""
    seen = {agent: [] for agent in env.possible_agents}
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        while env.agents:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            next_obs, rewards, terminations, truncations, _ = env.step(actions)
            for agent, action in actions.items():
                outcome = rewards[agent], next_obs[agent], terminations[agent], truncations[agent]
                seen[agent].append(step(obs[agent], action, *outcome))
            obs = next_obs
    return {agent: sr.Batch(steps) for agent, steps in seen.items()}


def step(obs, action, reward, next_obs, terminated, truncated):
    flags = {"terminated": terminated, "truncated": truncated}
    return {
        "obs": obs,
        "action": action,
        "reward": np.float32(reward),
        "next_obs": next_obs,
        **flags,
    }


def assert_holds(steps, expected):
    for key, value in expected.items():
        (assert_holds if isinstance(value, sr.Batch) else assert_equal)(steps[key], value)


@pytest.mark.parametrize(
    "make",
    [simple_speaker_listener.parallel_env, rps.parallel_env, lambda: Relay(truncates=True)],
)
def test_a_parallel_env_is_recorded_jointly_and_by_agent(make):
    env = make()
    joint = sr.create(None, joint_schema(env), 1000)
    own = {agent: sr.create(None, agent_schema(env, agent), 1000) for agent in env.possible_agents}
    seen = play_parallel(RecordParallel(RecordParallel(env, joint), own))
    steps = joint.read()
    assert (steps.truncated.sum(), steps.terminated.sum()) == (3, 0)
    for number, (agent, expected) in enumerate(seen.items()):
        assert_holds(own[agent].read(), expected)
        assert (own[agent].read().agent == number).all()
        acted = steps[steps.active[agent]]
        part = {key: acted[key][agent] for key in ("obs", "action", "reward", "next_obs")}
        flags = {key: acted[f"agent_{key}"][agent] for key in ("terminated", "truncated")}
        assert_holds({**part, **flags}, expected)


def test_agents_that_leave_and_join():
    buffer = sr.create(None, joint_schema(Relay(False)), 100)
    play_parallel(RecordParallel(Relay(False), buffer), 2)
    steps = buffer.read()
    assert_equal(steps.terminated, [0, 0, 0, 1] * 2)
    assert_equal(steps.active.a, [1, 1, 0, 0] * 2)
    assert_equal(steps.active.c, [0, 0, 1, 1] * 2)
    assert_equal(steps.next_obs.a, [1, 2, 0, 0] * 2)
    unit = sr.Transitions(3, 1.0, from_last=["agent_terminated"])
    item = buffer.sampler(unit, sr.Fifo()).sample(1)[0]
    assert (item.reward.a, item.reward.b) == (30, 60)
    assert (item.agent_terminated.a, item.agent_terminated.b) == (True, False)


def test_the_global_state_and_extras():
    env = simple_spread.parallel_env()
    buffer = sr.create(None, joint_schema(env, state=True, extras={"v": sr.Field((), "int8")}), 99)
    play_parallel(RecordParallel(env, buffer, extras=lambda infos: {"v": len(infos)}), 1)
    steps = buffer.read()
    assert (steps.v == 3).all()
    for obs in steps.obs, steps.next_obs:
        assert_equal(obs.state, np.hstack([obs[agent] for agent in env.possible_agents]))

    shared = sr.create(None, agent_schema(Relay(False), extras={"t": sr.Field((), "int8")}), 99, 2)
    env = RecordParallel(Relay(False), {"a": shared, "c": shared})
    play_parallel(env, 1)
    assert {agent: shared.read(lane).t.tolist() for agent, lane in env.lanes.items()} == {
        "a": [1, 2],
        "c": [3, 4],
    }


def play_turns(env, games=20):
    seen, rng = {agent: [] for agent in env.possible_agents}, np.random.default_rng(0)
    for seed in range(games):
        env.reset(seed=seed)
        moves = {}
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            if agent in moves:
                seen[agent].append(step(*moves[agent], reward, obs, terminated, truncated))
            legal = np.flatnonzero(obs["action_mask"]) if isinstance(obs, dict) else [0, 1, 2]
            moves[agent] = obs, None if terminated or truncated else rng.choice(legal)
            env.step(moves[agent][1])
    return {agent: sr.Batch(steps) for agent, steps in seen.items()}


@pytest.mark.parametrize(
    "make",
    [tictactoe.env, rps.env, simple_spread.env, lambda: parallel_to_aec(Relay(False))],
)
def test_a_players_reward_and_successor_come_at_its_next_turn(make):
    env = make()
    buffer = sr.create(None, agent_schema(env), 3000, 3)
    env = RecordTurns(env, buffer)
    for agent, expected in play_turns(env).items():
        assert_holds(buffer.read(env.lanes[agent]), expected)
        assert (expected.terminated | expected.truncated).sum() == 20
    env.close()
    assert all(lane["writer_pid"] is None for lane in buffer.stats()["lanes"])


def test_the_loser_learns_of_it_though_the_loop_leaves_at_once():
    buffer = sr.create(None, agent_schema(tictactoe.env()), 100, 2)
    env, move = RecordTurns(tictactoe.env(), buffer), np.zeros((), np.int64)
    # A game that is given up, one that is won, and one that ends in an illegal move.
    for game in [8, 7, 6], [0, 3, 1, 4, 2], [0, 0]:
        env.reset()
        for move[...] in game:
            env.step(move)
    env.close()
    first, second = buffer.read().group_by("agent").values()
    assert (first.action.tolist(), first.reward.tolist()) == ([8, 0, 1, 2, 0], [0, 0, 0, 1, 0])
    assert (second.action.tolist(), second.reward.tolist()) == ([7, 3, 4, 0], [0, 0, -1, -1])
    assert_equal(second.terminated, [0, 0, 1, 1])
    assert_equal(second.step, [0, 0, 1, 0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_wrapped_envs_pass_pettingzoos_own_checks():
    env = tictactoe.env()
    turns = sr.create(None, agent_schema(env), 1000, 2)
    api_test(RecordTurns(env, turns), num_cycles=30)
    env = simple_spread.parallel_env()
    joint = sr.create(None, joint_schema(env), 1000)
    parallel_api_test(RecordParallel(env, joint), num_cycles=30)
    assert len(turns) > 0 and len(joint) > 0


def test_what_does_not_fit_is_refused_at_construction():
    turns, parallel = rps.env(), rps.parallel_env()
    narrow = sr.create(None, agent_schema(turns), 100)
    for make, cause in [
        (lambda: agent_schema(simple_speaker_listener.env()), "different spaces"),
        (lambda: agent_schema(turns, "nobody"), "nobody"),
        (lambda: agent_schema(turns, extras={"agent": sr.Field((), "int8")}), "other names"),
        (lambda: joint_schema(parallel, state=True), "state_space"),
        (lambda: joint_schema(generated_agents_parallel_v0.parallel_env()), "possible_agents"),
        (lambda: RecordTurns(parallel, narrow), "RecordParallel"),
        (lambda: RecordParallel(turns, narrow), "RecordTurns"),
        (lambda: RecordParallel(parallel, narrow), "joint_schema"),
        (lambda: RecordTurns(tictactoe.env(), narrow), "obs/action_mask"),
        (lambda: RecordTurns(turns, {"nobody": narrow}), "nobody"),
        (lambda: RecordTurns(turns, narrow), "a lane each"),
    ]:
        with pytest.raises(sr.SchemaError, match=cause):
            make()
    assert narrow.stats()["lanes"][0]["writer_pid"] is None


class Careless(Relay):
    """Empties the dict of actions, and shows nothing to an agent that has ended."""

    def step(self, actions):
        obs, *rest, infos = super().step(actions)
        actions.clear()
        infos = {agent: info if self.time % 2 else {} for agent, info in infos.items()}
        return {agent: obs[agent] for agent in self.agents}, *rest, infos


def play_ones(env):
    env.reset()
    while env.agents:
        env.step(dict.fromkeys(env.agents, 1))


def test_an_agents_last_step_is_kept_without_its_observation():
    env = Careless(truncates=True)
    buffer = sr.create(None, agent_schema(env, extras={"t": sr.Field((), "int8")}), 99, 3)
    env = RecordParallel(env, dict.fromkeys("abc", buffer), defaults={"t": -1})
    play_ones(env)
    steps = buffer.read(env.lanes["b"])
    assert steps.has_next.tolist() == [True, True, True, False]
    assert (steps.action.tolist(), steps.t.tolist()) == ([1] * 4, [1, -1, 3, -1])


def test_a_joint_step_is_kept_without_its_observations():
    buffer = sr.create(None, joint_schema(Careless(True)), 99)
    play_ones(RecordParallel(Careless(True), buffer))
    steps = buffer.read()
    assert steps.has_next.tolist() == [True, True, True, False]
    assert steps.action.b.tolist() == [1] * 4 and steps.truncated[-1]


class ResetsItself(Relay):
    def step(self, actions):
        obs, *rest, infos = super().step(actions)
        if not self.agents:
            infos = {agent: {"terminal_observation": obs[agent]} for agent in obs}
            obs = self.reset()[0]
        return obs, *rest, infos


@pytest.mark.parametrize("jointly", [True, False])
def test_an_env_that_resets_itself_has_its_final_observations_in_the_infos(jointly):
    env = ResetsItself(truncates=True)
    buffer = sr.create(None, (joint_schema if jointly else agent_schema)(env), 99)
    env = RecordParallel(env, buffer if jointly else {"b": buffer})
    env.reset()
    for _ in range(6):
        env.step(dict.fromkeys(env.agents, 1))
    steps = buffer.read()
    assert steps["next_obs/b" if jointly else "next_obs"].tolist() == [1, 2, 3, 4, 1, 2]
    assert steps.step.tolist() == [0, 1, 2, 3, 0, 1]


class Stacks(Relay):
    """Each agent sees the last two times, joined in one row."""

    def observation_space(self, agent):
        return Box(0, 9, (1, 2), np.int64)

    def reset(self, seed=None, options=None):
        obs, infos = super().reset()
        return {agent: np.zeros((1, 2), int) for agent in obs}, infos

    def step(self, actions):
        obs, *outcome = super().step(actions)
        return {agent: np.array([[time - 1, time]]) for agent, time in obs.items()}, *outcome


@pytest.mark.parametrize("way", ["jointly", "by agent", "turns"])
def test_joined_stacks_are_recorded(way):
    env, frames = Stacks(False), sr.Field((1, 1), "int64", stack=2, join_axis=1)
    if way == "jointly":
        plain = joint_schema(env)
        obs = plain.obs | {"a": frames}
    else:
        plain, obs = agent_schema(env), frames
    buffer = sr.create(None, sr.Schema(obs, plain.action, plain.reward, plain.extras), 20)
    if way == "turns":
        env = RecordTurns(parallel_to_aec(env), {"a": buffer})
        moves = [0, 0]
    else:
        env = RecordParallel(env, buffer if way == "jointly" else {"a": buffer})
        moves = [{"a": 0, "b": 0}]
    env.reset()
    for move in moves:
        env.step(move)
    assert buffer.read()["next_obs/a" if way == "jointly" else "next_obs"].tolist() == [[[0, 1]]]
