"""Workers on Ray: what a second one adds, and what a job costs over a bare actor call."""

import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
import ray

from benchmarks.harness import Row, Setting, check
from treadle import ComputeBackend
from treadle.serving import Scheduler, Worker
from treadle.serving.cluster import WorkerSpec, start_workers

WIDTH, ROWS, LAYERS = 512, 256, 32
JOBS, CALLS = 24, 200


async def _load(backend: ComputeBackend) -> None:
    backend.weights.put("mean", [[1 / WIDTH] * WIDTH] * WIDTH)


def _layers(backend: ComputeBackend, value: int) -> Any:
    x = backend.factory.full((ROWS, WIDTH), value)
    for _ in range(LAYERS):
        x = backend.ops.linear(x, backend.weights["mean"])
    return backend.ops.mean(x).tolist()


def _echo(backend: ComputeBackend, value: int) -> int:
    return value


class _Bare:
    def echo(self, value: int) -> int:
        return value


async def _seconds_for_jobs(workers: Sequence[Worker]) -> float:
    results = [0] * JOBS

    async def job(at: int) -> None:
        results[at] = await scheduler.run(_layers, at, weights="mean")

    start = time.perf_counter()
    async with Scheduler(workers) as scheduler, anyio.create_task_group() as tasks:
        for at in range(JOBS):
            tasks.start_soon(job, at)
    check("layers", results, range(JOBS), 1e-5)
    return time.perf_counter() - start


async def _rows(rounds: int) -> list[Row]:
    async with start_workers([WorkerSpec(cpus=1, setup=_load)] * 2) as workers:
        await _seconds_for_jobs(workers)
        gains = [
            await _seconds_for_jobs(workers[:1]) / await _seconds_for_jobs(workers)
            for _ in range(rounds)
        ]

        bare: Any = ray.remote(_Bare).options(num_cpus=0).remote()
        scheduler = Scheduler(workers[:1])
        calls = {"bare": bare.echo.remote, "ours": lambda value: scheduler.run(_echo, value)}
        times: dict[str, list[float]] = {name: [] for name in calls}
        for name in list(calls) * rounds:
            for value in range(CALLS):
                start = time.perf_counter()
                result = await calls[name](value)
                times[name].append(time.perf_counter() - start)
                check(name, result, value, 0)

    gain = statistics.median(gains)
    theirs, ours = (statistics.median(each) * 1e3 for each in times.values())
    return [
        Row("two one-core workers against one", figure=gain, unit="x", target="1.7x"),
        Row("a bare Ray actor call", figure=theirs, unit="ms"),
        Row("a job's cost over that", figure=ours - theirs, unit="ms", target="under 1 ms"),
    ]


def run(setting: Setting) -> Iterator[Row]:
    yield from anyio.run(_rows, setting.rounds)
