"""The SAC example is stopped, killed and moved between machines, as a scheduler does it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stepring as sr

EXAMPLE = Path(__file__).parents[2] / "examples" / "sac_pendulum.py"


@contextlib.contextmanager
def job(folder, machine, *options):
    """Runs the example, and sees that it starts from its checkpoint and leaves nothing behind."""
    updates, steps = 0, 0
    if folder.exists():
        updates, steps = checkpoint(folder)["updates"], sr.load(folder / "replay").steps_written
    machine.mkdir(exist_ok=True)
    command = [sys.executable, EXAMPLE, folder, "--save-every=20", *options]
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    environment = os.environ | {"STEPRING_DIR": str(machine)}
    with subprocess.Popen(command, env=environment, text=True, **settings) as run:
        try:
            assert run.stdout.readline() == f"starting with {updates} updates and {steps} steps\n"
            yield run
            # The pipes close only when every collector has ended.
            assert "Traceback" not in run.communicate(timeout=120)[1]
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
            raise
    assert not list(machine.iterdir())


def checkpoint(folder):
    """The learner's state. It, the sampler's and the snapshot must all be of one update."""
    replay = sr.load(folder / "replay")
    saved = replay.metadata
    state = torch.load(folder / saved["learner"], weights_only=True)
    optimizer_steps = {int(it["step"]) for it in state["optimizer"]["state"].values()}
    assert optimizer_steps == {state["updates"]} == {saved["update"]}
    assert replay.steps_written >= 1000
    return state | {"sampler": saved["sampler"]}


@pytest.mark.timeout(600)
def test_it_resumes_from_one_moment_and_leaves_nothing_behind(tmp_path):
    folder, one, other = tmp_path / "run", tmp_path / "one", tmp_path / "other"
    with job(folder, one) as run:
        assert run.stdout.readline().startswith("20 updates")
        assert [path.name for path in one.iterdir()] == ["stepring.sac"]
        run.kill()
    killed = checkpoint(folder)["updates"]
    assert killed % 20 == 0

    with job(folder, other) as run:
        assert run.stdout.readline().startswith(f"{killed + 20} updates")
        os.killpg(run.pid, signal.SIGTERM)
    assert run.returncode == 143
    assert checkpoint(folder)["updates"] >= killed + 20

    # Without collectors, a run that is stopped on its way ends where one that is not does.
    twin = shutil.copytree(folder, tmp_path / "twin")
    with job(folder, one, "--collectors=0") as run:
        run.stdout.readline()
        run.terminate()
    goal = f"--updates={checkpoint(folder)['updates'] + 15}"
    for path in (folder, twin):
        with job(path, other, "--collectors=0", goal) as run:
            pass
        assert run.returncode == 0
    resumed, straight = checkpoint(folder), checkpoint(twin)
    assert resumed["sampler"] == straight["sampler"]
    torch.testing.assert_close(resumed["model"], straight["model"], rtol=0, atol=0)
