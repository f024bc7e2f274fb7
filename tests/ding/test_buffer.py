"""stepring.ding, under DI-engine's pipeline and beside its DequeBuffer."""

import copy
import importlib
import multiprocessing
from collections import Counter

import gym
import numpy as np
import pytest
import torch
import treetensor.torch as ttorch
from ding.config import compile_config
from ding.data import DequeBuffer
from ding.data.buffer import middleware
from ding.envs import BaseEnvManagerV2, DingEnvWrapper
from ding.framework import OnlineRLContext, task
from ding.framework import middleware as steps
from ding.model import DQN, DRQN
from ding.policy import DQNPolicy, R2D2Policy
from ding.utils import set_pkg_seed

import stepring as sr
from stepring.ding import Buffer


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPRING_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def filled(buffer, count, groups=1):
    for number in range(count):
        buffer.push({"x": torch.tensor([number])}, {"env": number % groups})
    return buffer


def numbers(records):
    return tuple(record.data["x"].item() for record in records)


def prioritized(buffer, **settings):
    return buffer.use(middleware.PriorityExperienceReplay(buffer, **settings))


@pytest.mark.parametrize("kind", [Buffer, DequeBuffer])
def test_it_behaves_as_a_deque_buffer_does(kind):
    buffer = kind(5)
    assert (buffer.count(), buffer.sample(2, ignore_insufficient=True)) == (0, [])
    evicted = buffer.push({"x": torch.tensor([-1])}, {"env": 0})
    filled(buffer, 7, groups=2)
    assert numbers(buffer) == tuple(sorted(numbers(buffer.sample(5)))) == (2, 3, 4, 5, 6)
    assert numbers([buffer.get(0), buffer[-1]]) == (2, 6)
    assert numbers(buffer.sample(indices=[buffer[3].index, buffer[1].index])) == (5, 3)
    assert sorted(numbers(buffer.sample(2, sample_range=slice(1, 3)))) == [3, 4]
    assert len(buffer.sample(9, replace=True)) == 9
    assert sorted(map(numbers, buffer.sample(2, groupby="env"))) == [(2, 4, 6), (3, 5)]
    for too_many in ({"size": 6}, {"size": 3, "groupby": "env"}):
        with pytest.raises(ValueError):
            buffer.sample(**too_many)
    assert not buffer.update(evicted.index, meta={"env": 1})
    assert buffer.update(buffer[0].index, meta={"env": 9})
    assert (buffer.update(evicted.index), buffer.update(buffer[0].index)) == (False, True)
    assert buffer.view()[0].meta == {"env": 9}
    buffer.clear()
    assert len(buffer) == 0


def test_data_comes_back_as_the_type_it_was():
    tree = ttorch.as_tensor({"obs": {"a": torch.ones(2, 3)}, "weight": 0.5, "done": True})
    trees, bare = Buffer(3), Buffer(3)
    trees.push(tree)
    bare.push(7)
    assert isinstance(trees[0].data, ttorch.Tensor)
    assert ttorch.equal(trees[0].data, tree)
    assert isinstance(trees[0].data.obs, ttorch.Tensor)
    assert trees[0].data.weight.dtype == torch.float32
    assert bare[0].data == 7


@pytest.mark.parametrize(
    ("sliced", "windows"),
    [(False, [(0, 2, 4), (2, 4, 6), (4, 6, 8), (6, 8, 10)]), (True, [(0, 2, 4), (6, 8, 10)])],
)
def test_unrolling_reaches_every_window_of_the_groups_that_are_long_enough(sliced, windows):
    buffer = filled(Buffer(20, sliced, seed=0), 11, groups=2)
    buffer.push({"x": torch.tensor([99])}, {"env": 5})
    odd = [(1, 3, 5), (5, 7, 9)] + ([] if sliced else [(3, 5, 7)])
    drawn = Counter(map(numbers, buffer.sample(2000, replace=True, groupby="env", unroll_len=3)))
    assert set(drawn) == {*windows, *odd}
    assert sum(drawn[window] for window in odd) == pytest.approx(1000, abs=100)
    with pytest.raises(sr.NotEnoughData):
        buffer.sample(1, replace=True, groupby="env", unroll_len=7)


