"""Bringing the values of one write from a GPU together, since each transfer has its own wait."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from ._arrays import is_tensor


def from_devices(arguments: Sequence[Any]) -> dict[int, tuple[Any, Any]]:
    """Map the `id` of each array on a device to that array, which keeps the id, and its copy."""
    leaves = _leaves(arguments)
    tensors = [leaf for leaf in leaves if is_tensor(leaf) and not leaf.is_cpu]
    pairs: list[tuple[Any, Any]] = []
    # What cannot be moved like this is tried alone later, and then the error names its key.
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        for device in {tensor.device for tensor in tensors}:
            pairs += _in_one_transfer([tensor for tensor in tensors if tensor.device == device])
        if jax := sys.modules.get("jax"):
            # It starts every transfer before it waits for the first.
            arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
            pairs += zip(arrays, jax.device_get(arrays), strict=True)
    return {id(pair[0]): pair for pair in pairs}


def _leaves(arguments: Sequence[Any]) -> list[Any]:
    """What the containers hold, each once. A container may even hold itself."""
    seen, waiting, leaves = {}, list(arguments), []
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, list | tuple):
            waiting += value
        elif hasattr(value, "items"):
            waiting += [member for _, member in value.items()]
        else:
            leaves.append(value)
    return leaves


def _in_one_transfer(tensors: list[Any]) -> list[tuple[Any, Any]]:
    torch = sys.modules["torch"]
    # With the widest types first, each tensor begins at a multiple of its element's size.
    tensors = sorted(tensors, key=lambda tensor: -tensor.itemsize)
    dense = (tensor.detach().resolve_conj().resolve_neg().contiguous() for tensor in tensors)
    parts = [tensor.as_strided([tensor.numel()], [1]).view(torch.uint8) for tensor in dense]
    copies = torch.cat(parts).cpu().split([len(part) for part in parts])
    return [
        (tensor, copy.view(tensor.dtype).view(tensor.shape))
        for tensor, copy in zip(tensors, copies, strict=True)
    ]
