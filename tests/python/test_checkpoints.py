"""Metadata, `save_now`, a mix's state, and the last snapshot on a signal or an error."""

import json
import signal
import threading
import time

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, go_on, scalar_schema, table, write
from programs import running

METADATA = {"z": 1, "rng": 2**127 + 1, "text": "é\0\ud800", "list": [0.1, None, True, {"a": []}]}


def snapshots(folder):
    return sorted(folder.glob("snapshot-*.h5"))


def test_metadata_comes_back_by_every_way_of_loading(tmp_path):
    buffer, _ = filled("0 1 2T", "3 4 5")
    buffer.save(tmp_path / "saved.h5", METADATA)
    restored = sr.create("run", buffer.schema, 50, lanes=2, restore=tmp_path / "saved.h5")
    for found in [sr.load(tmp_path / "saved.h5"), restored, sr.attach("run")]:
        assert list(found.metadata.items()) == list(METADATA.items())
    restored.save(tmp_path / "bare.h5")
    assert buffer.metadata == sr.load(tmp_path / "bare.h5").metadata == {}
    buffer.save(tmp_path / "saved.h5", lambda: {"n": np.int64(3), "pair": (np.float32(0.5), 1)})
    assert sr.load(tmp_path / "saved.h5").metadata == {"n": 3, "pair": [0.5, 1]}


def circular():
    found = {}
    found["itself"] = found
    return found


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"a": [{1, 2}]}, r"metadata\['a'\]\[0\] is of type set"),
        ({"loss": float("nan")}, r"metadata\['loss'\] is nan"),
        ({"a": {1: 2}}, "has the key 1"),
        ([1], "metadata must be a dict"),
        (circular(), "contains itself"),
        ({"a": "x" * (32 << 20)}, "metadata takes"),
        (lambda: None, "metadata must be a dict"),
        (lambda: 1 / 0, "metadata function .* ZeroDivisionError"),
    ],
    ids=range(8),
)
def test_bad_metadata_is_named_and_writes_nothing(metadata, words, tmp_path):
    buffer = table(3)
    with pytest.raises(sr.SchemaError, match=words):
        buffer.save(tmp_path / "saved.h5", metadata=metadata)
    if not callable(metadata):
        with pytest.raises(sr.SchemaError, match=words):
            sr.Snapshotter(buffer, tmp_path / "folder", metadata=metadata)
    assert not list(tmp_path.iterdir())


def test_save_now_gives_the_path_and_rotates_beside_periodic_snapshots(tmp_path):
    state = {}
    options = {"every_seconds": 0.001, "keep": 50, "metadata": lambda: state}
    with sr.Snapshotter(table(3), tmp_path / "busy", **options) as snapshotter:
        paths = [snapshotter.save_now() for _ in range(3)]
    assert sorted(set(paths)) == paths
    with sr.Snapshotter(table(3), tmp_path, keep=2, metadata=lambda: state) as snapshotter:
        for state["update"] in range(3):
            assert sr.load(snapshotter.save_now()).metadata == state
    assert [path.name for path in snapshots(tmp_path)] == [f"snapshot-00000{n}.h5" for n in (3, 4)]
    with pytest.raises(sr.Closed):
        snapshotter.save_now()


def test_a_snapshot_is_never_lost_to_its_metadata_and_the_last_good_one_stays(tmp_path):
    (buffer, writer), state = filled("0 1"), {"update": 7}
    snapshotter = sr.Snapshotter(buffer, tmp_path, every_steps=1, keep=1, metadata=lambda: state)
    good = snapshotter.save_now()
    state["update"] = object()
    with pytest.raises(sr.SchemaError, match="update"):
        snapshotter.save_now()
    assert snapshots(tmp_path) == [good]
    with pytest.warns(UserWarning, match="last good metadata.*update") as warned:
        go_on(writer, "2")
        while not warned:
            time.sleep(0.005)
    assert (len(sr.load(tmp_path)), sr.load(tmp_path).metadata) == (2, {"update": 7})
    with pytest.raises(sr.SchemaError, match="update"):
        snapshotter.close()
    assert snapshots(tmp_path) == [good, tmp_path / "snapshot-000003.h5"]


