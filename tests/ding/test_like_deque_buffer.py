"""stepring.ding holds and returns what DequeBuffer does."""

import copy
import multiprocessing
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
import treetensor.torch as ttorch
from ding.data import DequeBuffer
from ding.data.buffer.middleware import PriorityExperienceReplay
from easydict import EasyDict

import stepring as sr
from stepring.ding import Buffer

VALUES = [
    lambda n: n,
    lambda n: n / 3,
    lambda n: None,
    lambda n: np.float32(n),
    lambda n: np.full((2,), n, np.uint8),
    lambda n: torch.tensor([n / 3]),
    lambda n: torch.tensor([n]).bfloat16(),
    lambda n: "é" * n,
    lambda n: [n / 2, 1.0],
    lambda n: (torch.tensor(n), [None, {"h": n > 3}]),
    lambda n: {},
    lambda n: OrderedDict(a=n),
    lambda n: EasyDict(a=np.array(n)),
    lambda n: ttorch.as_tensor({"a": {"b": torch.ones(2) * n}}),
]


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPRING_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def described(value):
    """Something that is equal only where types, shapes and values all are."""
    if isinstance(value, dict | ttorch.Tensor):
        return type(value), {key: described(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [described(inner) for inner in value]
    if hasattr(value, "dtype"):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    return type(value), value


def contents(records):
    return [described((record.data, record.meta)) for record in records]


def numbers(records):
    return [record.data["n"] for record in records]


def filled(buffer, numbers):
    for number in numbers:
        buffer.push({"n": number})
    return buffer


def through_file(buffer):
    buffer.save_data("saved/data.hkl")
    fresh = Buffer(buffer.size)
    fresh.load_data("saved/data.hkl")
    return fresh


COPIES = [through_file, copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))]


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_give_what_a_deque_buffer_gives(seed):
    rng, size = random.Random(seed), [1, 5, 12][seed % 3]
    ours, theirs, kinds = Buffer(size), DequeBuffer(size), rng.sample(VALUES, 5)
    pushed = []

    def some(n, *keys):
        return {key: rng.choice(kinds)(n) for key in keys if rng.random() < 0.7}

    for n in range(80):
        call = rng.choice(["push"] * 6 + ["update", "update", "sample", "groups", "clear", "copy"])
        if call == "push":
            data = rng.choice(kinds)(n) if seed == 7 else some(n, "obs", "reward") | {"n": n}
            meta = some(n, "note") | {"env": rng.choice([0, 1, np.int64(1), "eval"])}
            pushed.append([it.push(data, dict(meta)).index for it in (ours, theirs)])
        elif call == "update" and pushed:
            mine, real = rng.choice(pushed)
            meta = some(n, "note", "late") | {"env": 0}
            assert ours.update(mine, meta=meta) == theirs.update(real, meta=meta)
        elif call == "sample":
            count = rng.randint(1, size)
            drawn = ours.sample(count, ignore_insufficient=True)
            assert len(drawn) == len(theirs.sample(count, ignore_insufficient=True))
            assert all(it in contents(theirs) for it in contents(drawn))
        elif call == "groups" and len(theirs):
            count = len({record.meta["env"] for record in theirs})
            mine, real = (
                [*map(contents, it.sample(count, groupby="env"))] for it in (ours, theirs)
            )
            assert all(group in real for group in mine)
        elif call == "clear" and rng.random() < 0.4:
            ours.clear()
            theirs.clear()
        elif call == "copy":
            ours = rng.choice(COPIES)(ours)
            pushed = [[it.index for it in pair] for pair in zip(ours, theirs, strict=True)]
        assert ours.count() == theirs.count()
        assert contents(ours) == contents(theirs)


@pytest.mark.parametrize("value", VALUES)
def test_a_value_comes_back_as_it_was(value):
    buffer = Buffer(3)
    buffer.push({"x": value(5)}, {"y": value(6)})
    assert contents(buffer) == [described(({"x": value(5)}, {"y": value(6)}))]


AWKWARD = [
    lambda n: torch.full((2,), float(n), requires_grad=True),
    lambda n: (torch.arange(6).reshape(2, 3) + n).T,
    lambda n: torch.tensor([n, torch.inf]).bfloat16(),
    lambda n: np.arange(n, n + 4)[::-2],
    lambda n: np.float16(n),
    lambda n: n > 1,
    lambda n: 2**63 - 2 + n,
    lambda n: torch.full((1,) * (n % 2), n),
    lambda n: torch.ones(2, dtype=[torch.float32, torch.int32][n % 2]),
    lambda n: [np.ones(2, "f4"), torch.ones(2)][n % 2],
    lambda n: [{"a": {}, "b": 1}, {"a": {"b": 1}}][n % 2],
    lambda n: [{"a": 1, "b": 2}, {"b": 1, "a": 2}][n % 2],
]


@pytest.mark.parametrize("value", VALUES + AWKWARD)
def test_records_that_look_like_earlier_ones_come_back_as_they_were(value):
    """Only the first record of each form is taken apart in full."""
    buffer, records = Buffer(6), [({"x": value(n)}, {"y": value(n + 1)}) for n in range(6)]
    for data, meta in records:
        buffer.push(data, meta)
    assert contents(buffer) == list(map(described, records))


