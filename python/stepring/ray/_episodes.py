"""A cluster's episodes and disabled steps. Each episode lies whole in one shard."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import numpy.typing as npt

from .. import Batch
from .._buffer import _keys
from .._errors import Gone, SchemaError
from . import _ids

if TYPE_CHECKING:
    from ._client import Client


def refuse(what: str) -> NoReturn:
    raise SchemaError(f"a cluster's buffer has no {what}: use that of a shard, `buffer.local()`")


class EpisodeMethods:
    """The part of a cluster's Buffer that deals with episodes."""

    if TYPE_CHECKING:

        @property
        def _client(self) -> Client: ...
        def _call_every_shard(self, method: str) -> dict[int, Any]: ...

    def episodes(self) -> Batch:
        """A row for each episode that has a step held, shard after shard, as on one machine."""
        return Batch.cat(rows.columns for rows in self._call_every_shard("episodes").values())

    def episode(self, id: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """What `read` gives for the episode that holds this step. KeyError if the step is gone."""
        if (ids := _ids.checked(id).ravel()).size != 1:
            raise SchemaError(f"{ids.size} ids were given: give one step's")
        parts = _ids.by_shard(ids).items()
        arguments = {shard: (local, _keys(fields)) for shard, (_, local) in parts}
        for rows in self._client.call_without_fail("episode", arguments).values():
            return Batch(rows.columns)
        raise Gone(f"no shard that is left holds a step with id {ids[0]}")

    def describe(self, fields: Iterable[str] | None = None, *, episodes: Any = None) -> NoReturn:
        """Refused. Each shard has its own statistics."""
        refuse("describe")

    def disable(self, ids: Any) -> int:
        """Keep all samplers from the items that contain these steps. Returns how many were held."""
        return sum(self._call_holders("disable", _ids.by_shard(_ids.checked(ids).ravel())).values())

    def enable(self, ids: Any) -> int:
        """Undo `disable`, and return how many of the ids were held."""
        return sum(self._call_holders("enable", _ids.by_shard(_ids.checked(ids).ravel())).values())

    def is_enabled(self, ids: Any) -> npt.NDArray[np.bool_]:
        """For ids of any shape, whether each step is held and not disabled."""
        ids = _ids.checked(ids)
        parts, enabled = _ids.by_shard(ids.ravel()), np.zeros(ids.size, bool)
        for shard, answer in self._call_holders("is_enabled", parts).items():
            enabled[parts[shard][0]] = answer
        return enabled.reshape(ids.shape)

    def _call_holders(self, method: str, parts: dict[int, tuple[Any, _ids.Ids]]) -> dict[int, Any]:
        arguments = {shard: (local,) for shard, (_, local) in parts.items()}
        return self._client.call_without_fail(method, arguments)
