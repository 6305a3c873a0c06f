"""What fusing gains, and what capturing costs when shapes never repeat."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import anyio
import numpy as np
import psutil

from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.models import model_file
from benchmarks.peers import cpu_backend, served
from benchmarks.serving import lags_during
from treadle import ComputeBackend
from treadle.cpu import library
from treadle.models import Batch, Decoder, read_checkpoint

SHAPES, REQUESTS, WIDTH, PAGES = 5000, 4000, 64, 40


def _chain(backend: ComputeBackend, setting: Setting) -> Row:
    ops, x = backend.ops, backend.factory.normal((4096, 4096), seed=0)

    def ten_ops(x: Any) -> Any:
        y = ops.relu(x * 1.5 + 0.25) - x
        return ops.maximum(abs(y * y - 2) * 0.5, x) + 1

    fused = backend.compile(ten_ops)
    check("a fused chain", fused(x).to_numpy(), ten_ops(x).to_numpy(), 0)
    seconds = race({"ten": partial(fused, x), "one": partial(ops.add, x, 1)}, setting.rounds)
    job = "ten fused ops on 64 MB, over one op"
    return Row(job, figure=seconds["ten"] / seconds["one"], unit="x", target="at most 1.5x")


def _seconds_to_capture(call: Callable[[], object]) -> float:
    """The first call's time, less the second's."""
    times = [time.perf_counter()]
    for _ in range(2):
        call()
        times.append(time.perf_counter())
    return (times[1] - times[0]) - (times[2] - times[1])


def _llama(backend: ComputeBackend, decoder: Decoder, setting: Setting) -> Iterator[Row]:
    make, sizes = backend.factory, decoder.sizes
    page = 16, sizes.kv_heads, sizes.head_dim
    caches = [make.kv_cache(PAGES, *page, "float16") for _ in decoder.blocks]
    table = make.from_numpy([range(PAGES)])

    def eager(rows: Any) -> Any:
        last = rows[2, -1:] if rows.shape[1] > 1 else None
        batch = Batch(rows[0], rows[1], rows[2], rows[3], table, last)
        return backend.ops.argmax(decoder.forward(batch, caches))

    compiled = backend.compile(eager)
    ids = setting.generator.integers(100, 40000, setting.generator.integers(450, 513)).tolist()

    def prompt(step: Callable[[Any], Any], length: int) -> Any:
        rows = [ids[:length], [0] * length, range(length), [length] * length]
        return step(make.from_numpy(rows, "int64")).item()

    for length in len(ids), 1:
        contenders = {
            OURS: partial(prompt, compiled, length),
            "eager": partial(prompt, eager, length),
        }
        check("a compiled prompt", *(run() for run in contenders.values()), 0)
        job = f"SmolLM2 Q4_K_M, a compiled step of {length}"
        yield Row(job, race(contenders, setting.rounds), tokens=length)

    before = backend.status().operations_completed
    prompt(eager, 2)
    ops, kernels = backend.status().operations_completed - before, len(library._addresses)
    times = [_seconds_to_capture(partial(prompt, compiled, length)) for length in range(3, 24)]
    each = statistics.median(times) / ops * 1e6
    yield Row("capturing SmolLM2 for a new shape, an op", figure=each, unit="us", target="under 50")
    yield Row("kernels new to those shapes", figure=len(library._addresses) - kernels, target="0")


def _layers(backend: ComputeBackend, count: int) -> Callable[[Any], Any]:
    """Ten ops for each layer."""
    ops, norm = backend.ops, backend.factory.ones(WIDTH)
    weights = [backend.factory.normal((WIDTH, WIDTH), std=0.1, seed=seed) for seed in range(4)]

    def model(x: Any) -> Any:
        for _ in range(count):
            normed = ops.rms_norm(x, norm)
            gated = ops.silu(ops.linear(normed, weights[0])) * ops.linear(normed, weights[1])
            x = ops.softmax(x + ops.linear(gated, weights[2]))
            x = x + ops.linear(x, weights[3])
        return x

    return model


def _growth(backend: ComputeBackend) -> Iterator[Row]:
    for ops in 1000, 10000:
        with backend.compile(_layers(backend, ops // 10)) as step:
            inputs = (backend.factory.ones((rows, WIDTH)) for rows in range(1, 8))
            each = statistics.median(_seconds_to_capture(partial(step, x)) for x in inputs) / ops
        yield Row(f"capturing {ops:,} ops, an op", figure=each * 1e6, unit="us", target="the same")


async def _unrepeated(backend: ComputeBackend, setting: Setting) -> list[Row]:
    eager = _layers(backend, 2)
    compiled, resident = backend.compile(eager), []
    sizes = np.stack(np.divmod(setting.generator.permutation(SHAPES), 250), 1) + 1

    def request(fn: Callable[[Any], Any], batch: int, length: int) -> None:
        fn(backend.factory.ones((batch, length, WIDTH)))

    async def serve(fn: Callable[[Any], Any], count: int) -> None:
        for at, size in enumerate(sizes[:count].tolist(), 1):
            await backend.run(request, fn, *size)
            if fn is compiled and at in (SHAPES // 5, SHAPES):
                resident.append(psutil.Process().memory_info().rss / 2**20)

    rows = []
    for name, fn, count in ("eager", eager, REQUESTS), ("compiled", compiled, SHAPES):
        gc.collect()
        lags = await lags_during(partial(serve, fn, count))
        for what, lag, most in ("p99", np.percentile(lags, 99), 10), ("at worst", max(lags), 50):
            job = f"loop lag {what}, {count:,} {name} shapes"
            rows.append(Row(job, figure=float(lag), unit="ms", target=f"under {most} ms"))
    job = f"resident growth from shape {SHAPES // 5:,} to {SHAPES:,}"
    return [*rows, Row(job, figure=resident[1] - resident[0], unit="MiB", target="flat")]


def run(setting: Setting) -> Iterator[Row]:
    with cpu_backend(setting.threads) as backend:
        yield from anyio.run(_unrepeated, backend, setting)
        yield from _growth(backend)
        yield _chain(backend, setting)
        checkpoint = read_checkpoint(model_file("SmolLM2", "Q4_K_M"), Decoder)
        with served(checkpoint.loaded(backend)) as decoder:
            yield from _llama(backend, decoder.model, setting)
