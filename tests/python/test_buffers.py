"""Creating, finding, reading and removing buffers."""

import gc
import json
import os
import pickle
import stat
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, flat, go_on, pairs, scalar_schema, table, write
from programs import run, with_small_disk

MEGABYTE_ROWS = sr.Schema.table({"x": sr.Field((1 << 20,), "uint8")})


def test_a_named_buffer_lives_until_it_is_removed(shared_dir):
    buffer, writer = filled("0 1 2T", name="replay")
    writer.close()
    buffer.close()
    assert sr.list_buffers() == ["replay"]
    assert stat.S_IMODE((shared_dir / "stepring.replay").stat().st_mode) == 0o600
    again = sr.attach("replay")
    assert (again.name, again.schema, again.capacity) == ("replay", scalar_schema(), 100)
    sr.remove("replay")
    assert sr.list_buffers() == os.listdir(shared_dir) == []
    assert pairs(again.read()) == [(0, 1), (1, 2)]
    for call in (sr.attach, sr.remove):
        with pytest.raises(sr.NotFound, match="replay"):
            call("replay")


def test_a_temporary_buffer_has_no_name(shared_dir):
    buffer = table(3)
    assert (buffer.name, len(buffer), os.listdir(shared_dir)) == (None, 3, [])


@pytest.mark.parametrize("form", [str, lambda path: path], ids=["str", "Path"])
def test_a_path_is_a_file_there(tmp_path, form):
    path = tmp_path / "big.ring"
    table(3, name=form(path)).close()
    assert (path.is_file(), sr.list_buffers()) == (True, [])
    assert sr.attach(form(path)).read().x.tolist() == [0, 1, 2]
    sr.remove(form(path))
    assert not path.exists()


def test_a_relative_path_object_is_a_file_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handle = pickle.dumps(table(3, name=type(tmp_path)("here")))
    monkeypatch.chdir("/")
    assert (os.listdir(tmp_path), len(pickle.loads(handle))) == (["here"], 3)


@pytest.mark.parametrize("name", ["with space", "naïve-缓冲", "a.b", "..", "-x"])
def test_a_name_stays_text(name):
    table(1, name=name)
    assert (sr.list_buffers(), sr.attach(name).name) == ([name], name)


@pytest.mark.parametrize("name", ["", "a\0b", "x" * 300])
def test_an_impossible_name_is_refused(name, shared_dir):
    with pytest.raises(sr.Error, match="name"):
        table(name=name)
    assert os.listdir(shared_dir) == []


def test_exist_ok_attaches_only_to_the_same_schema_and_size():
    schema = scalar_schema()
    write(sr.create("b", schema, 10, lanes=3).writer(), "0 1")
    assert len(sr.create("b", schema, 10, lanes=3, exist_ok=True)) == 1
    with pytest.raises(sr.AlreadyExists, match="exist_ok"):
        sr.create("b", schema, 10, lanes=3)
    for other in [(scalar_schema(stack=2), 10, 3), (schema, 30, 3), (schema, 12, 2)]:
        with pytest.raises((sr.AlreadyExists, sr.SchemaError)):
            sr.create("b", *other, exist_ok=True)
    assert len(sr.attach("b")) == 1


def test_capacity_is_split_evenly_and_rounded_up():
    buffer = sr.create(None, scalar_schema(), 10, lanes=3)
    assert (buffer.capacity, buffer.lanes) == (12, 3)


@pytest.mark.parametrize(
    ("capacity", "lanes", "stack"), [(0, 1, 1), (-1, 1, 1), (1, 1, 1), (10, 0, 1), (4, 1, 4)]
)
def test_a_size_that_could_hold_no_step_is_refused(capacity, lanes, stack):
    with pytest.raises(sr.SchemaError, match=r"capacity|lane"):
        sr.create(None, scalar_schema(stack=stack), capacity, lanes)


@pytest.mark.parametrize("name", [None, "huge"])
@pytest.mark.parametrize("capacity", [2**24, 2**62])
def test_a_buffer_larger_than_the_machine_is_refused(name, capacity, shared_dir):
    with pytest.raises(sr.NoSpace if capacity == 2**24 else sr.Error):
        sr.create(name, MEGABYTE_ROWS, capacity)
    assert os.listdir(shared_dir) == []


SMALL_DIRECTORY = """
folder = os.environ["STEPRING_DIR"]
schema = sr.Schema.table({"x": sr.Field((1 << 20,), "uint8")})
try:
    sr.create("big", schema, 1024)
except sr.NoSpace as error:
    print(os.listdir(folder), "STEPRING_DIR" in str(error))
writer = sr.create("fits", schema, 16).writer()
try:
    with open(folder + "/filler", "wb") as filler:
        filler.write(bytes(64 << 20))
except OSError:
    for _ in range(50):
        writer.add({"x": np.ones(1 << 20, np.uint8)})
    print("written")
"""


