"""Reading the columns that Tianshou pickled, such as one with a None, while running nothing."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, str, bytes)


class _Call:
    """Takes the place of whatever the pickle would call, and only keeps the arguments."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Call", (_Call,), {"name": name if module.startswith("numpy") else ""})


def read_objects(pickled: bytes) -> Any:
    """An array of None, numbers, text and arrays of numbers; or None if it holds anything else."""
    try:
        _, shape, _, _, values = _Unpickler(io.BytesIO(pickled)).load().state
        column, read = np.empty(len(values), object), {}
        for at, value in enumerate(values):
            if id(value) not in read:
                read[id(value)] = value if isinstance(value, _PLAIN) else _numbers(value)
            column[at] = read[id(value)]
        return column.reshape(shape)
    except Exception:  # A damaged pickle can raise nearly anything.
        return None


def _numbers(call: _Call) -> Any:
    if call.name == "scalar":
        (kind, content), shape, order = call.arguments, (), "C"
    elif call.name == "_frombuffer":
        content, kind, shape, order = call.arguments
    elif call.name == "_reconstruct":
        _, shape, kind, is_fortran, content = call.state
        order = "F" if is_fortran else "C"
    else:
        raise ValueError(call.name)
    # `frombuffer` refuses a type that holds objects.
    dtype = np.dtype(kind.state[1] + kind.arguments[0])
    return np.frombuffer(content, dtype).reshape(shape, order=order).copy()[()]  # type: ignore[call-overload]
