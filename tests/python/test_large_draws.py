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
