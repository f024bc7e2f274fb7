"""What comes out obeys CartPole's physics, and equals the stacks that Atari wrappers returned."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import stepring as sr


@pytest.fixture
def ale_py():
    return pytest.importorskip("ale_py")


def play(env, writer, steps):
    """Random play. Returns the observations around each step, by its id."""
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    writer.reset(obs)
    seen = {}
    for _ in range(steps):
        action = env.action_space.sample()
        next_obs, _, terminated, truncated, _ = outcome = env.step(action)
        seen[writer.step(action, *outcome)] = np.copy(obs), np.copy(next_obs)
        obs = next_obs
        if terminated or truncated:
            obs, _ = env.reset()
            writer.reset(obs)
    return seen


@pytest.fixture
def cartpole():
    env = gym.make("CartPole-v1", max_episode_steps=25)
    buffer = sr.create(None, sr.Schema.from_env(env), 600, lanes=2)
    with buffer.writer() as first, buffer.writer() as second:
        play(env, second, 100)
        play(env, first, 1000)
    return buffer


def simulate(obs, action):
    env = gym.envs.classic_control.CartPoleEnv()
    env.state = obs.astype(np.float64)
    next_obs, _, terminated, _, _ = env.step(int(action))
    return next_obs, terminated


def assert_physical(steps):
    for step in steps:
        next_obs, terminated = simulate(step.obs, step.action)
        assert np.abs(step.next_obs - next_obs).max() < 1e-5
        assert step.terminated == terminated


@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized()])
def test_transitions_obey_cartpoles_physics(cartpole, order):
    batch = cartpole.sampler(order=order, seed=0).sample(400)
    assert batch.terminated.any() and batch.truncated.any()
    assert_physical(batch)


@pytest.mark.parametrize("unit", [sr.Sequences(6, burn_in=2, pad=True), sr.Episodes()])
def test_sequences_are_unbroken_trajectories(cartpole, unit):
    for item in cartpole.sampler(unit, seed=0).sample(20):
        steps = item[item.mask]
        assert_physical(steps)
        assert (steps.obs[1:] == steps.next_obs[:-1]).all()


def assert_stacks(buffer, seen):
    steps = buffer.read()
    assert steps.truncated.any() and len(steps) < len(seen)
    assert len({frames.tobytes() for frames in steps.obs}) > len(steps) / 2
    with buffer.sampler(seed=0).lease(40) as lease:
        for step in [*steps, *buffer.sample(40), *lease]:
            obs, next_obs = seen[int(step.id)]
            assert np.array_equal(step.obs, obs) and np.array_equal(step.next_obs, next_obs)


@pytest.mark.parametrize(
    ("padding", "pad"), [("reset", "repeat"), ("zero", "zero"), ("zero", "repeat")]
)
def test_atari_stacks_come_back_as_the_wrappers_returned_them(ale_py, padding, pad):
    gym.register_envs(ale_py)
    game = AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    env = FrameStackObservation(gym.wrappers.TimeLimit(game, 35), 4, padding_type=padding)
    schema = sr.Schema.from_env(env, stack=4, pad=pad)
    assert schema.obs == sr.Field((84, 84), "uint8", stack=4, pad=pad)
    buffer = sr.create(None, schema, 90)
    assert_stacks(buffer, play(env, buffer.writer(), 180))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_stacks_of_ales_own_vector_env(ale_py, mode):
    envs = ale_py.AtariVectorEnv("pong", 2, max_num_frames_per_episode=160, autoreset_mode=mode)
    envs.action_space.seed(0)
    buffer = sr.create(None, sr.Schema.from_env(envs, stack=4, pad="zero"), 160, lanes=2)
    obs, seen = envs.reset(seed=0)[0].copy(), {}
    with buffer.vector_writer(envs) as writer:
        writer.reset(obs)
        for _ in range(120):
            action = envs.action_space.sample()
            next_obs, _, terminated, truncated, info = outcome = envs.step(action)
            for env, id in enumerate(writer.step(action, *outcome)):
                replaced = mode == "SameStep" and (terminated[env] or truncated[env])
                seen[id] = obs[env], (info["final_obs"] if replaced else next_obs)[env].copy()
            obs = next_obs.copy()
    assert_stacks(buffer, seen)
