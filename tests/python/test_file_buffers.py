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


def test_an_update_makes_the_file_untrusted_until_the_next_flush(path):
    buffer = sr.create(path, sr.Schema.table({"x": sr.Field((), "int64", mutable=True)}), 10)
    ids = buffer.writer().extend({"x": np.arange(3)})
    buffer.flush()
    buffer.update(ids, {"x": [7, 8, 9]})
    with pytest.raises(sr.FormatError, match="cannot be trusted"):
        after_a_crash(path)
    buffer.flush()
    assert after_a_crash(path).read().x.tolist() == [7, 8, 9]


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
