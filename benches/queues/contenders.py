"""The queues that are measured. Each is made once, and opened in every producer and consumer.

A group is one or more rollouts: their tokens and log-probabilities end to end, and their offsets.
`put` sends one, and `get` gives a list of those that have come within `timeout`.
"""

import asyncio
import logging
import queue
import time
from collections import deque

import numpy as np

import stepring as sr

PRODUCERS, CAPACITY, BATCH, LONGEST = 2, 1024, 32, 32_768


class Stepring:
    name, is_lossy = "stepring queue", False

    def __init__(self, group):
        fields = {"tokens": "int32", "logprobs": "float32"}
        fields = {key: sr.Field((None,), it, max_length=LONGEST) for key, it in fields.items()}
        schema = sr.Schema.table(fields)
        self.buffer = sr.create(None, schema, CAPACITY, PRODUCERS, queue=not self.is_lossy)

    def prepare(self, group):
        tokens, logprobs, offsets = group
        if len(offsets) == 2:
            return {"tokens": tokens, "logprobs": logprobs}
        rows = [np.split(values, offsets[1:-1]) for values in (tokens, logprobs)]
        return {"tokens": sr.Ragged(rows[0]), "logprobs": sr.Ragged(rows[1])}

    def producer(self, group):
        writer = self.buffer.writer()
        return writer.add if group == 1 else writer.extend

    def consumer(self, group):
        sampler = self.buffer.sampler(order=sr.Fifo(partial=True))

        def get(timeout):
            try:
                batch = sampler.sample(BATCH, timeout=timeout)
            except sr.Timeout:
                return []
            return [(batch.tokens.values, batch.logprobs.values, batch.tokens.offsets)]

        return get


class Lossy(Stepring):
    name, is_lossy = "stepring Fifo, lossy", True


class Peer:
    is_lossy = False

    def prepare(self, group):
        return group


class Multiprocessing(Peer):
    name = "multiprocessing.Queue"

    def __init__(self, group):
        # The process that opens it fills this in, with one that it got when it started.
        self.queue = None

    def producer(self, group):
        return self.queue.put

    def consumer(self, group):
        def get(timeout):
            try:
                return [self.queue.get(timeout=timeout)]
            except queue.Empty:
                return []

        return get


class Mailbox:
    """The Ray actor. It holds small groups, and references to large ones in the object store."""

    def __init__(self, groups):
        self.queue = asyncio.Queue(groups)

    async def put(self, boxed):
        await self.queue.put(boxed[0])

    async def get(self, most, timeout):
        try:
            groups = [await asyncio.wait_for(self.queue.get(), timeout)]
        except asyncio.TimeoutError:
            return []
        return groups + [self.queue.get_nowait() for _ in range(min(most - 1, self.queue.qsize()))]


class RayActor(Peer):
    name, in_flight = "a Ray actor", 8

    def __init__(self, group):
        import ray

        self.key = f"mailbox-{time.monotonic_ns()}"
        actor = ray.remote(Mailbox).options(name=self.key, namespace="queues", num_cpus=0)
        self.actor = actor.remote(CAPACITY // group)
        ray.get(self.actor.get.remote(1, 0))

    def __getstate__(self):
        return {"key": self.key}

    def producer(self, group):
        import ray

        actor, calls = ray.get_actor(self.key, "queues"), deque()

        def put(rows):
            calls.append(actor.put.remote([rows if group == 1 else ray.put(rows)]))
            if len(calls) > self.in_flight:
                ray.get(calls.popleft())

        return put

    def consumer(self, group):
        import ray

        actor = ray.get_actor(self.key, "queues")

        def get(timeout):
            groups = ray.get(actor.get.remote(BATCH if group == 1 else 4, timeout))
            return groups if group == 1 else ray.get(groups)

        return get


class TransferQueue(Peer):
    """It has no bound and no wait of its own, short of a retry after seconds, so consumers poll."""

    name, fields = "TransferQueue", ("tokens", "logprobs")

    def __init__(self, group):
        import transfer_queue
        from omegaconf import OmegaConf

        backend = {"SimpleStorage": {"num_data_storage_units": 1}}
        options = {"controller": {"polling_mode": True}, "backend": backend}
        transfer_queue.init(OmegaConf.create(options))
        self.partition = f"rollouts-{time.monotonic_ns()}"

    def client(self):
        import transfer_queue

        logging.disable(logging.WARNING)
        transfer_queue.init()
        return transfer_queue.get_client()

    def prepare(self, group):
        import torch
        from tensordict import TensorDict

        *columns, offsets = map(torch.from_numpy, group)
        nested = [torch.nested.nested_tensor_from_jagged(it, offsets) for it in columns]
        return TensorDict(dict(zip(self.fields, nested, strict=True)), len(offsets) - 1)

    def producer(self, group):
        client = self.client()
        return lambda rows: client.put(rows, partition_id=self.partition)

    def consumer(self, group):
        client = self.client()

        def get(timeout):
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                meta = client.get_meta([*self.fields], group, self.partition, task_name="train")
                if meta.size:
                    rows = client.get_data(meta)
                    client.clear_samples(meta)
                    return [
                        (tokens.numpy(), logprobs.numpy(), (0, len(tokens)))
                        for tokens, logprobs in zip(
                            *(rows[it].unbind() for it in self.fields), strict=True
                        )
                    ]
                time.sleep(0.001)
            return []

        return get
