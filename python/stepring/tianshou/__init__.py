"""Tianshou's replay buffers, under its names and arguments: change the import to switch."""

# This package translates between Tianshou's slots and batches and stepring's ids and columns.
# `_storage` finds the buffer and gives each step a slot, `_writing` puts steps in, `_plain` takes
# them out, and `_variants` adds priorities and vectors: each class extends the one before. `_files`
# and `_stored` hold what is saved.

from .._extras import require

require("tianshou", "tianshou")

from ._plain import ReplayBuffer  # noqa: E402
from ._variants import (  # noqa: E402
    PrioritizedReplayBuffer,
    PrioritizedVectorReplayBuffer,
    VectorReplayBuffer,
)

__all__ = [
    "PrioritizedReplayBuffer",
    "PrioritizedVectorReplayBuffer",
    "ReplayBuffer",
    "VectorReplayBuffer",
]

# Pickles then name the public path, which is the one that stays.
for _name in __all__:
    globals()[_name].__module__ = __name__
