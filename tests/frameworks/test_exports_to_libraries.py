"""Tianshou and Minari open what we export, and we open what they save of it."""

import gymnasium as gym
import minari
import minari.namespace
import numpy as np
import pytest
import tianshou.data as ts
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import stepring as sr

pytestmark = pytest.mark.filterwarnings("ignore:.*never written")
CLASSES = [
    (ts.ReplayBuffer, 1),
    (ts.PrioritizedReplayBuffer, 1),
    (ts.VectorReplayBuffer, 1),
    (ts.VectorReplayBuffer, 3),
    (ts.PrioritizedVectorReplayBuffer, 3),
]


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=15)


def collected(env, lanes=1, steps=70, stack=None):
    """The first lane has wrapped, and each one after it has fewer steps."""
    extras = {"logp": sr.Field((), "float32"), "task": sr.Field((), "S5")}
    schema = sr.Schema.from_env(env, stack=stack, extras=extras)
    buffer = sr.create(None, schema, 60 * lanes, lanes)
    env.action_space.seed(0)
    for lane in range(lanes):
        with buffer.writer(lane) as writer:
            writer.reset(env.reset(seed=lane)[0])
            for step in range(steps // (lane + 1)):
                action = env.action_space.sample()
                outcome = env.step(action)
                extras = {"logp": -step, "task": b"pole"}
                writer.step(action, *outcome, extras=extras, priority=1 + step % 4)
                if outcome[2] or outcome[3]:
                    writer.reset(env.reset()[0])
    return buffer


def assert_same_steps(theirs, ours):
    rows, _ = theirs.sample(0)
    assert len(theirs) == len(ours)
    names = {"obs": "obs", "act": "action", "rew": "reward", "obs_next": "next_obs"}
    for their_key, key in (names | {"terminated": "terminated", "truncated": "truncated"}).items():
        np.testing.assert_array_equal(rows[their_key], ours[key], err_msg=key)


@pytest.mark.parametrize(("kind", "lanes"), CLASSES)
def test_tianshou_reads_steps_lanes_and_priorities(tmp_path, kind, lanes):
    buffer = collected(cartpole(), lanes)
    buffer.export(tmp_path / "out.h5", "tianshou", without=["task"])
    theirs, ours = kind.load_hdf5(tmp_path / "out.h5"), buffer.read()
    assert_same_steps(theirs, ours)
    slots = theirs.sample_indices(0)
    is_first = (ours.step == 0) | (np.diff(ours.lane, prepend=-1) != 0)
    np.testing.assert_array_equal(slots // 60, ours.lane)
    np.testing.assert_array_equal(theirs.prev(slots) == slots, is_first)
    np.testing.assert_array_equal(theirs[slots].info.logp, ours.logp)
    np.testing.assert_allclose(theirs.weight[slots], ours.priority**0.6, rtol=1e-6)
    heap = theirs.weight._value
    np.testing.assert_allclose(heap[1 : len(heap) // 2], heap[2::2] + heap[3::2])
    assert set(theirs.sample_indices(500)) <= set(slots)


@pytest.mark.parametrize(("kind", "lanes"), CLASSES)
def test_tianshou_goes_on_collecting_and_training(tmp_path, kind, lanes):
    collected(cartpole(), lanes).export(tmp_path / "out.h5", "tianshou", without=["task"])
    theirs = kind.load_hdf5(tmp_path / "out.h5")
    torch.manual_seed(0)
    net = Net(state_shape=4, action_shape=2, hidden_sizes=[8])
    before = torch.nn.utils.parameters_to_vector(net.parameters()).detach()
    policy = DiscreteQLearningPolicy(model=net, action_space=cartpole().action_space)
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(), n_step_return_horizon=3)
    collector = ts.Collector(dqn, DummyVectorEnv([cartpole] * lanes), theirs)
    collector.reset(reset_buffer=False, gym_reset_kwargs={"seed": 0})
    params = OffPolicyTrainerParams(
        training_collector=collector,
        max_epochs=1,
        epoch_num_steps=90 * lanes,
        collection_step_num_env_steps=6,
        update_step_num_gradient_steps_per_sample=0.2,
        batch_size=16,
        show_progress=False,
        verbose=False,
    )
    dqn.create_trainer(params).run(reset_collectors=False)
    after = torch.nn.utils.parameters_to_vector(net.parameters())
    assert after.isfinite().all() and not after.equal(before)
    assert len(theirs) == 60 * lanes
    theirs.save_hdf5(tmp_path / "again.h5")
    again = sr.load(tmp_path / "again.h5").read()
    assert_same_steps(theirs, again)
    if "Prioritized" in kind.__name__:
        leaves = theirs.weight[theirs.sample_indices(0)]
        np.testing.assert_allclose(again.priority**0.6, leaves, rtol=1e-4)
    else:
        assert again.priority.min() >= 1


def test_tianshou_shows_our_stacks(tmp_path):
    env = gym.wrappers.FrameStackObservation(cartpole(), 3)
    buffer = collected(env, steps=40, stack=3)
    buffer.export(tmp_path / "stacks.h5", "tianshou", without=["task"])
    assert_same_steps(ts.ReplayBuffer.load_hdf5(tmp_path / "stacks.h5"), buffer.read())
    buffer.export(tmp_path / "frames.h5", "tianshou-frames", without=["task"])
    theirs = ts.ReplayBuffer.load_hdf5(tmp_path / "frames.h5")
    assert theirs.obs.shape == (60, 4)
    np.testing.assert_array_equal(theirs[:].obs, buffer.read().obs)


def with_dict_observations():
    pixels = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8, seed=0)
    space = gym.spaces.Dict({"pixels": pixels, "state": cartpole().observation_space})
    return gym.wrappers.TransformObservation(
        cartpole(), lambda state: {"pixels": pixels.sample(), "state": state}, space
    )


@pytest.mark.parametrize(
    "make",
    [
        cartpole,
        with_dict_observations,
        lambda: gym.make("Blackjack-v1"),
        lambda: gym.make("Pendulum-v1"),
    ],
)
def test_minari_reads_episodes_and_spaces(tmp_path, monkeypatch, make):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = make()
    buffer = collected(env, lanes=2)
    buffer.export(tmp_path / "ours-v3", "minari")
    dataset = minari.load_dataset("ours-v3")
    assert (dataset.spec.dataset_id, dataset.total_steps) == ("ours-v3", len(buffer))
    assert type(dataset.observation_space) is type(env.observation_space)
    assert type(dataset.action_space) is type(env.action_space)
    ours, start = buffer.read(), 0
    for episode in dataset.iterate_episodes():
        steps = ours[start : start + len(episode)]
        start += len(episode)
        assert len(set(steps.episode)) == 1
        assert episode.terminations[-1] or episode.truncations[-1]
        space = gym.vector.utils.batch_space(dataset.observation_space, len(episode) + 1)
        assert episode.observations in space
        theirs = episode.observations
        theirs = (
            {str(n): part for n, part in enumerate(theirs)} if type(theirs) is tuple else theirs
        )
        for key, values in theirs.items() if type(theirs) is dict else [("", theirs)]:
            np.testing.assert_array_equal(values[:-1], steps[f"obs/{key}".rstrip("/")])
            np.testing.assert_array_equal(values[1:], steps[f"next_obs/{key}".rstrip("/")])
        np.testing.assert_array_equal(episode.actions, steps.action)
        np.testing.assert_array_equal(episode.rewards, steps.reward)
        np.testing.assert_array_equal(episode.infos["logp"][1:], steps.logp)
    assert dataset.filter_episodes(lambda episode: episode.id > 0).total_steps < len(buffer)
    assert "ours-v3" in minari.list_local_datasets()
    # Before 0.5.4, Minari takes every image for a JPEG.
    assert dataset.minari_version == ("0.5.4" if make is with_dict_observations else "0.5.0")


def test_minari_lists_whatever_is_exported_among_its_datasets(tmp_path, monkeypatch):
    datasets, buffer = tmp_path / "datasets", collected(cartpole())
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(datasets))
    minari.namespace.create_namespace("lab/poles")
    for folder in (tmp_path / "disk", datasets / "x", datasets / "two words"):
        folder.mkdir()
    (datasets / "linked").symlink_to(tmp_path / "disk")
    (tmp_path / "shortcut").symlink_to(datasets / "lab")
    for path in ("datasets/lab/poles/a-v0", "datasets/linked/b-v1", "shortcut/c-v2"):
        buffer.export(tmp_path / path, "minari")
    for name in ("walk", "walk.old-v0", "x/walk-v0", "two words/walk-v0"):
        with pytest.raises(sr.SchemaError, match="Minari"):
            buffer.export(datasets / name, "minari")
    monkeypatch.delenv("MINARI_DATASETS_PATH")
    buffer.export(datasets / "lab/poles/d-v3", "minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(datasets))
    ids = {"lab/poles/a-v0", "linked/b-v1", "lab/c-v2", "lab/poles/d-v3"}
    assert set(minari.list_local_datasets()) == ids
    assert {minari.load_dataset(name).id for name in ids} == ids
