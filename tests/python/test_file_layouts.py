"""Every member of a file is used, kept as an extra or named, wherever the steps are in it."""

import h5py
import numpy as np
import pytest

import stepring as sr
from filing import assert_holds, load_quietly, transitions, write

pytestmark = pytest.mark.filterwarnings("error")
STEPS = transitions()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.h5"


def episode(number, steps=3):
    obs = 10 * number + np.arange(steps, dtype="f4")
    return {"obs": obs, "actions": np.arange(steps), "rewards": obs / 2}


def groups(*names):
    return {f"{name}/{k}": v for n, name in enumerate(names) for k, v in episode(n).items()}


def first_observations(buffer):
    steps = buffer.read()
    return steps.obs[steps.step == 0].tolist()


@pytest.mark.parametrize(
    "names",
    [
        ["episode_0", "episode_2_success", "episode_10"],
        ["seed_0/ep_9", "seed_0/ep_10", "seed_1/ep_0"],
        ["a/b/c/007", "a/b/c/8", "a/b/c/010"],
        ["2024-01-09T10", "2024-01-10T09", "2025-01-01T00"],
    ],
)
def test_episodes_load_in_the_order_of_their_numbers(path, names):
    assert first_observations(sr.load(write(path, groups(*names)))) == [0, 10, 20]


def test_sets_of_episodes_are_chosen(path):
    write(path, groups("train/ep_0", "train/ep_1", "test/ep_0"))
    with pytest.raises(sr.FormatError, match=r'"test/ep_\*", "train/ep_\*".*--key "=test/ep_\*"'):
        sr.load(path)
    for choice in ("train", "train/ep_*"):
        with pytest.warns(UserWarning, match='"test"'):
            assert first_observations(sr.load(path, keys={"": choice})) == [0, 10]
    assert first_observations(sr.load(path, keys={"": "/"})) == [20, 0, 10]
    with pytest.raises(sr.FormatError, match=r"no steps in.*valid"):
        sr.load(path, keys={"": "valid"})


def test_keys_that_lead_into_a_group_take_the_columns_beside_them(path):
    other = transitions([2])
    write(path, {f"{g}/{k}": v for g, s in [("a", other), ("b", STEPS)] for k, v in s.items()})
    with pytest.warns(UserWarning, match='"a"'):
        assert_holds(sr.load(path, keys={"obs": "b/obs"}), STEPS)


def test_steps_inside_a_group_of_steps_are_chosen(path):
    write(path, STEPS | groups("eval_0", "eval_1"))
    with pytest.raises(sr.FormatError, match=r"eval_0.*eval_\*"):
        sr.load(path)
    assert first_observations(load_quietly(path, keys={"": "eval_*"})) == [0, 10]
    assert_holds(load_quietly(path, keys={"": "/"}), STEPS)


def test_flags_beside_the_group_of_steps_are_used(path):
    inside = {f"data/{k}": v for k, v in STEPS.items() if k != "truncated"}
    write(path, inside | {"timeouts": STEPS["truncated"], "rewards": [1.0, 2.0, 3.0]})
    with pytest.warns(UserWarning, match='"rewards"'):
        assert_holds(sr.load(path), STEPS)


def test_every_member_beside_the_episodes_is_named(path):
    beside = {"camera1/matrix": np.eye(3), "actions": 4, "ep_0/note": "aborted", "returns": [1.0]}
    write(path, groups("ep_1", "ep_2") | beside | {"stats/obs": [0.0], "stats/action": [1.0]})
    with h5py.File(path, "a") as file:
        file["gone"] = h5py.SoftLink("/moved")
        file["video"] = h5py.ExternalLink("other.h5", "frames")
    with pytest.warns(UserWarning) as caught:
        assert len(sr.load(path)) == 6
    (warning,) = caught
    for name in ("camera1", "actions", "ep_0", "returns", "stats", "gone", "video"):
        assert f'"{name}"' in str(warning.message)


@pytest.mark.parametrize(
    ("name", "member", "cause"),
    [
        ("ep_2", h5py.ExternalLink("other.h5", "/"), "ep_2.*external link"),
        ("ep_2/obs", np.zeros(5), "ep_2.*lacks"),
        ("ep_1/timeouts", h5py.SoftLink("/moved"), "timeouts.*/moved"),
        ("terminals", [True, False], "terminals.*beside"),
    ],
)
def test_steps_and_flags_that_cannot_be_read_are_never_passed_over(path, name, member, cause):
    with h5py.File(write(path, groups("ep_0", "ep_1")), "a") as file:
        file[name] = member
    with pytest.raises(sr.FormatError, match=cause):
        sr.load(path)


