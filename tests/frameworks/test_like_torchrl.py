"""stepring.torchrl holds and returns what TorchRL's own buffers do."""

import copy
import io
import multiprocessing
import pickle
import random

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from torchrl.data import (
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

import stepring as sr
from stepring.torchrl import ReplayBuffer

FLAGS = ("done", "terminated", "truncated")


def steps(numbers, **others):
    """Step n leads from n to n + 1. Its flags come in every combination, even senseless ones."""
    number = torch.as_tensor(numbers, dtype=torch.int64)
    obs = number[..., None].float()
    after = {flag: (obs % prime == 0) for flag, prime in zip(FLAGS, (3, 5, 7), strict=True)}
    after |= {"observation": obs + 1, "reward": obs.double() / 3}
    return TensorDict({"observation": obs, "action": number, "next": after} | others, number.shape)


def agents(numbers):
    number = torch.as_tensor(numbers, dtype=torch.int64)
    each = number[..., None, None].expand(*number.shape, 3, 2)
    group = TensorDict({"state": each.bfloat16(), "unused": {}}, [*number.shape, 3])
    return TensorDict({"action": number, "agents": group}, number.shape)


def actions(replay):
    return sorted(replay[:]["action"].tolist()) if len(replay) else []


def assert_same(ours, theirs):
    ours, theirs = (data.exclude("index", "priority_weight") for data in (ours, theirs))
    assert set(ours.keys(True)) == set(theirs.keys(True))
    for key, value in theirs.items(True):
        assert ours[key].shape == value.shape, key
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(ours[key], value, rtol=0, atol=0, msg=str(key))


def by_action(data):
    return data[data["action"].argsort()]


def through_state_dict(replay, fresh, folder):
    fresh.load_state_dict(replay.state_dict())
    return fresh


def through_folder(replay, fresh, folder):
    folder.mkdir(exist_ok=True)
    replay.save(folder)
    fresh.load(folder)
    return fresh


def through_pickle(replay, fresh, folder):
    return pickle.loads(pickle.dumps(replay))


def through_deepcopy(replay, fresh, folder):
    return copy.deepcopy(replay)


COPIES = [through_state_dict, through_folder, through_pickle, through_deepcopy]


@pytest.mark.parametrize("make", [steps, agents])
@pytest.mark.parametrize("seed", range(6))
def test_random_calls_give_what_torchrl_gives(make, seed, tmp_path):
    rng, size, number = random.Random(seed), [1, 7, 20][seed % 3], 0
    options = {"alpha": 0.7, "beta": 0.5} if seed % 2 else {}
    kind = TensorDictPrioritizedReplayBuffer if options else TensorDictReplayBuffer
    ours, theirs = ReplayBuffer(size, **options), kind(storage=LazyTensorStorage(size), **options)
    for _ in range(60):
        call = rng.choice(["add", "extend", "extend", "scattered", "empty", "copy", "sample"])
        if call == "empty" and rng.random() < 0.4:
            counts_too = rng.random() < 0.5
            for replay in (ours, theirs):
                replay.empty(empty_write_count=counts_too)
        elif call == "copy":
            ours = rng.choice(COPIES)(ours, ReplayBuffer(size, **options), tmp_path / "replay")
        elif call == "sample" and len(theirs):
            held, samples = by_action(theirs[:]), [it.sample(300) for it in (ours, theirs)]
            assert_same(samples[0], held[torch.searchsorted(held["action"], samples[0]["action"])])
            if options:
                mine, real = (
                    dict(zip(it["action"].tolist(), it["priority_weight"].tolist(), strict=True))
                    for it in samples
                )
                assert all(mine[n] == pytest.approx(real[n], 1e-3) for n in mine.keys() & real)
                for replay in (ours, theirs):
                    some = by_action(replay[:])[::2]
                    replay.update_tensordict_priority(
                        some.set("td_error", some["action"] % 4 + 1.0)
                    )
        elif call in ("add", "extend", "scattered"):
            count, stride = rng.randint(1, size), 1 + (call == "scattered")
            data = make(range(number, number + count * stride, stride))
            number += count * stride
            for replay in (ours, theirs):
                replay.add(data[0].clone()) if call == "add" else replay.extend(data.clone())
        assert ours.stats() == theirs.stats()
        assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
        if len(theirs):
            assert_same(ours[:], by_action(theirs[:]))


def test_wide_steps_that_never_follow_each_other_are_all_held():
    replay = ReplayBuffer(100)
    for first in range(0, 240, 40):
        data = steps(range(first, first + 40, 2))
        for part in (data, data["next"]):
            part["pixels"] = part["observation"].to(torch.uint8).expand(20, 1 << 19)
        replay.extend(data)
    assert actions(replay) == list(range(40, 240, 2))


def test_the_size_holds_whatever_number_of_envs_comes_later():
    replay = ReplayBuffer(40)
    replay.extend(steps([[0], [1], [2], [3]]))
    replay.extend(steps(range(4, 21)))
    for number in range(21, 28):
        replay.add(steps(number))
    replay.extend(steps(range(28, 40)).reshape(6, 2))
    assert actions(replay) == list(range(40))


@pytest.mark.parametrize("lanes", [None, 8])
@pytest.mark.parametrize("width", [1, 1 << 16])
def test_each_env_keeps_its_episode_whatever_the_lengths_of_the_writes(lanes, width):
    """Short writes go to the lanes a step at a time, and long or wide ones an env at a time."""
    replay, whole = ReplayBuffer(96, lanes=lanes), steps(torch.arange(72).reshape(2, 3, 12))
    whole["next"].update(dict.fromkeys(FLAGS, torch.zeros(2, 3, 12, 1, dtype=torch.bool)))
    whole["wide"] = whole["action"][..., None].to(torch.uint8).expand(2, 3, 12, width)
    whole["td_error"] = whole["action"] + 1.0
    ids = [replay.add(whole[:, :, 0])[..., None]]
    ids += [replay.extend(part) for part in whole[:, :, 1:].split([3, 1, 7], 2)]
    assert_same(replay[torch.cat(ids, 2)], whole)
    assert replay.buffer.episodes().length.tolist() == [12] * 6
    assert replay.buffer.read().priority.tolist() == pytest.approx(range(1, 73), 1e-4)


@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
def test_text_and_nested_batches_of_several_envs_keep_their_places(stack):
    def env(first):
        data = agents([first, first + 1])
        return data.set("task", NonTensorStack(*(NonTensorData(f"t{first + n}") for n in (0, 1))))

    replay, data = ReplayBuffer(12), stack([env(first) for first in (0, 2, 4)])
    held = replay[replay.extend(data).ravel()]
    assert held["action"].tolist() == list(range(6))
    assert held.get("task").tolist() == [f"t{n}" for n in range(6)]
    assert held["agents"].shape == (6, 3)
    assert replay[replay.add(data[1, 1])]["task"] == "t3"


def test_envs_that_cannot_all_have_a_lane_write_nothing_and_hold_none():
    learner = ReplayBuffer(30, name="run", lanes=3)
    learner.extend(steps([[1], [2]]))
    feeder = ReplayBuffer(name="run")
    with pytest.raises(sr.NoFreeLane, match="lanes="):
        feeder.extend(steps([[3], [4]]))
    ReplayBuffer(name="run").extend(steps([5]))
    learner.empty()
    feeder.extend(steps([[6], [7]]))
    assert actions(feeder) == [5, 6, 7]


def test_keys_may_come_and_go():
    """A collector's random first frames lack the policy's outputs."""
    replay = ReplayBuffer(10, alpha=1.0, beta=0.3)
    first = replay.extend(steps([1, 2]))
    replay.update_priority(first, torch.tensor([2.0, 3.0]))
    replay.extend(steps([3], td_error=torch.tensor([-5.0]), value=torch.ones(1).bfloat16()))
    replay.extend(steps([4]))
    assert replay[:]["td_error"].tolist() == [0, 0, -5, 0]
    assert replay[:]["value"].dtype == torch.bfloat16
    assert replay[first]["action"].tolist() == [1, 2]
    assert replay.buffer.read().priority.tolist() == pytest.approx([2, 3, 5, 5], 1e-4)
    assert (replay.write_count, replay.sampler.beta) == (4, 0.3)
    with pytest.raises(sr.SchemaError, match="action"):
        replay.extend(steps([5]).exclude("action"))


def test_a_write_that_is_refused_leaves_no_envs_steps():
    replay = ReplayBuffer(20, alpha=1.0, beta=1.0)
    replay.extend(steps([[1], [2]]))
    with pytest.raises(sr.SchemaError, match="action"):
        replay.extend(steps([[3], [4]]).set("action", torch.tensor([[3.0], [4.5]])))
    with pytest.raises(sr.SchemaError, match="td_error"):
        replay.extend(steps([[3], [4]], td_error=torch.tensor([[1.0], [torch.nan]])))
    with pytest.raises(sr.SchemaError, match="action"):
        replay.extend(steps([[3], [4]]).set("action", torch.zeros(2, 1, 5, dtype=torch.int64)))
    assert actions(replay) == [1, 2]


def test_indices_of_every_kind():
    replay = ReplayBuffer(4)
    ids = replay.extend(steps(range(1, 7)))
    assert replay[-1]["action"] == 6
    assert replay[[-4, ids[3]]]["action"].tolist() == [3, 4]
    assert replay[torch.tensor([True, False, False, True])]["action"].tolist() == [3, 6]
    assert replay["action"].tolist() == replay[...]["action"].tolist() == [3, 4, 5, 6]
    assert replay["next", "observation"].shape == (4, 1)
    assert len(replay[2:2]) == 0
    with pytest.raises(IndexError):
        replay[-5]


def test_entries_are_written_back_or_refused():
    replay = ReplayBuffer(10)
    replay.extend(steps(range(4), latent=torch.zeros(4)))
    sample = replay[1:3]
    replay[sample["index"]] = sample.set("latent", torch.full((2,), 7.0))
    replay.set_at_("latent", torch.tensor(9.0), -1)
    with pytest.raises(sr.SchemaError, match="'action' cannot change"):
        replay[1:3] = sample.set("latent", torch.ones(2)).set("action", torch.tensor([8, 8]))
    assert replay["latent"].tolist() == [0, 7, 7, 9]
    replay["fresh"] = torch.arange(4)
    assert replay["fresh"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("through", COPIES)
def test_a_copy_has_its_own_rows_and_the_settings(through, tmp_path):
    replay = ReplayBuffer(10, batch_size=5, alpha=0.6, beta=0.4, seed=0)
    replay.sampler.beta = 0.9
    replay.extend(steps(range(25)))
    replay.sample()
    copied = through(replay, ReplayBuffer(10, alpha=0.6, beta=0.4), tmp_path / "replay")
    assert copied.sample()["action"].tolist() == replay.sample()["action"].tolist()
    replay.empty()
    assert (copied.write_count, copied.sampler.beta) == (25, 0.9)
    assert actions(copied) == list(range(15, 25))


def test_a_state_loads_with_weights_only():
    replay, fresh = ReplayBuffer(10, seed=0), ReplayBuffer(10)
    replay.extend(steps(range(3)))
    replay.sample(1)
    torch.save(replay.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert actions(fresh) == [0, 1, 2]


def test_torchrls_own_checkpoints_are_refused_with_the_remedy(tmp_path):
    ours, theirs = ReplayBuffer(10), TensorDictReplayBuffer(storage=LazyTensorStorage(10))
    ours.extend(steps([1]))
    theirs.extend(steps([2]))
    theirs.dumps(tmp_path)
    with pytest.raises(sr.SchemaError, match="extend"):
        ours.loads(tmp_path)
    with pytest.raises(sr.SchemaError, match="extend"):
        ours.load_state_dict(theirs.state_dict())
    assert actions(ours) == [1]


@pytest.mark.parametrize("call", [ReplayBuffer.empty, lambda it: it.load_state_dict({})])
def test_emptying_spares_the_lanes_of_others(call):
    learner = ReplayBuffer(20, name="run", lanes=2)
    learner.extend(steps([1, 2]))
    feeder = ReplayBuffer(name="run")
    feeder.extend(steps([8, 9]))
    call(learner)
    assert actions(feeder) == [8, 9]


def test_another_runs_name_is_neither_joined_nor_wiped():
    def earlier_run():
        ReplayBuffer(20, name="run").extend(steps([1, 2]))

    (child := multiprocessing.get_context("fork").Process(target=earlier_run)).start()
    child.join()
    with pytest.raises(sr.AlreadyExists, match="run"):
        ReplayBuffer(20, name="run").extend(steps([3]))
    assert actions(ReplayBuffer(name="run")) == [1, 2]


def test_options_of_calls_are_refused_by_name():
    replay = ReplayBuffer(10)
    replay.extend(steps([1]))
    with pytest.raises(sr.SchemaError, match="cancel_event"):
        replay.sample(1, cancel_event=object())
    with pytest.raises(AttributeError, match=r"append_transform.*samples"):
        replay.append_transform(print)
    with pytest.raises(sr.SchemaError, match="alpha and beta"):
        replay.sampler.beta = 0.5
