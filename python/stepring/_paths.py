"""Nested dicts, and flat ones whose keys are paths joined with "/"."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        *parents, last = path.split("/")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[last] = leaf
    return tree


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_inner = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}/") if is_inner else {prefix + key: value}
    return flat
