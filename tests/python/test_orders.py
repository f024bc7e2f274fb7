"""Each order's distribution, seeds, and carrying a sampler over a restart."""

import itertools
import pickle
import warnings

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, go_on, scalar_schema, table, write

ORDERS = {
    "uniform": sr.Uniform(),
    "uniform once": sr.Uniform(replace=False),
    "prioritized": sr.Prioritized(),
    "prioritized once": sr.Prioritized(replace=False),
    "fifo": sr.Fifo(),
    "epochs": sr.Epochs(),
}
UNITS = {"step": sr.Transitions(), "sequence": sr.Sequences(2), "episode": sr.Episodes()}
every_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
every_unit = pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)


def assert_shares(drawn, shares):
    """Every count lies within 4.5 standard deviations of what its share predicts."""
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == sorted(shares)
    p = np.array([shares[value] for value in values]) / sum(shares.values())
    assert (np.abs(counts - len(drawn) * p) <= 4.5 * np.sqrt(len(drawn) * p * (1 - p))).all()


def uneven_lanes():
    """A lane with one step, an empty one, one with many resets, and one with long episodes."""
    buffer = sr.create(None, scalar_schema(), 200, lanes=4)
    write(buffer.writer(0), "1 2T")
    write(buffer.writer(2), *(f"{t} 0 0X" if t % 4 == 0 else f"{t} 0T" for t in range(10, 22)))
    write(buffer.writer(3), *(" ".join(map(str, range(t, t + 15))) + "T" for t in (100, 200)))
    return buffer


def anchors(batch):
    return batch.id.reshape(len(batch), -1)[:, 0]


@every_unit
@pytest.mark.parametrize("replace", [True, False])
def test_uniform_draws_every_item_alike_however_uneven_the_lanes(unit, replace):
    buffer = uneven_lanes()
    ids = anchors(buffer.sampler(unit, sr.Fifo(partial=True)).sample(1000))
    sampler = buffer.sampler(unit, sr.Uniform(replace=replace), seed=0)
    drawn = np.stack([anchors(sampler.sample(10)) for _ in range(1500)])
    assert_shares(drawn.ravel(), dict.fromkeys(ids, 1))
    # A learner may split a batch, so no place in it may favour a lane.
    assert_shares(drawn[:, 0], dict.fromkeys(ids, 1))
    assert all(len(set(row)) == 10 for row in drawn) != replace


@every_unit
@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_prioritized_draws_in_proportion(unit, alpha):
    buffer = uneven_lanes()
    sampler = buffer.sampler(unit, sr.Prioritized(alpha), seed=0)
    ids = anchors(buffer.sampler(unit, sr.Fifo(partial=True)).sample(1000))
    priorities = 1.0 + np.arange(len(ids)) % 7
    buffer.update_priorities(ids, priorities)
    drawn = np.stack([anchors(sampler.sample(20)) for _ in range(1500)])
    assert_shares(drawn.ravel(), dict(zip(ids, priorities**alpha, strict=True)))
    assert_shares(drawn[:, 0], dict(zip(ids, priorities**alpha, strict=True)))


def test_prioritized_without_replacement_draws_in_proportion_among_the_rest():
    p = [1, 2, 7]
    sampler = table(3, priority=p).sampler(order=sr.Prioritized(1, replace=False), seed=0)
    left_out = [3 - sampler.sample(2).x.sum() for _ in range(4000)]
    shares = dict.fromkeys(range(3), 0)
    for first, second, third in itertools.permutations(range(3)):
        shares[third] += p[first] / 10 * p[second] / (10 - p[first])
    assert_shares(left_out, shares)


def test_fifo_gives_each_item_once_and_counts_what_it_missed():
    buffer = table(capacity=5)
    writer, sampler = buffer.writer(), buffer.sampler(order=sr.Fifo())
    writer.extend({"x": range(3)})
    assert sampler.sample(2).x.tolist() == [0, 1]
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(2)
    assert (sampler.sample(1).x.tolist(), sampler.missed) == ([2], 0)
    writer.extend({"x": range(3, 12)})
    assert (sampler.sample(5).x.tolist(), sampler.missed) == ([7, 8, 9, 10, 11], 4)
    assert buffer.sampler(order=sr.Fifo(partial=True)).sample(9).x.tolist() == [7, 8, 9, 10, 11]


def test_fifo_misses_steps_not_rows():
    buffer, writer = filled("0 1T", capacity=4)
    sampler = buffer.sampler(order=sr.Fifo(partial=True))
    sampler.sample(1)
    write(writer, "10 11T", "20 21 22T", "30 31T", "40 41T")
    assert (sampler.sample(9).obs.tolist(), sampler.missed) == ([30, 40], 3)


