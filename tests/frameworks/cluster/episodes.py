"""Episodes and disabled steps, in a shard on another node and one on this."""

import sys

import numpy as np
import pytest
import ray
from nodes import started

import stepring as sr
import stepring.ray

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

NUMBER = sr.Field((), "int64")
SCHEMA = sr.Schema({"x": NUMBER}, NUMBER, None, {"even": sr.Field((), "bool")})


def write(buffer, first):
    with buffer.writer() as writer:
        for start in (first, first + 10):
            at = np.arange(start, start + 4)
            writer.add_episode({"obs": {"x": [*at, -1]}, "action": at, "even": at % 2 == 0})


def test_episodes_are_listed_read_and_disabled_across_nodes():
    with started("a") as nodes, stepring.ray.create("episodes", SCHEMA, 100) as buffer:
        write(buffer, 0)
        nodes.run("a", write, buffer, 100)
        episodes = buffer.episodes()
        firsts = buffer.get(episodes.id, fields=["obs"])
        assert set(firsts.keys()) == {"obs", "id"} and sorted(firsts.obs.x) == [0, 10, 100, 110]
        far = buffer.episode(episodes.id[firsts.obs.x == 100][0])
        assert far.obs.x.tolist() == [100, 101, 102, 103]
        even = buffer.sampler(where="even", seed=0)
        assert set(even.sample(200).action) == {0, 2, 10, 12, 100, 102, 110, 112}

        steps = buffer.read()
        assert buffer.disable(steps.id[steps.action >= 3]) == 13 and buffer.enable(far.id[:1]) == 1
        left = [0, 1, 2, 100]
        assert sorted(steps.action[buffer.is_enabled(steps.id)]) == left
        assert set(even.sample(200).action) == {0, 2, 100}
        values, counts = np.unique(buffer.sampler(seed=0).sample(4000).action, return_counts=True)
        assert values.tolist() == left and np.abs(counts - 1000).max() < 150
        once = [sr.Uniform(replace=False), sr.Prioritized(replace=False), sr.Epochs(), sr.Fifo()]
        for order in once:
            assert sorted(buffer.sampler(order=order).sample(4).action) == left

        with pytest.raises(sr.SchemaError, match="describe"):
            buffer.describe()
        with pytest.raises(sr.SchemaError, match="episodes"):
            buffer.sampler(episodes=episodes.id)
        with pytest.raises(sr.SchemaError, match=r"rate_limit.*local"):
            buffer.sampler(rate_limit=sr.RateLimit(1, 1))
        with pytest.raises(sr.SchemaError, match="with its `save`"):
            sr.Snapshotter(buffer, "unused")
