"""The actor that has the buffer's name. It gives nodes their shards, and says where they are.

A node that joins later gets its shard only when a process there asks for it, since Ray's autoscaler
never removes a node that has an actor. No row passes through this actor, and it never makes a
caller wait: it works on a thread.
"""

from __future__ import annotations

import dataclasses
import heapq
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
from ._shard import Shard, Spec

_WATCH_SECONDS = 0.5
_RETRY_SECONDS = 10
_REMOVE_SECONDS = 30


@dataclass(frozen=True)
class Member:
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
    steps: int = 0
    """Counted beside the save, so a little off if collectors ran."""
    capacity: int = 0
    lanes: int = 0


@dataclass(frozen=True)
class Roster:
    """The state of the buffer at one time."""

    spec: Spec
    members: dict[int, Member] = field(default_factory=dict)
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


def share_out(saved: Sequence[SavedShard], nodes: int) -> list[list[SavedShard]]:
    """The shards for each node. They go whole, largest first, to the node with the fewest steps."""
    loads: list[list[SavedShard]] = [[] for _ in range(nodes)]
    lightest = [(0, 0, node) for node in range(nodes)]
    for shard in sorted(saved, key=lambda shard: -shard.steps):
        steps, count, node = lightest[0]
        loads[node].append(shard)
        heapq.heapreplace(lightest, (steps + shard.steps, count + 1, node))
    return loads


class Directory:
    """Its successor reads from Ray's own store which node has which shard."""

    def __init__(self, spec: Spec, saved: Sequence[SavedShard]) -> None:
        self._spec = spec
        self._key = f"{spec.name}/{spec.token}"
        self._roster = Roster(spec)
        self._members: dict[str, Member] = {}
        self._opening: dict[Any, Member] = {}
        self._refusals: dict[str, Exception] = {}
        self._retry_at: dict[str, float] = {}
        self._wanted: set[str] = set()
        self._numbers: dict[str, int] = {}
        self._last_number = max((shard.number for shard in saved), default=0)
        if record := internal_kv._internal_kv_get(self._key, namespace=_calls.NAMESPACE):
            self._numbers, self._last_number, paths = json.loads(record)
            if paths is not None:
                for node, facts in eligible_nodes(spec.resource).items():
                    if node in paths:
                        self._members[node] = self._start(node, facts, paths[node])
                self._publish(ready=True)
        threading.Thread(target=self._run, args=(saved,), daemon=True).start()

    def roster(self, known_version: str | None) -> Roster | None:
        """None if the caller has the newest."""
        roster = self._roster
        return None if roster.version == known_version else roster

    def request_shard(self, node: str) -> None:
        self._wanted.add(node)

    def _run(self, saved: Sequence[SavedShard]) -> None:
        try:
            if not self._roster.ready:
                self._begin(saved)
        except Exception as error:
            self._publish(failure=error)
            return
        while True:
            time.sleep(_WATCH_SECONDS)
            try:
                self._follow_nodes()
            except Exception:
                logging.getLogger(__name__).exception("could not follow the cluster's nodes")

    def _begin(self, saved: Sequence[SavedShard]) -> None:
        nodes = eligible_nodes(self._spec.resource)
        loads = dict(zip(sorted(nodes), share_out(saved, len(nodes)), strict=True))
        for node, shards in loads.items():
            if shards and shards[0].number not in self._numbers.values():
                self._numbers.setdefault(node, shards[0].number)
        self._record(ready=False)
        for node, facts in nodes.items():
            member = self._start(node, facts)
            self._opening[member.actor.open.remote([it.file for it in loads[node]])] = member
        while self._opening:
            self._admit(ray.wait(list(self._opening))[0][0])
            for error in self._refusals.values():
                raise error
        self._publish(ready=True)

    def _follow_nodes(self) -> None:
        nodes, actors = eligible_nodes(self._spec.resource), _calls.actor_names()
        before = dict(self._members), dict(self._refusals)
        for node in self._members.keys() - nodes.keys():
            ray.kill(self._members.pop(node).actor)
        busy = {member.node for member in self._opening.values()}
        for node in self._numbers.keys() - nodes.keys() - busy:
            del self._numbers[node]
            self._refusals.pop(node, None)
            self._retry_at.pop(node, None)
            self._wanted.discard(node)
        for node in nodes.keys() - busy:
            if member := self._members.get(node):
                # Ray does not restart an actor that was ended with ray.kill.
                if f"{self._key}/{member.number}" not in actors:
                    self._members[node] = self._start(node, nodes[node], member.path)
            elif node not in self._wanted:
                continue
            elif node not in self._numbers and len(self._numbers) >= _ids.LAST_SHARD:
                reason = f"{_ids.LAST_SHARD} nodes have a shard, which is the most there can be"
                self._refusals.setdefault(node, Error(reason))
            elif time.monotonic() >= self._retry_at.get(node, 0):
                member = self._start(node, nodes[node])
                self._opening[member.actor.open.remote([])] = member
        if calls := list(self._opening):
            for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
                self._admit(call)
        if before != (self._members, self._refusals):
            self._publish()

    def _start(self, node: str, facts: dict[str, Any], path: str = "") -> Member:
        if node not in self._numbers:
            self._last_number = _ids.next_shard(self._last_number, set(self._numbers.values()))
            self._numbers[node] = self._last_number
            self._record(ready=self._roster.ready)
        number = self._numbers[node]
        name, where = f"{self._key}/{number}", _calls.on_node(node)
        actor = _calls.start_actor(Shard, name, where, self._spec, number)
        return Member(number, node, facts["NodeManagerAddress"], actor, path)

    def _admit(self, call: Any) -> None:
        member = self._opening.pop(call)
        self._wanted.discard(member.node)
        try:
            self._members[member.node] = dataclasses.replace(member, path=_calls.result(call))
            self._refusals.pop(member.node, None)
        except Exception as error:
            self._refusals[member.node] = _calls.explained(error, f"cannot make {member}")
            self._retry_at[member.node] = time.monotonic() + _RETRY_SECONDS

    def _publish(self, **changes: Any) -> None:
        members = sorted(self._members.values(), key=lambda member: member.number)
        roster = dataclasses.replace(
            self._roster,
            members={member.number: member for member in members},
            refusals=dict(self._refusals),
            version=secrets.token_hex(8),
            **changes,
        )
        # Recorded first: a successor must not make anew a segment that somebody writes to.
        self._record(ready=roster.ready)
        self._roster = roster

    def _record(self, *, ready: bool) -> None:
        paths = {node: member.path for node, member in self._members.items()} if ready else None
        record = json.dumps([self._numbers, self._last_number, paths])
        internal_kv._internal_kv_put(self._key, record, namespace=_calls.NAMESPACE)


