"""The example server under load and faults, on loopback. Run `python -m benchmarks.soak [SECONDS]`.

Every answer is compared with the one that the same request got from the idle server.
"""

import json
import logging
import socket
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import anyio
import httpx
import numpy as np
import uvicorn

import treadle
from benchmarks.harness import Row, Setting
from bert import DEFAULT_ENCODER
from hub import DEFAULT_MODEL
from serve import create_app
from treadle.core.process import cpu_quota
from treadle.serving import background

SECONDS, CLIENTS, MOST_REQUESTS_EACH, PATIENCE = 300, 64, 2000, 120
CHAT, EMBED = "/v1/chat/completions", "/v1/embeddings"
TOPICS = "looms", "rivers", "bread", "chess", "comets", "glass", "bees", "maps"


def _chat(prompt: str, **fields: Any) -> tuple[str, str]:
    messages = [{"role": "user", "content": prompt}]
    return CHAT, json.dumps({"model": "", "messages": messages, "max_tokens": 24, **fields})


GOOD = [
    *(
        _chat(f"Tell me about {topic}. " * (1 + 3 * at), seed=at, stream=stream)
        for at, topic in enumerate(TOPICS)
        for stream in (False, True)
    ),
    *(
        (EMBED, json.dumps({"model": "", "input": [f"All about {topic}. " * 8 * at, topic]}))
        for at, topic in enumerate(TOPICS)
    ),
]
BAD = [
    (CHAT, "{"),
    _chat("Too long. " * 400),
    _chat("Too large. " * 100_000),
    _chat("Too hot.", temperature=9),
    (EMBED, '{"model": "", "input": []}'),
]


async def _ask(http: httpx.AsyncClient, request: tuple[str, str]) -> tuple[int, Any]:
    """The status, and what the answer says. An error within a stream counts as its status."""
    path, body = request
    answer = await http.post(path, content=body, headers={"content-type": "application/json"})
    if answer.status_code != 200:
        return answer.status_code, None
    if not answer.text.startswith("data: "):
        return 200, answer.json()["data" if path == EMBED else "choices"]
    *events, last = (event.removeprefix("data: ") for event in answer.text.split("\n\n")[:-1])
    if last != "[DONE]":
        return json.loads(last)["error"]["code"], None
    return 200, [json.loads(event)["choices"] for event in events]


class Soak:
    def __init__(self, http: httpx.AsyncClient, random: np.random.Generator) -> None:
        self.http, self.random, self.tally = http, random, Counter[str]()
        self.expected: list[tuple[int, Any]] = []

    async def client(self, leaves: bool, until: float) -> None:
        for _ in range(MOST_REQUESTS_EACH):
            if anyio.current_time() >= until:
                return
            with anyio.move_on_after(self.random.uniform(0, 6) if leaves else PATIENCE) as wait:
                outcome = await self.request()
            if wait.cancelled_caught:
                outcome = "disconnected" if leaves else "stuck"
            self.tally[outcome] += 1
            await anyio.sleep(self.random.uniform(0, 0.5))

    async def request(self) -> str:
        if self.random.random() < 0.15:
            status, _ = await _ask(self.http, BAD[self.random.integers(len(BAD))])
            return "bad, refused" if status in (400, 413) else "wrong"
        at = self.random.integers(len(GOOD))
        if (answer := await _ask(self.http, GOOD[at])) == self.expected[at]:
            return "right"
        return {429: "overloaded", 503: "out of memory"}.get(answer[0], "wrong")

    async def squeeze(self, backend: treadle.ComputeBackend) -> None:
        """Every few seconds, take nearly all the memory that the limit leaves, for a moment."""

        def ballast(spared: int) -> list[treadle.TensorLike]:
            info = backend.memory.info()
            pieces = (info.limit - info.used - spared) >> 16
            return [backend.factory.empty(1 << 16, "uint8") for _ in range(pieces)]

        while True:
            await anyio.sleep(self.random.uniform(4, 12))
            held = await backend.run(ballast, int(self.random.integers(1 << 20)))
            try:
                await anyio.sleep(self.random.uniform(1, 4))
            finally:
                held.clear()

    async def holdings(self) -> tuple[int, int]:
        """The memory and pages in use, once nothing is running."""
        with anyio.fail_after(PATIENCE):
            while True:
                status = (await self.http.get("/status")).json()
                backend, chat = status["backend"], status["chat"]
                if not (chat["running"] or chat["queued"] or backend["jobs_running"]):
                    return sum(backend["memory_usage"].values()), chat["pages"] - chat["free_pages"]
                await anyio.sleep(0.1)

    async def run(self, backend: treadle.ComputeBackend, seconds: float) -> dict[str, int]:
        before = await self.holdings()
        self.expected = [await _ask(self.http, request) for request in GOOD]
        if {status for status, _ in self.expected} != {200}:
            raise AssertionError("the idle server refused a good request")
        async with background() as others, anyio.create_task_group() as clients:
            others.start_soon(self.squeeze, backend)
            for at in range(CLIENTS):
                clients.start_soon(self.client, at % 5 == 0, anyio.current_time() + seconds)
        after = await self.holdings()
        faults = {"wrong": self.tally.pop("wrong", 0), "stuck": self.tally.pop("stuck", 0)}
        return faults | {"bytes leaked": after[0] - before[0], "pages leaked": after[1] - before[1]}


async def _rows(setting: Setting, seconds: float) -> list[Row]:
    backend = treadle.registry.create("cpu", threads=setting.threads, memory_limit="400MiB")
    app = create_app(
        backend, DEFAULT_MODEL, DEFAULT_ENCODER, "q8_0", context=512, pages=128, max_queued=36
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=PATIENCE))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
                soak = Soak(http, setting.generator)
                faults = await soak.run(backend, seconds)
            server.should_exit = True
    if any(faults.values()):
        raise AssertionError(f"the soak ended with {faults}, beside {soak.tally}")
    if missed := {"right", "disconnected", "bad, refused", "out of memory"} - set(soak.tally):
        raise AssertionError(f"the soak was too short to see any request end as: {missed}")
    rows = [Row(f"soak: {what}", figure=n, unit="requests") for what, n in soak.tally.most_common()]
    return rows + [Row(f"soak: {what}", figure=n, target="0") for what, n in faults.items()]


def run(setting: Setting, seconds: float = SECONDS) -> Iterator[Row]:
    logging.getLogger("treadle").setLevel(logging.ERROR)
    yield from anyio.run(_rows, setting, seconds)


if __name__ == "__main__":
    for row in run(Setting(cpu_quota(), np.random.default_rng(0)), *map(float, sys.argv[1:2])):
        print(f"{row.job}: {row.figure}")
