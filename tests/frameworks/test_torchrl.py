"""stepring.torchrl, under TorchRL's collectors, losses and trainer, and beside its own buffers."""

import io
import multiprocessing

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, SerialEnv, StepCounter, set_exploration_type
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl.trainers.algorithms import DQNTrainer

import stepring as sr
from stepring.torchrl import ReplayBuffer


def cartpole():
    return GymEnv("CartPole-v1", categorical_action_encoding=True)


def counted_pendulum():
    return GymEnv("Pendulum-v1").append_transform(StepCounter(7))


def rollout(steps=60, env=None):
    env = env or cartpole()
    torch.manual_seed(0)
    env.set_seed(0)
    return env.rollout(steps, break_when_any_done=False)


def assert_same(ours, theirs):
    ours = ours.exclude("index", "priority_weight")
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, value in theirs.items(True, True):
        torch.testing.assert_close(ours[key], value, rtol=0, atol=0, msg=str(key))


@pytest.mark.parametrize(
    "make", [cartpole, counted_pendulum, lambda: SerialEnv(3, counted_pendulum)]
)
def test_what_went_in_comes_out(make):
    data, buffer = rollout(env=make()), ReplayBuffer(1000, seed=0)
    ids = torch.cat([buffer.extend(data[..., :25]), buffer.extend(data[..., 25:])], -1)
    assert_same(buffer[ids], data)
    assert_same(buffer[:], data.reshape(-1))
    sample = buffer.sample(32)
    places = (sample["index"][:, None] == ids.ravel()).int().argmax(1)
    assert_same(sample, data.reshape(-1)[places])
    assert len(buffer) == buffer.write_count == data.numel()
    assert buffer.buffer.stats()["episodes"] == data["next", "done"].sum() > 0


def test_add_takes_a_step_of_each_env():
    data, buffer = rollout(14, SerialEnv(2, counted_pendulum)), ReplayBuffer(100)
    for step in data.unbind(1):
        assert buffer.add(step).shape == (2,)
    assert_same(buffer[:], data.reshape(-1))
    assert buffer.buffer.stats()["mean_length"] == 7


def test_data_that_is_not_one_agents_steps_is_kept_as_it_is():
    agents = {"action": torch.randn(5, 3, 2), "mask": torch.ones(5, 3, dtype=torch.bool)}
    data = TensorDict({"agents": agents, "weight": torch.rand(5), "id": torch.arange(5)}, [5])
    buffer = ReplayBuffer(4)
    buffer.extend(data)
    assert_same(buffer[:], data[1:])


def test_weights_are_those_of_torchrls_own_buffer():
    data = rollout(8).set("td_error", torch.arange(1.0, 9.0))
    ours = ReplayBuffer(20, alpha=0.7, beta=0.5, seed=0)
    theirs = TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=LazyTensorStorage(20))
    weights = []
    for buffer in (ours, theirs):
        ids = buffer.extend(data.clone())
        buffer.update_tensordict_priority(buffer[ids[:2]].set("td_error", torch.full((2, 3), 20.0)))
        sample = buffer.sample(2000)
        weights.append([sample["priority_weight"][sample["index"] == at][0] for at in ids])
    torch.testing.assert_close(*weights)


def test_a_plain_writer_feeds_a_trainers_buffer_and_a_plain_buffer_a_trainer():
    trainer = ReplayBuffer(200, name="run", lanes=2)
    trainer.extend(rollout(5).set("action_value", torch.ones(5, 2)))
    env = gym.make("CartPole-v1")
    for buffer in (sr.attach("run"), sr.create("plain", sr.Schema.from_env(env), 100)):
        with buffer.writer() as writer:
            writer.reset(env.reset(seed=1)[0])
            outcome = env.step(1)
            written = writer.step(1, *outcome)
        step = ReplayBuffer(name=buffer.name)[written]
        assert step["next", "observation"].tolist() == outcome[0].tolist()
        assert (step["action"].item(), step["next", "reward"].tolist()) == (1, [1.0])
    assert len(trainer) == 6
    plain = ReplayBuffer(name="plain")
    assert_same(plain[plain.extend(rollout(5))], rollout(5))


@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_writes_to_it(extend_buffer):
    buffer = ReplayBuffer(500)
    options = {"replay_buffer": buffer, "extend_buffer": extend_buffer}
    collector = Collector(cartpole, None, frames_per_batch=20, total_frames=100, **options)
    assert set(collector) == {None}
    assert len(buffer) == 100
    assert buffer.sample(3)["collector", "traj_ids"].shape == (3,)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("lanes", "held"), [(2, [50, 50]), (None, [100])])
