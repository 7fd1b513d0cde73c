"""Timing, and the one table that every benchmark reports into."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    peer: str
    ours: float  # seconds, unless `unit` says otherwise
    theirs: float
    must_reach: float | None = None  # the least acceptable `theirs / ours`
    unit: str = "s"

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours


def race(*calls: Callable[[], object], rounds: int = 15, seconds: float = 0.02) -> list[float]:
    """The best time per call of each, taking turns so that noise falls on all alike."""
    repeats = []
    for call in calls:
        call()
        repeats.append(max(1, int(seconds / max(once(call), 1e-7))))
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(repeats[i]):
                call()
            best[i] = min(best[i], (time.perf_counter() - start) / repeats[i])
    return best


def once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
