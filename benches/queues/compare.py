"""Rollouts a second from two producers to 1, 2 and 4 consumers, each in a process of its own.

    python benches/queues/compare.py [--seconds 1] [--without-ray]

A rollout has 2,000 tokens on average, as int32 ids and float32 log-probabilities. Producers send
one at a time, or 32 in one call. Every lossless queue must deliver just the rows and tokens that
were sent. Then one producer sends single rows to a consumer that is waiting, to time the delay.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import contenders
from contenders import BATCH, CAPACITY, PRODUCERS

MEAN, CONSUMERS, GROUPS = 2000, (1, 2, 4), (1, BATCH)


def rollouts(group):
    """256 rollouts in groups. Each token is its rollout's length, so any row can be checked."""
    lengths = np.random.default_rng(0).lognormal(0, 0.5, 256)
    for own in np.split((lengths * MEAN / lengths.mean()).astype("int32"), 256 // group):
        tokens = np.repeat(own, own)
        yield tokens, tokens.astype("float32"), np.r_[0, own.cumsum(dtype="int64")]


class Worker:
    """What runs in each process. The driver calls its methods by name."""

    def __init__(self, context):
        self.is_sending, self.received = context.RawValue("b"), context.RawValue("q")
        self.sent_at, self.counts = context.RawValue("d"), context.RawArray("q", max(CONSUMERS))
        # These can reach a process only as it starts.
        self.queues = {group: context.Queue(CAPACITY // group) for group in GROUPS}

    def serve(self, pipe, number):
        self.number = number
        for method, *arguments in iter(pipe.recv, None):
            pipe.send(getattr(self, method)(*arguments))

    def join_ray(self, address):
        import ray

        ray.init(address, logging_level="error", log_to_driver=False)

    def open(self, contender, role, group):
        if isinstance(contender, contenders.Multiprocessing):
            contender.queue = self.queues[group]
        self.call = getattr(contender, role)(group)
        if role == "producer":
            sized = [(it, len(it[2]) - 1, len(it[0])) for it in rollouts(group)]
            self.groups = [(contender.prepare(it), rows, tokens) for it, rows, tokens in sized]

    def produce(self, start, seconds):
        time.sleep(max(0, start - time.monotonic()))
        rows = tokens = 0
        for group, own_rows, own_tokens in itertools.cycle(self.groups):
            self.call(group)
            rows, tokens = rows + own_rows, tokens + own_tokens
            if time.monotonic() > start + seconds:
                return rows, tokens

    def consume(self):
        rows = tokens = last = 0
        while True:
            was_sending, groups = self.is_sending.value, self.call(0.1)
            if not (groups or was_sending):
                return rows, tokens, last
            for ids, logprobs, offsets in groups:
                assert ids[0] == offsets[1] == logprobs[0]
                rows, tokens, last = rows + len(offsets) - 1, tokens + len(ids), time.monotonic()
            self.counts[self.number - PRODUCERS] = rows

    def send_singly(self, seconds):
        """Sends each row a millisecond or more after the one before has arrived."""
        self.received.value, end = 0, time.monotonic() + seconds
        for sent, (group, *_) in enumerate(itertools.cycle(self.groups)):
            while True:
                time.sleep(0.001)
                if self.received.value == sent:
                    break
            if time.monotonic() > end and sent > 0:
                break
            self.sent_at.value = time.monotonic()
            self.call(group)

    def time_delays(self):
        delays = []
        while self.is_sending.value:
            if self.call(0.1):
                delays.append(time.monotonic() - self.sent_at.value)
                self.received.value += 1
        return delays

    def idle(self, seconds):
        """The share of a core that waiting takes in this process."""
        began = time.process_time()
        assert not self.call(seconds)
        return (time.process_time() - began) / seconds

    def copy(self, group, start, seconds):
        """Copies rows into a ring as large as a lane, and copies the oldest out. Nothing else."""
        groups = [it[:2] for it in rollouts(group)] * (CAPACITY // PRODUCERS // 256)
        ring = [(tokens.copy(), logprobs.copy()) for tokens, logprobs in groups]
        time.sleep(max(0, start - time.monotonic()))
        for at in itertools.count():
            for slot, given in zip(ring[at % len(ring)], groups[at % len(ring)], strict=True):
                slot[:] = given
            [slot.copy() for slot in ring[(at + 1) % len(ring)]]
            if time.monotonic() > start + seconds:
                return at * group


class Pool:
    def __init__(self, context):
        self.shared, self.pipes = Worker(context), []
        for number in range(PRODUCERS + max(CONSUMERS)):
            ours, theirs = context.Pipe()
            context.Process(target=self.shared.serve, args=(theirs, number), daemon=True).start()
            theirs.close()
            self.pipes.append(ours)
        self.producers, self.consumers = self.pipes[:PRODUCERS], self.pipes[PRODUCERS:]

    def start(self, pipes, *call):
        """Gives a function that waits for the results."""
        for pipe in pipes:
            pipe.send(call)
        return lambda: [pipe.recv() for pipe in pipes]

    def open(self, contender, group):
        self.start(self.producers, "open", contender, "producer", group)()
        self.start(self.consumers, "open", contender, "consumer", group)()

    def rate(self, consumers, seconds, is_lossy):
        self.shared.is_sending.value, start = True, time.monotonic() + 0.02
        self.shared.counts[:] = [0] * max(CONSUMERS)
        consumed = self.start(self.consumers[:consumers], "consume")
        sent = np.sum(self.start(self.producers, "produce", start, seconds)(), axis=0)
        deadline = time.monotonic() + (0 if is_lossy else 30)
        while sum(self.shared.counts) < sent[0] and time.monotonic() < deadline:
            time.sleep(0.01)
        self.shared.is_sending.value = False
        rows, tokens, ends = np.transpose(consumed())
        assert is_lossy or [rows.sum(), tokens.sum()] == sent.tolist(), "rows were lost"
        return rows.sum() / (ends.max() - start)

    def delays(self, seconds):
        self.shared.is_sending.value = True
        timed = self.start(self.consumers[:1], "time_delays")
        self.start(self.producers[:1], "send_singly", seconds)()
        self.shared.is_sending.value = False
        return timed()[0]


def measure(pool, kind, seconds):
    """Prints one row of the table."""
    cells, waiting = [], ""
    for group in GROUPS:
        contender = kind(group)
        pool.open(contender, group)
        pool.rate(1 if kind.is_lossy else max(CONSUMERS), seconds / 5, kind.is_lossy)
        # Lossy consumers would each get the same rows.
        rates = [
            "-"
            if kind.is_lossy and count > 1
            else f"{pool.rate(count, seconds, kind.is_lossy):,.0f}"
            for count in CONSUMERS
        ]
        cells += rates
        if group == 1:
            median, worst = np.percentile(pool.delays(2 * seconds), [50, 99]) * 1e6
            (idle,) = pool.start(pool.consumers[:1], "idle", 2 * seconds)()
            waiting = f"{median:,.0f} | {worst:,.0f} | {idle:.2%}"
    print(f"| {kind.name} | {' | '.join(cells)} | {waiting} |", flush=True)


def measure_on_ray(pool, seconds):
    import ray
    from ray.cluster_utils import Cluster

    cluster, paths = Cluster(), [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RAY_TMPDIR=folder, RAY_worker_niceness="0")
        os.environ.update(PYTHONPATH=os.pathsep.join(paths))
        try:
            # TransferQueue reserves a CPU for each of its two actors.
            options = {"num_cpus": 2, "object_store_memory": 1 << 30, "include_dashboard": False}
            cluster.add_node(node_ip_address="127.0.0.1", **options)
            ray.init(cluster.address, logging_level="error", log_to_driver=False)
            pool.start(pool.pipes, "join_ray", cluster.address)()
            for kind in contenders.RayActor, contenders.TransferQueue:
                measure(pool, kind, seconds)
        finally:
            ray.shutdown()
            cluster.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="for each figure")
    parser.add_argument("--without-ray", action="store_true")
    options = parser.parse_args()
    if not options.without_ray and "LOOPBACK_ONLY" not in os.environ:
        # Ray probes outside addresses when it starts.
        loopback = Path(__file__).parents[2] / "scripts/loopback"
        os.execv(sys.executable, [sys.executable, loopback, sys.executable, *sys.argv])
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([] if options.without_ray else ["ray", "transfer_queue"])
    pool, seconds = Pool(context), options.seconds
    rates = [f"{group} a call, {count} consumers" for group in GROUPS for count in CONSUMERS]
    header = ["", *rates, "median delay, us", "99%, us", "idle CPU"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for kind in contenders.Stepring, contenders.Lossy, contenders.Multiprocessing:
        measure(pool, kind, seconds)
    copies = []
    for group in GROUPS:
        copied = pool.start(pool.producers, "copy", group, time.monotonic() + 0.1, seconds)()
        copies += [f"{sum(copied) / seconds:,.0f}", "-", "-"]
    print(f"| a bare copy in and out, in each of 2 processes | {' | '.join(copies)} | - | - | - |")
    # Ray starts only now, so that its own processes take no time from the others.
    if not options.without_ray:
        measure_on_ray(pool, seconds)
    for pipe in pool.pipes:
        pipe.send(None)


if __name__ == "__main__":
    main()
