"""How operations are timed."""

import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

ROUND_SECONDS = 0.002
TURNS, TURN_SECONDS = 10, 0.08

Work = Callable[[], Any]
Check = Callable[[Any], None] | None


def rounds(work: Work, check: Check, seconds: float) -> list[float]:
    """Microseconds a call, in each round of 2 ms. `check` sees the last result."""

    def one_round(calls: int) -> tuple[float, Any]:
        started = time.perf_counter()
        for _ in range(calls):
            result = work()
        return (time.perf_counter() - started) / calls, result

    one_round(5)
    calls = max(1, round(ROUND_SECONDS / one_round(20)[0]))
    times: list[float] = []
    while sum(times) * calls < seconds:
        each, result = one_round(calls)
        times.append(each)
    if check:
        check(result)
    return [each * 1e6 for each in times]


def microseconds(work: Work, check: Check = None, seconds: float = 0.4) -> float:
    return statistics.median(rounds(work, check, seconds))


_entry: list[Any] = []


def _enter(prepare: Callable[[], tuple[Work, Check]] | None) -> None:
    _entry.clear()
    gc.collect()
    _entry.extend(prepare() if prepare else ())


def _take_turn() -> list[float]:
    return rounds(*_entry, TURN_SECONDS)


class Contest(ExitStack):
    """Times contenders in processes of their own, by short turns.

    On a shared machine the speed of memory changes from minute to minute. Turns give each
    contender the same mix of good and bad moments.
    """

    def __init__(self, contenders: int) -> None:
        super().__init__()
        spawn = multiprocessing.get_context("spawn")
        self.processes = [
            self.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(contenders)
        ]

    def run(self, entries: dict[Any, Callable[[], tuple[Work, Check]]]) -> dict[Any, float]:
        """The median microseconds a call, of what each entry prepares."""
        seats = dict(zip(entries, self.processes, strict=False))
        for prepared in [seats[name].submit(_enter, entry) for name, entry in entries.items()]:
            prepared.result()
        times: dict[Any, list[float]] = {name: [] for name in entries}
        for _ in range(TURNS):
            for name, process in seats.items():
                times[name] += process.submit(_take_turn).result()
        for process in seats.values():
            process.submit(_enter, None).result()
        return {name: statistics.median(each) for name, each in times.items()}
