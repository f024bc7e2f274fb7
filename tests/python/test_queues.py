"""A queue loses nothing, gives each item to one consumer, and lets nobody wait for ever."""

import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stepring as sr
from programs import running
from stamping import reboot

ROWS = sr.Schema.table({"x": sr.Field((), "int64")})
TOKENS = sr.Schema.table({"tokens": sr.Field((None,), "int32", max_length=1000)})
STEPS = sr.Schema(sr.Field((), "int64"), sr.Field((), "int64"))
ANY = sr.Fifo(partial=True)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def filled(count, capacity=8, name=None, lanes=1):
    """A queue of the rows 0 to `count`, and its writer, which never waits."""
    queue = sr.create(name, ROWS, capacity, lanes, queue=True)
    writer = queue.writer(0, timeout=0)
    writer.extend({"x": np.arange(count)})
    return queue, writer


def take(queue, n=1000):
    try:
        return queue.sampler(order=ANY).sample(n).x.tolist()
    except sr.NotEnoughData:
        return []


def play(writer, first, steps, terminated=True):
    writer.reset(first)
    for at in range(first, first + steps):
        writer.step(at, at + 1, 0.0, terminated and at == first + steps - 1, False)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_the_position_is_the_buffers_and_other_orders_only_look():
    queue, _ = filled(8)
    one, other = queue.sampler(order=sr.Fifo()), queue.sampler(order=sr.Fifo())
    assert len(queue.sample(20)) == 20 and len(queue.sampler(order=sr.Epochs()).sample(8)) == 8
    assert one.sample(2).x.tolist() == [0, 1]
    state = one.state_dict()
    with other.lease(3) as lease:
        assert [item.x for item in lease] == [2, 3, 4]
    with pytest.raises(sr.NotEnoughData):
        one.sample(4)
    with pytest.raises(sr.SchemaError):
        one.sample(2, out={"x": np.zeros(3, "int64")})
    one.load_state_dict(state)
    assert len(one.sample(0)) == 0 and one.sample(1).x.tolist() == [5]
    assert take(queue) == [6, 7] and (one.missed, one.passed_over) == (0, 0)


def test_a_call_that_times_out_writes_nothing_and_one_that_cannot_fit_is_refused():
    queue, writer = filled(6)
    with pytest.raises(sr.Timeout, match="no Fifo sampler has taken"):
        writer.extend({"x": [6, 7, 8]})
    with pytest.raises(sr.SchemaError, match="could never fit"):
        writer.extend({"x": np.arange(9)})
    assert queue.steps_written == 6 and take(queue, 1) == [0]
    writer.extend({"x": [6, 7, 8]})
    assert take(queue) == [*range(1, 9)]


def test_a_lease_holds_up_a_long_call_before_its_first_row():
    queue, writer = filled(500, 500)
    with queue.sampler(order=sr.Fifo()).lease(500) as lease:
        with pytest.raises(sr.Timeout, match="lease"):
            writer.extend({"x": np.arange(500, 1000)})
        assert queue.steps_written == 500 and lease[0].x == 0
    writer.extend({"x": np.arange(500, 1000)})
    assert take(queue) == [*range(500, 1000)]


def test_a_vector_step_that_times_out_cuts_no_episode():
    unit = sr.Sequences(3, stride=3, pad=False)
    queue = sr.create(None, STEPS, 2 * 8, 2, queue=unit)
    writer = queue.vector_writer(2, autoreset="next_step", timeout=0)
    sampler, no, taken = queue.sampler(unit, sr.Fifo()), np.zeros(2, bool), []
    writer.reset([0, 0])
    for at in range(30):
        step = [at, at], [at + 1, at + 1], [0.0, 0.0], no, no
        try:
            writer.step(*step)
        except sr.Timeout:
            assert queue.steps_written == 2 * at
            taken += sampler.sample(100).action.tolist()
            writer.step(*step)
    taken += queue.sampler(unit, ANY).sample(100).action.tolist()
    assert sorted(taken) == sorted(2 * np.arange(30).reshape(10, 3).tolist())


def test_an_episode_fits_up_to_the_last_row_of_its_lane():
    queue = sr.create(None, STEPS, 6, queue=sr.Episodes())
    writer, sampler = queue.writer(timeout=0), queue.sampler(sr.Episodes(), sr.Fifo())
    for first in (0, 10):
        play(writer, first, 5)
        assert sampler.sample(1).action.tolist() == [[*range(first, first + 5)]]
    with pytest.raises(sr.SchemaError, match="could never fit"):
        play(writer, 20, 6)
    with pytest.raises(sr.Timeout):
        play(writer, 30, 2)
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(1)
    assert sampler.passed_over == queue.stats()["queue"]["passed_over"] == 5
    play(writer, 30, 2)
    assert sampler.sample(1).action.tolist() == [[30, 31]]


