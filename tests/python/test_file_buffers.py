"""Buffers on a disk, and what is left of them after a reboot.

A reboot is simulated by changing the boot's id in a copy of the file, taken while it is in use.
"""

import shutil
import subprocess

import numpy as np
import pytest

import stepring as sr
from notation import assert_same
from stamping import actions, reboot, stamp, stamped

pytestmark = pytest.mark.filterwarnings("ignore:.*was not closed in order")


@pytest.fixture
def path(tmp_path):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True)
    if kind.strip() in ("tmpfs", "ramfs"):
        pytest.skip("the temporary folder is not on a disk")
    return tmp_path / "ring"


def after_a_crash(path):
    copy = shutil.copy(path, path.with_name("crashed"))
    reboot(copy)
    return sr.attach(copy)


def test_in_the_same_boot_nothing_needs_a_flush(path):
    writer = stamped(path).writer()
    stamp(writer, range(30))
    assert actions(sr.attach(path)) == [[*range(30)]]
    assert sr.list_buffers() == []


def test_a_reboot_leaves_what_was_flushed(path):
    buffer = stamped(path, lanes=2)
    writers = [buffer.writer(0), buffer.writer(1)]
    assert len(after_a_crash(path)) == 0
    stamp(writers[0], range(10))
    stamp(writers[1], range(20))
    buffer.flush()
    flushed = buffer.read()
    stamp(writers[0], range(10, 50))
    survivor = after_a_crash(path)
    assert_same(survivor.read(), flushed)
    assert (survivor.steps_written, survivor.stats()["episodes"]) == (30, 3)
    stamp(survivor.writer(0), range(10, 13))
    assert actions(survivor)[0] == [*range(13)]
    assert survivor.read(0).step[-3:].tolist() == [0, 1, 2]
    assert survivor.stats()["episodes"] == 3


@pytest.mark.parametrize("later", [30, 90, 150, 400])
def test_flushed_steps_that_were_overwritten_are_gone(path, later):
    buffer = stamped(path, capacity=100)
    writer = buffer.writer()
    stamp(writer, range(80))
    buffer.flush()
    stamp(writer, range(80, 80 + later))
    survivor = after_a_crash(path)
    (steps,) = actions(survivor)
    assert steps == [*range(80 - len(steps), 80)]
    assert len(steps) >= 80 - later
    assert survivor.steps_written == 80
    stamp(survivor.writer(), range(700, 705))
    assert actions(survivor)[0][-5:] == [*range(700, 705)]
    assert survivor.steps_written == 85


def test_closing_a_writer_flushes(path):
    with stamped(path).writer() as writer:
        stamp(writer, range(10))
    assert actions(after_a_crash(path)) == [[*range(10)]]


def mutable_table(path):
    fields = {"x": sr.Field((), "int64"), "value": sr.Field((600,), "int64", mutable=True)}
    buffer = sr.create(path, sr.Schema.table(fields), 10)
    return buffer, buffer.writer().extend({"x": np.arange(3), "value": np.zeros((3, 600))})


def set_values(buffer, ids, values):
    buffer.update(ids, {"value": np.repeat(np.array(values)[:, None], 600, 1)})


def test_a_crash_undoes_only_the_updates_that_were_not_synced(path):
    buffer, ids = mutable_table(path)
    set_values(buffer, ids[[0, 1, 0]], [5, 8, 7])
    assert buffer.read().value[:, 0].tolist() == [7, 8, 0]
    assert after_a_crash(path).read().value[:, 0].tolist() == [0, 0, 0]
    set_values(buffer, ids[1:], [18, 19])
    assert after_a_crash(path).read().value[:, 0].tolist() == [7, 8, 0]
    buffer.flush()
    assert after_a_crash(path).read().value[:, 0].tolist() == [7, 18, 19]


@pytest.mark.parametrize("seed", range(10))
def test_no_value_is_torn_whichever_pages_of_an_update_reached_the_disk(path, seed):
    (buffer, ids), random = mutable_table(path), np.random.default_rng(seed)
    before = np.frombuffer(path.read_bytes(), "uint8")
    set_values(buffer, ids[[0, 1, 2, 0]], [5, 8, 9, 7])
    after = np.frombuffer(path.read_bytes(), "uint8")
    is_written = np.repeat(random.random(len(before) // 512 + 1) < 0.5, 512)[: len(before)]
    np.where(is_written, after, before).tofile(torn := path.with_name("torn"))
    steps = after_a_crash(torn).read()
    assert steps.x.tolist() == [0, 1, 2] and not steps.value.any()


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_whoever_lets_go_of_the_buffer_flushes_for_everyone(path, ending):
    learner, ids = mutable_table(path)
    collector = sr.attach(path).writer()
    collector.add({"x": 3})
    set_values(learner, ids[:1], [7])
    if ending == "close":
        learner.close()
    del learner
    steps = after_a_crash(path).read()
    assert (steps.x.tolist(), steps.value[:, 0].tolist()) == ([0, 1, 2, 3], [7, 0, 0, 0])


def test_a_named_buffer_on_a_disk_survives_too(path, monkeypatch):
    monkeypatch.setenv("STEPRING_DIR", str(path.parent))
    stamp(stamped("run").writer(), range(10))
    assert len(after_a_crash(path.with_name("stepring.run"))) == 10


def test_another_boot_id_is_no_reboot_while_the_file_is_in_use(path):
    writer = stamped(path).writer()
    stamp(writer, range(30))
    reboot(path)
    assert len(sr.attach(path)) == 30


def test_a_copy_out_of_shared_memory_is_whole(path, shared_dir):
    stamp(stamped("run").writer(), range(10))
    assert len(sr.attach(shutil.copy(shared_dir / "stepring.run", path))) == 10


def test_a_path_may_begin_at_the_home_folder(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    stamp(stamped("~/ring").writer(), range(3))
    assert len(sr.attach(path)) == len(sr.attach("~/ring")) == 3


def test_a_snapshot_loaded_into_a_file_is_flushed(path):
    buffer = stamped(capacity=50)
    stamp(buffer.writer(), range(200))
    buffer.save(path.with_name("snapshot.h5"))
    sr.load(path.with_name("snapshot.h5"), path)
    assert_same(after_a_crash(path).read(), buffer.read())


def test_a_file_that_was_cut_short_is_refused(path):
    stamped(path).close()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(sr.FormatError, match="restore it from a snapshot"):
        sr.attach(path)
