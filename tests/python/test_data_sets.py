"""The layouts of data sets, each written as its library writes it.

Unless a test says otherwise there are two episodes. The first observes 0, 1, 2, with actions 5, 6
and rewards 1, 2, and terminates. The second observes 10, 11, with action 7 and reward 11.
"""

import pickle
import types

import cv2
import h5py
import numpy as np
import pytest

import stepring as sr
from filing import leaves, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EPISODES = [
    {"obs": [0.0, 1.0, 2.0], "action": [5.0, 6.0], "reward": [1.0, 2.0], "terminated": True},
    {"obs": [10.0, 11.0], "action": [7.0], "reward": [11.0], "terminated": False},
]
STEPS = {"obs": [0, 1, 10], "action": [5, 6, 7], "reward": [1, 2, 11], "episode": [0, 0, 1]}
WHOLE = STEPS | {"next_obs": [1, 2, 11], "terminated": [0, 1, 0], "truncated": [0, 0, 1]}


def holds(buffer, expected):
    held = leaves(buffer.read())
    assert {key: held[key].ravel().tolist() for key in expected} == expected


def refused(source, words, **options):
    with pytest.raises(sr.FormatError, match=words):
        sr.load(source, "demos", **options)
    assert sr.list_buffers() == []


def joined(key):
    return np.concatenate([episode[key] for episode in EPISODES])


def in_groups(path, name, columns):
    members = {
        f"{name}{number}/{key}": value
        for number, episode in enumerate(EPISODES)
        for key, value in columns(types.SimpleNamespace(**episode)).items()
    }
    return write(path, members)


def last(episode, value=True):
    """A flag for each observation, which has `value` at the last."""
    return [False] * len(episode.action) + [value]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.h5"


# Attributes and splits


@pytest.fixture
def demos(path):
    in_groups(path, "data/demo_", lambda it: {"obs/x": it.obs[:-1], "actions": it.action})
    return path


def test_what_is_said_once_of_an_episode_becomes_an_extra(demos):
    with h5py.File(demos, "r+") as file:
        for number, group in enumerate(file["data"].values()):
            group.attrs.update(success=number == 0, task=f"café {number}", num_samples=2 - number)
            group.attrs.update(goal=np.float32([number, 9]), is_first=1, id=number)
            group["initial_state/pose"], group["operator"] = [[number, 3]], "ab"[number]
    with h5py.File(demos) as file:
        buffers = [sr.load(demos), sr.load(file)]
    for buffer in buffers:
        holds(buffer, {"success": [1, 1, 0], "task": ["café 0", "café 0", "café 1"]})
        holds(buffer, {"goal": [0, 9, 0, 9, 1, 9], "initial_state/pose": [0, 3, 0, 3, 1, 3]})
        holds(buffer, {"episode": [0, 0, 1], "id_": [0, 0, 1], "operator": [b"a", b"a", b"b"]})
        steps = buffer.read()
        assert (steps.success.dtype, steps.goal.dtype) == (bool, np.float32)
        assert "reward" not in steps and "num_samples" not in steps


def test_an_attribute_that_cannot_be_an_extra_is_named(demos):
    with h5py.File(demos, "r+") as file:
        file["data/demo_0"].attrs.update(model="x" * 5000, some=1, empty=h5py.Empty("f"))
    with pytest.warns(UserWarning, match="empty.*model.*too large.*some.*differs"):
        assert not sr.load(demos).schema.extras


def test_a_split_of_robomimic_can_be_chosen(demos):
    with h5py.File(demos, "r+") as file:
        file["mask/train"], file["mask/valid"] = np.array([b"demo_0"]), ["demo_1"]
        file["mask/lost"] = [b"demo_7"]
    holds(sr.load(demos, keys={"": "mask/train"}), {"action": [5, 6]})
    holds(sr.load(demos, keys={"": "valid"}), {"action": [7]})
    refused(demos, "no split.*train", keys={"": "mask/test"})
    refused(demos, "demo_7", keys={"": "mask/lost"})
    with pytest.warns(UserWarning, match="mask/train"):
        assert len(sr.load(demos)) == 3


# [episode, time]

PADDED = {
    "obs": [[[0.0], [1.0]], [[10.0], [0.0]]],
    "action": [[5, 6], [7, 0]],
    "reward": [[1.0, 2.0], [11.0, 0.0]],
}


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"lengths": [2, 1]}, {}),
        ({"len_B": [2, 1]}, {}),
        ({"n": [2, 1]}, {"keys": {"length": "n"}}),
        ({"valid": [[1, 1], [1, 0]]}, {}),
        ({"done": [[0, 1], [1, 0]]}, {"episode_length": 2}),
    ],
    ids=str,
)
def test_padding_is_no_step(path, more, options):
    buffer = sr.load(write(path, PADDED | more), **options)
    holds(buffer, STEPS | {"has_next": [1, 0, 0]})
    assert not buffer.schema.extras


