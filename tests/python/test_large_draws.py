"""Large draws fail cleanly without the memory, and keep none of it."""

import subprocess
import sys

import pytest

import stepring as sr
from notation import filled

CAPPED = """
import resource
import numpy as np
import stepring as sr

def memory():
    # The bytes mapped, and the bytes in use.
    return [int(it) * resource.getpagesize() for it in open("/proc/self/statm").read().split()[:2]]

number = sr.Field((), "int32")
buffer = sr.create(None, sr.Schema(number, number), 2000)
writer = buffer.writer()
writer.reset(0)
for step in range(1500):
    writer.step(0, step, 1.0, False, False)
sampler, ids = buffer.sampler(), np.ones(2**23, "int64")

before = memory()[1]
sampler.sample(2**20)
# The batch's own 26 MB are kept for the next.
assert memory()[1] - before < 42 << 20, memory()[1] - before

resource.setrlimit(resource.RLIMIT_AS, (memory()[0] + (32 << 20),) * 2)
for call in [
    lambda: sampler.sample(2**25),
    lambda: sr.mix([sampler]).sample(2**25),
    lambda: buffer.sampler(order=sr.Prioritized()).sample(2**25),
    lambda: buffer.sampler(sr.Sequences(1000)).sample(2**16),
    lambda: buffer.sampler(sr.Transitions(1000, 0.9)).sample(2**15),
    lambda: buffer.get(ids),
    lambda: buffer.update_priorities(ids, 1.0),
]:
    try:
        call()
    except sr.NoSpace:
        print("refused")
print(len(sampler.sample(5)))
"""


def test_draws_keep_no_lists_and_abort_nothing_under_a_memory_cap():
    output = subprocess.check_output([sys.executable, "-c", CAPPED], text=True, timeout=300)
    assert output.split() == ["refused"] * 7 + ["5"]


@pytest.mark.parametrize("unit", [sr.Sequences(16), sr.Episodes(16)])
def test_the_limit_of_steps_is_checked_before_any_item_is_looked_for(unit):
    with pytest.raises(sr.NoSpace, match="limit"):
        filled()[0].sampler(unit).sample(2**27 // 16 + 1)


FORKED = """
import os, pathlib
import numpy as np
import stepring as sr

def helpers():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return sum(name.read_text().startswith("stepring-gather") for name in names)

def draw_until_helped():
    # After sharing has lost, up to 128 gathers are done alone.
    for _ in range(200):
        batch = sampler.sample(64)
        assert (batch.obs == batch.action[:, None]).all()
        if helpers():
            return True

buffer = sr.create(None, sr.Schema(sr.Field((1 << 16,), "uint8"), sr.Field((), "uint8")), 64)
writer = buffer.writer()
writer.reset(np.zeros(1 << 16, "uint8"))
for step in range(32):
    writer.step(step, np.full(1 << 16, step + 1, "uint8"), 1.0, False, False)
sampler = buffer.sampler()
if draw_until_helped():
    if os.fork() == 0:
        os._exit(0 if not helpers() and draw_until_helped() else 1)
    assert os.wait()[1] == 0
    print("helped")
"""


def test_a_forked_child_gathers_with_threads_of_its_own():
    done = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    if not done.stdout:
        pytest.skip("a gather is shared only with a second core")
