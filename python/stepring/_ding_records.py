"""How DI-engine's records correspond to a buffer's rows. The schema alone decides."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import stepring as sr

from . import _arrays
from ._extras import require

base = require("ding.data.buffer", "ding")
torch = require("torch", "ding")
trees = require("treevalue.tree.common", "ding")
ttorch = require("treetensor.torch", "ding")

# A record's data lies under one of these keys, which says what type to give it back as.
_PLAIN, _TREE = "data", "tree"
# Meta keys that a sample computes, rather than stores.
_COMPUTED = ("priority", "priority_IS", "priority_idx")
_BOOKKEEPING = ("collect_train_iter", "env_data_id")


def is_nested(data: Any) -> bool:
    return isinstance(data, Mapping | ttorch.Tensor)


def stored(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in meta.items() if key not in _COMPUTED}


def _to_arrays(value: Any, path: str) -> Any:
    if is_nested(value):
        return {key: _to_arrays(inner, f"{path}/{key}") for key, inner in value.items()}
    try:
        # Through torch, so that Python's floats get the type that DI-engine would collate them to.
        return _arrays.to_numpy(value if hasattr(value, "dtype") else torch.as_tensor(value))
    except (RuntimeError, TypeError, ValueError):
        raise sr.SchemaError(
            f"{path!r} is a {type(value).__name__}: push single transitions, made of tensors, "
            "arrays, numbers and dicts of them"
        ) from None


def _values(data: Any) -> Any:
    values = _to_arrays(data, "data")
    if isinstance(values, dict):
        values.pop("priority", None)
        values.pop("priority_IS", None)
    return values


def infer_schema(data: Any, meta: dict[str, Any]) -> sr.Schema:
    root, values = _TREE if isinstance(data, ttorch.Tensor) else _PLAIN, _values(data)
    fields = sr.Schema.from_example({root: values} | ({"meta": meta} if meta else {})).fields
    return sr.Schema.table(fields | ({"meta": _mutable(fields["meta"])} if meta else {}))


def _mutable(fields: Any) -> Any:
    if isinstance(fields, sr.Field):
        return sr.Field(fields.shape, fields.dtype, mutable=True)
    return {key: _mutable(inner) for key, inner in fields.items()}


@functools.lru_cache(maxsize=64)
def _layout(schema: sr.Schema) -> tuple[bool, list[str]]:
    """Whether the schema has episodes, and its keys other than `meta`."""
    return schema.has_episodes, [key for key in schema.fields if key != "meta"]


def as_row(data: Any, meta: dict[str, Any], schema: sr.Schema) -> dict[str, Any]:
    episodic, keys = _layout(schema)
    values = _values(data)
    row = {keys[0]: values} if keys in ([_PLAIN], [_TREE]) else dict(values)
    if episodic:
        row = {"terminated": row.pop("done", None), "truncated": False} | row
        # Where there are episodes, they stand for the collector's own bookkeeping.
        row = {key: value for key, value in row.items() if key in keys or key not in _BOOKKEEPING}
        meta = {key: value for key, value in meta.items() if key != "env"}
    return row | ({"meta": meta} if meta else {})


def as_records(batch: sr.Batch, schema: sr.Schema, weights: Any = None) -> list[Any]:
    data, wrap = _data_of(batch, schema)
    meta = batch.meta.to_dict() if "meta" in batch else {}
    if weights is not None:
        meta["priority_IS"] = weights
        if isinstance(data, dict):
            data["priority_IS"] = np.asarray(weights, np.float32)[:, None]
    datas = _unbind(data, len(batch), lambda column: _arrays.to_tensor(column).unbind())
    metas = _unbind(meta, len(batch), np.ndarray.tolist)
    return [
        base.BufferedData(wrap(data), str(index), meta)
        for data, index, meta in zip(datas, batch.id.tolist(), metas, strict=True)
    ]


def _data_of(batch: sr.Batch, schema: sr.Schema) -> tuple[Any, Callable[[Any], Any]]:
    """The columns of the records' data, and what makes one row of them a record's."""
    episodic, keys = _layout(schema)
    columns = batch.to_dict()
    if keys == [_TREE]:
        return columns[_TREE], _as_tree
    if keys == [_PLAIN]:
        return columns[_PLAIN], _same
    data = {key: columns[key] for key in keys}
    if episodic:
        data |= {"next_obs": columns["next_obs"], "done": batch.terminated | batch.truncated}
    return data, _same


def _as_tree(data: dict[str, Any]) -> Any:
    # Given a dict, the constructor would take a millisecond to convert what are tensors already.
    return ttorch.Tensor(trees.create_storage(data))


def _same(data: Any) -> Any:
    return data


def group_keys(schema: sr.Schema, groupby: str) -> list[str]:
    field = schema.fields.get("meta", {}).get(groupby)
    if isinstance(field, sr.Field) and field.shape in ((), (1,)):
        return [f"meta/{groupby}"]
    if schema.has_episodes and groupby == "env":
        return ["episode", "lane"]
    raise sr.Error(
        f"the records' meta has no number {groupby!r} to group by: push them with one "
        "(for 'env', give data_pusher group_by_env=True)"
    )


def _unbind(columns: Any, rows: int, split: Callable[[Any], Any]) -> Any:
    """Nested columns as a list of nested rows."""
    if not isinstance(columns, dict):
        return split(columns)
    parts = {key: _unbind(inner, rows, split) for key, inner in columns.items()}
    return [{key: part[row] for key, part in parts.items()} for row in range(rows)]
