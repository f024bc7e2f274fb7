"""Calling Ray, and waiting, with stepring's errors."""

from __future__ import annotations

import math
import time
import warnings
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._errors import Error, NotFound, SchemaError, Timeout

# Each job has a namespace of its own, so ours is needed for every job to find a buffer's actors.
NAMESPACE = "stepring"

_WARN_AFTER_SECONDS = 10


def require_cluster() -> None:
    """Without this check, the first call would have Ray start a new cluster of one node."""
    if not ray.is_initialized():
        raise NotFound(
            "this process is not connected to a Ray cluster: start one, "
            "and call ray.init(address='auto') first"
        )


def live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def on_node(node: str, *, soft: bool = False) -> dict[str, Any]:
    """Options for an actor or task that runs there, however busy its CPUs are."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=soft)}


def start_actor(kind: type, name: str, where: dict[str, Any], *arguments: Any) -> Any:
    """The actor of that name, made if need be. It outlives its job, and Ray restarts it."""
    lasting = {"lifetime": "detached", "max_restarts": -1, "max_task_retries": -1}
    named = {"name": name, "namespace": NAMESPACE, "get_if_exists": True}
    return ray.remote(kind).options(**lasting, **named, **where).remote(*arguments)


def actor_names() -> set[str]:
    listed = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in listed if actor["namespace"] == NAMESPACE}


def find_actor(name: str) -> Any:
    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def result(call: Any, timeout: float | None = None) -> Any:
    """What the call returned or raised. A `RayError` means that it got no answer."""
    try:
        return ray.get(call, timeout=timeout)
    except RayTaskError as error:
        if isinstance(error.cause, RayError):
            raise Error(f"a call in the cluster failed: {error}") from None
        raise error.cause from None


def explained(error: Exception, context: str) -> Exception:
    """`error` after `context`, and of the same class if that is one of ours."""
    if isinstance(error, Error):
        return type(error)(f"{context}: {error}")
    return Error(f"{context}: {type(error).__name__}: {error}")


class Wait:
    """A `timeout` argument: 0 raises the reason at once, and None warns of it after a while."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise SchemaError(f"timeout is {timeout!r}: give seconds, 0 or more, or None")
        self._timeout = timeout
        self._began = time.monotonic()
        self._warn_after: float = _WARN_AFTER_SECONDS if timeout is None else math.inf

    def pause(self, reason: Error) -> None:
        waited = time.monotonic() - self._began
        if self._timeout == 0:
            raise reason
        if self._timeout is not None and waited >= self._timeout:
            raise Timeout(f"gave up after {self._timeout:g} s: {reason}")
        if waited > self._warn_after:
            self._warn_after = math.inf
            warnings.warn(f"still waiting: {reason}", RuntimeWarning, stacklevel=4)
        time.sleep(min(0.005 + waited / 10, 0.2))
