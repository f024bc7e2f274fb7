"""Where a file's steps go: new buffers of any size, and buffers that exist."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import stepring as sr
from filing import SAMPLES, assert_holds, transitions, write
from stamping import unordered
from terminal import Terminal

pytestmark = pytest.mark.filterwarnings("error")
STEPS = transitions([4, 3, 5, 6, 2, 4])
SCHEMA = sr.Schema(sr.Field((2,), "float32"), sr.Field((), "int64"))
STACKED = SAMPLES / "tianshou031_stack4_lastobs.hdf5"
LANES = SAMPLES / "tianshou048_vector_wrapped.hdf5"


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "steps.h5", STEPS)


def test_a_name_is_taken_once(path):
    sr.load(path, "demos")
    assert_holds(sr.attach("demos"), STEPS)
    with pytest.raises(sr.AlreadyExists):
        sr.load(path, "demos")
    assert_holds(sr.load(path, "demos", exist_ok=True), STEPS)
    with pytest.raises(sr.Error, match="not from"):
        sr.load(LANES, "demos", exist_ok=True)


def test_a_buffer_in_a_file(path, tmp_path):
    sr.load(path, tmp_path / "buffer")
    assert_holds(sr.attach(tmp_path / "buffer"), STEPS)
    with pytest.raises(sr.Error):
        sr.load(path, path, exist_ok=True)
    assert_holds(sr.load(path), STEPS)


def test_a_smaller_capacity_keeps_the_newest_steps(path):
    assert_holds(sr.load(path, capacity=11), {key: values[-11:] for key, values in STEPS.items()})


def test_a_smaller_capacity_keeps_the_newest_steps_of_each_lane():
    whole, small = sr.load(LANES), sr.load(LANES, capacity=30)
    for lane in range(3):
        kept = small.read(lane).obs
        assert len(kept) == 10
        np.testing.assert_array_equal(kept, whole.read(lane).obs[-len(kept) :])


@pytest.mark.parametrize("capacity", [None, 1000])
@pytest.mark.parametrize("lanes", [1, 2, 4, 50])
def test_other_lanes_hold_every_step(lanes, capacity):
    buffer = sr.load(LANES, lanes=lanes, capacity=capacity)
    assert buffer.lanes == lanes
    assert unordered(buffer.read()) == unordered(sr.load(LANES).read())


@pytest.mark.parametrize(("lanes", "capacity"), [(9, 90), (3, 30), (1, 20)])
def test_a_split_episode_keeps_its_stacks(lanes, capacity):
    buffer = sr.load(STACKED, lanes=lanes, capacity=capacity)
    whole = sr.load(STACKED).read()
    assert unordered(buffer.read()) == unordered(whole[-min(capacity, len(whole)) :])


@pytest.mark.parametrize(
    "options", [{"lanes": 0}, {"capacity": 0}, {"lanes": -1}, {"lanes": 10**9}]
)
def test_impossible_sizes(path, options):
    with pytest.raises(sr.SchemaError):
        sr.load(path, **options)


def test_appending_starts_new_episodes(tmp_path):
    steps = transitions([6])
    buffer = sr.create(None, SCHEMA, 100)
    for part in (slice(0, 3), slice(3, 6)):
        buffer.load(write(tmp_path / "part.h5", {k: v[part] for k, v in steps.items()}))
    assert_holds(buffer, steps | {"step": [0, 1, 2, 0, 1, 2]})


def test_appending_uses_the_free_lanes_and_frees_them(path):
    buffer = sr.create(None, SCHEMA, 300, lanes=3)
    with buffer.writer(1):
        buffer.load(path)
        assert set(buffer.read().lane) == {0, 2}
        with buffer.writer(0), buffer.writer(2), pytest.raises(sr.NoFreeLane):
            buffer.load(path)
    assert unordered(buffer.read()) == unordered(sr.load(path).read())


def test_appending_converts_types_and_names_the_extras_left_out(tmp_path):
    columns = STEPS | {"action": STEPS["action"].astype("f4")[:, None], "logp": STEPS["reward"]}
    columns["x"] = columns.pop("obs").astype("f8")
    buffer = sr.create(None, SCHEMA, 100)
    with pytest.warns(UserWarning, match="logp"):
        buffer.load(write(tmp_path / "wide.h5", columns), keys={"obs": "x", "next_obs": "next_obs"})
    assert_holds(buffer, STEPS)


def test_appending_to_another_schema_names_the_field(path):
    wider = sr.Schema(sr.Field((3,), "float32"), SCHEMA.action)
    richer = sr.Schema(SCHEMA.obs, SCHEMA.action, extras={"logp": sr.Field((), "float32")})
    for schema, key in [(wider, "obs"), (richer, "logp")]:
        buffer = sr.create(None, schema, 100)
        with pytest.raises(sr.SchemaError, match=rf"steps\.h5.*{key}"):
            buffer.load(path)
        assert buffer.steps_written == 0


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large") / "large.h5", transitions([4_000_000]))


def interrupt_when_open(name):
    """Send Ctrl-C once this process has a file of that name, or its temporary, open."""

    def watch():
        while True:
            for fd in os.listdir("/proc/self/fd"):
                with contextlib.suppress(OSError):
                    if name in os.readlink(f"/proc/self/fd/{fd}"):
                        return os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


def test_ctrl_c_stops_a_load_and_an_export_and_leaves_nothing(large, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        interrupt_when_open(large.name)
        sr.load(large, "large")
    assert sr.list_buffers() == []
    buffer = sr.create(None, sr.Schema(sr.Field((2**20,), "uint8"), SCHEMA.action), 500)
    with pytest.raises(KeyboardInterrupt):
        interrupt_when_open("exported.h5")
        buffer.export(tmp_path / "exported.h5", "tianshou")
    assert not list(tmp_path.iterdir())


# A column that dawdles makes the load last, however fast the build is.
SLOW_LOAD = """
import sys, time, types
import numpy as np
import stepring as sr

class Slow:
    shape, dtype = (8, 1 << 20), np.dtype("uint8")

    def __getitem__(self, rows):
        time.sleep(0.3)
        return np.ones(self.shape, self.dtype)[rows]

if sys.argv[1] == "notebook":
    sys.modules["ipykernel"] = types.ModuleType("ipykernel")
sr.load({"obs": Slow(), "action": np.zeros(8), "terminated": np.arange(8) == 7})
print("done")
"""
PROGRESS = re.compile(rb"loading .* [\d.]+ [kM]?B/[\d.]+ MB")


def test_progress_shows_on_a_terminal_and_is_wiped():
    with Terminal("script", command=[sys.executable, "-c", SLOW_LOAD]) as terminal:
        assert terminal.status() == 0
        assert PROGRESS.search(terminal.received)
        assert terminal.text().split() == ["done"]


@pytest.mark.parametrize("host", ["script", "notebook"])
def test_progress_goes_to_a_pipe_only_in_a_notebook(host):
    ran = subprocess.run([sys.executable, "-c", SLOW_LOAD, host], capture_output=True)
    assert ran.returncode == 0
    assert PROGRESS.search(ran.stderr) if host == "notebook" else ran.stderr == b""