def test_weights_are_those_of_di_engines_middleware():
    weights = []
    for buffer in (Buffer(4, seed=0), DequeBuffer(4)):
        prioritized(buffer, priority_power_factor=0.5, IS_weight_anneal_train_iter=2)
        for number, priority in enumerate([1.0, 4.0, 9.0, 5.0]):
            last = buffer.push({"x": torch.tensor([number])}, {"priority": priority})
        buffer.update(last.index, None, last.meta | {"priority": 16.0})
        for _ in range(3):
            by_number = {numbers([it]): it.data["priority_IS"] for it in buffer.sample(200)}
            weights.append(torch.cat([by_number[(number,)] for number in range(4)]))
    torch.testing.assert_close(weights[:3], weights[3:])


def test_windows_are_drawn_by_their_first_records_priority():
    buffer = prioritized(Buffer(20, seed=0), priority_power_factor=1, IS_weight_power_factor=1)
    filled(buffer, 6, groups=2).update(buffer[3].index, meta={"priority": 7.0})
    groups = buffer.sample(2000, replace=True, groupby="env", unroll_len=2)
    assert Counter(map(numbers, groups))[3, 5] == pytest.approx(1400, abs=100)
    for group in groups:
        assert group.meta["priority_IS"] == pytest.approx(
            1 / 7 if numbers(group)[0] == 3 else 1, 1e-4
        )


def test_other_middleware_applies_and_a_view_is_free_of_it():
    buffer = filled(Buffer(10).use(middleware.padding()), 5, groups=2)
    assert [len(group) for group in buffer.sample(2, groupby="env")] == [3, 3]
    assert sorted(len(group) for group in buffer.view().sample(2, groupby="env")) == [2, 3]


def test_max_use_limits_the_draws_of_a_record():
    buffer = filled(Buffer(10, max_use=2), 3)
    assert sorted(numbers(buffer.sample(3) + buffer.sample(3))) == [0, 0, 1, 1, 2, 2]
    assert buffer.sample(1, ignore_insufficient=True) == []


def test_another_process_pushes_by_name():
    buffer = Buffer(20, name="run", lanes=2)
    feeder = multiprocessing.get_context("fork").Process(
        target=lambda: filled(Buffer(20, name="run", lanes=2), 3)
    )
    feeder.start()
    feeder.join()
    assert sorted(numbers(filled(buffer, 2))) == [0, 0, 1, 1, 2]


def test_a_buffer_with_episodes_gives_and_takes_transitions():
    schema = sr.Schema(sr.Field((), "float32"), sr.Field((), "int64"))
    with sr.create("plain", schema, 20).writer() as writer:
        writer.reset(0)
        writer.step(1, 1, 0.5, False, False)
        writer.step(0, 2, 0.5, True, False)
    buffer = Buffer(name="plain")
    pushed = {"obs": 7, "action": 1, "reward": 2, "next_obs": 8, "done": False}
    buffer.push(pushed | {"env_data_id": 3}, {"env": 3})
    assert buffer[2].data == pushed
    (episode,) = buffer.sample(1, groupby="env", unroll_len=2)
    assert [(it.data["next_obs"], it.data["done"]) for it in episode] == [(1, False), (2, True)]


def test_it_loads_a_deque_buffers_file_and_goes_on():
    def transition(at):
        obs, done = torch.tensor([float(at)]), torch.tensor(at == 2)
        step = {"obs": obs, "next_obs": obs + 1, "action": torch.tensor([1]), "done": done}
        return ttorch.as_tensor(step | {"reward": obs, "env_data_id": torch.tensor([0])})

    theirs, ours = DequeBuffer(10), Buffer(10)
    for at in range(3):
        theirs.push(transition(at), {"env": 0})
    theirs.save_data("theirs.hkl")
    ours.load_data("theirs.hkl")
    ours.push(transition(3), {"env": 0})
    assert [record.data["next_obs"].item() for record in ours] == [1, 2, 3, 4]
    assert [record.data["done"].item() for record in ours] == [False, False, True, False]


