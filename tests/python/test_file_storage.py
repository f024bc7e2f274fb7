"""A valid HDF5 file reads as in h5py, or is refused for its true cause."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import stepring as sr
from filing import SAMPLES, assert_holds, transitions, write

pytestmark = pytest.mark.filterwarnings("error")
STEPS = transitions()


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "steps.h5", STEPS)


def assert_refused(path, cause):
    with pytest.raises(sr.FormatError, match=cause) as caught:
        sr.load(path)
    assert "damaged" not in str(caught.value)


def test_the_filters_of_hdf5plugin():
    """h5py wrote the file with hdf5plugin 7.1, a column with each filter."""
    steps = sr.load(SAMPLES.parent / "filters/hdf5plugin.h5").read()
    for name in ("blosc", "blosc2", "zstd", "lz4", "bzip2", "bitshuffle"):
        np.testing.assert_array_equal(steps[name], np.arange(12 * 256).reshape(12, 256) // 100)


def test_an_unknown_filter_costs_an_extra_and_refuses_a_reward(path):
    with h5py.File(path, "a") as file:
        depth = file.create_dataset(
            "depth", 12, "f4", compression=40_000, allow_unknown_filter=True
        )
        depth.id.write_direct_chunk((0,), b"encoded")
    with pytest.warns(UserWarning, match="depth.*filter 40000"):
        assert_holds(sr.load(path), STEPS)
    with h5py.File(path, "a") as file:
        del file["reward"]
        file.move("depth", "reward")
    assert_refused(path, "reward.*filter 40000")


def test_what_was_never_written_reads_as_the_fill_value(path):
    with h5py.File(path, "a") as file:
        file.create_dataset("off", (12, 64, 64), "u1")
        file.create_dataset("late", (12, 4096), "i2", chunks=(2, 4096), fillvalue=-1)[:4] = 7
        expected = {key: file[key][:] for key in ("off", "late")}
    assert_holds(sr.load(path), expected)


@pytest.mark.parametrize("chunks", [(40, 100, 900), (7, 1000, 900)])
def test_chunks_that_are_taller_than_a_read(tmp_path, chunks):
    frames = np.zeros((40, 1000, 900), "u1")
    frames[:, :, 5] = np.arange(40_000).reshape(40, 1000) % 251
    with h5py.File(write(tmp_path / "tall.h5", transitions([40])), "a") as file:
        file.create_dataset("frames", data=frames, chunks=chunks, compression="lzf")
    assert sr.load(tmp_path / "tall.h5").read().frames.tobytes() == frames.tobytes()


def test_text_keeps_its_bytes_and_loses_its_padding(path):
    tasks = ["café".encode(), "café".encode("latin-1"), b""] * 4
    with h5py.File(path, "a") as file:
        file["task"] = tasks
        padded = h5py.h5t.FORTRAN_S1.copy()
        padded.set_size(8)
        h5py.h5d.create(file.id, b"tool", padded, h5py.h5s.create_simple((12,)))
        file["tool"][:] = np.array([b"a saw"] * 12)
    assert_holds(sr.load(path), {"task": tasks, "tool": b"a saw"})


def test_a_name_that_is_not_utf_8(path):
    with h5py.File(path, "a") as file:
        file.create_group("notes")[b"caf\xe9"] = 1
    with pytest.warns(UserWarning, match="notes.*UTF-8"):
        assert_holds(sr.load(path), STEPS)
    with h5py.File(path, "a") as file:
        file[b"caf\xe9"] = 1
    assert_refused(path, "UTF-8")


def test_a_virtual_dataset_is_read_only_from_its_own_file(path, tmp_path):
    write(tmp_path / "other.h5", STEPS)
    with h5py.File(path, "a") as file:
        file["link"] = h5py.ExternalLink("other.h5", "reward")
        for name, source in [("near", "reward"), ("far", "link"), ("own", "own")]:
            layout = h5py.VirtualLayout((12,), "f4")
            layout[:] = h5py.VirtualSource(".", source, (12,))
            file.create_virtual_dataset(name, layout)
    with pytest.warns(UserWarning, match='"far".*"link".*"own"'):
        buffer = sr.load(path)
    assert list(buffer.schema.extras) == ["near"]
    assert_holds(buffer, {"near": STEPS["reward"]})


def test_a_file_whose_swmr_writer_was_killed(tmp_path):
    code = """if True:
        import h5py, os, sys
        file = h5py.File(sys.argv[1], "w", libver="latest")
        columns = [file.create_dataset(key, (0,), "f4", maxshape=(None,)) for key in "sard"]
        file.swmr_mode = True
        for column in columns:
            column.resize((9,))
            column[:] = 1
            column.flush()
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "live.h5"], check=True)
    assert_refused(tmp_path / "live.h5", "SWMR.*h5clear")


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04", "npz"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"obs,action\n", "not an HDF5 file"),
    ],
)
def test_a_file_of_another_kind_is_called_that(path, start, kind):
    path.write_bytes(start + bytes(100))
    assert_refused(path, kind)