def test_a_resumed_run_falls_back_on_the_metadata_that_it_was_restored_with(tmp_path):
    sr.Snapshotter(table(3), tmp_path, metadata={"update": 7}).close()
    with pytest.raises(sr.SchemaError, match="ZeroDivisionError"):
        sr.Snapshotter(sr.load(tmp_path), tmp_path, keep=1, metadata=lambda: 1 / 0).close()
    assert [sr.load(path).metadata for path in snapshots(tmp_path)] == [{"update": 7}] * 2


@pytest.mark.filterwarnings("ignore:.*were overwritten since the last clear")
@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized(), sr.Epochs()])
def test_with_collectors_paused_a_resumed_learner_draws_the_very_batches(order, tmp_path):
    buffer, rng = sr.create(None, scalar_schema(), 80, lanes=2), np.random.default_rng(0)
    writers, sampler = [buffer.writer(), buffer.writer()], buffer.sampler(order=order, seed=1)

    def learn(sampler):
        batch = sampler.sample(8)
        sampler.update_priorities(batch.id, np.sin(batch.id + batch.obs.sum()))
        return batch

    for _ in range(30):
        for writer in writers:
            write(writer, " ".join(map(str, rng.integers(99, size=rng.integers(2, 9)))))
        learn(sampler)
    buffer.save(tmp_path / "saved.h5", {"sampler": sampler.state_dict()})
    restored = sr.create(None, buffer.schema, 80, lanes=2, restore=tmp_path / "saved.h5")
    resumed = restored.sampler(order=order)
    resumed.load_state_dict(restored.metadata["sampler"])
    for _ in range(50):
        assert_same(learn(resumed), learn(sampler))


def mixed(one, other):
    return sr.mix([one.sampler(order=sr.Prioritized()), other.sampler(order=sr.Epochs())], [1, 2])


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_mix_goes_on_with_the_very_batches(prefetch, tmp_path):
    one, other = table(50), table(11)
    mix = mixed(one, other)
    mix.weights, mix.beta = [3, 4], 0.9
    batches = mix.batches(5, prefetch=prefetch)
    for _ in range(4):
        next(batches)
    one.save(tmp_path / "one.h5", {"mix": mix.state_dict()})
    restored = sr.load(tmp_path / "one.h5")
    resumed = mixed(restored, other)
    resumed.load_state_dict(restored.metadata["mix"])
    for _ in range(20):
        assert_same(resumed.sample(5), next(batches))


def test_a_state_that_does_not_fit_leaves_a_mix_as_it_was():
    one, other = table(50), table(11)
    mix = mixed(one, other)
    before, state = mix.state_dict(), mixed(one, other).state_dict()
    for bad, words in [
        (state | {"samplers": state["samplers"][:1] * 2}, "sampler 1 of the mix"),
        (state | {"samplers": state["samplers"][:1]}, "mix of 1 samplers"),
        (state | {"owed": [1e300, 0]}, "damaged"),
        (state | {"weights": [0, 0]}, "weights"),
        (state["samplers"][0], "no state_dict of a mix"),
    ]:
        with pytest.raises(sr.SchemaError, match=words):
            mix.load_state_dict(bad)
        assert json.dumps(mix.state_dict()) == json.dumps(before)


JOB = """
import multiprocessing
sr._exits._GRACE_SECONDS = 0.2
buffer, state = sr.create("run", scalar_schema(), 40, owned=True), dict(update=0)
write(buffer.writer(), "0 1 2")
term = lambda: os.kill(os.getpid(), signal.SIGTERM)
{before}
with sr.Snapshotter(buffer, {folder!r}, metadata=lambda: state) as snapshotter:
    {inside}
print("went on")
"""

UPDATE = """
    with snapshotter.uninterrupted():
        term(); term(); time.sleep(0.5); state["update"] = 1
    state["update"] = 2"""
