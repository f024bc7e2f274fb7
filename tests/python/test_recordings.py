"""A recording has every step once, or says how many it lacks."""

import os
import random
import signal
import time

import h5py
import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, go_on, pairs, table
from stamping import actions, collect, flip, forked, names, reboot, stamp, stamped, until
from test_model import Twins

quietly = pytest.mark.filterwarnings("ignore::UserWarning")


def record_now(buffer, folder, **options):
    with sr.Recorder(buffer, folder, **options) as recorder:
        pass
    return recorder.steps, recorder.missed


def test_every_step_of_many_laps_is_recorded(tmp_path):
    buffer = stamped(capacity=40, lanes=2)
    with sr.Recorder(buffer, tmp_path) as recorder:
        writers = [buffer.writer(), buffer.writer()]
        for start in range(0, 3000, 10):
            for writer in writers:
                stamp(writer, range(start, start + 10))
    assert (recorder.steps, recorder.missed) == (6000, 0)
    assert len(names(tmp_path)) > 32
    loaded = sr.load(tmp_path)
    assert actions(loaded) == [[*range(3000)]] * 2
    assert (loaded.read().step == loaded.read().action % 7).all()
    stored = []
    for name in names(tmp_path):
        with h5py.File(tmp_path / name) as file:
            stored += file["action"][:][file["mask"][:] & (file["lane"][:] == 1)].tolist()
    assert stored == [*range(3000)]


@quietly
@pytest.mark.parametrize("seed", range(8))
def test_a_recording_holds_what_the_buffer_showed(tmp_path, seed):
    twins, seen = Twins(seed), {}
    # Mutable values are those of the moment when a step was recorded.
    twins.update = twins.update_priorities = twins.clear = twins.extend = twins.step
    with sr.Recorder(twins.buffer, tmp_path, compression="gzip" if seed == 0 else None):
        for _ in range(120):
            twins.run(1)
            steps = twins.buffer.read()
            seen |= {(steps.lane[at], steps.id[at]): steps[at : at + 1] for at in range(len(steps))}
    expected = sr.Batch.cat([seen[key] for key in sorted(seen)])
    assert_same(sr.load(tmp_path).read(), expected, ignore=("id", "episode"))


def test_an_episode_runs_on_from_one_file_to_the_next(tmp_path):
    buffer, writer = filled("1 2", stack=3)
    for steps in ("3", "4 5", "6T"):
        record_now(buffer, tmp_path)
        go_on(writer, steps)
    assert record_now(buffer, tmp_path) == record_now(buffer, tmp_path) == (5, 0)
    assert len(names(tmp_path)) == 4
    assert_same(sr.load(tmp_path).read(), buffer.read())
    assert sr.load(tmp_path / "part-000003.h5").read().obs.tolist() == [[1, 2, 3], [2, 3, 4]]


def test_a_table_is_recorded(tmp_path):
    buffer = table(capacity=10)
    with sr.Recorder(buffer, tmp_path):
        buffer.writer().extend({"x": np.arange(100)})
    assert sr.load(tmp_path).read().x.tolist() == [*range(100)]


def test_steps_from_before_a_load_count_as_missed(tmp_path):
    table(30, capacity=10).save(tmp_path / "snapshot.h5")
    buffer = sr.load(tmp_path / "snapshot.h5", capacity=50)
    with pytest.warns(UserWarning, match="20 steps"):
        assert record_now(buffer, tmp_path / "recording") == (10, 20)
        assert sr.load(tmp_path / "recording").read().x.tolist() == [*range(20, 30)]


def test_steps_that_are_cleared_are_recorded_all_the_same(tmp_path):
    buffer = stamped()
    with sr.Recorder(buffer, tmp_path), buffer.writer() as writer:
        for start in (0, 10, 20):
            stamp(writer, range(start, start + 10))
            buffer.clear()
    assert actions(sr.load(tmp_path)) == [[*range(30)]]


@pytest.mark.parametrize("limit", [{"every_seconds": 0.01}, {"file_bytes": 500}])
def test_a_file_is_due_by_time_or_by_size(tmp_path, limit):
    buffer = stamped()
    with sr.Recorder(buffer, tmp_path, **limit) as recorder:
        stamp(buffer.writer(), range(20))
        until(lambda: recorder.steps > 0)


def test_missed_steps_are_counted_and_never_bridged(tmp_path):
    buffer, writer = filled("0 1 2", capacity=4)
    assert record_now(buffer, tmp_path) == (2, 0)
    go_on(writer, "3 4 5 6 7 8 9")
    with pytest.warns(UserWarning, match="missed 4 steps"):
        assert record_now(buffer, tmp_path) == (5, 4)
    with pytest.warns(UserWarning, match="4 steps"):
        steps = sr.load(tmp_path).read()
    assert pairs(steps) == [(0, 1), (1, 2), (6, 7), (7, 8), (8, 9)]
    assert steps.step.tolist() == [0, 1, 0, 1, 2]


def record_for_ever(ready, buffer, folder, max_stall=10):
    sr.Recorder(buffer, folder, every_seconds=0.001, max_stall=max_stall)
    ready()
    time.sleep(600)