def test_stale_rows_are_passed_over_by_a_draw_that_fails():
    schema = sr.Schema.table({"x": sr.Field((), "int64"), "policy_version": sr.Field((), "int64")})
    queue = sr.create(None, schema, 4, queue=True)
    writer, sampler = queue.writer(timeout=0), queue.sampler(order=sr.Fifo(), max_staleness=1)
    sampler.policy_version = 5
    writer.extend({"x": np.arange(4), "policy_version": [0] * 4})
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(1)
    writer.extend({"x": np.arange(4, 8), "policy_version": [5] * 4})
    assert sampler.sample(4).x.tolist() == [4, 5, 6, 7] and sampler.passed_over == 4


def test_an_episode_that_is_ended_later_or_added_whole_is_an_item():
    queue = sr.create(None, STEPS, 6, queue=sr.Episodes())
    writer, sampler = queue.writer(timeout=0), queue.sampler(sr.Episodes(), sr.Fifo())
    play(writer, 0, 3, terminated=False)
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(1)
    writer.end()
    episode = {"obs": [7, 8, 9], "action": [7, 8], "reward": [0.0, 0.0]}
    with pytest.raises(sr.Timeout):
        writer.add_episode(episode)
    assert sampler.sample(1).action.tolist() == [[0, 1, 2]]
    writer.add_episode(episode)
    assert sampler.sample(1).action.tolist() == [[7, 8]]


def test_disabled_rows_are_passed_over_for_good():
    queue, writer = filled(8)
    sampler = queue.sampler(order=sr.Fifo())
    ids = queue.read().id
    queue.disable(ids[[0, 1, 3]])
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(6)
    writer.extend({"x": [8, 9]})
    assert sampler.sample(2).x.tolist() == [2, 4] and sampler.passed_over == 3
    queue.enable(ids)
    assert take(queue) == [5, 6, 7, 8, 9]


def test_clearing_makes_room():
    queue, writer = filled(8)
    queue.clear()
    writer.extend({"x": np.arange(8, 16)})
    assert take(queue) == [*range(8, 16)] and queue.stats()["queue"]["passed_over"] == 0


def test_a_batch_is_short_only_if_every_live_writer_waits():
    queue, first = filled(4, lanes=2)
    sampler, second = queue.sampler(order=sr.Fifo()), queue.writer(1)
    with pytest.raises(sr.Timeout):
        first.add({"x": 4})
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(6)
    second.close()
    assert len(sampler.sample(100, timeout=60)) == 4
    first.add({"x": 4})
    first.close()
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(2)


@pytest.mark.parametrize("rare_rows", [0, 1])
def test_a_thread_that_waits_in_one_writer_cannot_use_its_other(rare_rows):
    queue = sr.create(None, ROWS, 8, 2, queue=True)

    def produce():
        rare, busy = queue.writer(timeout=60), queue.writer(timeout=60)
        for x, writer in enumerate(rare_rows * [rare] + 5 * [busy]):
            writer.add({"x": x})

    with ThreadPoolExecutor() as pool:
        produced = pool.submit(produce)
        assert len(queue.sampler(order=sr.Fifo()).sample(8, timeout=60)) == 4 + rare_rows
        produced.result()


def test_a_mix_that_fills_up_is_short_while_the_queues_writers_wait():
    (queue, writer), ring = filled(8), sr.create(None, ROWS, 8)
    with pytest.raises(sr.Timeout):
        writer.add({"x": 8})
    mix = sr.mix([queue.sampler(order=sr.Fifo()), ring.sampler()], [1, 1], fill_up=True)
    assert sorted(mix.sample(16).x) == list(range(8))


def test_a_writer_that_waits_for_a_lease_makes_the_next_batch_short():
    queue = sr.create(None, ROWS, 1024, queue=True)
    sampler = queue.sampler(order=sr.Fifo())

    def produce():
        with queue.writer(timeout=60) as writer:
            for x in range(1200):
                writer.add({"x": x})

    with ThreadPoolExecutor() as pool:
        produced = pool.submit(produce)
        with sampler.lease(800, timeout=60):
            short = sampler.sample(800, timeout=60).x.tolist()
        produced.result()
    assert short + take(queue) == list(range(800, 1200))


