"""An adapter's steps move to a buffer that fits, and nobody is left with the old one unawares."""

import os
import pickle
import stat

import numpy as np
import pytest
from gymnasium import spaces

import stepring as sr
from stepring import _adapters
from stepring._errors import Closed
from stepring.sb3 import ReplayBuffer

STEPS = 40


@pytest.fixture(autouse=True)
def no_free_rows(monkeypatch):
    monkeypatch.setattr(_adapters, "_START_ROW_BYTES", 0)


def trainer(shape=(1,), **options):
    space = spaces.Box(0, 1e6, shape)
    return ReplayBuffer(STEPS, space, spaces.Discrete(2), "cpu", episode_length=50, **options)


def add(adapter, numbers, done=True):
    """A step's reward is its number. Episodes of one step soon need more rows."""
    for number in numbers:
        adapter.add([[number]], [[number + 1]], [0], [number], [done], [{}])
    return adapter


def test_ids_totals_priorities_and_the_open_episode_survive_a_move():
    adapter = add(add(trainer(), range(3)), range(3, 6), done=False)
    buffer = adapter.buffer
    buffer.update_priorities(buffer.read().id, [9, 1, 2, 3, 4, 5])
    buffer.update_priorities(buffer.read().id[:1], [0])
    before, capacity = buffer.read(), buffer.capacity
    adapter._writer.move(buffer.schema, 2 * capacity)
    assert adapter.buffer is buffer and buffer.capacity == 2 * capacity
    for key, column in buffer.read().items():
        np.testing.assert_array_equal(column, before[key], key)
    add(adapter, [6])
    newest, stats = buffer.read()[-1], buffer.stats()
    assert (newest.id, newest.episode, newest.step) == (before.id[-1] + 1, 3, 3)
    assert newest.priority == pytest.approx(9)
    assert (stats["steps_written"], stats["episodes"], stats["mean_return"]) == (7, 4, 21 / 4)


@pytest.mark.parametrize("place", ["name", "file", "link"])
def test_handles_by_name_follow_and_samplers_say_that_they_cannot(place, tmp_path):
    name = "run" if place == "name" else tmp_path / "run"
    adapter = add(trainer(name=name), [0])
    if place != "name":
        os.chmod(name, 0o640)
    if place == "link":
        (tmp_path / "link").symlink_to(name)
    attached = sr.attach(tmp_path / "link" if place == "link" else name)
    unpickled, drawing = pickle.loads(pickle.dumps(attached)), sr.attach(name)
    learner, sampler = trainer(name=name), attached.sampler()
    drawing.sample(1), learner.sample(1)
    add(adapter, range(1, 100))
    assert drawing.sample(2000).reward.max() == learner.sample(2000).rewards.max() == 99
    assert attached.steps_written == unpickled.steps_written == 100
    for call in (lambda: sampler.sample(1), lambda: sampler.update_priorities([1], [1.0])):
        with pytest.raises(Closed, match="have moved"):
            call()
    if place != "name":
        assert stat.S_IMODE(os.stat(name).st_mode) == 0o640


def test_a_handle_of_a_temporary_buffer_raises_after_a_move():
    adapter = add(trainer(), [0])
    handle = pickle.loads(pickle.dumps(adapter.buffer))
    add(adapter, range(1, 100))
    with pytest.raises(Closed, match="no name leads to it"):
        len(handle)


def test_a_move_leaves_a_name_that_another_run_has_taken():
    adapter = add(trainer(name="run"), [0])
    handle = sr.attach("run")
    sr.remove("run")
    add(trainer(name="run"), [7])
    assert add(adapter, range(1, 100)).size() == STEPS
    assert sr.attach("run").read().reward.tolist() == [7]
    with pytest.raises(Closed, match="no name leads to it"):
        handle.read()


@pytest.mark.parametrize("name", [None, "run"])
def test_snapshots_and_recordings_go_on_after_moves(name, tmp_path):
    adapter = add(trainer(name=name), [0])
    watched = adapter.buffer if name is None else sr.attach(name)
    capacity = watched.capacity
    with sr.Snapshotter(watched, tmp_path / "snapshots"), sr.Recorder(watched, tmp_path / "all"):
        add(adapter, range(1, STEPS))
    assert watched.capacity > capacity
    for folder in ("snapshots", "all"):
        assert sr.load(tmp_path / folder).read().reward.tolist() == list(range(STEPS))


@pytest.mark.filterwarnings("ignore:a file was not written")
def test_a_recording_ends_whole_where_the_fields_change(tmp_path):
    adapter, frames = trainer((2, 1), frame_stack=2), np.float32([[[1], [2]]])
    adapter.add(frames, frames + 1, [0], [0], [False], [{}])
    with pytest.raises(Closed, match="other fields"), sr.Recorder(adapter.buffer, tmp_path):
        adapter.add(frames + 1, frames + 5, [0], [1], [False], [{}])
    assert sr.load(tmp_path).read().reward.tolist() == [0]
    assert adapter.buffer.read().obs.tolist() == [[[1], [2]], [[2], [3]]]
