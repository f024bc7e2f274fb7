import multiprocessing
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from tasks import Corridor, Reach
from tianshou import data
from tianshou.algorithm import DQN, SAC, Algorithm
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.sac import SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector
from tianshou.data.collector import EpisodeRolloutHookMCReturn
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic

import stepring as sr
import stepring.tianshou as ours

KINDS = {
    "ReplayBuffer": {"size": 20},
    "PrioritizedReplayBuffer": {"size": 20, "alpha": 0.5, "beta": 0.7},
    "VectorReplayBuffer": {"total_size": 59, "buffer_num": 3},
    "PrioritizedVectorReplayBuffer": {"total_size": 59, "buffer_num": 3, "alpha": 0.5, "beta": 0.7},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
    torch.manual_seed(0)


def pair(kind, **options):
    return [getattr(module, kind)(**KINDS[kind], **options) for module in (ours, data)]


def same(got, expected, without=()):
    if isinstance(expected, Batch):
        assert set(got.keys()) == set(expected.keys())
        for key in set(expected.keys()) - set(without):
            same(got[key], expected[key])
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def feed(steps, *buffers, observe=lambda state: state.astype(np.float32)[:, None] * [1, -1]):
    """Add the same random episodes to each, with some envs idle, and compare what `add` gives."""
    random, envs = np.random.default_rng(0), getattr(buffers[0], "buffer_num", 1)
    state = 1000 * np.arange(1, envs + 1)
    for step in range(steps):
        ready = random.permutation(envs)[: random.integers(1, envs + 1) if step else envs]
        terminated, truncated = random.random((2, len(ready))) < 0.1
        info = Batch(env_id=ready) if step < 3 else Batch(env_id=ready, late=state[ready] / 2)
        batch = Batch(
            obs=observe(state[ready]),
            act=state[ready] % 5,
            rew=random.normal(size=len(ready)),
            terminated=terminated,
            truncated=truncated,
            obs_next=observe(state[ready] + 1),
            info=info,
            policy=Batch(),
        )
        first, *others = [buffer.add(batch, ready) for buffer in buffers]
        for other in others:
            for got, expected in zip(first, other, strict=True):
                same(got, expected)
        state[ready] += 1 + (terminated | truncated)


def returns(buffer, slots):
    def target(buffer, slots):
        return torch.as_tensor(buffer[slots].obs_next[:, :1].copy())

    return Algorithm.compute_nstep_return(buffer[slots], buffer, slots, target, 0.9, 3).returns


@every_kind
@pytest.mark.parametrize("steps", [9, 75])
def test_has_the_steps_and_slots_of_tianshous_buffer(kind, steps):
    mine, theirs = pair(kind)
    feed(steps, mine, theirs)
    assert isinstance(mine, type(theirs))
    assert hasattr(mine, "update_weight") == hasattr(theirs, "update_weight")
    assert (len(mine), mine.maxsize) == (len(theirs), theirs.maxsize)
    slots = theirs.sample_indices(0)
    same(mine.sample_indices(0), slots)
    for index in (slice(None), slots[::-2], slots[:4].reshape(2, 2), int(slots[2])):
        same(mine[index], theirs[index])
    same(mine[[0, 0]], theirs[np.array([0, 0])])
    for method in ("next", "prev"):
        same(getattr(mine, method)(slots), getattr(theirs, method)(slots))
        assert getattr(mine, method)(1) == getattr(theirs, method)(1)
    for key in ("obs", "obs_next", "act", "rew", "done", "terminated", "truncated", "last_index"):
        same(getattr(mine, key), getattr(theirs, key))
    same(mine.get(slots, "obs", stack_num=2), theirs.get(slots, "obs", stack_num=2))
    same(mine.unfinished_index(), theirs.unfinished_index())
    same(returns(mine, slots).numpy(), returns(theirs, slots).numpy())
    batch, drawn = mine.sample(3000)
    assert set(drawn) == set(slots)
    same(batch, theirs[drawn])


@every_kind
def test_reset_starts_again_at_the_first_slots(kind):
    mine, theirs = pair(kind)
    feed(30, mine, theirs)
    mine.reset(), theirs.reset()
    assert len(mine) == len(mine[:]) == len(mine.unfinished_index()) == 0
    feed(9, mine, theirs)
    same(mine[:], theirs[:])


def test_takes_steps_without_an_axis_of_envs_and_with_dicts_text_and_vector_rewards():
    mine, theirs = pair("ReplayBuffer")
    for step in range(30):
        obs, after = ({"agent_id": f"é{t % 2}", "board": np.full(2, t)} for t in (step, step + 1))
        flags = {"terminated": step == 17, "truncated": False}
        batch = Batch(obs=obs, act=step, rew=[step, 1], obs_next=after, info={"a": "b"}, **flags)
        got, expected = mine.add(batch), theirs.add(batch)
        assert [it.tolist() for it in got] == [it.tolist() for it in expected]
    same(mine[:], theirs[:])


@every_kind
@pytest.mark.parametrize("last_only", [False, True])
def test_stacks_are_tianshous(kind, last_only):
    mine, theirs = pair(kind, stack_num=3, ignore_obs_next=True, save_only_last_obs=last_only)
    feed(18, mine, theirs)
    batch, slots = mine.sample(0)
    same(batch, theirs[slots], without=["obs_next"])
    # At an end Tianshou gives a step's own observation as its next.
    inner = slots[theirs.next(slots) != slots]
    same(mine[inner], theirs[inner])
    same(np.abs(batch.obs_next[:, -1]), np.abs(batch.obs[:, -1]) + 1)
    same(mine.obs, theirs.obs)


@every_kind
def test_sample_avail_draws_only_whole_stacks(kind):
    mine, theirs = pair(kind, stack_num=3, sample_avail=True)
    feed(18, mine, theirs)
    same(mine.sample_indices(0), theirs.sample_indices(0))
    assert set(mine.sample_indices(2000)) == set(theirs.sample_indices(0))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "Prioritized" in kind])
