"""A snapshot's metadata, checked so that it comes back from JSON as it went in."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ._errors import SchemaError

Metadata: TypeAlias = Mapping[str, Any] | Callable[[], Mapping[str, Any]]


def as_json(metadata: Metadata) -> str:
    """The JSON of a dict, or of the dict that a function gives now."""
    if callable(metadata):
        name = getattr(metadata, "__qualname__", type(metadata).__name__)
        try:
            metadata = metadata()
        except Exception as error:
            raise SchemaError(f"the metadata function {name} raised {error!r}") from error
    if not isinstance(metadata, Mapping):
        raise SchemaError(
            f"metadata must be a dict, or a function that gives one, not {type(metadata).__name__}"
        )
    try:
        return json.dumps(_plain(metadata, "metadata"), separators=(",", ":"))
    except RecursionError:
        raise SchemaError("the metadata is nested too deeply, or contains itself") from None


def _plain(value: Any, place: str) -> Any:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise SchemaError(f"{place} has the key {key!r}, and JSON's keys are str")
        return {key: _plain(inner, f"{place}[{key!r}]") for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, f"{place}[{at}]") for at, inner in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise SchemaError(f"{place} is {value}, which JSON cannot hold: use None or a str")
    if value is None or isinstance(value, str | int | float):
        return value
    raise SchemaError(
        f"{place} is of type {type(value).__name__}, which JSON cannot hold: convert it, or save "
        "it in a file of its own and put that file's name in the metadata"
    )
