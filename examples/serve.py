"""An OpenAI-compatible server: streaming chat from a Llama, and embeddings from a BERT."""

import argparse
import gc
import json
import logging
import random
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import uvicorn
from anyio.to_thread import run_sync
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from numpy.typing import NDArray
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException

import openai_api as api
import treadle
from bert import DEFAULT_ENCODER, Bert
from continuous import Generation, Generator, Sampling
from hub import DEFAULT_MODEL, locate
from llama import Llama
from treadle.serving import Batcher, CancelOnDisconnect, Scheduler, http_status
from treadle.serving.metrics import Collector
from vocabulary import Vocabulary

MAX_BODY_BYTES = 1 << 20


@dataclass
class Service:
    backend: treadle.ComputeBackend
    vocabulary: Vocabulary
    generator: Generator
    encoder: Bert
    embedder: Batcher[list[int], NDArray[np.float32]]
    collector: Collector
    chat_name: str
    encoder_name: str


def create_app(
    backend: treadle.ComputeBackend, chat: str, encoder: str, quantize: str | None, **sizes: Any
) -> FastAPI:
    """`chat` and `encoder` are Hub names or paths, and `sizes` go to the `Generator`."""
    chat_path, encoder_path = locate(chat), locate(encoder)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await backend.initialize()
        try:
            llama = await Llama.load(backend, chat_path, quantize, prefix="chat.")
            vocabulary = await run_sync(_read_vocabulary, llama, chat_path)
            bert = await Bert.load(backend, encoder_path, prefix="encoder.")

            async def embed(texts: list[list[int]]) -> NDArray[np.float32]:
                return await scheduler.run(lambda _: bert.embed(texts))

            async with (
                Scheduler([backend]) as scheduler,
                Generator(llama, scheduler, **sizes) as generator,
                Batcher(embed, concurrency=1) as embedder,
            ):
                collector = Collector(scheduler, {"chat": generator, "embeddings": embedder})
                app.state.service = Service(
                    backend, vocabulary, generator, bert, embedder, collector, chat, encoder
                )
                gc.freeze()  # Or each full collection stalls the loop to walk what startup made.
                yield
        finally:
            gc.unfreeze()
            await backend.shutdown()

    app = FastAPI(title="Treadle", lifespan=lifespan, max_body_size=MAX_BODY_BYTES)
    app.include_router(routes)
    app.add_middleware(CancelOnDisconnect)
    for kind in treadle.TreadleError, RequestValidationError, HTTPException:
        app.add_exception_handler(kind, _refuse)
    return app


def _read_vocabulary(model: Llama, path: Path) -> Vocabulary:
    gguf = model.config.gguf
    return Vocabulary.from_gguf(model.metadata) if gguf else Vocabulary.from_folder(path)


