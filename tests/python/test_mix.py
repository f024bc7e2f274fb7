import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepring as sr
from notation import assert_same, filled, table


def counts(batch, sources=2):
    return np.bincount(batch.source, minlength=sources).tolist()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any),
    st.lists(st.integers(0, 12), min_size=1, max_size=30),
)
def test_shares_add_up_and_never_drift_by_a_whole_item(weights, sizes):
    buffer = table(3)
    mixed = sr.mix([buffer.sampler() for _ in weights], weights)
    drawn = np.zeros(len(weights))
    for total, n in zip(np.cumsum(sizes), sizes, strict=True):
        batch = mixed.sample(n)
        assert len(batch) == n
        drawn += counts(batch, len(weights))
        assert np.abs(drawn - total * np.divide(weights, sum(weights))).max() < 1 + 1e-9


def test_sources_are_interleaved_and_named():
    low, high = table(5), table()
    high.writer().extend({"x": np.arange(100, 105)})
    batch = sr.mix([low.sampler(), high.sampler()], [3, 1]).sample(64)
    assert batch.source.dtype == np.int64
    assert (batch.source == (batch.x >= 100)).all()
    assert all(counts(part) == [3, 1] for part in batch.split(4))


def test_without_weights_shares_follow_the_lengths():
    growing, full = table(), table(30)
    mixed = sr.mix([growing.sampler(), full.sampler()])
    assert counts(mixed.sample(8)) == [0, 8]
    growing.writer().extend({"x": np.arange(10)})
    assert counts(mixed.sample(8)) == [2, 6]
    for buffer in growing, full:
        buffer.clear()
    assert len(mixed.sample(0)) == 0
    with pytest.raises(sr.NotEnoughData, match="empty"):
        mixed.sample(1)


@pytest.mark.parametrize("order", [sr.Fifo(), sr.Fifo(partial=True), sr.Epochs(), sr.Uniform()])
@pytest.mark.parametrize("options", [{}, {"max_uses": 1}])
def test_a_failed_draw_takes_nothing_from_any_sampler(order, options):
    ready, late = table(8), table()
    sampler, twin = (ready.sampler(order=order, seed=1, **options) for _ in range(2))
    mixed = sr.mix([sampler, late.sampler(order=sr.Fifo(partial=True))], [1, 1])
    late.writer().add({"x": 0})
    with pytest.raises(sr.NotEnoughData, match="sampler 1"):
        mixed.sample(8)
    with pytest.raises(sr.Timeout):
        mixed.sample(8, timeout=0.02)
    late.writer().extend({"x": [1, 2, 3]})
    sources = mixed.sample(8).group_by("source")
    assert sources[1].x.tolist() == [0, 1, 2, 3]
    assert sources[0].x.tolist() == twin.sample(4).x.tolist()
    assert_same(sampler.sample(4), twin.sample(4))


def test_the_next_pass_fills_up_a_share():
    passes = table(5).sampler(order=sr.Epochs())
    mixed = sr.mix([passes, table(1).sampler()], [1, 1])
    batch = sr.Batch.cat(mixed.sample(6) for _ in range(5))
    assert counts(batch) == [15, 15]
    assert np.bincount(batch.x[batch.source == 0]).tolist() == [3] * 5
    assert passes.epoch == 3


def test_a_pass_that_has_no_successor_gives_a_short_batch():
    once = table(3).sampler(order=sr.Epochs(), max_uses=1)
    assert counts(sr.mix([once, table(1).sampler()], [1, 1]).sample(8)) == [3, 4]


def test_weights_probabilities_and_floats_are_made_alike():
    def floats(dtype):
        buffer = sr.create(None, sr.Schema.table({"x": sr.Field(2, dtype)}), 10)
        buffer.writer().extend({"x": [[0.5, 1], [0.5, 1]]}, priority=[1, 4])
        return buffer

    narrow, wide, order = floats("float32"), floats("float64"), sr.Prioritized(1, 1)
    batch = sr.mix([narrow.sampler(), wide.sampler(order=order, seed=0)]).sample(200)
    assert batch.x.dtype == np.float64
    assert (batch.x == [0.5, 1]).all()
    assert "probability" not in batch
    assert set(batch.weight[batch.source == 0]) == {1}
    assert set(batch.weight[batch.source == 1].round(3)) == {0.25, 1}
    batch = sr.mix([wide.sampler(order=order), narrow.sampler(order=order)]).sample(4)
    assert (batch.x.dtype, batch.probability.shape) == (np.float64, (4,))
    assert "weight" not in sr.mix([wide.sampler(), narrow.sampler()]).sample(4)


