"""A load, restore or append keeps every step that has room, or refuses and changes nothing."""

import os
import signal
import threading

import numpy as np
import pytest

import stepring as sr
from filing import transitions, write
from notation import assert_same, table
from stamping import actions, stamp, stamped, unordered, until

pytestmark = pytest.mark.filterwarnings("error")
NUMBER, MUTABLE = sr.Field((), "int64"), sr.Field((), "int64", mutable=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.h5"


@pytest.mark.parametrize("lanes", [None, 3])
@pytest.mark.parametrize("length", [1, 4, 500])
@pytest.mark.parametrize("capacity", [1, 999, 1000, 5000])
def test_the_capacity_of_a_load_counts_steps(path, capacity, length, lanes):
    steps = transitions([length] * (1000 // length))
    buffer = sr.load(write(path, steps), capacity=capacity, lanes=lanes)
    assert sorted(buffer.read().reward) == steps["reward"][-capacity:].tolist()
    assert capacity <= buffer.capacity <= 2 * capacity + 1010


@pytest.mark.parametrize("lanes", [2, 4])
def test_a_full_snapshot_keeps_every_step_in_other_lanes(path, lanes):
    buffer = sr.create(None, sr.Schema(sr.Field((), "int64", stack=4), NUMBER), 100)
    (writer := buffer.writer()).reset(0)
    for step in range(99):
        writer.step(0, step + 1, 1.0, False, False)
    buffer.save(path)
    assert unordered(sr.load(path, lanes=lanes).read()) == unordered(buffer.read())
    with pytest.raises(sr.NoSpace, match="raise the capacity"):
        sr.create("other", buffer.schema, 100, lanes, restore=path)
    assert sr.list_buffers() == []


def test_a_restore_moves_steps_out_of_a_lane_that_is_too_short(path):
    buffer = stamped(lanes=2)
    stamp(buffer.writer(0), range(100))
    stamp(buffer.writer(1), range(700, 710))
    buffer.save(path)
    restored = stamped(capacity=150, lanes=2, restore=path)
    assert (unordered(restored.read()), restored.steps_written) == (unordered(buffer.read()), 110)


@pytest.mark.parametrize(("saved", "loaded"), [(4, 2), (1, 4), (3, 1)])
def test_the_oldest_steps_are_overwritten_first_in_other_lanes(path, saved, loaded):
    buffer = stamped(capacity=1200 * saved, lanes=saved)
    for lane in range(saved):
        stamp(buffer.writer(lane), range(1001))
    buffer.save(path)
    buffer = sr.load(path, lanes=loaded)
    for lane in range(loaded):
        stamp(buffer.writer(lane), range(7000, 7000 + 500 * saved // loaded))
    old = [step for lane in actions(buffer) for step in lane if step < 7000]
    assert min(old) > 200 and sum(step > 800 for step in old) == 200 * saved


def test_one_fast_collector_does_not_size_every_lane_of_its_recording(tmp_path):
    buffer = stamped(capacity=64 * 100, lanes=64)
    with sr.Recorder(buffer, tmp_path):
        for lane in range(64):
            stamp(buffer.writer(lane), [lane])
        stamp(buffer.writer(0), range(700, 2700))
    loaded = sr.load(tmp_path)
    assert len(loaded) == 2064 and loaded.capacity < 3 * 2064


def test_an_append_takes_the_free_rows_and_overwrites_nothing(path):
    stamp((demos := stamped()).writer(), range(700, 840))
    demos.save(path)
    buffer = stamped(capacity=300, lanes=3)
    stamp(buffer.writer(0), range(85))
    buffer.load(path)
    steps = sorted(step for lane in actions(buffer) for step in lane)
    assert steps == [*range(85), *range(700, 840)]
    before, stats = buffer.read(), buffer.stats()
    assert stats["episodes"] == 32
    with pytest.raises(sr.NoSpace, match="free"):
        buffer.load(path)
    assert_same(buffer.read(), before)
    assert buffer.stats() == stats
    buffer.clear()
    buffer.load(path)
    assert (len(buffer), buffer.steps_written) == (140, 365)


def test_an_empty_buffer_takes_the_newest_steps_of_a_larger_file(path):
    table(100).save(path)
    buffer = table(capacity=10)
    buffer.load(path)
    assert buffer.read().x.tolist() == [*range(90, 100)]


def test_an_append_that_is_interrupted_leaves_no_step(path):
    table(3000, capacity=3000).save(path)
    buffer = table(3000, capacity=3000)
    lease = []
    # A lease on cleared rows stops the append when it has filled the spare ones.
    holder = threading.Thread(target=lambda: lease.append(buffer.sampler(seed=0).lease(5)))
    holder.start()
    holder.join()
    buffer.clear()

    def interrupt():
        until(lambda: buffer.stats()["lanes"][0]["writer_pid"])
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        buffer.load(path)
    assert (len(buffer), buffer.steps_written) == (0, 3000)
    lease[0].close()
    buffer.load(path)
    assert (buffer.read().x.tolist(), buffer.steps_written) == ([*range(3000)], 6000)


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"estimate": MUTABLE}, "value"), ({}, "value"), ({"value": MUTABLE, "new": MUTABLE}, "new")],
)
def test_a_restore_neither_drops_a_column_nor_makes_one_up(path, fields, named):
    buffer = sr.create(None, sr.Schema.table({"x": NUMBER, "value": MUTABLE}), 10)
    buffer.writer().add({"x": 1, "value": 5})
    buffer.save(path)
    with pytest.raises(sr.SchemaError, match=named):
        sr.create(None, sr.Schema.table({"x": NUMBER} | fields), 10, restore=path)


def test_a_saved_step_has_its_mutable_fields_from_one_update(path):
    buffer = sr.create(None, sr.Schema.table({"a": MUTABLE, "b": MUTABLE}), 2000)
    ids, done = buffer.writer().extend({"a": [0] * 2000, "b": [0] * 2000}), threading.Event()

    def update():
        while not done.is_set():
            same = np.full(2000, np.random.randint(1 << 30))
            buffer.update(ids, {"a": same, "b": same})

    (updater := threading.Thread(target=update)).start()
    try:
        for _ in range(15):
            buffer.save(path)
            steps = sr.load(path).read()
            np.testing.assert_array_equal(steps.a, steps.b)
    finally:
        done.set()
        updater.join()
