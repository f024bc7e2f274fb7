"""Forks, threads, exits and removals at awkward moments."""

import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stepring as sr
from notation import go_on, pairs, scalar_schema, table, write
from programs import run, running

BUSY = """
mutable = sr.Field((), "int64", mutable=True)
buffer = sr.create("busy", sr.Schema.table({"x": sr.Field((64,), "int64"), "y": mutable}), 300, 3)
row = lambda x: {"x": np.full(64, x), "y": x}
for lane in range(3):
    buffer.writer(lane).add(row(0))
sampler = buffer.sampler(order=sr.Prioritized())

def collect():
    with buffer.writer(0) as writer:
        for x in range(50):
            writer.add(row(x))

def learn():
    batch = sampler.sample(64)
    buffer.update(batch.id, {"y": batch.x[:, 0]})
    sampler.update_priorities(batch.id, np.ones(64))

def lease():
    with buffer.sampler().lease(4):
        sr.attach("busy").stats()

def for_ever(work):
    while True:
        work()

for work in (collect, learn, lease):
    threading.Thread(target=for_ever, args=[work], daemon=True).start()
batches = buffer.sampler().batches(64, prefetch=2)
next(batches)
"""


def test_a_child_forked_from_busy_threads_can_do_everything():
    forks = """
import warnings
warnings.filterwarnings("ignore", ".*fork.*")
sys.setswitchinterval(1e-4)
for _ in range(40):
    if os.fork() == 0:
        signal.alarm(60)
        with buffer.writer(1) as writer:
            for x in range(300):
                writer.add(row(x))
        batch = next(buffer.sampler(order=sr.Prioritized()).batches(64, prefetch=1))
        assert (batch.x == batch.y[:, None]).all()
        buffer.update(batch.id, {"y": batch.y})
        lease()
        try:
            learn()
        except sr.Error as error:
            assert "fork" in str(error), error
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    assert status == 0, status
print(len(next(batches)))
"""
    assert run(BUSY + forks) == ["64"]


def test_a_child_may_be_forked_while_another_thread_makes_its_first_calls():
    code = """
    import warnings
    warnings.filterwarnings("ignore", ".*fork.*")
    fields = {"x": sr.Field((), "int64", mutable=True), "word": sr.Field((), "S2")}
    buffer, children = sr.create(None, sr.Schema.table(fields), 900, lanes=30), []

    def calls():
        buffer.writer().extend([{"x": 1, "word": "a"}])
        batch = buffer.sampler(order=sr.Uniform(replace=np.True_)).sample(1)
        buffer.update(batch.id, {"x": batch.x})

    sys.setswitchinterval(1e-5)
    first = threading.Thread(target=calls)
    first.start()
    while first.is_alive() and len(children) < 25:
        children.append(os.fork())
        if children[-1] == 0:
            signal.alarm(60)
            calls()
            os._exit(0)
    print([status for child in children if (status := os.waitpid(child, 0)[1])])
    """
    assert run(code) == ["[]"]


def test_no_call_imports_a_module_whose_lock_a_fork_could_copy():
    code = """
    buffer = sr.create(None, scalar_schema({"word": sr.Field((), "S4")}), 40, lanes=2)
    before = set(sys.modules)
    writer = buffer.vector_writer(1, autoreset="same_step")
    writer.reset([0])
    writer.step([0], [5], [0], [True], [False], {"final_obs": [1]}, extras={"word": ["ab"]})
    buffer.writer().extend(list(buffer.read()))
    next(buffer.sampler(order=sr.Prioritized()).batches(2, prefetch=1)), buffer.stats()
    print(sorted(set(sys.modules) - before))
    """
    assert run(code) == ["[]"]


@pytest.mark.parametrize(
    "call",
    [
        "table(1).sample(type('Count', (), {'__index__': linger})())",
        "table(1).sample(type('Odd', (), {'__repr__': linger})())",
        "table().writer().add({'x': type('Lazy', (), {'__array__': linger})()})",
        "table().writer().extend(iter(linger, None))",
    ],
)
def test_an_interpreter_can_exit_while_a_thread_is_in_code_that_we_called(call):
    code = f"""
    entered = threading.Event()

    def linger(*arguments, sleep=time.sleep, **options):
        entered.set()
        while True:
            sleep(0.001)

    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep(0.1)

    sys.modules["slow to free"] = Slow()
    threading.Thread(target=lambda: {call}, daemon=True).start()
    print(entered.wait(60))
    """
    assert run(code) == ["True"]