def test_collector_processes_write_to_it(lanes, held):
    buffer = ReplayBuffer(100, lanes=lanes)
    collector = MultiSyncCollector(
        [cartpole] * 2, None, frames_per_batch=20, total_frames=100, replay_buffer=buffer
    )
    try:
        list(collector)
    finally:
        collector.shutdown()
    assert [lane["steps"] for lane in buffer.buffer.stats()["lanes"]] == held
    assert len(buffer) == buffer.write_count == 100
    buffer.empty()
    assert len(buffer) == 0


def test_rows_and_priorities_survive_a_checkpoint(tmp_path):
    data, buffer = rollout(), ReplayBuffer(100, alpha=1.0, beta=1.0)
    buffer.extend(data.clone().set("td_error", torch.arange(60.0)))
    buffer.dumps(tmp_path / "rows.h5")
    torch.save(buffer.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    priorities = buffer.buffer.read().priority.tolist()

    fresh = ReplayBuffer(100)
    fresh.loads(tmp_path / "rows.h5")
    buffer.extend(data[:7])
    buffer.load_state_dict(state)
    for restored in (fresh, buffer):
        assert_same(restored[:].exclude("td_error"), data)
        assert restored["td_error"].tolist() == list(range(60))
        assert restored.buffer.read().priority.tolist() == priorities
        restored.extend(data[:3])
        assert len(restored) == 63


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    other, buffer = ReplayBuffer(100), ReplayBuffer(100)
    other.extend(rollout(5, counted_pendulum()))
    other.dumps(tmp_path / "other.h5")
    (tmp_path / "damaged.h5").write_bytes((tmp_path / "other.h5").read_bytes()[:999])
    buffer.extend(rollout(5))
    for file, error in {"other.h5": sr.SchemaError, "damaged.h5": sr.FormatError}.items():
        with pytest.raises(error):
            buffer.loads(tmp_path / file)
        assert len(buffer) == 5


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"storage": None}, "storage"),
        ({"prefetch": 2}, "prefetch"),
        ({"alpha": 0.5}, "beta"),
        ({"alpha": -1, "beta": 1}, "alpha"),
        ({"lanes": 0}, "lanes"),
        ({"seed": -1}, "seed"),
    ],
)
def test_options_are_refused_by_name(options, named):
    with pytest.raises(sr.SchemaError, match=named):
        ReplayBuffer(10, **options)


def test_mistakes_name_their_cause():
    buffer = ReplayBuffer(100, alpha=1.0, beta=1.0)
    with pytest.raises(sr.NotEnoughData):
        buffer.sample(1)
    with pytest.raises(sr.SchemaError, match="note"):
        buffer.extend(rollout(3).set_non_tensor("note", {"any": object}))
    buffer.extend(rollout(3))
    with pytest.raises(sr.SchemaError, match="td_error"):
        buffer.update_tensordict_priority(buffer.sample(2))
    with pytest.raises(sr.SchemaError, match="surprise"):
        buffer.share().extend(rollout(3).set("surprise", torch.ones(3)))
    assert len(buffer) == 3


def test_a_handle_needs_a_lane_of_its_own_if_their_number_was_given():
    buffer, (sender, receiver) = ReplayBuffer(100, lanes=1), multiprocessing.Pipe()
    buffer.extend(rollout(3))
    sender.send(buffer)
    handle = receiver.recv()
    with pytest.raises(sr.NoFreeLane, match="lanes="):
        handle.extend(rollout(3))
    buffer.extend(rollout(3))
    assert len(handle) == 6


@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore:DQNTrainer is an experimental")
def test_torchrls_dqn_trainer_learns_cartpole():
    torch.manual_seed(0)
    env, judge = cartpole(), cartpole()
    env.set_seed(0)
    judge.set_seed(1)
    actor = QValueActor(MLP(4, 2, num_cells=[64, 64]), in_keys="observation", spec=env.action_spec)
    greedy = EGreedyModule(env.action_spec, eps_end=0.1, annealing_num_steps=2000)
    loss = DQNLoss(actor, action_space=env.action_spec, double_dqn=True)
    loss.make_value_estimator(gamma=0.95)
    buffer = ReplayBuffer(20_000, batch_size=128, alpha=0.6, beta=0.4, seed=0)
    trainer = DQNTrainer(
        collector=Collector(env, TensorDictSequential(actor, greedy), frames_per_batch=100),
        total_frames=15_000,
        frame_skip=1,
        optim_steps_per_batch=40,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 2e-3),
        replay_buffer=buffer,
        target_net_updater=HardUpdate(loss, value_network_update_interval=40),
        greedy_module=greedy,
        progress_bar=False,
        enable_logging=False,
    )

    class Learnt(Exception):
        pass

    def stop_once_learnt():
        with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
            if all(len(judge.rollout(120, actor)) == 120 for _ in range(3)):
                raise Learnt

    trainer.register_op("post_steps", stop_once_learnt)
    with pytest.raises(Learnt):
        trainer.train()
    assert len(set(buffer.buffer.read().priority)) > 100
