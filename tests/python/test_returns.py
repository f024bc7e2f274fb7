import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepring as sr
from notation import every, filled, scalar_schema, write


def value(obs):
    return np.sin(obs)


def by_definition(steps, gamma, lam):
    """The advantage and the bootstrapped return of the first of an episode's `steps`."""
    later = np.where(steps.terminated, 0, value(steps.next_obs))
    deltas = steps.reward + gamma * later - value(steps.obs)
    ahead = np.arange(len(steps))
    return deltas @ (gamma * lam) ** ahead, steps.reward @ gamma**ahead + gamma ** len(
        steps
    ) * later[-1]


def test_the_worked_example():
    steps = {"reward": [1] * 8, "terminated": np.arange(8) == 2, "truncated": np.arange(8) == 5}
    values = 10 * np.arange(8)
    advantages, returns = sr.gae(steps, values, values + 10, gamma=0.5, lam=0.5)
    assert returns.tolist() == [5.0625, 6.25, 1, 16.3125, 21.25, 31, 28.75, 41]
    assert (advantages == returns - values).all()
    assert returns.dtype == np.float32
    assert sr.discounted_returns(steps, gamma=0.5).tolist() == [1.75, 1.5, 1] * 2 + [1.5, 1]


EPISODES = st.lists(st.tuples(st.integers(1, 6), st.sampled_from(["T", "X", ""])), max_size=5)
UNITS = [
    None,
    sr.Episodes(),
    sr.Sequences(4, burn_in=2, pad=True),
    sr.Sequences(5, cross_episodes=True),
]


@pytest.mark.filterwarnings("ignore:.*never written")
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(EPISODES, min_size=1, max_size=3), st.integers(6, 20), st.sampled_from(UNITS))
def test_any_batch_agrees_with_the_definition(lanes, rows, unit):
    buffer = sr.create(None, scalar_schema(), rows * len(lanes), len(lanes))
    for lane, episodes in enumerate(lanes):
        texts = [" ".join(map(str, range(lane, lane + steps + 1))) + end for steps, end in episodes]
        write(buffer.writer(lane), *texts)
    try:
        batch = buffer.read() if unit is None else every(buffer, unit)
    except sr.NotEnoughData:
        return
    # Whatever a network says of padding, or of what follows termination, must not matter.
    values = np.where(batch.id < 0, np.nan, value(batch.obs))
    next_values = np.where((batch.id < 0) | batch.terminated, np.nan, value(batch.next_obs))
    advantages, targets = sr.gae(batch, values, next_values, gamma=0.9, lam=0.7)
    returns = sr.discounted_returns(batch, gamma=0.9, next_values=next_values)

    expected = np.zeros((2, *batch.id.shape))
    for *item, t in np.argwhere(batch.id >= 0):
        ids = batch.id[(*item, slice(t, None))]
        later = buffer.get(ids[ids >= 0])
        own = later[(later.lane == later.lane[0]) & (later.episode == later.episode[0])]
        expected[(slice(None), *item, t)] = by_definition(own, 0.9, 0.7)
    np.testing.assert_allclose([advantages, returns], expected, atol=1e-9)
    np.testing.assert_allclose(targets, expected[0] + np.nan_to_num(values), atol=1e-9)


def test_a_seam_is_seen_where_episode_and_step_run_on():
    buffer = sr.create(None, scalar_schema(), 6, lanes=2)
    write(buffer.writer(0), "0 1")
    write(buffer.writer(1), "0 1 2 3")
    steps = buffer.read()
    assert (steps.episode.tolist(), steps.step.tolist()) == ([0, 0, 0], [0, 1, 2])
    assert sr.discounted_returns(steps, gamma=1).tolist() == [1, 5, 3]


def test_a_step_without_a_successor_has_no_advantage():
    steps = filled("0 1 2")[0].read()
    steps.has_next[-1] = False
    advantages, returns = sr.gae(steps, [1, 4], [4, np.nan], gamma=0.5, lam=1)
    assert (advantages.tolist(), returns.tolist()) == ([2, 0], [3, 4])
    assert sr.discounted_returns(steps, gamma=0.5, next_values=[4, np.nan]).tolist() == [2, 2]


def test_vector_rewards_and_a_trailing_axis():
    steps = filled("0 1 2X", "5 6T")[0].read()
    single = sr.gae(steps, steps.obs[:, None], steps.next_obs[:, None], gamma=0.9, lam=0.8)[0]
    steps.reward, values, next_values = (
        np.outer(steps[key], [1, -2]) for key in ("reward", "obs", "next_obs")
    )
    both = sr.gae(steps, values, next_values, gamma=0.9, lam=0.8)[0]
    np.testing.assert_allclose(both, np.outer(single, [1, -2]), rtol=1e-6)