@quietly
@forked
def test_killed_recorders_leave_no_duplicate_and_an_exact_count(tmp_path, processes):
    buffer, rng = stamped(capacity=4000, lanes=2), random.Random(0)
    collectors = [processes.start_and_wait(collect, buffer) for _ in range(2)]
    for _ in range(5):
        before = len(names(tmp_path))
        recorder = processes.start_and_wait(record_for_ever, buffer, tmp_path)
        until(lambda before=before: len(names(tmp_path)) > before + 1)
        time.sleep(rng.uniform(0, 0.02))
        processes.kill(recorder)
    processes.kill(*collectors)
    steps, missed = record_now(buffer, tmp_path)
    lanes = actions(sr.load(tmp_path))
    assert all(lane == sorted(set(lane)) for lane in lanes)
    assert (steps, steps + missed) == (sum(map(len, lanes)), buffer.steps_written)
    assert all(name.startswith("part-") for name in names(tmp_path))


@quietly
@forked
def test_a_stopped_recorder_holds_no_collector_up_for_long(tmp_path, processes):
    buffer = stamped(capacity=100)
    recorder = processes.start_and_wait(record_for_ever, buffer, tmp_path, 0.05)
    os.kill(recorder.pid, signal.SIGSTOP)
    stamp(buffer.writer(timeout=30), range(1000))
    os.kill(recorder.pid, signal.SIGCONT)
    until(lambda: "part-000001.h5" in names(tmp_path))
    processes.kill(recorder)
    steps, missed = record_now(buffer, tmp_path)
    assert (steps + missed, missed > 0) == (1000, True)
    assert actions(sr.load(tmp_path))[0][-len(buffer) :] == actions(buffer)[0]


def test_a_restored_buffer_is_recorded_from_where_it_resumed(tmp_path):
    buffer, folder = stamped(), tmp_path / "recording"
    stamp(buffer.writer(), range(10))
    buffer.save(tmp_path / "snapshot.h5")
    stamp(buffer.writer(), range(10, 15))
    record_now(buffer, folder)
    restored = sr.load(tmp_path / "snapshot.h5")
    stamp(restored.writer(), range(100, 120))
    assert record_now(restored, folder) == (35, 0)
    assert actions(sr.load(folder)) == [[*range(15), *range(100, 120)]]


def test_a_buffer_is_recorded_from_where_a_reboot_left_it(tmp_path):
    buffer, folder = stamped(tmp_path / "ring"), tmp_path / "recording"
    stamp(buffer.writer(), range(10))
    buffer.flush()
    stamp(buffer.writer(), range(10, 15))
    record_now(buffer, folder)
    buffer.close()
    reboot(tmp_path / "ring")
    buffer = sr.attach(tmp_path / "ring")
    kept = len(buffer)
    stamp(buffer.writer(), range(100, 120))
    assert (record_now(buffer, folder), kept >= 10) == ((35, 0), True)
    assert actions(sr.load(folder)) == [[*range(15), *range(100, 120)]]


def test_a_folder_takes_one_recorder_and_one_schema(tmp_path):
    buffer = stamped()
    stamp(buffer.writer(), range(3))
    with sr.Recorder(buffer, tmp_path), pytest.raises(sr.AlreadyExists, match="another recorder"):
        sr.Recorder(buffer, tmp_path)
    with pytest.raises(sr.SchemaError, match="another schema"):
        sr.Recorder(stamped(width=5), tmp_path)


def test_a_damaged_part_is_named_and_the_rest_loads_without_it(tmp_path):
    buffer, writer = filled("0")
    for steps in ("1", "2", "3"):
        go_on(writer, steps)
        record_now(buffer, tmp_path)
    middle = tmp_path / "part-000002.h5"
    with h5py.File(middle) as file:
        at = file["obs"].id.get_offset()
    flip(middle, at)
    with pytest.raises(sr.FormatError, match="part-000002"):
        sr.load(tmp_path)
    middle.unlink()
    with pytest.warns(UserWarning, match="part-000002"):
        steps = sr.load(tmp_path).read()
    assert (pairs(steps), steps.step.tolist()) == ([(0, 1), (2, 3)], [0, 0])


@quietly
def test_collectors_wait_for_a_recorder_whose_folder_cannot_be_written(tmp_path):
    buffer, folder = table(capacity=100), tmp_path / "recording"
    with sr.Recorder(buffer, folder) as recorder:
        folder.rename(tmp_path / "away")
        with pytest.raises(sr.Timeout, match="recording"):
            buffer.writer(timeout=0.3).extend({"x": np.arange(1000)})
        (tmp_path / "away").rename(folder)
    assert recorder.missed == 0
    assert sr.load(folder).read().x.tolist() == [*range(buffer.steps_written)]


def test_a_recording_of_many_files_goes_into_other_lanes(tmp_path):
    buffer = stamped(lanes=3)
    writers = [buffer.writer(lane) for lane in range(3)]
    for start in range(0, 200, 5):
        for writer in writers:
            stamp(writer, range(start, start + 5))
        record_now(buffer, tmp_path)
    for options in ({"lanes": 1}, {"lanes": 2}, {"capacity": 600}):
        steps = sr.load(tmp_path, **options).read()
        assert sorted(steps.action) == sorted([*range(200)] * 3)
        assert (steps.step == steps.action % 7).all()
