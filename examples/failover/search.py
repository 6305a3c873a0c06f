"""A FastAPI service that embeds, reranks and streams an answer, and outlives the loss of a GPU.

Each device has its own copy of the models. Run it with `uvicorn --factory search:create_app`.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

import treadle
from treadle.models import Encoder, LanguageModel
from treadle.serving import CancelOnDisconnect, http_status

T = TypeVar("T")

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
CANDIDATES = 3
"""How many of the nearest documents are reranked."""


class Question(BaseModel):
    text: str
    documents: list[str] = Field(min_length=1)
    max_tokens: int = 64


class Replica:
    def __init__(self, device: str, models: Sequence[str | Path]) -> None:
        embedder, ranker, llm = models
        self.backend = treadle.registry.create(device)
        self.embedder = Encoder(self.backend, embedder)
        self.ranker = Encoder(self.backend, ranker)
        self.llm = LanguageModel(self.backend, llm)

    async def best_document(self, question: Question) -> str:
        vectors = await self.embedder.embed([question.text, *question.documents])
        similarities = vectors[1:] @ vectors[0]
        nearest: list[str] = [question.documents[at] for at in similarities.argsort()[-CANDIDATES:]]
        logits = await self.ranker.score([(question.text, each) for each in nearest])
        return nearest[int(logits[:, 0].argmax())]


class Service:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for replica in self._replicas:
                for part in replica.backend, replica.embedder, replica.ranker, replica.llm:
                    await stack.enter_async_context(part)
            yield

    def _healthy(self) -> Replica:
        for replica in self._replicas:
            if replica.backend.status().is_ready:
                return replica
        raise treadle.DeviceLostError("every device is lost")

    async def with_failover(self, call: Callable[[Replica], Awaitable[T]]) -> T:
        while True:
            replica = self._healthy()
            with suppress(treadle.DeviceLostError):
                return await call(replica)

    async def answer(self, question: Question) -> AsyncGenerator[str]:
        """Yields "" once the request is accepted, and then the text.

        After a failure the next replica continues from the tokens so far. Starting again could
        give another reply, since a GPU's logits vary with the batch.
        """
        document = await self.with_failover(lambda replica: replica.best_document(question))
        chat = [{"role": "user", "content": f"{document}\n{question.text}"}]
        prompt = self._healthy().llm.tokenizer.encode_chat(chat)
        reply: list[int] = []
        while True:
            llm, left = self._healthy().llm, question.max_tokens - len(reply)
            with suppress(treadle.DeviceLostError):
                async with llm.stream(prompt + reply, max_tokens=left) as pieces:
                    yield ""
                    async for piece in pieces:
                        reply += piece.tokens
                        yield piece.text
                return


def create_app(devices: Sequence[str] = ("cpu",), models: Sequence[str | Path] = MODELS) -> FastAPI:
    service = Service([Replica(device, models) for device in devices])
    app = FastAPI(lifespan=service.lifespan)
    app.add_middleware(CancelOnDisconnect)

    @app.exception_handler(treadle.TreadleError)
    async def refuse(request: Request, error: treadle.TreadleError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, http_status(error))

    async def accepted(question: Question) -> AsyncIterator[AsyncIterator[str]]:
        """A dependency runs before the status is sent, so a bad request still gets its 400."""
        async with aclosing(service.answer(question)) as texts:
            await anext(texts)
            yield texts

    @app.post("/search")
    async def search(question: Question) -> str:
        return await service.with_failover(lambda replica: replica.best_document(question))

    @app.post("/answer")
    async def answer(texts: Annotated[AsyncIterator[str], Depends(accepted)]) -> StreamingResponse:
        return StreamingResponse(texts, media_type="text/plain")

    return app