def test_padded_episodes_have_last_observations_flags_and_extras_of_their_own():
    arrays = PADDED | {"obs": [[0, 1, 2], [10, 11, 0]], "lengths": [2, 1], "task": ["a", "b"]}
    arrays |= {"terminated": [True, False], "truncated": [False, True]}
    holds(sr.load(arrays), WHOLE | {"task": ["a", "a", "b"]})


def test_rows_that_may_be_episodes_or_times_are_refused(path):
    refused(write(path, PADDED), r"steps.h5.*\[time, env\].*episode_length=2")
    refused(write(path, PADDED | {"done": [[0, 1], [1, 0]]}), r"\[time, env\]")
    refused(write(path, PADDED | {"lengths": [2, 3]}), "3 among the lengths")


def test_several_agents_are_no_episodes():
    buffer = sr.load(PADDED | {"done": [0, 1], "queue_length": [2, 1]})
    assert buffer.read().reward.shape == (2, 2)


# Simulators


@pytest.mark.parametrize("has_obs", [True, False])
def test_maniskill_goes_on_after_success(path, has_obs):
    def columns(it):
        success = [it.terminated] * len(it.action)
        flags = {"terminated": success, "success": success, "truncated": np.logical_not(success)}
        own = {"actions": it.action, "rewards": it.reward, "env_states/actors/cube": it.obs}
        return flags | own | ({"obs/actors/cube": it.obs} if has_obs else {})

    buffer = sr.load(in_groups(path, "traj_", columns))
    holds(buffer, {key: WHOLE[key] for key in ("episode", "terminated", "truncated", "reward")})
    holds(buffer, {"next_obs/actors/cube": [1, 2, 11], "terminated_": [1, 1, 0]})


def test_robohive_has_rewards_a_row_late(path):
    def columns(it):
        own = {"observations": it.obs, "actions": [*it.action, np.nan], "rewards": [9, *it.reward]}
        return own | {"done": last(it, it.terminated), "env_infos/solved": last(it)}

    holds(sr.load(in_groups(path, "Trial", columns)), WHOLE | {"env_infos/solved": [0, 1, 1]})


@pytest.mark.parametrize("name", ["antmaze-large-navigate-v0.npz", "mine.npz"])
def test_ogbench_ends_on_an_observation(tmp_path, name):
    arrays = {"observations": joined("obs"), "actions": [5, 6, 9, 7, 9]}
    state = {"qpos": joined("obs"), "qvel": joined("obs")} if name == "mine.npz" else {}
    np.savez_compressed(tmp_path / name, **arrays, **state, terminals=[0, 0, 1, 0, 1])
    expected = {"next_obs": [1, 2, 11], "terminated": [0, 0, 0], "truncated": [0, 1, 1]}
    holds(sr.load(tmp_path / name), expected | {"action": [5, 6, 7]})
    np.savez(tmp_path / "other.npz", **arrays, terminals=[0, 0, 1, 0, 1])
    holds(sr.load(tmp_path / "other.npz"), {"terminated": [0, 0, 1, 0, 1]})


# Experts


def test_the_npz_of_imitation(tmp_path):
    arrays = {"obs": joined("obs"), "acts": joined("action"), "rews": joined("reward")}
    arrays |= {"infos": np.array([{"cost": n} for n in range(3)]), "terminal": [True, False]}
    np.savez_compressed(path := tmp_path / "rollouts.npz", **arrays, indices=[2])
    holds(sr.load(path), WHOLE | {"info/cost": [0, 1, 2]})
    np.savez(path, **arrays, indices=[1, 2])
    refused(path, "rollouts.npz.*unequal length")


def test_a_pickled_list_of_trajectories(tmp_path):
    def trajectory(obs, action, reward, terminated):
        arrays = {"obs": np.array(obs), "acts": np.array(action), "rews": np.array(reward)}
        return types.SimpleNamespace(**arrays, infos=None, terminal=terminated)

    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps([trajectory(**it) for it in EPISODES]))
    holds(sr.load(path), WHOLE)


def test_a_list_of_transitions_is_not_taken_for_episodes():
    refused([{"obs": [1, 2, 3], "action": [0.5, 0.5], "reward": 1.0}] * 3, "single step")


def test_the_expert_of_stable_baselines_2(tmp_path):
    arrays = {"obs": STEPS["obs"], "actions": joined("action"), "rewards": joined("reward")}
    np.savez(
        path := tmp_path / "e.npz", **arrays, episode_starts=[1, 0, 1], episode_returns=[3, 11]
    )
    with pytest.warns(UserWarning, match="episode_returns"):
        holds(sr.load(path), STEPS)


# Folders


