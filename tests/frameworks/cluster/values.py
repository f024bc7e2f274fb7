"""Compressed, joined, varying and text fields, from a shard on another node and one on this."""

import itertools
import sys
import threading

import numpy as np
import ray
from nodes import started

import stepring as sr
import stepring.ray

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

PIXELS = sr.Field((32, 32, 1), "uint8", stack=3, join_axis=-1, compression="lossless")
SCHEMA = sr.Schema(
    {"pixels": PIXELS, "task": sr.Field((), "str")},
    sr.Field((None,), "int32", max_length=9),
)
MAX_BYTES = 8 << 20


def write(buffer, first):
    """Everything in a step follows from its reward."""

    def obs(count):
        return {"pixels": np.full((32, 32, 1), count, np.uint8), "task": "é" * count}

    with buffer.writer() as writer:
        writer.reset(obs(first))
        for count in range(first + 1, first + 21):
            writer.step(np.arange(count % 10), obs(count), count, count == first + 20, False)


def check(batch):
    for at, count in enumerate(batch.reward.astype(int)):
        frames = np.maximum(np.arange(count - 3, count + 1), count - count % 100)
        assert (batch.obs.pixels[at] == frames[:-1]).all()
        assert (batch.next_obs.pixels[at] == frames[1:]).all()
        assert batch.next_obs.task[at] == "é" * count
        assert batch.action[at].tolist() == list(range(count % 10))
    return len(batch)


def check_neighbouring_steps(buffer):
    keys = ["obs", "next_obs", "action", "reward"]
    windows = buffer.sampler(sr.Windows(dict.fromkeys(keys, (-1, 0, 2))), sr.Prioritized())
    batch = windows.sample(16)
    assert all(check(sr.Batch({key: item[key] for key in keys})) == 3 for item in batch)
    assert (batch.mask.reward[:, 0] == (batch.reward[:, 1] % 100 > 1)).all()
    assert windows.update_priorities(batch.id, np.ones(16)) == 16
    batch = buffer.sampler(sr.Sequences(1, previous=keys)).sample(16)
    assert check(batch.previous[~batch.is_first[:, 0], 0]) > 0
    closed = buffer.sampler(sr.Episodes(closing_rows="rlds")).sample(2)
    assert closed.is_last.argmax(1).tolist() == [20, 20]

    def transform(batch):
        return check(batch), threading.current_thread().name

    batches = buffer.sampler().batches(4, transform=transform)
    assert set(itertools.islice(batches, 12)) == {(4, "stepring-prefetch")}


def test_values_cross_the_network_and_a_snapshot(tmp_path):
    with started("a") as nodes:
        with stepring.ray.create("values", SCHEMA, 100, max_bytes=MAX_BYTES) as buffer:
            write(buffer, 0)
            nodes.run("a", write, buffer, 100)
            assert 0 < buffer.nbytes == buffer.stats()["nbytes"] <= 2 * MAX_BYTES
            steps, sampler = buffer.read(), buffer.sampler(seed=0)
            assert check(steps) == 40 and check(sampler.sample(64)) == 64
            assert list(map(check, itertools.islice(sampler.batches(8), 5))) == [8] * 5
            with sampler.lease(4) as items:
                assert check(items) == 4
            chosen = buffer.get([[steps.id[30], -1], steps.id[[3, 39]]])
            assert check(chosen[1]) == 2 and not chosen.obs.pixels[0, 1].any()
            episodes = buffer.sampler(sr.Episodes(), seed=0).sample(2)
            assert check(episodes[0]) == 20
            check_neighbouring_steps(buffer)
            buffer.save(tmp_path)
        with stepring.ray.create("values", SCHEMA, 100, restore=tmp_path) as buffer:
            assert check(buffer.read()) == 40
