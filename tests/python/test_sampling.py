"""Batches, `out=`, iteration and leases."""

import gc
import itertools
import threading

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, every, filled, flat, go_on, pairs, table

STEP_KEYS = {"obs", "action", "reward", "next_obs", "terminated", "truncated", "id"}


def test_a_batch_has_the_fields_and_the_ids():
    buffer, _writer = filled("0 1 2T")
    assert buffer.sample(1).keys() == STEP_KEYS
    assert buffer.sampler(fields=["obs", "step"]).sample(1).keys() == {"obs", "step", "id"}
    assert table(1).sample(1).keys() == {"x", "id"}


def test_fields_may_name_part_of_a_dict():
    field = sr.Field((), "int8")
    buffer = sr.create(None, sr.Schema({"a": field, "b": field}, field), 10)
    with buffer.writer() as writer:
        writer.reset({"a": 1, "b": 2})
        writer.step(0, {"a": 3, "b": 4}, 0, False, False)
    batch = every(buffer, fields=["obs/a", "next_obs/b"])
    assert_same(batch, {"obs/a": np.int8([1]), "next_obs/b": np.int8([4])}, ignore=["id"])


@pytest.mark.parametrize("unit", [sr.Transitions(), sr.Sequences(2), sr.Episodes(3)])
@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized(), sr.Fifo(), sr.Epochs()])
def test_a_draw_of_nothing_is_an_empty_batch_even_from_an_empty_buffer(unit, order):
    (empty, _), (full, _) = filled(), filled("0 1 2T")
    assert_same(empty.sampler(unit, order).sample(0), full.sampler(unit, order).sample(1)[:0])


def test_a_later_call_never_changes_an_earlier_batch():
    buffer = table(100)
    sampler = buffer.sampler()
    kept = [(batch.x[1:], batch.x[1:].copy()) for batch in map(sampler.sample, [8] * 20)]
    buffer.writer().extend({"x": range(1000, 1300)})
    for _ in range(20):
        sampler.sample(8).x[:] = -1
    assert all((view == copy).all() for view, copy in kept)
    assert buffer.read().x.min() == 1200


@pytest.mark.parametrize(
    "unit", [sr.Transitions(2, 0.5), sr.Sequences(3, pad=True), sr.Episodes(4)]
)
def test_out_is_filled_in_place(unit):
    buffer, _writer = filled("1 2 3 4T", "10 11X", "20 21 22T", stack=2)
    plain, reusing = (buffer.sampler(unit, sr.Prioritized(), seed=0) for _ in range(2))
    earlier = buffer.sampler(unit, sr.Prioritized()).sample(8)
    own = {key: np.ones_like(array) for key, array in earlier.items()}
    for out in (earlier, own, earlier):
        arrays, expected = flat(out), plain.sample(8)
        batch = reusing.sample(8, out=out)
        assert (batch is out) == (out is earlier)
        assert_same(batch, expected)
        assert_same(arrays, expected)
        assert all(np.shares_memory(batch[key], array) for key, array in arrays.items())


@pytest.mark.parametrize(
    "bad",
    [
        np.zeros(3, np.int64),
        np.zeros((4, 1, 2), np.int64),
        np.zeros(4, np.float64),
        np.zeros(4, ">i8"),
        np.zeros(8, np.int64)[::2],
        np.frombuffer(bytes(32), np.int64),
        [0, 0, 0, 0],
    ],
    ids=["short", "shape", "dtype", "byte order", "strided", "read-only", "list"],
)
def test_an_out_that_cannot_be_filled_is_refused_before_the_draw(bad):
    sampler = table(4).sampler(order=sr.Fifo())
    with pytest.raises(sr.SchemaError, match="x"):
        sampler.sample(4, out={"x": bad, "id": np.zeros(4, np.int64)})
    assert sampler.sample(4).x.tolist() == [0, 1, 2, 3]


def test_arrays_of_out_that_overlap_are_refused():
    both = np.zeros(6, np.int64)
    with pytest.raises(sr.SchemaError, match="shares memory"):
        table(4).sample(4, out={"x": both[:4], "id": both[2:]})


def test_a_short_batch_is_the_first_rows_of_out():
    out = {"x": np.full(5, -7)}
    batch = table(3).sampler(order=sr.Fifo(partial=1)).sample(5, out=out)
    assert (batch.x.tolist(), len(batch.id), out["x"].tolist()) == ([0, 1, 2], 3, [0, 1, 2, -7, -7])


@pytest.mark.parametrize("unit", [sr.Transitions(2, 0.5), sr.Sequences(3, first_only=["obs"])])
def test_a_batch_large_enough_for_tiles_and_threads_is_right(unit):
    frame = sr.Field((9001,), "uint8", stack=2)
    buffer = sr.create(None, sr.Schema(frame, sr.Field((), "int64")), 100)
    with buffer.writer() as writer:
        writer.reset(np.zeros(9001, np.uint8))
        for t in range(1, 90):
            writer.step(t, np.full(9001, t, np.uint8), 0, False, False)
    batch = buffer.sampler(unit, seed=0).sample(333)
    first = batch.action.reshape(333, -1)[:, 0]
    last = batch.action if "mask" in batch else np.minimum(first + 1, 89)
    assert (batch.obs[:, 1] == first[:, None] - 1).all()
    assert (batch.next_obs == (last[..., None] + [-1, 0])[..., None]).all()


