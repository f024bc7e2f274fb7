"""A process's view of the shards: which there are, which answer, and which is on its own node."""

from __future__ import annotations

import math
import threading
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from .. import Error, NotFound, Timeout
from . import _calls, _directory
from ._directory import ShardInfo, ShardMap
from ._ids import Priorities, priorities_by_shard
from ._shard import Shard

Arguments = Mapping[int, tuple[Any, ...]]

_SHARD_MAP_SECONDS = 1
_LEAST_SECONDS = 0.1
# A directory's process may have to start first, in a runtime environment yet to be installed.
_START_SECONDS = 300


def connect(name: str, directory: Any) -> Client:
    """Wait until the first shards are made, and raise the cause if they cannot be."""
    wait = _calls.Wait(None)
    while True:
        try:
            shard_map: ShardMap = _calls.result(directory.shard_map.remote(None), _START_SECONDS)
        except (RayError, RuntimeError) as error:
            if isinstance(error, RayActorError) and not error.actor_init_failed:
                raise _directory.unknown(name) from None
            raise _calls.explained(error, f"the actor of buffer {name!r} does not run") from None
        if shard_map.failure:
            raise shard_map.failure
        if shard_map.ready:
            return Client(directory, shard_map)
        wait.pause(Error(f"the shards of buffer {name!r} are being made"))


