"""A buffer that ends with its creator."""

import pickle
import threading

import numpy as np
import pytest

import stepring as sr
from notation import go_on, scalar_schema, write
from programs import run, running

CREATOR = """
buffer = sr.create("run", scalar_schema(), 40, owned=True)
other = sr.create("run-other", scalar_schema(), 40, owned=True)
print("made")
"""


def for_ever(call):
    with pytest.raises(sr.Closed, match="process that created it"):
        while True:
            call()


def test_closing_ends_it_for_everyone_and_leaves_the_steps_readable(tmp_path):
    buffer = sr.create("run", scalar_schema(), 40, owned=True)
    sr.attach("run").close()
    pickle.loads(pickle.dumps(buffer)).close()
    guest = sr.attach("run")
    writer = guest.writer()
    ids = write(writer, "0 1 2")
    buffer.close()
    assert sr.list_buffers() == []
    for call in [
        lambda: go_on(writer, "3"),
        lambda: writer.reset(0),
        writer.end,
        guest.writer,
        lambda: guest.wait_for(3),
        lambda: guest.update_priorities(ids, 1),
        lambda: guest.sampler(sr.Episodes()).sample(1, timeout=None),
    ]:
        with pytest.raises(sr.Closed, match='"run" has ended'):
            call()
    assert len(guest.sample(5)) == 5
    guest.save(tmp_path / "rescued.h5")
    assert len(sr.load(tmp_path / "rescued.h5")) == 2


def test_the_name_stays_until_the_exit_although_the_handle_is_gone():
    assert run("""
        import gc
        sr.create("run", scalar_schema(), 40, owned=True)
        gc.collect()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(sr.list_buffers())
        """) == ["['run']"]
    assert sr.list_buffers() == []


def create_and_return():
    sr.create("run", scalar_schema(), 40, owned=True)


def test_a_child_of_multiprocessing_can_be_the_owner(processes):
    processes.join(processes.start(create_and_return))
    assert sr.list_buffers() == []


def test_an_exit_does_not_wait_for_collectors_that_wait_for_it():
    assert run("""
        import multiprocessing
        def collect(buffer):
            try:
                buffer.wait_for(1)
            except sr.Closed:
                print("ended")
        buffer = sr.create("run", scalar_schema(), 40, owned=True)
        multiprocessing.get_context("fork").Process(target=collect, args=[buffer]).start()
        """) == ["ended"]


def stepping(buffer):
    writer = buffer.writer()
    return lambda: write(writer, "0 1T")


def behind_a_lease(buffer):
    step, leased = stepping(buffer), []
    step()
    reader = threading.Thread(target=lambda: leased.append(buffer.sampler().lease(1)))
    reader.start()
    reader.join()
    return lambda: (step(), leased)


def ahead_of_the_rate(buffer):
    step = stepping(buffer)
    step()
    sampler = buffer.sampler(rate_limit=sr.RateLimit(1, 2))
    return lambda: (sampler.sample(1, timeout=None), step)


@pytest.mark.parametrize(
    "prepare",
    [
        stepping,
        behind_a_lease,
        ahead_of_the_rate,
        lambda buffer: lambda: buffer.wait_for(1),
        lambda buffer: lambda: buffer.sample(1, timeout=None),
        lambda buffer: lambda: next(buffer.sampler().batches(1, prefetch=2)),
        lambda buffer: lambda: sr.mix([buffer.sampler()]).sample(1, timeout=None),
    ],
)
def test_a_kill_ends_writes_and_waits_and_the_first_to_notice_removes_the_name(prepare):
    with running(CREATOR + "time.sleep(100)") as creator:
        creator.stdout.readline()
        call = prepare(sr.attach("run"))
        threading.Timer(0.15, creator.kill).start()
        for_ever(call)
    assert "run" not in sr.list_buffers()


def test_a_writer_stops_waiting_for_a_full_queue():
    with running(
        "sr.create('run', scalar_schema(), 9, owned=True, queue=True); print(); input()"
    ) as it:
        it.stdout.readline()
        step = stepping(sr.attach("run"))
        threading.Timer(0.15, it.kill).start()
        for_ever(step)


def test_a_forked_collector_does_not_keep_its_owner_alive():
    code = """
if os.fork() == 0:
    try:
        buffer.wait_for(1)
    except sr.Closed:
        print("ended")
    os._exit(0)
os.kill(os.getpid(), signal.SIGKILL)
"""
    with running(CREATOR + code) as creator:
        assert creator.stdout.read().split() == ["made", "ended"]


@pytest.mark.parametrize("options", [{}, {"owned": True}, {"exist_ok": True}])
def test_the_next_create_replaces_what_a_killed_owner_left(options):
    with running(CREATOR + "write(buffer.writer(), '0 1'); print(); time.sleep(100)") as creator:
        assert creator.stdout.readline() and creator.stdout.readline()
        with pytest.raises(sr.AlreadyExists):
            sr.create("run", scalar_schema(), 40, owned=True)
        old = sr.attach("run")
    with sr.create("run", scalar_schema(), 40, **options) as new:
        assert len(new) == 0 and len(old) == 1
        assert ("run-other" in sr.list_buffers()) != ("owned" in options)
        for_ever(old.writer)
        write(sr.attach("run").writer(), "0 1")
        assert len(new) == 1


def test_nobody_attaches_to_what_a_killed_owner_left():
    with running(CREATOR + "time.sleep(100)") as creator:
        creator.stdout.readline()
    with pytest.raises(sr.NotFound, match="has ended"):
        sr.attach("run")
    assert sr.list_buffers() == ["run-other"]


def test_with_exist_ok_only_the_first_is_the_owner():
    with sr.create("run", scalar_schema(), 40, owned=True, exist_ok=True):
        sr.create("run", scalar_schema(), 40, owned=True, exist_ok=True).close()
        assert sr.list_buffers() == ["run"]
    sr.create("run", scalar_schema(), 40)
    with pytest.raises(sr.AlreadyExists, match="not owned"):
        sr.create("run", scalar_schema(), 40, owned=True, exist_ok=True)


def test_closing_leaves_a_later_buffer_of_the_name_alone():
    with sr.create("run", scalar_schema(), 40, owned=True):
        sr.remove("run")
        sr.create("run", scalar_schema(), 40)
    assert sr.list_buffers() == ["run"]


def test_a_restored_file_on_a_disk_can_be_owned(tmp_path):
    with sr.create(None, scalar_schema(), 40, owned=True) as first:
        write(first.writer(), "0 1 2T")
        first.save(tmp_path / "saved.h5")
    path = tmp_path / "ring"
    with sr.create(path, scalar_schema(), 40, owned=True, restore=tmp_path / "saved.h5"):
        assert np.array_equal(sr.attach(path).read().obs, [0, 1])
    assert not path.exists()


@pytest.mark.parametrize("call", [lambda it: sr.create(it, scalar_schema(), 40), sr.attach])
def test_a_name_with_a_slash_is_explained(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sr.NotFound, match=r'taken for the path.*"ALE-Pong-v5__sac"'):
        call("ALE/Pong-v5__sac")
    assert not list(tmp_path.iterdir())