@pytest.mark.parametrize("weight_norm", [True, False])
def test_priorities_give_tianshous_weights_and_shares(kind, weight_norm):
    mine, theirs = pair(kind, weight_norm=weight_norm)
    feed(45, mine, theirs)
    slots = theirs.sample_indices(0)
    for buffer in (mine, theirs):
        buffer.update_weight(slots, torch.arange(1.0, len(slots) + 1, requires_grad=True) * -1)
        buffer.set_beta(0.9)
    feed(3, mine), feed(3, theirs)
    slots = theirs.sample_indices(0)
    same(mine[slots[5:]], theirs[slots[5:]])
    same(mine.get_weight(slots), theirs.get_weight(slots))
    shares = np.bincount(mine.sample_indices(100_000), minlength=mine.maxsize)[slots] / 100_000
    np.testing.assert_allclose(shares, theirs.weight[slots] / theirs.weight.reduce(), atol=0.004)


def step(obs, **changes):
    columns = {"act": 0, "rew": 1.0, "terminated": False, "truncated": False, "obs_next": obs + 1}
    return Batch(obs=obs, **columns | changes)


def test_returns_stop_where_an_env_was_reset_mid_episode():
    buffer = ours.ReplayBuffer(10)
    for obs in (0.0, 1.0, 50.0, 51.0):
        buffer.add(step(np.array([obs])))
    assert buffer.unfinished_index().tolist() == [1, 3]
    assert returns(buffer, np.array([0])).item() == pytest.approx(1 + 0.9 + 0.81 * 2)


def test_a_nan_is_reported_until_it_has_left():
    buffer = ours.ReplayBuffer(3)
    found = []
    for obs in range(6):
        buffer.add(step(obs, act=np.nan if obs == 1 else 0.0))
        found.append(buffer.hasnull())
    assert found == [False, True, True, True, False, False]


@pytest.mark.parametrize("source", [0, 1])
def test_update_and_from_data_append_whole_runs(source):
    sources, (mine, theirs) = pair("VectorReplayBuffer"), pair("ReplayBuffer")
    feed(14, *sources)
    same(mine.update(sources[source]), theirs.update(sources[1]))
    same(mine[:], theirs[:])
    keys = ("obs", "act", "rew", "terminated", "truncated", "done", "obs_next")
    columns = [theirs[:][key] for key in keys]
    same(ours.ReplayBuffer.from_data(*columns)[:], data.ReplayBuffer.from_data(*columns)[:])