def test_too_little_data_says_how_much_there_is():
    with pytest.raises(sr.NotEnoughData):
        table().sample(1)
    with pytest.raises(sr.Timeout):
        table().sampler().sample(1, timeout=0.1)
    with pytest.raises(sr.NotEnoughData, match="37"):
        table(37).sampler(order=sr.Uniform(replace=False)).sample(50)
    with pytest.raises(sr.NotEnoughData, match=r"\b3\b"):
        filled("0 1 2 3")[0].sampler(sr.Episodes()).sample(1)


def test_an_absurd_batch_size_is_an_error_not_a_crash():
    with pytest.raises((sr.Error, MemoryError)):
        table(1).sample(2**60)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_wait_for_data_and_lose_none(prefetch):
    buffer = table()
    feeder = threading.Timer(0.05, lambda: buffer.writer().extend({"x": range(7)}))
    feeder.start()
    batches = buffer.sampler(order=sr.Fifo()).batches(3, prefetch=prefetch, timeout=30)
    assert [batch.x.tolist() for batch in itertools.islice(batches, 2)] == [[0, 1, 2], [3, 4, 5]]
    feeder.join()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_give_up_after_their_timeout(prefetch):
    with pytest.raises(sr.Timeout):
        next(table().sampler().batches(1, prefetch=prefetch, timeout=0.05))


def test_prefetching_keeps_the_seeded_order_and_leaves_no_thread():
    buffer, before = table(100), set(threading.enumerate())
    plain = buffer.sampler(seed=1)
    for batch in itertools.islice(buffer.sampler(seed=1).batches(4, prefetch=3), 10):
        assert_same(batch, plain.sample(4))
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_priorities_can_be_updated_while_batches_are_prefetched():
    sampler = table(10).sampler(order=sr.Prioritized(alpha=1), seed=0)
    for batch in itertools.islice(sampler.batches(64, prefetch=2), 50):
        sampler.update_priorities(batch.id, np.where(batch.x == 3, 1e3, 0))
    assert set(batch.x) == {3}


def test_threads_may_share_a_sampler():
    sampler, seen = table(400, capacity=400).sampler(order=sr.Fifo()), []

    def draw():
        for _ in range(50):
            seen.extend(sampler.sample(2, timeout=30).x)

    threads = [threading.Thread(target=draw) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(400))


def test_a_lease_points_into_the_segment():
    buffer, _writer = filled("1 2 3 4 5T", stack=2)
    sampler = buffer.sampler(sr.Transitions(min_step=1), sr.Fifo())
    with sampler.lease(2) as lease:
        first, second = lease[0], lease[1]
        assert lease.id.tolist() == buffer.read().id[1:3].tolist()
        assert (first.obs.tolist(), first.next_obs.tolist(), first.action) == ([1, 2], [2, 3], 103)
        assert np.shares_memory(first.obs, first.next_obs)
        assert np.shares_memory(first.next_obs, second.obs)
        assert [item.id for item in lease] == [first.id, lease[-1].id]
        with pytest.raises(IndexError):
            lease[2]
        with pytest.raises(ValueError, match="read-only"):
            first.obs[0] = 9
        with pytest.raises(ValueError, match="WRITEABLE"):
            first.obs.flags.writeable = True
    with pytest.raises((sr.Error, ValueError)):
        lease[0]


def test_a_leased_array_stays_safe_to_read_after_everything_is_gone():
    buffer, writer = filled("1 2 3T", stack=2, name="brief")
    with buffer.sampler(sr.Transitions(min_step=1)).lease(1) as lease:
        obs = lease[0].obs
    writer.close()
    buffer.close()
    sr.remove("brief")
    del buffer, writer, lease
    gc.collect()
    assert obs.tolist() == [1, 2]


def test_a_writer_is_not_left_waiting_for_its_own_threads_lease():
    buffer, writer = filled("1 2 3", capacity=4, stack=2)
    with buffer.sampler(sr.Transitions(min_step=1)).lease(1) as lease:
        with pytest.raises(sr.Timeout, match="lease"):
            go_on(writer, "7 " * 10_000)
        assert lease[0].obs.tolist() == [1, 2]
    writer.reset(8)
    go_on(writer, "9 " * 200)
    assert pairs(buffer.read())[-1] == ([9, 9], [9, 9])


def test_leases_may_overlap():
    buffer = table(4, capacity=4)
    sampler, writer = buffer.sampler(order=sr.Fifo()), buffer.writer()
    with sampler.lease(1) as outer:
        with sampler.lease(1) as inner:
            assert (outer[0].x, inner[0].x, sampler.sample(1).x[0]) == (0, 1, 2)
        with pytest.raises(sr.Timeout):
            for _ in range(10_000):
                writer.add({"x": 9})
        assert outer[0].x == 0
