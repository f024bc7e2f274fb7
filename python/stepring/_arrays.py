"""The few array operations that differ between NumPy and torch."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ._errors import SchemaError
from ._extras import require

# NumPy imports `char` on first use, and a child that is forked during an import waits for ever.
_encode = np.char.encode


def is_tensor(value: object) -> bool:
    # Nobody can hold a tensor unless torch has been imported.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def bfloat16() -> np.dtype[Any]:
    """NumPy has no such type of its own. This is the one that JAX uses."""
    return np.dtype(require("ml_dtypes", "bfloat16").bfloat16)  # type: ignore[no-any-return]


@functools.cache
def _has_bfloat16() -> bool:
    return importlib.util.find_spec("ml_dtypes") is not None


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the kind of a type, by which bfloat16 is a float too."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def shared_array(tensor: Any) -> Any:
    """An array over the memory of a tensor that is on the CPU."""
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16())
    return tensor.numpy()


def to_stored(value: Any) -> npt.NDArray[Any]:
    """As `to_numpy`, but a bfloat16 tensor keeps its type if ml_dtypes is installed."""
    if is_tensor(value) and value.dtype is sys.modules["torch"].bfloat16 and _has_bfloat16():
        return np.asarray(shared_array(value.detach().cpu().resolve_neg()))
    return to_numpy(value)


def to_numpy(value: Any) -> npt.NDArray[Any]:
    if not is_tensor(value):
        only_lends = not hasattr(value, "__array__") and hasattr(value, "__dlpack__")
        return np.from_dlpack(value) if only_lends else np.asarray(value)
    # NumPy lacks bfloat16 and the 8-bit floats, all of which float32 holds exactly.
    if value.is_floating_point() and value.itemsize < 4 and str(value.dtype) != "torch.float16":
        value = value.float()
    return np.asarray(value.numpy(force=True))


def plain(value: Any, key: str) -> npt.NDArray[Any]:
    """A contiguous array in native byte order, of a type that the native module reads."""
    try:
        array = to_stored(value)
        if array.dtype.kind in "OT":
            value = array.tolist()
            array = np.asarray(value)
        if isinstance(value, list | tuple) and array.dtype == float and (array >= 2.0**63).any():
            # NumPy rounds a list that has both small integers and ones only a uint64 holds.
            exact = np.asarray(value, object)
            if all(isinstance(item, int) and item >= 0 for item in exact.flat):
                array = exact.astype(np.uint64)
        if array.dtype.kind == "U":
            array = np.asarray(_encode(array, "utf-8"))
        elif array.dtype.kind not in "biuS" and array.dtype.char not in "efd":
            array = array if is_bfloat16(array.dtype) else _as_float(array)
    except (ArithmeticError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise SchemaError(f'"{key}" is not an array of numbers or text: {error}') from None
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _as_float(array: npt.NDArray[Any]) -> npt.NDArray[np.float64]:
    """Long doubles, 8-bit floats, and integers too large for NumPy."""
    huge = array.dtype == object and all(isinstance(item, int | float) for item in array.flat)
    if not (huge or np.can_cast(array.dtype, np.longdouble)):
        odd = array.flat[0] if array.dtype == object and array.size == 1 else array.dtype.type()
        raise TypeError(f"it holds {type(odd).__name__ if odd is not None else 'None or objects'}")
    with np.errstate(over="raise"):
        floats = array.astype(np.float64)
    # Rounding must not bring an integer that is too low back into the range of an int64.
    return np.where(huge & (floats == -(2.0**63)), np.nextafter(floats, -np.inf), floats)


def to_tensor(value: Any, device: Any = None, float_dtype: Any = None) -> Any:
    """Share memory where torch can. Text has no tensor type, and stays as it is."""
    import torch

    if type(value) is np.ndarray and value.flags.writeable:
        # Asking torch is several times quicker than checking here what it would refuse.
        try:
            value = torch.from_numpy(value)
        except (TypeError, ValueError):
            value = _adapted_to_torch(value)
    elif not isinstance(value, torch.Tensor):
        value = _adapted_to_torch(value)
    if (device is None and float_dtype is None) or not isinstance(value, torch.Tensor):
        return value
    return value.to(device=device, dtype=float_dtype if value.is_floating_point() else None)


def _adapted_to_torch(value: Any) -> Any:
    torch, array = sys.modules["torch"], np.asarray(value)
    if kind_of(array.dtype) not in "biufc":
        return value
    # torch has no read-only tensors or foreign byte order, and its strides count whole elements.
    has_strides = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (array.flags.writeable and array.dtype.isnative and has_strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def zeros(like: Any, shape: Sequence[int]) -> Any:
    return like.new_zeros(tuple(shape)) if is_tensor(like) else np.zeros(shape, like.dtype)


def join(parts: Sequence[Any], new_axis: int | None) -> Any:
    """Stack along `new_axis`, or concatenate rows. One tensor among the parts makes a tensor."""
    tensor = next(filter(is_tensor, parts), None)
    if tensor is None:
        return np.concatenate(parts) if new_axis is None else np.stack(parts, new_axis)
    torch = sys.modules["torch"]
    tensors = [to_tensor(part, tensor.device) for part in parts]
    return torch.cat(tensors) if new_axis is None else torch.stack(tensors, new_axis)


def index_for(array: Any, index: Any) -> Any:
    """NumPy would take a tensor of one element for a plain integer, and drop the axis."""
    return to_numpy(index) if is_tensor(index) and not is_tensor(array) else index


def fit(value: Any, target: Any) -> Any:
    """Give `value` the type and shape of `target`. Only floats may lose precision."""
    source: Any = to_tensor(value, target.device) if is_tensor(target) else to_numpy(value)
    if is_tensor(target):
        fitted, rounds = source.to(target.dtype), target.is_floating_point()
    else:
        with np.errstate(invalid="ignore"):
            fitted, rounds = source.astype(target.dtype), kind_of(target.dtype) in "fc"
    if not rounds and not (fitted == source).all():
        raise ValueError(f"{target.dtype} cannot hold the value")
    if np.broadcast_shapes(tuple(fitted.shape), tuple(target.shape)) != tuple(target.shape):
        raise ValueError(f"shape {tuple(fitted.shape)} does not fit {tuple(target.shape)}")
    return fitted