@pytest.mark.parametrize(("max_length", "padding"), [(None, 0), (5, 2)])
def test_episodes_are_padded_alike(max_length, padding):
    (short, _), (long, _) = filled("1 2T"), filled("5 6 7 8X")
    samplers = [short.sampler(sr.Episodes(max_length)), long.sampler(sr.Episodes())]
    batch = sr.mix(samplers, [1, 1]).sample(2)
    assert batch.obs.tolist() == [[1, 0, 0] + [0] * padding, [5, 6, 7] + [0] * padding]
    assert (batch.mask == (batch.obs > 0)).all()
    assert (batch.id[~batch.mask] == -1).all()


def test_priorities_go_back_to_their_own_buffers():
    buffers = [table(2), table(2)]
    mixed = sr.mix([buffer.sampler(order=sr.Fifo()) for buffer in buffers])
    batch = mixed.sample(4)
    values = 10.0 * batch.source + batch.x + 2
    for bad_values, bad_source in [
        (np.where(batch.source == 1, np.nan, values), batch.source),
        (values[:3], batch.source),
        (values, batch.source + 1),
        (values, -batch.source),
        (values, batch.source[:3]),
    ]:
        with pytest.raises(sr.SchemaError):
            mixed.update_priorities(batch.id, bad_values, bad_source)
        assert all((buffer.read().priority == 1).all() for buffer in buffers)
    assert mixed.update_priorities(batch.id, values, batch.source) == 4
    np.testing.assert_allclose([it.read().priority for it in buffers], [[2, 3], [12, 13]], 1e-5)


def test_priorities_of_sequences_skip_the_burn_in():
    buffers = [filled("0 1 2 3T")[0] for _ in range(2)]
    unit = sr.Sequences(2, burn_in=1)
    mixed = sr.mix([buffer.sampler(unit, sr.Fifo()) for buffer in buffers])
    batch = mixed.sample(2)
    assert mixed.update_priorities(batch.id, [[np.nan, 2, 3], [np.nan, 4, 5]], batch.source) == 4
    assert mixed.update_priorities(batch.id, [6, 7], batch.source) == 2
    np.testing.assert_allclose([it.read().priority for it in buffers], [[6, 3, 1], [7, 5, 1]], 1e-5)


def test_what_cannot_be_mixed_is_refused():
    buffer, _ = filled("0 1 2T")
    one, other = buffer.sampler(), buffer.sampler()
    floats = sr.create(None, sr.Schema(sr.Field((), "float32"), sr.Field((), "int64")), 9)
    for samplers, weights, cause in [
        ([], None, "at least one"),
        (one, None, "list of samplers"),
        ([one, buffer], None, "list of samplers"),
        ([one, one], None, "twice"),
        ([one, table().sampler()], None, "obs"),
        ([one, floats.sampler()], None, "int32.*float32"),
        ([one, buffer.sampler(sr.Transitions(2, 0.9))], None, "discount"),
        ([buffer.sampler(sr.Sequences(n)) for n in (1, 2)], None, r"\[1\].*\[2\]"),
        *(([one, other], it, "weights") for it in ([1], [0, 0], [-1, 2], [1, np.nan], [np.inf, 1])),
        ([one, other], ["a", "b"], "weights"),
    ]:
        with pytest.raises(sr.SchemaError, match=cause):
            sr.mix(samplers, weights)


def test_batches_wait_for_a_queue_and_lose_nothing():
    queue = table(capacity=1000)
    mixed = sr.mix([queue.sampler(order=sr.Fifo()), table(3).sampler()], [1, 1])
    feeder = threading.Thread(target=lambda: [queue.writer().add({"x": x}) for x in range(100)])
    batches = mixed.batches(8, prefetch=2, timeout=60)
    feeder.start()
    batch = sr.Batch.cat(next(batches) for _ in range(25))
    feeder.join()
    assert batch.x[batch.source == 0].tolist() == list(range(100))


def test_mixes_that_share_samplers_in_opposite_orders_do_not_deadlock():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field(1 << 18, "uint8")}), 2)
    buffer.writer().add({"x": np.ones(1 << 18, np.uint8)})
    samplers, sizes = [buffer.sampler(), buffer.sampler()], []

    def draw(mixed):
        sizes.extend(len(mixed.sample(4)) for _ in range(100))

    threads = [threading.Thread(target=draw, args=[sr.mix(samplers[::way])]) for way in (1, -1)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sizes == [4] * 200
