"""Limits on uses, on staleness, and on samples per insert."""

import contextlib
import math
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepring as sr
from notation import every, filled, scalar_schema, table

ORDERS = [sr.Uniform(), sr.Uniform(False), sr.Prioritized(), sr.Fifo(), sr.Epochs()]
VERSION = {"policy_version": sr.Field((), "int64")}


def drain(sampler, key="x"):
    drawn = []
    with contextlib.suppress(sr.NotEnoughData):
        while len(drawn) < 10_000:
            drawn += sampler.sample(1)[key].tolist()
    return sorted(drawn)


@pytest.mark.filterwarnings("ignore:.*overwritten")
@pytest.mark.parametrize("order", ORDERS)
def test_each_row_is_drawn_max_uses_times_on_every_lap(order):
    buffer = table(capacity=5)
    sampler, writer = buffer.sampler(order=order, max_uses=3), buffer.writer()
    uses = 1 if order == sr.Fifo() else 3
    for start in range(0, 200, 4):
        writer.extend({"x": np.arange(start, start + 4)})
        assert drain(sampler) == np.repeat(np.arange(start, start + 4), uses).tolist()
        # A new priority must not bring a spent row back.
        buffer.update_priorities(buffer.read().id, 5.0)
    assert len(buffer.sample(9)) == 9


@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized(alpha=1)])
def test_repeats_in_a_batch_and_leases_count_and_failed_draws_do_not(order):
    sampler = table(3, priority=[1e6, 1, 1e-3]).sampler(order=order, max_uses=2)
    with pytest.raises(sr.NotEnoughData, match="at most 2 times"):
        sampler.sample(7)
    with sampler.lease(2) as lease:
        leased = [item.x for item in lease]
    assert sorted([*leased, *sampler.sample(4).x]) == [0, 0, 1, 1, 2, 2]
    assert drain(sampler) == []


def test_uses_are_counted_by_item():
    buffer, _ = filled("0 1 2 3T")
    assert drain(buffer.sampler(sr.Sequences(2), max_uses=2), "obs") == [[0, 1]] * 2 + [[1, 2]] * 2


@pytest.mark.filterwarnings("ignore:.*overwritten")
@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from([0, 0, 1, 1, "learner"]), st.integers(-2, 1)), max_size=40),
    st.integers(0, 2),
    st.sampled_from([sr.Uniform(), sr.Uniform(False), sr.Prioritized(0)]),
)
def test_staleness_agrees_with_a_plain_list(events, lag, order):
    buffer = sr.create(None, sr.Schema.table(VERSION), 12, lanes=2)
    sampler = buffer.sampler(order=order, max_staleness=lag, seed=0)
    writers, lanes, newest = [buffer.writer(0), buffer.writer(1)], [[], []], 0
    sampler.policy_version, highest_stored = 0, -math.inf
    for who, offset in events:
        if who == "learner":
            sampler.policy_version = newest = newest + offset
        else:
            version = newest + offset
            lanes[who].append((writers[who].add({"policy_version": version}), version))
            if version > highest_stored:
                newest, highest_stored = max(newest, version), version
        fresh = set()
        for lane in lanes:
            fresh |= {id for id, version in lane[-6:] if version >= newest - lag}
        if fresh:
            n = 400 if order.replace else len(fresh)
            assert set(sampler.sample(n).id.tolist()) == fresh
        else:
            with pytest.raises(sr.NotEnoughData):
                sampler.sample(1)
        assert sampler.policy_version == newest


def versioned(*episodes):
    """Each step is given as its version, and observations count up."""
    buffer = sr.create(None, scalar_schema({"version": sr.Field((), "uint8")}), 100)
    with buffer.writer() as writer:
        for start, versions in enumerate(episodes):
            writer.reset(10 * start)
            for t, version in enumerate(versions, 1):
                writer.step(
                    0, 10 * start + t, 0, t == len(versions), 0, extras={"version": version}
                )
    return buffer


def test_no_step_of_an_item_is_stale():
    buffer, options = (
        versioned([0, 0, 1, 1], [1, 2]),
        {"max_staleness": 1, "version_key": "version"},
    )
    assert every(buffer, **options).obs.tolist() == [2, 3, 10, 11]
    assert every(buffer, sr.Episodes(), **options).obs.tolist() == [[10, 11]]
    sequences = every(buffer, sr.Sequences(1, burn_in=1), **options)
    assert sequences.obs.tolist() == [[2, 3], [0, 10], [10, 11]]


