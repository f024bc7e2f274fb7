"""Claiming lanes, and writing steps, whole transitions and stacks."""

import gc
import threading

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, go_on, pairs, scalar_schema, table, write


def transition(obs, next_obs, terminated=False, **more):
    flags = {"terminated": terminated, "truncated": False}
    return {"obs": obs, "action": 0, "reward": 1.0, "next_obs": next_obs, **flags, **more}


def test_a_writer_takes_the_free_lane_that_was_written_least():
    buffer = sr.create(None, scalar_schema(), 60, lanes=3)
    for lane, episode in enumerate(["0 1 2 3", "0 1", "0 1 2"]):
        write(buffer.writer(lane), episode)
    writers = [buffer.writer() for _ in range(3)]
    assert [writer.lane for writer in writers] == [1, 2, 0]


def test_a_lane_has_one_writer_until_it_is_closed_or_collected():
    buffer = table()
    with buffer.writer() as writer:
        for lane in (None, 0):
            with pytest.raises(sr.NoFreeLane):
                buffer.writer(lane, timeout=0)
        with pytest.raises(sr.Timeout):
            buffer.writer(timeout=0.05)
    writer.close()
    with pytest.raises((sr.Error, ValueError), match="closed"):
        writer.add({"x": 1})
    writer = buffer.writer(timeout=0)
    del writer
    gc.collect()
    threading.Timer(0.05, buffer.writer(timeout=0).close).start()
    assert buffer.writer(timeout=30).lane == 0


@pytest.mark.parametrize("lane", [1, -1])
def test_a_lane_that_does_not_exist_is_refused(lane):
    with pytest.raises(sr.SchemaError, match="lane"):
        table().writer(lane)


def test_a_step_needs_an_open_episode():
    buffer, writer = filled()
    for episode in ("0 1T", "0 1X", "0"):
        with pytest.raises(sr.EpisodeError, match="reset"):
            go_on(writer, "5")
        write(writer, episode)
    assert len(buffer) == 2


def test_resets_without_a_step_take_no_rows():
    buffer, _writer = filled("0 1T", "5", "6", "7", "8 9T", capacity=4)
    assert pairs(buffer.read()) == [(0, 1), (8, 9)]


def test_a_failed_step_cuts_the_episode():
    buffer, writer = filled("0 1")
    with pytest.raises(sr.SchemaError, match=r"(?s)action.*reset"):
        writer.step(0.5, 2, 2, False, False)
    with pytest.raises(sr.EpisodeError):
        go_on(writer, "3")
    write(writer, "2 3")
    assert (pairs(buffer.read()), buffer.read().step.tolist()) == ([(0, 1), (2, 3)], [0, 0])


def test_a_failed_reset_does_not_let_the_old_episode_go_on():
    _buffer, writer = filled("0 1")
    with pytest.raises(sr.SchemaError, match="obs"):
        writer.reset([1, 2])
    with pytest.raises(sr.EpisodeError):
        go_on(writer, "11")


def test_a_table_has_no_episodes():
    writer = table().writer()
    for call in (lambda: writer.reset(0), lambda: writer.step(0, 0, 0, False, False)):
        with pytest.raises(sr.Error, match="add"):
            call()


def test_info_is_not_stored_and_extras_are():
    extras = {"logp": sr.Field((), "float32"), "value": sr.Field((), "float32", mutable=True)}
    buffer = sr.create(None, scalar_schema(extras), 10)
    writer = buffer.writer()
    writer.reset(0)
    writer.step(0, 1, 1, False, False, {"anything": object()}, extras={"logp": -1}, priority=-4)
    step = buffer.read()[0]
    assert (step.logp, step.value, step.priority) == (-1, 0, pytest.approx(4))
    for extras, named in [(None, "logp"), ({"logp": 0, "typo": 0}, "typo")]:
        writer.reset(0)
        with pytest.raises(sr.SchemaError, match=named):
            writer.step(0, 1, 1, False, False, extras=extras)
    assert len(buffer) == 1


ROWS = [transition(0, 1), transition(1, 2), transition(5, 6, True), transition(6, 7)]


