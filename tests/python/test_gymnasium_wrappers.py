import functools

import gymnasium as gym
import numpy as np
import pytest

import stepring as sr
from notation import assert_same, table
from stepring.gymnasium import Record, RecordVector

cartpole = functools.partial(gym.make, "CartPole-v1", max_episode_steps=15)


def fitting(env, lanes=1, name=None, **options):
    return sr.create(name, sr.Schema.from_env(env, **options), 1000 * lanes, lanes)


def play(env, seed, actions):
    """The steps of a plain loop, as a buffer should give them."""
    steps, (obs, _) = [], env.reset(seed=seed)
    for action in actions:
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": np.float32(reward), "next_obs": next_obs}
        steps.append({**step, "terminated": terminated, "truncated": truncated})
        obs = env.reset()[0] if terminated or truncated else next_obs
    return sr.Batch(steps)


def assert_holds(buffer, lane, expected):
    steps = buffer.read(lane)
    assert_same({key: steps[key] for key in expected.keys()}, expected)  # noqa: SIM118


@pytest.mark.parametrize("stack", [None, 3])
def test_a_single_env_is_recorded_as_the_loop_sees_it(stack):
    env = gym.wrappers.FrameStackObservation(cartpole(), stack) if stack else cartpole()
    buffer = fitting(env, 2, "steps", stack=stack)
    env = Record(env, "steps", lane=1)
    expected = play(env, 0, np.random.default_rng(0).integers(2, size=200))
    assert expected.terminated.any() and expected.truncated.any()
    assert_holds(buffer, env.lane, expected)
    env.close()
    assert buffer.writer(1, timeout=0).lane == 1


def test_the_step_of_an_autoreset_only_starts_an_episode():
    buffer = fitting(cartpole())
    env = Record(gym.wrappers.Autoreset(cartpole()), buffer)
    env.reset(seed=0)
    for _ in range(100):
        env.step(1)
    assert 80 < len(buffer) < 95
    assert_holds(buffer, 0, play(cartpole(), 0, np.ones(len(buffer), np.int64)))


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_each_env_of_a_vector_is_recorded_as_if_alone(kind, mode):
    envs = kind([cartpole] * 3, autoreset_mode=mode)
    buffer = fitting(envs, 3)
    envs = RecordVector(envs, buffer)
    envs.reset(seed=5)
    for actions in np.random.default_rng(0).integers(2, size=(100, 3)):
        _, _, terminated, truncated, _ = envs.step(actions)
        if mode == gym.vector.AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    lanes = envs.lanes
    envs.close()
    for env, lane in enumerate(lanes):
        actions = buffer.read(lane).action
        assert len(actions) > 85
        assert_holds(buffer, lane, play(cartpole(), 5 + env, actions))
    assert buffer.vector_writer(envs, timeout=0).lanes == lanes


def test_extras_come_from_the_info_or_from_a_function():
    env = gym.make("FrozenLake-v1")
    buffer = fitting(env, 2, extras={"prob": sr.Field((), "float32")})
    play(Record(env, buffer, lane=0), 0, [0])
    play(Record(env, buffer, lane=1, extras=lambda info: {"prob": 3 * info["prob"]}), 0, [0])
    np.testing.assert_allclose(buffer.read().prob, [1 / 3, 1], rtol=1e-6)


def test_what_does_not_fit_is_refused_at_construction():
    single, vector = cartpole(), gym.make_vec("CartPole-v1", 2)
    for wrapper, env, buffer, cause in [
        (Record, vector, fitting(single), "RecordVector"),
        (RecordVector, single, fitting(single), "Record"),
        (Record, single, table(), "table"),
        (Record, single, fitting(gym.make("Pendulum-v1")), "'obs'"),
        (Record, gym.make("Blackjack-v1"), fitting(single), "'obs/0' is missing"),
    ]:
        with pytest.raises(sr.SchemaError, match=cause):
            wrapper(env, buffer)
    with pytest.raises(sr.SchemaError, match="function"):
        Record(single, fitting(single), extras={"version": 1})
