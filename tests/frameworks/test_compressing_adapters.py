"""Compression and text in the adapters: what comes out is what raw arrays would give."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack
from tensordict import NonTensorStack, TensorDict
from tianshou.data import Batch

import stepring as sr
from stepring import sb3, tianshou, torchrl

LONG = "é" * 40_000


def frame(step, shape=(8, 8)):
    return np.random.default_rng(step).integers(1, 256, shape, np.uint8)


def test_dqn_on_pong_gets_the_same_batches_and_weights_from_compressed_frames():
    gym.register_envs(pytest.importorskip("ale_py"))

    def trained(**options):
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
        sizes = {"buffer_size": 2000, "learning_starts": 48, "batch_size": 8, "seed": 0}
        ours = {"replay_buffer_class": sb3.ReplayBuffer, "replay_buffer_kwargs": options}
        return DQN("CnnPolicy", env, **sizes, **ours).learn(60)

    raw, coded = trained(), trained(compression="lossless")
    assert coded._n_updates == 3
    torch.testing.assert_close(coded.policy.state_dict(), raw.policy.state_dict(), rtol=0, atol=0)
    raw, coded = raw.replay_buffer, coded.replay_buffer
    torch.testing.assert_close(coded.sample(32)[:5], raw.sample(32)[:5], rtol=0, atol=0)
    assert coded.buffer.nbytes < raw.buffer.nbytes / 10


def sb3_steps(buffer, axis, steps, shape):
    """Episodes of two steps, in stacks of three. Gives each `next_obs`."""
    written = []
    for step in steps:
        first = step - step % 2
        frames = [frame(0, shape) * 0] * 2 + [frame(first * 2 + it, shape) for it in range(3)]
        obs, after = (
            np.concatenate(frames[at : at + 3], axis)[None] for at in (step % 2, step % 2 + 1)
        )
        buffer.add(obs, after, np.zeros(1), np.float32([step]), [step % 2], [{}])
        written.append(after[0])
    return written


@pytest.mark.parametrize("frame_stack", [None, 3])
@pytest.mark.parametrize(("axis", "shape"), [(0, (3, 36, 36)), (2, (36, 36, 1)), (2, (36, 36, 3))])
def test_sb3s_joined_stacks_stay_compressed_through_moves_and_pickles(axis, shape, frame_stack):
    space = spaces.Box(0, 255, np.concatenate([np.zeros(shape)] * 3, axis).shape, np.uint8)
    options = {"compression": "lossless", "episode_length": 50, "frame_stack": frame_stack}
    buffer = copy.deepcopy(sb3.ReplayBuffer(30, space, spaces.Discrete(2), "cpu", **options))
    written = sb3_steps(buffer, axis, range(11), shape)
    buffer = pickle.loads(pickle.dumps(buffer))
    capacity = buffer._rows.get().capacity
    written += sb3_steps(buffer, axis, range(11, 30), shape)
    assert buffer.buffer.capacity > capacity
    stack = {"stack": 3, "pad": "zero", "join_axis": axis, "compression": "lossless"}
    assert buffer.buffer.schema.obs == sr.Field(shape, "uint8", **stack)
    assert np.array_equal(buffer.next_observations[:, 0], written)

    other = frame(99, space.shape)
    buffer.add(other[None], other[None] // 2, np.zeros(1), np.zeros(1), [False], [{}])
    assert buffer.buffer.schema.obs == sr.Field(space.shape, "uint8", compression="lossless")
    assert np.array_equal(buffer.next_observations[:, 0], [other // 2, *written[1:]])


def test_sb3_refuses_codecs_that_cannot_apply_before_the_first_step():
    vectors = spaces.Box(-1, 1, (3,))
    for compression, cause in [("zip", "zip"), ("lossless", "image"), ({"eye": "jpeg"}, "eye")]:
        with pytest.raises(sr.SchemaError, match=cause):
            sb3.ReplayBuffer(30, vectors, vectors, compression=compression)


def tianshou_step(step, task="go", **more):
    obs, after = ({"pixels": frame(it), "task": task, **more} for it in (step, step + 1))
    return Batch(obs=obs, obs_next=after, act=0, rew=1.0, terminated=False, truncated=False)


def test_tianshou_keeps_its_codec_through_pickles_and_new_keys():
    buffer = pickle.loads(pickle.dumps(tianshou.ReplayBuffer(10, compression="lossless")))
    buffer.add(tianshou_step(0))
    buffer = pickle.loads(pickle.dumps(buffer))
    buffer.add(tianshou_step(1, depth=frame(7)))
    image = sr.Field((8, 8), "uint8", compression="lossless")
    assert buffer.buffer.schema.obs == {
        "depth": image,
        "pixels": image,
        "task": sr.Field((), "str"),
    }
    assert np.array_equal(buffer[:].obs_next.pixels, [frame(1), frame(2)])
    assert np.array_equal(buffer[:].obs.depth, [frame(7) * 0, frame(7)])


def test_tianshou_takes_text_of_any_length(tmp_path):
    shared, tasks = tianshou.ReplayBuffer(10, name="run", extra_lanes=1), ["go", "é" * 500, ""]
    for step, task in enumerate(tasks):
        shared.add(tianshou_step(step, task))
    assert shared[:].obs.task.tolist() == tasks and shared[1].obs.task == tasks[1]
    buffer, tasks = tianshou.ReplayBuffer(10), [*tasks, LONG]
    for step, task in enumerate(tasks):
        buffer.add(Batch(**tianshou_step(step, task), info={"note": task}))
    buffer.save_hdf5(tmp_path / "steps.h5")
    for steps in buffer[:], tianshou.ReplayBuffer.load_hdf5(tmp_path / "steps.h5")[:]:
        assert steps.obs_next.task.tolist() == steps.info.note.tolist() == tasks


def test_a_raw_buffer_is_not_resumed_as_a_compressed_one():
    tianshou.ReplayBuffer(10, name="run").add(tianshou_step(0))
    with pytest.raises(sr.AlreadyExists, match="not compressed as asked"):
        tianshou.ReplayBuffer(10, name="run", resume=True, compression="lossless")
    with pytest.raises(sr.AlreadyExists, match="not compressed as asked"):
        torchrl.ReplayBuffer(name="run", compression="lossless")


def rollout(steps, episodic=True):
    frames = torch.from_numpy(np.stack([frame(it) for it in range(steps + 1)]))
    data = {"eye": {"pixels": frames[:-1]}, "next": {"eye": {"pixels": frames[1:]}}}
    data |= {"action": torch.arange(steps), "mask": frames[:-1] // 2}
    if episodic:
        flags = dict.fromkeys(
            ["done", "terminated", "truncated"], torch.zeros(steps, 1, dtype=bool)
        )
        data["next"] |= flags | {"reward": torch.ones(steps, 1)}
    return TensorDict(data, [steps])


@pytest.mark.parametrize(
    ("episodic", "compression", "paths"),
    [
        (True, "lossless", ["obs/eye/pixels"]),
        (True, {("eye", "pixels"): "lossless", "mask": "lossless"}, ["obs/eye/pixels", "td/mask"]),
        (False, "lossless", ["td/eye/pixels", "td/mask", "td/next/eye/pixels"]),
        (False, {"eye": "lossless"}, ["td/eye/pixels", "td/next/eye/pixels"]),
    ],
)
def test_torchrl_compresses_what_it_is_given_or_loads(episodic, compression, paths):
    data, raw = rollout(6, episodic), torchrl.ReplayBuffer(10)
    written, loaded = (
        copy.deepcopy(torchrl.ReplayBuffer(10, compression=compression)) for _ in "ab"
    )
    written.extend(data), raw.extend(data)
    loaded.load_state_dict(raw.state_dict())
    raw.load_state_dict(written.state_dict())
    for buffer in written, loaded, raw, pickle.loads(pickle.dumps(written)):
        fields = sr._paths.flattened(buffer.buffer.schema.fields)
        assert sorted(path for path, field in fields.items() if field.compression) == paths
        assert (buffer[:].exclude("index") == data).all()


def test_torchrl_keeps_strings():
    buffer, data = torchrl.ReplayBuffer(20), rollout(3)
    for key in "task", ("next", "task"):
        data.set_non_tensor(key, "go")
    buffer.extend(data)
    notes = ["a", "", LONG]
    buffer.extend(data.clone().set("note", NonTensorStack(*notes)))
    buffer.extend(data.clone().set_non_tensor(("next", "task"), LONG)[:1])
    steps = pickle.loads(pickle.dumps(buffer))[:]
    assert list(steps["note"]) == ["", "", "", *notes, ""]
    assert list(steps["next", "task"]) == ["go"] * 6 + [LONG]
    assert list(buffer.sample(4)["task"]) == ["go"] * 4
    with pytest.raises(sr.SchemaError, match="note"):
        buffer.extend(data.clone().set("note", torch.ones(3)))
    with pytest.raises(sr.SchemaError, match="late"):
        buffer[-3:] = buffer[-3:].set_non_tensor("late", "text")
    assert "late" not in buffer[:]


def test_jpeg_frames_are_coded_once_however_often_they_move():
    space = spaces.Box(0, 255, (9, 36, 36), np.uint8)
    options = {"compression": "jpeg", "episode_length": 50}
    buffer = sb3.ReplayBuffer(30, space, spaces.Discrete(2), "cpu", **options)
    sb3_steps(buffer, 0, range(5), (3, 36, 36))
    first, capacity = buffer.next_observations[:5], buffer._rows.get().capacity
    buffer = pickle.loads(pickle.dumps(buffer))
    sb3_steps(buffer, 0, range(5, 30), (3, 36, 36))
    assert buffer.buffer.capacity > capacity and buffer.buffer.schema.obs.compression == "jpeg"
    assert np.array_equal(buffer.next_observations[:5], first)
    assert buffer.buffer.read().step.tolist() == [0, 1] * 15
