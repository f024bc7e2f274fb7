"""How TorchRL's keys, joined with "/", correspond to a schema's. The schema alone decides."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import Batch, Field, Schema, SchemaError

_FLAGS = ("done", "terminated", "truncated")
_SIGNALS = ("reward", *_FLAGS)
# Entries with no counterpart in a schema live under this key, clear of the names it reserves.
_OTHERS = "td/"


def _observed(columns: dict[str, Any]) -> list[str]:
    """The keys that a step has both before and after it."""
    return [key for key in columns if f"next/{key}" in columns and key not in _SIGNALS]


def infer_schema(columns: dict[str, Any]) -> Schema:
    """One with episodes for a single agent's steps, and a table for anything else."""
    fields = {key: Field(column.shape[1:], column.dtype) for key, column in columns.items()}
    observed = _observed(columns)
    if not (
        observed
        and "action" in fields
        and "action" not in observed
        and all(fields[key] == fields[f"next/{key}"] for key in observed)
        and all(getattr(fields.get(f"next/{key}"), "shape", ()) == (1,) for key in _SIGNALS)
    ):
        return Schema.table(_nested({_OTHERS + key: field for key, field in fields.items()}))
    obs = _nested({key: fields.pop(key) for key in observed})
    action, reward = fields.pop("action"), Field((), fields["next/reward"].dtype)
    implied = {f"next/{key}" for key in (*observed, *_SIGNALS)}
    # A plain writer may leave mutable fields out, so it can feed a trainer without knowing them.
    extras = {
        _OTHERS + key: Field(field.shape, field.dtype, mutable=True)
        for key, field in fields.items()
        if key not in implied
    }
    lone = observed == ["observation"]
    return Schema(obs["observation"] if lone else obs, action, reward, _nested(extras))


def _nested(flat: dict[str, Field]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, field in flat.items():
        *parents, last = path.split("/")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, nested)[last] = field
    return nested


def _paths(fields: Any, path: str) -> Iterator[str]:
    if isinstance(fields, Field):
        yield path
    else:
        for key, inner in fields.items():
            yield from _paths(inner, f"{path}/{key}" if path else key)


@functools.lru_cache(maxsize=64)
def _names(schema: Schema) -> dict[str, str]:
    """The TensorDict's key for each key of a batch."""
    names = {path: path.removeprefix(_OTHERS) for path in _paths(schema.fields, "")}
    if schema.has_episodes:
        for path in _paths(schema.obs, "obs"):
            names[path] = path.partition("/")[2] or "observation"
            names[f"next_{path}"] = f"next/{names[path]}"
        for path in (*_paths(schema.reward, "reward"), "terminated", "truncated"):
            names[path] = f"next/{path}"
    return names


def as_rows(columns: dict[str, Any], schema: Schema) -> Batch:
    names = _names(schema)
    implied = {"next/done", *_FLAGS} if schema.has_episodes else set()
    unknown = columns.keys() - names.values() - implied
    missing = names.values() - columns.keys()
    if unknown or missing:
        raise SchemaError(
            f"the buffer's keys are fixed, and this TensorDict lacks {sorted(missing)} and adds "
            f"{sorted(unknown)}: give it the keys {sorted(names.values())}"
        )
    rows = Batch({path: columns[key] for path, key in names.items()})
    if schema.has_episodes and "next/done" in columns:
        unexplained = np.logical_and(columns["next/done"], np.logical_not(rows.terminated))
        rows["truncated"] = np.logical_or(rows.truncated, unexplained)
    return rows


def as_entries(batch: Batch, schema: Schema) -> dict[str, Any]:
    entries = {key: batch[path] for path, key in _names(schema).items()}
    if schema.has_episodes:
        entries["next/done"] = batch.terminated | batch.truncated
        for key in _SIGNALS:
            if f"next/{key}" in entries and entries[f"next/{key}"].ndim == 1:
                entries[f"next/{key}"] = entries[f"next/{key}"][:, None]
        for key in _FLAGS:
            entries.setdefault(key, np.zeros((len(batch), 1), bool))
    return entries
