"""A buffer that spans a Ray cluster: a shard on each node, sampled as one.

This package owns where the shards are and how calls reach them. A shard is an ordinary buffer,
and merging the shards' draws is the core's work.

- Collectors write to their own node's shard, and never meet Ray.
- A draw goes from `_sampler` through `_draws`, which asks for rows, and `_client`, which makes the
  calls and passes over silent shards, to each `_shard`. Priorities go the same way, routed by the
  shard's number in each id (`_ids`).
- Fifo and Epochs go from `_ordered` through `_fifo` or `_epochs`, which choose among the items that
  each shard's `_items` names, and ask for only those.
- `_rows` is what a shard answers with. Compressed frames stay coded until the rows are merged.
- `_directory` is the actor that has the buffer's name. It starts the shards and says where they
  are, and `_buffer` is the user's handle on it.
- `_snapshot` saves and finds snapshots, and `_janitor` removes a segment when its node stops.
"""

from .._extras import require

require("ray", "ray")

from ._buffer import Buffer, attach, create, remove  # noqa: E402
from ._sampler import Sampler  # noqa: E402

__all__ = ["Buffer", "Sampler", "attach", "create", "remove"]

for _public in (Buffer, Sampler, attach, create, remove):
    _public.__module__ = __name__
