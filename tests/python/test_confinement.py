"""Containers, other users and scarce resources. Each test confines only a child of its own."""

import os
import pickle
import stat
import tempfile
from pathlib import Path

import pytest

import stepring as sr
from notation import pairs, scalar_schema, table
from programs import run, running, unshared, with_small_disk

STRANGER = 54321
BECOME_A_STRANGER = f"os.setgroups([]); os.setgid({STRANGER}); os.setuid({STRANGER})\n"


def container():
    return unshared("--pid", "--fork", "--kill-child", "--mount-proc")


def test_collectors_with_the_same_process_id_are_told_apart():
    buffer = sr.create("shared", scalar_schema(), 100, lanes=2)
    code = """
    writer = sr.attach("shared").writer(timeout=0)
    write(writer, f"{writer.lane} 5")
    print(os.getpid(), writer.lane)
    sys.stdin.readline()
    """
    with running(code, container()) as first:
        assert first.stdout.readline() == "1 0\n"
        with running(code, container()) as second:
            assert second.stdout.readline() == "1 1\n"
            with pytest.raises(sr.NoFreeLane):
                buffer.writer(timeout=0)
        assert buffer.writer(timeout=60).lane == 1
        assert [lane["writer_pid"] for lane in buffer.stats()["lanes"]] == [1, None]
    assert pairs(buffer.read()) == [(0, 5), (1, 5)]


def test_a_lease_in_another_container_counts_for_as_long_as_it_lives():
    buffer = table(8, capacity=8, name="shared")
    code = "with sr.attach('shared').sampler().lease(50): print(); sys.stdin.readline()"
    with running(code, container()) as reader:
        reader.stdout.readline()
        with buffer.writer(timeout=0.05) as writer, pytest.raises(sr.Timeout):
            writer.extend({"x": range(1000)})
    buffer.writer(timeout=60).extend({"x": range(1000)})


def test_only_the_handle_of_a_named_buffer_opens_in_another_container():
    named, temporary = table(3, name="shared"), table(3)
    code = f"""
    import pickle
    print(len(pickle.loads({pickle.dumps(named)!r})))
    try:
        pickle.loads({pickle.dumps(temporary)!r})
    except sr.NotFound as error:
        print("give it a name" in str(error))
    """
    assert run(code, container()) == ["3", "True"]


@pytest.fixture
def open_dir(shared_dir):
    """The shared folder, as open to everyone as /dev/shm is."""
    try:
        os.chown(shared_dir, -1, STRANGER)
        assert os.geteuid() == 0
    except (OSError, AssertionError):
        pytest.skip("only root can start a process as another user")
    shared_dir.chmod(0o1777)
    return shared_dir


def test_another_user_gets_in_only_if_both_sides_ask(open_dir):
    table(3, name="private")
    public = sr.create("public", table().schema, 10, mode=0o666)
    assert stat.S_IMODE((open_dir / "stepring.private").stat().st_mode) == 0o600
    attempts = """
for attempt in (
    lambda: sr.attach("private", any_owner=True),
    lambda: sr.remove("private"),
    lambda: sr.attach("public"),
):
    try:
        attempt()
    except sr.Error as error:
        print(isinstance(error, PermissionError), "any_owner" in str(error))
sr.attach("public", any_owner=True).writer().add({"x": 7})
"""
    assert run(BECOME_A_STRANGER + attempts) == ["True False", "True False", "True True"]
    assert public.read().x.tolist() == [7]
    assert len(sr.attach("private")) == 3


def test_a_buffer_that_another_user_planted_is_not_taken_for_ours(open_dir):
    run(BECOME_A_STRANGER + "sr.create('planted', table().schema, 100, mode=0o666)")
    with pytest.raises(sr.Error, match=f"user {STRANGER}"):
        sr.create("planted", table().schema, 100, exist_ok=True)