def test_what_is_unsupported_is_refused_by_name():
    with pytest.raises(sr.SchemaError, match="maxlen"):
        Buffer(3, maxlen=3)
    buffer = Buffer(3)
    for check in (middleware.use_time_check, middleware.staleness_check):
        with pytest.raises(sr.SchemaError, match=check.__name__):
            buffer.use(check(buffer))
    with pytest.raises(sr.SchemaError, match="single transitions"):
        buffer.push([{"x": 1}, {"x": 2}])
    record = buffer.push({"x": 1})
    with pytest.raises(sr.SchemaError, match="data cannot change"):
        buffer.update(record.index, {"x": 2})
    with pytest.raises(sr.Error, match="delete"):
        buffer.delete(record.index)
    with pytest.raises(sr.Error, match="group_by_env") as refusal:
        buffer.sample(1, groupby="env")
    assert not isinstance(refusal.value, ValueError), "the fetcher would swallow it"


def configure(name, **policy):
    module = importlib.import_module(f"dizoo.classic_control.cartpole.config.{name}_config")
    config = copy.deepcopy(module.main_config)
    config.policy.update(cuda=False, **policy)
    return compile_config(config, create_cfg=copy.deepcopy(module.create_config), auto=True)


def cartpoles(cfg, count):
    make = [lambda: DingEnvWrapper(gym.make("CartPole-v0"))] * count
    envs = BaseEnvManagerV2(make, cfg.env.manager)
    envs.seed(0)
    return envs


@pytest.mark.timeout(300)
def test_dqn_learns_cartpole_by_priority_and_saves_its_buffer(tmp_path):
    cfg = configure("cartpole_dqn", priority=True, priority_IS_weight=True)
    cfg.env.stop_value = 150
    set_pkg_seed(0, use_cuda=False)
    policy = DQNPolicy(cfg.policy, model=DQN(**cfg.policy.model))
    buffer = prioritized(Buffer(20_000, seed=0))
    with task.start(ctx=OnlineRLContext()):
        task.use(steps.interaction_evaluator(cfg, policy.eval_mode, cartpoles(cfg, 5)))
        task.use(steps.eps_greedy_handler(cfg))
        task.use(steps.StepCollector(cfg, policy.collect_mode, cartpoles(cfg, 8)))
        task.use(steps.data_pusher(cfg, buffer))
        task.use(steps.buffer_saver(cfg, buffer, every_envstep=200, replace=True))
        task.use(steps.OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.run(max_step=2000)
        assert task.finish, "the evaluator never saw the stop value"
    assert len(np.unique(buffer.buffer.read().priority)) > 50

    restored = Buffer(20_000)
    restored.load_data(str(next(tmp_path.rglob("data_latest.hkl"))))
    assert len(buffer) - 210 < len(restored) <= len(buffer)
    assert ttorch.equal(restored[100].data, buffer[100].data)


def test_r2d2_trains_on_unrolled_groups():
    cfg = configure("cartpole_r2d2", priority=True, priority_IS_weight=False)
    cfg.policy.update(burnin_step=2, learn_unroll_len=8, nstep=2)
    cfg.policy.collect.unroll_len = 10
    cfg.policy.collect.n_sample = 8
    cfg.policy.learn.update(batch_size=8, update_per_collect=2)
    set_pkg_seed(0, use_cuda=False)
    policy = R2D2Policy(cfg.policy, model=DRQN(**cfg.policy.model))
    buffer, losses = prioritized(Buffer(20_000, seed=0)), []
    with task.start(ctx=OnlineRLContext()):
        task.use(steps.eps_greedy_handler(cfg))
        task.use(steps.StepCollector(cfg, policy.collect_mode, cartpoles(cfg, 8)))
        task.use(steps.nstep_reward_enhancer(cfg))
        task.use(steps.data_pusher(cfg, buffer, group_by_env=True))
        task.use(steps.OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.use(lambda ctx: losses.extend(output["total_loss"] for output in ctx.train_output))
        task.run(max_step=2)
    assert len(losses) >= 2
    assert np.isfinite(losses).all()
    assert len(np.unique(buffer.buffer.read().priority)) > 1
