"""Files of format versions 1 and 2 open whole, in every release. They must never change."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

import stepring as sr
from notation import assert_same
from robot import arrays, collect, schema
from stamping import flip

STORED = Path(__file__).parent.parent / "stored" / "v1"


def expected(name):
    with np.load(STORED / name) as arrays:
        return dict(arrays)


def assert_is_the_buffer(buffer):
    assert_same(buffer.read(), expected("held.npz"))
    stats = buffer.stats()
    assert (buffer.capacity, buffer.lanes, buffer.schema.obs["frame"].stack) == (24, 2, 3)
    assert (stats["steps_written"], stats["episodes"], stats["mean_length"]) == (29, 2, 9)


@pytest.mark.parametrize("name", ["snapshot.h5", "compressed.h5"])
def test_a_snapshot_opens_whole(name):
    assert_is_the_buffer(sr.load(STORED / name))


def test_a_recording_opens_whole():
    assert_same(sr.load(STORED / "recording").read(), expected("recorded.npz"))


def test_a_file_backed_buffer_opens_whole(tmp_path):
    (tmp_path / "ring").write_bytes(gzip.decompress((STORED / "buffer.gz").read_bytes()))
    assert_is_the_buffer(sr.attach(tmp_path / "ring"))


def test_a_file_backed_buffer_is_migrated_once(tmp_path):
    (tmp_path / "ring").write_bytes(gzip.decompress((STORED / "buffer.gz").read_bytes()))
    sr.attach(tmp_path / "ring").close()
    migrated = (tmp_path / "ring").read_bytes()
    buffer = sr.attach(tmp_path / "ring")
    assert (tmp_path / "ring").read_bytes() == migrated
    assert_is_the_buffer(buffer)


@pytest.mark.parametrize("source", ["snapshot.h5", "buffer.gz"])
def test_a_run_goes_on_in_its_own_folders(tmp_path, source):
    shutil.copytree(STORED / "recording", tmp_path / "run")
    shutil.copy(STORED / "snapshot.h5", tmp_path / "run" / "snapshot-000001.h5")
    (tmp_path / "ring").write_bytes(gzip.decompress((STORED / "buffer.gz").read_bytes()))
    # The stored file's boot id was changed in this bit after its recording had been made.
    flip(tmp_path / "ring", 256 + 32)
    buffer = sr.load(STORED / source) if source == "snapshot.h5" else sr.attach(tmp_path / "ring")
    with sr.Recorder(buffer, tmp_path / "run") as recorder:
        buffer.writer(0).extend(buffer.read()[:3])
        sr.Snapshotter(buffer, tmp_path / "run", keep=1).close()
    assert (recorder.steps, recorder.missed, len(sr.load(tmp_path / "run"))) == (32, 0, 32)
    assert not (tmp_path / "run" / "snapshot-000001.h5").exists()


def assert_has_the_steps_of_version_2(buffer, name):
    found, stored = arrays(buffer), expected(f"../v2/{name}")
    cameras = ("obs.camera", "next_obs.camera")
    assert_same(found, stored, ignore=cameras)
    # JPEG leaves a decoder some freedom in rounding.
    assert all(abs(found[key] - stored[key].astype(int)).mean() < 1 for key in cameras)
    assert buffer.schema == schema(join_axis=0)


def test_a_snapshot_and_a_recording_of_version_2_open_whole():
    assert_has_the_steps_of_version_2(sr.load(STORED / "../v2/recording"), "recorded.npz")
    buffer = sr.load(STORED / "../v2/snapshot.h5")
    assert_has_the_steps_of_version_2(buffer, "held.npz")
    assert buffer.stats()["max_bytes"] == 4_000_000


def test_a_file_backed_buffer_of_version_2_opens_whole_and_takes_more_steps(tmp_path):
    (tmp_path / "ring").write_bytes(gzip.decompress((STORED / "../v2/buffer.gz").read_bytes()))
    buffer = sr.attach(tmp_path / "ring")
    assert_has_the_steps_of_version_2(buffer, "held.npz")
    assert buffer.stats()["max_bytes"] == 4_000_000
    twin = sr.load(STORED / "../v2/snapshot.h5")
    assert_same(arrays(collect(buffer, 4, 50)), arrays(collect(twin, 4, 50)))
