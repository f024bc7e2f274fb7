"""Another run's steps are never destroyed, joined or trained on unasked."""

import os
import random
import shutil

import h5py
import numpy as np
import pytest

import stepring as sr
from filing import transitions, write
from stamping import actions, names, stamp, stamped


def run(steps, name=None, **options):
    buffer = stamped(name, **options)
    with buffer.writer(0) as writer:
        stamp(writer, steps)
    return buffer


def snapshot(buffer, folder, **options):
    sr.Snapshotter(buffer, folder, **options).close()


def record(buffer, folder):
    with sr.Recorder(buffer, folder) as recorder:
        pass
    return recorder.steps, recorder.missed


def held(buffer):
    return sorted(step for lane in actions(buffer) for step in lane)


def test_a_fresh_run_is_refused_the_folder_of_the_run_before(tmp_path):
    snapshot(run(range(10)), tmp_path)
    with pytest.raises(sr.AlreadyExists, match=r"another run.*restore"):
        sr.Snapshotter(run(range(5)), tmp_path)
    assert len(sr.load(tmp_path)) == 10


def test_two_runs_do_not_begin_in_one_folder(tmp_path):
    with (
        sr.Snapshotter(run([1]), tmp_path),
        pytest.raises(sr.AlreadyExists, match="another buffer"),
    ):
        sr.Snapshotter(run([2]), tmp_path)


def test_restored_runs_of_any_size_rotate_their_ancestors_snapshots(tmp_path):
    sizes = [(100, 1), (200, 1), (300, 3), (300, 3), (150, 1)]
    for start, (capacity, lanes) in enumerate(sizes):
        buffer = run([start], capacity=capacity, lanes=lanes, restore=tmp_path)
        snapshot(buffer, tmp_path, keep=2)
    assert (held(buffer), buffer.steps_written) == ([0, 1, 2, 3, 4], 5)
    assert names(tmp_path) == ["snapshot-000004.h5", "snapshot-000005.h5"]


def test_going_back_keeps_the_snapshots_of_the_abandoned_branch(tmp_path):
    snapshot(run([1]), tmp_path)
    snapshot(run([2], restore=tmp_path), tmp_path)
    again = run([3], restore=tmp_path / "snapshot-000001.h5")
    for _ in range(2):
        snapshot(again, tmp_path, keep=1)
    assert [held(sr.load(tmp_path / name)) for name in names(tmp_path)] == [[1, 2], [1, 3]]


def test_a_leftover_does_not_win_over_newer_snapshots(tmp_path):
    leftover = run(range(10), "replay", restore=tmp_path)
    snapshot(leftover, tmp_path)
    assert len(stamped("replay", exist_ok=True, restore=tmp_path)) == 10
    snapshot(run(range(10, 50), restore=tmp_path), tmp_path)
    with pytest.raises(sr.AlreadyExists, match="newer steps"):
        stamped("replay", exist_ok=True, restore=tmp_path)
    with pytest.raises(sr.AlreadyExists, match="lacks"):
        sr.Snapshotter(leftover, tmp_path)
    run([1], "stranger")
    with pytest.raises(sr.AlreadyExists, match="another run"):
        stamped("stranger", exist_ok=True, restore=tmp_path)
    assert len(sr.load(tmp_path)) == 50


def test_a_stray_file_is_not_taken_for_the_newest_snapshot(tmp_path):
    snapshot(buffer := run([1]), tmp_path)
    run([9]).save(tmp_path / "evaluation.h5")
    assert held(stamped(restore=tmp_path)) == [1]
    stamp(buffer.writer(), [2])
    buffer.save(tmp_path / "final.h5")
    assert held(stamped(restore=tmp_path)) == [1, 2]
    os.remove(tmp_path / "snapshot-000001.h5")
    with pytest.raises(sr.FormatError, match="different runs"):
        sr.load(tmp_path)


def test_a_restore_does_not_go_back_past_a_later_releases_snapshot(tmp_path):
    for _ in range(2):
        snapshot(run([1], restore=tmp_path), tmp_path)
    with h5py.File(tmp_path / "snapshot-000002.h5", "r+") as file:
        file.attrs["stepring_version"] = 1000
    with pytest.raises(sr.FormatError, match="version 1000"):
        stamped(restore=tmp_path)


