"""Data sets that the libraries themselves write or hold."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.save_util import save_to_pkl

import stepring as sr

BOX = gym.spaces.Box(0, 1000, (2,))
ENVS, SIZE = 3, 8


@pytest.mark.parametrize("steps", [0, 5, SIZE, 2 * SIZE + 3])
@pytest.mark.parametrize("kind", ["plain", "dict", "optimized"])
def test_a_replay_buffer_of_sb3(tmp_path, kind, steps):
    is_dict, is_optimized = kind == "dict", kind == "optimized"
    theirs = (buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer)(
        SIZE * ENVS,
        gym.spaces.Dict({"x": BOX}) if is_dict else BOX,
        gym.spaces.Discrete(100),
        n_envs=ENVS,
        optimize_memory_usage=is_optimized,
        handle_timeout_termination=not is_optimized,
    )
    rng, envs = np.random.default_rng(steps), np.arange(ENVS)
    done, timeout = rng.random((2, steps, ENVS)) < [[[0.3]], [[0.5]]]
    timeout &= done & (not is_optimized)
    obs = np.stack(np.meshgrid(envs, np.arange(steps + 1)), -1).astype("float32")
    following = obs[1:] + 500 * done[..., None]
    for at in range(steps):
        pair = [{"x": it} if is_dict else it for it in (obs[at], following[at])]
        infos = [{"TimeLimit.truncated": it} for it in timeout[at]]
        theirs.add(*pair, envs + at, envs * at, done[at], infos)
    save_to_pkl(tmp_path / "buffer.pkl", theirs)

    with np.testing.assert_no_warnings():
        ours = sr.load(tmp_path / "buffer.pkl")
    assert ours.lanes == ENVS and not ours.schema.extras
    held = np.arange(steps)[-(SIZE - is_optimized) :]
    for env in envs:
        lane, key = ours.read(env), "obs/x" if is_dict else "obs"
        known = ~(done[held, env] & is_optimized) | (held == steps - 1)
        np.testing.assert_array_equal(lane[key], obs[held, env])
        np.testing.assert_array_equal(lane.has_next, known)
        np.testing.assert_array_equal(lane["next_" + key][known], following[held, env][known])
        np.testing.assert_array_equal(lane.action.ravel(), env + held)
        np.testing.assert_array_equal(lane.reward, env * held)
        np.testing.assert_array_equal(lane.terminated, (done & ~timeout)[held, env])
        np.testing.assert_array_equal(lane.truncated, timeout[held, env])


def test_a_rollout_buffer_of_sb3_is_named(tmp_path):
    save_to_pkl(tmp_path / "buffer.pkl", buffers.RolloutBuffer(4, BOX, BOX))
    with pytest.raises(sr.FormatError, match="rollout buffer"):
        sr.load(tmp_path / "buffer.pkl")


def test_tensors_are_arrays():
    obs = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    rows = [torch.tensor([1, 2])] * 3
    ends = torch.tensor([False, False, True])
    steps = sr.load(
        {"obs": obs, "action": rows, "reward": obs[:, 0].bfloat16(), "done": ends}
    ).read()
    assert steps.obs.tolist() == obs.tolist() and steps.action.tolist() == [[1, 2]] * 3
    assert steps.reward.dtype.name == "bfloat16"


def test_the_arrow_tables_of_imitation(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    columns = {"obs": [[[0.0], [1.0], [2.0]], [[10.0], [11.0]]], "acts": [[5, 6], [7]]}
    columns |= {"infos": [['{"cost": 1}', '{"cost": 2}'], ['{"cost": 3}']]}
    table = arrow.table(columns | {"terminal": [True, False], "rews": [[1.0, 2.0], [11.0]]})
    with arrow.ipc.new_stream(tmp_path / "data.arrow", table.schema) as stream:
        stream.write_table(table)
    features = {"features": dict.fromkeys(table.column_names)}
    (tmp_path / "dataset_info.json").write_text(json.dumps(features))
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
    steps = sr.load(tmp_path).read()
    assert steps.next_obs.tolist() == [[1], [2], [11]] and steps.info.cost.tolist() == [1, 2, 3]
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "../data.arrow"}]}')
    with pytest.raises(sr.FormatError, match="not in its folder"):
        sr.load(tmp_path)