@every_kind
@pytest.mark.parametrize("steps", [9, 75])
def test_files_go_both_ways(kind, steps, tmp_path):
    mine, theirs = pair(kind, stack_num=2, sample_avail=True)
    feed(steps, mine, theirs)
    slots = theirs.sample_indices(0)
    if "Prioritized" in kind:
        mine.update_weight(slots, slots + 1.0), theirs.update_weight(slots, slots + 1.0)
    mine.save_hdf5(tmp_path / "mine.hdf5", compression="gzip")
    theirs.save_hdf5(tmp_path / "theirs.hdf5")
    same(type(theirs).load_hdf5(tmp_path / "mine.hdf5")[:], theirs[:])
    for file in ("mine.hdf5", "theirs.hdf5"):
        loaded = type(mine).load_hdf5(tmp_path / file)
        assert (loaded.options, len(loaded)) == (mine.options, len(mine))
        same(loaded.sample_indices(0), slots)
        same(loaded[:], mine[:])
        feed(3, loaded)


def test_a_file_without_next_observations_never_draws_a_step_that_lacks_one(tmp_path):
    mine, theirs = pair("VectorReplayBuffer", ignore_obs_next=True)
    feed(75, mine, theirs)
    mine.save_hdf5(tmp_path / "file.hdf5")
    loaded = ours.VectorReplayBuffer.load_hdf5(tmp_path / "file.hdf5", name="loaded")
    same(loaded[:], theirs[:])
    batch, _ = loaded.sample(1000)
    assert (batch.terminated | (batch.obs_next[:, 0] == batch.obs[:, 0] + 1)).all()
    assert len(sr.attach("loaded")) == len(theirs)
    with pytest.raises(sr.AlreadyExists, match="loaded"):
        ours.VectorReplayBuffer.load_hdf5(tmp_path / "file.hdf5", name="loaded")
    with pytest.raises(sr.FormatError, match="3 lanes"):
        ours.ReplayBuffer.load_hdf5(tmp_path / "file.hdf5")


@every_kind
def test_an_empty_buffer_is_saved_and_loaded(kind, tmp_path):
    mine, _ = pair(kind)
    mine.save_hdf5(tmp_path / "file.hdf5")
    loaded = type(mine).load_hdf5(tmp_path / "file.hdf5")
    assert (len(loaded), loaded.maxsize) == (0, mine.maxsize)