@pytest.mark.parametrize(
    "store",
    [
        lambda writer: [writer.add(row) for row in ROWS],
        lambda writer: [writer.add(row) for row in sr.Batch(ROWS)],
        lambda writer: writer.extend(ROWS),
        lambda writer: writer.extend(sr.Batch(ROWS)),
        lambda writer: writer.extend(sr.Batch(ROWS).to_dict()),
        lambda writer: [*writer.extend(sr.Batch(ROWS[:1])), *writer.extend(sr.Batch(ROWS[1:]))],
    ],
    ids=["add", "add items", "list", "Batch", "columns", "in parts"],
)
def test_whole_transitions_start_an_episode_at_every_seam(store):
    buffer, writer = filled(capacity=7)
    ids = store(writer)
    steps = buffer.read()
    assert pairs(steps) == [(0, 1), (1, 2), (5, 6), (6, 7)]
    assert (steps.step.tolist(), steps.id.tolist()) == ([0, 1, 0, 0], list(ids))


def test_a_nan_observation_does_not_break_an_episode():
    buffer = sr.create(None, sr.Schema.from_example(transition(0.0, 0.0)), 10)
    buffer.writer().extend(sr.Batch([transition(0.0, np.nan), transition(np.nan, 1.0)]))
    assert buffer.read().step.tolist() == [0, 1]


@pytest.mark.parametrize("stack", [1, 3])
def test_one_buffer_can_be_appended_to_another(stack):
    source = sr.create(None, scalar_schema(stack=stack), 16, lanes=2)
    write(source.writer(0), "1 2 3 4 5 6 7 8T", "10 11")
    write(source.writer(1), "20 21X", "30 31 32")
    steps = source.read()
    source.update_priorities(steps.id, np.arange(len(steps)) + 2)
    target, writer = filled(stack=stack)
    writer.extend(source.read())
    assert_same(target.read(), steps, ignore=["id", "lane", "episode", "step", "priority"])
    np.testing.assert_allclose(target.read().priority, source.read().priority, rtol=1e-5)


def test_a_step_without_a_successor_is_kept_but_not_bootstrapped_from():
    buffer, writer = filled()
    rows = [transition(1, 2), transition(2, 0), transition(10, 11), transition(11, 0, True)]
    writer.extend(sr.Batch(rows).to_dict() | {"has_next": [True, False, True, False]})
    assert buffer.read().has_next.tolist() == [True, False, True, False]
    for order in (sr.Uniform(), sr.Prioritized(), sr.Fifo(partial=True), sr.Epochs()):
        assert set(buffer.sampler(order=order, seed=0).sample(99).obs) == {1, 10, 11}
    assert set(buffer.sampler(fields=["obs"], seed=0).sample(99).obs) == {1, 2, 10, 11}


def test_one_bad_row_stops_the_whole_call():
    buffer, writer = filled()
    rows = sr.Batch([transition(t, t + 1) for t in range(50)]).to_dict()
    for bad in ({"action": [0] * 49 + [0.5]}, {"action": [0] * 49}, {"typo": [0] * 50}):
        with pytest.raises(sr.SchemaError, match=next(iter(bad))):
            writer.extend(rows | bad)
    assert buffer.steps_written == 0


def test_extend_takes_no_rows_or_more_than_fit():
    buffer = table(capacity=4)
    writer = buffer.writer()
    assert len(writer.extend([])) == len(writer.extend({"x": []})) == 0
    ids = writer.extend({"x": range(1000)}, priority=3)
    assert (ids.dtype, len(set(ids))) == (np.int64, 1000)
    assert buffer.read().x.tolist() == [996, 997, 998, 999]
    assert buffer.read().priority.tolist() == pytest.approx([3] * 4)


@pytest.mark.parametrize("pad", ["repeat", "zero"])
@pytest.mark.parametrize("first", [[1, 2, 3], [0, 0, 3], [3, 3, 3], [2, 2, 3], [0, 2, 3]])
def test_reset_keeps_a_stack_that_differs_from_the_padding(pad, first):
    buffer, writer = filled("8 9T", stack=3, pad=pad)
    writer.reset(first)
    writer.step(0, [*first[1:], 4], 0, False, False)
    writer.step(0, 5, 0, True, False)
    expected = [(first, [*first[1:], 4]), ([*first[1:], 4], [3, 4, 5])]
    assert pairs(buffer.read()[1:]) == expected
    assert buffer.read().step.tolist() == [0, 0, 1]
    assert pairs(buffer.sampler(sr.Sequences(2)).sample(1)[0]) == expected
    assert len(buffer) == 3


def test_a_stack_that_does_not_follow_the_last_is_refused():
    buffer, writer = filled("1 2 3", stack=3)
    with pytest.raises(sr.SchemaError, match="obs"):
        writer.step(0, [4, 3, 2], 0, False, False)
    with pytest.raises(sr.SchemaError, match="obs"):
        writer.add(transition([1, 2, 3], [7, 8, 9]))
    assert len(buffer) == 2
