"""Episode e achieves the goal (e, t) at its observation t, and desires (e, -1)."""

import itertools

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, table

GOAL = sr.Field(2, "int32")
SCHEMA = sr.Schema({"achieved_goal": GOAL, "desired_goal": GOAL}, sr.Field((), "int32"))
STRATEGIES = ["future", "final", "episode"]


def reward(achieved, desired):
    return -np.abs(achieved - desired).sum(-1)


def play(writer, episode, steps, ends=True):
    def obs(t):
        return {"achieved_goal": [episode, t], "desired_goal": [episode, -1]}

    writer.reset(obs(0))
    for t in range(1, steps + 1):
        writer.step(t, obs(t), -1 - t, ends and t == steps, False)


def played(*lengths, capacity=1000):
    buffer = sr.create(None, SCHEMA, capacity)
    with buffer.writer() as writer:
        for episode, steps in enumerate(lengths):
            play(writer, episode, steps)
    return buffer


def relabelling(buffer, unit=None, order=None, **options):
    hindsight = sr.Hindsight(reward, **{"k": np.inf, **options})
    return buffer.sampler(
        unit or sr.Transitions(), order or sr.Uniform(), seed=0, hindsight=hindsight
    )


def assert_consistent(batch):
    real = batch.id >= 0
    achieved, desired = batch.next_obs.achieved_goal[real], batch.next_obs.desired_goal[real]
    assert (desired[:, 0] == achieved[:, 0]).all(), "a goal of another episode"
    assert (batch.obs.desired_goal[real] == desired).all()
    assert (batch.reward[real] == reward(achieved, desired)).all()
    assert not batch.reward[~real].any()
    assert not batch.obs.desired_goal[~real].any()


@pytest.mark.parametrize("goals", STRATEGIES)
def test_goals_are_drawn_evenly_from_the_steps_that_the_strategy_names(goals):
    lengths = [3, 1, 13, 4]
    batch = relabelling(played(*lengths), goals=goals).sample(100_000)
    assert_consistent(batch)
    for episode, steps in enumerate(lengths):
        for t in range(1, steps + 1):
            own = (batch.next_obs.achieved_goal == [episode, t]).all(1)
            found, counts = np.unique(batch.obs.desired_goal[own, 1], return_counts=True)
            first = {"future": t, "final": steps, "episode": 1}[goals]
            assert found.tolist() == list(range(first, steps + 1))
            np.testing.assert_allclose(counts, counts.mean(), rtol=0.25)


@pytest.mark.parametrize("k", [0, 1, 4])
def test_k_of_k_plus_one_are_relabelled_even_from_a_single_episode(k):
    buffer = played(10)
    before = buffer.read()
    batch = relabelling(buffer, k=k).sample(20_000)
    assert_consistent(batch)
    assert (batch.obs.desired_goal[:, 1] != -1).mean() == pytest.approx(k / (k + 1), abs=0.015)
    assert_same(buffer.read(), before)


@pytest.mark.parametrize("goals", STRATEGIES)
def test_goals_stay_on_their_side_of_cuts_the_ring_and_clear(goals):
    buffer = sr.create(None, SCHEMA, 12)
    for episode, steps in enumerate([9, 3, 3]):
        writer = buffer.writer()
        play(writer, episode, steps, ends=False)
        writer.close()
    sampler = relabelling(buffer, goals=goals)
    batch = sampler.sample(2000)
    assert_consistent(batch)
    held = set(map(tuple, buffer.read().next_obs.achieved_goal.tolist()))
    expected = {(0, 9), (1, 3), (2, 3)} if goals == "final" else held
    assert set(map(tuple, batch.obs.desired_goal.tolist())) == expected

    writer = buffer.writer()
    play(writer, 3, 4, ends=False)
    buffer.clear()
    writer.step(5, {"achieved_goal": [3, 5], "desired_goal": [3, -1]}, -6, False, False)
    assert (sampler.sample(100).obs.desired_goal == [3, 5]).all()


