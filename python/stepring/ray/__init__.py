"""A buffer that spans a Ray cluster: one segment on each node, sampled as one."""

from .._extras import require

require("ray", "ray")

from ._buffer import Buffer, attach, create, remove  # noqa: E402
from ._sampler import Sampler  # noqa: E402

__all__ = ["Buffer", "Sampler", "attach", "create", "remove"]

for _public in (Buffer, Sampler, attach, create, remove):
    _public.__module__ = __name__
