"""How one operation is timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any

ROUND_SECONDS = 0.002


def microseconds(
    work: Callable[[], Any], check: Callable[[Any], None] | None = None, seconds: float = 0.6
) -> float:
    """The median time of a call, over rounds of 2 ms. `check` sees every tenth round's result."""

    def one_round(calls: int) -> tuple[float, Any]:
        started = time.perf_counter()
        for _ in range(calls):
            result = work()
        return (time.perf_counter() - started) / calls, result

    one_round(5)
    calls = max(1, round(ROUND_SECONDS / one_round(20)[0]))
    times: list[float] = []
    while len(times) < 15 or sum(times) * calls < seconds:
        each, result = one_round(calls)
        if check and len(times) % 10 == 0:
            check(result)
        times.append(each)
    return statistics.median(times) * 1e6
