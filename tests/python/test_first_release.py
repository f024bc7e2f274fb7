"""Today's build beside the real first release: each reads the other's files rightly, or refuses."""

import contextlib
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

import stepring as sr
from notation import assert_same
from pages import ROOT
from stamping import actions, stamp, stamped

# The first test may have to build the release.
pytestmark = pytest.mark.timeout(1200)

# Writes a wrapped buffer with stacks, a mutable field and an open episode, and says what it holds.
WRITE = """
import json, os, sys
import numpy as np
import stepring as sr

name, ending = sys.argv[1:]
extras = {"note": sr.Field((), "float32", mutable=True)}
schema = sr.Schema(sr.Field((2,), "uint8", stack=3), sr.Field((), "int64"), extras=extras)
buffer, random = sr.create(name, schema, 60, 2), np.random.default_rng(0)
writers = [buffer.writer(), buffer.writer()]
with sr.Recorder(buffer, "recording"):
    for t in range(95):
        for writer in writers:
            if t % 10 == 0:
                writer.reset(random.integers(0, 256, 2))
            frame, ends = random.integers(0, 256, 2), t % 10 == 9
            writer.step(t, frame, t / 2, ends, False, extras={"note": t}, priority=t + 1)
buffer.update(buffer.read().id[:5], {"note": np.arange(5) - 9})
buffer.save("snapshot.h5")
np.savez("held.npz", **dict(buffer.read().items()))
np.savez("recorded.npz", **dict(sr.load("recording").read().items()))
print("written", flush=True)
if ending == "stays":
    sys.stdin.read()
    assert writers[0].step(95, [1, 2], 0, True, False) in buffer.read().id
elif ending == "dies":
    os._exit(0)
"""

# Fails unless the call is refused as a FormatError, whose message it prints.
REFUSE = """
import sys
import stepring as sr

path = sys.argv[2]
schema = sr.Schema(sr.Field((4,), "int64"), sr.Field((), "int64"))
try:
    eval(sys.argv[1])
except sr.FormatError as error:
    print(error)
else:
    sys.exit("it was not refused")
"""


@pytest.fixture(scope="module")
def release_path():
    return subprocess.check_output([ROOT / "scripts/first-release"], text=True).strip()


@pytest.fixture
def first_release(release_path, tmp_path, monkeypatch):
    """Runs a program on the first release, in the test's folder, for the length of a block."""
    monkeypatch.chdir(tmp_path)

    @contextlib.contextmanager
    def running(program, *arguments):
        with subprocess.Popen(
            [sys.executable, "-c", program, *arguments],
            env=os.environ | {"PYTHONPATH": release_path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            yield process.stdout.readline()
        assert process.returncode == 0

    return running


def saved(name):
    with np.load(name) as arrays:
        return dict(arrays)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["./ring", "named"])
@pytest.mark.parametrize("ending", ["exits", "dies"])
def test_what_the_first_release_wrote_in_this_boot_opens_whole(first_release, name, ending):
    with first_release(WRITE, name, ending) as line:
        assert line == "written\n"
    assert_same(sr.load("snapshot.h5").read(), saved("held.npz"))
    assert_same(sr.load("recording").read(), saved("recorded.npz"))
    buffer = sr.attach(name)
    assert_same(buffer.read(), saved("held.npz"))
    assert buffer.steps_written == 190

    with sr.Recorder(buffer, "recording") as recorder:
        buffer.writer().extend(buffer.read()[:3])
    assert (recorder.steps, recorder.missed) == (193, 0)


@pytest.mark.parametrize("name", ["./ring", "named"])
def test_a_buffer_that_the_first_release_has_open_is_refused_and_left_to_it(first_release, name):
    refusal = pytest.raises(sr.FormatError, match=r"first release.*upgrade that side")
    with first_release(WRITE, name, "stays"), refusal:
        sr.attach(name)
    buffer = sr.attach(name)
    assert buffer.steps_written == 191 and 95 in buffer.read().action


@pytest.mark.parametrize(
    ("call", "path"),
    [
        ("sr.attach(path)", "named"),
        ("sr.attach(path)", "./ring"),
        ("sr.create(path, schema, 1000, exist_ok=True)", "named"),
        ("sr.create(path, schema, 1000, exist_ok=True)", "./ring"),
        ("sr.load(path)", "snapshot.h5"),
        ("sr.load(path)", "snapshots"),
        ("sr.load(path)", "recording"),
        ("sr.create(None, schema, 1000, restore=path)", "snapshots"),
        ("sr.create(None, schema, 1000).load(path)", "recording"),
        ("sr.Recorder(sr.create(None, schema, 1000), path).close()", "recording"),
    ],
)
def test_the_first_release_refuses_what_is_newer(first_release, tmp_path, call, path):
    named = stamped("named")
    with stamped("./ring") as buffer:
        for each in (named, buffer):
            stamp(each.writer(), range(20))
        buffer.save("snapshot.h5")
        sr.Snapshotter(buffer, "snapshots").close()
        sr.Recorder(buffer, "recording").close()
    before = contents(tmp_path)
    with first_release(REFUSE, call, path) as message:
        assert "version 2" in message
    after = contents(tmp_path)
    assert {path: after.get(path) for path in before} == before
    assert actions(named) == [list(range(20))]


def test_a_buffer_that_was_migrated_is_refused_by_the_first_release(first_release):
    with first_release(WRITE, "./ring", "exits"):
        pass
    sr.attach("./ring").close()
    with first_release(REFUSE, "sr.attach(path)", "./ring") as message:
        assert "version 2" in message


def test_a_segment_that_needs_an_unknown_feature_is_refused_by_its_name(tmp_path):
    """The offsets are those of docs/design.md."""
    ring, feature = tmp_path / "ring", b"holograms"
    stamped(ring).close()
    data = bytearray(ring.read_bytes())
    schema_bytes, field_table, heads = (struct.unpack_from("Q", data, at)[0] for at in (56, 80, 88))
    start = 1024 + schema_bytes
    assert start + len(feature) <= field_table, "the name must fit in the padding"
    data[start : start + len(feature)] = feature
    struct.pack_into("Q", data, 160, len(feature))
    struct.pack_into("Q", data, 200, 0)
    struct.pack_into("Q", data, 200, zlib.crc32(data[:208] + data[1024:heads]))
    ring.write_bytes(data)
    with pytest.raises(sr.FormatError, match=r'the feature "holograms"'):
        sr.attach(ring)
    assert ring.read_bytes() == data
