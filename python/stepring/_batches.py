"""The iterator behind `batches`: drawing ahead on a thread, and moving to a torch device."""

from __future__ import annotations

import atexit
import contextlib
import functools
import operator
import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from queue import SimpleQueue
from typing import Any, TypeVar

from . import _arrays, _core
from ._batch import Batch
from ._errors import Error, SchemaError
from ._extras import require

_Item = TypeVar("_Item")

# The garbage collector may close an iterator while this thread holds a lock that `draw` needs.
_JOIN_SECONDS = 5

_Draw = Callable[[], Batch | None]
Transform = Callable[[Batch], Any]


def iterate_native(
    batches: _core.Batches, prefetch: int, device: Any, transform: Transform | None
) -> Iterator[Batch]:
    """`iterate` over the native loop of a sampler or a mix."""
    if prefetch:
        batches.check_may_prefetch()
    return iterate(batches.draw, prefetch, device, batches.prefetch, transform)


def iterate(
    draw: _Draw,
    prefetch: int,
    device: Any,
    begin_prefetch: Callable[[], _core.Prefetch] | None = None,
    transform: Transform | None = None,
) -> Iterator[Batch]:
    """What `draw` gives until it gives None: up to `prefetch` batches ahead, on `device`.

    With `begin_prefetch`, a batch that was drawn ahead counts only when the caller gets it.
    """
    if not hasattr(prefetch, "__index__") or operator.index(prefetch) < 0:
        raise SchemaError(f"prefetch is a number of batches, 0 or more, not {prefetch!r}")
    change = checked_transform(transform, device)

    def items(
        move: Callable[[Batch], _Item], set_up: Callable[[], None] = lambda: None
    ) -> Generator[_Item, None, None]:
        finish = move if change is None else lambda batch: move(change(batch))
        if prefetch and begin_prefetch:
            return _delivered(draw, begin_prefetch, finish, prefetch, set_up)
        return _drawn(_then(draw, finish), prefetch, set_up)

    if device is None:
        return items(lambda batch: batch)
    torch = require("torch", "torch")
    try:
        # An unusable device fails here, and "cuda" becomes this thread's current one.
        device = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise SchemaError(f"torch cannot use the device {device!r}: {error}") from None
    if device.type == "cuda":
        return _on_cuda(items, torch.cuda, device)
    return items(lambda batch: batch.to_torch(device))


def checked_transform(transform: Transform | None, device: Any) -> Transform | None:
    """`transform`, made to raise unless the loop and the device can take what it gives."""
    if transform is None:
        return None
    if not callable(transform):
        raise SchemaError(f"transform is a function of a Batch, not {transform!r}")

    def checked(batch: Batch) -> Any:
        changed = transform(batch)
        if changed is None:
            raise SchemaError("transform gave None: return the batch, also after changing it")
        if device is None or isinstance(changed, Batch):
            return changed
        if not isinstance(changed, Mapping):
            kind = type(changed).__name__
            raise SchemaError(f"transform gave a {kind}: for a device, return a Batch or a dict")
        return Batch(changed)

    return checked


def _then(draw: _Draw, finish: Callable[[Batch], _Item]) -> Callable[[], _Item | None]:
    return lambda: None if (batch := draw()) is None else finish(batch)


def _on_cuda(
    items: Callable[..., Generator[Any, None, None]], cuda: Any, device: Any
) -> Iterator[Batch]:
    side_stream = cuda.Stream(device)

    def upload(array: Any) -> Any:
        return array.to(device, non_blocking=True) if _arrays.is_tensor(array) else array

    def send(batch: Batch) -> tuple[Batch, Any]:
        # The GPU reads a pinned copy, never the batch. Torch's host allocator hands that copy's
        # memory out again only when the transfer is done.
        with cuda.device(device), cuda.stream(side_stream):
            return batch.to_torch().pin_memory()._map_parts(upload), side_stream.record_event()

    # A new thread begins on GPU 0, and would make a context there.
    with contextlib.closing(items(send, lambda: cuda.set_device(device))) as transfers:
        for batch, arrived in transfers:
            stream = cuda.current_stream(device)
            stream.wait_event(arrived)
            # Otherwise the side stream could reuse a freed tensor that a kernel has yet to read.
            batch._map_parts(functools.partial(_record_stream, stream))
            yield batch


def _record_stream(stream: Any, array: Any) -> None:
    if _arrays.is_tensor(array):
        array.record_stream(stream)


def _delivered(
    draw: _Draw,
    begin_prefetch: Callable[[], _core.Prefetch],
    finish: Callable[[Batch], _Item],
    depth: int,
    set_up: Callable[[], None],
) -> Generator[_Item, None, None]:
    """Hands over what a thread draws ahead. Where that stops, draws one batch and begins anew."""
    while True:
        prefetch = begin_prefetch()
        with contextlib.closing(_drawn(_then(prefetch.draw, finish), depth, set_up)) as ahead:
            prefetch.ask()
            while (item := next(ahead, None)) is not None and prefetch.deliver():
                yield item
                prefetch.ask()
        if (batch := draw()) is None:
            return
        yield finish(batch)


def _drawn(
    draw: Callable[[], _Item | None], prefetch: int, set_up: Callable[[], None]
) -> Generator[_Item, None, None]:
    with contextlib.ExitStack() as cleanup:
        if prefetch:
            ahead = _Ahead(draw, prefetch, set_up)
            cleanup.callback(ahead.stop)
            draw = ahead.take
        while (item := draw()) is not None:
            yield item


class _Ahead:
    """Calls `draw` on a thread of its own, keeping at most `depth` results in hand."""

    def __init__(self, draw: Callable[[], Any], depth: int, set_up: Callable[[], None]) -> None:
        self._pid = os.getpid()
        self._token = _core.Stop()
        self._stopped = False
        # Unlike other queues, these may be used from a finalizer that interrupted their own use.
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._work, args=(draw, depth, set_up), name="stepring-prefetch", daemon=True
        )
        self._thread.start()
        atexit.register(self.stop)

    def _work(self, draw: Callable[[], Any], room: int, set_up: Callable[[], None]) -> None:
        try:
            set_up()
            while not self._stopped and (item := self._token.run(draw)) is not None:
                self._results.put(item)
                if room > 1:
                    room -= 1
                else:
                    self._taken.get()
        except BaseException as error:
            if not self._stopped:
                self._results.put(error)
        self._results.put(None)

    def take(self) -> Any:
        if os.getpid() != self._pid:
            raise Error(
                "this iterator prefetches on a thread of the parent process: "
                "call batches() again after the fork"
            )
        item = self._results.get()
        if isinstance(item, BaseException):
            raise item
        self._taken.put(None)
        return item

    def stop(self) -> None:
        if self._stopped or os.getpid() != self._pid:
            return
        self._stopped = True
        atexit.unregister(self.stop)
        self._token.set()
        self._taken.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)
