"""A buffer for DI-engine's pipelines."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import stepring as sr

from ._deferred import Deferred, Location, refuse
from ._ding_groups import draw_windows
from ._ding_records import as_records, as_row, group_keys, infer_schema, is_nested, stored
from ._extras import require

if TYPE_CHECKING:
    import ding.data.buffer as base
    import ding.data.buffer.middleware as middleware
else:
    base = require("ding.data.buffer", "ding")
    middleware = require("ding.data.buffer.middleware", "ding")

__all__ = ["Buffer"]

_DELETING_MIDDLEWARE = {
    "_use_time_check": "use_time_check deletes records: give the Buffer max_use= instead",
    "_staleness_check": "staleness_check deletes records: use a smaller size or sample_range",
}


class _Priorities(middleware.PriorityExperienceReplay):  # type: ignore[misc]
    """Keeps that middleware's settings and its place, where the fetcher looks, but no trees."""

    def __init__(self, settings: Any) -> None:
        self.alpha = settings.priority_power_factor
        self.order = sr.Prioritized(self.alpha, settings.IS_weight_power_factor, normalize="buffer")
        self.IS_weight = settings.IS_weight
        self.IS_weight_power_factor = settings.IS_weight_power_factor
        self.delta_anneal = settings.delta_anneal if settings.IS_weight else 0

    def __call__(self, action: str, chain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return chain(*args, **kwargs)

    def next_beta(self) -> float:
        beta: float = self.IS_weight_power_factor
        self.IS_weight_power_factor = min(1.0, beta + self.delta_anneal)
        return beta


class _Group(list[Any]):
    """Records that answer to their first one's `index` and `meta`, for the fetcher's priorities."""

    def __init__(self, records: list[Any]) -> None:
        super().__init__(records)
        vars(self).update(index=records[0].index, meta=records[0].meta)


class Buffer(base.Buffer):  # type: ignore[misc]
    """Takes the place of `DequeBuffer`.

    The first record fixes the keys and shapes of `size` rows, split over `lanes`, one for each
    process that pushes. If the buffer `name` exists it is used instead, and `size` may be left
    out. `max_use` does the work of the middleware `use_time_check`.
    """

    def __init__(
        self,
        size: int | None = None,
        sliced: bool = False,
        *,
        name: Location | None = None,
        lanes: int | None = None,
        max_use: int | None = None,
        seed: int | None = None,
        **unsupported: Any,
    ) -> None:
        refuse(unsupported, {})
        self._rows = Deferred(name, size, lanes, {"seed": seed, "max_uses": max_use})
        self._rows.check(sr.Uniform())
        super().__init__(self.buffer.capacity if size is None else size)
        self.sliced = sliced
        self._max_use = max_use
        self._random = np.random.default_rng(seed)
        self._priorities: _Priorities | None = None

    @property
    def buffer(self) -> sr.Buffer:
        """The stepring buffer, which exists from the first push on."""
        return self._rows.get()

    def use(self, func: Callable[..., Any]) -> Buffer:
        """Add middleware. `PriorityExperienceReplay` turns on the buffer's own priorities."""
        if refusal := _DELETING_MIDDLEWARE.get(getattr(func, "__name__", "")):
            raise sr.SchemaError(refusal)
        if isinstance(func, middleware.PriorityExperienceReplay):
            func = _Priorities(func)
            self._rows.check(func.order)
            self._priorities = func
        super().use(func)
        return self

    @base.apply_middleware("push")  # type: ignore[untyped-decorator]
    def push(self, data: Any, meta: dict[str, Any] | None = None) -> Any:
        """Write a record. Its priority may be in `meta` or in `data`."""
        meta = {} if meta is None else meta
        priority = meta.get("priority", data.get("priority", None) if is_nested(data) else None)
        buffer = self._rows.find()
        if buffer is None:
            buffer = self._rows.open(infer_schema(data, stored(meta)))
        row = as_row(data, stored(meta), buffer.schema)
        written = self._rows.writer().add(row, priority=priority)
        return base.BufferedData(data, str(written), meta)

    @base.apply_middleware("sample")  # type: ignore[untyped-decorator]
    def sample(
        self,
        size: int | None = None,
        indices: list[str] | None = None,
        replace: bool = False,
        sample_range: slice | None = None,
        ignore_insufficient: bool = False,
        groupby: str | None = None,
        unroll_len: int | None = None,
    ) -> list[Any]:
        """Draw `size` records or, with `groupby`, lists of them. By priority, always replacing."""
        # The fetcher takes a ValueError to mean "not yet", and would hide a mistake for ever.
        if not (size or indices) or (size and indices and size != len(indices)):
            raise sr.Error("give a size or indices, and with both let them agree")
        if (indices and groupby) or (unroll_len and not groupby):
            raise sr.Error("groupby cannot go with indices, and unroll_len needs groupby")
        if self._max_use is not None and (groupby or sample_range):
            raise sr.Error("max_use cannot go with groupby or sample_range: leave one out")
        try:
            if indices or not size:
                return self._records(self.buffer.get([int(index) for index in indices or ()]))
            if groupby or sample_range:
                return self._sample_listed(size, replace, sample_range, groupby, unroll_len)
            if self._priorities is None:
                return self._records(self._rows.sampler(sr.Uniform(replace=replace)).sample(size))
            sampler = self._rows.sampler(self._priorities.order)
            sampler.beta = self._priorities.next_beta()
            batch = sampler.sample(size)
            return self._records(batch, batch.weight)
        except sr.NotEnoughData:
            if ignore_insufficient:
                return []
            raise

    @base.apply_middleware("update")  # type: ignore[untyped-decorator]
    def update(self, index: str, data: Any = None, meta: dict[str, Any] | None = None) -> bool:
        """Rewrite a record's meta and priority. False if the record is gone."""
        if data is not None:
            raise sr.SchemaError("a record's data cannot change: keep what does in its meta")
        step, meta = int(index), meta or {}
        if (values := stored(meta)) and not self.buffer.update(step, {"meta": values}):
            return False
        if "priority" in meta:
            return bool(self.buffer.update_priorities(step, float(meta["priority"])))
        try:
            self.buffer.get(step)
        except KeyError:
            return False
        return True

    def delete(self, index: Any) -> None:
        """Refuse: rows leave a ring only by age, or all at once."""
        raise sr.Error("stepring cannot delete single records: use clear(), or max_use=")

    @base.apply_middleware("clear")  # type: ignore[untyped-decorator]
    def clear(self) -> None:
        """Drop every record."""
        self._rows.clear()

    def save_data(self, file_name: str) -> None:
        """Write a snapshot. Before the first push there is nothing to describe, and no file."""
        if (buffer := self._rows.find()) is not None:
            os.makedirs(os.path.dirname(file_name) or ".", exist_ok=True)
            buffer.save(file_name)

    def load_data(self, file_name: str) -> None:
        """Replace the records with those of a snapshot, or any file that `stepring.load` reads."""
        self._rows.load(file_name, lanes=1)

    def count(self) -> int:
        """The number of records held."""
        return len(self._rows)

    def get(self, idx: int) -> Any:
        """The record at a position, counting lane after lane, oldest first."""
        if not -self.count() <= idx < self.count():
            raise IndexError(f"there is no position {idx} among {self.count()} records")
        return self.get_by_index(self._list().id[idx])

    def get_by_index(self, index: str) -> Any:
        """The record with this `index`."""
        return self._records(self.buffer.get([int(index)]))[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._records(self.buffer.read()) if self.count() else ())

    def __copy__(self) -> Buffer:
        view: Buffer = object.__new__(type(self))
        view.__dict__ = self.__dict__ | {"_middleware": [], "_priorities": None}
        return view

    def _list(self, *keys: str) -> sr.Batch:
        """The id, priority and `keys` of every record."""
        return self.buffer.read(fields=["priority", *keys])

    def _sample_listed(
        self, size: int, replace: bool, span: slice | None, groupby: str | None, length: int | None
    ) -> list[Any]:
        """Choose among ids, for groups and ranges: neither need follow the lanes."""
        keys = group_keys(self.buffer.schema, groupby) if groupby else []
        held = self._list(*keys)[span or slice(None)]
        labels = [held[key] for key in keys] or [np.arange(len(held))]
        beta = 0.0 if self._priorities is None else self._priorities.next_beta()
        mass = None if self._priorities is None else held.priority**self._priorities.alpha
        windows, odds = draw_windows(self._random, labels, size, replace, length, self.sliced, mass)
        try:
            batch = self.buffer.get(held.id[np.concatenate(windows)])
        except KeyError:
            raise sr.NotEnoughData("another process overwrote the chosen records: retry") from None
        lengths = [len(window) for window in windows]
        records = self._records(batch, np.repeat(odds**-beta, lengths))
        if not groupby:
            return records
        rest = iter(records)
        return [_Group(list(itertools.islice(rest, length))) for length in lengths]

    def _records(self, batch: sr.Batch, weights: Any = None) -> list[Any]:
        if self._priorities is None:
            return as_records(batch, self.buffer.schema)
        weights = weights if self._priorities.IS_weight else None
        return as_records(batch, self.buffer.schema, weights)