class Gate:
    """A number that keeps its writer busy until it is opened."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __array__(self, dtype=None, copy=None):
        self.entered.set()
        self.opened.wait()
        return np.array(0)


def test_a_call_keeps_to_its_timeout_while_another_thread_has_the_writer():
    writer, gate = table().writer(timeout=0.01), Gate()
    with ThreadPoolExecutor() as pool:
        pool.submit(writer.add, {"x": gate})
        gate.entered.wait()
        try:
            with pytest.raises(sr.Timeout, match="another thread"):
                writer.add({"x": 1})
        finally:
            gate.opened.set()


def test_a_thread_that_waits_for_a_writer_comes_before_one_that_asks_again():
    buffer, gate = table(), Gate()
    writer = buffer.writer()

    def open_once_the_main_thread_waits(main=threading.get_ident()):  # noqa: B008
        while sys._current_frames()[main].f_code.co_name != "wait_in_line":
            time.sleep(0.001)
        time.sleep(0.05)
        gate.opened.set()

    def wait_in_line():
        writer.add({"x": 1})

    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: [writer.add({"x": x}) for x in (gate, 2)])
        gate.entered.wait()
        pool.submit(open_once_the_main_thread_waits)
        wait_in_line()
    assert buffer.read().x.tolist() == [0, 1, 2]


def test_a_wait_for_a_lane_that_only_this_thread_could_free_is_refused():
    code = """
    buffer = table()
    writer = buffer.writer()
    for lane in None, 0:
        try:
            buffer.writer(lane)
        except sr.Timeout as error:
            print("own writers" in str(error))
    closing = threading.Timer(0.05, writer.close)
    closing.start()
    garbage = [buffer.writer()]
    garbage.append(garbage)
    del garbage
    closing.join()
    print(buffer.writer().lane)
    """
    assert run(code) == ["True", "True", "0"]


def test_a_signal_ends_a_long_extend_between_two_rows():
    code = """
    buffer, rows = table(), np.arange(5_000_000)
    def stop(*_):
        if buffer.steps_written:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt
    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        buffer.writer().extend({"x": rows})
    except KeyboardInterrupt:
        print(buffer.read().x[-1] + 1 == buffer.steps_written < len(rows))
    """
    assert run(code) == ["True"]


@pytest.mark.parametrize("ending", ["", "sys.exit()", "if os.fork(): assert os.wait()[1] == 0"])
def test_an_interpreter_can_exit_with_everything_open(ending):
    everything = """
