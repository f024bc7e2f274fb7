"""Worked examples of transitions, stacks, n-step returns, sequences and episodes."""

import contextlib
import itertools
import warnings

import numpy as np
import pytest

import stepring as sr
from notation import every, filled, go_on, pairs, scalar_schema, table, write


def test_no_pair_crosses_an_episodes_end():
    buffer, _writer = filled("0 1 2X", "10 11")
    assert pairs(buffer.read()) == [(0, 1), (1, 2), (10, 11)]
    assert set(pairs(buffer.sample(200))) == {(0, 1), (1, 2), (10, 11)}


@pytest.mark.parametrize(("end", "discount"), [("2X", 0.5), ("2T", 0), ("2TX", 0), ("2", 0.5)])
def test_only_termination_stops_bootstrapping(end, discount):
    buffer, _writer = filled(f"0 1 {end}", "10 11")
    batch = every(buffer, sr.Transitions(gamma=0.5))
    assert batch.discount.dtype == np.float32
    assert batch.discount.tolist() == [0.5, discount, 0.5]


@pytest.mark.parametrize(
    ("pad", "last"), [("repeat", ([7, 7, 7], [7, 7, 8])), ("zero", ([0, 0, 7], [0, 7, 8]))]
)
def test_a_stack_is_padded_at_its_episodes_start(pad, last):
    buffer, _writer = filled("1 2X", "7 8", stack=3, pad=pad)
    assert pairs(buffer.read())[-1] == pairs(every(buffer))[-1] == last


def test_eviction_invents_no_stack():
    buffer, _writer = filled("1 2 3 4 5 6", capacity=4, stack=3)
    assert len(buffer) == 1
    assert pairs(buffer.sample(50)) == [([3, 4, 5], [4, 5, 6])] * 50


def test_clearing_keeps_the_frames_that_later_steps_need():
    buffer, writer = filled("1 2 3", stack=3)
    buffer.clear()
    go_on(writer, "4")
    assert pairs(buffer.read()) == [([1, 2, 3], [2, 3, 4])]


def n_steps(buffer, n):
    batch = every(buffer, sr.Transitions(n, 0.5))
    columns = (batch[key].tolist() for key in ("obs", "reward", "next_obs", "discount"))
    return list(zip(*columns, strict=True))


def test_n_step_returns_stop_at_an_episodes_end():
    buffer, _writer = filled("0 1 2X", "10 11 12 13")
    assert n_steps(buffer, 3) == [(0, 2, 2, 0.25), (1, 2, 2, 0.5), (10, 20.25, 13, 0.125)]


def test_n_step_returns_never_run_on_into_the_oldest_row():
    buffer, _writer = filled("0 1 2 3 4 5", capacity=4)
    assert n_steps(buffer, 2) == [(2, 5, 4, 0.25), (3, 6.5, 5, 0.25)]


@pytest.mark.parametrize("cut", [lambda w: w.close(), lambda w: w.reset(9)], ids=["close", "reset"])
def test_a_cut_completes_the_steps_that_were_waiting(cut):
    buffer, writer = filled("0 1 2")
    with pytest.raises(sr.NotEnoughData):
        n_steps(buffer, 3)
    cut(writer)
    assert n_steps(buffer, 3) == [(0, 2, 2, 0.25), (1, 2, 2, 0.5)]


def test_integer_rewards_are_summed_as_floats():
    field = sr.Field((), "int8")
    buffer = sr.create(None, sr.Schema(field, sr.Field((), "int64"), reward=field), 10)
    write(buffer.writer(), "0 127 127T")
    assert every(buffer, sr.Transitions(2, 0.5)).reward.tolist() == [190.5, 127]


@pytest.mark.parametrize("earlier_rows", range(0, 90, 3))
def test_sequences_pass_over_a_stump_wherever_the_ring_wraps(earlier_rows):
    earlier = ["50 " * (earlier_rows + 1) + "51T"]
    buffer, _writer = filled(*earlier, "0 1 2 3T", "10 11 12 13T", capacity=6)
    drawn = buffer.sampler(sr.Sequences(2), seed=0).sample(60).obs
    assert np.unique(drawn, axis=0).tolist() == [[10, 11], [11, 12]]


