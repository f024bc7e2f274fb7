"""The Gymnasium example, run as a user would."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import stepring as sr

EXAMPLE = Path(__file__).parents[2] / "examples" / "gymnasium_cartpole.py"

pytestmark = pytest.mark.parametrize("method", ["spawn", "fork"])


@contextlib.contextmanager
def running(folder, method, batches):
    command = [sys.executable, EXAMPLE, folder, "--start-method", method, "--batches", str(batches)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        try:
            yield run
            assert run.wait(60) == 0
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
            raise
    assert sr.list_buffers() == []
    assert len(sr.load(folder)) > 500


@pytest.mark.timeout(300)
def test_the_return_rises_and_the_dumps_roll(tmp_path, method):
    with running(tmp_path, method, 1500) as run:
        output = run.stdout.read()
    returns = [float(mean) for mean in re.findall(r"mean return +(\S+)", output)]
    # Pushing at random lasts about 22 steps.
    assert returns[-1] > max(returns[0], 120), returns
    assert str(tmp_path) in output
    assert len(list(tmp_path.iterdir())) == 3


def test_ctrl_c_leaves_a_dump_and_no_segment(tmp_path, method):
    with running(tmp_path, method, 10**9) as run:
        next(line for line in run.stdout if "mean return" in line)
        assert len(sr.list_buffers()) == 2
        os.killpg(run.pid, signal.SIGINT)
        assert str(tmp_path) in run.stdout.read()
