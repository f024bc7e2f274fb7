"""Sampling from another Ray node, against a Ray actor that holds Tianshou's buffer.

    python benches/cluster.py

Both nodes are on this machine, in a network namespace that has only loopback. The learner is on
one and every row on the other, so the figures hold Ray's costs but not a real network's.
"""

import collections
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import ray
from ray.cluster_utils import Cluster

import stepring as sr
import stepring.ray

EPISODE, SECONDS, REPEATS = 1000, 0.5, 3
IN_FLIGHT = 4
REMOTE = {"num_cpus": 0, "resources": {"remote": 0.01}}


@dataclass(frozen=True)
class Workload:
    name: str
    obs: sr.Field
    action: sr.Field
    steps: int
    batch: int
    prioritized: bool = False

    def frames(self):
        """One episode's observations. Each begins with its step, modulo 100."""
        frames = np.ones((EPISODE + 1, *self.obs.shape), self.obs.dtype)
        frames.reshape(EPISODE + 1, -1)[:, 0] = np.arange(EPISODE + 1) % 100
        return frames

    def check(self, obs, next_obs):
        assert len(obs) == self.batch
        frames = np.stack([obs, next_obs]).reshape(2, self.batch, self.obs.stack, -1)
        step, next_step = frames[:, :, -1, 0]
        # Tianshou has no observation for the end of an episode.
        assert (((step + 1) % 100 == next_step) | (step == 99)).all()


VECTOR = sr.Field(17, "float32"), sr.Field(6, "float32"), 200_000, 256
WORKLOADS = [
    Workload("vectors, uniform", *VECTOR),
    Workload("vectors, prioritized", *VECTOR, prioritized=True),
    Workload(
        "frames, uniform", sr.Field((84, 84), "uint8", stack=4), sr.Field((), "int64"), 20_000, 32
    ),
]


@ray.remote(**REMOTE)
class TianshouActor:
    def fill(self, work):
        from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer

        step, frames = np.arange(work.steps) % EPISODE, work.frames()
        done = step == EPISODE - 1
        rows = Batch(
            obs=frames[step],
            act=np.zeros((work.steps, *work.action.shape), work.action.dtype),
            rew=np.zeros(work.steps),
            terminated=done,
            truncated=np.zeros_like(done),
            done=done,
        )
        options = {"stack_num": work.obs.stack, "ignore_obs_next": work.obs.stack > 1}
        if work.obs.stack == 1:
            rows.obs_next = frames[step + 1]
        if work.prioritized:
            self.buffer = PrioritizedReplayBuffer(work.steps, 0.6, 0.4, **options)
            self.buffer.init_weight(np.arange(work.steps))
        else:
            self.buffer = ReplayBuffer(work.steps, **options)
        self.buffer.set_batch(rows)
        self.buffer._size, self.buffer.last_index[0] = work.steps, work.steps - 1

    def sample(self, n, priorities):
        """In its favour, priorities come with the call, and only the needed arrays go back."""
        if priorities:
            self.buffer.update_weight(*map(np.concatenate, zip(*priorities, strict=True)))
        batch, ids = self.buffer.sample(n)
        keys = ("obs", "act", "rew", "terminated", "truncated", "obs_next", "weight")
        return {key: batch[key] for key in keys if key in batch} | {"id": ids}


def from_tianshou(actor, work, in_flight, batches_a_call=1):
    calls, priorities = collections.deque(), []
    values = np.random.default_rng(0).random(work.batch)
    try:
        while True:
            while len(calls) < in_flight:
                calls.append(actor.sample.remote(work.batch * batches_a_call, priorities))
                priorities = []
            rows = ray.get(calls.popleft())
            for start in range(0, len(rows["id"]), work.batch):
                batch = {key: column[start : start + work.batch] for key, column in rows.items()}
                if work.prioritized:
                    priorities.append((batch["id"], values))
                yield batch["obs"], batch["obs_next"]
    finally:
        ray.get(list(calls))


