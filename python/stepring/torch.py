"""A buffer as a PyTorch dataset."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from . import Batch, Buffer, Epochs, Error, Fifo, SchemaError, attach
from ._buffer import _ALIKE, _STEPS
from ._extras import require
from ._options import Order, Unit

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["Dataset"]

_MAX_WORKERS = 1024
_STATE_REMEDY = "use num_workers=0, or torchdata's StatefulDataLoader and its state_dict"


def _place() -> tuple[int, int]:
    """This worker's number, and how many there are."""
    info = torch.utils.data.get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


class Dataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """An IterableDataset of whole batches of tensors, for `DataLoader(dataset, batch_size=None)`.

    Workers may be forked or spawned, and each has a random stream of its own. Where draws are
    counted (`Fifo`, `Epochs`, `max_uses`), the workers share out the lanes.

    Args:
        buffer: A Buffer, or its name.
        batch_size: The number of items in a batch.
        unit: As for `Buffer.sampler`.
        order: As for `Buffer.sampler`.
        seed: Gives every worker and every loop a repeatable stream. By default they are random.
        lanes: Draw only from these lanes. By default it draws from all.
        timeout: The most seconds to wait for each batch. By default it waits for ever.
        **options: Any other options of `Buffer.sampler`.
    """

    def __init__(
        self,
        buffer: Buffer | str | os.PathLike[str],
        batch_size: int,
        unit: Unit = _STEPS,
        order: Order = _ALIKE,
        *,
        seed: int | None = None,
        lanes: Iterable[int] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        if operator.index(batch_size) < 1:
            raise SchemaError(f"batch_size must be 1 or more, not {batch_size}")
        self.buffer = buffer if isinstance(buffer, Buffer) else attach(buffer)
        self.batch_size = batch_size
        self._seed, self._timeout = seed, timeout
        self._lanes = list(range(self.buffer.lanes) if lanes is None else lanes)
        self._options: dict[str, Any] = options | {"unit": unit, "order": order}
        self._in_passes = isinstance(order, Epochs)
        self._remembers_draws = isinstance(order, Fifo) or options.get("max_uses") is not None
        # A queue itself gives each item to one worker.
        self._takes = isinstance(order, Fifo) and self.buffer.queue is not None
        self._remembers_draws &= not self._takes
        # Bad options fail here, not in a worker.
        chosen = None if lanes is None else self._lanes
        self.buffer.sampler(seed=seed, lanes=chosen, **self._options)
        # A DataLoader starts new workers for each loop, and only shared memory outlives them.
        self._starts = torch.zeros(_MAX_WORKERS, dtype=torch.int64).share_memory_()
        self._sampler_by_pid: dict[int, Any] = {}
        # The pass of the loop that is running, and of one that a loaded state has yet to finish.
        self._loop_epoch: int | None = None
        self._resumed_epoch: int | None = None
        self._loaded_in: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """This process's position, as plain data, for a restart.

        Workers each have their own, which torchdata's `StatefulDataLoader` collects.
        """
        (worker, workers), sampler = _place(), self._sampler_by_pid.get(os.getpid())
        if sampler is None and torch.utils.data.get_worker_info() is None and self._starts.any():
            raise Error(f"the Dataset's position is in its workers: {_STATE_REMEDY}")
        return {
            "worker": [worker, workers],
            "starts": int(self._starts[worker]),
            "loop_epoch": self._loop_epoch,
            "sampler": None if sampler is None else sampler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop go on from a `state_dict`, as a sampler does."""
        worker, workers = _place()
        try:
            place, starts = list(state["worker"]), operator.index(state["starts"])
            loop_epoch, sampler_state = state["loop_epoch"], state["sampler"]
        except (KeyError, TypeError) as error:
            raise SchemaError(f"this is no state_dict of a Dataset: {error!r}") from None
        if place != [worker, workers]:
            raise SchemaError(
                f"the state is that of worker and workers {place}, not {[worker, workers]}: resume "
                "with the same num_workers"
            )
        samplers = {}
        if sampler_state is not None:
            lanes = None if self._takes else self._lanes_of(worker, workers)
            samplers[os.getpid()] = self.buffer.sampler(lanes=lanes, **self._options)
            samplers[os.getpid()].load_state_dict(sampler_state)
        self._sampler_by_pid, self._starts[worker] = samplers, starts
        self._loop_epoch = self._resumed_epoch = loop_epoch
        self._loaded_in = os.getpid() if samplers else None

    def _lanes_of(self, worker: int, workers: int) -> list[int]:
        shared_out = self._in_passes or self._remembers_draws
        return self._lanes[worker::workers] if shared_out else self._lanes

    def __iter__(self) -> Iterator[Batch]:
        worker, workers = _place()
        if self._loaded_in not in (None, os.getpid()):
            raise Error(f"a state that one process has loaded is no worker's: {_STATE_REMEDY}")
        lanes = self._lanes_of(worker, workers)
        if not lanes:
            return
        if os.getpid() not in self._sampler_by_pid:
            self._sampler_by_pid = {os.getpid(): self._start(worker, lanes)}
        sampler = self._sampler_by_pid[os.getpid()]
        if self._in_passes and workers > 1 and not sampler._supply()[0]:
            # Once any lane has an item, a worker with none has done its part of the pass.
            self._wait_for_an_item()
            if not sampler._supply()[0]:
                return
        resumed, self._resumed_epoch = self._resumed_epoch, None
        self._loop_epoch = sampler.epoch if resumed is None else resumed
        try:
            # A state from after a pass's last batch leaves nothing of that loop.
            if self._loop_epoch == sampler.epoch:
                yield from sampler.batches(self.batch_size, device="cpu", timeout=self._timeout)
        finally:
            self._loop_epoch = None

    def _wait_for_an_item(self) -> None:
        no_limits = dict.fromkeys(["max_uses", "rate_limit", "hindsight"])
        options: dict[str, Any] = {**self._options, **no_limits, "order": _ALIKE}
        every_lane = self.buffer.sampler(lanes=self._lanes, **options)
        if not every_lane._supply()[0]:
            every_lane.sample(1, timeout=self._timeout)

    def _start(self, worker: int, lanes: list[int]) -> Any:
        if worker >= _MAX_WORKERS:
            raise SchemaError(f"a Dataset serves {_MAX_WORKERS} workers at most: use fewer")
        earlier = int(self._starts[worker])
        if earlier and self._remembers_draws:
            raise Error(
                "a new worker would repeat the items that an earlier one drew: "
                "give the DataLoader persistent_workers=True, or make a new Dataset"
            )
        self._starts[worker] += 1
        seed = self._seed
        if seed is not None:
            stream = np.random.SeedSequence(seed, spawn_key=(worker, earlier))
            seed = int(stream.generate_state(1, np.uint64)[0])
        return self.buffer.sampler(seed=seed, lanes=None if self._takes else lanes, **self._options)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_sampler_by_pid": {}}
