"""What the machine can do at best: read memory, and multiply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.harness import PROBE, PROBE_BYTES, race
from benchmarks.peers import cpu_backend
from treadle import ComputeBackend
from treadle.core.jobs import current
from treadle.cpu.executable import Executable
from treadle.cpu.plan import Plan
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    Tile,
    fma,
    load_row,
    load_tile,
    prefetch_rows,
    primitive,
    spread,
    store_tile,
    zeros,
)
from treadle.cpu.vector.integers import dot_bytes
from treadle.engine.planning import Ref

_WORDS, _CHUNK = PROBE_BYTES // 4, 1 << 20
_REPEATS, _ROWS, _COLUMNS = 1 << 16, 6, 2
_LINE = 16


@dataclass(frozen=True)
class Streams(Static):
    count: int
    registers: int = _LINE // LANES


def read(chunk: int, streams: Streams, ahead: int, words: Pointer, out: Pointer) -> None:
    start, length = words + chunk * _CHUNK, _CHUNK // streams.count - 5 * _LINE
    seen = zeros("int32", streams.count, streams.registers)
    for at in range(0, length, _LINE):
        if ahead > 0:
            prefetch_rows(start + (at + ahead), streams.count, length)
        seen ^= load_tile(start + at, streams.count, streams.registers, length)
    store_tile(out + chunk * 256, seen, _LINE)


@primitive
def _multiply_add(sums: Tile, a: Tile, b: Tile) -> Tile:
    return fma(a, b, sums) if a.is_float else dot_bytes(sums, [(a, b)], 15)


def multiply(chunk: int, values: Pointer, out: Pointer) -> None:
    sums = load_tile(values, _ROWS, _COLUMNS, _COLUMNS * LANES)
    for at in range(_REPEATS):
        operands = values + (at & 15) * 64
        sums = _multiply_add(sums, load_row(operands, _COLUMNS), spread(operands, _ROWS, 1))
    store_tile(out + chunk * 256, sums, _COLUMNS * LANES)


def _runner(backend: Any, tensor: Any, kernel: Any, chunks: int, *args: Any) -> Callable[[], None]:
    plan, source = Plan(backend.engine.threads), Ref(1, tensor.layout)
    plan.scratch_slot = 2
    plan.step(kernel, chunks, *args, source, plan.scratch((chunks, 256), tensor.dtype))
    plan.nanoseconds = 1e9
    operands = tensor, backend.factory.empty(plan.scratch_nbytes, "uint8")
    return partial(Executable.of(plan, backend.engine.team).run, operands, current.job)


def memory_probe(backend: ComputeBackend) -> dict[str, Callable[[], None]]:
    """A contender that only reads. On a shared host, bandwidth changes from minute to minute."""
    words = backend.factory.ones(_WORDS, "int32")
    return {PROBE: _runner(backend, words, read, _WORDS // _CHUNK, Streams(4), 512)}


def measure(threads: int) -> dict[str, float]:
    """Bytes a second under "memory", and operations a second under "int8" and "float32"."""

    def best(run: Callable[[], None]) -> float:
        return min(race({"": run}, rounds=1)[""] for _ in range(5))

    with cpu_backend(threads) as backend:
        reader = partial(
            _runner, backend, backend.factory.ones(_WORDS, "int32"), read, _WORDS // _CHUNK
        )
        readers = (reader(Streams(count), ahead) for count in (1, 2, 4, 8) for ahead in (0, 512))
        limits = {"memory": PROBE_BYTES / min(map(best, readers))}
        chunks, lanes = 16 * threads, _REPEATS * _ROWS * _COLUMNS * TARGET.lanes
        for name, dtype, per_lane in ("int8", "int32", 8), ("float32", "float32", 2):
            run = _runner(backend, backend.factory.zeros(2048, dtype), multiply, chunks)
            limits[name] = chunks * lanes * per_lane / best(run)
    return limits
