"""Disabled steps, and samplers that keep to some episodes or steps. See test_model_episodes too."""

import threading

import h5py
import numpy as np
import pytest

import stepring as sr
from notation import assert_same, every, filled, go_on, pairs, scalar_schema, table, write

ORDERS = [sr.Uniform(), sr.Prioritized(), sr.Epochs(), sr.Fifo(partial=True)]


def id_of(buffer, *next_obs):
    steps = buffer.read()
    return steps.id[np.isin(steps.next_obs, next_obs)]


def test_a_disabled_step_keeps_its_priority_and_takes_new_ones():
    buffer = table(4, priority=[1, 2, 3, 4])
    sampler = buffer.sampler(order=sr.Prioritized(1, 1), seed=0)
    assert buffer.disable([[3, 2], [-1, 99]]) == 2
    assert buffer.update_priorities([3], [7]) == 1
    assert buffer.is_enabled([[0, 3], [-1, 99]]).tolist() == [[True, False], [False, False]]
    assert (len(buffer), buffer.read().priority.round().tolist()) == (4, [1, 2, 3, 7])
    for enabled, total in ([0, 1], 3), ([2, 3], 13):
        buffer.enable(enabled)
        batch = sampler.sample(200)
        assert set(batch.x) == set(range(enabled[1] + 1))
        np.testing.assert_allclose(batch.probability * total, np.r_[1, 2, 3, 7][batch.x], 1e-4)


def disable_and_end(buffer, ids):
    assert buffer.disable(ids) == len(ids)


def test_samplers_follow_another_process(processes):
    buffer = table(50_000, 50_000)
    samplers = [buffer.sampler(order=order) for order in ORDERS]
    buffer.disable([0])
    for sampler in samplers:
        sampler.sample(1)
    processes.join(processes.start(disable_and_end, buffer, np.arange(49_990)))
    for sampler in samplers:
        assert sampler.sample(100).x.min() >= 49_990


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("order", ORDERS)
def test_no_disabled_step_is_drawn_while_a_collector_laps_the_ring(order):
    buffer, done = table(capacity=64), threading.Event()

    def collect():
        with buffer.writer() as writer:
            while not done.wait(0.0001):
                writer.extend({"x": np.zeros(3)})

    collector, sampler = threading.Thread(target=collect), buffer.sampler(sr.Sequences(2), order)
    collector.start()
    try:
        for _ in range(200):
            disabled = buffer.read(fields=[]).id
            buffer.disable(disabled := disabled[disabled % 5 == 0])
            assert not np.isin(sampler.sample(8, timeout=60).id, disabled).any()
    finally:
        done.set()
        collector.join()


def test_a_sampler_whose_log_was_lapped_still_sees_it():
    buffer = table(10)
    sampler = buffer.sampler(seed=0)
    buffer.disable([0])
    sampler.sample(1)
    buffer.disable([1])
    for _ in range(100):
        buffer.update_priorities(np.full(5000, 9), 1)
    assert set(sampler.sample(500).x) == set(range(2, 10))


def test_the_batches_of_a_seed_depend_only_on_what_is_disabled_now():
    buffer, untouched = table(100), table(100)
    sampler = buffer.sampler(seed=0)
    state = sampler.state_dict()
    buffer.disable([5])
    sampler.sample(10)
    buffer.enable([5])
    sampler.load_state_dict(state)
    assert_same(sampler.sample(50), untouched.sampler(seed=0).sample(50))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("mixed", [False, True])
def test_batches_that_were_prefetched_are_drawn_again(order, mixed):
    buffer = table(1000, 1000)
    sampler = buffer.sampler(order=order, seed=0)
    batches = (sr.mix([sampler], [1]) if mixed else sampler).batches(20, prefetch=4)
    for divisor in (2, 3, 5):
        next(batches)
        buffer.disable(np.arange(0, 1000, divisor))
        assert (next(batches).x % divisor).all()
    batches.close()


def test_use_counts_and_disabled_steps_add_up():
    buffer = table(4)
    sampler = buffer.sampler(max_uses=2)
    buffer.disable([0, 1])
    assert sorted(sampler.sample(4).x) == [2, 2, 3, 3]
    with pytest.raises(sr.NotEnoughData, match=r"at most 2 times.*disabled"):
        sampler.sample(1)
    buffer.enable([1, 2])
    assert sampler.sample(2).x.tolist() == [1, 1]


def test_a_pass_skips_what_is_disabled_in_it_and_repeats_nothing():
    buffer = table(30)
    batches = buffer.sampler(order=sr.Epochs(), seed=0).batches(10)
    first = next(batches).x.tolist()
    buffer.disable(np.arange(10))
    rest = [x for batch in batches for x in batch.x]
    assert sorted(rest) == sorted(set(range(10, 30)) - set(first))


def test_a_queue_passes_over_them_and_cannot_be_drawn_in_part():
    queue = sr.create(None, scalar_schema({"good": sr.Field((), "bool")}), 8, queue=True)
    writer, sampler = queue.writer(timeout=0), queue.sampler(order=sr.Fifo())
    steps = {"obs": range(7), "action": range(6), "reward": range(6), "good": [True] * 6}
    ids = writer.add_episode(steps)
    for option in {"where": "good"}, {"episodes": ids}:
        with pytest.raises(sr.SchemaError, match=f"leave out {next(iter(option))}"):
            queue.sampler(order=sr.Fifo(), **option)
    with pytest.raises(sr.Timeout):
        writer.add_episode(steps)
    queue.disable(ids[[0, 3, 4, 5]])
    assert (sampler.sample(2).action.tolist(), sampler.passed_over) == ([1, 2], 4)
    writer.add_episode(steps)
    assert sampler.sample(6).action.tolist() == [*range(6)]


