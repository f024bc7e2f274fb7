"""Two Ray nodes on this machine: collectors on each write to their node, and a learner samples all.

    pip install ray gymnasium
    python examples/ray_cluster.py

On a real cluster, `ray.init(address="auto")` takes the place of `two_local_nodes`.
"""

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
from ray.cluster_utils import Cluster

import stepring as sr
import stepring.ray

STEPS = {"first": 3_000, "second": 9_000}


@contextlib.contextmanager
def two_local_nodes(folder):
    """Each has a segment directory of its own, as two machines would."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    cluster = Cluster()
    try:
        for name in STEPS:
            (folder / name).mkdir()
            os.environ["STEPRING_DIR"] = str(folder / name)
            cluster.add_node(
                resources={name: 1}, node_ip_address="127.0.0.1", include_dashboard=False
            )
        ray.init(address=cluster.address, logging_level="warning")
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


@ray.remote
def collect(buffer, steps, seed):
    env = gym.make("CartPole-v1")
    env.action_space.seed(seed)
    with buffer.writer() as writer:  # a lane in this node's shared memory
        writer.reset(env.reset(seed=seed)[0])
        for _ in range(steps):
            action = env.action_space.sample()
            obs, reward, terminated, truncated, _ = env.step(action)
            writer.step(action, obs, reward, terminated, truncated, extras={"collector": seed})
            if terminated or truncated:
                writer.reset(env.reset()[0])


def draw(sampler, batches):
    return sr.Batch.cat(itertools.islice(sampler.batches(256), batches))


def check(what, got, expected, tolerance):
    print(f"{what}: {got:.3f} (expected {expected:.3f})")
    if not abs(got - expected) <= tolerance:
        raise SystemExit("that is too far off")


def learn(buffer):
    rows = draw(buffer.sampler(seed=0), 100)
    check("uniform draws from the second node", rows.collector.mean(), 0.75, 0.02)
    # CartPole moves its cart by the velocity, for 0.02 s a step.
    moved = rows.next_obs[:, 0] - rows.obs[:, 0]
    check("pairs that obey the physics", np.mean(abs(moved - 0.02 * rows.obs[:, 1]) < 1e-5), 1, 0)

    sampler = buffer.sampler(sr.Transitions(), sr.Prioritized(alpha=1, beta=1), seed=0)
    steps = buffer.read()
    sampler.update_priorities(steps.id, np.where(steps.collector == 0, 9.0, 1.0))
    rows = draw(sampler, 100)
    check("the same, with priority 9 on the first", rows.collector.mean(), 0.25, 0.02)
    check("the same, weighted", np.average(rows.collector, weights=rows.weight), 0.75, 0.02)


def main():
    schema = sr.Schema.from_env(gym.make("CartPole-v1"), extras={"collector": sr.Field((), "int8")})
    with tempfile.TemporaryDirectory() as name, two_local_nodes(folder := Path(name)):
        with stepring.ray.create("cartpole", schema, capacity=20_000) as buffer:
            collectors = [
                collect.options(resources={node: 1}).remote(buffer, steps, seed)
                for seed, (node, steps) in enumerate(STEPS.items())
            ]
            ray.get(collectors)
            print("steps on each node:", [shard["steps"] for shard in buffer.stats()["shards"]])
            learn(buffer)
        check("segments left", len(list(folder.glob("*/stepring.*"))), 0, 0)


if __name__ == "__main__":
    main()
