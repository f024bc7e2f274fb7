"""A mix whose other samplers make up what one lacks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepring as sr
from notation import table

ONCE = [sr.Fifo(), sr.Fifo(partial=True), sr.Uniform(replace=False), sr.Prioritized(replace=False)]


def counts(batch, sources=2):
    return np.bincount(batch.source, minlength=sources).tolist()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), min_size=1, max_size=4),
    st.integers(1, 20),
    st.sampled_from(ONCE),
)
def test_a_batch_is_whole_whenever_the_samplers_have_enough_together(sources, n, order):
    sizes, weights = np.transpose(sources)
    mixed = sr.mix([table(size).sampler(order=order) for size in sizes], weights, fill_up=True)
    if sizes.sum() < n:
        with pytest.raises(sr.NotEnoughData, match=f"{sizes.sum()} items together"):
            mixed.sample(n)
        n = sizes.sum()
    batch = mixed.sample(n)
    assert len(set(zip(batch.source, batch.x, strict=True))) == len(batch) == n
    due = np.floor(n * weights / weights.sum())
    assert (counts(batch, len(sizes)) >= np.minimum(sizes, due)).all()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_others_share_the_rest_by_weight_and_nothing_is_paid_back(prefetch):
    online = table()
    samplers = [online.sampler(), *(table(5).sampler() for _ in range(3))]
    batches = sr.mix(samplers, [4, 3, 1, 0], fill_up=True).batches(8, prefetch=prefetch)
    assert [counts(next(batches), 4) for _ in range(5)] == [[0, 6, 2, 0]] * 5
    online.writer().add({"x": 0})
    assert [counts(next(batches), 4) for _ in range(8)][prefetch + 1 :] == [[4, 3, 1, 0]] * (
        7 - prefetch
    )


def test_a_last_pass_is_filled_up():
    once = table(3).sampler(order=sr.Epochs(), max_uses=1)
    mixed = sr.mix([once, table(5).sampler()], [1, 1], fill_up=True)
    assert [counts(mixed.sample(4)) for _ in range(3)] == [[2, 2], [1, 3], [0, 4]]


def test_a_share_that_its_buffer_could_never_hold_is_no_reason_to_refuse_a_wait():
    small = table(2, capacity=2).sampler(order=sr.Fifo())
    mixed = sr.mix([small, table(5).sampler()], [1, 1], fill_up=True)
    assert counts(mixed.sample(10, timeout=5)) == [2, 8]


def test_a_sampler_without_weight_does_not_fill_up():
    with pytest.raises(sr.NotEnoughData):
        sr.mix([table().sampler(), table(5).sampler()], [1, 0], fill_up=True).sample(2)


def test_fill_up_is_a_bool():
    with pytest.raises(sr.SchemaError, match="fill_up"):
        sr.mix([table().sampler()], fill_up="no")


def test_a_queue_gives_each_of_its_rows_once():
    queue = sr.create(None, table().schema, 8, queue=True)
    queue.writer().extend({"x": np.arange(3)})
    mixed = sr.mix([queue.sampler(order=sr.Fifo()), table(5).sampler()], [1, 1], fill_up=True)
    batches = [mixed.sample(4) for _ in range(3)]
    assert [batch.x[batch.source == 0].tolist() for batch in batches] == [[0, 1], [2], []]
