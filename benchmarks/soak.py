"""The server under load and faults, on loopback. Run `python -m benchmarks.soak [SECONDS]`.

Afterwards, every answer is compared with the one that the same request gets from the idle server.
"""

import socket
import statistics
import sys
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
import httpx
import numpy as np

from benchmarks.soak_requests import BAD, Answer, Request, ask, draw_good, uncached
from treadle.core.process import cpu_quota

SECONDS, CLIENTS, PATIENCE = 300, 64, 120
WARM_UP_REQUESTS = 8
MOST_GROWTH_MIB, MOST_P99_LAG_MS, MOST_LAG_MS = 16, 10, 50
EXPECTED_OUTCOMES = {"right", "disconnected", "bad, refused", "out of memory"}
EXPECTED_COUNTS = "cached_tokens", "set_aside"
"""A soak that never saw one of these outcomes, or of the engine's counts, has not tested it."""


class Check(NamedTuple):
    what: str
    figure: float
    most: float = 0

    @property
    def passed(self) -> bool:
        return self.figure <= self.most


@asynccontextmanager
async def server(threads: int) -> AsyncIterator[httpx.AsyncClient]:
    """A client of a server in another process, whose memory and lag are therefore its own."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, number = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        process = await anyio.open_process(
            [sys.executable, "-m", "benchmarks.soak_server", str(number), str(threads)],
            stdout=None,
            stderr=None,
            cwd=Path(__file__).parent.parent,
            pass_fds=[number],
        )
    try:
        async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
            await http.get("/health")  # Answered once the models have loaded.
            yield http
    finally:
        if process.returncode is None:
            process.terminate()
        with anyio.move_on_after(10):
            await process.aclose()  # This kills the process if it is cancelled.


class Soak:
    def __init__(self, http: httpx.AsyncClient, random: np.random.Generator) -> None:
        self.http, self.random, self.tally = http, random, Counter[str]()
        self.answered: list[tuple[Request, Answer]] = []
        self.counts: dict[str, int] = {}

    async def client(self, leaves: bool, until: float) -> None:
        while anyio.current_time() < until:
            with anyio.move_on_after(self.random.uniform(0, 6) if leaves else PATIENCE) as wait:
                await (self.ask_bad() if self.random.random() < 0.15 else self.ask_good())
            if wait.cancelled_caught:
                self.tally["disconnected" if leaves else "stuck"] += 1
            await anyio.sleep(self.random.uniform(0, 0.5))

    async def ask_bad(self) -> None:
        request = BAD[self.random.integers(len(BAD))]
        # A full queue turns a request away before it is tokenized, and so before it is found bad.
        answer = await ask(self.http, request)
        while answer.status == 429:
            await anyio.sleep(self.random.uniform(0, 0.5))
            answer = await ask(self.http, request)
        if answer.status in (400, 413):
            self.tally["bad, refused"] += 1
        else:
            self.note_wrong(request, answer, "400 or 413")

    async def ask_good(self) -> None:
        request = draw_good(self.random)
        answer = await ask(self.http, request)
        if answer.status == 200:
            self.answered.append((request, answer))
        elif answer.status in (429, 503):
            self.tally["overloaded" if answer.status == 429 else "out of memory"] += 1
        else:
            self.note_wrong(request, answer, "200")

    def note_wrong(self, request: Request, answer: Answer, expected: object) -> None:
        self.tally["wrong"] += 1
        print(f"Wrong: {request.body:.200}\n  got {answer!s:.600}\n  not {expected!s:.600}")

    async def compare_with_idle(self) -> None:
        for at, (request, answer) in enumerate(self.answered):
            with anyio.fail_after(PATIENCE):
                alone = await ask(self.http, uncached(request, salt=str(at)))
            if alone == answer:
                self.tally["right"] += 1
            else:
                self.note_wrong(request, answer, alone)

    async def holdings(self) -> tuple[int, int]:
        """The memory and pages in use, once nothing is running."""
        with anyio.fail_after(PATIENCE):
            while True:
                status = (await self.http.get("/status")).json()
                backend, chat = status["backend"], status["chat"]
                if not (chat["running"] or chat["queued"] or backend["jobs_running"]):
                    held = (await self.http.post("/held")).raise_for_status().json()
                    return held, chat["pages"] - chat["free_pages"]
                await anyio.sleep(0.1)

    async def run(self, seconds: float) -> list[Check]:
        bytes_before, pages_before = await self.holdings()
        for _ in range(WARM_UP_REQUESTS):
            if (await ask(self.http, draw_good(self.random))).status != 200:
                raise AssertionError("the idle server refused a good request")
        async with anyio.create_task_group() as clients:
            for at in range(CLIENTS):
                clients.start_soon(self.client, at % 5 == 0, anyio.current_time() + seconds)
            settings = {"seconds": seconds, "seed": int(self.random.integers(1 << 31))}
            response = await self.http.post("/stress", params=settings, timeout=seconds + PATIENCE)
        measured = response.raise_for_status().json()
        p99_lag, worst_lag = measured["lag"]
        bytes_after, pages_after = await self.holdings()
        self.counts = (await self.http.get("/status")).json()["chat"]
        await self.compare_with_idle()
        return [
            Check("wrong answers", self.tally["wrong"]),
            Check("stuck requests", self.tally["stuck"]),
            Check("bytes leaked", abs(bytes_after - bytes_before)),
            Check("pages leaked", abs(pages_after - pages_before)),
            Check("resident growth, MiB", growth(measured["resident"]) / 2**20, MOST_GROWTH_MIB),
            Check("loop lag at p99, ms", p99_lag * 1e3, MOST_P99_LAG_MS),
            Check("loop lag at worst, ms", worst_lag * 1e3, MOST_LAG_MS),
        ]


def growth(samples: Sequence[int]) -> float:
    """From the middle third's median to the last third's. The first third is warm-up."""
    third = len(samples) // 3
    return statistics.median(samples[2 * third :]) - statistics.median(samples[third : 2 * third])


async def main(seconds: float = SECONDS) -> list[str]:
    """Print the figures, and return what failed."""
    async with server(cpu_quota()) as http:
        soak = Soak(http, np.random.default_rng(0))
        checks = await soak.run(seconds)
    for outcome, count in soak.tally.most_common():
        print(f"requests, {outcome}: {count}")
    for name in EXPECTED_COUNTS:
        print(f"{name}: {soak.counts[name]}")
    for check in checks:
        print(f"{check.what}: {round(check.figure, 1)} (at most {check.most})")
    unseen = [f"no request ended as {each!r}" for each in EXPECTED_OUTCOMES - set(soak.tally)]
    unseen += [f"{name} stayed 0" for name in EXPECTED_COUNTS if not soak.counts[name]]
    return [check.what for check in checks if not check.passed] + unseen


if __name__ == "__main__":
    if failures := anyio.run(main, *map(float, sys.argv[1:2])):
        sys.exit(f"The soak failed: {'; '.join(failures)}")
