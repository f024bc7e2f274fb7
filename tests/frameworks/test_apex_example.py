"""The Ape-X example, as a user runs it, up to a lower goal."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import stepring as sr

EXAMPLE = Path(__file__).parents[2] / "examples" / "apex_dqn.py"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*options):
        command = [sys.executable, EXAMPLE, tmp_path, "--snapshot-every=0.5", *options]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def until(condition):
    while not condition():
        time.sleep(0.05)


@pytest.mark.timeout(600)
def test_it_outlives_a_collector_resumes_after_a_kill_and_learns(start, tmp_path):
    learner = start("--goal=501")
    assert learner.stdout.readline() == "starting with 0 updates and 0 steps\n"
    replay = sr.attach("apex")

    def lane():
        return replay.stats()["lanes"][0]

    until(lambda: lane()["steps_written"])
    victim = lane()["writer_pid"]
    os.kill(victim, signal.SIGKILL)
    until(lambda: lane()["writer_pid"] not in (None, victim))
    written = lane()["steps_written"]
    until(lambda: lane()["steps_written"] > written + 100)
    assert any("500 updates" in line for line in learner.stdout)

    learner.kill()
    until(lambda: all(lane["writer_pid"] is None for lane in replay.stats()["lanes"]))
    assert sr.list_buffers() == []

    resumed = start("--goal=100")
    output = resumed.communicate()[0]
    updates, steps = re.match(r"starting with (\d+) updates and (\d+) steps", output).groups()
    assert int(updates) >= 500
    assert int(steps) >= 2000
    assert (resumed.returncode, output.splitlines()[-1]) == (0, "solved")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert sr.list_buffers() == []
