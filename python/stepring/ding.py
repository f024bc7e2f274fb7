"""A buffer for DI-engine's pipelines."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import stepring as sr

from . import _core
from ._adapters import Name, lane_bits
from ._ding_records import Layout, first_schema, layout_of, parts_of, paths_of
from ._ding_values import LEAVES, Kind, is_mapping
from ._extras import require
from ._handles import HandleInChildren
from ._step_store import StepStore, refuse

if TYPE_CHECKING:
    import ding.data.buffer as base
    import ding.data.buffer.middleware as middleware
else:
    base = require("ding.data.buffer", "ding")
    middleware = require("ding.data.buffer.middleware", "ding")

__all__ = ["Buffer"]

# The keys that the priority middleware keeps in a meta. Here the buffer's priorities give them.
_COMPUTED = ("priority", "priority_IS", "priority_idx")
# The middleware adds 1e-5 to an updated priority, and the buffer adds 1e-6 itself.
_EPSILON = 9e-6
_DELETING_MIDDLEWARE = {
    "_use_time_check": "use_time_check deletes records: give the Buffer max_use= instead",
    "_staleness_check": "staleness_check deletes records: use a smaller size or sample_range",
}


class _Priorities(middleware.PriorityExperienceReplay):  # type: ignore[misc]
    """Stands in for the priority middleware, which the fetcher looks for, and does no sampling.

    It shares the original's attributes, so a user sees and sets the annealed exponent there.
    """

    IS_weight_power_factor: float

    def __init__(self, settings: Any) -> None:
        self.__dict__ = settings.__dict__
        self.alpha = settings.priority_power_factor
        self.order = sr.Prioritized(self.alpha, settings.IS_weight_power_factor, normalize="buffer")

    def __call__(self, action: str, chain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return chain(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.endswith("_tree")}

    def anneal(self) -> None:
        if self.IS_weight:
            self.IS_weight_power_factor = min(1.0, self.IS_weight_power_factor + self.delta_anneal)


class _Group(list[Any]):
    """A group's records, with the `index` and `meta` of the first, which the fetcher updates."""

    def __init__(self, records: Iterator[Any]) -> None:
        super().__init__(records)
        vars(self).update(index=self[0].index, meta=self[0].meta)


