"""How TorchRL's keys, joined with "/", correspond to a schema's. The schema alone decides."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from . import Batch, Field, Schema, SchemaError, _arrays
from ._adapters import Codecs, text_field, with_fields
from ._extras import require
from ._paths import flattened, nested

tensordict = require("tensordict", "torchrl")
if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torchrl")

_FLAGS = ("done", "terminated", "truncated")
_SIGNALS = ("reward", *_FLAGS)
# Entries with no counterpart in a schema live under this key, clear of the names it reserves.
_OTHERS = "td/"
# A Field cannot say that a tensor was widened, or that a nested TensorDict has batch axes of its
# own. A field `td_types/<key>/=<type>` says so by its name, which every snapshot keeps.
_TYPES = "td_types/"
# How ("next", "done") departs from "terminated or truncated". Zero says that it does not.
_DONE = "td_done"
_DONE_ALONE, _NOT_DONE = 1, 2


class Entries:
    """A TensorDict's tensors and strings as arrays, and the types that arrays do not keep.

    Its batch axes become one. NumPy does that, since a TensorDict's `reshape` and `exclude` each
    take longer than a write.
    """

    def __init__(self, data: Any, without: Container[str] = ()) -> None:
        self.columns: dict[str, Any] = {}
        self.types: dict[str, str] = {}
        self.count: int = data.shape.numel()
        self._axes, self._without = len(data.shape), without
        self._add(data, "")

    def _add(self, data: Any, prefix: str) -> None:
        for name, value in data.items():
            key = prefix + name
            if key in self._without:
                continue
            if "/" in name:
                raise SchemaError(f'{key!r} cannot be a key: rename it without "/"')
            if isinstance(value, torch.Tensor) and not value.is_nested:
                self._add_tensor(key, value)
            elif tensordict.utils.is_non_tensor(value):
                self.columns[key] = _texts(value.tolist(), self._axes, key)
            elif isinstance(value, tensordict.TensorDictBase):
                if len(value.shape) > self._axes or value.is_empty():
                    self.types[key] = ",".join(map(str, value.shape[self._axes :]))
                self._add(value, f"{key}/")
            else:
                raise SchemaError(f"{key!r} is not a dense tensor: exclude() it, or encode it")

    def _add_tensor(self, key: str, tensor: Any) -> None:
        try:
            column = tensor.numpy()
        except (RuntimeError, TypeError):
            # It has a gradient, lies on another device, or is of a type that NumPy lacks.
            column = _arrays.to_stored(tensor)
            if column.itemsize != tensor.itemsize:
                self.types[key] = str(tensor.dtype)
        if self._axes != 1:
            column = column.reshape(self.count, *column.shape[self._axes :])
        self.columns[key] = column

    def fields(self) -> dict[str, Field]:
        return {
            key: Field((), "str")
            if column.dtype == object
            else Field(column.shape[1:], column.dtype)
            for key, column in self.columns.items()
        }

    def other_fields(self, keys: Any, mutable: bool) -> dict[str, Field]:
        """The fields for `keys` outside a step's own, and for the types."""
        others = {
            _OTHERS + key: dataclasses.replace(field, mutable=mutable and field.max_length is None)
            for key, field in self.fields().items()
            if key in keys
        }
        mark = Field((), "bool", mutable=True)
        return others | {f"{_TYPES}{key}/={name}": mark for key, name in self.types.items()}

    def schema(self) -> Schema:
        """One with episodes for a single agent's steps, and a table for anything else."""
        fields = self.fields()
        observed = [key for key in fields if f"next/{key}" in fields and key not in _SIGNALS]
        if not (
            observed
            and "action" in fields
            and "action" not in observed
            and all(fields[key] == fields[f"next/{key}"] for key in observed)
            and all(fields.get(f"next/{key}") == Field((1,), "bool") for key in _FLAGS)
            and getattr(fields.get("next/reward"), "shape", ()) == (1,)
        ):
            return Schema.table(nested(self.other_fields(fields, mutable=False)))
        obs = nested({key: fields[key] for key in observed})
        own = {"action", *observed, *(f"next/{key}" for key in (*observed, *_SIGNALS))}
        # A plain writer may leave mutable fields out, and so feed a trainer without them.
        extras = self.other_fields(fields.keys() - own, mutable=True)
        return Schema(
            obs["observation"] if observed == ["observation"] else obs,
            fields["action"],
            Field((), fields["next/reward"].dtype),
            nested(extras | {_DONE: Field((), "uint8", mutable=True)}),
        )


