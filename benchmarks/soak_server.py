"""The application of `treadle serve`, in a process of its own, with routes for the soak.

Its arguments are the number of a listening socket, and how many threads to compute on.
"""

import logging
import socket
import sys
import time
from array import array
from contextlib import suppress

import anyio
import numpy as np
import psutil
import uvicorn
from fastapi import Request

import treadle
from treadle.cli.model_options import DEFAULT_ENCODER, DEFAULT_MODEL
from treadle.models import Encoder, LanguageModel
from treadle.server import create_app
from treadle.serving import background

TICK_SECONDS, SAMPLE_SECONDS = 0.005, 0.5
BALLAST_PIECE = 1 << 16
SIZES = {"context": 768, "pages": 64, "max_queued": 36}
"""The pages hold 1,024 tokens, which is far too few for 16 slots."""


async def watch_lag(lags: "array[float]") -> None:
    """Note how late a timer fires, again and again."""
    while True:
        start = time.perf_counter()
        await anyio.sleep(TICK_SECONDS)
        lags.append(time.perf_counter() - start - TICK_SECONDS)


async def watch_memory(resident: list[int]) -> None:
    process = psutil.Process()
    while True:
        resident.append(process.memory_info().rss)
        await anyio.sleep(SAMPLE_SECONDS)


async def squeeze(backend: treadle.ComputeBackend, random: np.random.Generator) -> None:
    """Every few seconds, take nearly all the memory that the limit leaves, for a moment."""
    ballast: list[treadle.TensorLike] = []

    def fill(spared: int) -> None:
        info = backend.memory.info()
        for _ in range((info.limit - info.used - spared) // BALLAST_PIECE):
            # Untouched, it would not be resident, and a squeeze would look like a fall in memory.
            ballast.append(backend.factory.ones(BALLAST_PIECE, "uint8"))

    while True:
        await anyio.sleep(random.uniform(4, 12))
        try:
            await backend.run(fill, int(random.integers(1 << 20)))
            await anyio.sleep(random.uniform(1, 4))
        finally:
            with anyio.CancelScope(shield=True):
                await backend.run(ballast.clear)  # In a job, so that the lag is not this route's.


async def stress(request: Request, seconds: float, seed: int) -> dict[str, list[float]]:
    """Squeeze the memory for this long. Give the loop's p99 and worst lag, and resident bytes."""
    lags, resident = array("d"), list[int]()
    async with background() as tasks:
        tasks.start_soon(squeeze, request.app.state.service.backend, np.random.default_rng(seed))
        tasks.start_soon(watch_lag, lags)
        tasks.start_soon(watch_memory, resident)
        await anyio.sleep(seconds)
    return {"lag": np.percentile(lags, [99, 100]).tolist(), "resident": [*resident]}


async def held(request: Request) -> int:
    """The bytes in use once memory has run out, which drops the graphs that are kept for speed."""
    backend = request.app.state.service.backend

    def run_out() -> None:
        ballast = []
        with suppress(treadle.OutOfMemoryError):
            while True:
                ballast.append(backend.factory.empty(BALLAST_PIECE, "uint8"))

    await backend.run(run_out)
    return int(backend.memory.info().used)


def main() -> None:
    listener, threads = map(int, sys.argv[1:])
    logging.getLogger("treadle").setLevel(logging.ERROR)
    backend = treadle.registry.create("cpu", threads=threads, memory_limit="400MiB")
    chat = LanguageModel(backend, DEFAULT_MODEL, quantize="q8_0", **SIZES)
    app = create_app(backend, {"chat": chat, "encoder": Encoder(backend, DEFAULT_ENCODER)})
    app.post("/stress")(stress)
    app.post("/held")(held)
    # A connection that the server closes just as a client reuses it would look like a failure.
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=3600)
    uvicorn.Server(config).run([socket.socket(fileno=listener)])


if __name__ == "__main__":
    main()
