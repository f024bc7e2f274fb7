"""`stepring convert`, and `inspect --values`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import stepring as sr
from filing import assert_holds, transitions, write

STEPS = transitions()


def run(*words):
    words = [sys.executable, "-m", "stepring", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=60)


@pytest.fixture
def source(tmp_path):
    np.savez(path := tmp_path / "source.npz", **STEPS, task=["pick"] * 12)
    return path


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [("a.h5", [], "snapshot"), ("a.npz", [], "d4rl"), ("a-v0", ["--format", "minari"], "minari")],
)
def test_a_conversion_keeps_the_steps(source, tmp_path, name, options, kind):
    done = run("convert", source, tmp_path / name, "--json", *options)
    assert json.loads(done.stdout) == {"path": str(tmp_path / name), "steps": 12}, done.stderr
    assert_holds(sr.load(tmp_path / name), STEPS)
    assert json.loads(run("inspect", tmp_path / name, "--json").stdout)["format"] == kind
    assert sr.list_buffers() == []


def test_nothing_is_dropped_unasked(source, tmp_path):
    target, odd = tmp_path / "out.h5", write(tmp_path / "odd.h5", STEPS | {"weights": [1, 2]})
    for words, asking in [
        ([source, target, "--format", "tianshou"], ["--without", "task"]),
        ([odd, target], ["--partial"]),
    ]:
        done = run("convert", *words)
        assert done.returncode == 1 and " ".join(asking) in done.stderr and not target.exists()
        assert run("convert", *words, *asking).returncode == 0
        target.unlink()
    assert "--without next_obs" in run("convert", source, target, "--format", "lerobot").stderr
    assert "source itself" in run("convert", source, source).stderr
    assert "--format" in run("convert", source, target, "--without", "task").stderr


def test_a_snapshot_keeps_its_metadata(source, tmp_path):
    sr.load(source).save(tmp_path / "a.h5", metadata={"update": 7})
    assert run("convert", tmp_path / "a.h5", tmp_path / "b.h5").returncode == 0
    assert sr.load(tmp_path / "b.h5").metadata == {"update": 7}


def test_inspect_describes_the_values(tmp_path):
    reward = np.array([np.nan] + [2.0] * 11)
    path = write(tmp_path / "steps.h5", STEPS | {"reward": reward})
    values = json.loads(run("inspect", path, "--values", "--json").stdout)["values"]
    np.testing.assert_allclose(values["obs"]["mean"], STEPS["obs"].mean(0, float))
    assert values["reward"]["nonfinite"] == 1
    lines = [line.split() for line in run("inspect", path, "--values").stdout.splitlines()]
    obs = STEPS["obs"]
    assert ["reward", "2.00", "0.00", "2.00", "2.00", "1"] in lines
    assert ["obs", *(f"{it:.2f}" for it in (obs.mean(), obs.std(), 0, obs.max())), "0"] in lines
    assert "values" not in json.loads(run("inspect", path, "--json").stdout)
