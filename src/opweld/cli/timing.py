"""Timing calls fairly on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

Call = Callable[[], object]
Clock = Callable[[], float]


class Timing(NamedTuple):
    """The median of the rounds' medians, and half their range as a share of it."""

    median: float
    spread: float

    def __str__(self) -> str:
        return f"{format_time(self.median):>9} ±{self.spread:4.0%}"


def format_time(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def _settle() -> None:
    """Wait, for half a second at most, until the last engine's threads have stopped spinning."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def _turn(call: Call, seconds: float, clock: Clock) -> float:
    _settle()
    call()
    times: list[float] = []
    deadline = clock() + seconds
    while (started := clock()) < deadline or not times:
        call()
        times.append(clock() - started)
    return statistics.median(times)


def alternate(
    calls: Mapping[str, Call], rounds: int, turn: float = 0.25, clock: Clock = time.perf_counter
) -> dict[str, Timing]:
    """Give each call many turns of `turn` seconds, so that all of them meet the same drift."""
    turns = [{name: _turn(f, turn, clock) for name, f in calls.items()} for _ in range(rounds)]
    timings = {}
    for name in calls:
        medians = [each[name] for each in turns]
        middle = statistics.median(medians)
        timings[name] = Timing(middle, (max(medians) - min(medians)) / 2 / middle)
    return timings