class Layout:
    """Turns entries into a schema's rows, and its batches into TensorDicts."""

    def __init__(self, schema: Schema) -> None:
        self._episodic = schema.has_episodes
        self._fields = flattened(schema.fields)
        self._types = dict(
            path.removeprefix(_TYPES).rsplit("/=", 1)
            for path in self._fields
            if path.startswith(_TYPES)
        )
        self._keys = dict(self._keys_by_path())
        self._dtypes = {path: field.dtype for path, field in self._fields.items()}
        self._text_paths = [path for path, it in self._fields.items() if it.dtype.kind == "U"]
        self._known = {*self._keys.values(), *(["next/done"] if self._episodic else [])}
        # Steps that did not come from TorchRL get the flags that its envs put before a step.
        foreign = self._episodic and _DONE not in self._fields
        self._implied = set(_FLAGS) - self._known if foreign else set()

    def _keys_by_path(self) -> Iterator[tuple[str, str]]:
        for path in self._fields:
            root, _, inner = path.partition("/")
            if self._episodic and root == "obs":
                yield path, inner or "observation"
                yield f"next_{path}", f"next/{inner or 'observation'}"
            elif self._episodic and root == "reward":
                yield path, f"next/{path}"
            elif path != _DONE and not path.startswith(_TYPES):
                yield path, path.removeprefix(_OTHERS)
        if self._episodic:
            yield from ((flag, f"next/{flag}") for flag in ("terminated", "truncated"))

    def new_keys(self, entries: Entries) -> set[str]:
        return entries.columns.keys() - self._known - self._implied

    def new_fields(self, entries: Entries) -> dict[str, Field]:
        """What the schema lacks for these entries. A key keeps the type that it came with first."""
        keys = self.new_keys(entries)
        return {
            path: field
            for path, field in entries.other_fields(keys, mutable=True).items()
            if path.removeprefix(_TYPES).rsplit("/=", 1)[0] not in self._types.keys() | self._known
        }

    def longer_text(self, entries: Entries) -> dict[str, Field]:
        """The text fields that these entries outgrow, each with a `max_length` that is enough."""
        longer: dict[str, Field] = {}
        for path in self._text_paths:
            for key in (self._keys[path], self._keys.get(f"next_{path}", "")):
                if key in entries.columns and entries.columns[key].dtype == object:
                    field = longer.get(path, self._fields[path])
                    longer[path] = text_field(field, entries.columns[key])
        return {path: field for path, field in longer.items() if field != self._fields[path]}

    def paths_under(self, key: str) -> list[str]:
        """The fields of an entry or a group of entries, and of their twins under "next"."""
        groups = (f"{key}/", f"next/{key}/")
        paths = [path for path in self._fields if f"{self._keys.get(path)}/".startswith(groups)]
        if not paths:
            raise SchemaError(f"compression names {key!r}: use one of {sorted(self._known)}")
        return paths

    def rows(self, entries: Entries) -> dict[str, Any]:
        """Columns by path. An entry that is left out is zero, unless every step needs it."""
        columns = entries.columns
        rows = {path: columns[key] for path, key in self._keys.items() if key in columns}
        if len(rows) < len(self._keys):
            missing = self._keys.keys() - rows.keys()
            needed = [self._keys[path] for path in missing if not path.startswith(_OTHERS)]
            if needed or not rows:
                lacking = sorted(needed or self._keys.values())
                raise SchemaError(f"this TensorDict lacks {lacking}, which the buffer's steps have")
        for path, dtype in self._dtypes.items():
            if (column := rows.get(path)) is None:
                rows[path] = np.zeros((entries.count, *self._fields[path].shape), dtype)
            elif column.dtype != dtype or dtype.kind == "U":
                rows[path] = self._in_stored_type(path, column)
        if self._episodic and "next/done" in columns:
            self._add_departures(rows, *(columns[f"next/{flag}"] for flag in _FLAGS))
        return rows

    def _in_stored_type(self, path: str, column: Any) -> Any:
        key = self._keys[path]
        if (column.dtype == object) != (path in self._text_paths):
            raise SchemaError(f"{key!r} is text in only some steps: give it one type")
        return column if column.dtype == object else _converted(column, self._dtypes[path], key)

    def _add_departures(self, rows: dict[str, Any], *flags: Any) -> None:
        """Note where "done" is not "terminated or truncated". One that is alone truncates."""
        done, terminated, truncated = (it.astype(bool, copy=False) for it in flags)
        flagged, rows["truncated"] = terminated | truncated, truncated
        if np.count_nonzero(done != flagged):
            rows["truncated"] = truncated | (done & ~terminated)
            if _DONE in self._fields:
                rows[_DONE] = _DONE_ALONE * (done & ~flagged) + _NOT_DONE * (flagged & ~done)

    def changes(self, entries: Entries, held: Batch) -> dict[str, Any]:
        """The columns by path in which `entries` differ from the steps `held`."""
        paths = {key: path for path, key in self._keys.items()}
        before, changes = self._columns(held), {}
        for key, column in entries.columns.items():
            field = self._fields.get(paths.get(key, ""))
            if field is not None and field.mutable:
                changes[paths[key]] = column
            elif key not in before and column.dtype == object:
                raise SchemaError(f"{key!r} is text, which only extend() and add() can write")
            elif key in before and not np.array_equal(
                column, before[key], equal_nan=column.dtype != object
            ):
                raise SchemaError(
                    f"{key!r} cannot change once it is written, as Buffer.update rewrites only "
                    "mutable fields: extend() the buffer with the new steps instead"
                )
        return changes

    def _columns(self, batch: Batch) -> dict[str, Any]:
        columns = {key: batch[path] for path, key in self._keys.items()}
        if self._episodic:
            columns["next/done"] = batch.terminated | batch.truncated
            if _DONE in self._fields and (departure := batch[_DONE]).any():
                columns["next/done"] &= departure != _NOT_DONE
                columns["next/truncated"] = batch.truncated & (departure != _DONE_ALONE)
            for key in (f"next/{signal}" for signal in _SIGNALS):
                if key in columns and columns[key].ndim == 1:
                    columns[key] = columns[key][:, None]
            columns |= {key: np.zeros((len(batch.id), 1), bool) for key in self._implied}
        return columns

    def tensordict(self, batch: Batch, added: Mapping[str, Any], device: Any) -> Any:
        columns = self._columns(batch) | dict(added)
        tensors = {key: _entry(column) for key, column in columns.items()}
        data = tensordict.TensorDict(nested(tensors), [len(batch.id)], device=device)
        # Inner TensorDicts come first: one cannot have fewer batch axes than the one around it.
        for key, name in sorted(self._types.items(), key=lambda item: -len(item[0])):
            parts = tuple(key.split("/"))
            if name.startswith("torch."):
                dtype = getattr(torch, name.removeprefix("torch."), None)
                if isinstance(dtype, torch.dtype):
                    data[parts] = data[parts].to(dtype)
            else:
                if parts not in data.keys(True):
                    data[parts] = {}
                data[parts].batch_size = [len(data), *map(int, filter(None, name.split(",")))]
        return data


