import copy
import io
import pickle
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tasks import Corridor, Reach

import stepring as sr
from stepring import _extras
from stepring.sb3 import ReplayBuffer

BOX = spaces.Box(-1, 1, (3,), np.float32)
SPACES = {
    "box": (BOX, spaces.Discrete(3)),
    "float64": (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3), np.float64)),
    "discrete": (spaces.Discrete(50), spaces.MultiDiscrete([3, 4])),
    "binary": (spaces.MultiBinary(5), spaces.MultiBinary(2)),
    "image": (spaces.Box(0, 255, (3, 6, 6), np.uint8), spaces.Discrete(2)),
    "dict": (spaces.Dict(position=BOX, cell=spaces.Discrete(9)), BOX),
}


class Noise(gym.Env):
    """Random observations and rewards, in short episodes that end either way."""

    def __init__(self, observation_space=BOX, action_space=BOX):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, ends = self.np_random.normal(), self.np_random.random(2) < 0.15
        return self.observation_space.sample(), reward, bool(ends[0]), bool(ends[1]), {}


def collect(env, steps, *targets):
    """Feed buffers as SB3's algorithms do."""
    env.seed(0)
    env.action_space.seed(0)
    obs = env.reset()
    for _ in range(steps):
        action = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        after, reward, done, infos = env.step(action)
        last = copy.deepcopy(after)
        for at in np.flatnonzero(done):
            final = infos[at]["terminal_observation"]
            for key in final if isinstance(final, dict) else [None]:
                (last if key is None else last[key])[at] = final if key is None else final[key]
        for target in targets:
            target.add(copy.copy(obs), copy.copy(last), action, reward, done, infos)
        obs = copy.deepcopy(after)


def distinct(buffer, env=None, draws=4000):
    """Every item that a buffer draws, once, in the order of the rewards."""
    sample = buffer.sample(draws, env=env)._asdict()
    batch = sr.Batch({key: value for key, value in sample.items() if value is not None})
    return batch[np.unique(batch.rewards.numpy()[:, 0], return_index=True)[1]].to_dict()


def pair(obs_space, action_space, own=buffers.ReplayBuffer, **options):
    arguments = (60, obs_space, action_space, "cpu", 3)
    env = make_vec_env(lambda: Noise(obs_space, action_space), 3)
    return env, ReplayBuffer(*arguments, **options), own(*arguments, **options)


@pytest.mark.parametrize("steps", [7, 47])
@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("kind", SPACES)
def test_draws_the_steps_that_sb3s_buffer_does(kind, timeouts, steps):
    own = buffers.DictReplayBuffer if kind == "dict" else buffers.ReplayBuffer
    env, ours, theirs = pair(*SPACES[kind], own, handle_timeout_termination=timeouts)
    collect(env, steps, ours, theirs)
    torch.testing.assert_close(distinct(ours), distinct(theirs), rtol=0, atol=0)
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    ours.reset()
    assert (ours.size(), ours.pos, ours.full) == (0, 0, False)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_n_step_returns_and_normalization_are_sb3s(n_steps, normalized):
    own, options = buffers.NStepReplayBuffer, {"n_steps": n_steps, "gamma": 0.9}
    env, ours, theirs = pair(BOX, BOX, own, **options) if n_steps > 1 else pair(BOX, BOX)
    collect(env, 47, ours, theirs)
    # SB3 shortens the returns at the newest steps; those of ended episodes can be compared.
    ending = [np.ones((3, 3), np.float32)] * 3 + [np.arange(3.0), np.ones(3, bool), [{}] * 3]
    ending[0] = theirs.next_observations[theirs.pos - 1].copy()
    ours.add(*ending), theirs.add(*ending)
    scale = None
    if normalized:
        scale = VecNormalize(env, clip_reward=1.0)
        scale.obs_rms.update(np.random.default_rng(0).normal(1, 2, (9, 3)))

    def items(buffer):
        sample = buffer.sample(4000, env=scale)
        discounts = 0 if n_steps == 1 else sample.discounts
        rows = torch.cat([*sample[:5], sample.dones + discounts], dim=1)
        return rows[np.unique(sample.actions[:, 0] + sample.observations[:, 0], True)[1]]

    torch.testing.assert_close(items(ours), items(theirs))


def test_n_step_returns_can_be_drawn_from_the_first_step():
    _, ours, _ = pair(BOX, BOX, buffers.NStepReplayBuffer, n_steps=5, gamma=0.5)
    ours.add(*[np.zeros((3, 3))] * 3, np.ones(3), np.zeros(3), [{}] * 3)
    assert ours.sample(4).discounts.tolist() == [[0.5]] * 4


