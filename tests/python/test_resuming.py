"""Episodes, ids and types across a snapshot and a restart."""

import h5py
import numpy as np
import pytest

import stepring as sr
from notation import assert_same, every, filled, pairs, scalar_schema, write
from test_model import Twins


def test_an_episode_never_continues_across_a_restart(tmp_path):
    before, _writer = filled("0 1 2T", "10 11")
    before.save(tmp_path / "snapshot.h5")
    buffer = sr.load(tmp_path / "snapshot.h5")
    (new,) = write(buffer.writer(), "20 21T")
    assert len(set(buffer.read().episode)) == 3
    assert (new > before.read().id.max(), buffer.steps_written) == (True, 4)
    episodes = every(buffer, sr.Episodes())
    assert [item.obs[item.mask].tolist() for item in episodes] == [[0, 1], [20]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(6))
def test_any_buffer_comes_back_equal(tmp_path, seed):
    twins = Twins(seed)
    for count in (0, 10, 60, 60):
        twins.run(count)
        twins.buffer.save(tmp_path / "snapshot.h5")
        loaded = sr.load(tmp_path / "snapshot.h5")
        assert_same(loaded.read(), twins.buffer.read())
        assert (len(loaded), loaded.steps_written) == (
            len(twins.buffer),
            twins.buffer.steps_written,
        )


def restore(folder, barrier=None):
    if barrier:
        barrier.wait()
    buffer = sr.create("restored", scalar_schema(), 100, exist_ok=True, restore=folder)
    assert len(buffer) == 3


@pytest.fixture
def folder(tmp_path):
    with sr.Snapshotter(filled("0 1 2 3T")[0], tmp_path, every_seconds=3600):
        pass
    return tmp_path


def test_restoring_twice_fills_the_buffer_once(folder):
    restore(folder)
    restore(folder)


def test_restoring_from_two_processes_at_once_fills_the_buffer_once(folder, processes):
    barrier = processes.context.Barrier(2)
    processes.join(*[processes.start(restore, folder, barrier) for _ in range(2)])
    assert len(sr.attach("restored")) == 3


def test_there_may_be_nothing_to_restore_yet(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        assert len(sr.create(None, scalar_schema(), 10, restore=folder)) == 0


def test_a_sampler_goes_on_where_it_was(tmp_path):
    buffer, _writer = filled(*["0 1 2 3 4T"] * 40, capacity=33)
    buffer.save(tmp_path / "snapshot.h5")
    loaded = sr.load(tmp_path / "snapshot.h5")
    for order in (sr.Uniform(), sr.Prioritized(), sr.Fifo()):
        before, after = buffer.sampler(order=order), loaded.sampler(order=order)
        before.sample(5)
        after.load_state_dict(before.state_dict())
        assert_same(after.sample(10), before.sample(10))


def test_a_file_without_next_observations_invents_no_successor(tmp_path):
    with h5py.File(tmp_path / "d4rl.hdf5", "w") as file:
        file["observations"] = np.float32([0, 1, 10, 11])
        file["actions"] = file["rewards"] = np.zeros(4, np.float32)
        file["timeouts"] = [False, True, False, False]
        file["terminals"] = [False, False, False, True]
    buffer = sr.load(tmp_path / "d4rl.hdf5")
    assert (len(buffer), buffer.read().has_next.tolist()) == (4, [1, 0, 1, 0])
    assert set(pairs(buffer.sampler(seed=0).sample(99))) == {(0, 1), (10, 11), (11, 0)}


def test_files_hold_an_episodes_last_observation(tmp_path):
    buffer, _writer = filled("0 1 2T")
    buffer.save(tmp_path / "snapshot.h5")
    with h5py.File(tmp_path / "snapshot.h5") as file:
        assert (file["obs"][:].tolist(), file["reward"][:2].tolist()) == ([0, 1, 2], [1, 2])
        assert file["is_last"][:].tolist() == [0, 0, 1]
    buffer.export(tmp_path / "episodes-v0", "minari")
    with h5py.File(tmp_path / "episodes-v0/data/main_data.hdf5") as file:
        assert len(file["episode_0/observations"]) == 3
        assert file["episode_0/rewards"][:].tolist() == [1, 2]
    for name in ("snapshot.h5", "episodes-v0"):
        assert pairs(sr.load(tmp_path / name).read()) == [(0, 1), (1, 2)]


def test_each_key_keeps_its_type_in_a_snapshot(tmp_path):
    obs = {"pixels": np.uint8([1, 255]), "pos": np.float64(0.1)}
    row = {"obs": obs, "next_obs": obs, "action": 0, "reward": 0, "terminated": 1, "truncated": 0}
    buffer = sr.create(None, sr.Schema.from_example(row), 4)
    buffer.writer().add(row)
    buffer.save(tmp_path / "snapshot.h5")
    with h5py.File(tmp_path / "snapshot.h5") as file:
        assert (file["obs/pixels"].dtype, file["obs/pos"].dtype) == (np.uint8, np.float64)
    assert_same(sr.load(tmp_path / "snapshot.h5").read()[0].obs, obs)
