"""Where a job's time goes, op by op."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, TypeVarTuple

from treadle.core.jobs import current
from treadle_interfaces import ComputeBackend

T = TypeVar("T")
Args = TypeVarTuple("Args")


class OpTime(NamedTuple):
    calls: int
    seconds: float


@dataclass(frozen=True)
class Profile(Generic[T]):
    """A job's result and its times. It prints as a table."""

    result: T
    seconds: float
    ops: dict[str, OpTime]
    """Slowest first. Each step of a graph counts as an op, named for what it fuses."""

    def __str__(self) -> str:
        width = max([16, *map(len, self.ops)]) + 2

        def line(name: str, calls: int, seconds: float) -> str:
            each = f"{seconds / calls * 1e6:.1f}" if calls else ""
            share = seconds / self.seconds
            return f"{name:<{width}}{calls or '':>7}{seconds * 1e3:>11.3f}{each:>11}{share:>8.1%}"

        between = self.seconds - sum(op.seconds for op in self.ops.values())
        return "\n".join(
            [
                f"{'op':<{width}}{'calls':>7}{'total ms':>11}{'us/call':>11}{'share':>8}",
                *(line(name, *op) for name, op in self.ops.items()),
                line("(between ops)", 0, between),
                line("total", 0, self.seconds),
            ]
        )


async def profile(backend: ComputeBackend, fn: Callable[[*Args], T], /, *args: *Args) -> Profile[T]:
    """`backend.run`, timing each op. The device finishes one op before the next is launched."""
    calls, seconds = Counter[str](), defaultdict[str, float](float)

    def observe(op: str, elapsed: float) -> None:
        calls[op] += 1
        seconds[op] += elapsed

    def job() -> Profile[T]:
        current.job.observer = observe
        start = time.perf_counter()
        result = fn(*args)
        elapsed = time.perf_counter() - start
        order = sorted(seconds, key=seconds.__getitem__, reverse=True)
        return Profile(result, elapsed, {op: OpTime(calls[op], seconds[op]) for op in order})

    return await backend.run(job)