def test_a_record_that_contains_itself_is_refused():
    buffer, record = filled(Buffer(3), [1, 2]), {"n": 3}
    record["again"] = record
    with pytest.raises(sr.SchemaError, match="nested"):
        buffer.push(record)


def test_changing_a_pushed_or_drawn_tensor_changes_no_other():
    buffer, given = Buffer(3), torch.zeros(2, 3)
    for _ in range(3):
        buffer.push({"x": given})
    given += 1
    first, *others = (record.data["x"] for record in buffer.sample(3))
    first += 5
    assert not any(it.any() for it in [*others, *(record.data["x"] for record in buffer)])


def test_priorities_show_in_the_meta_as_the_middleware_puts_them():
    seen = []
    for buffer in (Buffer(3), DequeBuffer(3)):
        buffer.use(settings := PriorityExperienceReplay(buffer, IS_weight_anneal_train_iter=10))
        buffer.push({"n": 0})
        buffer.push({"n": 1, "priority": 0.5})
        buffer.push({"n": 2, "priority": 9.0}, {"env": 1})
        last = buffer.push({"n": 3}, {"priority": 0.25})
        assert last.meta == {"priority": 0.25, "priority_idx": 0}
        buffer.update(last.index, None, last.meta | {"priority": 0.125})
        drawn = {it.data["n"]: it for it in buffer.sample(300)}
        seen.append([(sorted(drawn[n].data), drawn[n].meta) for n in (1, 2, 3)])
        assert settings.IS_weight_power_factor == pytest.approx(0.46)
    for (our_keys, our_meta), (keys, meta) in zip(*seen, strict=True):
        assert (our_keys, our_meta) == (keys, pytest.approx(meta, 1e-3))


def test_a_draw_that_fails_does_not_anneal():
    buffer = Buffer(3)
    buffer.use(settings := PriorityExperienceReplay(buffer, IS_weight_anneal_train_iter=1))
    filled(buffer, [1]).clear()
    assert buffer.sample(1, ignore_insufficient=True) == []
    assert settings.IS_weight_power_factor == 0.4


def test_a_view_follows_its_buffer_to_new_keys():
    buffer = filled(Buffer(3), [1])
    view = buffer.view()
    buffer.push({"n": 2.5, "late": True})
    assert [record.data for record in view] == [{"n": 1}, {"n": 2.5, "late": True}]


def test_a_data_sets_steps_all_fit_in_their_number():
    schema = sr.Schema(sr.Field((), "float32"), sr.Field((), "int64"))
    step = {"action": 0, "reward": 0, "terminated": True, "truncated": False}
    source = sr.create(None, schema, 20)
    source.writer().extend([step | {"obs": n, "next_obs": -n} for n in range(10)])
    source.save("set.h5")
    buffer = Buffer(10)
    buffer.load_data("set.h5")
    assert [record.data["obs"] for record in buffer] == list(range(10))
    for n in range(10, 25):
        buffer.push({"obs": n, "next_obs": -n, "action": 0, "reward": 0, "done": False})
    assert [record.data["obs"] for record in buffer] == list(range(15, 25))
    assert min(record.data["obs"] for record in buffer.sample(200, replace=True)) == 15


def test_clear_spares_the_lanes_of_others():
    learner = filled(Buffer(10, name="run", lanes=2), [1, 2])
    feeder = filled(Buffer(name="run"), [8, 9])
    learner.clear()
    assert numbers(feeder) == [8, 9]


def test_another_runs_name_is_neither_joined_nor_wiped():
    earlier = multiprocessing.get_context("fork").Process(
        target=lambda: filled(Buffer(10, name="run"), [1, 2])
    )
    earlier.start()
    earlier.join()
    with pytest.raises(sr.AlreadyExists, match="run"):
        filled(Buffer(10, name="run"), [3])
    assert numbers(Buffer(name="run")) == [1, 2]


@pytest.mark.parametrize("copied", COPIES)
def test_a_copy_has_its_own_records(copied):
    buffer = filled(Buffer(3), range(5))
    duplicate = copied(buffer)
    buffer.clear()
    assert numbers(duplicate) == [2, 3, 4]


def test_it_travels_to_another_process_as_a_handle():
    buffer = filled(Buffer(10, lanes=2), [1])
    sender, receiver = multiprocessing.Pipe()
    sender.send(buffer)
    filled(receiver.recv(), [2])
    assert numbers(buffer) == [1, 2]


def test_what_cannot_be_held_is_refused_by_name_and_changes_nothing():
    buffer = Buffer(20)
    for length in range(1, 9):
        buffer.push({"n": length, "x": np.zeros(length)})
    for value, message in [(np.zeros(9), "pad it"), (object(), "cannot hold"), (1j, "cannot hold")]:
        with pytest.raises(sr.SchemaError, match=f"'data/x'.*{message}"):
            buffer.push({"n": 0, "x": value})
    assert numbers(buffer) == list(range(1, 9))
