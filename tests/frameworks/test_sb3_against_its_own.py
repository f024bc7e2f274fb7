"""The SB3 adapter holds what SB3's buffers hold, whatever it had guessed, and only its own run."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from tasks import Corridor

import stepring as sr
from stepring import _adapters
from stepring.sb3 import ReplayBuffer

PLACE, ACTIONS = spaces.Box(-1e6, 1e6, (1,)), spaces.Discrete(3)
FRAMES = spaces.Box(0, 255, (4, 2, 2), np.uint8)
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


@pytest.fixture
def no_free_rows(monkeypatch):
    """Small observations are given as few spare rows as large ones."""
    monkeypatch.setattr(_adapters, "_START_ROW_BYTES", 0)


def assert_same_arrays(ours, theirs):
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    for name in ARRAYS:
        got, expected = (getattr(it, name) for it in (ours, theirs))
        for key in expected if isinstance(expected, dict) else [...]:
            held = slice(theirs.size()), slice(theirs.n_envs)
            one, other = got[key][held], expected[key][held]
            assert (one.shape, one.dtype) == (other.shape, other.dtype), name
            np.testing.assert_array_equal(one, other, name)


def items(buffer):
    """Every distinct item drawn, as bytes, with the types of its parts."""
    parts = [it for it in buffer.sample(3000) if it is not None]
    parts = [leaf for it in parts for leaf in (it.values() if isinstance(it, dict) else [it])]
    rows = np.hstack([it.numpy().reshape(3000, -1) for it in parts])
    return [(it.dtype, it.shape) for it in parts], {row.tobytes() for row in rows}


@pytest.mark.usefixtures("no_free_rows")
@pytest.mark.parametrize("seed", range(24))
def test_random_calls_leave_what_sb3s_buffer_has(seed):
    random = np.random.default_rng(seed)
    envs, is_dict, n_steps = 1 + seed % 3, seed % 4 == 1, 3 if seed % 4 == 2 else 1
    space = spaces.Dict(frames=FRAMES, first=spaces.Discrete(256)) if is_dict else FRAMES
    arguments = (30 * envs, space, ACTIONS, "cpu", envs)
    options = {"n_steps": n_steps, "gamma": 0.5} if n_steps > 1 else {}
    kind = buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer
    theirs = (buffers.NStepReplayBuffer if options else kind)(*arguments, **options)
    ours = ReplayBuffer(*arguments, **options, name="run" if seed % 8 == 3 else None)

    def observe(frames):
        return {"frames": frames, "first": frames[:, -1, 0, 0]} if is_dict else frames

    def moved_on(frames):
        # As after VecNormalize, they come as floats that are not whole.
        return np.concatenate([frames[:, 1:], random.uniform(1, 255, (envs, 1, 2, 2))], axis=1)

    def add(frames, ending, breaking=0.0):
        after = moved_on(frames) + (random.random() < breaking) * np.eye(4)[0, :, None, None]
        done = random.random(envs) < ending
        infos = [{"TimeLimit.truncated": it and random.random() < 0.5} for it in done]
        rest = random.integers(3, size=envs), random.integers(9, size=envs), done, infos
        for buffer in ours, theirs:
            buffer.add(observe(frames), observe(after), *rest)
        return np.where(done[:, None, None, None], moved_on(0 * frames), after)

    frames = moved_on(np.zeros((envs, *FRAMES.shape)))
    for phase in range(8):
        ending, breaking = random.choice([0, 0.1, 0.6, 1]), 0.05 * (phase > 4)
        for _ in range(random.integers(1, 40)):
            frames = add(frames, ending, breaking)
        assert_same_arrays(ours, theirs)
        if (call := random.random()) < 0.15:
            ours.reset(), theirs.reset()
        elif call < 0.45:
            ours = pickle.loads(pickle.dumps(ours))
    add(frames, ending=1)
    assert items(ours) == items(theirs)


def filled(places, buffer=None, **options):
    buffer = buffer or ReplayBuffer(100, PLACE, ACTIONS, "cpu", **options)
    for place in places:
        buffer.add([[place]], [[place + 1]], [0], [1.0], [False], [{}])
    return buffer


def feed(name, places):
    with sr.attach(name).writer() as writer:
        writer.reset(places[:1])
        for place in places:
            writer.step(0, [place + 1], 0.0, False, False)


def held(name):
    return sorted(sr.attach(name).read().obs.ravel().tolist())


@pytest.mark.usefixtures("no_free_rows")
@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_named_buffer_keeps_its_name_when_it_moves(in_a_file, tmp_path):
    name = tmp_path / "run" if in_a_file else "run"
    filled(range(0, 300, 2), name=name, episode_length=50)
    assert held(name)[-100:] == list(range(100, 300, 2))
    assert len(list(tmp_path.iterdir())) + len(sr.list_buffers()) == 1


def test_long_episodes_never_move(no_free_rows):
    buffer = filled([0])
    first = buffer.buffer
    assert filled(range(1, 1000), buffer).buffer is first
    assert first.capacity < 125


def test_a_name_that_a_run_left_is_joined_only_with_resume():
    filled([0, 1], name="run")
    later = ReplayBuffer(100, PLACE, ACTIONS, name="run")
    later.reset()
    assert later.size() == 0
    for call in (lambda: filled([10], later), lambda: later.sample(1)):
        with pytest.raises(sr.AlreadyExists, match="resume=True"):
            call()
    assert filled([10], name="run", resume=True).size() == 3
    assert held("run") == [0, 1, 10]


def test_a_second_trainer_does_not_take_the_extra_lane_of_a_running_one():
    running = filled([0], name="run", extra_lanes=1)
    with pytest.raises(sr.AlreadyExists):
        filled([10], name="run", extra_lanes=1)
    assert (held("run"), running.size()) == ([0], 1)


@pytest.mark.parametrize("resume", [False, True])
def test_a_loaded_file_never_replaces_newer_steps_under_its_name(resume):
    saved = pickle.dumps(filled([0], name="run", extra_lanes=1, resume=resume))
    feed("run", [50, 51])
    if resume:
        filled([1], pickle.loads(saved))
    else:
        with pytest.raises(sr.AlreadyExists):
            filled([1], pickle.loads(saved))
    assert held("run") == [0, *[1] * resume, 50, 51]


def test_resume_can_be_set_after_a_load():
    saved = pickle.dumps(filled([0], name="run", extra_lanes=1))
    feed("run", [50])
    loaded = pickle.loads(saved)
    loaded.resume = True
    filled([1], loaded)
    assert held("run") == [0, 1, 50]


@pytest.mark.parametrize("protocol", [4, 5])
def test_the_adapters_pickle_loads_as_a_plain_buffer(protocol, tmp_path):
    adapter = filled(range(5))
    (tmp_path / "replay.pkl").write_bytes(pickle.dumps(adapter, protocol))
    steps, expected = sr.load(tmp_path / "replay.pkl").read(), adapter.buffer.read()
    assert len(steps) == 5 and all((steps[key] == it).all() for key, it in expected.items())


def test_reset_keeps_the_lanes_of_other_processes_after_a_restart_too():
    trainer = filled(range(5), name="run", extra_lanes=1)
    feed("run", [50])
    trainer.reset()
    assert held("run") == [50]
    filled(range(5), trainer)
    del trainer
    filled([], name="run", extra_lanes=1, resume=True).reset()
    assert held("run") == [50]


def test_a_model_that_is_loaded_to_predict_creates_nothing(tmp_path, monkeypatch):
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"name": "run"}}
    DQN("MlpPolicy", Corridor(), buffer_size=50, **options).learn(4).save(tmp_path / "model")
    sr.remove("run")
    monkeypatch.setattr("stepring._lazy_buffer.create", None)
    model = DQN.load(tmp_path / "model")
    model.predict(np.zeros(6, np.float32))
    assert (model.replay_buffer.size(), sr.list_buffers()) == (0, [])


def test_assignments_take_effect_or_raise():
    buffer = filled(range(10), n_steps=2, gamma=0.5)
    assert buffer.sample(1).rewards.item() == 1.5
    buffer.gamma = 1
    assert buffer.sample(1).rewards.item() == 2
    with pytest.raises(sr.SchemaError, match="rewards"):
        buffer.rewards = np.zeros((100, 1))
    with pytest.raises(ValueError, match="read-only"):
        buffer.rewards[0] = 5
    with pytest.raises(AttributeError):
        buffer.buffer_size = 5
    buffer.note = "kept"
    assert pickle.loads(pickle.dumps(buffer)).note == "kept"


def test_a_step_of_another_number_of_envs_is_refused_by_that_cause():
    with pytest.raises(sr.SchemaError, match="2 envs"):
        filled([0]).add([[1], [1]], [[2], [2]], [0, 0], [0, 0], [False, False], [{}, {}])