def test_a_step_without_a_successor_neither_gives_nor_gets_a_goal():
    rows = played(3).read()
    rows.has_next[-1] = False
    buffer = sr.create(None, SCHEMA, 10)
    buffer.writer().extend(rows)
    batch = relabelling(buffer, order=sr.Fifo(), goals="final").sample(3)
    assert batch.obs.desired_goal[:, 1].tolist() == [2, 2, -1]
    assert batch.reward.tolist() == [-1, 0, -4]


def test_n_step_returns_are_summed_anew():
    batch = relabelling(played(5, 2), sr.Transitions(3, 0.5), k=2).sample(500)
    assert (batch.obs.desired_goal == batch.next_obs.desired_goal).all()
    assert len(set(batch.obs.desired_goal[:, 1])) == 6
    for item in batch:
        steps = np.arange(item.obs.achieved_goal[1], item.next_obs.achieved_goal[1]) + 1
        rewards = -np.abs(steps - item.obs.desired_goal[1])
        assert item.reward == rewards @ 0.5 ** np.arange(len(steps))


@pytest.mark.parametrize("goals", STRATEGIES)
@pytest.mark.parametrize(
    "unit",
    [sr.Sequences(3, burn_in=2, pad=True), sr.Sequences(6, cross_episodes=True), sr.Episodes()],
)
def test_an_item_gets_one_goal_for_each_of_its_episodes(unit, goals):
    batch = relabelling(played(4, 1, 2, 7), unit, sr.Prioritized(), goals=goals).sample(200)
    assert_consistent(batch)
    for item in batch:
        achieved, desired = item.next_obs.achieved_goal[item.mask], item.obs.desired_goal[item.mask]
        assert len(np.unique(desired, axis=0)) == len(set(achieved[:, 0]))
        assert (desired[:, 1] >= (1 if goals == "episode" else achieved[:, 1])).all()


@pytest.mark.parametrize(("style", "rewards"), [("rlds", [-1, 0, 0]), ("dreamer", [0, -1, 0])])
def test_closing_rows_and_first_only_keys_have_the_new_goal(style, rewards):
    unit = sr.Sequences(3, closing_rows=style)
    item = relabelling(played(2), unit, goals="final").sample(1)[0]
    assert (item.obs.desired_goal[:, 1].tolist(), item.reward.tolist()) == ([2, 2, 2], rewards)
    unit = sr.Sequences(2, burn_in=1, first_only=["obs/desired_goal"])
    assert relabelling(played(2), unit, goals="final").sample(1).obs.desired_goal.tolist() == [
        [0, 2]
    ]


def test_leases_out_fields_and_mixes_are_relabelled_alike():
    buffer = played(4, 6)
    expected = relabelling(buffer).sample(16)
    with relabelling(buffer).lease(16) as lease:
        assert_same(sr.Batch(list(lease)), expected)
    assert_same(relabelling(buffer).sample(16, out=buffer.sample(16)), expected)
    assert_same(sr.mix([relabelling(buffer)]).sample(16), expected, ignore=["source"])
    rewards = buffer.sampler(seed=0, fields=["reward"], hindsight=sr.Hindsight(reward, k=np.inf))
    assert (rewards.sample(16).reward == expected.reward).all()


def test_a_reward_function_that_fails_loses_nothing():
    answers = iter(
        [lambda _: 1 / 0, lambda _: 0.0, lambda goals: goals, lambda goals: goals[:, 1:]]
    )
    hindsight = sr.Hindsight(lambda achieved, _: next(answers)(achieved), k=np.inf)
    sampler = played(3).sampler(order=sr.Fifo(), hindsight=hindsight)
    with pytest.raises(ZeroDivisionError):
        sampler.sample(3)
    for _ in range(2):
        with pytest.raises(sr.SchemaError, match=r"reward function gave .* shape \[3\]"):
            sampler.sample(3)
    assert sampler.sample(3).reward.tolist() == [1, 2, 3]


