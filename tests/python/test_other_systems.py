"""Buffers where the system lacks something. Each test confines only a child of its own."""

import platform
import subprocess
from pathlib import Path

import pytest

import stepring as sr
from programs import run, unshared, with_small_disk

# A seccomp filter that answers `open` and `openat` with O_TMPFILE as gVisor and NFS do.
WITHOUT_TMPFILE = """
    import ctypes, errno, struct
    steps = []
    for call, argument in (2, 1), (257, 2):
        steps += [(0x20, 0, 0, 0), (0x15, 0, 3, call), (0x20, 0, 0, 16 + 8 * argument)]
        steps += [(0x45, 0, 1, os.O_TMPFILE & ~os.O_DIRECTORY), (6, 0, 0, 0x50000 | errno.ENOTSUP)]
    steps.append((6, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == 0
    assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter has x86-64's call numbers")
def test_without_o_tmpfile_a_buffer_is_made_and_a_killed_creators_draft_removed(shared_dir):
    (shared_dir / ".stepring-draft.0123").write_bytes(b"left by a kill")
    code = """
    table(3, name="run")
    try:
        sr.create("failed", table().schema, 10, restore=sys.executable)
    except sr.FormatError:
        print(*os.listdir(os.environ["STEPRING_DIR"]))
    """
    assert run(WITHOUT_TMPFILE + code) == ["stepring.run"]
    assert len(sr.attach("run")) == 3


def test_where_proc_has_only_processes_no_step_is_lost(tmp_path):
    mount = 'mount -t proc -o subset=pid proc /proc && exec "$@"'
    command = unshared("--pid", "--fork", "--kill-child", "--mount", "sh", "-c", mount, "sh")
    code = f"""
    assert not os.path.exists("/proc/sys")
    for name in "run", {str(tmp_path / "ring")!r}:
        table(3, name=name).close()
        print(len(sr.attach(name)))
    """
    assert run(code, command) == ["3", "3"]
    assert len(sr.attach("run")) == len(sr.attach(tmp_path / "ring")) == 3


def test_a_limit_on_private_data_does_not_count_a_buffer():
    sr.create("large", sr.Schema.table({"x": sr.Field(1 << 20, "uint8")}), 96)
    code = """
    used = next(int(it.split()[1]) << 10 for it in open("/proc/self/status") if "VmData" in it)
    resource.setrlimit(resource.RLIMIT_DATA, (used + (32 << 20),) * 2)
    print(sr.attach("large").capacity)
    """
    assert run(code) == ["96"]


def test_rivals_for_a_name_need_room_for_only_one_buffer(shared_dir):
    code = """
    schema = sr.Schema.table({"x": sr.Field(10_000, "uint8")})
    children = []
    for _ in range(4):
        if (child := os.fork()) == 0:
            sr.create("raced", schema, 9000, exist_ok=True)
            os._exit(0)
        children.append(child)
    print(*[os.waitpid(child, 0)[1] for child in children])
    """
    assert run(code, with_small_disk(shared_dir, 128)) == ["0 0 0 0"]


def test_a_snapshotter_is_refused_a_folder_that_it_cannot_write(tmp_path):
    mount = 'mount -t tmpfs -o ro tmpfs "$0" && exec "$@"'
    code = f"""
    try:
        sr.Snapshotter(table(), {str(tmp_path)!r}, every_seconds=3600)
    except sr.Error:
        print("refused")
    """
    assert run(code, unshared("--mount", "sh", "-c", mount, str(tmp_path))) == ["refused"]


def test_the_default_sampler_works_in_a_child_forked_while_a_thread_draws():
    code = """
    import warnings
    warnings.filterwarnings("ignore", ".* is multi-threaded")  # Python's own, since 3.12
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field(100_000, "uint8")}), 10)
    buffer.writer().add({"x": np.zeros(100_000, "uint8")})
    threading.Thread(target=lambda: [buffer.sample(100) for _ in iter(int, 1)], daemon=True).start()
    for _ in range(5):
        time.sleep(0.01)
        if os.fork() == 0:
            os._exit(len(buffer.sample(1)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(code) == ["1"] * 5


def test_a_draw_from_a_cold_file_reads_little_more_than_its_rows(tmp_path):
    code = f"""
    def bytes_read():
        return next(int(it.split()[1]) for it in open("/proc/self/io") if "read_bytes" in it)

    path = {str(tmp_path / "ring")!r}
    with sr.create(path, sr.Schema.table({{"x": sr.Field(4096, "uint8")}}), 10_000) as buffer:
        buffer.writer().extend({{"x": np.ones((10_000, 4096), "uint8")}})
    os.posix_fadvise(os.open(path, os.O_RDONLY), 0, 0, os.POSIX_FADV_DONTNEED)
    sampler = sr.attach(path).sampler(seed=0)
    before = bytes_read()
    assert sampler.sample(64).x.all()
    print(bytes_read() - before)
    """
    (read,) = map(int, run(code))
    if read == 0:
        pytest.skip("the temporary folder is not on a disk whose reads are counted")
    assert read <= 64 * 4 * 4096


def test_a_build_for_another_system_stops_with_one_sentence(tmp_path):
    script, source = tmp_path / "build", Path(__file__).parents[2] / "build.rs"
    subprocess.run(["rustc", "--edition=2024", source, "-o", script], check=True)
    for system, count in [("linux", 0), ("macos", 1), ("windows", 1)]:
        output = subprocess.check_output([script], env={"CARGO_CFG_TARGET_OS": system}, text=True)
        assert output.count("cargo::error=stepring runs on Linux only") == count
