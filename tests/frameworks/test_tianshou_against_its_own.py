"""The Tianshou adapters hold what Tianshou's do, whatever they had guessed, and only their run."""

import copy
import os
import pickle
from fractions import Fraction

import numpy as np
import pytest
from test_tianshou import KINDS, pair, returns, same, step
from tianshou import data
from tianshou.data import Batch

import stepring as sr
import stepring.tianshou as ours
from stepring import _adapters


@pytest.fixture(autouse=True)
def no_free_rows(monkeypatch):
    """Small observations are given as few spare rows as large ones."""
    monkeypatch.setattr(_adapters, "_START_ROW_BYTES", 0)


def assert_same_steps(mine, theirs):
    slots = theirs.sample_indices(0)
    assert len(mine) == len(theirs)
    same(mine.sample_indices(0), slots)
    if len(slots):
        same(mine[:], theirs[:])
        for method in ("next", "prev"):
            same(getattr(mine, method)(slots), getattr(theirs, method)(slots))
        same(mine.unfinished_index(), theirs.unfinished_index())
        same(mine.last_index, theirs.last_index)
        batch, drawn = mine.sample(64)
        same(batch, theirs[drawn])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_random_calls_leave_what_tianshous_buffer_has(kind, seed, tmp_path):
    random, (mine, theirs) = np.random.default_rng(seed), pair(kind)
    envs = getattr(mine, "buffer_num", 1)
    places = 1000 * np.arange(envs)

    def steps_of(ids, ending):
        terminated, truncated = random.random((2, len(ids))) < ending
        before = np.zeros(len(ids), np.float32)
        for at, env in enumerate(ids):
            before[at] = places[env]
            places[env] += 1 + (terminated[at] or truncated[at])
        return Batch(
            obs=before[:, None],
            act=random.integers(5, size=len(ids)),
            rew=random.integers(9, size=len(ids)).astype([float, np.float32, int][seed % 3]),
            terminated=terminated,
            truncated=truncated,
            obs_next=before[:, None] + 1,
            info=Batch(env_id=np.asarray(ids)),
        )

    for _ in range(12):
        ending = random.choice([0, 0.1, 0.5, 1])
        for _ in range(random.integers(1, 15)):
            ids = random.integers(envs, size=random.integers(1, envs + 1))
            batch = steps_of(ids, ending)
            for got, expected in zip(mine.add(batch, ids), theirs.add(batch, ids), strict=True):
                same(got, expected)
        slots, call = theirs.sample_indices(0), random.integers(7)
        if "Prioritized" in kind:
            errors = random.uniform(0.5, 9, len(slots))
            (
                mine.update_weight(slots[::2], errors[::2]),
                theirs.update_weight(slots[::2], errors[::2]),
            )
        if call == 0:
            keep = bool(random.integers(2))
            mine.reset(keep), theirs.reset(keep)
        elif call == 1:
            mine = pickle.loads(pickle.dumps(mine))
        elif call == 2:
            mine = copy.deepcopy(mine)
        elif call == 3:
            for buffer in mine, theirs:
                buffer.set_array_at_key(slots[:3] / 2, "rew", slots[:3])
        elif call == 4 and envs == 1:
            source = data.ReplayBuffer(30)
            for _ in range(random.integers(1, 30)):
                source.add(steps_of([0], ending), [0])
            same(mine.update(source), theirs.update(source))
        elif call == 5:
            mine.save_hdf5(tmp_path / "file")
            same(type(theirs).load_hdf5(tmp_path / "file")[:], theirs[:])
        assert_same_steps(mine, theirs)


def test_stacks_and_returns_go_on_across_moves():
    mine, theirs = pair("ReplayBuffer", stack_num=3)
    for place in range(19):
        for buffer in mine, theirs:
            buffer.add(step(np.array([place + 1.0]), terminated=place < 12))
        if place == 15:
            mine = pickle.loads(pickle.dumps(mine))
    same(mine[:], theirs[:], without=["obs_next"])
    same(mine.next(np.arange(19)), theirs.next(np.arange(19)))


def test_later_steps_may_bring_wider_types_longer_text_and_other_keys():
    observations = [{"at": 0, "task": "go"}, {"at": 1, "task": "go"}, {"at": 1.5, "task": "é" * 99}]
    observations += [{"at": 2, "task": "", "fuel": 7}, {"at": 3, "task": "stop"}]
    buffer = ours.PrioritizedReplayBuffer(10, 1, 1)
    for at, act in enumerate([True, 300, 0.5, 1]):
        flags = {"terminated": False, "truncated": False}
        buffer.add(
            Batch(obs=observations[at], obs_next=observations[at + 1], act=act, rew=1, **flags)
        )
        if at == 0:
            buffer.update_weight([0], np.array([8.0])), buffer.update_weight([0], np.array([2.0]))
    steps = buffer[:]
    assert steps.obs_next.at.tolist() == [1, 1.5, 2, 3]
    assert steps.obs_next.task.tolist() == ["go", "é" * 99, "", "stop"]
    assert steps.obs.fuel.tolist() == [0, 0, 0, 7]
    assert steps.act.tolist() == [1, 300, 0.5, 1]
    assert buffer.next(np.arange(4)).tolist() == [1, 2, 3, 3]
    same(steps.weight, np.array([1, 0.25, 0.25, 0.25]))


def test_a_reset_to_integer_zeros_takes_the_type_of_the_steps():
    buffer = ours.ReplayBuffer(10)
    buffer.add(step(np.zeros(2, int), obs_next=np.full(2, 0.5, np.float32)))
    same(buffer[:].obs_next, np.full((1, 2), 0.5, np.float32))