def test_a_mix_takes_from_a_queue_only_when_it_succeeds():
    (queue, writer), ring = filled(8), sr.create(None, ROWS, 8)
    mix = sr.mix([queue.sampler(order=sr.Fifo()), ring.sampler()], [1, 1])
    with pytest.raises(sr.NotEnoughData):
        mix.sample(4)
    ring.writer().add({"x": -1})
    assert sorted(mix.sample(4).x) == [-1, -1, 0, 1]
    with pytest.raises(sr.Timeout):
        writer.extend({"x": np.arange(8)})
    assert sorted(set(mix.sample(100).x)) == [-1, *range(2, 8)] and take(queue) == []
    with pytest.raises(sr.SchemaError, match="prefetch"):
        mix.batches(4, prefetch=1)
    with pytest.raises(sr.SchemaError, match="two queues"):
        sr.mix([queue.sampler(order=sr.Fifo()), filled(1)[0].sampler(order=sr.Fifo())])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lanes": [0]}, "lanes"),
        ({"episodes": [0]}, "episodes"),
        ({"newest": 2}, "newest"),
        ({"skip_newest": 1}, "skip_newest"),
        ({"rate_limit": sr.RateLimit(1, 10)}, "rate_limit"),
        ({"unit": sr.Sequences(2)}, r"queue of Transitions\(\).*another unit"),
    ],
)
def test_what_would_make_consumers_disagree_is_refused(options, cause):
    with pytest.raises(sr.SchemaError, match=cause):
        filled(1)[0].sampler(order=sr.Fifo(), **options)


def test_prefetching_is_refused_only_where_it_would_take():
    queue, _ = filled(8)
    with pytest.raises(sr.SchemaError, match="prefetch"):
        queue.sampler(order=sr.Fifo()).batches(1, prefetch=2)
    assert len(next(queue.sampler().batches(3, prefetch=2))) == 3


@pytest.mark.parametrize(
    ("schema", "unit", "cause"),
    [
        (STEPS, "yes", "queue must be"),
        (STEPS, sr.Episodes, "queue must be"),
        (STEPS, sr.Fifo(), "must be"),
        (STEPS, sr.Transitions(3, 0.9), "n_step"),
        (STEPS, sr.Sequences(0), "length is 0"),
        (STEPS, sr.Sequences(6, burn_in=2), "could never fit"),
        (STEPS, sr.Sequences(2**62, pad=True), "could never fit"),
        (ROWS, sr.Episodes(), "no episodes"),
    ],
)
def test_a_unit_that_cannot_serve_makes_no_queue(schema, unit, cause):
    with pytest.raises(sr.SchemaError, match=cause):
        sr.create("refused", schema, 8, queue=unit)
    assert sr.list_buffers() == []


def test_whoever_attaches_learns_the_unit():
    unit = sr.Sequences(3, stride=3, pad=True, first_only=("action",))
    queue = sr.create("run", STEPS, 8, queue=unit)
    assert sr.attach("run").queue == queue.queue == unit
    assert sr.create("run", STEPS, 8, queue=unit, exist_ok=True).queue == unit
    for other in (None, True, sr.Sequences(3)):
        with pytest.raises(sr.AlreadyExists, match=r"its queue is Sequences\(3, stride=3"):
            sr.create("run", STEPS, 8, queue=other, exist_ok=True)
    assert sr.create(None, STEPS, 8, queue=False).queue is None


def test_under_max_bytes_a_writer_waits_for_bytes():
    fixed = sr.create(None, TOKENS, 1000, queue=True).nbytes
    queue = sr.create(None, TOKENS, 1000, queue=True, max_bytes=fixed + 50_000)
    writer, sampler = queue.writer(timeout=0), queue.sampler(order=sr.Fifo())
    with pytest.raises(sr.SchemaError, match=r"could never fit.*max_bytes"):
        writer.extend({"tokens": [np.zeros(1000, "int32")] * 13})
    rows, taken = [np.full(500 + at * 37 % 500, at, "int32") for at in range(200)], []
    for first in range(0, 200, 5):
        while queue.steps_written == first:
            try:
                writer.extend({"tokens": rows[first : first + 5]})
            except sr.Timeout:
                assert queue.steps_written == first
                taken += sampler.sample(2).tokens
    assert len(taken) > 150
    taken += queue.sampler(order=ANY).sample(200).tokens
    assert [row.tolist() for row in taken] == [row.tolist() for row in rows]


