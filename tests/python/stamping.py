"""Collectors whose steps show where and when they were written, and what tests of files share."""

import itertools
import os
import time

import numpy as np
import pytest

import stepring as sr
from notation import flat

EPISODE = 7

forked = pytest.mark.parametrize("processes", ["fork"], indirect=True)


def stamped(name=None, capacity=1000, lanes=1, width=4, **options):
    schema = sr.Schema(sr.Field((width,), "int64"), sr.Field((), "int64"))
    return sr.create(name, schema, capacity, lanes, **options)


def stamp(writer, steps, width=4):
    """Step t goes from t to t + 1 with the action t. Every seventh ends an episode."""
    t = np.asarray(steps)
    obs = np.repeat(t[:, None], width, axis=1)
    ends, never = t % EPISODE == EPISODE - 1, np.zeros(len(t), bool)
    flags = {"terminated": ends, "truncated": never}
    writer.extend({"obs": obs, "next_obs": obs + 1, "action": t, "reward": t % 100, **flags})


def collect(ready, buffer):
    """Stamp steps for ever, as fast as possible."""
    writer, width = buffer.writer(), buffer.read().obs.shape[1]
    for start in itertools.count(0, 50):
        stamp(writer, range(start, start + 50), width)
        if start == 0:
            ready()


def actions(buffer):
    """The stamps in each lane, once every step is seen to be whole."""
    steps = buffer.read()
    assert (steps.obs == steps.action[:, None]).all()
    assert (steps.next_obs == steps.obs + 1).all()
    assert (steps.terminated == (steps.action % EPISODE == EPISODE - 1)).all()
    return [steps.action[steps.lane == lane].tolist() for lane in range(buffer.lanes)]


def names(folder):
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def flip(path, at, bit=0):
    with open(path, "r+b") as file:
        file.seek(at)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1 << bit]))


def reboot(path):
    """Make a file-backed buffer look as if it was last used in another boot."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        boot = int(file.read().replace("-", "")[:16], 16)
    with open(path, "rb") as file:
        flip(path, file.read(1024).index(boot.to_bytes(8, "little")))


def unordered(batch, ignore=("id", "lane", "episode", "step")):
    """The steps of a batch as sorted bytes, for buffers that hold them in different lanes."""
    columns = [values for key, values in sorted(flat(batch).items()) if key not in ignore]
    return sorted(
        b"".join(it[row : row + 1].tobytes() for it in columns) for row in range(len(batch))
    )