@pytest.mark.parametrize("reward_axes", [(), (1,)])
def test_a_teams_reward_goes_to_each_agents_value(reward_axes):
    steps = every(filled("0 1 2X", "5 6T")[0], sr.Episodes())
    values, next_values = np.random.default_rng(0).random((2, *steps.id.shape, 3))
    each = [
        sr.gae(steps, values[..., a], next_values[..., a], gamma=0.9, lam=0.8) for a in range(3)
    ]
    steps.reward = steps.reward.reshape(*steps.id.shape, *reward_axes)
    team = sr.gae(steps, values, next_values, gamma=0.9, lam=0.8)
    np.testing.assert_array_equal(team, np.stack(each, axis=-1))
    returns = sr.discounted_returns(steps, gamma=0.9, next_values=next_values)
    last = sr.discounted_returns(steps, gamma=0.9, next_values=next_values[..., -1])
    np.testing.assert_array_equal(returns[..., -1], last.reshape(steps.id.shape))
    for one, other in (values, next_values[..., 0]), (values[..., 0], next_values):
        with pytest.raises(sr.SchemaError, match="next_values"):
            sr.gae(steps, one, other, gamma=0.9, lam=0.8)


def test_what_would_give_wrong_returns_is_refused():
    buffer, _ = filled("0 1 2T")
    steps = buffer.read()
    for batch, cause in [
        (buffer.sample(2), "follow each other"),
        (every(buffer, sr.Transitions(2, 0.5), fields=list(steps.keys())), "gamma"),
        (every(buffer, sr.Sequences(2, closing_rows="dreamer")), "closing_rows"),
        ({**steps.to_dict(), "reward": {"a": steps.reward}}, "reward/a"),
        ({**steps.to_dict(), "reward": [1, 2, 3]}, "shape"),
        ({**steps.to_dict(), "mask": [True]}, "mask"),
        ({"reward": [1], "terminated": [0]}, "truncated"),
        (steps[0], "time"),
        ([1, 2], "dict"),
    ]:
        with pytest.raises(sr.SchemaError, match=cause):
            sr.discounted_returns(batch, gamma=0.5)
    for values, gamma, lam, cause in [
        ([1, 2, 3], 1, 1, "values"),
        ([1, 2], 1.1, 1, "gamma"),
        ([1, 2], 1, np.nan, "lambda"),
    ]:
        with pytest.raises(sr.SchemaError, match=cause):
            sr.gae(steps, values, [1, 2], gamma=gamma, lam=lam)


def test_time_outs_without_final_observations_bootstrap_as_in_a_plain_loop():
    steps, envs, rng = 12, 8, np.random.default_rng(0)
    obs, rewards = rng.normal(size=(steps + 1, envs)), rng.normal(size=(steps, envs))
    terminated, timed_out = rng.random((2, steps, envs)) < 0.2
    timed_out &= ~terminated
    schema = sr.Schema(sr.Field((), "float64"), sr.Field((), "int64"), sr.Field((), "float64"))
    buffer = sr.create(None, schema, envs * (2 * steps + 1), envs)
    writer = buffer.vector_writer(envs, autoreset="same_step")
    writer.reset(obs[0])
    for outcome in zip(obs[1:], rewards, terminated, timed_out, strict=True):
        writer.step(np.zeros(envs, int), *outcome, {})

    expected = np.zeros((steps + 1, envs))
    for t in reversed(range(steps)):
        reward = rewards[t] + 0.9 * value(obs[t]) * timed_out[t]
        later = (value(obs[t + 1]) + 0.8 * expected[t + 1]) * ~(terminated[t] | timed_out[t])
        expected[t] = reward + 0.9 * later - value(obs[t])

    batch = buffer.read()
    values = value(batch.obs)
    arguments = batch, values, np.where(batch.has_next, value(batch.next_obs), values)
    advantages, _ = sr.gae(*arguments, gamma=0.9, lam=0.8, bootstrap_unknown=True)
    np.testing.assert_allclose(advantages, expected[:-1].T.ravel())
    by_default, _ = sr.gae(*arguments, gamma=0.9, lam=0.8)
    assert timed_out.any() and not by_default[batch.truncated].any()
    sampler = buffer.sampler(order=sr.Epochs(), fields=["obs", "action"])
    assert sum(map(len, sampler.batches(32))) == steps * envs
