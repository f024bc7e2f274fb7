"""Weights: a model's newest state, handed from a learner to its collectors."""

from __future__ import annotations

import collections
import io
import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _arrays
from ._buffer import Name
from ._errors import SchemaError
from ._extras import require
from ._opening import attach, create
from ._schema import Field, Schema

_Bytes = npt.NDArray[np.uint8]

#: The most that one field holds. A larger state lies in several.
_PART_BYTES = 1 << 30
#: Room for later states, whose numbers and texts may be longer.
_SLACK_BYTES = 1 << 14
_ALIGNMENT = 64


class Weights:
    """The newest state of a model, which a learner publishes and any number of collectors fetch.

    Nobody ever fetches half of an update. The weights lie in an owned buffer, so they end with the
    process that made them. You can pass a Weights to a child process, or attach by name.

    Args:
        name: The name under which collectors attach, or None for no name.
        state: The first state to publish. By default there is none, and the call attaches to
            existing weights. A state is made of dicts, lists and tuples of tensors, arrays and
            plain values, such as a torch `state_dict` or a tree of JAX arrays.
        version: The version of the first state.
        timeout: When attaching, the most seconds to wait for the weights. By default it does not
            wait, and raises `NotFound`.
    """

    def __init__(
        self, name: Name | None, state: Any = None, *, version: int = 0, timeout: float | None = 0
    ) -> None:
        self._version: int | None = None
        self._fetched = 0
        if state is None:
            if name is None:
                raise SchemaError("give a state to publish, or the name of weights to attach to")
            self._buffer = attach(name, timeout=timeout)
            if self._buffer.schema.fields.keys() != {"version", "layout", "parts"}:
                raise SchemaError(f"buffer {name!r} holds no Weights: give the learner's name")
            self._buffer.wait_for(1, timeout)
            return
        packed = _Packed(state)
        room = packed.size + _SLACK_BYTES
        sizes = [min(_PART_BYTES, room - start) for start in range(0, room, _PART_BYTES)]
        parts = {f"{at:04}": Field(size, "uint8") for at, size in enumerate(sizes)}
        fields = {"version": Field((), "int64"), "layout": Field(2, "int64")}
        self._buffer = create(name, Schema.table({**fields, "parts": parts}), 1, owned=True)
        try:
            self._write(packed, version)
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> int | None:
        """The version that this handle last published or fetched, or None before the first."""
        return self._version

    def publish(self, state: Any, version: int | None = None) -> None:
        """Replace the state with one of the same model. By default `version` rises by 1."""
        if version is None:
            version = int(self._buffer.read(fields="version").version[0]) + 1
        self._write(_Packed(state), version)

    def _write(self, packed: _Packed, version: int) -> None:
        sizes = {key: field.shape[0] for key, field in self._buffer.schema.fields["parts"].items()}
        if packed.size > (room := sum(sizes.values())):
            raise SchemaError(
                f"this state takes {packed.size:,} bytes, and the Weights were made for up to "
                f"{room:,}: make them anew from the larger state"
            )
        parts = np.split(packed.to_bytes(room), range(_PART_BYTES, room, _PART_BYTES))
        row = {"layout": packed.layout_range, "parts": dict(zip(sizes, parts, strict=True))}
        # The one lane is held only for the write, so that any process may publish.
        with self._buffer.writer() as writer:
            writer.add(row | {"version": version})
        self._version = int(version)

    def fetch(self) -> Any:
        """Return a copy of the newest state, or None if this handle has fetched that already.

        Tensors come back on the CPU, and other arrays as NumPy's. A call that returns None is cheap
        enough for every step. It raises `Closed` once the creator is gone.
        """
        self._buffer._native.ensure_owner()
        if (written := self._buffer.steps_written) == self._fetched:
            return None
        row = self._buffer.sample(1)
        parts = [part[0] for _, part in sorted(row.parts.items())]
        flat = parts[0] if len(parts) == 1 else np.concatenate(parts)
        state = _unpacked(json.loads(flat[slice(*row.layout[0])].tobytes()), flat)
        self._fetched, self._version = written, int(row.version[0])
        return state

    def close(self) -> None:
        """Let go of the weights. In their creator, it ends them for everyone."""
        self._buffer.close()

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_version": None, "_fetched": 0}

    def __repr__(self) -> str:
        name = "temporary" if self._buffer.name is None else repr(self._buffer.name)
        return f"<stepring.Weights {name}: version {self._version}>"


Weights.__module__ = "stepring"


