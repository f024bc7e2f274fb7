"""An id in a cluster: the shard's number, above the id that the step has in that shard."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from .._arrays import to_numpy
from .._errors import Error, SchemaError

Ids = npt.NDArray[np.int64]
Priorities = tuple[Ids, npt.NDArray[Any]]

LOCAL_BITS = 51
# Shards count from 1, so that a writer's own id is never taken for another shard's.
LAST_SHARD = (1 << (63 - LOCAL_BITS)) - 1


def next_shard(last: int, taken: set[int]) -> int:
    """Numbers are used in turn, so that a dead node's ids do not soon name another's rows."""
    in_turn = ((last + step) % LAST_SHARD + 1 for step in range(LAST_SHARD))
    return next(number for number in in_turn if number not in taken)


def of_cluster(shard: int, local: Ids) -> Ids:
    """A shard's own ids as the cluster's. Padding stays -1, since that has every bit set."""
    if local.max(initial=0) >> LOCAL_BITS:
        raise Error(f"shard {shard} has used up its 2^{LOCAL_BITS} ids: create the buffer anew")
    return local | (shard << LOCAL_BITS)


def checked(ids: Any) -> Ids:
    """A user's ids as a new int64 array. Ids without a shard's number are refused."""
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
    """For each shard among flat `ids`: the positions of its ids, and its own ids for them."""
    shards = ids >> LOCAL_BITS
    present = np.flatnonzero(np.bincount(shards[ids >= 0])).tolist()
    places = {shard: np.flatnonzero(shards == shard) for shard in present}
    return {shard: (at, ids[at] & ((1 << LOCAL_BITS) - 1)) for shard, at in places.items()}


def priorities_by_shard(ids: Ids, values: npt.NDArray[Any]) -> dict[int, Priorities]:
    return {shard: (local, values[at]) for shard, (at, local) in by_shard(ids).items()}