SWALLOW = """
    while True:
        try:
            term(); time.sleep(100)
        except BaseException:
            pass"""


@pytest.mark.parametrize(
    ("before", "inside", "update"),
    [
        ("", "term(); time.sleep(100)", 0),
        ("threading.Timer(0.1, term).start()", "buffer.wait_for(100)", 0),
        ("", UPDATE, 1),
        ("", SWALLOW, 0),
        ("threading.Thread(target=time.sleep, args=[100]).start()", "term(); time.sleep(100)", 0),
    ],
    ids=["sleeping", "waiting", "updating", "swallowed", "with a thread"],
)
def test_sigterm_takes_a_last_snapshot_and_ends_the_process(before, inside, update, tmp_path):
    with running(JOB.format(before=before, inside=inside, folder=str(tmp_path))) as job:
        assert (job.communicate(timeout=60), job.returncode) == (("", ""), 143)
    assert (len(sr.load(tmp_path)), sr.load(tmp_path).metadata) == (2, {"update": update})
    assert sr.list_buffers() == []


def test_a_program_keeps_its_own_handler(tmp_path):
    before = "signal.signal(signal.SIGTERM, lambda *_: print('mine'))"
    with running(JOB.format(before=before, inside="term()", folder=str(tmp_path))) as job:
        assert job.communicate(timeout=60) == ("mine\nwent on\n", "")


def test_sigterm_is_as_ever_in_a_forked_child_and_after_the_block(tmp_path):
    inside = """
    for _ in range(10):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
        child.start(); child.terminate(); child.join()
        assert child.exitcode == -signal.SIGTERM"""
    code = JOB.format(before="", inside=inside, folder=str(tmp_path)) + "term(); time.sleep(100)"
    with running(code) as job:
        assert job.communicate(timeout=60) == ("went on\n", "")
    assert job.returncode == -signal.SIGTERM
    assert len(snapshots(tmp_path)) == 1


HALVES = """
    ctrl_c = lambda: signal.raise_signal(signal.SIGINT)
    snapshotter.save_now()
    with snapshotter.uninterrupted():
        state["update"] = 0.5
        {}
        state["update"] = 1
    state["update"] = 2"""


@pytest.mark.parametrize(
    ("between", "update", "error"),
    [
        ("ctrl_c()", 1, "KeyboardInterrupt"),
        ("ctrl_c(); ctrl_c()", 0, "KeyboardInterrupt"),
        ("1 / 0", 0, "ZeroDivisionError: division by zero"),
        ("ctrl_c(); 1 / 0", 0, "KeyboardInterrupt"),
    ],
)
def test_the_last_snapshot_never_has_half_an_update(between, update, error, tmp_path):
    code = JOB.format(before="", inside=HALVES.format(between), folder=str(tmp_path))
    with running(code) as job:
        output, errors = job.communicate(timeout=60)
    assert (output, errors.splitlines()[-1]) == ("", error)
    assert ("last good metadata" in errors) == (update == 0)
    assert (len(snapshots(tmp_path)), sr.load(tmp_path).metadata) == (2, {"update": update})


def test_ctrl_c_is_as_ever_in_a_forked_child_after_the_block_and_with_a_handler(tmp_path):
    inside = """
    is_default = lambda: signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with snapshotter.uninterrupted():
        if os.fork() == 0:
            os._exit(is_default())
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 1 and not is_default()
    assert is_default()
    signal.signal(signal.SIGINT, lambda *_: print("mine"))
    with snapshotter.uninterrupted():
        signal.raise_signal(signal.SIGINT)"""
    with running(JOB.format(before="", inside=inside, folder=str(tmp_path))) as job:
        assert job.communicate(timeout=60)[0] == "mine\nwent on\n"


