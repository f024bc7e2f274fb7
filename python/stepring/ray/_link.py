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

from .._errors import Error, NotFound, Timeout
from . import _calls, _directory, _ids
from ._directory import Member, Roster
from ._shard import Priorities, Shard

Arguments = Mapping[int, tuple[Any, ...]]

_ROSTER_SECONDS = 1
_LEAST_SECONDS = 0.1
# A directory's process may have to start first, in a runtime environment yet to be installed.
_START_SECONDS = 300


def ready_roster(name: str, directory: Any) -> Roster:
    """The roster, once the buffer is whole or has failed to be."""
    wait = _calls.Wait(None)
    while True:
        try:
            roster: Roster = _calls.result(directory.roster.remote(None), _START_SECONDS)
        except (RayError, RuntimeError) as error:
            if isinstance(error, RayActorError) and not error.actor_init_failed:
                raise _directory.unknown(name) from None
            raise _calls.explained(error, f"the actor of buffer {name!r} does not run") from None
        if roster.ready or roster.failure:
            return roster
        wait.pause(Error(f"the shards of buffer {name!r} are being made"))


class Link:
    """Calls shards, and carries on without those that are gone. Threads may share it."""

    def __init__(self, directory: Any, roster: Roster) -> None:
        self.directory, self.spec, self._roster = directory, roster.spec, roster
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

    def roster(self, *, fresh: bool = False) -> Roster:
        """At most a second old, unless the directory is being restarted."""
        with self._lock:
            _calls.require_cluster()
            if fresh:
                self._checking = None
                self._check(self.spec.patience)
            elif time.monotonic() > self._checked + _ROSTER_SECONDS:
                self._check(0 if self._checking else _LEAST_SECONDS)
            return self._roster

    def _check(self, timeout: float) -> None:
        try:
            call = self._checking or self.directory.roster.remote(self._roster.version)
            self._checking = call
            roster = _calls.result(call, timeout)
        except GetTimeoutError:
            return
        except RayError:
            raise NotFound(f"buffer {self.spec.name!r} was removed from the cluster") from None
        self._checking, self._checked = None, time.monotonic()
        if roster is not None:
            before, self._roster = self._roster, roster
            self._dead.clear()
            for number in before.members.keys() - roster.members.keys():
                self._report(before.members[number], "is lost with its node")
                self._owed.pop(number, None)
                self._unanswered.pop(number, None)

    def members(self, *, fresh: bool = False) -> dict[int, Member]:
        """The shards that are worth asking."""
        with self._lock:
            members = self.roster(fresh=fresh).members
            for number in (self._owed.keys() & members.keys()) - self._dead:
                for priorities in self._owed.pop(number):
                    members[number].actor.update_priorities.remote(*priorities)
            for number, call in list(self._unanswered.items()):
                if ray.wait([call], timeout=0, fetch_local=False)[0]:
                    del self._unanswered[number]
            away = self._dead | self._unanswered.keys()
            return {number: member for number, member in members.items() if number not in away}

    def call(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """The answers of those shards that give one, by number."""
        return self.start(method, arguments, self._attached)()

    def start(
        self, method: str, arguments: Arguments, attached: dict[int, Shard]
    ) -> Callable[[], dict[int, Any]]:
        """Send the calls, and return what waits for their answers.

        The shard of this node is called directly, and kept in `attached`.
        """
        members = self.members()
        # Another learner's ids may be the first sign of a new node.
        if arguments.keys() - members.keys() - self._reported:
            members = self.members(fresh=True)
        for number in arguments.keys() - members.keys():
            self._deliver_later(number, method, arguments[number])
        asked = [member for number, member in members.items() if number in arguments]
        calls = [
            (member, getattr(member.actor, method).remote(*arguments[member.number]))
            for member in asked
            if member.node != self.node
        ]
        answers: dict[int, Any] = {}
        for member in asked:
            if member.node == self.node:
                number = member.number
                if number not in attached:
                    attached[number] = Shard(self.spec, number, member.path)
                try:
                    answers[number] = getattr(attached[number], method)(*arguments[number])
                except Exception as error:
                    answers[number] = error
        return lambda: self._finish(method, arguments, calls, answers)

    def _finish(
        self,
        method: str,
        arguments: Arguments,
        calls: list[tuple[Member, Any]],
        answers: dict[int, Any],
    ) -> dict[int, Any]:
        deadline = time.monotonic() + self.spec.patience
        if len(calls) > 1:
            # Large answers then cross the network side by side.
            everything = [call for _, call in calls]
            ray.wait(everything, num_returns=len(calls), timeout=self.spec.patience)
        # Every answer is taken, or Ray would print the errors among the rest.
        for member, call in calls:
            try:
                left = max(deadline - time.monotonic(), _LEAST_SECONDS)
                answers[member.number] = _calls.result(call, left)
                self._reported.discard(member.number)
            except RayError as error:
                self._give_up(member, call, error)
                # A call that is only late still reaches its shard.
                if not isinstance(error, GetTimeoutError):
                    self._deliver_later(member.number, method, arguments[member.number])
            except Exception as error:
                answers[member.number] = error
        for answer in answers.values():
            if isinstance(answer, Exception):
                raise answer
        return dict(sorted(answers.items()))

    def call_all(self, method: str) -> dict[int, Any]:
        return self.call(method, dict.fromkeys(self.members(fresh=True), ()))

    def call_without_fail(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Like `call`, for work that may not be done in part, however long it takes.

        It does not begin unless every shard answers. Only one whose node dies is left out.
        """
        wait = _calls.Wait(self.spec.patience)
        while silent := self._silent(arguments):
            names = ", ".join(map(str, silent))
            wait.pause(Timeout(f"nothing was done, as there is no answer from {names}: try again"))
        members = [it for it in self._roster.members.values() if it.number in arguments]
        return self._answers(method, arguments, members)

    def _silent(self, numbers: Collection[int]) -> list[Member]:
        answers = self.call("counts", dict.fromkeys(numbers, ()))
        members = self.roster(fresh=len(answers) < len(numbers)).members
        return [members[number] for number in (members.keys() & numbers) - answers.keys()]

    def _answers(self, method: str, arguments: Arguments, members: list[Member]) -> dict[int, Any]:
        remote = [member for member in members if member.node != self.node]
        calls = [getattr(it.actor, method).remote(*arguments[it.number]) for it in remote]
        answers = self.call(
            method, {it.number: arguments[it.number] for it in members if it.node == self.node}
        )
        for member, call in zip(remote, calls, strict=True):
            try:
                answers[member.number] = _calls.result(call)
            except RayError as error:
                self._give_up(member, call, error)
                if member.node in _calls.live_nodes():
                    raise Error(f"{member} was ended during this call: try again") from None
        return dict(sorted(answers.items()))

    def _deliver_later(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        """Keep the priorities in a call that a shard cannot take now, unless its node is gone."""
        # Those that travel with a draw are its last argument.
        priorities = {"update_priorities": arguments, "draw": arguments and arguments[-1]}.get(
            method
        )
        with self._lock:
            if priorities and (member := self._roster.members.get(number)):
                if number in self._dead:
                    self._owed.setdefault(number, []).append(priorities)
                else:
                    # Ray keeps an actor's calls, in their order, until it takes them.
                    member.actor.update_priorities.remote(*priorities)

    def update_priorities(self, priorities: Priorities) -> int:
        return sum(self.call("update_priorities", routed(priorities)).values())

    def _give_up(self, member: Member, call: Any, error: RayError) -> None:
        with self._lock:
            # This raises if the cause is that the buffer was removed.
            self.roster(fresh=True)
            if isinstance(error, GetTimeoutError):
                self._unanswered[member.number] = call
                self._report(member, f"has not answered for {self.spec.patience:g} s")
            else:
                if self._roster.members.get(member.number) == member:
                    self._dead.add(member.number)
                self._report(member, f"is lost ({type(error).__name__})")

    def _report(self, member: Member, what: str) -> None:
        if member.number not in self._reported:
            self._reported.add(member.number)
            message = f"{member} of buffer {self.spec.name!r} {what}: going on without its rows"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def routed(priorities: Priorities) -> dict[int, Priorities]:
    ids, values = priorities
    return {shard: (local, values[at]) for shard, (at, local) in _ids.by_shard(ids).items()}