def test_a_heap_reuses_the_bytes_of_taken_rows_rather_than_grow():
    queue = sr.create(None, TOKENS, 100_000, queue=True)
    empty, writer, sampler = queue.nbytes, queue.writer(), queue.sampler(order=sr.Fifo())
    for at in range(50):
        writer.extend({"tokens": np.full((100, 1000), at, "int32")})
        assert (sampler.sample(100).tokens.values == at).all()
    assert queue.nbytes - empty < 5e6


def test_a_restore_hands_out_again_what_was_taken_since(tmp_path):
    (queue, _), path = filled(8), tmp_path / "queue.h5"
    take(queue, 3)
    queue.save(path)
    take(queue)
    for options in ({}, {"capacity": 100}, {"capacity": 6}):
        assert take(sr.load(path, **options)) == [3, 4, 5, 6, 7]
    assert take(sr.create(None, ROWS, 5, queue=True, restore=path)) == [3, 4, 5, 6, 7]
    assert take(sr.create(None, ROWS, 8, restore=path)) == [*range(8)]
    with pytest.raises(sr.NoSpace, match="not taken"):
        sr.create(None, ROWS, 4, queue=True, restore=path)
    with pytest.raises(sr.SchemaError, match="lanes"):
        sr.create(None, ROWS, 16, 2, queue=True, restore=path)
    with pytest.raises(sr.SchemaError, match="position means nothing"):
        sr.create(None, ROWS, 8, queue=sr.Sequences(2), restore=path)


def test_the_steps_of_another_file_are_all_still_to_take(tmp_path):
    ring = sr.create(None, ROWS, 8)
    ring.writer().extend({"x": np.arange(6)})
    ring.save(tmp_path / "ring.h5")
    restored = sr.create(None, ROWS, 8, 2, queue=True, restore=tmp_path / "ring.h5")
    appended = sr.create(None, ROWS, 8, queue=True)
    appended.load(tmp_path / "ring.h5")
    assert sorted(take(restored)) == take(appended) == [*range(6)]


def test_a_recording_keeps_the_position(tmp_path):
    queue, writer = filled(0, 100)
    with sr.Recorder(queue, tmp_path):
        writer.extend({"x": np.arange(10)})
    with sr.Recorder(queue, tmp_path):
        take(queue, 4)
    loaded = sr.load(tmp_path)
    assert len(loaded) == 10 and take(loaded) == [*range(4, 10)]


@pytest.mark.filterwarnings("ignore:.*was not closed in order")
@pytest.mark.parametrize(
    ("taken", "is_torn", "left"), [(4, False, [4, 5]), (9, False, []), (4, True, [2, 3, 4, 5])]
)
def test_a_reboot_keeps_the_position_within_the_rows_that_it_leaves(tmp_path, taken, is_torn, left):
    if subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("the temporary folder is not on a disk")
    queue, writer = filled(6, 16, tmp_path / "queue")
    take(queue, 2)
    queue.flush()
    writer.extend({"x": np.arange(6, 12)})
    take(queue, taken - 2)
    copy = shutil.copy(tmp_path / "queue", tmp_path / "crashed")
    reboot(copy)
    if is_torn:
        # The disk has a later position than the vector that this names.
        np.memmap(copy, "uint64", "r+", offset=256 + 576, shape=1)[0] += 512
    crashed = sr.attach(copy)
    crashed.writer().add({"x": 100})
    assert take(crashed) == [*left, 100]


def produce(queue, first, count):
    with queue.writer() as writer:
        for x in range(first, first + count):
            writer.add({"tokens": np.full(1 + x % 700, x, "int32")})


def consume(queue, results, size, leases):
    sampler, writer = queue.sampler(order=ANY), results.writer()
    while True:
        if leases:
            with sampler.lease(size, timeout=None) as lease:
                rows = [item.tokens.copy() for item in lease]
        else:
            rows = list(sampler.sample(size, timeout=None).tokens)
        assert all(len(row) == 1 + row[0] % 700 and (row == row[0]).all() for row in rows)
        writer.extend({"x": [row[0] for row in rows]})


def test_processes_share_the_rows_among_them(processes):
    queue, results = sr.create(None, TOKENS, 32, 2, queue=True), sr.create(None, ROWS, 9000, 3)
    for size, leases in [(1, False), (7, True), (50, False)]:
        processes.start(consume, queue, results, size, leases)
    processes.join(*[processes.start(produce, queue, first, 1500) for first in (0, 1500)])
    results.wait_for(3000, timeout=60)
    assert sorted(results.read().x) == [*range(3000)]


