"""The command line, as a shell runs it."""

import json
import os
import re
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, pairs
from stamping import actions, names, stamp, stamped, until
from terminal import COMMAND, Terminal


def run(*arguments, status=0):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stderr
    return done


def report(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.fixture
def start():
    started = []

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*COMMAND, *arguments], **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_ls_and_stat_show_the_buffers(shared_dir):
    assert report("ls") == []
    buffer, _writer = filled("0 1 2T", "10 11", name="run")
    (shared_dir / "stepring.broken").write_text("not a buffer")
    broken, listed = report("ls")
    assert (broken["name"], "not a stepring buffer" in broken["error"]) == ("broken", True)
    assert listed == {"name": "run", **buffer.stats()}
    assert report("stat", "run") == buffer.stats()
    assert re.search(r"^run +3 +100 +1 +1 ", run("ls").stdout, re.M)
    text = run("stat", "run").stdout
    assert "3 steps held" in text
    assert re.search(rf"obs +int32.* 3\.00 +2\.00 +{os.getpid()} ", text, re.S)


def test_rm_removes_what_it_can_and_only_buffers(tmp_path):
    for name in ("a", "b", tmp_path / "ring"):
        stamped(name).close()
    (tmp_path / "notes").write_text("the user's own")
    assert "missing" in run("rm", "a", "missing", "b", status=1).stderr
    run("rm", tmp_path / "notes", status=1)
    assert report("rm", "-f", "a", tmp_path / "ring") == {"removed": [str(tmp_path / "ring")]}
    assert (sr.list_buffers(), names(tmp_path)) == ([], ["notes"])


def test_gc_spares_buffers_in_use(shared_dir):
    _open, _writer = stamped("open"), stamped("written").writer()
    stamped("unused").close()
    (shared_dir / "stepring.foreign").write_text("not a buffer")
    assert run("gc", "--dry-run").stdout == "would remove unused\n"
    assert report("gc")["removed"] == ["unused"]
    assert sr.list_buffers() == ["foreign", "open", "written"]


def test_a_buffer_goes_through_files_and_back(tmp_path):
    buffer, _writer = filled("0 1 2T", "10 11X", name="run")
    for _ in range(3):
        path = run("snapshot", "run", tmp_path / "saved", "--keep", "2").stdout.strip()
    assert names(tmp_path / "saved") == ["snapshot-000002.h5", "snapshot-000003.h5"]
    info = report("inspect", path)
    assert [info[key] for key in ("format", "steps", "episodes", "lanes")] == ["snapshot", 3, 2, 1]
    assert info["fields"]["obs"]["dtype"] == "int32"
    assert "format: snapshot" in run("inspect", tmp_path / "saved").stdout
    assert report("load", tmp_path / "saved", "copy")["steps"] == 3
    assert_same(sr.attach("copy").read(), buffer.read())
    assert "exists already" in run("load", path, "copy", status=1).stderr
    assert report("load", path, "copy", "--exist-ok")["steps"] == 3
    assert report("load", path, "copy", "--append")["steps"] == 6
    run("export", "run", tmp_path / "d4rl.hdf5", "--format", "d4rl")
    run("load", tmp_path / "d4rl.hdf5", "small", "--capacity", "2", "--lanes", "1")
    assert pairs(sr.attach("small").read()) == [(1, 2), (10, 11)]


def test_gc_spares_a_buffer_that_was_loaded_for_a_run_to_come(tmp_path):
    filled("0 1 2T")[0].save(tmp_path / "one.h5")
    run("load", tmp_path / "one.h5", "run", "--capacity", "1.5k")
    assert report("gc")["kept"] == ["run"]
    assert sr.attach("run").capacity >= 1500


def test_episode_length_ends_the_episodes_of_a_file_without_flags(tmp_path):
    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file["observations"] = file["actions"] = file["rewards"] = np.arange(6.0)
    assert report("inspect", tmp_path / "flat.h5", "--episode-length", "2")["episodes"] == 3
    run("load", tmp_path / "flat.h5", "flat", "--episode-length", "3")
    assert sr.attach("flat").read().step.tolist() == [0, 1, 2, 0, 1, 2]


def test_ls_shows_names_as_they_are_typed_and_lines_them_up():
    # Each with the columns that it takes on a terminal.
    widths = {"cafe\u0301": 4, "試験": 4, "a\u200cb": 2, "plain": 5}
    for name in widths:
        stamped(name).close()
    lines = run("ls").stdout.splitlines()[1:]
    rests = {
        name: line.removeprefix(name) for name, line in zip(sorted(widths), lines, strict=True)
    }
    assert len({" " * widths[name] + rest for name, rest in rests.items()}) == 1