def _json(payload: dict[str, Any], status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return Response(json.dumps(payload), status, headers, "application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    status, message = http_status(error), str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:8])
        status, message = 400, "; ".join(faults)
    return _json(api.failure(status, message), status)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _until_answered() -> AsyncIterator[ExitStack]:
    """Unwinds when the response has been sent, or the client has left."""
    with ExitStack() as stack:
        yield stack


Served = Annotated[Service, Depends(_service)]
routes = APIRouter()


class Reply:
    """A generation as text, which ends before the first of the `stop` strings."""

    def __init__(self, generation: Generation, vocabulary: Vocabulary, stop: Sequence[str]) -> None:
        self._generation, self._vocabulary, self._stop = generation, vocabulary, stop
        self._count, self.finish_reason = 0, "length"

    def usage(self) -> dict[str, Any]:
        return api.usage(self._generation.prompt_length, self._count)

    async def pieces(self) -> AsyncIterator[str]:
        decode = self._vocabulary.decoder()
        held, hold = "", max(map(len, self._stop), default=1) - 1  # It may begin a stop string.
        async for token in self._generation:
            self._count += 1
            if token in self._vocabulary.stops:
                self.finish_reason = "stop"
                break
            held += decode(token)
            if found := [held.index(stop) for stop in self._stop if stop in held]:
                held, self.finish_reason = held[: min(found)], "stop"
                break
            if (safe := len(held) - hold) > 0:
                yield held[:safe]
                held = held[safe:]
        if held:
            yield held


def _encode(vocabulary: Vocabulary, messages: Sequence[api.Message]) -> list[int]:
    """A message that spells a control token could end its own turn, and speak as the system."""
    turns = [message.plain() for message in messages]
    for turn in turns:
        if token := vocabulary.controls.find(turn["content"]):
            raise ValueError(f"a message holds {token!r}, a control token of this model")
    return vocabulary.encode_chat(turns)


@routes.post("/v1/chat/completions")
async def chat(
    body: api.ChatRequest, service: Served, stack: Annotated[ExitStack, Depends(_until_answered)]
) -> Response:
    vocabulary = service.vocabulary
    try:
        prompt = await run_sync(_encode, vocabulary, body.messages)
    except ValueError as error:  # The model's template may refuse a conversation too.
        raise HTTPException(400, str(error)) from error
    sampling = Sampling(
        temperature=1 if body.temperature is None else body.temperature,
        top_p=1 if body.top_p is None else body.top_p,
        top_k=body.top_k,
        seed=random.getrandbits(63) if body.seed is None else body.seed,
    )
    most = body.max_completion_tokens or body.max_tokens
    generation = service.generator.generate(prompt, most, sampling, vocabulary.stops)
    reply = Reply(stack.enter_context(generation), vocabulary, body.stop or ())
    if body.stream:
        counted = bool(body.stream_options and body.stream_options.include_usage)
        events = _events(reply, service.chat_name, counted)
        return StreamingResponse(events, media_type="text/event-stream")
    message = {"role": "assistant", "content": "".join([text async for text in reply.pieces()])}
    answer = api.choice(reply.finish_reason, message=message) | reply.usage()
    return _json(api.envelope(service.chat_name, "chat.completion") | answer)


async def _events(reply: Reply, model: str, counted: bool) -> AsyncIterator[str]:
    chunk = api.envelope(model, "chat.completion.chunk")
    yield api.event(chunk | api.choice(delta={"role": "assistant", "content": ""}))
    try:
        async for text in reply.pieces():
            yield api.event(chunk | api.choice(delta={"content": text}))
    except treadle.TreadleError as error:
        yield api.event(api.failure(http_status(error), str(error)))
        return
    yield api.event(chunk | api.choice(reply.finish_reason, delta={}))
    if counted:
        yield api.event(chunk | {"choices": []} | reply.usage())
    yield "data: [DONE]\n\n"


@routes.post("/v1/embeddings")
async def embeddings(body: api.EmbeddingRequest, service: Served) -> Response:
    texts = await run_sync(service.encoder.encode, body.input)
    answer = api.embeddings(await service.embedder.map(texts), body.encoding_format)
    answer |= {"model": service.encoder_name} | api.usage(sum(map(len, texts)))
    # `json.dumps` is several times slower on floats, and would stall the loop on a large batch.
    return Response(to_json(answer), media_type="application/json")


@routes.get("/v1/models")
async def models(service: Served) -> Response:
    names = service.chat_name, service.encoder_name
    data = [{"id": name, "object": "model", "created": 0, "owned_by": "treadle"} for name in names]
    return _json({"object": "list", "data": data})


@routes.get("/health")
async def health(service: Served) -> Response:
    ready = service.backend.status().is_ready
    return _json({"ready": ready}, 200 if ready else 503)


@routes.get("/status")
async def status(service: Served) -> Response:
    backend = service.backend.status().model_dump(mode="json")
    queues = {"chat": service.generator.status(), "embeddings": {"queued": service.embedder.queued}}
    return _json({"backend": backend} | queues)


@routes.get("/metrics")
async def metrics(service: Served) -> Response:
    return Response(generate_latest(service.collector), media_type=CONTENT_TYPE_LATEST)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub name, a folder or a GGUF")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER, help="a Hub name or a folder")
    parser.add_argument(
        "--quantize",
        choices=["q8_0", "q4_0", "none"],
        default="q8_0",
        help="for the chat model's floats",
    )
    parser.add_argument("--backend", default="cpu", help="such as cpu or cuda")
    parser.add_argument("--memory-limit", help="such as 4GiB")
    parser.add_argument("--slots", type=_count, default=16, help="chats that run together")
    parser.add_argument("--context", type=_count, default=2048, help="the most tokens in a chat")
    parser.add_argument("--pages", type=_count, help="of 16 tokens (default: enough for all slots)")
    parser.add_argument("--max-queued", type=_count, default=64, help="chats that may wait")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    sizes = {name: getattr(options, name) for name in ("slots", "context", "pages", "max_queued")}
    quantize = None if options.quantize == "none" else options.quantize
    try:
        backend = treadle.registry.create(options.backend, memory_limit=options.memory_limit)
        app = create_app(backend, options.model, options.encoder, quantize, **sizes)
    except (treadle.TreadleError, OSError) as error:
        sys.exit(f"error: {error}")
    uvicorn.run(app, host=options.host, port=options.port, timeout_graceful_shutdown=30)


if __name__ == "__main__":
    main()