def save_episodes(folder, name, columns):
    for number, episode in enumerate(EPISODES):
        episode = types.SimpleNamespace(**episode)
        np.savez_compressed(folder / name.format(number, len(episode.action)), **columns(episode))
    return folder


def led_to(it):
    discount = np.logical_not(last(it, it.terminated))
    return {"action": [0, *it.action], "reward": [0, *it.reward], "discount": discount}


def test_drq_has_the_action_that_led_to_a_row(tmp_path):
    save_episodes(
        tmp_path, "20220101T000000_{}_{}", lambda it: led_to(it) | {"observation": it.obs}
    )
    holds(sr.load(tmp_path), WHOLE)
    holds(sr.load(min(tmp_path.iterdir())), {key: values[:2] for key, values in WHOLE.items()})


@pytest.mark.parametrize("version", [2, 3])
def test_dreamer_spreads_its_observations_among_the_keys(tmp_path, version):
    def columns(it):
        flags = {"is_first": last(it)[::-1], "is_last": last(it)}
        flags["is_terminal"] = last(it, it.terminated)
        third = {"action": [*it.action, 0], "reward": [0, *it.reward]}
        own = {"image": it.obs, "height": it.obs, "log_x": it.obs}
        return flags | own | (led_to(it) if version == 2 else third)

    name = "20230101T00000{}-abc-{}" if version == 2 else "20230101T00000{}F1-abc-000-{}"
    buffer = sr.load(save_episodes(tmp_path, name, columns))
    holds(buffer, {key: WHOLE[key] for key in WHOLE if "obs" not in key})
    holds(buffer, {"obs/image": [0, 1, 10], "next_obs/height": [1, 2, 11]})
    assert set(buffer.read().obs.keys()) == {"image", "height"}


@pytest.mark.parametrize("is_compressed", [False, True])
def test_aloha_has_a_file_for_each_episode(tmp_path, is_compressed):
    frame = np.broadcast_to(np.uint8([200, 100, 0]), (16, 16, 3)).copy()
    stored = np.pad(cv2.imencode(".jpg", frame)[1].ravel(), (0, 9)) if is_compressed else frame
    for number, episode in zip((2, 10), EPISODES, strict=True):
        steps = len(episode["action"])
        columns = {"action": episode["action"], "observations/qpos": episode["obs"][:-1]}
        columns["observations/images/top"] = [stored] * steps
        columns |= {"compress_len": np.ones((1, steps))} if is_compressed else {}
        with h5py.File(write(tmp_path / f"episode_{number}.hdf5", columns), "r+") as file:
            file.attrs.update(sim=True, compress=is_compressed)
    buffer = sr.load(tmp_path)
    holds(buffer, {"obs/qpos": [0, 1, 10], "action": [5, 6, 7], "episode": [0, 0, 1]})
    np.testing.assert_allclose(buffer.read().obs.images.top, [frame] * 3, atol=3)
    assert list(buffer.schema.extras) == ["sim"]


def test_folders_of_arrays_and_of_folders(tmp_path):
    for number, episode in enumerate(EPISODES):
        (folder := tmp_path / f"episode_{number}").mkdir()
        for key, values in episode.items():
            np.save(folder / key, values)
        (folder / "preview.png").touch()
    with pytest.warns(UserWarning, match=r"preview.png.* and 1 more"):
        holds(sr.load(tmp_path), WHOLE | {"truncated": [0, 0, 0]})


def test_a_bad_file_in_a_folder_is_named(tmp_path):
    save_episodes(tmp_path, "episode_{}", vars)
    bad = tmp_path / "episode_2.npz"
    bad.write_bytes((tmp_path / "episode_0.npz").read_bytes()[:-30])
    refused(tmp_path, "episode_2.npz.*truncated")
    np.savez(bad, **EPISODES[0] | {"reward": [1.0]})
    refused(tmp_path, "episode_2.npz.*unequal length")
    np.savez(bad, **EPISODES[0] | {"obs": np.zeros((3, 2))})
    refused(tmp_path, "episode_2.npz.*differs")
    np.savez(bad, obs=[0, 1], acts=[0], terminal=[True], indices=[])
    refused(tmp_path, "episode_2.npz.*whole data set")


def test_exist_ok_notices_a_change_in_a_folder(tmp_path):
    first = sr.load(save_episodes(tmp_path, "episode_{}", vars), "demos")
    assert len(sr.load(tmp_path, "demos", exist_ok=True)) == len(first)
    np.savez(tmp_path / "episode_1.npz", **EPISODES[0])
    with pytest.raises(sr.Error, match="has changed"):
        sr.load(tmp_path, "demos", exist_ok=True)


def test_a_run_is_not_restored_from_whatever_lies_in_its_folder(tmp_path):
    schema = sr.load(save_episodes(tmp_path, "episode_{}", vars)).schema
    assert len(sr.create(None, schema, 10, restore=tmp_path)) == 0