def start(spec: Spec, saved: Sequence[SavedShard]) -> Any:
    """The directory of that name, which may be an earlier one's. It prefers the head node."""
    node = next(iter(eligible_nodes("node:__internal_head__") or _calls.live_nodes()))
    return _calls.start_actor(Directory, spec.name, _calls.on_node(node, soft=True), spec, saved)


def unknown(name: str) -> NotFound:
    known = sorted(actor for actor in _calls.actor_names() if "/" not in actor)
    return NotFound(
        f"this Ray cluster has no buffer {name!r} (it has {known or 'none'}): "
        "make it with stepring.ray.create first"
    )


def dissolve(name: str) -> None:
    """End the actors and remove the segments. It goes by their names, so it needs no directory."""

    def remaining() -> set[str]:
        return {actor for actor in _calls.actor_names() if actor.partition("/")[0] == name}

    if not remaining():
        raise unknown(name)
    _end([name])
    shards = remaining()
    actors = filter(None, map(_calls.find_actor, shards))
    deadline = time.monotonic() + _REMOVE_SECONDS
    for call in [actor.close.remote() for actor in actors]:
        try:
            _calls.result(call, max(deadline - time.monotonic(), 0.01))
        except (RayError, OSError, RuntimeError) as error:
            message = f"a segment of {name!r} may stay until Ray stops on its node: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    _end(list(shards))
    internal_kv._internal_kv_del(f"{name}/", del_by_prefix=True, namespace=_calls.NAMESPACE)


def _end(names: Sequence[str]) -> None:
    """Return once the names are free."""
    for actor in filter(None, map(_calls.find_actor, names)):
        ray.kill(actor)
    wait = _calls.Wait(_REMOVE_SECONDS)
    while left := _calls.actor_names().intersection(names):
        wait.pause(Error(f"Ray has not ended the actors {sorted(left)}"))