def test_fifo_starves_no_lane():
    buffer = sr.create(None, scalar_schema(), 200, lanes=2)
    busy = buffer.writer(0)
    write(busy, "0")
    write(buffer.writer(1), "50 51")
    sampler, seen = buffer.sampler(order=sr.Fifo()), set()
    for _ in range(10):
        go_on(busy, "1 1 1")
        seen.update(sampler.sample(2).obs)
    assert 50 in seen


def test_epochs_pass_over_the_items_that_were_there_at_the_start():
    buffer = table(10)
    sampler = buffer.sampler(order=sr.Epochs(), seed=0)
    first = sampler.sample(4).x.tolist()
    buffer.writer().add({"x": 10})
    rest = [batch.x.tolist() for batch in sampler.batches(4)]
    assert [len(rows) for rows in rest] == [4, 2]
    assert (sorted(first + rest[0] + rest[1]), sampler.epoch) == (list(range(10)), 1)
    second = sr.Batch.cat(sampler.batches(4)).x.tolist()
    assert sorted(second) == list(range(11)) != second
    assert sampler.epoch == 2


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_end_with_a_pass_that_divides_evenly(prefetch):
    sampler = table(6).sampler(order=sr.Epochs(shuffle=False))
    for epoch in (1, 2):
        batches = [batch.x.tolist() for batch in sampler.batches(3, prefetch=prefetch)]
        assert (batches, sampler.epoch) == ([[0, 1, 2], [3, 4, 5]], epoch)


def test_every_shuffle_is_as_likely():
    sampler = table(3).sampler(order=sr.Epochs(), seed=0)
    drawn = [sampler.sample(3).x @ [100, 10, 1] for _ in range(3000)]
    assert_shares(drawn, dict.fromkeys([12, 21, 102, 120, 201, 210], 1))


def test_epochs_warn_once_when_a_rollout_did_not_fit():
    buffer = table(6, capacity=4)
    sampler = buffer.sampler(order=sr.Epochs())
    with pytest.warns(UserWarning, match="overwritten"):
        sampler.sample(4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sampler.sample(4)
        buffer.clear()
        buffer.writer().extend({"x": range(4)})
        buffer.sampler(order=sr.Epochs()).sample(4)


@every_unit
@every_order
def test_a_seed_fixes_the_batches_whatever_else_draws(unit, order):
    quiet, busy = uneven_lanes(), uneven_lanes()
    ours, theirs = quiet.sampler(unit, order, seed=7), busy.sampler(unit, order, seed=7)
    for _ in range(3):
        busy.sample(3)
        busy.sampler(unit, order, seed=7).sample(2)
        np.random.random()
        assert_same(ours.sample(4), theirs.sample(4))


@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized()], ids=["uniform", "prioritized"])
def test_a_seed_fixes_the_batches_however_the_sampler_met_the_rows(order):
    buffer = table(3, capacity=50)
    early = buffer.sampler(order=order, seed=7)
    early.sample(0)
    buffer.writer().extend({"x": range(3, 400)})
    assert_same(early.sample(30), buffer.sampler(order=order, seed=7).sample(30))


def test_samplers_without_a_seed_or_with_another_differ():
    buffer = table(100)
    draws = [tuple(buffer.sampler(seed=seed).sample(20).x) for seed in (None, None, 0, 1)]
    assert len(set(draws)) == 4


@every_unit
@every_order
def test_a_state_dict_carries_a_sampler_over_a_restart(unit, order):
    before = uneven_lanes().sampler(unit, order)
    before.sample(3)
    state = pickle.dumps(before.state_dict())
    after = uneven_lanes().sampler(unit, order, seed=99)
    after.load_state_dict(pickle.loads(state))
    for _ in range(3):
        assert_same(after.sample(4), before.sample(4))


def test_a_state_dict_carries_the_counters():
    buffer = table(4, capacity=4)
    epochs, fifo = buffer.sampler(order=sr.Epochs()), buffer.sampler(order=sr.Fifo())
    epochs.sample(4)
    fifo.sample(1)
    buffer.writer().extend({"x": range(3)})
    fifo.sample(1)
    new_epochs, new_fifo = buffer.sampler(order=sr.Epochs()), buffer.sampler(order=sr.Fifo())
    new_epochs.load_state_dict(epochs.state_dict())
    new_fifo.load_state_dict(fifo.state_dict())
    assert (new_epochs.epoch, new_fifo.missed) == (1, 2)


def test_a_foreign_state_dict_is_refused():
    buffer = table(4)
    sampler = buffer.sampler(order=sr.Fifo())
    other_lanes = uneven_lanes().sampler(order=sr.Fifo())
    other_lanes.sample(1)
    for state in ({}, buffer.sampler(order=sr.Epochs()).state_dict(), other_lanes.state_dict()):
        with pytest.raises(sr.SchemaError):
            sampler.load_state_dict(state)
    assert sampler.sample(4).x.tolist() == [0, 1, 2, 3]
