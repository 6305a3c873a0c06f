"""Timing that a noisy machine cannot tilt, and the rows that suites report."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OURS = "treadle"
PROBE = "memory probe"
PROBE_BYTES = 1 << 29
"""What a plain read takes in, when it races beside a job whose limit is memory."""
PRINT_PEAK = """
with open("/proc/self/status") as status:
    print(1024 * int(status.read().split("VmHWM:")[1].split()[0]))
"""
"""The end of a script that reports its process's peak memory."""


@dataclass
class Row:
    """One job. Give `seconds` for a race, or `figure` and `unit` for a lone measurement."""

    job: str
    seconds: dict[str, float] = field(default_factory=dict)
    """Each contender's median, Treadle's under `OURS`."""
    nbytes: int = 0
    """What the job must read from memory, if that is its limit."""
    operations: float = 0
    """Multiplications and additions, if they are its limit."""
    arithmetic: str = "int8"
    tokens: int = 0
    figure: float | None = None
    unit: str = ""
    target: str = ""


@dataclass
class Setting:
    threads: int
    generator: np.random.Generator
    """Draws shapes and data, so that each seed gives sizes that nothing was tuned to."""
    rounds: int = 7


def _timed(run: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return time.perf_counter() - start


def race(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 7, least: float = 0.02
) -> dict[str, float]:
    """Median seconds per call. Contenders take turns, and each turn lasts `least` seconds."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        run()
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.02)  # The last contender's threads stop spinning.
            calls, seconds = 1, _timed(run, 1)
            if seconds < 10 * least:  # That call only warmed up.
                while (seconds := _timed(run, calls)) < least:
                    calls = 1 + int(1.2 * calls * least / seconds)
            turns[name].append(seconds / calls)
    return {name: statistics.median(times) for name, times in turns.items()}


def relative_error(got: Any, expected: Any) -> float:
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1))


def check(job: str, got: Any, expected: Any, tolerance: float) -> None:
    """A fast wrong answer is not a result."""
    error = relative_error(got, expected)
    if np.shape(got) != np.shape(expected) or not error <= tolerance:
        raise AssertionError(f"{job}: relative error {error:.2g} is over {tolerance}")
