"""Collectors and a learner in separate processes, flat out, on one shared buffer."""

import multiprocessing
import os
import statistics
import tempfile
import time
from functools import partial

import numpy as np

from libraries import cpprb_layout, tensordict
from ours import filled
from workloads import BLOCK, ENVS, WORKLOADS

FORK = multiprocessing.get_context("fork")
W = WORKLOADS["mujoco"]
# Collectors, learners, and idle loops that show what a busy neighbour costs without any sharing.
CASTS = {
    "each alone": [(1, 0, 0), (0, 1, 0)],
    "each beside a busy loop": [(1, 0, 1), (0, 1, 1)],
    "together": [(1, 1, 0)],
    "8 collectors": [(8, 1, 0)],
}


class Stepring:
    def __init__(self, _folder):
        self.buffer = filled(W, ENVS)

    def collector(self):
        writer, (obs, action, reward, next_obs, *flags) = self.buffer.writer(), W.steps(0).values()
        writer.reset(obs)
        return partial(writer.step, action, next_obs, reward, *flags)

    def learner(self):
        return partial(self.buffer.sampler().sample, W.batch)


class Cpprb:
    def __init__(self, _folder):
        import cpprb

        self.buffer = cpprb.MPReplayBuffer(W.capacity, cpprb_layout(W.block), ctx=FORK)
        for _ in range(0, W.capacity, BLOCK):
            self.buffer.add(**W.block)

    def collector(self):
        return partial(self.buffer.add, **W.steps(0))

    def learner(self):
        return partial(self.buffer.sample, W.batch)


class Torchrl(Cpprb):
    def __init__(self, folder):
        from torchrl.data import LazyMemmapStorage, ReplayBuffer

        storage = LazyMemmapStorage(W.capacity, scratch_dir=folder)
        self.buffer = ReplayBuffer(storage=storage, shared=True)
        for _ in range(0, W.capacity, BLOCK):
            self.buffer.extend(tensordict(W.block))

    def collector(self):
        return partial(self.buffer.add, tensordict(W.steps(0)))


def work(prepare, count, stop) -> None:
    call = prepare()
    while not stop.value:
        for _ in range(8):
            call()
        count.value += 8


def rates(buffer, collectors: int, learners: int, loops: int) -> np.ndarray:
    """Steps and batches a second."""
    roles = [buffer.collector] * collectors + [buffer.learner] * learners + [lambda: int] * loops
    # A cache line or two for each count, so that counting slows nobody.
    lines, stop = FORK.RawArray("q", 16 * len(roles)), FORK.RawValue("q")
    counts = [type(stop).from_buffer(lines, 128 * at) for at in range(len(roles))]
    processes = [
        FORK.Process(target=work, args=(*it, stop)) for it in zip(roles, counts, strict=True)
    ]
    for process in processes:
        process.start()
    while not all(count.value for count in counts):
        assert all(process.is_alive() for process in processes)
        time.sleep(0.01)
    time.sleep(0.3)
    before, started = np.array([count.value for count in counts]), time.perf_counter()
    time.sleep(0.4)
    each = ([count.value for count in counts] - before) / (time.perf_counter() - started)
    stop.value = 1
    for process in processes:
        process.join()
    return np.array([each[:collectors].sum(), each[collectors : collectors + learners].sum()])


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", RL_LOGGING_LEVEL="WARNING")
    print("Steps written and batches of 256 drawn, a second:\n")
    print(f"| | {' | '.join(CASTS)} |\n" + "| --- " * (len(CASTS) + 1) + "|")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for name, kind in {"stepring": Stepring, "cpprb": Cpprb, "TorchRL": Torchrl}.items():
            buffer = kind(folder)
            turns = [
                [sum(rates(buffer, *cast) for cast in casts) for casts in CASTS.values()]
                for _ in range(5)
            ]
            medians = [
                map(statistics.median, zip(*runs, strict=True)) for runs in zip(*turns, strict=True)
            ]
            cells = (f"{steps:,.0f} and {batches:,.0f}" for steps, batches in medians)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
