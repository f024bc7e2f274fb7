"""`writer.end`, which flags a step that was committed before."""

import shutil
import threading
import time

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, every, filled, go_on, scalar_schema, table, write

UNITS = [
    sr.Transitions(),
    sr.Transitions(n_step=3, gamma=0.5),
    sr.Sequences(3, pad=True),
    sr.Sequences(2, stride=2, pad=True, closing_rows="dreamer"),
    sr.Episodes(max_length=20),
]


@pytest.mark.parametrize("seed", range(6))
def test_it_equals_a_flag_on_the_last_step(seed, tmp_path):
    rng = np.random.default_rng(seed)
    schema = scalar_schema(stack=1 + seed % 3, compression="lossless" if seed % 2 else None)
    late, plain = buffers = [sr.create(None, schema, 200) for _ in range(2)]
    writers = [buffer.writer() for buffer in buffers]
    order = sr.Prioritized() if seed % 2 else sr.Epochs()
    early = [late.sampler(unit, order) for unit in UNITS]
    for _ in range(8):
        steps = " ".join(map(str, rng.integers(99, size=rng.integers(2, 8))))
        write(writers[0], steps)
        for sampler in early:
            sampler._supply()
        terminated = bool(rng.integers(2))
        writers[0].end(terminated=terminated)
        write(writers[1], steps + ("T" if terminated else "X"))
        for unit, sampler in zip(UNITS, early, strict=True):
            assert_same(every(late, unit), every(plain, unit))
            assert sampler._supply()[0] == len(every(plain, unit))
    for key in ["episodes", "mean_return", "mean_length"]:
        assert late.stats()[key] == plain.stats()[key]
    late.save(tmp_path / "saved.h5")
    assert_same(sr.load(tmp_path / "saved.h5").read(), plain.read())


def test_without_a_step_it_is_refused_and_changes_nothing():
    buffer, writer = filled()
    for prepare in [lambda: None, lambda: write(writer, "0 1T"), lambda: writer.reset(5)]:
        prepare()
        with pytest.raises(sr.EpisodeError, match="no step to end"):
            writer.end()
    go_on(writer, "6")
    with pytest.raises(sr.SchemaError, match="terminated"):
        writer.end(terminated="yes")
    writer.end()
    with pytest.raises(sr.EpisodeError, match="no step to end"):
        writer.end(terminated=True)
    with pytest.raises(sr.EpisodeError, match="no open episode"):
        go_on(writer, "7")
    steps = buffer.read()
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([1, 0], [0, 1])
    with pytest.raises(sr.SchemaError, match="table"):
        table().writer().end()


def test_a_vector_writer_ends_all_the_chosen_envs_or_none():
    buffer = sr.create(None, scalar_schema(), 60, lanes=3)
    writer, no = buffer.vector_writer(3, autoreset="next_step"), np.zeros(3, bool)
    writer.reset([0, 0, 0])
    writer.step([1, 1, 1], [1, 1, 1], [1, 1, 1], no, no)
    writer.end(terminated=True, envs=[1])
    with pytest.raises(sr.EpisodeError, match="lane 1"):
        writer.end()
    writer.end(envs=[False, False, True])
    steps = buffer.read()
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize("later", ["", "5 6 7"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_recording_gets_the_end_of_a_step_that_it_has_already(later, restarts, tmp_path):
    buffer, writer = filled("0 1 2")
    recorder = sr.Recorder(buffer, tmp_path, every_seconds=0.01)
    while recorder.steps < 2:
        time.sleep(0.005)
    if restarts:
        recorder.close()
    writer.end(terminated=True)
    if later:
        write(writer, later)
    if restarts:
        recorder = sr.Recorder(buffer, tmp_path)
    recorder.close()
    assert_same(sr.load(tmp_path).read(), buffer.read())
    files = sorted(tmp_path.iterdir())
    sr.Recorder(buffer, tmp_path).close()
    assert sorted(tmp_path.iterdir()) == files


def test_an_abandoned_branch_of_a_recording_gets_no_end(tmp_path):
    buffer, writer = filled("0 1")
    buffer.save(tmp_path / "early.h5")
    go_on(writer, "2 3")
    sr.Recorder(buffer, tmp_path / "parts").close()
    restored = sr.create(None, buffer.schema, 100, restore=tmp_path / "early.h5")
    with sr.Recorder(restored, tmp_path / "parts"), restored.writer() as writer:
        write(writer, "8 9")
        writer.end(terminated=True)
    assert sr.load(tmp_path / "parts").read().terminated.tolist() == [0, 0, 0, 1]


def test_a_file_on_a_disk_has_it(tmp_path):
    buffer, writer = filled("0 1 2", name=tmp_path / "ring")
    buffer.flush()
    writer.end()
    writer.close()
    assert sr.attach(shutil.copy(tmp_path / "ring", tmp_path / "copy")).read().truncated[-1]


def test_a_racing_draw_has_a_discount_that_fits_its_flag():
    buffer, writer = filled("0 1T")
    sampler = buffer.sampler(sr.Transitions(gamma=0.5), newest=1)
    began = time.perf_counter()
    sampler.sample(30_000)
    for delay in np.linspace(0, time.perf_counter() - began, 16):
        write(writer, "0 1")
        timer = threading.Timer(delay, lambda: writer.end(terminated=True))
        timer.start()
        batch = sampler.sample(30_000)
        timer.join()
        assert np.array_equal(batch.terminated, batch.discount == 0)


def test_batches_that_were_drawn_ahead_show_it():
    buffer, writer = filled("0 1")
    batches = buffer.sampler().batches(1, prefetch=4)
    for _ in range(20):
        assert not next(batches).terminated.any()
    writer.end(terminated=True)
    assert all(next(batches).terminated.all() for _ in range(8))


def test_a_rate_limit_can_hold_back_only_the_learner():
    buffer, writer = filled("0 1", capacity=1000)
    limit = sr.RateLimit(2, 10, writers_wait=False)
    sampler = buffer.sampler(rate_limit=limit)
    sampler.sample(10)
    with pytest.raises(sr.NotEnoughData, match="rate limit"):
        sampler.sample(1)
    go_on(writer, "1 " * 500)
    # A shortage of items must not cancel what the learner is owed.
    with pytest.raises(sr.NotEnoughData):
        sr.mix([sampler, filled()[0].sampler()], [1, 1]).sample(2)
    assert sum(len(sampler.sample(10)) for _ in range(100)) == 1000
    with pytest.raises(sr.NotEnoughData, match="rate limit"):
        sampler.sample(1)
    with pytest.raises(sr.SchemaError, match="same limit"):
        buffer.sampler(rate_limit=sr.RateLimit(2, 10)).sample(1)
