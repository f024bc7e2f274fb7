"""The SB3 and Tianshou checkpoints of the first release open whole, and training goes on."""

import gzip
import io
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stored_adapters import SB3, STORED, TIANSHOU, fill_sb3, fill_tianshou
from tasks import Corridor
from test_sb3_against_its_own import assert_same_arrays
from test_tianshou import same
from tianshou import data

import stepring as sr
import stepring.sb3
import stepring.tianshou


def stored(path):
    return gzip.decompress((STORED / f"{path}.gz").read_bytes())


@pytest.mark.parametrize("case", SB3)
def test_an_sb3_pickle(case):
    (space, steps, options), ours = SB3[case], pickle.loads(stored(f"sb3/{case}.pkl"))
    kind = buffers.DictReplayBuffer if case == "dict" else buffers.ReplayBuffer
    timeouts = options.get("handle_timeout_termination", True)
    theirs = kind(20, space, spaces.Discrete(3), "cpu", 2, handle_timeout_termination=timeouts)
    assert (ours.n_steps, ours.gamma) == (options.get("n_steps", 1), options.get("gamma"))
    assert sr.list_buffers() == []
    assert_same_arrays(ours, fill_sb3(theirs, space, range(steps)))
    later = range(steps, steps + 6)
    assert_same_arrays(fill_sb3(ours, space, later), fill_sb3(theirs, space, later))
    assert ours.buffer.name == options.get("name")


@pytest.mark.parametrize("case", ["dict", "stacked", "wrapped"])
def test_an_sb3_pickle_loads_as_a_plain_buffer(case, tmp_path):
    (tmp_path / "replay.pkl").write_bytes(content := stored(f"sb3/{case}.pkl"))
    ours, adapter = sr.load(tmp_path / "replay.pkl"), pickle.loads(content)
    assert len(ours) > 0
    for key in ("id", "action", "reward"):
        np.testing.assert_array_equal(ours.read()[key], adapter.buffer.read()[key])


def test_an_sb3_pickle_without_steps_says_so(tmp_path):
    for content in (first := stored("sb3/empty.pkl"), pickle.dumps(pickle.loads(first))):
        (tmp_path / "replay.pkl").write_bytes(content)
        with pytest.raises(sr.FormatError, match="SB3 adapter, and has no steps"):
            sr.load(tmp_path / "replay.pkl")


def test_an_sb3_model():
    model = DQN.load(io.BytesIO(stored("sb3/model.zip")), Corridor()).learn(8)
    assert isinstance(model.replay_buffer, stepring.sb3.ReplayBuffer)
    assert (model.replay_buffer.size(), model.replay_buffer.n_steps) == (8, 2)


@pytest.mark.parametrize("form", ["pkl", "hdf5"])
@pytest.mark.parametrize("case", TIANSHOU)
def test_a_tianshou_checkpoint(case, form, tmp_path):
    (kind, sizes, steps, options), content = TIANSHOU[case], stored(f"tianshou/{case}.{form}")
    options = {key: it for key, it in options.items() if key not in ("name", "extra_lanes")}
    theirs = fill_tianshou(getattr(data, kind)(*sizes, **options), range(steps))
    if form == "pkl":
        ours = pickle.loads(content)
    else:
        (tmp_path / "file").write_bytes(content)
        # The extra lane is one more env to the file.
        kind = "VectorReplayBuffer" if case == "named" else kind
        ours = getattr(stepring.tianshou, kind).load_hdf5(tmp_path / "file")
    assert (ours.options, len(ours)) == (theirs.options, len(theirs))
    # Tianshou pads the stacks of `obs_next` in a way of its own.
    without = ["obs_next"] if case == "stacked" else []
    if steps:
        same(ours[:], theirs[:], without)
    if case != "named":
        later = range(steps, steps + 2)
        same(fill_tianshou(ours, later)[:], fill_tianshou(theirs, later)[:], without)
        slots = theirs.sample_indices(0)
        np.testing.assert_array_equal(ours.next(slots), theirs.next(slots))