UNITS = [
    sr.Transitions(),
    sr.Transitions(n_step=3, gamma=0.5),
    sr.Sequences(2, burn_in=1),
    sr.Sequences(3, stride=2, pad=True, closing_rows="rlds"),
    sr.Sequences(3, cross_episodes=True),
    sr.Episodes(),
    sr.Windows({"obs": [-2, 0, 1]}),
]


def items_of(sampler):
    """All that it can draw now, each as the bytes of its ids."""
    items = set()
    with contextlib.suppress(sr.NotEnoughData):
        items = {ids[ids >= 0].tobytes() for ids in sampler.sample(600).id.reshape(600, -1)}
    return items


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=5), min_size=1, max_size=4),
    st.sampled_from(UNITS),
    st.sampled_from([sr.Uniform(), sr.Prioritized(0)]),
)
def test_a_stale_step_is_left_out_as_a_disabled_one_is(episodes, unit, order):
    buffer, twin = versioned(*episodes), versioned(*episodes)
    sampler = buffer.sampler(unit, order, max_staleness=0, version_key="version", seed=0)
    rows = twin.read()
    for version in (0, 1, 2, 1, 3):
        sampler.policy_version = version
        twin.enable(rows.id), twin.disable(rows.id[rows.version < version])
        assert items_of(sampler) == items_of(twin.sampler(unit, seed=0))
    assert sampler.passed_over == (rows.version < 3).sum()


@pytest.mark.parametrize("queue", [None, True])
@pytest.mark.parametrize("order", ORDERS)
def test_a_late_stale_row_hides_no_other_and_is_counted(order, queue):
    buffer = sr.create(
        None, sr.Schema.table({"x": sr.Field((), "int64"), **VERSION}), 9, queue=queue
    )
    buffer.writer().extend({"x": np.arange(7), "policy_version": [1, 5, 5, 1, 1, 4, 5]})
    sampler = buffer.sampler(order=order, max_staleness=1, max_uses=1)
    assert (drain(sampler), sampler.passed_over, sampler.missed) == ([1, 2, 5, 6], 3, 0)
    with pytest.raises(sr.NotEnoughData, match="stale"):
        sampler.sample(1)


def test_a_pass_loses_only_the_rows_that_become_stale_in_it():
    buffer = sr.create(None, sr.Schema.table(VERSION), 100)
    ids = buffer.writer().extend({"policy_version": [2, 1] * 20})
    sampler = buffer.sampler(order=sr.Epochs(), max_staleness=1, seed=0)
    batches = sampler.batches(4)
    first = next(batches).id.tolist()
    sampler.policy_version = 3
    assert sorted(first + sr.Batch.cat(batches).id.tolist()) == sorted({*first, *ids[::2]})


def test_the_version_is_kept_in_the_state_and_can_end_a_pass():
    buffer, options = versioned([0, 0, 1, 1]), {"max_staleness": 1, "version_key": "version"}
    sampler, restarted = (buffer.sampler(order=sr.Epochs(False), **options) for _ in range(2))
    assert sampler.sample(1).obs.tolist() == [0]
    sampler.policy_version = 2
    restarted.load_state_dict(sampler.state_dict())
    assert restarted.policy_version == 2
    assert [batch.obs.tolist() for batch in restarted.batches(1)] == [[2], [3]]
    sampler.policy_version = 3
    with pytest.raises(sr.NotEnoughData, match="stale"):
        sampler.sample(1)


@pytest.mark.parametrize(
    "options",
    [
        {"max_uses": 0},
        {"max_uses": -1},
        {"max_staleness": 1},
        {"max_staleness": 1, "version_key": "reward"},
        {"max_staleness": -1, "version_key": "action"},
        {"rate_limit": 4},
        *({"rate_limit": sr.RateLimit(*it)} for it in [(0, 1), (1, -1), (np.nan, 1), (1, np.inf)]),
    ],
)
def test_bad_limits_are_refused(options):
    with pytest.raises(sr.SchemaError):
        filled()[0].sampler(**options)


LIMIT = sr.RateLimit(samples_per_insert=4, tolerance=40)


def collect(ready, buffer):
    writer = buffer.writer()
    ready()
    while True:
        writer.add({"x": 0})


def learn(ready, buffer, batches):
    sampler = buffer.sampler(rate_limit=LIMIT)
    sampler.sample(1)
    ready()
    for _ in range(batches):
        sampler.sample(8, timeout=None)
    time.sleep(600)


def idle(ready, buffer):
    with buffer.writer():
        ready()
        time.sleep(600)


def lanes(count):
    buffer = sr.create(None, table().schema, 100 * count, count)
    buffer.writer().add({"x": 0})
    return buffer