def from_stepring(buffer, work, **options):
    sampler = buffer.sampler(order=sr.Prioritized(0.6, 0.4) if work.prioritized else sr.Uniform())
    values = np.random.default_rng(0).random(work.batch)
    with contextlib.closing(sampler.batches(work.batch, **options)) as batches:
        for batch in batches:
            if work.prioritized:
                sampler.update_priorities(batch.id, values)
            yield batch.obs, batch.next_obs


@ray.remote(**REMOTE)
def collect(buffer, work):
    """Returns the seconds that a step took."""
    frames, action = list(work.frames()), np.zeros(work.action.shape, work.action.dtype)
    with buffer.writer() as writer:
        began = time.perf_counter()
        for _ in range(work.steps // EPISODE):
            writer.reset(frames[0])
            for step in range(1, EPISODE + 1):
                writer.step(action, frames[step], 0.0, step == EPISODE, False)
        return (time.perf_counter() - began) / work.steps


def microseconds(batches, work):
    """The median over a few runs, each much longer than what can be drawn ahead."""
    times = []
    with contextlib.closing(batches):
        for pair in itertools.islice(batches, 100):
            work.check(*pair)
        for _ in range(REPEATS):
            count, began = 0, time.perf_counter()
            while (seconds := time.perf_counter() - began) < SECONDS or count < 200:
                pair, count = next(batches), count + 1
            work.check(*pair)
            times.append(seconds / count * 1e6)
    return statistics.median(times)


def call_cost(buffer):
    """Microseconds of the learner's CPU for one call to one shard, with one row in the answer."""
    sampler, calls = buffer.sampler(), 1000
    began = time.process_time()
    for _ in range(calls):
        sampler.sample(1)
    return (time.process_time() - began) / calls * 1e6


def measure(actor, work):
    schema, capacity = sr.Schema(work.obs, work.action), work.steps * 21 // 20
    with stepring.ray.create("bench", schema, capacity, resource="remote") as buffer:
        ray.get(actor.fill.remote(work))
        write = ray.get(collect.remote(buffer, work))
        size = sum(column.nbytes for _, column in buffer.sample(work.batch).items())
        # As many as `batches` takes in one call.
        many = min(21, (8 << 20) // size)
        sources = {
            "stepring, batches()": from_stepring(buffer, work),
            "stepring, prefetch=0": from_stepring(buffer, work, prefetch=0),
            "Tianshou, call by call": from_tianshou(actor, work, 1),
            f"Tianshou, {IN_FLIGHT} calls in flight": from_tianshou(actor, work, IN_FLIGHT),
            f"Tianshou, 2 calls of {many} batches": from_tianshou(actor, work, 2, many),
        }
        print(f"\n{work.name}: batches of {work.batch}, {size / 1e3:,.0f} kB")
        times = {name: microseconds(batches, work) for name, batches in sources.items()}
        for name, taken in times.items():
            ratio = taken / times["stepring, batches()"]
            print(f"  {name:34}{taken:8,.0f} µs a batch {ratio:6.1f}x")
        print(f"  {'a step written':34}{write * 1e6:8.1f} µs")
        if work is WORKLOADS[0]:
            print(f"  {'a call to a shard':34}{call_cost(buffer):8,.0f} µs of the learner's CPU")


def main():
    if "LOOPBACK_ONLY" not in os.environ:
        loopback = Path(__file__).parents[1] / "scripts/loopback"
        os.execv(sys.executable, [sys.executable, loopback, sys.executable, __file__])
    cluster = Cluster()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.environ.update(STEPRING_DIR=folder, RAY_worker_niceness="0")
        try:
            for name in ("learner", "remote"):
                cluster.add_node(
                    resources={name: 1},
                    object_store_memory=1 << 30,
                    node_ip_address="127.0.0.1",
                    include_dashboard=False,
                )
            ray.init(address=cluster.address, logging_level="warning")
            actor = TianshouActor.remote()
            for work in WORKLOADS:
                measure(actor, work)
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main()