@pytest.mark.filterwarnings("ignore:.*last good metadata")
def test_periodic_snapshots_keep_the_last_whole_update_until_there_is_another(tmp_path):
    (buffer, writer), state = filled("0 1"), {"update": 0}

    def next_metadata():
        count = len(snapshots(tmp_path))
        go_on(writer, "2")
        while len(snapshots(tmp_path)) == count:
            time.sleep(0.01)
        return sr.load(tmp_path).metadata

    def fail():
        with pytest.raises(ZeroDivisionError), snapshotter.uninterrupted():
            state["update"] += 0.5
            state["update"] /= 0

    options = {"every_steps": 1, "keep": 9, "metadata": lambda: state}
    with sr.Snapshotter(buffer, tmp_path, **options) as snapshotter:
        assert next_metadata() == {"update": 0}
        fail()
        assert next_metadata() == {"update": 0}
        with snapshotter.uninterrupted():
            state["update"] = 1
        assert next_metadata() == {"update": 1}
        fail()
        state["update"] = 2
        assert sr.load(snapshotter.save_now()).metadata == {"update": 2}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("max_stall", [60, None, float("inf")])
def test_periodic_metadata_is_read_between_updates(max_stall, tmp_path):
    (buffer, _), state, seen = filled("0 1"), {"actor": 0, "critic": 0}, []

    def metadata():
        actor = state["actor"]
        time.sleep(0.002)
        seen.append((actor, state["critic"]))
        return {}

    options = {"every_seconds": 0.001, "metadata": metadata, "max_stall": max_stall}
    with sr.Snapshotter(buffer, tmp_path, **options) as snapshotter:
        while len(seen) < 10:
            with snapshotter.uninterrupted():
                state["actor"] += 1
                with snapshotter.uninterrupted():
                    time.sleep(0.002)
                state["critic"] += 1
    assert all(actor == critic for actor, critic in seen)


def test_the_last_snapshot_waits_for_an_update_of_another_thread(tmp_path):
    state, running, stop = {"actor": 0, "critic": 0}, threading.Event(), threading.Event()

    def metadata():
        actor = state["actor"]
        time.sleep(0.02)
        return {"difference": actor - state["critic"]}

    def learn():
        while not stop.is_set():
            with snapshotter.uninterrupted():
                running.set()
                state["actor"] += 1
                time.sleep(0.002)
                state["critic"] += 1

    with sr.Snapshotter(filled("0 1")[0], tmp_path, metadata=metadata) as snapshotter:
        (learner := threading.Thread(target=learn, daemon=True)).start()
        running.wait()
    stop.set()
    learner.join()
    assert sr.load(tmp_path).metadata == {"difference": 0}


@pytest.mark.filterwarnings("error")
def test_a_snapshot_can_be_asked_for_inside_an_update(tmp_path):
    options = {"every_seconds": 0.001, "metadata": lambda: {"n": 1}, "max_stall": None}
    snapshotter = sr.Snapshotter(filled("0 1")[0], tmp_path, keep=1000, **options)
    with snapshotter.uninterrupted():
        for _ in range(5):
            time.sleep(0.01)
            assert sr.load(snapshotter.save_now()).metadata == {"n": 1}
        snapshotter.close()


@pytest.mark.parametrize("slow", ["update", "function"])
def test_neither_an_update_nor_the_metadata_waits_for_ever(slow, tmp_path):
    (buffer, writer), state = filled("0 1"), {"update": 0}
    lock, called = threading.Lock(), threading.Event()

    def metadata():
        called.set()
        with lock:
            return dict(state)

    def wait_for_snapshot():
        while len(snapshots(tmp_path)) < 2:
            time.sleep(0.01)

    options = {"every_steps": 1, "metadata": metadata, "max_stall": 0.05}
    with (
        pytest.warns(UserWarning, match="last good metadata.*max_stall"),
        sr.Snapshotter(buffer, tmp_path, **options) as snapshotter,
    ):
        snapshotter.save_now()
        called.clear()
        lock.acquire()
        if slow == "function":
            go_on(writer, "2")
            called.wait()
        with snapshotter.uninterrupted():
            state["update"] = 0.5
            lock.release()
            if slow == "update":
                go_on(writer, "2")
            wait_for_snapshot()
            state["update"] = 1
    assert [sr.load(it).metadata["update"] for it in snapshots(tmp_path)] == [0, 0, 1]
