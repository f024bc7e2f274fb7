"""Files that other libraries wrote load to what those libraries read back."""

from pathlib import Path

import numpy as np
import pytest

import stepring as sr
from filing import SAMPLES, leaves, load_quietly

# A larger collection beside the repository is used too, where there is one.
FOLDERS = [SAMPLES, Path(__file__).parents[3] / "shared" / "files"]
FILES = {
    path.name: path
    for folder in FOLDERS
    for path in sorted(folder.glob("*"))
    if path.suffix not in (".npz", ".md") and not path.name.startswith("lerobot")
}
OUR_NAMES = {"act": "action", "rew": "reward", "obs_next": "next_obs"}


def read_expected(path):
    name = path.name if path.is_dir() else path.stem
    expected = {}
    with np.load(path.with_name(f"{name}.expected.npz")) as arrays:
        for key, values in arrays.items():
            parts = [OUR_NAMES.get(part, part.removeprefix("_index_")) for part in key.split("/")]
            expected["/".join(parts)] = values
    return expected


def under(columns, *groups):
    return [key for key in columns if key.split("/")[0] in groups]


def same(actual, expected, key):
    assert actual.dtype == expected.dtype, key
    np.testing.assert_array_equal(actual, expected, err_msg=key)


@pytest.fixture(params=[name for name in FILES if "empty" not in name])
def loaded(request):
    path = FILES[request.param]
    return path.name, leaves(load_quietly(path).read()), read_expected(path)


def test_values(loaded):
    name, held, expected = loaded
    np.testing.assert_array_equal(held["lane"], expected["lane"])
    is_stacked = "stored/obs" in expected
    for key in under(expected, "action", "info", "policy"):
        # Tianshou stacks infos as it does observations.
        is_info_stack = is_stacked and key != "action"
        same(held[key], expected[key][:, -1] if is_info_stack else expected[key], key)
    rewards = expected["reward"]
    same(held["reward"], rewards[:, 0] if rewards.shape[1:] == (1,) else rewards, "reward")
    np.testing.assert_allclose(held["priority"], expected.get("priority", 1), rtol=1e-6)
    if is_stacked:
        same(held["obs"][:, -1], expected["stored/obs"], "frames")
        known = held["has_next"]
        following = expected.get("stored/next_obs", np.roll(expected["stored/obs"], -1, axis=0))
        same(held["next_obs"][known, -1], following[known], "next frames")
        # 0.3.1 stacks across its write head.
        skipped = 3 if "031" in name else 0
        same(held["obs"][skipped:], expected["obs"][skipped:], "stacks")
    else:
        for key in under(expected, "obs", "next_obs"):
            same(held[key], expected[key], key)


def test_flags(loaded):
    name, held, expected = loaded
    done = held["terminated"] | held["truncated"]
    if "terminated" in expected:
        same(held["terminated"], expected["terminated"], "terminated")
        same(held["truncated"], expected["truncated"], "truncated")
    elif "robomimic" in name:
        same(done, np.diff(expected["episode"], append=-1) != 0, "done")
        np.testing.assert_array_equal(held["dones"], expected["done"])
    else:
        same(done, expected["done"], "done")
        limit = expected.get("info/TimeLimit.truncated", np.zeros_like(done))
        same(held["truncated"], done & limit.reshape(len(done), -1)[:, -1], "truncated")


def test_episodes_end_at_flags_lanes_and_seams_and_nowhere_else(loaded):
    _, held, expected = loaded
    ends = held["terminated"] | held["truncated"] | (np.diff(held["lane"], append=-1) != 0)
    prefix = "stored/" if "stored/obs" in expected else ""
    successors = [key for key in expected if key.startswith(prefix + "next_obs")]
    for key in successors:
        differs = expected[key][:-1] != expected[key.replace("next_obs", "obs")][1:]
        ends[:-1] |= differs.reshape(len(differs), -1).any(axis=1)
    np.testing.assert_array_equal(held["step"] == 0, np.roll(ends, 1))
    np.testing.assert_array_equal(held["has_next"], True if successors else ~ends)
    for key in under(held, "next_obs"):
        assert not held[key][~held["has_next"]].any()


def test_a_buffer_never_written_to_loads_empty():
    with pytest.warns(UserWarning, match="no steps"):
        assert len(sr.load(SAMPLES / "tianshou210_empty.hdf5")) == 0


def test_strings_become_bytes_and_one_warning_names_what_is_left_out():
    with pytest.warns(UserWarning, match="info/") as caught:
        buffer = sr.load(SAMPLES / "tianshou031_dict_noneinfo.hdf5")
    assert len(caught) == 1
    assert any(values.dtype.kind == "S" for values in leaves(buffer.read().info).values())


def test_stack_num_becomes_a_stack_and_an_empty_lane_stays():
    stacked = sr.load(SAMPLES / "tianshou031_stack4_lastobs.hdf5")
    assert stacked.schema.obs == sr.Field((4,), "float32", stack=4)
    uneven = sr.load(SAMPLES / "tianshou210_vector_uneven.hdf5")
    assert [lane["steps"] for lane in uneven.stats()["lanes"]] == [7, 20, 0, 20]
