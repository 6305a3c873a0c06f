"""A scheduler's running totals, in plain numbers."""

from bisect import bisect_left
from collections import Counter
from math import inf

BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, inf)
"""The upper end of each latency bucket, in seconds."""


class Latencies:
    def __init__(self) -> None:
        self.counts = [0] * len(BOUNDS)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


class Statistics:
    def __init__(self) -> None:
        self.waiting = Latencies()
        self.running = Latencies()
        self.errors = Counter[str]()
        """Jobs that failed or were refused, by the name of the error's class."""