def test_a_part_of_the_observation_is_left_out_only_when_asked(path):
    columns = episode(0) | {"done": [0, 0, 1], "obs/odd": np.zeros(3, "c8")}
    columns["obs/x"] = columns.pop("obs")
    with pytest.raises(sr.FormatError, match=r"obs/odd.*--key unused=obs/odd"):
        sr.load(write(path, columns))
    with pytest.warns(UserWarning, match="obs/odd"):
        assert_holds(sr.load(path, keys={"unused": "obs/odd"}), {"obs/x": [0, 1, 2]})


def test_rewards_are_never_invented(path):
    write(path, {"gain" if key == "reward" else key: values for key, values in STEPS.items()})
    assert "reward" not in sr.load(path).read()
    with pytest.raises(sr.SchemaError, match=r"no rewards.*--key reward=NAME"):
        sr.load(path, keys={"reward": "gain"}, capacity=100).load(path)
    assert_holds(sr.load(path, keys={"reward": "gain"}), STEPS)
    assert_holds(sr.load(path, keys={"reward": None}), {"reward": 0, "gain": STEPS["reward"]})


def test_one_column_cannot_play_two_parts(path):
    with pytest.raises(sr.SchemaError, match="twice"):
        sr.load(write(path, STEPS), keys={"terminated": "truncated", "truncated": "truncated"})


def test_obs0_and_obs1(path):
    names = {"obs": "obs0", "next_obs": "obs1", "terminated": "terminals1"}
    write(path, {names.get(key, key): values for key, values in STEPS.items()})
    with pytest.raises(sr.FormatError, match="--key obs=obs0"):
        sr.load(path)
    assert_holds(sr.load(path, keys={"obs": "obs0"}), STEPS)


@pytest.mark.parametrize("keys", [None, {"action": "absolute"}])
def test_keys_keep_the_rules_of_robomimic(path, keys):
    demo = episode(0) | {"states": [7, 8, 9], "absolute": [4, 5, 6], "dones": [0, 1, 1]}
    demo["observations"] = demo.pop("obs")
    write(path, {f"data/demo_{n}/{k}": v for n in range(2) for k, v in demo.items()})
    expected = {"obs": [0, 1, 2] * 2, "step": [0, 1, 2] * 2, "terminated": [0, 0, 1] * 2}
    assert_holds(
        sr.load(path, keys=keys), expected | {"action": [4, 5, 6] * 2} if keys else expected
    )


def test_rows_that_were_never_filled_are_no_steps(path):
    padded = {k: np.concatenate([v, np.zeros_like(v[:5])]) for k, v in STEPS.items()}
    with h5py.File(write(path, padded), "a") as file:
        file.attrs["size"] = 12
    with pytest.warns(UserWarning, match="rows from 12 on"):
        assert_holds(sr.load(path), STEPS)
    with h5py.File(path, "a") as file:
        file.attrs["size"] = 8  # of an image, say
    assert len(sr.load(path)) == 17


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({k: np.atleast_2d(v.T) for k, v in STEPS.items()}, "transpose"),
        ({k: v.T for k, v in STEPS.items()}, "transpose"),
        ({"obs": np.ones((5, 3, 2)), "a": np.ones((5, 3)), "r": np.ones((5, 3))}, "episode, time"),
        ({"steps": np.zeros(4, [("obs", "f4"), ("action", "i8")])}, "table of records"),
    ],
)
def test_layouts_that_are_not_read_are_refused_as_what_they_are(path, columns, cause):
    with pytest.raises(sr.FormatError, match=cause):
        sr.load(write(path, columns))


def test_columns_whose_rows_are_empty(path):
    assert sr.load(write(path, STEPS | {"qpos": np.zeros((12, 0))})).read().qpos.shape == (
        12,
        0,
    )
    write(path, dict.fromkeys(["obs", "action"], np.zeros((10**9, 0))))
    with pytest.raises(sr.FormatError, match="rows are empty"):
        sr.load(path, keys={"reward": None})
