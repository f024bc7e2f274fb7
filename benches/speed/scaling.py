"""How stepring's costs grow with lanes, steps and the size of a row."""

import multiprocessing
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import stepring as sr
from ours import Stepring, filled, settled
from timing import Contest, microseconds
from workloads import WORKLOADS

SIZES = [(lanes, 1_000_000) for lanes in (1, 16, 256, 4096)] + [(16, 100_000), (16, 10_000_000)]


def step_every_lane(name: str, lanes: int, started) -> None:
    writer = sr.attach(name).vector_writer(lanes, autoreset="next_step")
    obs, action, reward, next_obs, *flags = WORKLOADS["mujoco"].steps(np.zeros(lanes, int)).values()
    writer.reset(obs)
    started.set()
    while True:
        writer.step(action, next_obs, reward, *flags)


def live_sample(name: str, lanes: int) -> float:
    """While another process writes to every lane, flat out."""
    sampler, spawn = settled(sr.attach(name)).sampler(), multiprocessing.get_context("spawn")
    started = spawn.Event()
    collector = spawn.Process(target=step_every_lane, args=(name, lanes, started), daemon=True)
    collector.start()
    try:
        assert started.wait(60)
        return microseconds(partial(sampler.sample, 256), seconds=1)
    finally:
        collector.kill()
        collector.join()


def private_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1000


def attach_and_draw(path: str) -> tuple[float, float, float]:
    """Milliseconds to attach, and the private memory that each kind of sampler adds."""
    before = private_megabytes()
    attaching = microseconds(partial(sr.attach, path), seconds=0.05) / 1000
    memory = []
    for order in (sr.Uniform(), sr.Prioritized()):
        sampler = sr.attach(path).sampler(order=order)
        sampler.sample(256)
        memory.append(private_megabytes() - before)
    return attaching, *memory


def on_shared(name: str, lanes: int, steps: int, operation: str):
    ours = Stepring(replace(WORKLOADS["mujoco"], capacity=steps), lanes, name)
    return getattr(ours, operation)()


def by_size() -> None:
    names = {size: f"scaling-{os.getpid()}-{at}" for at, size in enumerate(SIZES)}
    buffers = {}
    try:
        for (lanes, steps), name in names.items():
            buffers[lanes, steps] = filled(
                replace(WORKLOADS["mujoco"], capacity=steps), lanes, name
            )
        with Contest(len(SIZES)) as contest:
            costs = {
                size: process.submit(attach_and_draw, name).result()
                for (size, name), process in zip(names.items(), contest.processes, strict=True)
            }
            times = [
                contest.run(
                    {
                        size: partial(on_shared, name, *size, operation)
                        for size, name in names.items()
                    }
                )
                for operation in ("sample", "prioritized", "step")
            ]
        print(
            "| lanes | steps | sample | all lanes live | prioritized | step | attach "
            "| private MB, uniform | private MB, prioritized |"
        )
        print("| --- " * 9 + "|")
        for size, name in names.items():
            live = live_sample(name, size[0])
            sample, prioritized, step = (column[size] for column in times)
            attach, uniform_memory, tree_memory = costs[size]
            print(
                f"| {size[0]:,} | {size[1]:,} | {sample:.0f} | {live:.0f} | {prioritized:.0f} "
                f"| {step:.2f} | {attach * 1000:.0f} | {uniform_memory:.1f} | {tree_memory:.1f} |"
            )
    finally:
        for size in buffers:
            sr.remove(names[size])


def leasing(row_bytes: int):
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((row_bytes,), "uint8")}), 256)
    buffer.writer().extend({"x": np.ones((256, row_bytes), np.uint8)})
    sampler = buffer.sampler()

    def lease():
        with sampler.lease(32) as items:
            return [item.x for item in items]

    return lease, None


def write_then_draw(rows: int, capacity: int):
    """One step, then 256 sequences of 4: a sampler must not look at the old rows again."""
    number = sr.Field((), "float32")
    buffer = sr.create(None, sr.Schema(number, number), capacity)
    writer, zeros = buffer.writer(), np.zeros(rows, np.float32)
    steps = dict.fromkeys(["obs", "action", "reward", "next_obs", "truncated"], zeros)
    writer.extend(steps | {"terminated": np.arange(rows) % 200 == 0})
    sampler = settled(buffer).sampler(sr.Sequences(4))
    return lambda: (writer.step(0.0, 0.0, 0.0, False, False), sampler.sample(256)), None


def atari_256(cores: int):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return Stepring(replace(WORKLOADS["atari"], batch=256)).sample()


def main() -> None:
    print("Microseconds a call, on MuJoCo-sized steps:\n")
    by_size()
    with Contest(3) as contest:
        leases = contest.run({size: partial(leasing, size) for size in (64, 1 << 13, 1 << 20)})
        print("\nLeasing 32 items and viewing each:")
        print(*(f"  rows of {size:,} bytes: {each:.0f}" for size, each in leases.items()), sep="\n")
        fills = [(10_000, 10_000), (10_000, 10_000_000), (10_000_000, 10_000_000)]
        turns = contest.run({fill: partial(write_then_draw, *fill) for fill in fills})
        print("A step, then 256 sequences of 4:")
        for (rows, capacity), each in turns.items():
            print(f"  {rows:,} rows of {capacity:,}: {each:.0f}")
        gathers = contest.run({cores: partial(atari_256, cores) for cores in (1, 2)})
        print("Atari, sample 256:")
        print(*(f"  on {cores} cores: {each:.0f}" for cores, each in gathers.items()), sep="\n")


if __name__ == "__main__":
    main()