def test_keys_name_the_columns_of_a_flat_file(tmp_path):
    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file["joints"] = file["torque"] = file["rewards"] = np.float32([0, 1, 2])
        file["terminals"] = [False, False, True]
    run("inspect", tmp_path / "flat.h5", status=1)
    keys = ["--key", "obs=joints", "--key", "action=torque"]
    assert report("load", tmp_path / "flat.h5", "flat", *keys)["steps"] == 3


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, "removal"])
def test_snapshots_go_on_until_stopped_and_end_with_a_last(tmp_path, start, ending):
    process = start("snapshot", "run", tmp_path, "--every-steps", "10", "--timeout", "1m", "--json")
    writer = stamped("run").writer()
    stamp(writer, range(20))
    until(lambda: stamp(writer, [0]) or "snapshot-000002.h5" in names(tmp_path))
    stamp(writer, [999])
    sr.remove("run") if ending == "removal" else process.send_signal(ending)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in errors) == (0, False)
    last = json.loads(output.splitlines()[-1])["path"]
    assert last == str(tmp_path / names(tmp_path)[-1])
    assert all(name.startswith("snapshot-") for name in names(tmp_path))
    assert actions(sr.load(last))[0][-1] == 999


def test_record_archives_until_stopped_and_resumes(tmp_path, start):
    writer = stamped("run", capacity=100).writer()
    stamp(writer, range(10))
    process = start("record", "run", tmp_path, "--every", "10ms", "--json")
    assert json.loads(process.stdout.readline())["steps"] == 10
    stamp(writer, range(10, 700))
    process.terminate()
    last = json.loads(process.communicate(timeout=60)[0].splitlines()[-1])
    assert (process.returncode, last["steps"], last["missed"]) == (0, 700, 0)
    assert actions(sr.load(tmp_path)) == [[*range(700)]]
    stamp(writer, range(700, 1000))
    missed = 300 - len(sr.attach("run"))
    done = run("record", "run", tmp_path, "--once")
    assert f"missed {missed}" in done.stdout
    assert f"missed {missed} steps" in done.stderr
    assert report("inspect", tmp_path)["steps"] == 1000 - missed


def test_long_work_shows_a_bar_and_stops_on_ctrl_c(tmp_path):
    buffer = sr.create("run", sr.Schema.table({"x": sr.Field((1 << 20,), "uint8")}), 60)
    noise = np.random.default_rng(0).integers(0, 4, 1 << 20, "uint8")
    with buffer.writer() as writer:
        for _ in range(60):
            writer.add({"x": noise})
    with Terminal("snapshot", "run", tmp_path, "--compression", "gzip:9") as terminal:
        terminal.wait_for(re.compile(r"compressing .* MB"))
        terminal.type(b"\x03")
        assert (terminal.status(), names(tmp_path)) == (1, [])
        assert terminal.text().split()[-2:] == ["stepring:", "interrupted"]


@pytest.mark.parametrize(
    "words",
    [
        "",
        "frobnicate",
        "stat",
        "snapshot run folder --every 0",
        "snapshot run folder --every soon",
        "snapshot run folder --every 1s --every-steps 5",
        "snapshot run folder --keep 0",
        "snapshot run folder --every 5M",
        "load file run --capacity 1.5",
        "snapshot run folder --compression zip",
        "export run file --format csv",
        "load file run --key obs",
    ],
)
def test_a_wrong_call_has_status_2(words):
    done = run(*words.split(), status=2)
    assert (done.stdout, "help" in done.stderr) == ("", True)


def test_a_failure_has_status_1_and_one_line(tmp_path):
    (tmp_path / "text").write_text("not HDF5")
    for words in (
        ["stat", "missing"],
        ["top", "missing"],
        ["record", "missing", tmp_path / "folder"],
        ["inspect", tmp_path / "text"],
        ["load", tmp_path / "missing", "run"],
    ):
        done = run(*words, status=1)
        assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert (names(tmp_path), sr.list_buffers()) == (["text"], [])
    assert run("--version").stdout == f"stepring {sr.__version__}\n"


def test_no_name_or_key_reaches_the_terminal_as_a_control(tmp_path):
    nasty = "a\x1b[2J\x9b\n"
    path = tmp_path / nasty
    sr.create(path, sr.Schema.table({nasty: sr.Field((), "int8")}), 4).close()
    for words in (["stat", path], ["snapshot", path, f"{path}s"], ["inspect", f"{path}s"]):
        for flags in ([], ["--json"]):
            assert not set("\x1b\x9b") & set(run(*words, *flags).stdout)
    assert list(report("inspect", f"{path}s")["fields"]) == [nasty]
    assert "\x1b" not in run("stat", nasty, status=1).stderr


def test_a_reader_that_has_left_is_no_failure():
    theirs, ours = os.pipe()
    os.close(theirs)
    done = subprocess.run([*COMMAND, "ls"], stdout=ours, stderr=subprocess.PIPE)
    os.close(ours)
    assert (done.returncode, done.stderr) == (0, b"")


def test_what_is_left_running_writes_its_last_file_at_exit(tmp_path):
    _kept = filled("0 1 2T", name="run")
    program = (
        "import stepring as sr; b = sr.attach('run'); sr.Snapshotter(b, 'a'); sr.Recorder(b, 'b')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=60)
    assert len(sr.load(tmp_path / "a")) == len(sr.load(tmp_path / "b")) == 2
