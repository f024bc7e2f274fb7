"""How operations are timed."""

import gc
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

ROUND_SECONDS, SLOW_SECONDS = 0.002, 0.02
TURNS, TURN_SECONDS = 10, 0.08

Work = Callable[[], Any]
Check = Callable[[Any], None] | None


class Repeated:
    """Work that makes many calls by itself, so that Python's share of the time is nothing."""

    def __init__(self, work: Work, calls: int) -> None:
        self.work, self.calls = work, calls

    def __call__(self) -> Any:
        return self.work()


def rounds(work: Work, check: Check, seconds: float) -> list[float]:
    """Microseconds a call, in each round of 1 to 2 ms. `check` sees the last result."""

    def one_round(calls: int) -> tuple[float, Any]:
        started = time.perf_counter()
        for _ in range(calls):
            result = work()
        return (time.perf_counter() - started) / calls, result

    # Rounds that are too short only warm the caches. So does the first, unless its call is slow.
    calls, (each, result) = 1, one_round(1)
    times, spent = ([each], each) if each > SLOW_SECONDS else ([], 0.0)
    while spent < seconds:
        each, result = one_round(calls)
        if each * calls < ROUND_SECONDS / 2:
            calls *= 2
        else:
            times.append(each)
            spent += each * calls
    if check:
        check(result)
    return [each * 1e6 / getattr(work, "calls", 1) for each in times]


def undisturbed(times: list[float]) -> float:
    """The time that a tenth of the rounds beat.

    A neighbour on a shared core slows about half of all rounds by half or more, so their median
    jumps between two values.
    """
    return sorted(times)[len(times) // 10]


def microseconds(work: Work, check: Check = None, seconds: float = 0.4) -> float:
    return undisturbed(rounds(work, check, seconds))


def figure(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.3g}"


_entry: list[Any] = []


def _enter(prepare: Callable[[], tuple[Work, Check]] | None) -> None:
    _entry.clear()
    gc.collect()
    _entry.extend(prepare() if prepare else ())


def _take_turn(turn: int, seconds: float) -> list[float]:
    # The cores of a VM differ in speed at any moment, so all contenders begin a turn on the same.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[turn % len(cores)]})
    os.sched_setaffinity(0, cores)
    return rounds(*_entry, seconds)


class Contest(ExitStack):
    """Times contenders in processes of their own, by short turns.

    On a shared machine the speed of memory changes from minute to minute. Turns give each
    contender the same mix of good and bad moments.
    """

    def __init__(
        self,
        contenders: int,
        start: str = "spawn",
        turns: int = TURNS,
        turn_seconds: float = TURN_SECONDS,
    ) -> None:
        super().__init__()
        self.turns, self.turn_seconds = turns, turn_seconds
        # Forked processes then need not look at all that was imported whenever they collect.
        gc.freeze()
        context = multiprocessing.get_context(start)
        self.processes = [
            self.enter_context(ProcessPoolExecutor(1, context)) for _ in range(contenders)
        ]

    def run(self, entries: dict[Any, Callable[[], tuple[Work, Check]]]) -> dict[Any, float]:
        """The microseconds a call, of what each entry prepares."""
        seats = dict(zip(entries, self.processes, strict=False))
        for prepared in [seats[name].submit(_enter, entry) for name, entry in entries.items()]:
            prepared.result()
        times: dict[Any, list[float]] = {name: [] for name in entries}
        for turn in range(self.turns):
            for name, process in seats.items():
                times[name] += process.submit(_take_turn, turn, self.turn_seconds).result()
        for process in seats.values():
            process.submit(_enter, None).result()
        return {name: undisturbed(each) for name, each in times.items()}