def test_sequences_with_burn_in_padding_and_a_first_state():
    buffer = sr.create(None, scalar_schema({"hidden": sr.Field((), "int32")}), 100)
    with buffer.writer() as writer:
        writer.reset(1)
        ids = [writer.step(0, t, t, t == 4, False, extras={"hidden": t + 5}) for t in (2, 3, 4)]
    batch = every(buffer, sr.Sequences(2, burn_in=1, stride=2, pad=True, first_only=["hidden"]))
    assert batch.obs.tolist() == [[0, 1, 2], [2, 3, 0]]
    assert batch.mask.tolist() == [[0, 1, 1], [1, 1, 0]]
    assert batch.is_first.tolist() == [[0, 1, 0], [0, 0, 0]]
    assert batch.id.tolist() == [[-1, ids[0], ids[1]], [ids[1], ids[2], -1]]
    assert batch.hidden.tolist() == [7, 8]


@pytest.mark.parametrize(
    ("style", "reward", "terminated"),
    [("rlds", [2, 3, 0, 11], [0, 1, 0, 0]), ("dreamer", [0, 2, 3, 0], [0, 0, 1, 0])],
)
def test_closing_rows_hold_the_final_observation(style, reward, terminated):
    buffer, _writer = filled("1 2 3T", "10 11")
    batch = every(buffer, sr.Sequences(4, cross_episodes=True, closing_rows=style))
    assert "next_obs" not in batch
    assert batch.obs.tolist() == [[1, 2, 3, 10]]
    assert batch.action.tolist() == [[102, 103, 0, 111]]
    assert batch.is_first.tolist() == [[1, 0, 0, 1]]
    assert batch.is_last.tolist() == (batch.id == -1).tolist() == [[0, 0, 1, 0]]
    assert batch.mask.all()
    assert (batch.reward.tolist(), batch.terminated.tolist()) == ([reward], [terminated])