def test_a_folder_that_is_being_rotated_always_has_a_snapshot(tmp_path):
    snapshot(buffer := run(range(5)), tmp_path)
    for number in range(1500):
        (tmp_path / f"run-{number}").mkdir()
    with sr.Snapshotter(buffer, tmp_path, every_seconds=0.001, keep=1):
        assert {len(stamped(restore=tmp_path)) for _ in range(100)} == {5}


def test_a_name_stands_only_for_the_file_that_it_was_loaded_from(tmp_path):
    medium, expert = (write(tmp_path / it, transitions()) for it in ("medium.h5", "expert.h5"))
    sr.load(medium, "demos", capacity=10, exist_ok=True)
    moved = medium.rename(tmp_path / "moved.h5")
    assert len(sr.load(moved, "demos", capacity=10, exist_ok=True)) == 10
    for path, options in [
        (expert, {}),
        (shutil.copy(moved, medium), {}),
        (moved, {"capacity": 11}),
        (moved, {"lanes": 2}),
        (moved, {"keys": {"action": "reward"}}),
    ]:
        with pytest.raises(sr.AlreadyExists, match="differs"):
            sr.load(path, "demos", exist_ok=True, **options)


def test_a_recording_is_of_one_run(tmp_path):
    record(run([1]), tmp_path)
    with pytest.raises(sr.AlreadyExists, match="another run"):
        sr.Recorder(run([2]), tmp_path)
    with sr.Recorder(run([1]), tmp_path / "new"), pytest.raises(sr.AlreadyExists, match="recorder"):
        sr.Recorder(run([2]), tmp_path / "new")


def test_a_run_that_was_restored_from_its_recording_is_not_recorded_twice(tmp_path):
    record(run(range(10)), tmp_path)
    assert record(run(range(10, 15), restore=tmp_path), tmp_path) == (15, 0)
    assert held(sr.load(tmp_path)) == [*range(15)]


def test_a_recording_is_refused_if_it_cannot_tell_which_steps_it_has(tmp_path):
    record(buffer := run(range(10)), tmp_path / "recording")
    stamp(buffer.writer(), range(10, 20))
    buffer.save(tmp_path / "ahead.h5")
    with pytest.raises(sr.AlreadyExists, match="other lanes"):
        sr.Recorder(sr.load(tmp_path / "ahead.h5", lanes=2), tmp_path / "recording")


@pytest.mark.parametrize("seed", range(20))
def test_each_step_is_recorded_once_through_any_restores(tmp_path, seed):
    rng, buffer, folder = random.Random(seed), stamped(lanes=2), tmp_path / "recording"
    saved, expected, written = [], set(), 0
    for _ in range(25):
        move = rng.choice(["write", "write", "save", "restore", "record"])
        if move == "write":
            stamp(buffer.writer(rng.randrange(2)), range(written, written := written + 5))
        elif move == "save":
            saved.append(tmp_path / f"{len(saved)}.h5")
            buffer.save(saved[-1])
        elif move == "restore" and saved:
            buffer = stamped(capacity=rng.choice([1000, 2000]), lanes=2, restore=rng.choice(saved))
        elif move == "record":
            expected |= set(held(buffer))
            assert record(buffer, folder) == (len(expected), 0)
    if expected:
        assert held(sr.load(folder)) == sorted(expected)


def test_a_folder_with_both_loads_as_the_recording_and_restores_the_snapshot(tmp_path):
    buffer = stamped(capacity=50)
    with sr.Recorder(buffer, tmp_path), sr.Snapshotter(buffer, tmp_path):
        stamp(buffer.writer(), range(300))
    assert held(sr.load(tmp_path)) == [*range(300)]
    restored = stamped(capacity=50, restore=tmp_path)
    np.testing.assert_array_equal(restored.read().id, buffer.read().id)
    stamp(buffer.writer(), [300])
    snapshot(buffer, tmp_path)
    with pytest.raises(sr.FormatError, match="steps that it lacks"):
        sr.load(tmp_path)
