"""Damaged, foreign and overreaching files are refused, and change nothing."""

import contextlib
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import stepring as sr
from filing import SAMPLES, assert_holds, load_quietly, transitions, write

STEPS = transitions()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.h5"


def assert_refused(path, message):
    with pytest.raises(sr.FormatError, match=message):
        sr.load(path, "loaded")
    assert sr.list_buffers() == []


@contextlib.contextmanager
def replacing(path, key):
    with h5py.File(path, "a") as file:
        del file[key]
        yield file


def test_a_missing_file(path):
    with pytest.raises(sr.NotFound, match=r"bad\.h5"):
        sr.load(path)


@pytest.mark.parametrize("contents", [b"", b"text", pickle.dumps([1]), bytes(100_000)], ids=len)
def test_a_foreign_file(path, contents):
    path.write_bytes(contents)
    assert_refused(path, "not an HDF5 file")


def test_hdf5_without_steps_and_a_folder_without_a_dataset(path, tmp_path):
    assert_refused(write(path, {"layer/kernel": np.ones((3, 3))}), "layer/kernel")
    assert_refused(tmp_path, "folder")


@pytest.mark.parametrize("key", [key for key in STEPS if key != "action"])
def test_columns_of_unequal_length(path, key):
    assert_refused(write(path, STEPS | {key: STEPS[key][:-2]}), f'"{key}" has 10 rows')


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("terminated", np.full(12, 0.5)),
        ("truncated", np.zeros((12, 2))),
        ("next_obs", np.zeros((12, 3))),
        ("reward", np.array([b"a"] * 12)),
        ("priority", np.full(12, np.nan)),
        ("obs", np.zeros(12, "c8")),
    ],
)
def test_columns_that_cannot_play_their_part(path, key, values):
    assert_refused(write(path, STEPS | {key: values}), key)


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}])
@pytest.mark.parametrize("shape", [(2**40, 4), (4, 2**27)])
def test_sizes_that_the_file_cannot_back(path, shape, options):
    with h5py.File(path, "w") as file:
        for key in ("observations", "actions"):
            file.create_dataset(key, shape, "f4", **options)
    assert_refused(path, "actions.*cannot hold")


def test_a_chunk_that_fails_its_checksum(path):
    write(path, STEPS, fletcher32=True)
    path.write_bytes(path.read_bytes().replace(STEPS["reward"].tobytes(), bytes(range(48))))
    assert_refused(path, "reward")


@pytest.mark.parametrize(
    "name",
    ["d4rl_cartpole_nonext.hdf5", "tianshou210_priovec_gzip.hdf5", "ding_deque_collector.hkl"],
)
def test_truncated_and_damaged_files(path, name):
    whole = (SAMPLES / name).read_bytes()
    for length in np.linspace(1, len(whole) - 1, 20, dtype=int):
        path.write_bytes(whole[:length])
        assert_refused(path, r"bad\.h5")
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(100):
        damaged = np.frombuffer(whole, "u1").copy()
        damaged[random.integers(len(whole), size=20)] = random.integers(256, size=20)
        path.write_bytes(damaged)
        # Damage to values that no checksum covers cannot be noticed.
        try:
            load_quietly(path)
        except sr.FormatError:
            refused += 1
    assert refused > 10


def test_external_links_storage_and_virtual_datasets(path, tmp_path):
    other = write(tmp_path / "other.h5", STEPS)
    with replacing(write(path, STEPS), "reward") as file:
        file["reward"] = h5py.ExternalLink("other.h5", "reward")
    assert_refused(path, "reward.*external link")

    STEPS["reward"].tofile(tmp_path / "raw")
    with replacing(write(path, STEPS), "reward") as file:
        file.create_dataset("reward", (12,), "f4", external=[(str(tmp_path / "raw"), 0, 48)])
    assert_refused(path, "reward.*external storage")

    layout = h5py.VirtualLayout((12,), "f4")
    layout[:] = h5py.VirtualSource(str(other), "reward", (12,))
    with replacing(write(path, STEPS), "reward") as file:
        file.create_virtual_dataset("reward", layout)
    assert_refused(path, "reward.*virtual")


def test_links_in_circles(path):
    with h5py.File(write(path, STEPS), "a") as file:
        file["loop"] = h5py.SoftLink("/loop")
    assert_refused(path, "loop")
    with h5py.File(write(path, STEPS), "a") as file:
        file["infos/again"] = file.create_group("infos")
    assert_refused(path, "infos")


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def put_pickle(file, key, value, protocol=4):
    file[key] = np.frombuffer(pickle.dumps(value, protocol), "i1")
    file[key].attrs["__data_type__"] = "pickled_ndarray"


def test_pickles_are_never_executed(path, tmp_path):
    witness = tmp_path / "witness"
    shutil.copy(SAMPLES / "tianshou210_priovec_gzip.hdf5", path)
    with h5py.File(path, "a") as file:
        put_pickle(file, "_meta/info/object", Touch(witness))
    with pytest.warns(UserWarning, match="info/object"):
        assert len(sr.load(path)) == 90
    with replacing(path, "weight") as file:
        put_pickle(file, "weight", Touch(witness))
    assert_refused(path, "weight")
    assert not witness.exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_priorities_under_every_protocol(path, protocol):
    shutil.copy(SAMPLES / "tianshou210_priovec_gzip.hdf5", path)
    with replacing(path, "weight") as file:
        put_pickle(file, "weight", {"_bound": 128, "_value": np.full(256, 5**0.6)}, protocol)
    if protocol == 2:
        # Bytes are a call of a codec there, and no Python that Tianshou runs on writes it.
        assert_refused(path, "weight")
    else:
        np.testing.assert_allclose(sr.load(path).read().priority, 5, rtol=1e-6)


@pytest.mark.parametrize("key", ["_lengths", "_offset", "last_index"])
def test_tianshou_lanes_that_do_not_agree(path, key):
    shutil.copy(SAMPLES / "tianshou048_vector_wrapped.hdf5", path)
    with h5py.File(path, "a") as file:
        file[key][1] = 10**6
    assert_refused(path, key)


@pytest.mark.parametrize(
    ("key", "value", "error"), [("terminated", 7, sr.FormatError), ("action", 0.5, sr.SchemaError)]
)
def test_a_fault_in_the_last_row_leaves_an_existing_buffer_unchanged(path, key, value, error):
    buffer = sr.load(write(path, STEPS), capacity=1000)
    before = buffer.read()
    steps = transitions([70_000])
    steps[key] = steps[key].astype("f4")
    steps[key][-1] = value
    with pytest.raises(error, match=key):
        buffer.load(write(path, steps))
    assert_holds(buffer, before)
    assert buffer.steps_written == 12