def test_a_small_shared_directory_fails_at_creation_and_never_later(shared_dir):
    assert run(SMALL_DIRECTORY, with_small_disk(shared_dir, 64)) == ["[] True", "written"]


def test_frames_are_stored_once():
    frames = sr.Field((84, 84), "uint8", stack=4)
    buffer = sr.create(None, sr.Schema(frames, sr.Field((), "int64")), 10_000)
    assert 70_560_000 < buffer.nbytes <= 7200 * 10_000


@pytest.mark.parametrize("content", [b"", b"text", bytes(100_000)], ids=["empty", "text", "zeros"])
def test_a_file_that_is_not_ours_is_refused_and_left_alone(tmp_path, content):
    path = tmp_path / "notes"
    path.write_bytes(content)
    with pytest.raises(sr.FormatError):
        sr.attach(path)
    with pytest.raises(sr.FormatError):
        sr.remove(path)
    with pytest.raises(sr.Error):
        sr.create(path, scalar_schema(), 10, exist_ok=True)
    assert path.read_bytes() == content


def test_a_truncated_segment_is_refused(shared_dir):
    table(3, name="short").close()
    path = shared_dir / "stepring.short"
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(sr.FormatError):
        sr.attach("short")


def test_attach_and_wait_for_wait():
    with pytest.raises(sr.Timeout, match="late"):
        sr.attach("late", timeout=0.05)
    creator = threading.Timer(0.05, table, kwargs={"rows": 3, "name": "late"})
    creator.start()
    buffer = sr.attach("late", timeout=30)
    buffer.wait_for(3, timeout=30)
    creator.join()
    for timeout in (0, 0.05):
        with pytest.raises(sr.Timeout):
            buffer.wait_for(4, timeout=timeout)
    buffer.clear()
    buffer.wait_for(3, timeout=0)
    buffer.wait_for(3, timeout=float("inf"))


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_a_senseless_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout"):
        table().wait_for(1, timeout=timeout)


@pytest.mark.parametrize("name", [None, "named"])
def test_a_buffer_pickles_as_a_handle(name):
    buffer = table(5000, capacity=10_000, name=name)
    handle = pickle.dumps(buffer)
    pickle.loads(handle).writer().add({"x": 1})
    assert len(handle) < 1000
    assert len(buffer) == 5001


def test_the_handle_of_a_buffer_that_is_gone_opens_no_other():
    handle = pickle.dumps(table(1))
    gc.collect()
    _others = [table(2) for _ in range(4)]
    with pytest.raises(sr.NotFound):
        pickle.loads(handle)


def test_writers_and_samplers_keep_their_buffer_alive():
    buffer = table()
    writer, sampler = buffer.writer(), buffer.sampler()
    buffer.close()
    buffer.close()
    with pytest.raises((sr.Error, ValueError), match="closed"):
        buffer.read()
    del buffer
    gc.collect()
    writer.add({"x": 7})
    assert sampler.sample(1).x.tolist() == [7]


def test_nothing_keeps_a_descriptor_open():
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        buffer = table(3)
        with buffer.sampler(order=sr.Prioritized()).lease(1) as lease:
            buffer.update_priorities(lease.id, [2])
        buffer.sample(1)
    del buffer, lease
    assert len(os.listdir("/proc/self/fd")) == before


def test_read_copies_only_the_fields_asked_for():
    buffer = sr.create(None, scalar_schema(), 40, lanes=2)
    write(buffer.writer(1), "20 21")
    write(buffer.writer(0), "0 1 2T", "10 11")
    for lane in (None, 1):
        steps, keys = buffer.read(lane), ("next_obs", "step", "id")
        expected = sr.Batch({key: steps[key] for key in keys})
        assert_same(buffer.read(lane, fields=keys[:2]), expected)
    with pytest.raises(sr.SchemaError, match="nothing"):
        buffer.read(fields="nothing")


def test_read_adds_where_each_step_belongs():
    buffer = sr.create(None, scalar_schema(), 40, lanes=2)
    later = write(buffer.writer(1), "20 21")
    earlier = write(buffer.writer(0), "0 1 2T", "10 11")
    steps = buffer.read()
    assert steps.id.tolist() == earlier + later
    assert (steps.lane.tolist(), steps.step.tolist()) == ([0, 0, 0, 1], [0, 1, 0, 0])
    assert steps.episode[0] == steps.episode[1] < steps.episode[2]
    assert {steps[key].dtype.name for key in ("id", "lane", "episode", "step")} == {"int64"}
    assert (steps.priority.dtype, steps.has_next.tolist()) == (np.float32, [True] * 4)
    assert_same(buffer.read(1), steps[3:])
    assert_same(filled()[0].read(), steps[:0])
    assert table(1).read().keys() == {"x", "id", "lane", "priority"}
    with pytest.raises(sr.SchemaError, match="lane"):
        buffer.read(2)


