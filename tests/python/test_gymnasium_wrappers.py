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


class Counter(gym.Env):
    """Counts on for ever. Its infos have what real ones do, and it spoils the action."""

    observation_space, action_space = gym.spaces.Discrete(10**6), gym.spaces.Box(0, 99, (1,))

    def __init__(self, seed):
        self.rng, self.count, self.rows = np.random.default_rng(seed), 1000 * seed, []

    def reset(self, *, seed=None, options=None):
        self.count += 1
        return self.count, {"at": -1, "won": np.True_} if self.rng.random() < 0.5 else {}

    def step(self, action):
        self.count += 1
        ended, odd = bool(self.rng.random() < 0.4), np.bool_(self.count % 2)
        cost = {"torque": np.full(2, self.count, np.float32), "unwanted": "text"}
        info = {"at": self.count, "cost": cost, "word": "odd" if odd else "even"}
        row = {"action": action.copy(), "next_obs": self.count, "at": self.count}
        row |= {"cost": {"torque": cost["torque"]}, "word": info["word"].encode()}
        self.rows.append(row | {"won": ended and odd})
        action *= 0
        return self.count, 0.0, ended, False, info | ({"won": odd} if ended else {})


INFO_FIELDS = {
    "at": sr.Field((), "int64"),
    "cost": {"torque": sr.Field(2, "float32")},
    "word": sr.Field((), "S4"),
    "won": sr.Field((), "bool"),
}


def assert_has_rows(buffer, lane, env):
    steps, expected = buffer.read(lane), sr.Batch(env.rows)
    assert_same({key: steps[key] for key in env.rows[0]}, expected)


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_each_step_gets_its_own_action_and_info(mode, count, as_list):
    inner = [Counter(seed) for seed in range(count)]
    envs = gym.vector.SyncVectorEnv([lambda env=env: env for env in inner], autoreset_mode=mode)
    buffer = fitting(envs, count, extras=INFO_FIELDS)
    envs = gym.wrappers.vector.DictInfoToList(envs) if as_list else envs
    envs = RecordVector(envs, buffer, defaults={"won": False})
    envs.reset()
    for time in range(60):
        ended = envs.step(np.full((count, 1), time, np.float32))[2]
        if mode == gym.vector.AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    for lane, env in zip(envs.lanes, inner, strict=True):
        assert_has_rows(buffer, lane, env)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_function_for_extras_sees_the_info_of_the_step(mode):
    envs = gym.vector.SyncVectorEnv([lambda: Counter(1), lambda: Counter(2)], autoreset_mode=mode)
    buffer = fitting(envs, 2, extras={"twice": sr.Field((), "int64")})
    envs = RecordVector(envs, buffer, extras=lambda info: {"twice": 2 * info["at"]})
    envs.reset()
    for _ in range(60):
        envs.step(np.ones((2, 1), np.float32))
    assert np.array_equal(buffer.read().twice, 2 * buffer.read().next_obs)


class ResetsItself(gym.Wrapper):
    """As the autoreset wrapper did before Gymnasium 1.0."""

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated:
            final = {"final_observation": obs, "final_info": info}
            obs, info = self.env.reset()
            info |= final
        return obs, reward, terminated, truncated, info


def test_a_single_env_may_reset_itself_within_a_step():
    inner = Counter(1)
    buffer = fitting(inner, extras=INFO_FIELDS)
    env = Record(ResetsItself(inner), buffer, defaults={"won": False})
    env.reset()
    for time in range(30):
        env.step(np.full(1, time, np.float32))
    assert_has_rows(buffer, 0, inner)
    assert np.array_equal(buffer.read().obs + 1, buffer.read().next_obs)


def test_no_value_is_made_up_for_an_env_that_gave_none():
    envs = gym.vector.SyncVectorEnv([lambda: Counter(1), lambda: Counter(2)])
    buffer = fitting(envs, 2, extras={"won": sr.Field((), "bool")})
    envs = RecordVector(envs, buffer)
    envs.reset()
    with pytest.raises(sr.SchemaError, match=r"'won' is missing.*defaults="):
        for _ in range(9):
            envs.step(np.ones((2, 1), np.float32))
    assert buffer.read().terminated.all()
    for defaults in {"lost": 0}, {"won": 7}, {"won": [True, False]}:
        with pytest.raises(sr.SchemaError, match="default"):
            Record(Counter(0), buffer, defaults=defaults)


def test_a_step_that_the_function_for_extras_loses_cuts_the_episode():
    buffer = fitting(cartpole(), extras={"share": sr.Field((), "float32")})
    divisors = iter([1, 0, 1])
    env = Record(cartpole(), buffer, extras=lambda info: {"share": 1 / next(divisors)})
    env.reset(seed=0)
    env.step(0)
    for error in ZeroDivisionError, sr.EpisodeError:
        with pytest.raises(error):
            env.step(0)
    assert len(buffer) == 1


def test_a_recording_env_is_made_again_from_its_spec():
    buffer = fitting(cartpole(), 2)
    with Record(cartpole(), buffer, lane=0, timeout=0) as first, gym.make(first.spec) as second:
        expected = play(second, 0, [0, 1])
    assert_holds(buffer, 1, expected)