class Buffer(HandleInChildren, base.Buffer):  # type: ignore[misc]
    """Takes the place of `DequeBuffer`.

    Args:
        size: The records to keep. Leave it out to join the buffer `name` and take it as it is.
        sliced: With True, the windows of `unroll_len` begin at multiples of it, as in
            `DequeBuffer`. By default they begin anywhere.
        name: A name or path by which other processes attach. The buffer then stays until it is
            removed. One that a running trainer pushes to is joined. By default it has no name.
        resume: With True, go on from the records that an earlier run left under `name`. By default
            such a name is refused, unless `size` is left out.
        lanes: The number of processes that push, by default 1. They split `size` evenly.
        max_use: The most times that a record is drawn, in place of the middleware
            `use_time_check`. Spent records still count in `count`. By default there is no limit.
        seed: The seed of the draws. By default they differ from run to run.

    Raises:
        SchemaError: An option or its value is not supported.
        AlreadyExists: `name` holds an earlier run's records, or has too few rows or other lanes.
        NotFound: `size` was left out, and there is no buffer of that name.
    """

    def __init__(
        self,
        size: int | None = None,
        sliced: bool = False,
        *,
        name: Name = None,
        resume: bool = False,
        lanes: int | None = None,
        max_use: int | None = None,
        seed: int | None = None,
        **unsupported: Any,
    ) -> None:
        refuse(unsupported, {})
        self._steps = StepStore(name, size, lanes, {"seed": seed, "max_uses": max_use}, resume)
        self._steps.check(sr.Uniform())
        super().__init__(self._steps.size)
        self.sliced = sliced
        self._max_use = max_use
        self._random = np.random.default_rng(seed)
        self._priorities: _Priorities | None = None

    @property
    def buffer(self) -> sr.Buffer:
        """The stepring buffer. It raises NotEnoughData until the first push has created it."""
        return self._steps.expose()

    def use(self, func: Callable[..., Any]) -> Buffer:
        """Add the middleware `func`, and return this buffer.

        `PriorityExperienceReplay` turns on the buffer's own priorities.

        Raises:
            SchemaError: It is `use_time_check` or `staleness_check`, which delete records.
        """
        if refusal := _DELETING_MIDDLEWARE.get(getattr(func, "__name__", "")):
            raise sr.SchemaError(refusal)
        if isinstance(func, middleware.PriorityExperienceReplay):
            func = _Priorities(func)
            self._steps.check(func.order)
            self._priorities = func
        super().use(func)
        return self

    @base.apply_middleware("push")  # type: ignore[untyped-decorator]
    def push(self, data: Any, meta: dict[str, Any] | None = None) -> Any:
        """Write a copy of a record, which every process can then draw, and return a BufferedData.

        Args:
            data: Tensors, arrays, numbers, text and None, in dicts, treetensors, lists and tuples.
            meta: A dict of the same, which `update` can replace. It is empty by default. The
                record's priority is its "priority" or, if there is no meta, that of `data`.

        Raises:
            SchemaError: The record is a whole episode, holds another kind of object, or needs a
                new column while other processes may push. Nothing is written then.
            NoFreeLane: Other processes hold all the lanes.
        """
        if meta is None:
            moves = self._priorities is not None and is_mapping(data) and "priority" in data
            meta = {"priority": data.pop("priority")} if moves else {}
        record = {"data": data, "meta": self._stored(meta) if meta else meta}
        if self._steps.find() is None:
            self._steps.open(first_schema(parts_of(record)))
        index = self._steps.add(self._row(record), self._priority_in(meta) if meta else None)
        if self._priorities is not None:
            if "priority" not in meta:
                meta["priority"] = self._steps.get().get(index, fields="priority").priority.item()
            meta.setdefault("priority_idx", self._place(index))
        return base.BufferedData(data, str(index), meta)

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
        """Draw a list of BufferedData or, with `groupby`, a list of such lists.

        Args:
            size: The number of records or groups. It is needed unless `indices` is given.
            indices: The `index` of each record to read, in place of a draw.
            replace: With True, a record or group may come twice. By default none does, except that
                single records are always replaced when they are drawn by priority.
            sample_range: A slice of the positions to draw from, by default all.
            ignore_insufficient: With True, too few records give an empty list, and by default an
                error.
            groupby: A key of the meta, such as "env". Records with the same value form a group.
            unroll_len: The length of the window to take from each group. By default it is whole.

        Raises:
            NotEnoughData: There are too few records or groups. It is a ValueError, after which
                DI-engine's fetcher tries again later.
            KeyError: One of `indices` is gone.
            Error: The arguments do not go together, or `max_use` goes with `groupby` or
                `sample_range`.
        """
        # DI-engine's fetcher retries after any ValueError, so a mistake must raise another class.
        if not (size or indices) or (size and indices and size != len(indices)):
            raise sr.Error("give a size or indices, and with both let them agree")
        if (indices and groupby) or (unroll_len and not groupby):
            raise sr.Error("groupby cannot go with indices, and unroll_len needs groupby")
        if self._max_use is not None and (groupby or sample_range):
            raise sr.Error("max_use cannot go with groupby or sample_range: leave one out")
        try:
            if indices or not size:
                return self._records(self._steps.read([int(index) for index in indices or ()]))
            if groupby or sample_range:
                records = self._sample_listed(size, replace, sample_range, groupby, unroll_len)
            else:
                records = self._sample_records(size, replace)
        except sr.NotEnoughData:
            if ignore_insufficient:
                return []
            raise
        if self._priorities is not None:
            self._priorities.anneal()
        return records

    @base.apply_middleware("update")  # type: ignore[untyped-decorator]
    def update(self, index: str, data: Any = None, meta: dict[str, Any] | None = None) -> bool:
        """Replace a record's meta, and return whether the record was still held.

        Args:
            index: The record's `index`.
            data: It must stay None, since a record's data cannot change.
            meta: The new meta. With the priority middleware, one that has only a "priority" sets
                that and keeps the rest. By default nothing changes.

        Raises:
            SchemaError: `data` was given, the meta cannot be stored, or the priority is not finite.
        """
        if data is not None:
            raise sr.SchemaError("a record's data cannot change: keep what does in its meta")
        if self._steps.find() is None:
            return False
        priority = None if meta is None else self._priority_in(meta)
        stored = self._stored(meta or {})
        replaces_meta = meta is not None and (stored or priority is None)
        if replaces_meta and (row := self._row({"meta": stored})):
            self._steps.get().update(int(index), row)
        if priority is not None:
            step = int(index)
            return bool(self._steps.get().update_priorities(step, abs(priority) + _EPSILON))
        try:
            return bool(self._steps.read([int(index)]))
        except KeyError:
            return False

    def delete(self, index: Any) -> None:
        """Raise Error, since records leave only by age, or all at once by `clear`."""
        raise sr.Error("stepring cannot delete single records: use clear(), or max_use=")

    @base.apply_middleware("clear")  # type: ignore[untyped-decorator]
    def clear(self) -> None:
        """Drop the records that it pushed or loaded."""
        self._steps.clear()

    def save_data(self, file_name: str) -> None:
        """Write a snapshot to `file_name`, whatever its extension, and make its folder."""
        _core.make_folder(os.path.dirname(os.path.expanduser(file_name)) or ".")
        self._steps.save(file_name)

    def load_data(self, file_name: str) -> None:
        """Replace its records with those of a snapshot, or any file that `stepring.load` reads.

        Raises:
            SchemaError: Others may hold the buffer, and the file has other fields.
            FormatError: The file is damaged, or of no known format.
            NoFreeLane: Other processes' records leave no room for it.
        """
        self._steps.load(file_name, lanes=1)

    def count(self) -> int:
        """The number of records held."""
        return len(self._steps)

    def get(self, idx: int) -> Any:
        """The record at a position, counting lane after lane, oldest first, or else IndexError."""
        if not -self.count() <= idx < self.count():
            raise IndexError(f"there is no position {idx} among {self.count()} records")
        return self._records(self._steps.get().get(self._steps.listing().id[[idx]]))[0]

    def get_by_index(self, index: str) -> Any:
        """The record with this `index`. It raises KeyError if the record is gone."""
        return self._records(self._steps.read([int(index)]))[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.count():
            return iter(())
        return iter(self._records(self._steps.listing(*self._layout.batch_keys)))

    def __copy__(self) -> Buffer:
        view: Buffer = object.__new__(type(self))
        view.__dict__ = self.__dict__ | {"_middleware": [], "_priorities": None}
        return view

    def _pickled(self, as_handle: bool) -> dict[str, Any]:
        """The first release's pickles have the same attributes, and `_rows` for the steps."""
        return vars(self) | {"_steps": self._steps.state(as_handle)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        steps = attributes.pop("_rows").store_state() if "_rows" in state else state["_steps"]
        self.__dict__ = attributes
        self._steps = StepStore.from_state(steps)

    @property
    def _layout(self) -> Layout:
        return self._steps.derived(layout_of)

    def _row(self, record: dict[str, Any]) -> dict[str, Any]:
        while (row := self._layout.row(record)) is None:
            fields = self._layout.new_fields(parts_of(record))
            self._steps.add_fields(fields, paths_of(fields))
        return row

    def _stored(self, meta: dict[str, Any]) -> dict[str, Any]:
        """The meta without the keys that the buffer's own priorities stand for."""
        if meta.keys() & _COMPUTED and (self._priorities or self._cannot_store_priority()):
            return {key: value for key, value in meta.items() if key not in _COMPUTED}
        return meta

    def _cannot_store_priority(self) -> bool:
        """Whether the buffer has no column for a meta's priority, and cannot get one.

        That is so for a process that feeds a prioritized learner without having the middleware.
        """
        exists = self._steps.find() is not None
        return exists and not (self._layout.has("meta/priority") or self._steps.can_add_fields())

    def _priority_in(self, meta: dict[str, Any]) -> float | None:
        """Without the middleware the key is the user's own, and counts only if it is a number."""
        if "priority" not in meta:
            return None
        try:
            priority = float(meta["priority"])
        except (TypeError, ValueError):
            priority = math.nan
        if math.isfinite(priority):
            return priority
        if self._priorities is not None:
            raise sr.SchemaError(f"a priority is a finite number, not {meta['priority']!r}")
        return None

    def _sample_records(self, size: int, replace: bool) -> list[Any]:
        if self._priorities is None:
            return self._records(self._steps.sampler(sr.Uniform(replace=replace)).sample(size))
        keys = [*self._layout.batch_keys, "priority"]
        sampler = self._steps.sampler(self._priorities.order, keys)
        sampler.beta = self._priorities.IS_weight_power_factor
        batch = sampler.sample(size)
        return self._records(batch, batch.weight.tolist())

    def _sample_listed(
        self, size: int, replace: bool, span: slice | None, groupby: str | None, length: int | None
    ) -> list[Any]:
        """Draw from a list of all records, since groups and ranges need not follow the lanes."""
        keys = self._layout.group_columns(groupby) if groupby else []
        held = self._steps.listing(*keys)[span or slice(None)]
        labels = self._layout.labels(held, groupby) if groupby else np.arange(len(held))
        beta = 0.0 if self._priorities is None else self._priorities.IS_weight_power_factor
        masses = None if self._priorities is None else held.priority**self._priorities.alpha
        unit = (length or None, length if length and self.sliced else 1)
        seed = self._random.bit_generator.random_raw()
        groups = _core.draw_from_groups(labels, masses, unit, (size, bool(replace), seed))
        try:
            batch = self._steps.get().get(held.id[[row for rows, _ in groups for row in rows]])
        except KeyError:
            raise sr.NotEnoughData("another process overwrote the chosen records: retry") from None
        records = self._records(batch, [odds**-beta for rows, odds in groups for _ in rows])
        rest = iter(records)
        return [_Group(itertools.islice(rest, len(it))) for it, _ in groups] if groupby else records

    def _records(self, batch: sr.Batch, weights: Any = None) -> list[Any]:
        layout = self._layout
        datas, metas = layout.values(batch, "data"), layout.values(batch, "meta")
        if self._priorities is not None:
            columns = batch.priority.tolist(), self._place(batch.id).tolist()
            for meta, priority, place in zip(metas, *columns, strict=True):
                meta["priority"], meta["priority_idx"] = priority, place
            if weights is not None and self._priorities.IS_weight:
                tensors = LEAVES[Kind.TENSOR](np.asarray(weights, np.float32)[:, None])
                for data, meta, weight, tensor in zip(datas, metas, weights, tensors, strict=True):
                    meta["priority_IS"] = weight
                    if is_mapping(data):
                        data["priority_IS"] = tensor
        indices = map(str, batch.id.tolist())
        return list(map(base.BufferedData, datas, indices, metas))

    def _place(self, ids: Any) -> Any:
        """The middleware's `priority_idx`."""
        return (ids >> lane_bits(self._steps.get().lanes)) % self.size