class _Packed:
    """A state as its arrays, end to end, and then the JSON that describes it."""

    def __init__(self, state: Any) -> None:
        self._arrays: list[tuple[int, Any]] = []
        self._starts: dict[Any, int] = {}
        self.size = 0
        try:
            layout = json.dumps(self._described(state, "state")).encode()
        except RecursionError:
            raise SchemaError("the state is nested too deeply, or contains itself") from None
        self.layout_range = self._add(np.frombuffer(layout, np.uint8)), self.size

    def _add(self, array: Any) -> int:
        start = -(-self.size // _ALIGNMENT) * _ALIGNMENT
        self._arrays.append((start, array))
        self.size = start + array.nbytes
        return start

    def _described(self, value: Any, place: str) -> Any:
        """A plain value as it is, and anything else as a list that begins with its kind."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Mapping):
            pairs = [
                [self._described(key, place), self._described(inner, f"{place}[{key!r}]")]
                for key, inner in value.items()
            ]
            # Torch's modules read their versions from this attribute of a state dict.
            return ["dict", pairs, self._described(getattr(value, "_metadata", None), place)]
        if isinstance(value, list | tuple):
            items = [self._described(inner, f"{place}[{at}]") for at, inner in enumerate(value)]
            return ["list" if isinstance(value, list) else "tuple", items]
        if isinstance(value, bytes):
            return ["bytes", self._described(np.frombuffer(value, np.uint8), place)]
        if _is_dense_tensor(value):
            # Tied weights are one tensor under several keys.
            memory = value.device, value.data_ptr(), value.is_conj(), value.is_neg()
            view = memory, value.dtype, value.shape, value.stride()
            if view not in self._starts:
                self._starts[view] = self._add(value)
            return ["tensor", self._starts[view], str(value.dtype).split(".")[1], value.shape]
        if hasattr(value, "__array__") and not _arrays.is_tensor(value):
            array = np.asarray(value)
            is_foreign = array.dtype.type.__module__ == "ml_dtypes"
            if is_foreign or array.dtype.kind in "biufcSUMm":
                dtype = array.dtype.name if is_foreign else array.dtype.str
                return [
                    "ml_dtypes" if is_foreign else "array",
                    self._add(array),
                    dtype,
                    array.shape,
                ]
        return ["torch", self._described(_saved_by_torch(value, place), place)]

    def to_bytes(self, size: int) -> _Bytes:
        flat = np.zeros(size, np.uint8)
        for start, array in self._arrays:
            if _arrays.is_tensor(array):
                _tensor_at(flat, start, array.dtype, array.shape).copy_(array.detach())
            else:
                np.ndarray(array.shape, array.dtype, flat, start)[...] = array
        return flat


def _is_dense_tensor(value: Any) -> bool:
    if not _arrays.is_tensor(value):
        return False
    torch = sys.modules["torch"]
    is_special = value.is_quantized or value.is_nested or value.is_meta
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout == torch.strided and not is_special


def _tensor_at(flat: _Bytes, start: int, dtype: Any, shape: Any) -> Any:
    torch = sys.modules["torch"]
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(flat, dtype=dtype, count=count, offset=start).view(shape)


def _saved_by_torch(value: Any, place: str) -> bytes:
    """For quantized and sparse tensors, and the types that stand beside them in a state dict."""
    try:
        sys.modules["torch"].save(value, saved := io.BytesIO())
        _loaded_by_torch(saved.getvalue())
    except Exception as error:
        raise SchemaError(
            f"{place} is of type {type(value).__name__}, which cannot be handed out: give tensors, "
            "arrays, numbers and text, in dicts, lists and tuples"
        ) from error
    return saved.getvalue()


def _loaded_by_torch(saved: bytes) -> Any:
    return require("torch", "torch").load(io.BytesIO(saved), "cpu", weights_only=True)


def _unpacked(described: Any, flat: _Bytes) -> Any:
    match described:
        case ["dict", pairs, versions]:
            entries: Any = {_unpacked(key, flat): _unpacked(inner, flat) for key, inner in pairs}
            if versions is not None:
                entries = collections.OrderedDict(entries)
                entries._metadata = _unpacked(versions, flat)
            return entries
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_unpacked(item, flat) for item in items)
        case ["bytes", array]:
            return _unpacked(array, flat).tobytes()
        case ["tensor", start, dtype, shape]:
            torch = sys.modules.get("torch") or require("torch", "torch")
            return _tensor_at(flat, start, getattr(torch, dtype), shape)
        case ["array" | "ml_dtypes" as kind, start, dtype, shape]:
            dtype = dtype if kind == "array" else getattr(require("ml_dtypes", "bfloat16"), dtype)
            return np.frombuffer(flat, dtype, math.prod(shape), start).reshape(shape)
        case ["torch", saved]:
            return _loaded_by_torch(_unpacked(saved, flat))
    return described