import warnings
warnings.filterwarnings("ignore", ".*fork.*")
writer, leased = buffer.writer(2), buffer.sampler(lanes=[2]).lease(2)
kept = leased.__enter__()[0].x
threading.Thread(target=buffer.wait_for, args=[10**15], daemon=True).start()
time.sleep(0.05)
"""
    run(BUSY + everything + ending)
    buffer = sr.attach("busy")
    for lane in range(3):
        buffer.writer(lane, timeout=0).extend({"x": np.ones((500, 64), int), "y": [1] * 500})
    assert len(buffer) == 300


def test_a_child_cannot_end_its_parents_lease():
    code = """
    buffer = table(8, capacity=8)
    with buffer.sampler().lease(50):
        if os.fork() == 0:
            sys.exit()
        os.wait()
        try:
            buffer.writer(timeout=0).extend({"x": range(1000)})
        except sr.Timeout as error:
            print("leased" in str(error))
    """
    assert run(code) == ["True"]


def test_an_orphan_holds_nothing_of_its_dead_parent():
    buffer = table(8, capacity=8, name="inherited")
    code = """
    buffer = sr.attach("inherited")
    writer, lease = buffer.writer(), buffer.sampler().lease(50).__enter__()
    if os.fork() == 0:
        print("forked")
        sys.stdin.readline()
        print(buffer.read().x.tolist())
    else:
        time.sleep(600)
    """
    with running(code) as parent:
        assert parent.stdout.readline() == "forked\n"
        parent.kill()
        parent.wait()
        buffer.writer(timeout=0).extend({"x": range(1000)})
        assert parent.communicate("\n") == (f"{list(range(992, 1000))}\n", "")


def test_a_dead_collector_that_nobody_has_reaped_frees_its_lane():
    buffer = table(name="unreaped")
    with running("writer = sr.attach('unreaped').writer(); print(); time.sleep(600)") as collector:
        collector.stdout.readline()
        collector.kill()
        assert buffer.writer(timeout=60).lane == 0
        os.kill(collector.pid, 0)


def test_a_buffer_that_is_removed_and_made_again_is_another_one():
    old = sr.create("again", scalar_schema(), 100)
    writer, sampler, handle = old.writer(), old.sampler(), pickle.dumps(old)
    write(writer, "0 1")
    sr.remove("again")
    new = sr.create("again", scalar_schema(), 100)
    write(new.writer(timeout=0), "7 8")
    go_on(writer, "2")
    assert set(pairs(sampler.sample(99))) == {(0, 1), (1, 2)}
    assert pairs(pickle.loads(handle).read()) == [(0, 1), (1, 2)]
    writer.close()
    old.close()
    assert pairs(sr.attach("again").read()) == [(7, 8)]


def test_threads_can_share_a_buffer_and_a_sampler():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((4096,), "int64")}), 400, lanes=2)
    queue, start = buffer.sampler(order=sr.Fifo()), threading.Barrier(5)

    def collect(lane):
        with buffer.writer(lane) as writer:
            start.wait()
            for x in range(lane, 384, 2):
                writer.add({"x": np.full(4096, x)})

    def drain():
        start.wait()
        return np.concatenate([queue.sample(16, timeout=60).x for _ in range(8)])

    with ThreadPoolExecutor(5) as pool:
        drains = [pool.submit(drain) for _ in range(3)]
        list(pool.map(collect, range(2)))
        rows = np.concatenate([it.result() for it in drains])
    assert (rows == rows[:, :1]).all()
    assert sorted(rows[:, 0]) == list(range(384))


def test_threads_that_share_a_writer_get_a_row_or_an_error():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((1 << 17,), "int64")}), 80)
    writer = buffer.writer()

    def add(x):
        try:
            writer.add({"x": np.full(1 << 17, x)})
        except sr.Error as error:
            assert "thread" in str(error)
            return None
        return x

    with ThreadPoolExecutor(4) as pool:
        written = [x for x in pool.map(add, range(80)) if x is not None]
    rows = buffer.read().x
    assert (rows == rows[:, :1]).all() and sorted(rows[:, 0]) == written


# Waits for data, lanes and names are in test_processes.py.
WAITS = {
    "for a lease": "buffer.writer(0).extend({'x': range(1000)})",
    "for a lease, in a vector writer": """
        writer = buffer.vector_writer(1, autoreset="disabled")
        while True:
            writer.add({"x": [0]})
    """,
    "for rows to lease": "table().sampler().lease(1, timeout=None).__enter__()",
    "for a mix": "sr.mix([table().sampler()], [1]).sample(1, timeout=None)",
    "for the samplers of a rate limit": "sr.attach('paced').writer(0).extend({'x': range(1000)})",
    "for the writers of a rate limit": """
        other = table(8)
        writer = other.writer()
        list(other.sampler(rate_limit=sr.RateLimit(1, 4)).batches(4))
    """,
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait):
    buffer, paced = table(8, capacity=8, name="leased"), table(8, name="paced")
    pacer = paced.sampler(rate_limit=sr.RateLimit(1, 4))
    pacer.sample(1)
    code = f"""
    import textwrap
    buffer = sr.attach("leased")
    try:
        print("waiting")
        exec(textwrap.dedent({WAITS[wait]!r}))
    except KeyboardInterrupt:
        print("interrupted")
    """
    with buffer.sampler().lease(50), running(code) as program:
        program.stdout.readline()
        time.sleep(0.2)
        program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=60)[0] == "interrupted\n"


@pytest.mark.parametrize(
    "call",
    [
        "table().writer().extend({'x': small})",
        "table().writer().extend({'x': [1]}, priority=small)",
        "sr.create(None, bytewise, 9).writer().extend({'x': small})",
        "sr.discounted_returns(steps, gamma=0.5)",
    ],
)
def test_a_write_or_a_return_that_lacks_memory_is_an_error(call):
    code = f"""
    small, bytewise = np.zeros(2**25, "uint8"), sr.Schema.table({{"x": sr.Field((), "uint8")}})
    steps = dict.fromkeys(["reward", "terminated", "truncated"], small)
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**26,) * 2)
    try:
        {call}
    except sr.NoSpace as error:
        print("cannot allocate" in str(error))
    """
    assert run(code) == ["True"]
