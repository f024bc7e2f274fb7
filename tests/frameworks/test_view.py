"""`stepring view`, with no network. Rerun's own tool reads the recordings."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stepring as sr

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "files" / "lerobot_v3_video"


def offline(*words, **variables):
    environment = {key: it for key, it in os.environ.items() if "DISPLAY" not in key}
    command = [ROOT / "scripts" / "loopback", sys.executable, "-m", *words]
    done = subprocess.run(command, capture_output=True, text=True, env=environment | variables)
    if done.returncode == 77:
        pytest.skip(done.stderr)
    return done


def recorded(tmp_path, *words):
    """The rows of each entity, and all that Rerun prints of them."""
    done = offline("stepring", "view", *words, "--out", tmp_path / "out.rrd")
    assert done.returncode == 0 and not done.stderr, done.stderr
    printed = offline("rerun", "rrd", "print", tmp_path / "out.rrd", CI="1").stdout
    rows = {}
    # Rerun 0.23 adds a row of its own, an indicator, to each that is logged.
    for count, entity in re.findall(r"with (\d+) rows .*? - /(\S+) -(?!.*Indicator)", printed):
        rows[entity] = rows.get(entity, 0) + int(count)
    return rows, printed


def test_an_episode_of_a_data_set(tmp_path):
    rows, printed = recorded(tmp_path, SAMPLE, "--episode", "1")
    for entity in ["obs/images/top", "obs/images/wrist", "obs/state", "action", "task"]:
        assert rows[entity] == 5
    assert re.search(r"obs/images/top .*Image(:b|B)uffer", printed)
    assert re.search(r"/action .*Scalars", printed)


@pytest.mark.parametrize("kind", ["name", "file", "snapshot"])
def test_every_kind_of_field_and_the_last_observation(tmp_path, kind):
    obs = {
        "camera": sr.Field((3, 160, 160), "uint8", compression="jpeg"),
        "frames": sr.Field((8, 8), "uint8", stack=4),
        "depth": sr.Field((32, 32, 1), "float32"),
        "lidar": sr.Field((100,), "float16"),
    }
    extras = {"a b": sr.Field((), "S3"), "tokens": sr.Field((None,), "int32", max_length=9)}
    name = "live" if kind == "name" else tmp_path / "live"
    buffer = sr.create(name, sr.Schema(obs, sr.Field((), "bool"), extras=extras), 99)
    zeros = {key: np.zeros(field.shape, field.dtype) for key, field in obs.items()}
    with buffer.writer() as writer:
        for length in (2, 20):
            writer.reset(zeros)
            for step in range(length):
                more = {"a b": b"\xff", "tokens": np.arange(step % 3)}
                writer.step(True, zeros, 1, False, step == length - 1, extras=more)
    if kind == "snapshot":
        buffer.save(name := tmp_path / "saved.h5")
    rows, _ = recorded(tmp_path, name, "--episode", "1")
    assert [rows[f"obs/{key}"] for key in obs] == [21] * 4
    assert rows["reward"] == rows["tokens"] == rows["truncated"] == 20


@pytest.mark.parametrize(
    ("words", "cause"),
    [([SAMPLE, "--episode", "3"], "no episode 3"), ([SAMPLE], "no display"), (["none"], "none")],
)
def test_a_failure_is_one_line(words, cause):
    done = offline("stepring", "view", *words)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1