@pytest.mark.parametrize(
    ("space", "options", "frame"),
    [
        (spaces.Box(0, 255, (1, 6, 6), np.uint8), {}, {"shape": (6, 6)}),
        (spaces.Box(0, 255, (3, 6, 6), np.uint8), {}, {"shape": (3, 6, 6), "join_axis": 0}),
        (BOX, {"frame_stack": 4}, {"shape": (3,), "join_axis": 0}),
    ],
)
def test_stacks_are_stored_as_frames(space, options, frame):
    env = VecFrameStack(make_vec_env(lambda: Noise(space), 3), 4, "first")
    arguments = (60, env.observation_space, BOX, "cpu", 3)
    ours, theirs = ReplayBuffer(*arguments, **options), buffers.ReplayBuffer(*arguments)
    collect(env, 47, ours, theirs)
    assert ours.buffer.schema.obs == sr.Field(**frame, dtype=space.dtype, stack=4, pad="zero")
    torch.testing.assert_close(distinct(ours), distinct(theirs), rtol=0, atol=0)


def test_atari_takes_less_than_a_quarter_of_the_memory():
    gym.register_envs(pytest.importorskip("ale_py"))
    env, twin = (VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4"), 4) for _ in range(2))
    options = {"buffer_size": 10_000, "learning_starts": 140, "seed": 0}
    ours = DQN("CnnPolicy", env, replay_buffer_class=ReplayBuffer, **options).learn(150)
    theirs = DQN("CnnPolicy", twin, **options).learn(140).replay_buffer
    steps = ours.replay_buffer.buffer.read()[:140]
    assert steps.terminated.any()
    np.testing.assert_array_equal(steps.obs, theirs.observations[:140, 0])
    np.testing.assert_array_equal(steps.next_obs, theirs.next_observations[:140, 0])
    assert ours.replay_buffer.buffer.nbytes < 2 * theirs.observations.nbytes / 4


def test_episodes_of_one_step_leave_room_for_every_step():
    ours = ReplayBuffer(100, BOX, BOX)
    for step in range(250):
        ours.add(*[np.zeros((1, 3))] * 3, np.array([step]), np.ones(1), [{}])
    assert distinct(ours)["rewards"][:, 0].tolist() == list(range(150, 250))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"observation_space": spaces.Tuple([BOX])}, "Tuple"),
        ({"observation_space": spaces.Dict(inner=spaces.Dict(box=BOX))}, "'inner'"),
        ({"action_space": spaces.Text(4)}, "action space is a Text"),
        ({"optimize_memory_usage": True}, "optimize_memory_usage"),
        ({"n_sampled_goal": 4}, "n_sampled_goal"),
        ({"n_steps": 3}, "gamma"),
        ({"n_steps": 300, "gamma": 0.9}, "n_steps"),
        ({"frame_stack": 2}, "frame_stack"),
        ({"frame_stack": {"pixels": 3}}, "pixels"),
        ({"extra_lanes": 1}, "name"),
        ({"buffer_size": 0}, "buffer_size"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(change, named):
    with pytest.raises(sr.SchemaError, match=named):
        ReplayBuffer(**{"buffer_size": 100, "observation_space": BOX, "action_space": BOX} | change)


@pytest.mark.parametrize("module", ["ding", "sb3", "tianshou", "torch", "torchrl"])
def test_a_missing_framework_names_its_extra(module):
    packages = ["ding", "stable_baselines3", "tensordict", "tianshou", "torch"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    program = [sys.executable, "-c", f"{hide}; import stepring.{module}"]
    assert (
        f"extra {module!r}, run `pip install"
        in subprocess.run(program, capture_output=True, text=True).stderr
    )


def test_a_framework_that_is_too_old_names_the_version_needed(monkeypatch):
    monkeypatch.setattr("stable_baselines3.__version__", "2.6.0")
    with pytest.raises(ImportError, match=r"2\.7 or newer, and 2\.6\.0 is installed"):
        _extras.require("stable_baselines3", "sb3")


def test_the_oldest_versions_are_those_of_the_extras():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    extras = project.partition("optional-dependencies]")[2].partition("\n[")[0]
    modules = {"DI-engine": "ding", "rerun-sdk": "rerun", "stable-baselines3": "stable_baselines3"}
    bounds = re.findall(r'"([\w-]+)>=([\d.]+)"', extras)
    assert {modules.get(name, name): it for name, it in bounds}.items() >= _extras.OLDEST.items()


def small_dqn(env=None, **buffer_options):
    return DQN(
        "MlpPolicy",
        env or Corridor(),
        buffer_size=500,
        learning_starts=50,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=buffer_options,
        seed=0,
    )


def rows(buffer):
    steps = buffer.read()
    return {key: steps[key].tolist() for key in ("obs", "action", "reward", "next_obs", "step")}


def test_the_same_seed_trains_the_same_network():
    first, second = (small_dqn().learn(150).policy.state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", [None, "trainer"])
def test_a_saved_buffer_keeps_its_rows_and_training_goes_on(name, tmp_path):
    model = small_dqn(name=name, n_steps=2, gamma=0.9).learn(100)
    saved = rows(model.replay_buffer.buffer)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(40, reset_num_timesteps=False)
    del model

    model = DQN.load(tmp_path / "model", Corridor())
    model.load_replay_buffer(tmp_path / "buffer")
    assert rows(model.replay_buffer.buffer) == saved
    if name:
        with pytest.raises(sr.AlreadyExists, match="stepring rm trainer"):
            model.learn(20, reset_num_timesteps=False)
        assert len(sr.attach(name)) == 140
        sr.remove(name)
    model.learn(20, reset_num_timesteps=False)
    after = rows(sr.attach(name) if name else model.replay_buffer.buffer)
    assert len(after["obs"]) == 120
    assert {key: column[:100] for key, column in after.items()} == saved


def test_loading_a_copy_leaves_a_running_trainer_alone():
    model, file = small_dqn(name="running").learn(60), io.BytesIO()
    model.save_replay_buffer(file)
    model.learn(20, reset_num_timesteps=False)
    other = small_dqn(name="running")
    other.replay_buffer = pickle.loads(file.getvalue())
    assert other.replay_buffer.size() == 60
    with pytest.raises(sr.AlreadyExists):
        other.learn(4)
    assert len(sr.attach("running")) == 80


def test_a_name_that_holds_something_else_is_refused():
    assert ReplayBuffer(100, BOX, BOX, name="taken").buffer.name == "taken"
    for other in [(100, BOX, spaces.Discrete(2)), (1000, BOX, BOX)]:
        with pytest.raises(sr.AlreadyExists, match="taken"):
            ReplayBuffer(*other, name="taken", resume=True).size()


FEEDER = """
import sys, numpy as np, stepring as sr
with sr.attach(sys.argv[1]).writer() as writer:
    writer.reset(np.zeros(6))
    for _ in range(30):
        writer.step(0, np.zeros(6), 7.0, False, False)
"""


def test_another_process_feeds_a_running_trainer():
    name = "fed"
    model = small_dqn(name=name, extra_lanes=1).learn(60)
    subprocess.run([sys.executable, "-c", FEEDER, name], check=True)
    model.learn(30, reset_num_timesteps=False)
    share = (model.replay_buffer.sample(4000).rewards == 7).float().mean()
    assert share == pytest.approx(30 / 122, abs=0.04)


def test_dqn_learns_with_n_step_returns():
    model = DQN(
        "MlpPolicy",
        make_vec_env(Corridor, 2, seed=0),
        buffer_size=1000,
        learning_rate=3e-3,
        train_freq=1,
        target_update_interval=100,
        exploration_fraction=0.5,
        gamma=0.9,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3, "gamma": 0.9},
        policy_kwargs={"net_arch": [32]},
        seed=0,
    ).learn(3000)
    assert evaluate_policy(model, make_vec_env(Corridor), 1)[0] == 1


@pytest.mark.parametrize(("algorithm", "nested"), [(SAC, True), (TD3, False)])
def test_continuous_control_learns_under_vec_normalize(algorithm, nested):
    env = VecNormalize(make_vec_env(lambda: Reach(nested), 4, seed=0), gamma=0.5)
    model = algorithm(
        "MultiInputPolicy" if nested else "MlpPolicy",
        env,
        buffer_size=2000,
        learning_starts=400,
        batch_size=64,
        learning_rate=5e-3,
        gamma=0.5,
        replay_buffer_class=ReplayBuffer,
        policy_kwargs={"net_arch": [32, 32]},
        seed=0,
    ).learn(3200)
    env.training = False
    assert evaluate_policy(model, env, 20)[0] > Reach.GOOD_RETURN