def leave_an_episode_open(ready, queue):
    writer = queue.writer()
    play(writer, 0, 3, terminated=False)
    ready()
    time.sleep(100)


def test_a_dead_writers_episode_is_passed_over(processes):
    queue = sr.create(None, STEPS, 8, queue=sr.Episodes())
    processes.kill(processes.start_and_wait(leave_an_episode_open, queue))
    sampler = queue.sampler(sr.Episodes(), sr.Fifo())
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(1)
    assert sampler.passed_over == 3 and queue.stats()["queue"]["depth"] == 0


def own_a_full_queue(ready):
    queue = sr.create("run", ROWS, 2, queue=True, owned=True)
    queue.writer().extend({"x": [0, 1]})
    ready()
    time.sleep(100)


def test_a_waiting_producer_learns_that_the_queues_owner_is_gone(processes):
    owner, queue = processes.start_and_wait(own_a_full_queue), sr.attach("run")
    with ThreadPoolExecutor() as pool:
        added = pool.submit(queue.writer(timeout=60).add, {"x": 2})
        until(lambda: queue.stats()["queue"]["waiting_lanes"])
        processes.kill(owner)
        with pytest.raises(sr.Closed):
            added.result()


def test_a_waiting_producer_says_why_and_stops_at_ctrl_c():
    queue, writer = filled(8, name="run")
    writer.close()
    with running("sr.attach('run').writer().add({'x': 8})") as program:
        assert "still waiting after 10 s" in (warning := program.stderr.readline())
        assert "queue" in warning and "no Fifo sampler has taken" in warning
        program.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in program.communicate(timeout=60)[1]
    assert take(queue) == [*range(8)]


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "stepring", *arguments], text=True)


def test_stat_and_top_show_the_depth_and_who_waits():
    queue, writer = filled(8, name="run")
    take(queue, 3)
    assert "5 steps queued, 0 passed over; nobody waits" in command("stat", "run")
    with pytest.raises(sr.Timeout):
        writer.extend({"x": np.arange(4)})
    assert "writers wait for room in 1 lane" in command("stat", "run")
    top = command("top", "--once")
    assert "5 steps queued" in top and "waits for room" in top
    take(queue)
    with ThreadPoolExecutor() as pool:
        drawn = pool.submit(queue.sampler(order=sr.Fifo()).sample, 1, timeout=60)
        until(lambda: queue.stats()["queue"]["sampler_waits"])
        assert "a sampler waits for items" in command("stat", "run")
        writer.add({"x": 8})
        drawn.result()
    shown = json.loads(command("stat", "run", "--json"))["queue"]
    assert (shown["depth"], shown["sampler_waits"], shown["waiting_lanes"]) == (0, False, [])


@pytest.mark.parametrize("is_queue", [False, True])
def test_a_writer_rings_only_for_a_sampler_that_waits(shared_dir, is_queue):
    buffer = sr.create("run", ROWS, 100, queue=is_queue)
    bell = np.memmap(shared_dir / "stepring.run", "uint32", "r", offset=256 + 640, shape=1)
    writer, sampler = buffer.writer(), buffer.sampler(order=sr.Fifo())
    for x in range(5):
        writer.add({"x": x})
        sampler.sample(1, timeout=None)
    assert bell[0] == 0
    with ThreadPoolExecutor() as pool:
        drawn = pool.submit(sampler.sample, 1, timeout=60)
        until(lambda: bell[0] == 1)
        writer.add({"x": 5})
        assert drawn.result().x == 5 and bell[0] >= 2


@pytest.mark.parametrize("is_queue", [True, False])
@pytest.mark.parametrize("stride", range(1, 8))
def test_sequences_across_closing_rows_have_every_step_or_are_refused(stride, is_queue):
    unit = sr.Sequences(7, stride=stride, cross_episodes=True, closing_rows="dreamer")
    schema = sr.Schema(sr.Field((), "int64"), sr.Field((), "int64"))
    options = {"queue": unit} if is_queue else {}
    if stride > 4:
        with pytest.raises(sr.SchemaError, match=r"would lose steps.*stride of 4 or less"):
            sr.create(None, schema, 200, **options).sampler(unit, sr.Fifo())
        return
    queue = sr.create(None, schema, 200, **options)
    with queue.writer() as writer:
        ids = [writer.reset(0) or writer.step(0, 1, 0.0, True, False) for _ in range(50)]
    drawn = queue.sampler(unit, sr.Fifo(partial=True)).sample(100).id
    assert set(ids[:-4]) <= set(drawn.ravel())