def test_a_buffer_that_others_write_refuses_a_wider_type_and_keeps_its_steps():
    buffer = ours.ReplayBuffer(10, name="run", extra_lanes=1)
    buffer.add(step(0))
    with pytest.raises(sr.SchemaError, match="extra_lanes"):
        buffer.add(step(1, act=0.5))
    assert buffer.add(step(1))[0].tolist() == [1]


def test_from_data_holds_steps_that_do_not_follow_one_another():
    obs, no = np.arange(500, dtype=np.float32)[:, None], np.zeros(500, bool)
    columns = obs, obs, obs[:, 0], no, no, no, obs + 0.5
    same(ours.ReplayBuffer.from_data(*columns)[:], data.ReplayBuffer.from_data(*columns)[:])


def filled(places, buffer=None, **options):
    buffer = ours.ReplayBuffer(10, **options) if buffer is None else buffer
    for place in places:
        buffer.add(step(np.array([float(place)]), info={"cost": place}))
    return buffer


def test_a_name_that_a_run_left_is_joined_only_with_resume_and_no_info_is_made_up():
    filled([5, 6], name="run")
    with pytest.raises(sr.AlreadyExists, match="resume=True"):
        ours.ReplayBuffer(10, name="run")
    resumed = filled([7], name="run", resume=True)
    assert resumed[:].obs.ravel().tolist() == [5, 6, 7]
    assert "cost" not in resumed[:].info and resumed[[2]].info.cost.tolist() == [7]
    assert filled(range(8, 17), resumed)[:].info.cost.tolist() == list(range(7, 17))


def test_a_learner_may_read_a_running_trainer_but_neither_add_to_it_nor_reset_it():
    trainer = filled([5, 6], name="run", extra_lanes=1)
    learner = ours.ReplayBuffer(10, name="run", extra_lanes=1)
    learner.reset()
    with pytest.raises(sr.AlreadyExists):
        filled([0], learner)
    assert len(learner) == len(trainer) == 2


def test_reset_keeps_the_steps_of_other_processes():
    buffer = filled([0, 1], name="run", extra_lanes=1)
    with sr.attach("run").writer() as writer:
        writer.reset([50])
        writer.step(0, [51], 1.0, False, False)
    assert len(buffer) == 3
    buffer.reset()
    assert buffer[:].obs.tolist() == buffer.buffer.read().obs.tolist() == [[50]]


def test_rewards_change_everywhere_or_nowhere():
    buffer = filled(range(3))
    buffer.set_array_at_key(np.array([5.0]), "rew", np.array([1]))
    buffer._meta.rew = buffer.rew * 2
    assert buffer.buffer.read().reward.tolist() == buffer[:].rew.tolist() == [2, 10, 2]
    with pytest.raises(ValueError, match="read-only"):
        buffer.rew[0] = 7
    named = filled(range(3), name="run")
    with pytest.raises(sr.SchemaError, match="name"):
        named.set_array_at_key(np.array([5.0]), "rew", np.array([1]))
    assert named[:].rew.tolist() == [1, 1, 1]


def test_meta_takes_what_tianshous_algorithms_put_there_and_refuses_observations():
    buffer = filled(range(3), name="run")
    # The multi-agent algorithms swap the rewards, and calibrated CQL adds a column.
    saved, buffer._meta.rew = buffer.rew, buffer.rew * 0
    assert returns(buffer, np.array([2])).item() == pytest.approx(0.9 * 3)
    buffer._meta.rew = saved
    buffer._meta = Batch(**vars(buffer._meta), calibration_returns=np.arange(10))
    assert filled([3], buffer)[:].calibration_returns.tolist() == [0, 1, 2, 0]
    for key in ("obs", "act", "done"):
        with pytest.raises(sr.SchemaError, match=key):
            buffer._meta[key] = np.zeros(10)
        with pytest.raises(sr.SchemaError, match=key):
            buffer._meta = Batch(vars(buffer._meta) | {key: np.zeros(10)})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("module", [ours, data])
def test_columns_of_plain_objects_come_back_from_a_file(module, tmp_path):
    buffer, scores = module.VectorReplayBuffer(6, 2), [None, 3.5, np.float32(2), "high", None]
    for place, score in enumerate(scores):
        buffer.add(Batch.stack([step(place, info={"score": score, "n": place})]), [1])
    buffer.save_hdf5(tmp_path / "file")
    loaded = ours.VectorReplayBuffer.load_hdf5(tmp_path / "file")[:]
    assert loaded.info.score.tolist() == buffer[:].info.score.tolist() == [2, "high", None]
    assert loaded.info.n.tolist() == [2, 3, 4]


def test_a_column_of_other_objects_is_refused_by_name_and_never_run(tmp_path):
    buffer = ours.ReplayBuffer(5)
    buffer.add(step(0, info={"env": Trap(tmp_path / "ran"), "share": Fraction(1, 3), "n": 4}))
    buffer.save_hdf5(tmp_path / "file")
    with pytest.raises(sr.FormatError, match=r"leave_out=\['info/env'\]"):
        ours.ReplayBuffer.load_hdf5(tmp_path / "file", name="run")
    loaded = ours.ReplayBuffer.load_hdf5(tmp_path / "file", leave_out=["info/env", "info/share"])
    assert list(loaded[:].info.keys()) == ["n"]
    assert os.listdir(tmp_path) == ["file"] and sr.list_buffers() == []