def test_a_buffer_in_a_file_keeps_the_state(tmp_path):
    with table(3, name=tmp_path / "buffer") as buffer:
        buffer.disable([1])
    assert set(sr.attach(tmp_path / "buffer").sample(100).x) == {0, 2}


def test_a_move_keeps_the_state():
    buffer = table(3)
    buffer.disable([1])
    buffer._native.move_to(buffer.schema._json, 500)
    assert (buffer.capacity, set(buffer.sample(100).x)) == (500, {0, 2})


def test_a_recording_keeps_the_state_and_later_changes_of_it(tmp_path):
    buffer, writer = filled("0 1 2 3T")

    def recorded():
        sr.Recorder(buffer, tmp_path).close()
        return every(sr.load(tmp_path)).next_obs.tolist()

    buffer.disable(id_of(buffer, 1))
    assert recorded() == [2, 3]
    write(writer, "10 11 12")
    buffer.disable(id_of(buffer, 3, 12))
    assert recorded() == [2, 11]
    buffer.enable(id_of(buffer, 1, 12))
    assert recorded() == [1, 2, 11, 12]
    parts = sorted(tmp_path.iterdir())
    assert recorded() == [1, 2, 11, 12] and sorted(tmp_path.iterdir()) == parts
    buffer.clear()
    go_on(writer, "13")
    buffer.disable(id_of(buffer, 13))
    assert recorded() == [1, 2, 11, 12]


@pytest.mark.parametrize("format", ["d4rl", "tianshou", "minari"])
def test_an_export_leaves_them_out_and_cuts_the_episode(format, tmp_path):
    buffer, _writer = filled("0 1 2 3 4T", "10 11 12T", "20 21 22T")
    buffer.disable(id_of(buffer, 2, 11, 12, 22))
    buffer.export(tmp_path / "steps-v0", format)
    steps = sr.load(tmp_path / "steps-v0").read()
    assert pairs(steps) == [(0, 1), (2, 3), (3, 4), (20, 21)]
    assert steps.step.tolist() == [0, 0, 1, 0]
    assert steps.terminated.tolist() == [False, False, True, False]


@pytest.mark.filterwarnings("ignore:.*no steps")
@pytest.mark.parametrize("format", ["d4rl", "tianshou", "ding", "minari"])
def test_with_all_disabled_an_export_is_that_of_an_empty_buffer(format, tmp_path):
    buffer, _writer = filled("0 1 2T")
    buffer.disable(buffer.read().id)
    buffer.export(tmp_path / "steps-v0", format)
    assert len(sr.load(tmp_path / "steps-v0")) == 0


def test_a_snapshot_shows_them_to_h5py(tmp_path):
    buffer = table(3, priority=2)
    buffer.disable([1])
    buffer.save(tmp_path / "rows.h5")
    with h5py.File(tmp_path / "rows.h5") as file:
        assert (file["source/flags"][:] >= 128).tolist() == [False, True, False]
        assert (file["priority"][:] > 0).all()


def test_a_chosen_episode_may_go_on_and_lose_its_first_steps():
    buffer, writer = filled("0 1T", "10 11", capacity=6)
    first, second = buffer.episodes().id
    sampler = buffer.sampler(episodes={second})
    go_on(writer, "12 13 14 15 16T")
    write(writer, "20 21")
    assert set(sampler.sample(200).next_obs) == {14, 15, 16}
    newest = buffer.episodes().id[-1]
    assert every(buffer, episodes=[first, -1, newest]).next_obs.tolist() == [21]
    for ids in [first], [0, newest], [newest - 1, newest], [newest, 99]:
        with pytest.raises(KeyError):
            buffer.sampler(episodes=ids)


def test_what_cannot_select_is_refused():
    extras = {
        "count": sr.Field((), "int64"),
        "pair": sr.Field((2,), "bool"),
        "liked": sr.Field((), "bool", mutable=True),
    }
    buffer = sr.create(None, scalar_schema(extras), 10)
    for options, message in [
        ({"where": "count"}, "no extra of one bool"),
        ({"where": "pair"}, "no extra of one bool"),
        ({"where": "terminated"}, "no extra of one bool"),
        ({"where": "liked"}, "mutable"),
        ({"where": np.ones(3, bool)}, "where cannot be"),
        ({"episodes": []}, "episodes is empty"),
        ({"episodes": [True, False]}, "mask"),
    ]:
        with pytest.raises(sr.SchemaError, match=message):
            buffer.sampler(**options)


@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized(0, 0)])
@pytest.mark.parametrize("how", ["where", "episodes", "disable"])
def test_a_few_items_among_many_are_drawn_alike(how, order):
    rows, rare = 20_000, np.r_[10:18, 19_000:19_012]
    buffer = sr.create(None, scalar_schema({"rare": sr.Field((), "bool")}), 2 * rows)
    at = np.arange(rows)
    ends = {"terminated": np.isin(at, [9, 17, 18_999, 19_011]), "truncated": np.zeros(rows)}
    steps = {"obs": at, "next_obs": at + 1, "action": at, "reward": at, "rare": np.isin(at, rare)}
    ids = buffer.writer().extend(steps | ends)
    options = {"where": {"where": "rare"}, "episodes": {"episodes": ids[rare]}, "disable": {}}
    if how == "disable":
        buffer.disable(np.delete(ids, rare))
    drawn = buffer.sampler(order=order, seed=0, **options[how]).sample(20_000).obs
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == rare.tolist() and np.abs(counts - 1000).max() < 150
    with pytest.raises(sr.NotEnoughData, match=r'20 items.*("rare" set|2 chosen|disabled)'):
        buffer.sampler(order=sr.Uniform(replace=False), **options[how]).sample(21)
