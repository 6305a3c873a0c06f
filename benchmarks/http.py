"""What HTTP costs: 16 streamed chats through the server, against the same within its process."""

import json
import multiprocessing
import re
import selectors
import socket
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import Any

import anyio
import uvicorn
from anyio.from_thread import start_blocking_portal
from fastapi import FastAPI

import treadle
from benchmarks.harness import OURS, Row, Setting, race
from treadle.models import LanguageModel
from treadle.server import create_app, running

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CLIENTS, REPLY = 16, 128
WORDS = "looms", "rivers", "bread", "chess", "comets", "glass", "bees", "maps", "frost", "trains"


def _post_all(port: int, bodies: list[dict[str, Any]]) -> list[bytes]:
    """Each body on a connection of its own. Events are read as they come, and parsed later."""
    received: list[list[bytes]] = [[] for _ in bodies]
    with selectors.DefaultSelector() as selector:
        for body, parts in zip(bodies, received, strict=True):
            content = json.dumps(body).encode()
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
                b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
                % (len(content), content)
            )
            selector.register(connection, selectors.EVENT_READ, (connection, parts))
        while selector.get_map():
            for key, _ in selector.select():
                connection, parts = key.data
                parts.append(connection.recv(1 << 16))
                if not parts[-1]:
                    selector.unregister(connection)
                    connection.close()
    return [b"".join(parts) for parts in received]


def _text(response: bytes) -> str:
    chunks = map(json.loads, re.findall(rb"^data: (\{.*)$", response, re.MULTILINE))
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


async def _stream_all(llm: LanguageModel, requests: list[dict[str, Any]]) -> list[str]:
    texts = [""] * len(requests)

    async def listen(at: int, messages: Any, **options: Any) -> None:
        async with llm.stream(messages, **options) as pieces:
            async for piece in pieces:
                texts[at] += piece.text

    async with anyio.create_task_group() as tasks:
        for at, request in enumerate(requests):
            tasks.start_soon(partial(listen, at, **request))
    return texts


@asynccontextmanager
async def _listening(app: FastAPI) -> AsyncIterator[int]:
    """The port of an application, which is served on this loop."""
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        async with running(app), anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            yield listener.getsockname()[1]
            server.should_exit = True


def run(setting: Setting, model: str = MODEL) -> Iterator[Row]:
    subjects = [" and ".join(setting.generator.choice(WORDS, 3)) for _ in range(CLIENTS)]
    salts = map(str, count())

    def requests(**more: Any) -> list[dict[str, Any]]:
        """No request finds another's prompt in the cache."""
        shared = {"max_tokens": REPLY, "temperature": 0, "ignore_eos": True, **more}
        chats = [[{"role": "user", "content": f"Write about {each}."}] for each in subjects]
        return [{"messages": chat, "cache_salt": next(salts), **shared} for chat in chats]

    backend = treadle.registry.create("cpu", threads=setting.threads)
    llm = LanguageModel(backend, model, quantize="q8_0", slots=CLIENTS, context=512)
    with (
        start_blocking_portal() as loop,
        loop.wrap_async_context_manager(_listening(create_app(backend, {model: llm}))) as port,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
    ):

        def over_http() -> list[bytes]:
            return clients.submit(_post_all, port, requests(stream=True)).result()

        def in_process() -> list[str]:
            return loop.call(_stream_all, llm, requests())

        if list(map(_text, over_http())) != in_process():
            raise AssertionError("the replies over HTTP differ from those within the process")
        seconds = race({OURS: over_http, "in process": in_process}, setting.rounds)
    job = f"{model.partition('/')[2]} q8_0, {CLIENTS} clients over HTTP"
    yield Row(job, seconds, tokens=CLIENTS * REPLY, target="0.9x")
