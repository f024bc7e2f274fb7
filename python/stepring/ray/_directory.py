"""The actor that has the buffer's name. It gives nodes their shards, and says where they are.

A node that joins later gets its shard only when a process there asks for it, since Ray's autoscaler
never removes a node that has an actor. No row passes through this actor, and it never makes a
caller wait: it works on a thread.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import secrets
import threading
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv

from .._errors import Error, NotFound
from . import _calls, _ids
from ._shard import BufferSpec, Shard

_WATCH_SECONDS = 0.5
_RETRY_SECONDS = 10
_REMOVE_SECONDS = 30
_TURN_SECONDS = 5


@dataclass(frozen=True)
class ShardInfo:
    """A shard, and where it is."""

    number: int
    node: str
    address: str
    actor: Any
    path: str = ""

    def __str__(self) -> str:
        return f"shard {self.number} (node {self.node[:8]}, at {self.address})"


@dataclass(frozen=True)
class SavedShard:
    """One file of a snapshot."""

    number: int
    file: str
    steps: int
    """Only about right if collectors wrote during the save."""


@dataclass(frozen=True)
class ShardMap:
    """The state of the buffer at one time."""

    spec: BufferSpec
    shards: dict[int, ShardInfo] = field(default_factory=dict)
    refusals: dict[str, Exception] = field(default_factory=dict)
    """By node, why it has no shard."""
    ready: bool = False
    """Whether the nodes that were there at first have their shards, filled."""
    failure: Exception | None = None
    """Why it will never be ready."""
    version: str = ""


def eligible_nodes(resource: str | None) -> dict[str, dict[str, Any]]:
    nodes = _calls.live_nodes().items()
    return {id_: node for id_, node in nodes if resource is None or resource in node["Resources"]}


def assign_to_nodes(saved: Sequence[SavedShard], nodes: int) -> list[list[SavedShard]]:
    """The shards for each node. They go whole, largest first, to the node with the fewest steps."""
    loads: list[list[SavedShard]] = [[] for _ in range(nodes)]
    steps = [0] * nodes
    for shard in sorted(saved, key=lambda shard: -shard.steps):
        node = min(range(nodes), key=lambda node: (steps[node], len(loads[node])))
        loads[node].append(shard)
        steps[node] += shard.steps
    return loads


class Directory:
    """It records the shards in Ray's key-value store, from which it recovers after a restart."""

    def __init__(self, spec: BufferSpec, saved: Sequence[SavedShard]) -> None:
        self._spec = spec
        self._key = f"{spec.name}/{spec.token}"
        self._shard_map = ShardMap(spec)
        self._shards: dict[str, ShardInfo] = {}
        self._opening: dict[Any, ShardInfo] = {}
        self._refusals: dict[str, Exception] = {}
        self._retry_at: dict[str, float] = {}
        self._wanted: set[str] = set()
        # A queue's consumers in the order that they asked for a turn, and when each last did.
        self._line: dict[int, float] = {}
        self._numbers: dict[str, int] = {}
        self._last_number = max((shard.number for shard in saved), default=0)
        if record := internal_kv._internal_kv_get(self._key, namespace=_calls.NAMESPACE):
            self._numbers, self._last_number, paths = json.loads(record)
            if paths is not None:
                for node, facts in eligible_nodes(spec.resource).items():
                    if node in paths:
                        self._shards[node] = self._start(node, facts, paths[node])
                self._publish(ready=True)
        threading.Thread(target=self._run, args=(saved,), daemon=True).start()

    def shard_map(self, known_version: str | None) -> ShardMap | None:
        """None if the caller has the newest."""
        shard_map = self._shard_map
        return None if shard_map.version == known_version else shard_map

    def request_shard(self, node: str) -> None:
        self._wanted.add(node)

    def has_turn(self, consumer: int) -> bool:
        """Join the line, and say who is first. One that has died or is stopped loses its place."""
        self._line[consumer] = now = time.monotonic()
        self._line = {it: asked for it, asked in self._line.items() if now < asked + _TURN_SECONDS}
        return next(iter(self._line)) == consumer

    def end_turn(self, consumer: int) -> None:
        self._line.pop(consumer, None)

    def _run(self, saved: Sequence[SavedShard]) -> None:
        try:
            if not self._shard_map.ready:
                self._start_first_shards(saved)
        except Exception as error:
            self._publish(failure=error)
            return
        while True:
            time.sleep(_WATCH_SECONDS)
            try:
                self._follow_nodes()
            except Exception:
                logging.getLogger(__name__).exception("could not follow the cluster's nodes")

    def _start_first_shards(self, saved: Sequence[SavedShard]) -> None:
        nodes = eligible_nodes(self._spec.resource)
        loads = dict(zip(sorted(nodes), assign_to_nodes(saved, len(nodes)), strict=True))
        for node, shards in loads.items():
            if shards and shards[0].number not in self._numbers.values():
                self._numbers.setdefault(node, shards[0].number)
        self._record(ready=False)
        for node, facts in nodes.items():
            shard = self._start(node, facts)
            self._opening[shard.actor.open.remote([it.file for it in loads[node]])] = shard
        while self._opening:
            self._finish_opening(ray.wait(list(self._opening))[0][0])
            for error in self._refusals.values():
                raise error
        self._publish(ready=True)

    def _follow_nodes(self) -> None:
        nodes, actors = eligible_nodes(self._spec.resource), _calls.actor_names()
        before = dict(self._shards), dict(self._refusals)
        for node in self._shards.keys() - nodes.keys():
            ray.kill(self._shards.pop(node).actor)
        busy = {shard.node for shard in self._opening.values()}
        for node in self._numbers.keys() - nodes.keys() - busy:
            del self._numbers[node]
            self._refusals.pop(node, None)
            self._retry_at.pop(node, None)
            self._wanted.discard(node)
        for node in nodes.keys() - busy:
            if shard := self._shards.get(node):
                # Ray does not restart an actor that was ended with ray.kill.
                if f"{self._key}/{shard.number}" not in actors:
                    self._shards[node] = self._start(node, nodes[node], shard.path)
            elif node not in self._wanted:
                continue
            elif node not in self._numbers and len(self._numbers) >= _ids.LAST_SHARD:
                reason = f"{_ids.LAST_SHARD} nodes have a shard, which is the most there can be"
                self._refusals.setdefault(node, Error(reason))
            elif time.monotonic() >= self._retry_at.get(node, 0):
                shard = self._start(node, nodes[node])
                self._opening[shard.actor.open.remote([])] = shard
        if calls := list(self._opening):
            for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
                self._finish_opening(call)
        if before != (self._shards, self._refusals):
            self._publish()

    def _start(self, node: str, facts: dict[str, Any], path: str = "") -> ShardInfo:
        if node not in self._numbers:
            self._last_number = _ids.next_shard(self._last_number, set(self._numbers.values()))
            self._numbers[node] = self._last_number
            self._record(ready=self._shard_map.ready)
        number = self._numbers[node]
        name, where = f"{self._key}/{number}", _calls.on_node(node)
        actor = _calls.start_actor(Shard, name, where, self._spec, number)
        return ShardInfo(number, node, facts["NodeManagerAddress"], actor, path)

    def _finish_opening(self, call: Any) -> None:
        shard = self._opening.pop(call)
        self._wanted.discard(shard.node)
        try:
            self._shards[shard.node] = dataclasses.replace(shard, path=_calls.result(call))
            self._refusals.pop(shard.node, None)
        except Exception as error:
            self._refusals[shard.node] = _calls.explained(error, f"cannot make {shard}")
            self._retry_at[shard.node] = time.monotonic() + _RETRY_SECONDS

    def _publish(self, **changes: Any) -> None:
        shards = sorted(self._shards.values(), key=lambda shard: shard.number)
        shard_map = dataclasses.replace(
            self._shard_map,
            shards={shard.number: shard for shard in shards},
            refusals=dict(self._refusals),
            version=secrets.token_hex(8),
            **changes,
        )
        # Record before publishing, or a restarted directory could replace a segment in use.
        self._record(ready=shard_map.ready)
        self._shard_map = shard_map

    def _record(self, *, ready: bool) -> None:
        paths = {node: shard.path for node, shard in self._shards.items()} if ready else None
        record = json.dumps([self._numbers, self._last_number, paths])
        internal_kv._internal_kv_put(self._key, record, namespace=_calls.NAMESPACE)