def test_the_rate_holds_over_several_collectors_and_learners(processes):
    buffer = lanes(2)
    sampler = buffer.sampler(rate_limit=LIMIT)
    sampler.sample(1)
    others = [processes.start_and_wait(collect, buffer) for _ in range(2)]
    others.append(processes.start_and_wait(learn, buffer, 10**9))
    for _ in range(200):
        sampler.sample(8, timeout=60)
        # Whichever count is read first is the older, so each order bounds one side.
        earned, drawn = 4 * (buffer.steps_written - 1), buffer.stats()["samples"]
        assert earned - drawn <= 40 + 4 + 8
        assert drawn - 4 * (buffer.steps_written - 1) <= 40 + 2 * 4
    assert all(process.is_alive() for process in others)


def test_a_waiting_writer_goes_on_when_the_last_learner_is_killed(processes):
    buffer = lanes(2)
    first, second = (processes.start_and_wait(learn, buffer, 0) for _ in range(2))
    processes.start_and_wait(collect, buffer)
    buffer.wait_for(12, timeout=60)
    for learner in first, second:
        with pytest.raises(sr.Timeout, match="rate limit"):
            buffer.writer(timeout=0.05).add({"x": 0})
        assert buffer.steps_written == 12
        processes.kill(learner)
    buffer.wait_for(10_000, timeout=60)

    # A successor may set another limit, and owes nothing for the time without one.
    sampler = buffer.sampler(rate_limit=sr.RateLimit(1, 5))
    sampler.sample(1)
    written = buffer.steps_written
    for _ in range(50):
        sampler.sample(2, timeout=60)
    assert abs(buffer.steps_written - written - 100) <= 5 + 6 + 2


def test_a_waiting_learner_goes_on_when_the_last_writer_is_killed(processes):
    buffer = lanes(2)
    first, second = (processes.start_and_wait(idle, buffer) for _ in range(2))
    sampler = buffer.sampler(rate_limit=LIMIT)
    sampler.sample(39)
    processes.start_and_wait(learn, buffer, 100)
    for writer in first, second:
        with pytest.raises(sr.NotEnoughData, match="rate limit"):
            sampler.sample(1)
        with pytest.raises(sr.Timeout, match="rate limit"):
            sampler.lease(1, timeout=0.05)
        assert buffer.stats()["samples"] == 40
        processes.kill(writer)
    deadline = time.monotonic() + 60
    while buffer.stats()["samples"] < 840:
        assert time.monotonic() < deadline
        time.sleep(0.01)

    # What was drawn meanwhile is not held against the next writer.
    buffer.writer().extend({"x": [1, 2]})
    with buffer.writer():
        assert len(sampler.sample(8)) == 8


@pytest.mark.parametrize("order", [sr.Uniform(), sr.Fifo()])
def test_a_batch_wider_than_the_band_stops_neither_side(processes, order):
    buffer = lanes(1)
    sampler = buffer.sampler(order=order, rate_limit=sr.RateLimit(4, 2))
    sampler.sample(1)
    processes.start_and_wait(collect, buffer)
    assert [len(sampler.sample(50, timeout=60)) for _ in range(5)] == [50] * 5


def test_a_mix_pays_only_for_what_it_hands_out():
    buffer = lanes(1)
    sampler, late = buffer.sampler(rate_limit=LIMIT), table()
    with buffer.writer():
        for _ in range(5):
            with pytest.raises(sr.NotEnoughData, match="sampler 1"):
                sr.mix([sampler, late.sampler()], [1, 1]).sample(60)
        assert len(sampler.sample(40)) == 40


def test_a_mix_frees_the_writer_that_its_queue_waits_for(processes):
    buffer = lanes(1)
    limited = buffer.sampler(rate_limit=sr.RateLimit(100, 10))
    limited.sample(1)
    processes.start_and_wait(collect, buffer)
    mixed = sr.mix([limited, buffer.sampler(order=sr.Fifo())], [1, 1])
    assert len(mixed.sample(40, timeout=60)) == 40


def test_one_thread_is_told_to_sample_rather_than_left_to_hang():
    buffer = lanes(1)
    sampler, writer = buffer.sampler(rate_limit=LIMIT), buffer.writer()
    sampler.sample(4)
    with pytest.raises(sr.SchemaError, match="same limit"):
        buffer.sampler(rate_limit=sr.RateLimit(1, 1)).sample(1)
    with pytest.raises(sr.Timeout, match="sample first"):
        writer.extend({"x": np.arange(50)})
    assert buffer.steps_written == 1 + 11
    del sampler
    writer.extend({"x": np.arange(50)})
