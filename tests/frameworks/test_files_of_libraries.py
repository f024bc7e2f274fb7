"""Files that the installed Tianshou and Minari write, of kinds that tests/files lacks."""

import gymnasium as gym
import minari
import numpy as np
import pytest
import tianshou.data as ts
import torch
from minari.data_collector import EpisodeBuffer

import stepring as sr


@pytest.mark.parametrize("steps", [5, 11])
def test_tianshou_with_agents_names_tensors_and_late_keys(tmp_path, steps):
    def obs(step):
        return {"agent_id": f"player_{step % 2}", "obs": np.full(3, step), "mask": [True, False]}

    theirs = ts.ReplayBuffer(8)
    for step in range(steps):
        row = ts.Batch(
            obs=obs(step),
            act={"move": step, "force": np.float32(0.5)},
            rew=[step, -step],
            terminated=step == 3,
            truncated=False,
            obs_next=obs(step + 1),
            policy={"hidden": torch.full((2,), step)},
            info={"score": 1.5, "note": "late"} if step == 4 else {},
        )
        theirs.add(row)
    theirs.save_hdf5(tmp_path / "agents.h5", compression="lzf")
    ours, (rows, _) = sr.load(tmp_path / "agents.h5").read(), theirs.sample(0)
    for key, their_key in [("obs", "obs"), ("next_obs", "obs_next")]:
        assert [name.decode() for name in ours[key].agent_id] == list(rows[their_key].agent_id)
        np.testing.assert_array_equal(ours[key].obs, rows[their_key].obs)
    np.testing.assert_array_equal(ours.action.move, rows.act.move)
    np.testing.assert_array_equal(ours.reward, rows.rew)
    np.testing.assert_array_equal(ours.policy.hidden, rows.policy.hidden)
    np.testing.assert_array_equal(ours.info.score, rows.info.score)
    assert list(ours.info.note) == [(note or "").encode() for note in rows.info.note]


@pytest.mark.filterwarnings("ignore:.*(is set to None|env_spec)")
@pytest.mark.parametrize("jpeg", [True, False])
def test_minari_with_colour_frames_text_and_infos(tmp_path, monkeypatch, jpeg):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    pixels = gym.spaces.Box(0, 255, (33, 40, 3), np.uint8, seed=0)
    space = gym.spaces.Dict({"pixels": pixels, "mission": gym.spaces.Text(9)})
    episodes = [
        EpisodeBuffer(
            observations={
                "pixels": [pixels.sample() for _ in range(steps + 1)],
                "mission": ["go" * steps] * (steps + 1),
            },
            actions=(np.arange(steps), np.ones((steps, 2), "f4")),
            rewards=[1] * steps if steps == 2 else [0.5] * steps,
            terminations=[False] * (steps - 1) + [True],
            truncations=[False] * steps,
            infos={"time": np.arange(steps + 1)},
        )
        for steps in (2, 4, 1)
    ]
    actions = gym.spaces.Tuple([gym.spaces.Discrete(9), gym.spaces.Box(0, 1, (2,))])
    dataset = minari.create_dataset_from_buffers(
        "mine-v0", episodes, observation_space=space, action_space=actions, jpeg_encoding=jpeg
    )
    ours = sr.load(tmp_path / "mine-v0").read().group_by("episode").values()
    for steps, episode in zip(ours, dataset.iterate_episodes(), strict=True):
        np.testing.assert_array_equal(steps.obs.pixels, episode.observations["pixels"][:-1])
        np.testing.assert_array_equal(steps.next_obs.pixels, episode.observations["pixels"][1:])
        assert steps.obs.mission[0].decode() == episode.observations["mission"][0]
        np.testing.assert_array_equal(steps.action["0"], episode.actions[0])
        np.testing.assert_array_equal(steps.reward, episode.rewards)
        np.testing.assert_array_equal(steps.info.time, episode.infos["time"][1:])