class Client:
    """Calls shards, and carries on without those that are gone. Threads may share it."""

    def __init__(self, directory: Any, shard_map: ShardMap) -> None:
        self.directory, self.spec, self._shard_map = directory, shard_map.spec, shard_map
        self._lock = threading.RLock()
        self._checked = -math.inf
        self._checking: Any = None
        self._dead: set[int] = set()
        self._unanswered: dict[int, Any] = {}
        self._reported: set[int] = set()
        # By shard, the priorities that wait for its actor to be replaced.
        self._owed: dict[int, list[Priorities]] = {}
        # Through Ray Client, the context is that of a proxy on another machine.
        is_client = ray.util.client.ray.is_connected()
        self.node = None if is_client else ray.get_runtime_context().get_node_id()
        self._attached: dict[int, Shard] = {}

    def shard_map(self, *, fresh: bool = False) -> ShardMap:
        """Where the shards are. It is at most a second old, unless the directory is restarting."""
        with self._lock:
            _calls.require_cluster()
            if fresh:
                self._checking = None
                self._check(self.spec.patience)
            elif time.monotonic() > self._checked + _SHARD_MAP_SECONDS:
                self._check(0 if self._checking else _LEAST_SECONDS)
            return self._shard_map

    def _check(self, timeout: float) -> None:
        try:
            call = self._checking or self.directory.shard_map.remote(self._shard_map.version)
            self._checking = call
            shard_map = _calls.result(call, timeout)
        except GetTimeoutError:
            return
        except RayError:
            raise NotFound(f"buffer {self.spec.name!r} was removed from the cluster") from None
        self._checking, self._checked = None, time.monotonic()
        if shard_map is not None:
            before, self._shard_map = self._shard_map, shard_map
            self._dead.clear()
            for number in before.shards.keys() - shard_map.shards.keys():
                self._report(before.shards[number], "is lost with its node")
                self._owed.pop(number, None)
                self._unanswered.pop(number, None)

    def shards(self, *, fresh: bool = False) -> dict[int, ShardInfo]:
        """The shards that are neither dead nor still busy with a call that timed out."""
        with self._lock:
            shards = self.shard_map(fresh=fresh).shards
            for number in (self._owed.keys() & shards.keys()) - self._dead:
                for priorities in self._owed.pop(number):
                    shards[number].actor.update_priorities.remote(*priorities)
            for number, call in list(self._unanswered.items()):
                if ray.wait([call], timeout=0, fetch_local=False)[0]:
                    del self._unanswered[number]
            away = self._dead | self._unanswered.keys()
            return {number: shard for number, shard in shards.items() if number not in away}

    def call(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """The answers of those shards that give one, by number."""
        return self.start(method, arguments, self._attached)(self.spec.patience)

    def start(
        self, method: str, arguments: Arguments, attached: dict[int, Shard]
    ) -> Callable[[float | None], dict[int, Any]]:
        """Send the calls, and return a function that waits so many seconds for their answers.

        The shard of this node is called directly, and kept in `attached`.
        """
        shards = self.shards()
        # Ids from another learner may name a shard that is newer than our list.
        if arguments.keys() - shards.keys() - self._reported:
            shards = self.shards(fresh=True)
        for number in arguments.keys() - shards.keys():
            self._deliver_later(number, method, arguments[number])
        asked = [shard for number, shard in shards.items() if number in arguments]
        remote = [shard for shard in asked if shard.node != self.node]
        calls = [getattr(it.actor, method).remote(*arguments[it.number]) for it in remote]
        answers: dict[int, Any] = {}
        for number in [shard.number for shard in asked if shard.node == self.node]:
            if number not in attached:
                attached[number] = Shard(self.spec, number, shards[number].path)
            try:
                answers[number] = getattr(attached[number], method)(*arguments[number])
            except Exception as error:
                answers[number] = error

        def finish(patience: float | None) -> dict[int, Any]:
            deadline = time.monotonic() + (patience or 0)
            if len(calls) > 1:
                # Waiting for all at once lets large answers cross the network side by side.
                ray.wait(calls, num_returns=len(calls), timeout=patience)
            # Every answer is taken, or Ray would print the errors among the rest.
            for shard, call in zip(remote, calls, strict=True):
                try:
                    left = patience and max(deadline - time.monotonic(), _LEAST_SECONDS)
                    answers[shard.number] = _calls.result(call, left)
                    self._reported.discard(shard.number)
                except RayError as error:
                    self._give_up(shard, call, error)
                    # A call that is only late still reaches its shard.
                    if not isinstance(error, GetTimeoutError):
                        self._deliver_later(shard.number, method, arguments[shard.number])
                except Exception as error:
                    answers[shard.number] = error
            for answer in answers.values():
                if isinstance(answer, Exception):
                    raise answer
            return dict(sorted(answers.items()))

        return finish

    def call_all(self, method: str) -> dict[int, Any]:
        return self.call(method, dict.fromkeys(self.shards(fresh=True), ()))

    def call_without_fail(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Like `call`, for work that may not be done in part, however long it takes.

        It does not begin unless every shard answers. Only one whose node dies is left out.
        """
        wait = _calls.Wait(self.spec.patience)
        while silent := self._silent(arguments):
            names = ", ".join(map(str, silent))
            wait.pause(Timeout(f"nothing was done, as there is no answer from {names}: try again"))
        answers = self.start(method, arguments, self._attached)(None)
        for number in arguments.keys() - answers.keys():
            if (shard := self._shard_map.shards.get(number)) and shard.node in _calls.live_nodes():
                raise Error(f"{shard} was ended during this call: try again")
        return answers

    def _silent(self, numbers: Collection[int]) -> list[ShardInfo]:
        answers = self.call("counts", dict.fromkeys(numbers, ()))
        shards = self.shard_map(fresh=len(answers) < len(numbers)).shards
        return [shards[number] for number in (shards.keys() & numbers) - answers.keys()]

    def _deliver_later(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        """Keep the priorities in a call that a shard cannot take now, unless its node is gone."""
        # A draw carries priorities as its last argument.
        priorities = arguments[-1] if method == "draw" else arguments
        with self._lock:
            shard = self._shard_map.shards.get(number)
            if shard and priorities and method in ("draw", "update_priorities"):
                if number in self._dead:
                    self._owed.setdefault(number, []).append(priorities)
                else:
                    # Ray keeps an actor's calls, in their order, until it takes them.
                    shard.actor.update_priorities.remote(*priorities)

    def update_priorities(self, ids: Any, values: Any) -> int:
        return sum(self.call("update_priorities", priorities_by_shard(ids, values)).values())

    def _give_up(self, shard: ShardInfo, call: Any, error: RayError) -> None:
        with self._lock:
            # This raises if the cause is that the buffer was removed.
            self.shard_map(fresh=True)
            if isinstance(error, GetTimeoutError):
                self._unanswered[shard.number] = call
                self._report(shard, f"has not answered for {self.spec.patience:g} s")
            else:
                if self._shard_map.shards.get(shard.number) == shard:
                    self._dead.add(shard.number)
                self._report(shard, f"is lost ({type(error).__name__})")

    def _report(self, shard: ShardInfo, what: str) -> None:
        if shard.number not in self._reported:
            self._reported.add(shard.number)
            message = f"{shard} of buffer {self.spec.name!r} {what}: going on without its rows"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