def compressed(schema: Schema, compression: Codecs) -> Schema:
    """`schema` with a codec for its images, or with codecs by the TensorDict's keys."""
    if isinstance(compression, Mapping):
        layout, fields, coded = layout_of(schema), flattened(schema.fields), {}
        for key, codec in _by_joined_key(compression):
            for path in layout.paths_under(key):
                mutable = fields[path].mutable and codec is None
                coded[path] = dataclasses.replace(fields[path], compression=codec, mutable=mutable)
        return with_fields(schema, coded)
    entries = schema.fields.get(_OTHERS.rstrip("/"))
    if compression is None or schema.has_episodes or entries is None:
        return schema._compressed(compression)
    # A table does not tell observations from the rest, so all its images count.
    coded = flattened(Schema.table({"obs": entries})._compressed(compression).obs)
    return with_fields(schema, {_OTHERS + key: field for key, field in coded.items()})


def _by_joined_key(codecs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, codec in codecs.items():
        key = prefix + "/".join(map(str, name if isinstance(name, tuple) else [name]))
        yield from (
            _by_joined_key(codec, f"{key}/") if isinstance(codec, Mapping) else [(key, codec)]
        )


def _texts(nested_lists: Any, axes: int, key: str) -> Any:
    values = [nested_lists]
    for _ in range(axes):
        values = [it for inner in values for it in inner]
    if not all(isinstance(it, str) for it in values):
        raise SchemaError(
            f"{key!r} is neither a dense tensor nor one string for each step: exclude() it, or "
            "encode it"
        )
    return np.array(values, object)


def _entry(column: Any) -> Any:
    if column.dtype != object:
        return _arrays.to_tensor(column)
    texts = [tensordict.NonTensorData(text) for text in column]
    return (
        tensordict.NonTensorStack(*texts) if texts else tensordict.NonTensorData("", batch_size=[0])
    )


def _converted(column: Any, dtype: Any, key: str) -> Any:
    """Envs are written one by one, so a value that does not fit must be found before the first."""
    try:
        return _arrays.fit(column, np.empty(column.shape, dtype))
    except ValueError as error:
        raise SchemaError(f"{key!r} came first as {dtype}, and {error}: give it one type") from None


layout_of = functools.lru_cache(maxsize=64)(Layout)