def test_bad_options_are_refused():
    uneven = sr.Schema({"achieved_goal": GOAL, "desired_goal": sr.Field(3, "int32")}, GOAL)
    parts = sr.Schema(SCHEMA.obs, GOAL, {"a": GOAL})
    for buffer, hindsight, cause in [
        (played(), reward, "Hindsight"),
        (played(), sr.Hindsight(None), "function"),
        (played(), sr.Hindsight(reward, goals="random"), "random"),
        (played(), sr.Hindsight(reward, k=-1), "k is"),
        (played(), sr.Hindsight(reward, k=np.nan), "k is"),
        (played(), sr.Hindsight(reward, desired="goal"), '"goal"'),
        (played(), sr.Hindsight(reward, desired="achieved_goal"), "two fields"),
        (filled()[0], sr.Hindsight(reward), "achieved_goal"),
        (table(), sr.Hindsight(reward), "table"),
        (sr.create(None, uneven, 9), sr.Hindsight(reward), "one shape"),
        (sr.create(None, parts, 9), sr.Hindsight(reward), "one array"),
    ]:
        with pytest.raises(sr.SchemaError, match=cause):
            buffer.sampler(hindsight=hindsight)


def play_for_ever(ready, buffer):
    rows = played(*[1, 9, 30, 4] * 50, capacity=10_000).read()
    writer = buffer.writer()
    writer.extend(rows)
    ready()
    while True:
        writer.extend(rows)


@pytest.mark.parametrize("processes", ["fork"], indirect=True)
@pytest.mark.parametrize("goals", STRATEGIES)
def test_no_goal_comes_from_a_row_that_was_overwritten(processes, goals):
    def checked_reward(achieved, desired):
        assert (achieved[:, 0] == desired[:, 0]).all()
        return reward(achieved, desired)

    buffer = sr.create(None, SCHEMA, 24)
    processes.start_and_wait(play_for_ever, buffer)
    sampler = buffer.sampler(hindsight=sr.Hindsight(checked_reward, goals=goals))
    for draws in itertools.count():
        assert_consistent(sampler.sample(256))
        if draws > 1000 and buffer.steps_written > 100_000:
            break


def reached(achieved, desired):
    return (achieved == desired).all(-1)


@pytest.mark.parametrize("goals", STRATEGIES)
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_return_stops_where_its_new_goal_ends_the_episode(goals, n_step):
    unit = sr.Transitions(n_step, 0.5, from_last=["action"])
    batch = relabelling(played(6), unit, goals=goals, k=4, terminated=reached).sample(200)
    for item in batch:
        start, goal = item.obs.achieved_goal[1], item.obs.desired_goal[1]
        end = goal if start < goal <= start + n_step else min(start + n_step, 6)
        has_ended = end == (6 if goal == -1 else goal)
        assert (item.next_obs.achieved_goal[1], item.action) == (end, end)
        assert item.terminated == has_ended
        assert item.discount == (0 if has_ended else 0.5 ** (end - start))
        rewards = [-abs(t - goal) for t in range(start + 1, end + 1)]
        assert item.reward == sum(0.5**k * value for k, value in enumerate(rewards))


@pytest.mark.parametrize("closing_rows", [None, "dreamer"])
def test_each_step_of_a_sequence_says_whether_it_reached_the_new_goal(closing_rows):
    unit = sr.Sequences(3, burn_in=1, pad=True, closing_rows=closing_rows)
    batch = relabelling(played(5, 2), unit, goals="episode", terminated=reached).sample(200)
    obs = batch.obs if closing_rows else batch.next_obs
    expected = reached(obs.achieved_goal, obs.desired_goal) & batch.mask
    assert expected.any()
    assert (batch.terminated == expected).all()


@pytest.mark.parametrize("terminated", [True, lambda a, d: a == d, lambda a, d: a[:, 1] + 2])
def test_a_terminated_that_gives_no_flags_is_refused(terminated):
    with pytest.raises(sr.SchemaError, match="terminated"):
        relabelling(played(3), terminated=terminated).sample(4)