def test_a_stride_that_would_hide_last_steps_needs_pad_to_be_chosen():
    buffer, _writer = filled("0 1 2 3T")
    with pytest.raises(sr.SchemaError, match="pad"):
        buffer.sampler(sr.Sequences(2, stride=2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer.sampler(sr.Sequences(2, stride=2, pad=True))
        buffer.sampler(sr.Sequences(2, stride=2, pad=False))
        buffer.sampler(sr.Sequences(2, stride=2, cross_episodes=True))


def test_episodes_are_whole_and_finished():
    buffer, _writer = filled("90 91 92T", "1 2 3 4X", "10 11", "20 21T", "30 31", capacity=12)
    batch = every(buffer, sr.Episodes())
    assert batch.obs.tolist() == [[1, 2, 3], [20, 0, 0]]
    assert batch.mask.tolist() == [[1, 1, 1], [1, 0, 0]]
    assert every(buffer, sr.Episodes(max_length=2)).next_obs.tolist() == [[21, 0]]


def test_a_rare_item_is_found():
    buffer = sr.create(None, scalar_schema(), 110_000)
    with buffer.writer() as writer:
        write(writer, "1 2 3 4T")
        zeros, ones = np.zeros(50_000, int), np.ones(50_000, bool)
        steps = dict.fromkeys(["obs", "action", "reward", "next_obs", "truncated"], zeros)
        writer.extend(steps | {"terminated": ones})
    assert buffer.sampler(sr.Sequences(3)).sample(64).obs.tolist() == [[1, 2, 3]] * 64
    for order in (sr.Uniform(), sr.Prioritized()):
        assert set(buffer.sampler(sr.Transitions(min_step=2), order).sample(64).obs) == {3}
        with pytest.raises(sr.NotEnoughData):
            buffer.sampler(sr.Transitions(min_step=3), order).sample(1)


def test_agents_are_always_drawn_together():
    agent = sr.Field((), "int32")
    buffer = sr.create(None, sr.Schema({"a": agent, "b": agent}, agent), 60, lanes=2)
    with buffer.vector_writer(2, autoreset="next_step") as writer:
        writer.reset({"a": [0, 0], "b": [100, 100]})
        for t in range(1, 50):
            ends = [t % 5 == 0, t % 7 == 0]
            writer.step([0, 0], {"a": [t, t], "b": [100 + t] * 2}, [0, 0], ends, [False] * 2)
    units = [sr.Transitions(3, 0.9), sr.Sequences(3, burn_in=1, pad=True), sr.Episodes()]
    orders = [sr.Uniform(), sr.Prioritized(), sr.Fifo(), sr.Epochs()]
    for unit, order in itertools.product(units, orders):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            batch = buffer.sampler(unit, order).sample(6)
        for obs in (batch.obs, batch.next_obs):
            assert set((obs.b - obs.a)[batch.id >= 0]) == {100}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda b: b.sampler(sr.Transitions(3)), "gamma"),
        (lambda b: b.sampler(sr.Transitions(0, 0.5)), "n_step"),
        (lambda b: b.sampler(sr.Transitions(-1, 0.5)), "n_step"),
        (lambda b: b.sampler(sr.Transitions(2, float("nan"))), "gamma"),
        (lambda b: b.sampler(sr.Transitions(2, 0.5, from_last=["nope"])), "nope"),
        (lambda b: b.sampler(sr.Sequences(0)), "length"),
        (lambda b: b.sampler(sr.Sequences(2, stride=0)), "stride"),
        (lambda b: b.sampler(sr.Sequences(10)), "lane"),
        (lambda b: b.sampler(sr.Sequences(2**62, burn_in=2**62)), "lane"),
        (lambda b: b.sampler(sr.Sequences(2, closing_rows="other")), "closing_rows"),
        (lambda b: b.sampler(sr.Sequences(2, first_only=["nope"])), "nope"),
        (lambda b: b.sampler(sr.Episodes(0)), "max_length"),
        (lambda b: b.sampler(order=sr.Prioritized(alpha=-1)), "alpha"),
        (lambda b: b.sampler(order=sr.Prioritized(beta=float("nan"))), "beta"),
        (lambda b: b.sampler(order=sr.Prioritized(normalize="other")), "normalize"),
        (lambda b: b.sampler(fields=["nope"]), "nope"),
        (lambda b: b.sampler(lanes=[1]), "lane"),
        (lambda b: b.sampler(newest=0), "newest"),
        (lambda b: b.sample(-1), "-1"),
        (lambda _: table().sampler(sr.Episodes()), "table"),
        (lambda _: table().sampler(sr.Transitions(2, 0.5)), "table"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused(make, named):
    buffer, _writer = filled("0 1 2", capacity=10)
    with pytest.raises(sr.SchemaError, match=named):
        make(buffer)


@pytest.mark.parametrize("burn_in", [0, 2])
@pytest.mark.parametrize(("length", "stride"), [(3, 3), (1, 2), (2, 4)])
def test_a_closing_row_at_a_multiple_of_the_stride_begins_a_sequence(length, stride, burn_in):
    buffer, writer = filled(capacity=200)
    unit = sr.Sequences(length, burn_in=burn_in, stride=stride, pad=True, closing_rows="rlds")
    sampler, found, expected = buffer.sampler(unit, sr.Fifo(partial=True)), [], []
    for steps in range(1, 9):
        row = [0] * burn_in + list(range(10 * steps, 11 * steps + 1)) + [0] * length
        expected += [row[at : at + burn_in + length] for at in range(0, steps + 1, stride)]
        writer.reset(10 * steps)
        for t in range(1, steps + 1):
            # Every third episode is cut, after the sampler has seen its last step.
            writer.step(0, 10 * steps + t, 0, t == steps and steps % 3 != 1, False)
            with contextlib.suppress(sr.NotEnoughData):
                found += sampler.sample(9).obs.tolist()
    assert found == expected == every(buffer, unit).obs.tolist()


def test_episodes_that_are_asked_for_and_outgrow_a_lane_are_an_error():
    buffer, _writer = filled("0 1 2 3 4 5 6 7 8T", "10 11T", capacity=6)
    with pytest.raises(sr.SchemaError, match=r"8 steps.*max_length=5"):
        every(buffer, sr.Episodes(8))
    assert len(every(buffer, sr.Episodes(7))) == 1


def test_a_return_of_float16_rewards_is_float32():
    number = sr.Field((), "int8")
    buffer = sr.create(None, sr.Schema(number, number, sr.Field((), "float16")), 9)
    with buffer.writer() as writer:
        writer.reset(0)
        for _ in range(2):
            writer.step(0, 0, 60_000, False, False)
    assert every(buffer, sr.Transitions(2, 1.0)).reward.tolist() == [120_000, 60_000]


def keep_updating(ready, buffer):
    ids = buffer.read().id
    ready()
    for number in itertools.cycle(range(1000)):
        buffer.update(ids, dict.fromkeys(["reward", "value"], np.full(len(ids), number)))


def test_all_that_an_item_shows_of_a_step_comes_from_one_update(processes):
    number, mutable = sr.Field((), "int8"), sr.Field((), "float32", mutable=True)
    buffer = sr.create(None, sr.Schema(number, number, mutable, extras={"value": mutable}), 9)
    with buffer.writer() as writer:
        writer.reset(0)
        for _ in range(4):
            writer.step(0, 0, 0, False, False, extras={"value": 0})
    returns = buffer.sampler(sr.Transitions(2, 0.0))
    sequences = buffer.sampler(sr.Sequences(2, first_only=["value"]))
    processes.start_and_wait(keep_updating, buffer)
    for _ in range(40):
        one, other = returns.sample(500), sequences.sample(500)
        assert (one.reward == one.value).all()
        assert (other.reward[:, 0] == other.value).all()
