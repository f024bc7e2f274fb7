"""Real processes share a buffer, and any of them may be killed."""

import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import stepring as sr
from notation import every, filled, go_on, pairs, scalar_schema, table, write

WIDTH = 700
STAMPED_TABLE = sr.Schema.table({"x": sr.Field((WIDTH,), "int64")})
STAMPED_STEPS = sr.Schema(
    sr.Field((WIDTH,), "int64", stack=2),
    sr.Field((), "int64"),
    extras={"latent": sr.Field((WIDTH,), "int64", mutable=True)},
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def rounds(seconds, least=30):
    """Enough repeats for a race to show, however slow the machine is."""
    deadline = time.monotonic() + seconds
    return itertools.takewhile(
        lambda n: n < least or time.monotonic() < deadline, itertools.count()
    )


@pytest.mark.parametrize("ending", ["", "buffer.close()"])
def test_a_program_that_exits_leaves_the_buffer_to_the_next(ending):
    table(1, name="kept").close()
    code = f"import stepring as sr; buffer = sr.attach('kept'); print(buffer.sample(1).x); {ending}"
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr) == (0, "[0]\n", "")


def test_a_program_can_exit_in_the_middle_of_prefetching():
    table(3, name="kept").close()
    code = """
import stepring as sr
busy = sr.attach("kept").sampler().batches(50_000, prefetch=2)
starved = sr.attach("kept").sampler(order=sr.Fifo()).batches(2, prefetch=2)
next(busy), next(starved)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def write_an_episode(buffer):
    write(buffer.writer(), "0 1 2T")


@pytest.mark.parametrize("name", [None, "named"])
def test_a_buffer_can_be_passed_to_forked_and_spawned_children(name):
    buffer = sr.create(name, scalar_schema(), 100, lanes=2)
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=write_an_episode, args=[buffer])
        child.start()
        child.join()
    assert pairs(buffer.read()) == [(0, 1), (1, 2)] * 2
    assert len(buffer) == 4


def stamp_rows(ready, buffer, stop=None):
    writer, row = buffer.writer(), np.zeros(WIDTH, np.int64)
    writer.add({"x": row})
    ready()
    while not (stop and stop.is_set()):
        row += 1
        writer.add({"x": row})


def assert_whole(rows):
    assert (rows == rows[..., :1]).all()


def test_no_row_is_torn(processes):
    buffer = sr.create(None, STAMPED_TABLE, 8)
    processes.start_and_wait(stamp_rows, buffer)
    uniform, prioritized = buffer.sampler(), buffer.sampler(order=sr.Prioritized())
    queue, newest = buffer.sampler(order=sr.Fifo(partial=True)), -1
    for _ in rounds(0.7):
        for batch in (uniform.sample(16), prioritized.sample(16), buffer.read()):
            assert_whole(batch.x)
            assert len(set(batch.id - batch.x[:, 0])) == 1
        queued = queue.sample(4, timeout=30).x
        assert_whole(queued)
        assert (np.diff([newest, *queued[:, 0]]) > 0).all()
        newest = queued[-1, 0]
    assert newest > 100


def test_no_prefetched_row_is_torn_by_a_thread_of_the_same_process():
    buffer, stop = sr.create(None, STAMPED_TABLE, 8), threading.Event()
    writing = threading.Thread(target=stamp_rows, args=(lambda: None, buffer, stop))
    writing.start()
    try:
        for _, batch in zip(rounds(0.4), buffer.sampler().batches(4, prefetch=2), strict=False):
            assert_whole(batch.x)
    finally:
        stop.set()
        writing.join()
    assert batch.x.max() > 100


def test_leased_rows_stand_still_while_the_writer_waits(processes):
    buffer = sr.create(None, STAMPED_TABLE, 8)
    processes.start_and_wait(stamp_rows, buffer)
    sampler = buffer.sampler()
    for _ in range(20):
        with sampler.lease(4) as lease:
            views = [item.x for item in lease]
            copies = np.array(views)
            time.sleep(0.005)
            assert_whole(copies)
            assert np.array_equal(views, copies)
        buffer.wait_for(buffer.steps_written + 100, timeout=30)


def stamp_steps(ready, buffer):
    """A frame is 100 times a number that is new for each episode, plus its step."""
    writer, rng = buffer.writer(), random.Random()
    for episode in itertools.count(os.getpid() * 10**7):
        stamp, length = episode * 100, rng.randint(1, 9)
        writer.reset(np.full(WIDTH, stamp))
        for t in range(1, length + 1):
            writer.step(stamp + t, np.full(WIDTH, stamp + t), t, t == length, False)
        ready, _ = lambda: None, ready()


def rewrite_latents(ready, buffer):
    sampler = buffer.sampler(order=sr.Prioritized(), fields=["action"])
    for count in itertools.count():
        batch = sampler.sample(4, timeout=None)
        latent = batch.action * 100 + count % 100
        buffer.update(batch.id, {"latent": np.repeat(latent[:, None], WIDTH, axis=1)})
        sampler.update_priorities(batch.id, 1 + latent % 7)
        with sampler.lease(2, timeout=None):
            ready, _ = lambda: None, ready()


def assert_stamps(steps):
    for frames in (steps.obs, steps.next_obs, steps.latent):
        assert_whole(frames)
    older, now, following = steps.obs[:, 0, 0], steps.obs[:, 1, 0], steps.next_obs[:, 1, 0]
    assert (older == now - (now % 100 > 0)).all()
    assert (steps.next_obs[:, 0, 0] == now).all()
    assert (following == now + 1).all() and (steps.action == following).all()
    assert (steps.reward == following % 100).all()
    latent = steps.latent[:, 0]
    assert ((latent == 0) | (latent // 100 == steps.action)).all()


PER_ITEM = ("weight", "probability")


def check_every_unit(buffer, samplers):
    assert_stamps(buffer.read())
    for sampler in samplers:
        batch = sampler.sample(6, timeout=30)
        if "mask" in batch:
            assert (np.diff(batch.action)[batch.mask[:, 1:] & batch.mask[:, :-1]] == 1).all()
        steps = sr.Batch({key: value for key, value in batch.items() if key not in PER_ITEM})
        assert_stamps(steps[batch.mask] if "mask" in batch else steps)


def every_unit(buffer):
    units = [sr.Transitions(), sr.Sequences(3, burn_in=1, pad=True), sr.Episodes()]
    return [buffer.sampler(u, order) for u in units for order in (sr.Uniform(), sr.Prioritized())]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_items_stay_true_under_collectors_and_an_updater(processes):
    buffer = sr.create(None, STAMPED_STEPS, 48, lanes=2)
    workers = [
        processes.start_and_wait(work, buffer)
        for work in (stamp_steps, stamp_steps, rewrite_latents)
    ]
    samplers = every_unit(buffer)
    for _ in rounds(0.8):
        check_every_unit(buffer, samplers)
    assert all(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("processes", ["fork"], indirect=True)
def test_processes_killed_at_random_leave_nothing_to_repair(processes):
    buffer, rng = sr.create(None, STAMPED_STEPS, 24), random.Random(0)
    samplers = every_unit(buffer)
    for _ in rounds(1, least=15):
        workers = [processes.start_and_wait(w, buffer) for w in (stamp_steps, rewrite_latents)]
        for worker in rng.sample(workers, 2):
            time.sleep(rng.random() / 200)
            processes.kill(worker)
            assert worker.exitcode == -signal.SIGKILL
        assert len(buffer) == len(buffer.read())
        check_every_unit(buffer, samplers)


def write_and_hang(ready, buffer):
    writer = buffer.writer()
    write(writer, "0 1 2")
    ready()
    time.sleep(600)


def test_a_killed_collector_loses_no_step_and_frees_its_lane(processes):
    buffer = sr.create(None, scalar_schema(), 100)
    collector = processes.start_and_wait(write_and_hang, buffer)
    assert buffer.stats()["lanes"][0]["writer_pid"] == collector.pid
    with pytest.raises(sr.NoFreeLane):
        buffer.writer(0, timeout=0)
    processes.kill(collector)
    assert (len(buffer), buffer.stats()["lanes"][0]["writer_pid"]) == (2, None)
    successor = buffer.writer(0, timeout=0)
    assert pairs(every(buffer, sr.Transitions(3, 0.5))) == [(0, 2), (1, 2)]
    with pytest.raises(sr.EpisodeError):
        go_on(successor, "3")


def lease_and_hang(ready, buffer):
    with buffer.sampler().lease(8):
        ready()
        time.sleep(600)


def test_a_writer_waits_for_a_live_reader_but_not_for_a_dead_one(processes):
    buffer = table(8, capacity=8)
    reader = processes.start_and_wait(lease_and_hang, buffer)
    with buffer.writer(timeout=0.05) as writer, pytest.raises(sr.Timeout):
        for x in range(10_000):
            writer.add({"x": x})
    processes.kill(reader)
    buffer.writer(timeout=30).extend({"x": range(10_000)})
    assert buffer.read().x.tolist() == list(range(9992, 10_000))


def use_inherited(ready, writer):
    with pytest.raises(sr.Error, match="fork"):
        go_on(writer, "9")
    writer.close()
    ready()
    time.sleep(600)


@pytest.mark.parametrize("processes", ["fork"], indirect=True)
def test_a_forked_child_neither_uses_nor_holds_its_parents_lane(processes):
    buffer, writer = filled("0 1")
    processes.start_and_wait(use_inherited, writer)
    with pytest.raises(sr.NoFreeLane):
        buffer.writer(timeout=0)
    go_on(writer, "2")
    assert every(buffer, sr.Sequences(2)).obs.tolist() == [[0, 1]]
    writer.close()
    assert buffer.writer(timeout=0).lane == 0


def send_draws(queue, buffer, sampler):
    queue.put([tuple(buffer.sample(20).x), tuple(sampler.sample(20).x)])


@pytest.mark.parametrize("processes", ["fork"], indirect=True)
@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized()])
def test_forked_samplers_without_a_seed_do_not_repeat_each_other(processes, order):
    buffer, queue = table(100), processes.context.SimpleQueue()
    sampler = buffer.sampler(order=order)
    send_draws(queue, buffer, sampler)
    processes.join(*(processes.start(send_draws, queue, buffer, sampler) for _ in range(2)))
    send_draws(queue, buffer, sampler)
    assert len({draw for _ in range(4) for draw in queue.get()}) == 8


def favour_row_three(buffer):
    steps = buffer.read()
    buffer.update_priorities(steps.id, np.where(steps.x == 3, 1e6, 0))


def test_priorities_set_by_another_process_count_in_the_next_draw(processes):
    buffer = table(10)
    sampler = buffer.sampler(order=sr.Prioritized(alpha=1), seed=0)
    sampler.sample(1)
    processes.join(processes.start(favour_row_three, buffer))
    assert set(sampler.sample(50).x) == {3}


def create_and_add(barrier, x):
    barrier.wait()
    buffer = sr.create("raced", table().schema, 40, lanes=4, exist_ok=True)
    buffer.writer().add({"x": x})


def test_processes_that_race_to_create_share_one_buffer(processes):
    barrier = processes.context.Barrier(3)
    processes.join(*[processes.start(create_and_add, barrier, x) for x in range(3)])
    assert sorted(sr.attach("raced").read().x) == [0, 1, 2]


WAITS = {
    "sr.attach('empty').sampler().sample(1, timeout=None)": "empty",
    "next(sr.attach('empty').sampler().batches(1, prefetch=1))": "empty",
    "sr.attach('empty').wait_for(12345)": "12345",
    "sr.attach('empty').writer()": "lane",
    "sr.attach('absent', timeout=None)": "absent",
}


def test_an_endless_wait_says_what_it_waits_for_and_ends_on_ctrl_c():
    _writer = table(name="empty").writer()
    # A shell may have started these tests with SIGINT ignored.
    setup = (
        "import signal, stepring as sr; signal.signal(signal.SIGINT, signal.default_int_handler)"
    )
    waiting = [
        subprocess.Popen(
            [sys.executable, "-c", f"{setup}; {wait}"], stderr=subprocess.PIPE, text=True
        )
        for wait in WAITS
    ]
    try:
        for program, subject in zip(waiting, WAITS.values(), strict=True):
            warning = program.stderr.readline()
            assert "UserWarning" in warning and subject in warning
            program.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in program.communicate(timeout=30)[1]
    finally:
        for program in waiting:
            program.kill()
            program.wait()