@pytest.mark.parametrize("trap", ["link", "dangling link", "pipe", "folder"])
def test_a_trap_under_a_name_is_neither_followed_nor_opened(trap, shared_dir, tmp_path):
    target, planted = tmp_path / "target", shared_dir / "stepring.trap"
    if trap == "link":
        table(3, name=target).close()
    before = sorted((path, path.read_bytes()) for path in tmp_path.iterdir())
    plant = {"pipe": os.mkfifo, "folder": os.mkdir}.get(trap, lambda it: it.symlink_to(target))
    plant(planted)
    with pytest.raises(sr.FormatError):
        sr.attach("trap", timeout=60)
    with pytest.raises(sr.AlreadyExists):
        table(name="trap")
    with pytest.raises(sr.FormatError):
        sr.create("trap", table().schema, 100, exist_ok=True)
    assert sr.list_buffers() == []
    if trap != "folder":
        sr.remove("trap")
    assert sorted((path, path.read_bytes()) for path in tmp_path.iterdir()) == before


@pytest.fixture
def small_cgroup():
    """A command that runs another in a new cgroup, below our own, with 200 MB of memory."""
    places = {"memory": ("memory", "memory.limit_in_bytes"), "": ("", "memory.max")}
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    controller = "memory" if "memory" in own else ""
    mount, limit = places[controller]
    try:
        group = tempfile.mkdtemp("", "test-stepring-", f"/sys/fs/cgroup/{mount}{own[controller]}")
    except OSError as error:
        pytest.skip(f"this machine does not allow a new cgroup: {error}")
    try:
        if not Path(group, limit).exists():
            pytest.skip("a new cgroup has no memory controller here")
        Path(group, limit).write_text("200000000")
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
    finally:
        os.rmdir(group)


def test_a_buffer_past_the_memory_limit_is_refused_and_a_file_may_be_larger(small_cgroup):
    code = """
    import tempfile
    schema, row = sr.Schema.table({"x": sr.Field((10**6,), "uint8")}), np.ones(10**6, np.uint8)
    for name in ("large", None):
        try:
            sr.create(name, schema, 300)
        except sr.NoSpace as error:
            print("cgroup" in str(error) and "giving a path" in str(error))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for name, rows in ((None, 50), (folder + "/buffer", 250)):
            with sr.create(name, schema, rows) as buffer, buffer.writer() as writer:
                for _ in range(rows):
                    writer.add({"x": row})
                print(len(buffer))
    """
    assert run(code, small_cgroup) == ["True", "True", "50", "250"]


def test_a_disk_that_fills_at_any_point_of_a_snapshot_keeps_the_one_before(tmp_path):
    code = f"""
    os.chdir({str(tmp_path)!r})
    old, new = table(3), table(5000, capacity=5000)
    for compression in (None, "gzip"):
        for room in range(0, 300_000, 12_288):
            old.save("saved.h5")
            with open("filler", "wb") as filler:
                disk = os.statvfs(".")
                filler.write(bytes(disk.f_bavail * disk.f_frsize - room))
            try:
                new.save("saved.h5", compression=compression)
                print(compression, len(sr.load("saved.h5")))
            except sr.NoSpace as error:
                assert "free some space" in str(error), error
                print(compression, len(sr.load("saved.h5")))
            os.remove("filler")
            assert os.listdir() == ["saved.h5"]
    """
    outcomes = dict.fromkeys(run(code, with_small_disk(tmp_path, 1)))
    assert list(outcomes) == ["None 3", "None 5000", "gzip 3", "gzip 5000"]


def test_every_call_that_runs_out_of_descriptors_says_so_and_leaks_none():
    code = """
    schema = sr.Schema.table({"x": sr.Field((), "int64", mutable=True)})
    def session(name):
        buffer = sr.create(name, schema, 10, exist_ok=True)
        with sr.attach(name).writer() as writer:
            ids = [writer.add({"x": 1})]
            with buffer.sampler(rate_limit=sr.RateLimit(1, 99)).lease(1):
                buffer.update(ids, {"x": [2]})
                buffer.update_priorities(ids, [2])
                assert buffer.read().x[-1] == 2 and name in sr.list_buffers()
        buffer.save(saved)
        sr.load(saved)

    saved = os.environ["STEPRING_DIR"] + "/saved.h5"
    session("first")
    count = lambda: len(os.listdir("/proc/self/fd"))
    before, hard = count(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for room in range(14):
        resource.setrlimit(resource.RLIMIT_NOFILE, (before - 1 + room, hard))
        try:
            session(f"room {room}")
            print("enough")
        except sr.NoSpace as error:
            print("ulimit -n" in str(error))
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))
        assert count() == before
    """
    outcomes = run(code)
    assert (outcomes[0], outcomes[-1], set(outcomes)) == ("True", "enough", {"True", "enough"})


