"""A replay buffer for reinforcement learning: lock-free columnar rings in shared memory."""

# The native module calls these. A child that is forked during a later import would wait for ever.
from . import _infos, _progress  # noqa: F401
from ._batch import Batch
from ._buffer import Buffer, attach, create, list_buffers, load, remove
from ._core import Lease, VectorWriter, Writer, __version__
from ._errors import (
    AlreadyExists,
    EpisodeError,
    Error,
    FormatError,
    NoFreeLane,
    NoSpace,
    NotEnoughData,
    NotFound,
    SchemaError,
    Timeout,
)
from ._mix import Mix, mix
from ._options import (
    Episodes,
    Epochs,
    Fifo,
    Hindsight,
    Prioritized,
    RateLimit,
    Sequences,
    Transitions,
    Uniform,
)
from ._returns import discounted_returns, gae
from ._sampler import Sampler
from ._schema import Field, Schema
from ._store import Recorder, Snapshotter

__all__ = [
    "AlreadyExists",
    "Batch",
    "Buffer",
    "EpisodeError",
    "Episodes",
    "Epochs",
    "Error",
    "Field",
    "Fifo",
    "FormatError",
    "Hindsight",
    "Lease",
    "Mix",
    "NoFreeLane",
    "NoSpace",
    "NotEnoughData",
    "NotFound",
    "Prioritized",
    "RateLimit",
    "Recorder",
    "Sampler",
    "Schema",
    "SchemaError",
    "Sequences",
    "Snapshotter",
    "Timeout",
    "Transitions",
    "Uniform",
    "VectorWriter",
    "Writer",
    "__version__",
    "attach",
    "create",
    "discounted_returns",
    "gae",
    "list_buffers",
    "load",
    "mix",
    "remove",
]
