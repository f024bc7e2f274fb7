"""The behaviour-cloning example, run as a user would, with less training."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import stepring as sr

EXAMPLE = Path(__file__).parents[2] / "examples" / "behaviour_cloning.py"


@pytest.mark.timeout(300)
def test_the_cloned_policy_beats_a_random_one(tmp_path):
    options = ["--episodes", "120", "--updates", "500", "--trials", "40"]
    output = subprocess.check_output(
        [sys.executable, EXAMPLE, tmp_path / "carry", *options], text=True
    )
    cloned, at_random = map(int, re.findall(r"solves (\d+)%", output))
    assert cloned > at_random + 30, output
    held_out = [float(error) for error in re.findall(r"held out (\S+)", output)]
    assert held_out[-1] < 0.7 * held_out[0], output
    assert len(list(tmp_path.glob("carry/videos/*/*/*.mp4"))) == 1
    assert len(sr.load(tmp_path / "carry").episodes()) == 120
