"""Batches that end by the summed length of a field."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepring as sr

TOKENS = sr.Field((None,), "int32", max_length=64)
ROLLOUTS = sr.Schema.table(
    {"tokens": TOKENS, "text": sr.Field((), "str"), "x": sr.Field((), "int64")}
)
IN_ORDER = [sr.Fifo(partial=True), sr.Epochs(shuffle=False)]


def rollouts(*lanes):
    """Each lane is given as the lengths of its rows, and `x` numbers all rows."""
    buffer, x = sr.create(None, ROLLOUTS, 64 * len(lanes), len(lanes)), 0
    for lane, lengths in enumerate(lanes):
        with buffer.writer(lane) as writer:
            for x, length in enumerate(lengths, len(buffer)):
                writer.add({"tokens": np.full(length, x), "text": "é" * x, "x": x})
    return buffer


def packed(lengths, n, most):
    batches = []
    for length in lengths:
        if not batches or len(batches[-1]) == n or sum(batches[-1]) + length > most:
            batches.append([])
        batches[-1].append(length)
    return batches


def drawn(sampler, n, prefetch=0):
    batches = []
    with contextlib.suppress(sr.NotEnoughData):
        batches.extend(sampler.batches(n, prefetch=prefetch, timeout=0))
    return batches


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 12), max_size=30), st.integers(1, 8), st.integers(1, 20))
def test_batches_and_leases_are_packed_as_a_plain_list_is(lengths, n, most):
    buffer, expected = rollouts(lengths), packed(lengths, n, most)
    for order in IN_ORDER:
        first, second = (buffer.sampler(order=order, max_total={"tokens": most}) for _ in range(2))
        assert [batch.tokens.lengths.tolist() for batch in drawn(first, n)] == expected
        for batch in expected:
            with second.lease(n) as lease:
                assert [len(item.tokens) for item in lease] == batch


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("order", [sr.Fifo(partial=True), sr.Epochs()])
def test_every_row_of_several_lanes_comes_once(order, prefetch):
    lanes = np.random.default_rng(0).integers(0, 30, (3, 40))
    sampler = rollouts(*lanes).sampler(order=order, max_total={"tokens": 50}, seed=0)
    batches = drawn(sampler, 256, prefetch)
    assert sorted(sr.Batch.cat(batches).x) == list(range(120))
    assert all(20 < len(batch.tokens.values) <= 50 for batch in batches[:-1])


def test_no_lane_starves_behind_a_long_row():
    sampler = rollouts([1] * 20, [30]).sampler(order=sr.Fifo(), max_total={"tokens": 10})
    assert [sampler.sample(8).x.tolist() for _ in range(2)] == [[0], [20]]


def test_a_batch_that_reaches_the_limit_is_not_short_of_data():
    sampler = rollouts([4, 4, 4, 6, 11, 3]).sampler(order=sr.Fifo(), max_total={"tokens": 10})
    # More items than the buffer could ever hold are no reason to refuse the wait.
    lengths = [sampler.sample(1000, timeout=5).tokens.lengths.tolist() for _ in range(3)]
    assert lengths == [[4, 4], [4, 6], [11]]
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(2)
    assert sampler.sample(1).x.tolist() == [5]
    assert len(rollouts([4, 6]).sampler(order=sr.Fifo(), max_total={"tokens": 10}).sample(9)) == 2


def test_each_of_several_limits_holds_and_text_counts_its_bytes():
    limits = {"tokens": 10, "text": 10}
    sampler = rollouts([9, 2, 0, 0, 0]).sampler(order=IN_ORDER[0], max_total=limits, fields=["x"])
    assert [batch.x.tolist() for batch in drawn(sampler, 9)] == [[0], [1, 2], [3], [4]]


def test_all_steps_of_an_item_count_by_the_key_of_the_batch():
    buffer = sr.create(None, sr.Schema(sr.Field((None, 2), "int16", max_length=9), TOKENS), 100)
    with buffer.writer() as writer:
        for _ in range(4):
            writer.reset(np.zeros((1, 2), "int16"))
            for t in (2, 3):
                writer.step([7] * t, np.zeros((t, 2), "int16"), 0, t == 3, False)
    for key, sizes in {"obs": [3, 1], "next_obs": [2, 2], "action": [2, 2]}.items():
        sampler = buffer.sampler(sr.Episodes(), sr.Epochs(), max_total={key: 10})
        assert [len(batch) for batch in sampler.batches(9)] == sizes


def test_a_state_goes_on_with_the_item_that_did_not_fit():
    buffer, options = rollouts([5] * 9), {"order": sr.Epochs(), "max_total": {"tokens": 12}}
    first, second = buffer.sampler(**options), buffer.sampler(**options)
    before = first.sample(9).x.tolist()
    second.load_state_dict(first.state_dict())
    assert sorted(before + sr.Batch.cat(second.batches(9)).x.tolist()) == list(range(9))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_total": {"x": 5}}, "fixed length"),
        ({"max_total": {"token": 5}}, '"tokens"'),
        ({"max_total": {"tokens": 0}}, "1 or more"),
        ({"max_total": {"tokens": -1}}, "max_total"),
        ({"max_total": {"tokens": 2.5}}, "max_total"),
        ({"max_total": 5}, "dict"),
        ({"max_total": {"tokens": 5}, "order": sr.Uniform()}, "Fifo or Epochs"),
    ],
)
def test_bad_limits_are_refused(options, cause):
    with pytest.raises(sr.SchemaError, match=cause):
        rollouts([1]).sampler(**{"order": sr.Fifo(), **options})


def test_a_mix_refuses_it():
    with pytest.raises(sr.SchemaError, match="max_total"):
        sr.mix([rollouts([1]).sampler(order=sr.Fifo(), max_total={"tokens": 5})])