def test_a_limit_on_address_space_or_file_size_is_an_error_that_leaves_nothing(shared_dir):
    code = """
    schema = sr.Schema.table({"x": sr.Field((10**6,), "uint8")})
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    for limit, most in ((resource.RLIMIT_AS, mapped + 30_000_000), (resource.RLIMIT_FSIZE, 10**6)):
        resource.setrlimit(limit, (most, most))
        try:
            sr.create("large", schema, 50)
        except sr.NoSpace:
            print("refused")
    """
    assert run(code) == ["refused"] * 2
    assert os.listdir(shared_dir) == []


def test_a_long_run_leaks_nothing():
    code = """
    import contextlib, gc, pickle
    schema = scalar_schema({"y": sr.Field((256,), "int64", mutable=True)})
    kept = sr.create(None, schema, 50)
    def cycle(buffer):
        with pickle.loads(pickle.dumps(buffer)).writer() as writer:
            ids = write(writer, "0 1 2 3T")
            with contextlib.suppress(sr.SchemaError):
                writer.reset("bad")
        sampler = buffer.sampler(sr.Sequences(2), sr.Prioritized())
        with sampler.lease(4) as lease:
            sampler.update_priorities(lease.id, lease[0].obs.repeat(2))
        buffer.update(ids, {"y": buffer.get(ids).y})
        next(sampler.batches(8, prefetch=1)), buffer.read(), buffer.stats()

    def cycles():
        cycle(kept)
        cycle(sr.create("passing", schema, 50))
        sr.remove("passing")

    def usage(work):
        for _ in range(60):
            work()
        gc.collect()
        # This cache keeps up to 4,096 names of attributes alive, and fills slowly and at random.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        counts = [len(os.listdir(it)) for it in ("/proc/self/fd", os.environ["STEPRING_DIR"])]
        counts += [threading.active_count(), open("/proc/self/maps").read().count("stepring.")]
        resident = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        return *counts, sys.getallocatedblocks(), resident

    def growth(work):
        "A leak shows in every period, and noise in few."
        return np.median(np.diff([usage(work) for _ in range(6)], axis=0), axis=0)

    *counts, blocks, resident = found = growth(cycles)
    assert not any(counts) and blocks < 30 and resident < 200_000, found
    leaked = []
    assert growth(lambda: leaked.append(object()))[-2] >= 30
    """
    run(code)


def test_a_heap_that_cannot_grow_refuses_the_whole_call_and_goes_on_after_a_clear(tmp_path):
    code = f"""
    import numpy as np
    schema = sr.Schema.table({{"frame": sr.Field((10_000,), "uint8", compression="lossless")}})
    buffer = sr.create({str(tmp_path / "buffer")!r}, schema, 2000)
    noise = np.random.default_rng(0).integers(256, size=(1000, 10_000), dtype=np.uint8)
    def refusal(write):
        try:
            write()
        except sr.NoSpace as error:
            return '"frame"' in str(error) and "max_bytes" in str(error)
    with buffer.writer() as writer:
        writer.extend({{"frame": noise[:10]}})
        print(refusal(lambda: writer.extend({{"frame": noise}})), len(buffer))
        writer.extend({{"frame": noise * 0}})
        print(refusal(lambda: [writer.add({{"frame": frame}}) for frame in noise]))
        kept = buffer.read().frame[1010:]
        print(len(kept) > 200, (kept == noise[: len(kept)]).all())
        buffer.clear()
        writer.extend({{"frame": noise[500:700]}})
        print((buffer.read().frame == noise[500:700]).all())
    """
    assert run(code, with_small_disk(tmp_path, 4)) == ["True 10", "True", "True True", "True"]
