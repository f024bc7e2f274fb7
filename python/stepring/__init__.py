"""A replay buffer for reinforcement learning: lock-free columnar rings in shared memory."""

from . import (
    _arrays,
    _core,
    _devices,
    _errors,
    _infos,
    _lerobot,
    _pytree,
    _ragged,
    _rows,
    _sources,
    _view,
)
from ._batch import Batch
from ._buffer import Buffer
from ._core import Lease, VectorWriter, Writer, __version__
from ._errors import (
    AlreadyExists,
    Closed,
    Denied,
    EpisodeError,
    Error,
    FormatError,
    Gone,
    NoFreeLane,
    NoSpace,
    NotEnoughData,
    NotFound,
    SchemaError,
    SystemFailure,
    Timeout,
)
from ._mix import Mix, mix
from ._opening import attach, create, list_buffers, load, remove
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
    Windows,
)
from ._ragged import Ragged
from ._returns import discounted_returns, gae
from ._sampler import Sampler
from ._schema import Field, Schema
from ._store import Recorder, Snapshotter
from ._weights import Weights

# The native module imports none of our Python modules. This is all that it calls.
_core.set_callbacks(
    {
        "batch_class": Batch,
        "wrap_ragged": Ragged._of,
        "varying_rows": _rows.varying_rows,
        "varying_parts": _ragged.parts,
        "errors": _errors,
        "warn": _errors.warn,
        "is_only_thread": _errors.is_only_thread,
        "plain": _arrays.plain,
        "from_devices": _devices.from_devices,
        "bfloat16": _arrays.bfloat16,
        "shared_array": _arrays.shared_array,
        "members": _rows.members,
        "columns": _rows.columns,
        "final_obs": _infos.final_obs,
        "without_gaps": _infos.without_gaps,
        "start_lerobot": _lerobot.start_export,
        "view": _view.view,
        "read_path": _sources.read_path,
    }
)
_pytree.register_pytrees()

__all__ = [
    "AlreadyExists",
    "Batch",
    "Buffer",
    "Closed",
    "Denied",
    "EpisodeError",
    "Episodes",
    "Epochs",
    "Error",
    "Field",
    "Fifo",
    "FormatError",
    "Gone",
    "Hindsight",
    "Lease",
    "Mix",
    "NoFreeLane",
    "NoSpace",
    "NotEnoughData",
    "NotFound",
    "Prioritized",
    "Ragged",
    "RateLimit",
    "Recorder",
    "Sampler",
    "Schema",
    "SchemaError",
    "Sequences",
    "Snapshotter",
    "SystemFailure",
    "Timeout",
    "Transitions",
    "Uniform",
    "VectorWriter",
    "Weights",
    "Windows",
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
