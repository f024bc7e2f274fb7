"""An id in a cluster: the shard's number, above the id that the step has in that shard."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from .._arrays import to_numpy
from .._errors import Error, SchemaError

Ids = npt.NDArray[np.int64]

LOCAL_BITS = 51
# Shards count from 1, so that a writer's own id is never taken for another shard's.
LAST_SHARD = (1 << (63 - LOCAL_BITS)) - 1


def next_shard(last: int, taken: set[int]) -> int:
    """Numbers go round, so a dead node's ids reach no other rows until thousands have joined."""
    in_turn = ((last + step) % LAST_SHARD + 1 for step in range(LAST_SHARD))
    return next(number for number in in_turn if number not in taken)


def of_cluster(shard: int, local: Ids) -> Ids:
    """Padding stays -1, which has every bit set."""
    if local.max(initial=0) >> LOCAL_BITS:
        raise Error(f"shard {shard} has used up its 2^{LOCAL_BITS} ids: create the buffer anew")
    return local | (shard << LOCAL_BITS)


def checked(ids: Any) -> Ids:
    """A copy as int64."""
    given = to_numpy(ids)
    if given.size and given.dtype.kind not in "iu":
        raise SchemaError(f"ids are 64-bit integers, not {given.dtype}: give a batch's `id`")
    copy = given.astype(np.int64)
    if ((copy >> LOCAL_BITS) == 0).any():
        raise SchemaError(
            "these are not ids of the cluster: give a batch's `id`, at its full 64 bits. "
            "The ids that a writer returns are for `buffer.local()`"
        )
    return copy


def by_shard(ids: Ids) -> dict[int, tuple[npt.NDArray[np.intp], Ids]]:
    """For each shard among flat `ids`: where its ids are, and what it calls them."""
    shards = ids >> LOCAL_BITS
    present = np.flatnonzero(np.bincount(shards[ids >= 0])).tolist()
    places = {shard: np.flatnonzero(shards == shard) for shard in present}
    return {shard: (at, ids[at] & ((1 << LOCAL_BITS) - 1)) for shard, at in places.items()}


def with_priorities(ids: Any, values: Any, burn_in: int | None) -> tuple[Ids, npt.NDArray[Any]]:
    """Flat ids without the padding, each with its value.

    `burn_in` is None unless ids may be [items, positions]. The values are checked here, as a shard
    sees only its own part of a call, and too late to refuse the whole.
    """
    ids, values = checked(ids), to_numpy(values)
    if values.dtype.kind not in "biuf":
        raise SchemaError(f"priorities must be numbers, not {values.dtype}")
    choices = [ids]
    if burn_in is not None and ids.ndim == 2 and burn_in < ids.shape[1]:
        ids[:, :burn_in] = -1
        choices = [ids[:, burn_in], ids[:, burn_in:], ids]
    elif values.ndim == 0:
        values = np.broadcast_to(values, ids.shape)
    for chosen in choices:
        if chosen.squeeze().shape == values.squeeze().shape:
            ids, values = chosen.ravel(), values.astype(np.float64).ravel()
            # A loss is often NaN at padding, which sets nothing.
            ids, values = ids[ids >= 0], values[ids >= 0]
            if not np.abs(values).max(initial=0) <= np.finfo(np.float32).max:
                raise SchemaError("a priority is NaN or infinite, so none was set: check the loss")
            return ids, values
    fitting = " or ".join(str(list(chosen.shape)) for chosen in choices)
    raise SchemaError(f"priorities of shape {list(values.shape)} do not fit: give {fitting}")