@every_kind
def test_a_pickle_is_a_copy(kind):
    mine, _ = pair(kind)
    feed(40, mine)
    copy, before = pickle.loads(pickle.dumps(mine)), mine[:]
    same(copy[:], before)
    feed(5, copy)
    same(mine[:], before)
    assert len(copy.sample(8)[0]) == 8


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: ours.ReplayBuffer(10, horizon=3), "horizon"),
        (lambda: ours.ReplayBuffer(0), "size"),
        (lambda: ours.ReplayBuffer(10, stack_num=0), "stack_num"),
        (lambda: ours.ReplayBuffer(10, extra_lanes=1), "name"),
        (lambda: ours.ReplayBuffer(10, resume=True), "name"),
        (lambda: ours.VectorReplayBuffer(10, 0), "buffer_num"),
        (lambda: ours.VectorReplayBuffer(10, 2, alpha=0.5), "alpha"),
        (lambda: ours.PrioritizedReplayBuffer(10, 0, 0.4), "alpha"),
        (lambda: ours.PrioritizedVectorReplayBuffer(10, 2, alpha=0.5, beta=-1), "beta"),
        (lambda: ours.ReplayBuffer(10).add(step(0, act=object())), "'act'"),
        (lambda: ours.ReplayBuffer(10).add(Batch(obs=0, act=0, rew=0)), "obs_next"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(make, named):
    with pytest.raises(sr.SchemaError, match=named):
        make()


def count_up(name, stop):
    with sr.attach(name).writer() as writer:
        obs = 0
        while not stop.is_set():
            writer.reset([obs, 0])
            for last in (False, False, False, False, True):
                obs += 1
                writer.step(0, [obs, 0], -obs, last, False)


@pytest.mark.parametrize("kind", ["VectorReplayBuffer", "PrioritizedVectorReplayBuffer"])
def test_another_process_feeds_it_while_it_is_sampled(kind):
    buffer = getattr(ours, kind)(**KINDS[kind], name="fed", extra_lanes=1)
    feed(40, buffer)
    context = multiprocessing.get_context("fork")
    stop = context.Event()
    feeder = context.Process(target=count_up, args=("fed", stop))
    feeder.start()
    try:
        buffer.buffer.wait_for(1000, timeout=60)
        for _ in range(200):
            batch, slots = buffer.sample(64)
            fed = batch[slots >= 60]
            same(fed.rew, -fed.obs_next[:, 0])
            assert not buffer.hasnull()
    finally:
        stop.set()
        feeder.join()
    batch, slots = buffer.sample(0)
    assert len(buffer) == len(slots) == 80
    assert np.diff(batch.obs[60:, 0]).tolist() == [1] * 19
    # A learner that only attaches sees the same.
    learner = getattr(ours, kind)(**KINDS[kind], name="fed", extra_lanes=1)
    same(learner[:].obs, batch.obs)
    same(returns(learner, learner.sample_indices(0)).numpy(), returns(buffer, slots).numpy())


def test_fed_steps_are_checked_for_nans_but_need_no_info():
    buffer = ours.ReplayBuffer(5, name="fed", extra_lanes=1)
    buffer.add(step(0.0, info={"level": "one"}))
    with sr.attach("fed").writer() as writer:
        writer.reset(0.0)
        writer.step(0, 1.0, 0.0, False, False)
        assert not buffer.hasnull()
        writer.step(0, np.nan, 0.0, False, False)
        assert buffer.hasnull()


def dqn(env=Corridor):
    model = Net(state_shape=env.observation_space.shape, action_shape=2, hidden_sizes=[32])
    policy = DiscreteQLearningPolicy(
        model=model, action_space=gym.spaces.Discrete(2), eps_training=0.4
    )
    optim = AdamOptimizerFactory(lr=3e-3)
    return DQN(
        policy=policy, optim=optim, gamma=0.9, n_step_return_horizon=2, target_update_freq=50
    )


def test_the_collector_and_its_episode_hook_fill_it_as_tianshous():
    algorithm, results = dqn(), []
    for buffer in pair("VectorReplayBuffer"):
        np.random.seed(0)
        envs, hook = DummyVectorEnv([Corridor] * 3), EpisodeRolloutHookMCReturn()
        envs.seed(0)
        collector = Collector(algorithm, envs, buffer, on_episode_done_hook=hook)
        stats = collector.collect(n_episode=14, random=True, reset_before_collect=True)
        results.append(Batch(steps=buffer[:], returns=stats.returns, lengths=stats.lens))
    same(*results)


def train(algorithm, make_env, buffer, steps, updates):
    envs = DummyVectorEnv([make_env] * getattr(buffer, "buffer_num", 1))
    envs.seed(0)
    algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(algorithm, envs, buffer, exploration_noise=True),
            max_epochs=1,
            epoch_num_steps=steps,
            collection_step_num_env_steps=20,
            update_step_num_gradient_steps_per_sample=updates,
            verbose=False,
            show_progress=False,
        )
    )
    envs = DummyVectorEnv([make_env])
    envs.seed(1)
    return (
        Collector(algorithm, envs).collect(n_episode=20, reset_before_collect=True).returns.mean()
    )


@every_kind
def test_dqn_learns(kind):
    sizes = {"size" if "size" in KINDS[kind] else "total_size": 1000}
    envs = {"buffer_num": 4} if "Vector" in kind else {}
    buffer = getattr(ours, kind)(**KINDS[kind] | sizes | envs)
    assert train(dqn(), Corridor, buffer, 2400, 0.25) == 1


def test_sac_learns():
    body = {"state_shape": 2, "hidden_sizes": [32, 32]}
    actor = ContinuousActorProbabilistic(preprocess_net=Net(**body), action_shape=1, unbounded=True)
    algorithm = SAC(
        policy=SACPolicy(actor=actor, action_space=Reach().action_space),
        policy_optim=AdamOptimizerFactory(lr=5e-3),
        critic=ContinuousCritic(preprocess_net=Net(**body, action_shape=1, concat=True)),
        critic_optim=AdamOptimizerFactory(lr=5e-3),
        gamma=0.5,
        tau=0.05,
        alpha=0.02,
    )
    buffer = ours.VectorReplayBuffer(2000, 4)
    assert train(algorithm, Reach, buffer, 2400, 0.2) > Reach.GOOD_RETURN
