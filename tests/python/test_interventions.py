"""The wrappers with a person in the loop, and with keys of the info in the observation."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import stepring as sr
from stepring.gymnasium import Record, RecordVector

MASK = {"action_mask": sr.Field(6, "int8")}


class Operator(gym.Wrapper):
    """Now and then takes another action than the one given, and tells the reward which it took."""

    def step(self, action):
        intervenes = self.np_random.random() < 0.4
        action = (action + 1) % 4 if intervenes else action
        obs, _, terminated, truncated, info = self.env.step(action)
        extra = {"intervene_action": action} if intervenes else {}
        return obs, float(action), terminated, truncated, info | extra


def taxi():
    return Operator(gym.make("Taxi", max_episode_steps=5))


def check(buffer):
    steps, mask_of = buffer.read(), taxi().unwrapped.action_mask
    assert steps.truncated.sum() > 3 and steps.has_next.all()
    for obs in (steps.obs, steps.next_obs):
        np.testing.assert_array_equal(obs.action_mask, [mask_of(it) for it in obs.observation])
    np.testing.assert_array_equal(steps.action, steps.reward)
    assert set(steps.action) == {0, 1}


@pytest.mark.parametrize("autoresets", [False, True])
def test_one_env(autoresets):
    buffer = sr.create(None, sr.Schema.from_env(taxi(), obs_info=MASK), 200)
    inner = gym.wrappers.Autoreset(taxi()) if autoresets else taxi()
    env = Record(inner, buffer, obs_info=MASK, action_key="intervene_action")
    assert np.isscalar(env.reset(seed=0)[0])
    for _ in range(43):
        if any(env.step(0)[2:4]) and not autoresets:
            env.reset()
    env.end(terminated=True)
    check(buffer)
    assert buffer.read().terminated.nonzero()[0].tolist() == [len(buffer) - 1]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("as_list", [False, True])
def test_many_envs(mode, as_list):
    envs = SyncVectorEnv([taxi] * 3, autoreset_mode=mode)
    buffer = sr.create(None, sr.Schema.from_env(envs, obs_info=MASK), 600, lanes=3)
    envs = DictInfoToList(envs) if as_list else envs
    envs = RecordVector(envs, buffer, obs_info="action_mask", action_key="intervene_action")
    envs.reset(seed=0)
    for time in range(40):
        ended = np.logical_or(*envs.step(np.zeros(3, int))[2:4])
        if time == 1:
            envs.end(envs=[1])
            envs.reset(options={"reset_mask": np.array([False, True, False])})
        if mode == AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    check(buffer)


def test_a_nested_observation_gets_the_key_beside_its_own():
    env = gym.make("Blackjack-v1")
    buffer = sr.create(None, sr.Schema.from_env(env, obs_info={"hint": sr.Field((), "int8")}), 9)
    env = Record(env, buffer, obs_info=["hint"], defaults={"hint": 7})
    obs, _ = env.reset(seed=0)
    env.step(0)
    assert [int(it[0]) for _, it in buffer.read().obs.items()] == [*obs, 7]


def test_what_does_not_fit_is_named():
    plain, masked = (
        sr.create(None, sr.Schema.from_env(taxi(), obs_info=it), 9) for it in ({}, MASK)
    )
    with pytest.raises(sr.SchemaError, match="obs_info has 'action_mask'"):
        Record(taxi(), plain, obs_info=MASK)
    with pytest.raises(sr.SchemaError, match="same obs_info"):
        Record(taxi(), masked)
    with pytest.raises(sr.SchemaError, match="'action_mask' is missing"):
        Record(gym.make("FrozenLake-v1"), masked, obs_info=MASK).reset()
    with pytest.raises(sr.SchemaError, match="already"):
        sr.Schema.from_env(taxi(), obs_info={"observation": sr.Field((), "int8")})