def start(spec: BufferSpec, saved: Sequence[SavedShard]) -> Any:
    """Start the directory, on the head node if there is one, or find that which has the name."""
    node = next(iter(eligible_nodes("node:__internal_head__") or _calls.live_nodes()))
    return _calls.start_actor(Directory, spec.name, _calls.on_node(node, soft=True), spec, saved)


def unknown(name: str) -> NotFound:
    known = sorted(actor for actor in _calls.actor_names() if "/" not in actor)
    return NotFound(
        f"this Ray cluster has no buffer {name!r} (it has {known or 'none'}): "
        "make it with stepring.ray.create first"
    )


def remove(name: str) -> None:
    """End the actors and remove the segments. It goes by their names, so it needs no directory."""

    def remaining() -> set[str]:
        return {actor for actor in _calls.actor_names() if actor.partition("/")[0] == name}

    if not remaining():
        raise unknown(name)
    _kill_actors([name])
    shards = remaining()
    actors = filter(None, map(_calls.find_actor, shards))
    deadline = time.monotonic() + _REMOVE_SECONDS
    for call in [actor.close.remote() for actor in actors]:
        try:
            _calls.result(call, max(deadline - time.monotonic(), 0.01))
        except (RayError, OSError, RuntimeError) as error:
            message = f"a segment of {name!r} may stay until Ray stops on its node: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    _kill_actors(list(shards))
    internal_kv._internal_kv_del(f"{name}/", del_by_prefix=True, namespace=_calls.NAMESPACE)


def _kill_actors(names: Sequence[str]) -> None:
    """Return once the names are free."""
    for actor in filter(None, map(_calls.find_actor, names)):
        ray.kill(actor)
    wait = _calls.Wait(_REMOVE_SECONDS)
    while left := _calls.actor_names().intersection(names):
        wait.pause(Error(f"Ray has not ended the actors {sorted(left)}"))
