"""Keys of an env's info that the recording wrappers store as part of the observation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import _infos
from ._errors import SchemaError
from ._paths import nested
from ._recording import ExtrasReader, _flat, _shapes
from ._rows import members
from ._schema import Field, _numbered, _with_info


class InfoObs:
    """Joins each observation with the values of `keys` in the info that came with it.

    `stored` is the buffer's observation, and `own` the env's. Without keys it changes nothing.
    """

    def __init__(
        self, keys: Iterable[str], stored: Any, own: Any, defaults: Mapping[str, Any] | None
    ) -> None:
        self._keys = key_list(keys)
        for key in self._keys:
            if not isinstance(stored, dict) or key not in stored:
                raise SchemaError(
                    f"obs_info has {key!r}, which the buffer's observation lacks: make the schema "
                    f"with obs_info={{{key!r}: Field(...)}}"
                )
        fields = {key: stored[key] for key in self._keys}
        #: The fields that the buffer's observation must have.
        self.fields = _with_info(own, fields)
        self._is_plain = isinstance(own, Field)
        leaves = _shapes({"obs": own}, ["obs"]) if self._keys else {}
        self._varying = [key for key, field in leaves.items() if field.max_length is not None]
        defaults = _flat(defaults or {})
        own_defaults = {key: it for key, it in defaults.items() if key.split("/")[0] in fields}
        self._reader = ExtrasReader(fields, None, own_defaults)

    def joined(self, obs: Any, info: Any, ended: Any = False) -> Any:
        """One env's observation, with the values of its info. None stays None."""
        if not self._keys or obs is None:
            return obs
        return self._with(obs, self._reader.of_step(info, ended))

    def outcome(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Any:
        """What one env's step gave, as a writer takes it. A final observation is joined too."""
        if not self._keys:
            return obs, reward, terminated, truncated, info
        last = _infos.final_obs(info) if terminated or truncated else None
        finals = {"final_obs": self.joined(last, info, ended=True)}
        return self.joined(obs, info), reward, terminated, truncated, finals

    def all_joined(self, obs: Any, infos: Any, needed: _infos.Mask) -> Any:
        """A vector env's observations. Only the `needed` rows must have values."""
        if not self._keys:
            return obs
        return self._with(obs, self._reader.columns(infos, needed))

    def outcomes(self, obs: Any, reward: Any, terminated: Any, truncated: Any, infos: Any) -> Any:
        """`outcome` for a vector env."""
        if not self._keys:
            return obs, reward, terminated, truncated, infos
        ended = _infos.ended(terminated, truncated)
        finals: list[dict[str, Any]] = [{} for _ in ended]
        rows = np.flatnonzero(ended).tolist()
        lasts = {row: _infos.final_obs(infos, row, self._varying) for row in rows}
        has_last = np.array([lasts.get(row) is not None for row in range(len(ended))])
        if has_last.any():
            own = self._reader.columns(_infos.own_infos(infos, ended, self._keys), has_last)
            for row in np.flatnonzero(has_last).tolist():
                values = {key: column[row] for key, column in own.items()}
                finals[row]["final_obs"] = self._with(lasts[row], values)
        every_row = np.ones(len(ended), bool)
        return self.all_joined(obs, infos, every_row), reward, terminated, truncated, finals

    def _with(self, obs: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        own = {"observation": obs} if self._is_plain else members(obs)
        return {**(_numbered(obs) if own is None else own), **nested(values)}


def key_list(keys: Iterable[str]) -> list[str]:
    """The keys of the option `obs_info`, which may be one, a list, or the schema's own dict."""
    return [keys] if isinstance(keys, str) else list(keys)


def other_defaults(defaults: Mapping[str, Any] | None, keys: Iterable[str]) -> dict[str, Any]:
    """The defaults that are not for the observation."""
    flat = _flat(defaults or {})
    return {key: value for key, value in flat.items() if key.split("/")[0] not in key_list(keys)}
