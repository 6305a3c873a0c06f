"""What a service feels: loop lag, cancelling, a job's cost, idling and many streams."""

import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import anyio
import numpy as np

from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.llama_peer import LlamaCpp
from benchmarks.models import model_file
from benchmarks.peers import cpu_backend, served
from treadle import ComputeBackend
from treadle.cli.model_options import DEFAULT_MODEL
from treadle.models import LanguageModel, locate
from treadle.serving import Scheduler, background

STREAMS, STEPS, TICK = 16, 64, 0.001


async def lags_during(work: Callable[[], Awaitable[object]]) -> list[float]:
    """How late a 1 ms timer fires, in milliseconds."""
    lags = []

    async def tick() -> None:
        while True:
            start = time.perf_counter()
            await anyio.sleep(TICK)
            lags.append((time.perf_counter() - start - TICK) * 1e3)

    async with background() as tasks:
        tasks.start_soon(tick)
        await work()
    return lags


async def _lag(job: str, work: Callable[[], Awaitable[object]]) -> Row:
    """During the second run of `work`."""
    await work()
    p99 = float(np.percentile(await lags_during(work), 99))
    return Row(f"loop lag p99, {job}", figure=p99, unit="ms", target="under 10 ms")


async def _job_cost(job: str, run: Callable[[], Awaitable[int]], target: str = "") -> Row:
    times = []
    for _ in range(2000):
        start = time.perf_counter()
        result = await run()
        times.append(time.perf_counter() - start)
    check(job, result, 1, 0)
    return Row(job, figure=statistics.median(times) * 1e6, unit="us", target=target)


async def _cancelling(backend: ComputeBackend, setting: Setting) -> Row:
    x, times = backend.factory.ones((4096, 4096)), []
    await backend.run(backend.ops.matmul, x, x)
    for delay in setting.generator.uniform(0.02, 0.1, 3 * setting.rounds):
        with anyio.move_on_after(delay) as scope:
            await backend.run(backend.ops.matmul, x, x)
        times.append(anyio.current_time() - scope.deadline)
        check(
            "cancelled and idle", [scope.cancelled_caught, backend.status().jobs_running], [1, 0], 0
        )
    return Row(
        "cancel to idle, the slowest", figure=max(times) * 1e3, unit="ms", target="under 20 ms"
    )


async def _idling() -> Row:
    cpu, wall = time.process_time(), time.perf_counter()
    await anyio.sleep(2)
    share = (time.process_time() - cpu) / (time.perf_counter() - wall)
    return Row("idle CPU", figure=100 * share, unit="%", target="under 1%")


async def _streams(
    llm: LanguageModel, prompts: Sequence[Sequence[int]], steps: int
) -> list[list[int]]:
    """A task for each stream, which wakes for each of its tokens. No page is reused."""
    replies: list[list[int]] = [[] for _ in prompts]
    options: Any = {"ignore_eos": True, "speculate": False, "cache_salt": str(time.time())}

    async def listen(prompt: Sequence[int], reply: list[int]) -> None:
        async with llm.stream(prompt, max_tokens=steps, **options) as pieces:
            async for piece in pieces:
                reply += piece.tokens

    async with anyio.create_task_group() as tasks:
        for prompt, reply in zip(prompts, replies, strict=True):
            tasks.start_soon(listen, prompt, reply)
    return replies


def _batched_decode(peer: LlamaCpp, ids: Sequence[int]) -> None:
    peer.truncate(0)
    for position in range(STEPS):
        ids = peer.logits(ids, [position] * STREAMS, range(STREAMS), STREAMS).argmax(1).tolist()


def _chat(backend: ComputeBackend, setting: Setting) -> Iterator[Row]:
    path, ids = (
        model_file("SmolLM2", "Q4_K_M"),
        setting.generator.integers(100, 40000, 2000).tolist(),
    )
    firsts = ids[:STREAMS]
    with ExitStack() as stack:
        llm = stack.enter_context(served(LanguageModel(backend, path, slots=STREAMS)))
        loop = llm.loop
        decode = partial(_streams, llm.model, [[first] for first in firsts], STEPS)
        yield loop.call(_lag, f"{STREAMS} streams decoding", decode)
        yield loop.call(_lag, f"a prompt of {len(ids)}", partial(_streams, llm.model, [ids], 1))
        yield loop.call(_idling)

        alone = llm.generate(firsts[-1:], STEPS).tokens
        check("a stream among others", loop.call(decode)[-1], alone, 0)
        logits = llm.call("logits", firsts)
        contenders: dict[str, Callable[[], Any]] = {OURS: partial(loop.call, decode)}
        for flash in True, False:
            peer = stack.enter_context(
                closing(LlamaCpp(path, setting.threads, 256, STREAMS, flash))
            )
            check("logits", logits, peer.feed(firsts, 0, STREAMS), 0.15)
            name = "llama.cpp" + " (flash attention)" * flash
            contenders[name] = partial(_batched_decode, peer, firsts)
        seconds = race(contenders, setting.rounds)
    yield Row(f"SmolLM2 Q4_K_M, {STREAMS} streams", seconds, tokens=STREAMS * STEPS, target="2.5x")


def run(setting: Setting) -> Iterator[Row]:
    with cpu_backend(setting.threads) as backend:
        trivial = partial(backend.run, lambda: 1)
        yield anyio.run(_job_cost, "backend.run, a trivial job", trivial, "under 150 us")
        scheduled = partial(Scheduler([backend]).run, lambda _: 1)
        yield anyio.run(_job_cost, "scheduler.run, a trivial job", scheduled)
        yield anyio.run(_cancelling, backend, setting)
        for job, path, quantize in (
            ("loading a GGUF", model_file("SmolLM2", "Q4_K_M"), None),
            ("loading and quantizing", locate(DEFAULT_MODEL).download(), "q8_0"),
        ):
            load = partial(backend.weights.load, path, quantize=quantize, replace=True)
            yield anyio.run(_lag, job, load)
        backend.weights.clear()
        yield from _chat(backend, setting)
