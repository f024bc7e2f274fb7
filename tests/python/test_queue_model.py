"""A small queue gives just the items that a ring too large to wrap gives, each once.

Writers never wait here: a call that times out must have changed nothing, and is repeated once some
consumer has drawn.
"""

import random

import numpy as np
import pytest

import stepring as sr

UNITS = [
    sr.Transitions(),
    sr.Sequences(3),
    sr.Sequences(4, stride=4, pad=False),
    sr.Sequences(4, stride=4, pad=True, burn_in=2),
    sr.Sequences(3, stride=3, pad=True, burn_in=1, closing_rows="rlds"),
    sr.Sequences(4, stride=3, cross_episodes=True),
    sr.Sequences(5, stride=3, cross_episodes=True, closing_rows="dreamer"),
    sr.Sequences(2, stride=5, pad=True),
    sr.Sequences(3, stride=2, pad=True, previous=["action"], n_step=2, gamma=0.5),
    sr.Episodes(),
    sr.Episodes(max_length=4),
]
LANES, STACK, WIDTH, LONGEST = 2, 3, 64, 7


def schema_of(storage):
    if storage == "columns":
        return sr.Schema(sr.Field((WIDTH,), "int32", stack=STACK), sr.Field((), "int64"))
    return sr.Schema(
        sr.Field((WIDTH,), "int32", stack=STACK, compression="lossless"),
        sr.Field((), "int64"),
        extras={"trail": sr.Field((None,), "int64", max_length=100)},
    )


def queue_of(unit, storage, rng):
    if storage != "bounded":
        return sr.create(None, schema_of(storage), LANES * rng.choice([22, 90]), LANES, queue=unit)
    fixed = sr.create(None, schema_of(storage), LANES * 200, LANES, queue=unit).nbytes
    bound = fixed + LANES * 28_000
    return sr.create(None, schema_of(storage), LANES * 200, LANES, queue=unit, max_bytes=bound)


def calls(rng, lane, has_trail):
    """A writer's calls without end, as names and arguments. Every step has an action of its own."""
    stamp = lane * 1_000_000

    def frame(stamp):
        return np.random.default_rng(stamp).integers(1 << 30, size=WIDTH, dtype="int32")

    while True:
        stamp, style = stamp + 100, rng.choice(["step", "add", "extend"])
        length, is_cut = rng.randint(1, LONGEST), rng.random() < 0.2
        first = [frame(stamp - back * (rng.random() < 0.3)) for back in range(STACK)][::-1]
        frames = first + [frame(stamp + 1 + at) for at in range(length)]
        rows = [
            {
                "obs": np.stack(frames[at : at + STACK]),
                "action": stamp + at,
                "next_obs": np.stack(frames[at + 1 : at + 1 + STACK]),
                "reward": 1.0,
                "terminated": at == length - 1 and not is_cut,
                "truncated": False,
            }
            | ({"trail": np.full(rng.randint(0, 100), stamp)} if has_trail else {})
            for at in range(length)
        ]
        if style == "extend":
            yield "extend", (rows,), {}
        elif style == "add":
            yield from (("add", (row,), {}) for row in rows)
        else:
            yield "reset", (rows[0]["obs"],), {}
            for row in rows:
                keys = ["action", "next_obs", "reward", "terminated", "truncated"]
                extras = {"extras": {"trail": row["trail"]}} if has_trail else {}
                yield "step", [row[key] for key in keys], extras


def items(batch):
    """Each item as a value that can be compared, without the padding that ends it."""
    for at in range(len(batch)):
        keep = batch.mask[at] if "mask" in batch else ...
        parts = [batch.id[at][keep], batch.action[at][keep], batch.obs[at][keep]]
        parts += [batch.previous.action[at]] if "previous" in batch else []
        parts += [batch.trail.lengths[at][keep]] if "trail" in batch else []
        yield tuple(np.asarray(part).tobytes() for part in parts)


def drain(sampler, draws=1_000_000, size=50):
    found = []
    for _ in range(draws):
        try:
            found += items(sampler.sample(size))
        except sr.NotEnoughData:
            break
    return found


@pytest.mark.parametrize("storage", ["columns", "heap", "bounded"])
@pytest.mark.parametrize("unit", UNITS, ids=range(len(UNITS)))
def test_every_item_is_given_once(unit, storage, tmp_path):
    rng = random.Random(f"{unit} {storage}")
    queue = queue_of(unit, storage, rng)
    ring = sr.create(None, schema_of(storage), 10_000, LANES)
    writers = [[it.writer(lane, timeout=0) for lane in range(LANES)] for it in (queue, ring)]
    consumers = [queue.sampler(unit, sr.Fifo(partial)) for partial in (False, False, True)]
    scripts = [calls(rng, lane, storage != "columns") for lane in range(LANES)]
    taken, timeouts = [], 0
    for _ in range(500):
        lane = rng.randrange(LANES)
        name, args, options = next(scripts[lane])
        for tries in range(200):
            written = queue.steps_written
            try:
                ids = getattr(writers[0][lane], name)(*args, **options)
                break
            except sr.Timeout:
                assert queue.steps_written == written and tries < 199
                timeouts += 1
                taken += drain(rng.choice(consumers), 1, rng.randint(1, 4))
        np.testing.assert_equal(getattr(writers[1][lane], name)(*args, **options), ids)
    for writer in writers[0] + writers[1]:
        writer.close()
    queue.save(tmp_path / "queue.h5")
    rest = drain(consumers[-1])

    assert timeouts > 10
    assert sorted(taken + rest) == sorted(drain(ring.sampler(unit, sr.Fifo(partial=True))))
    restored = sr.load(tmp_path / "queue.h5")
    assert sorted(drain(restored.sampler(unit, sr.Fifo(partial=True)))) == sorted(rest)
    stats = queue.stats()["queue"]
    assert stats["passed_over"] == sum(consumer.passed_over for consumer in consumers)
    ids = np.concatenate([np.frombuffer(item[0], "int64") for item in taken + rest])
    if not getattr(unit, "burn_in", 0):
        shown = len(np.unique(ids[ids >= 0]))
        assert shown + stats["passed_over"] + stats["depth"] == queue.steps_written
