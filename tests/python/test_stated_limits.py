"""Each stated limit is reached and then passed, under caps on memory and time."""

import pytest

from programs import run

# The caps are on processor time and on private memory, so that a loaded machine changes nothing.
CAPS = """
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
byte = sr.Field((), "uint8")
def nested(depth, leaf):
    for _ in range(depth):
        leaf = {"k": leaf}
    return leaf
def holds(fields, row, capacity=4, lanes=1):
    buffer = sr.create(None, sr.Schema.table(fields), capacity, lanes)
    buffer.writer().add(row)
    assert_same(buffer.sample(1)[0], sr.Batch([row])[0], ignore=["id"])
"""

AT_THE_LIMIT = {
    "fields": """
keys = [f"field {at}" for at in range(1024)]
holds(dict.fromkeys(keys, byte), {key: np.uint8(at % 251) for at, key in enumerate(keys)})
""",
    "nesting": "holds(nested(16, byte), nested(16, np.uint8(3)))",
    "key": "holds({'k' * 255: byte}, {'k' * 255: np.uint8(3)})",
    "axes": "holds({'x': sr.Field((1,) * 16, 'uint8')}, {'x': np.ones((1,) * 16, np.uint8)})",
    "stack": """
buffer, _ = filled("0 1 2", capacity=300, stack=256)
assert buffer.read().next_obs[-1].tolist() == [0] * 254 + [1, 2]
""",
    "lanes": """
lanes = 65_536
buffer = sr.create(None, scalar_schema(), 4 * lanes, lanes)
writer, envs = buffer.vector_writer(lanes, autoreset="disabled"), np.arange(lanes)
writer.reset(envs)
writer.step(envs, envs + 1, envs, envs < 0, envs < 0)
for order in (sr.Uniform(), sr.Prioritized(), sr.Fifo(), sr.Epochs()):
    batch = buffer.sampler(order=order).sample(256)
    assert (batch.next_obs == batch.obs + 1).all() and (batch.action == batch.obs).all()
assert (buffer.read().obs == envs).all() and buffer.stats()["steps"] == lanes
""",
    "readers": """
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
sampler = table(4).sampler()
leases = [sampler.lease(1).__enter__() for _ in range(128)]
try:
    sampler.lease(1).__enter__()
    sys.exit("one more was given")
except sr.NoSpace as error:
    assert "128" in str(error)
leases.pop().__exit__(None, None, None)
sampler.lease(1).__enter__()
""",
}

PAST_THE_LIMIT = [
    "sr.Schema.table({str(at): byte for at in range(1025)})",
    "sr.Schema.table({str(at): byte for at in range(300_000)})",
    "sr.Schema.table(nested(17, byte))",
    "sr.Schema.table(nested(100_000, byte))",
    "sr.Schema.table((cycle := {}, cycle.update(a=cycle, b=cycle))[0])",
    "sr.Schema.table(__import__('functools').reduce("
    "lambda it, _: dict.fromkeys('abcdefgh', it), range(15), byte))",
    "sr.Schema.from_example(nested(100_000, 1))",
    "sr.Schema.table({'k' * 256: byte})",
    "sr.Schema.table({'x': sr.Field((1,) * 17, 'uint8')})",
    "sr.Schema.table({'x': sr.Field((2**30 + 1,), 'uint8')})",
    "sr.Schema.table({'x': sr.Field((2**62, 2**62), 'uint8')})",
    "scalar_schema(stack=257)",
    "sr.create(None, scalar_schema(), 10**6, 65_537)",
    "sr.create(None, scalar_schema(), 2_000_000_001)",
    "sr.create(None, scalar_schema(), 10**30)",
    "sr.create('n' * 241, scalar_schema(), 10)",
    "table().vector_writer(10**12, autoreset='disabled')",
    "table().writer().add(nested(100_000, 1))",
    "table(4).sample(2**27 + 1)",
    "table(4).sampler().lease(10**12).__enter__()",
    "filled('0 1T')[0].sampler(sr.Sequences(10**12, pad=True)).sample(1)",
    "filled('0 1T')[0].sampler(sr.Sequences(1, burn_in=10**12)).sample(1)",
    "filled('0 1T')[0].sampler(sr.Episodes(10**12)).sample(1)",
    "filled('0 1T')[0].sampler(sr.Transitions(10**12, 0.9)).sample(1)",
]


@pytest.mark.parametrize("limit", AT_THE_LIMIT)
def test_a_limit_can_be_reached(limit):
    run(CAPS + AT_THE_LIMIT[limit])


def test_what_is_past_a_limit_is_refused():
    attempts = f"""
for attempt in {PAST_THE_LIMIT!r}:
    try:
        eval(attempt)
        print("accepted:", attempt)
    except (sr.SchemaError, sr.NoSpace, sr.NoFreeLane) as error:
        assert len(str(error)) < 2000, attempt
    except Exception as error:
        print(type(error).__name__, attempt)
"""
    assert run(CAPS + attempts) == []
