"""How DI-engine's records correspond to a buffer's rows, which follows from the schema alone.

The first record's arrays lie under `data` (or `tree`, for a treetensor) and `meta`. A value of
another key, shape or dtype gets a column under `later`. Where a key's values are not all of the
usual kind, a column under `kinds` says for each row what the value is and which column has it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

import numpy as np

from . import Batch, Error, Field, Schema, SchemaError
from ._ding_values import (
    CONTAINERS,
    LEAVES,
    Kind,
    Part,
    is_mapping,
    outline,
    take_apart,
    tree_members,
)
from ._paths import flattened, nested

_DATA, _TREE, _META, _LATER, _KINDS = "data", "tree", "meta", "later", "kinds"
_BOOKKEEPING = ("collect_train_iter", "env_data_id")
# An entry of `kinds` is 0 for the usual, or a Kind plus this times the number of the column.
_PER_COLUMN = 16
# Every row has room in every column, so shapes that keep changing would fill the memory.
_MAX_COLUMNS = 8

# The columns that the arrays of a record go to, and the values of all others.
_Plan: TypeAlias = tuple[list[str], dict[str, Any]]


def parts_of(record: dict[str, Any]) -> list[Part]:
    """`record` has a "meta" and, before it, may have a "data"."""
    data = record.get(_DATA)
    if type(data) in (list, tuple) and data and all(map(is_mapping, data)):
        raise SchemaError("a whole episode cannot be a record: push single transitions")
    return [part for root, value in record.items() for part in take_apart(value, root)]


def first_schema(parts: list[Part]) -> Schema:
    root = _TREE if parts[0][1] == Kind.TREE else _DATA
    fields = {
        root + path.removeprefix(_DATA) if _is_data(path) else path: _field_for(path, array)
        for path, _, array in parts
        if array is not None
    }
    return Schema.table(nested(fields | Layout(fields, False).new_fields(parts)))


def _is_data(path: str) -> bool:
    return path.startswith(_DATA)


def _field_for(path: str, array: Any) -> Field:
    dtype = array.dtype
    if dtype.kind == "S":
        dtype = np.dtype(f"S{max(32, 2 * dtype.itemsize)}")
    return Field(array.shape, dtype, mutable=not _is_data(path))


def _holds(field: Field, array: Any) -> bool:
    if field.shape != array.shape or field.dtype.kind != array.dtype.kind:
        return False
    spare = field.dtype.itemsize - array.dtype.itemsize
    return bool(spare >= 0 if field.dtype.kind == "S" else spare == 0)


def _column_for(group: str, path: str) -> str:
    return f"{group}/{quote(path, safe='')}"


def paths_of(columns: Any) -> set[str]:
    """The keys of a record that these columns under `later` or `kinds` belong to."""
    return {unquote(column.split("/")[1]) for column in columns}


class Layout:
    """Turns records into a schema's rows, and its batches into records."""

    def __init__(self, fields: dict[str, Field], episodic: bool) -> None:
        self._fields, self._episodic = fields, episodic
        roots = {column.partition("/")[0] for column in fields} - {_META, _LATER, _KINDS}
        # Another program chose this schema. Its fields are the data's keys, and stay as they are.
        self._foreign = episodic or roots not in (set(), {_DATA}, {_TREE})
        self._columns: dict[str, list[str]] = defaultdict(list)
        self._kinds: dict[str, str] = {}
        self._usual = {_DATA: Kind.DICT, _META: Kind.DICT}
        implied = [f"next_{key}" for key in fields if key.partition("/")[0] == "obs"]
        for column in [*fields, *([*implied, "done"] if episodic else [])]:
            root, slash, inner = column.partition("/")
            if root == _META:
                self._add_first(column, column, Kind.NUMBER, Kind.DICT)
            elif self._foreign:
                is_text = column in fields and fields[column].dtype.kind == "S"
                kind = Kind.SCALAR if is_text else Kind.TENSOR
                self._add_first(f"{_DATA}/{column}", column, kind, Kind.DICT)
            elif root == _KINDS:
                self._kinds[unquote(inner)] = column
            elif root != _LATER:
                around = Kind.TREE if root == _TREE else Kind.DICT
                self._add_first(_DATA + slash + inner, column, Kind.TENSOR, around)
        for column in sorted(fields):
            if column.startswith(f"{_LATER}/") and not self._foreign:
                self._columns[unquote(column.split("/")[1])].append(column)
        self._members: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self._usual.keys() | self._kinds.keys()):
            self._members[path.rpartition("/")[0]].append(path)
        #: By the form of a record's parts, and by that of its outline.
        self._plans: dict[Any, _Plan] = {}
        self._quick_plans: dict[Any, _Plan] = {}

    def _add_first(self, path: str, column: str, kind: Kind, around: Kind) -> None:
        self._columns[path].append(column)
        self._usual[path] = kind
        while path := path.rpartition("/")[0]:
            self._usual[path] = around

    def has(self, path: str) -> bool:
        return bool(self._columns.get(path))

    def _place(self, path: str, array: Any) -> int:
        """The number of the path's first column that holds `array` exactly, or of a new one."""
        fields = [self._fields[column] for column in self._columns[path]]
        return next((at for at, field in enumerate(fields) if _holds(field, array)), len(fields))

    def _codes(self, parts: list[Part]) -> dict[str, int]:
        """For each path whose value is not of the usual kind, its entry in `kinds`."""
        roots = tuple(path for path, _, _ in parts if "/" not in path)
        codes: dict[str, int] = {
            path: Kind.ABSENT for path in self._usual if path.startswith(roots)
        }
        for path, kind, array in parts:
            codes[path] = kind + _PER_COLUMN * (0 if array is None else self._place(path, array))
        return {path: code for path, code in codes.items() if code != self._usual.get(path)}

    def new_fields(self, parts: list[Part]) -> dict[str, Field]:
        """What the schema lacks for this record."""
        unusual = self._codes(parts).keys() - self._kinds.keys()
        fields = {_column_for(_KINDS, path): Field((), "uint8", mutable=True) for path in unusual}
        for path, _, array in parts:
            if array is not None and (count := self._place(path, array)) == len(
                self._columns[path]
            ):
                if count == _MAX_COLUMNS:
                    raise SchemaError(
                        f"{path!r} has come in {count} shapes and types, and now as {array.dtype} "
                        f"of shape {array.shape}: pad it to one shape"
                    )
                fields[f"{_column_for(_LATER, path)}/{count}"] = _field_for(path, array)
        return fields

    def row(self, record: dict[str, Any]) -> dict[str, Any] | None:
        """The row for a record, or for its meta alone. None if that needs `new_fields`."""
        if self._foreign:
            return self._foreign_row(parts_of(record))
        form: list[Any] = []
        arrays: list[Any] = []
        usual_form = tuple(form) if outline(record, form, arrays) else None
        if (plan := self._quick_plans.get(usual_form)) is None:
            if (plan := self._plan_for(parts := parts_of(record))) is None:
                return None
            arrays = [array for _, _, array in parts if array is not None]
            if usual_form is not None:
                self._quick_plans[usual_form] = plan
        columns, others = plan
        return dict(zip(columns, arrays, strict=True), **others)

    def _plan_for(self, parts: list[Part]) -> _Plan | None:
        form = tuple([(path, kind, it is None or (it.dtype, it.shape)) for path, kind, it in parts])
        if form not in self._plans and not self.new_fields(parts):
            self._plans[form] = self._plan(parts)
        return self._plans.get(form)

    def _plan(self, parts: list[Part]) -> _Plan:
        codes, has_data = self._codes(parts), _is_data(parts[0][0])
        places = [(path, array) for path, _, array in parts if array is not None]
        columns = [self._columns[path][self._place(path, array)] for path, array in places]
        others: dict[str, Any] = {}
        for path in self._columns.keys() | self._kinds.keys():
            if has_data or not _is_data(path):
                for column in set(self._columns[path]).difference(columns):
                    others[column] = np.zeros(
                        self._fields[column].shape, self._fields[column].dtype
                    )
                if path in self._kinds:
                    others[self._kinds[path]] = int(codes.get(path, 0))
        return columns, others

    def _foreign_row(self, parts: list[Part]) -> dict[str, Any]:
        row = {path.removeprefix("data/"): array for path, _, array in parts if array is not None}
        if self._episodic:
            if _is_data(parts[0][0]):
                row = {"terminated": row.pop("done", None), "truncated": False} | row
            # The buffer knows each step's episode, so the collector's counters need no column.
            for key in {*_BOOKKEEPING, "meta/env"} - self._fields.keys():
                row.pop(key, None)
        return row

    def values(self, batch: Batch, path: str, rows: Any = slice(None)) -> list[Any]:
        """The value at `path`, such as "data" or "meta", in each of `rows`, or `Kind.ABSENT`."""
        codes = batch[self._kinds[path]][rows].tolist() if path in self._kinds else [0]
        if len(found := set(codes)) == 1:
            return self._decode(batch, path, rows, codes[0])
        rows = np.arange(len(batch.id))[rows]
        parts = {it: iter(self._decode(batch, path, rows[np.equal(codes, it)], it)) for it in found}
        return [next(parts[code]) for code in codes]

    def _decode(self, batch: Batch, path: str, rows: Any, code: int) -> list[Any]:
        """The values in rows of one kind. It works by columns, so a row takes few steps."""
        place, kind = divmod(code or self._usual.get(path, Kind.ABSENT), _PER_COLUMN)
        if kind in LEAVES:
            return LEAVES[kind](self._column(batch, self._columns[path][place])[rows])
        count, members = len(batch.id[rows]), self._members.get(path, ())
        if kind not in CONTAINERS:
            return [None if kind == Kind.NONE else Kind.ABSENT] * count
        dicts: list[dict[str, Any]] = [{} for _ in range(count)]
        for member in members:
            key, column = member.rpartition("/")[2], self.values(batch, member, rows)
            varies = member in self._kinds
            if kind == Kind.TREE and (varies or self._usual[member] == Kind.TREE):
                column = tree_members(column)
            pairs: Any = zip(dicts, column, strict=True)
            if varies:
                pairs = [pair for pair in pairs if pair[1] is not Kind.ABSENT]
            for row, value in pairs:
                row[key] = value
        return list(CONTAINERS[kind](dicts))

    @functools.cached_property
    def batch_keys(self) -> list[str]:
        """The keys of a batch that `values` needs."""
        implied = ["next_obs", "terminated", "truncated"] if self._episodic else []
        return [*{column.partition("/")[0] for column in self._fields}, *implied]

    def _column(self, batch: Batch, column: str) -> Any:
        if self._episodic and column == "done":
            return batch.terminated | batch.truncated
        return batch[column]

    def group_columns(self, groupby: str) -> list[str]:
        """The columns that `labels` needs."""
        path = f"{_META}/{groupby}"
        columns = self._columns.get(path, [])
        if columns and all(self._fields[column].shape in ((), (1,)) for column in columns):
            return [*columns, *([self._kinds[path]] if path in self._kinds else [])]
        if self._episodic and groupby == "env":
            return ["episode", "lane"]
        raise Error(
            f"the records' meta has no number or text {groupby!r} to group by: push them with one "
            "(for 'env', give data_pusher group_by_env=True)"
        )

    def labels(self, batch: Batch, groupby: str) -> Any:
        """An integer for each row, which is the same for the rows of one group."""
        if (path := f"{_META}/{groupby}") in self._kinds:
            numbers: dict[Any, int] = {}
            labels = (
                () if value is Kind.ABSENT else tuple(np.ravel(value).tolist())
                for value in self.values(batch, path)
            )
            return [numbers.setdefault(label, len(numbers)) for label in labels]
        if "episode" in (columns := self.group_columns(groupby)):
            return batch.episode * (int(batch.lane.max(initial=0)) + 1) + batch.lane
        column = batch[columns[0]].ravel()
        return column if column.dtype.kind == "i" else np.unique(column, return_inverse=True)[1]


@functools.lru_cache(maxsize=64)
def layout_of(schema: Schema) -> Layout:
    return Layout(flattened(schema.fields), schema.has_episodes)