def test_get_takes_ids_of_any_shape():
    buffer, _writer = filled("1 2 3T", stack=2)
    steps = buffer.read()
    a, b = steps.id
    batch = buffer.get([[b, -1], [a, b]])
    assert batch.obs.tolist() == [[[1, 2], [0, 0]], [[1, 1], [1, 2]]]
    assert not any(array[0, 1].any() for key, array in flat(batch).items() if key != "id")
    assert_same(buffer.get(b), steps[1])
    assert_same(buffer.get([]), steps[:0])
    for unknown in (b + 1, 2**62, -2):
        with pytest.raises(KeyError):
            buffer.get([a, unknown])
    with pytest.raises(sr.SchemaError):
        buffer.get([0.5])


def test_clear_drops_the_steps_and_lets_episodes_go_on():
    buffer, writer = filled("0 1 2")
    old = buffer.read().id
    buffer.update_priorities(old, [5, 5])
    buffer.clear()
    assert (len(buffer), buffer.steps_written) == (0, 2)
    (new,) = go_on(writer, "3")
    steps = buffer.read()
    assert (pairs(steps), steps.step.tolist(), new > old.max()) == ([(2, 3)], [2], True)
    assert steps.priority[0] == pytest.approx(1, rel=1e-5)


def test_stats_count_finished_episodes():
    buffer = sr.create(None, scalar_schema(), 40, lanes=2)
    writer = buffer.writer(0)
    write(writer, "0 1 2T", "0 50", "0 1 1 1 4X", "0 90")
    stats = json.loads(json.dumps(buffer.stats(), allow_nan=False))
    counts = {"steps": 8, "steps_written": 8, "episodes": 2, "mean_return": 5, "mean_length": 3}
    assert {key: stats[key] for key in counts} == counts
    assert {key: stats["lanes"][0][key] for key in counts} == counts
    assert [lane["writer_pid"] for lane in stats["lanes"]] == [os.getpid(), None]
    writer.close()
    assert buffer.stats()["lanes"][0]["writer_pid"] is None


def test_wrapping_beside_an_unused_lane_warns_once():
    writer = sr.create(None, scalar_schema(), 20, lanes=2).writer()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        write(writer, "0" + " 1" * 300)
    assert [(w.category, "lane" in str(w.message)) for w in caught] == [(UserWarning, True)]


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (sr.NotFound, FileNotFoundError),
        (sr.AlreadyExists, FileExistsError),
        (sr.NoSpace, OSError),
        (sr.NoFreeLane, Exception),
        (sr.EpisodeError, Exception),
        (sr.SchemaError, ValueError),
        (sr.NotEnoughData, ValueError),
        (sr.FormatError, ValueError),
        (sr.Timeout, TimeoutError),
    ],
)
def test_errors_are_also_builtins_and_cross_processes(error, builtin):
    copy = pickle.loads(pickle.dumps(error("the cause")))
    assert (type(copy), str(copy)) == (error, "the cause")
    assert isinstance(copy, sr.Error) and isinstance(copy, builtin)


def test_importing_stepring_imports_no_framework():
    code = "import sys, stepring; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {
        "torch",
        "jax",
        "gymnasium",
        "h5py",
        "tianshou",
        "stable_baselines3",
        "ray",
    }


def test_clearing_some_lanes_keeps_the_others():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((), "int64")}), 30, lanes=3)
    for lane in range(3):
        buffer.writer(lane).add({"x": lane}, priority=9)
    with pytest.raises(sr.SchemaError, match="lane 3"):
        buffer.clear([1, 3])
    buffer.clear([0, 2])
    buffer.writer(0).add({"x": 5})
    assert (buffer.read().x.tolist(), buffer.read().priority.round().tolist()) == ([5, 1], [9, 9])


def test_idle_handles_leave_reader_slots_for_others():
    schema = sr.Schema.table({"x": sr.Field((), "int32", mutable=True)})
    buffer = sr.create("run", schema, 10)
    ids = buffer.writer().extend({"x": [0]})
    handles = [sr.attach("run") for _ in range(140)]
    for handle in handles:
        handle.update(ids, {"x": [1]})
        handle.update_priorities(ids, [2])
    assert buffer.read().x.tolist() == [1]
