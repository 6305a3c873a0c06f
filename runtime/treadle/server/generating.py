"""Running a request's choices together, and sending them whole or as a stream."""

import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import anyio
from anyio.to_thread import run_sync
from fastapi import Response

from treadle.models import GenerationOptions, LanguageModel, Piece, Prompt, Reply
from treadle.server.events import EventResponse, Events
from treadle.server.metrics import Metrics
from treadle.server.responses import json_response
from treadle.server.sampling import SamplingRequest


class Choice(Protocol):
    """One reply's prompt, and its form on the wire."""

    prompt: Prompt

    def whole(self, reply: Reply) -> dict[str, Any]: ...

    def opening(self) -> Iterator[dict[str, Any]]:
        """The chunks that a stream has before its first piece."""

    def chunks(self, piece: Piece) -> Iterator[dict[str, Any]]: ...


class Labels(NamedTuple):
    """What a route calls its answers."""

    id_prefix: str
    whole: str
    chunk: str


class Answer:
    """`choices` has `request.n` in a row for each prompt."""

    def __init__(
        self,
        name: str,
        model: LanguageModel,
        request: SamplingRequest,
        choices: Sequence[Choice],
        metrics: Metrics,
    ) -> None:
        self._name, self._model, self._metrics = name, model, metrics
        self._request, self._choices = request, choices
        self._options = request.options()
        self._replies: dict[int, Reply] = {}

    async def response(self, labels: Labels) -> Response:
        envelope = {
            "id": labels.id_prefix + secrets.token_hex(16),
            "object": labels.chunk if self._request.stream else labels.whole,
            "created": int(time.time()),
            "model": self._name,
        }
        if self._request.stream:
            return EventResponse(lambda events: self._stream(events, envelope))
        await self._for_each_choice(self._run)
        if self._options.get("logprobs") is None:
            return self._whole(envelope)
        return await run_sync(self._whole, envelope)  # There are many to spell out.

    def _whole(self, envelope: dict[str, Any]) -> Response:
        choices = [
            {"index": at, **choice.whole(self._replies[at])}
            for at, choice in enumerate(self._choices)
        ]
        return json_response(envelope | {"choices": choices, "usage": self._usage()})

    async def _stream(self, events: Events, envelope: dict[str, Any]) -> None:
        async def send(at: int, chunks: Iterator[dict[str, Any]]) -> None:
            for chunk in chunks:
                await events.send(envelope | {"choices": [{"index": at, **chunk}]})

        await self._for_each_choice(lambda at: self._run(at, partial(send, at)))
        if self._request.stream_options.include_usage:
            await events.send(envelope | {"choices": [], "usage": self._usage()})

    async def _for_each_choice(self, run: Callable[[int], Awaitable[None]]) -> None:
        """No more at once than the model has slots, or a large `n` would fill its queue."""
        places = iter(range(len(self._choices)))
        errors: list[Exception] = []

        async def work() -> None:
            try:
                for at in places:
                    await run(at)
            except Exception as error:
                errors.append(error)
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for _ in range(min(len(self._choices), self._model.slots)):
                tasks.start_soon(work)
        if errors:
            with self._metrics.counting_errors():
                raise errors[0]

    async def _run(
        self, at: int, send: Callable[[Iterator[dict[str, Any]]], Awaitable[None]] | None = None
    ) -> None:
        """Cancelling this takes the reply out of the batch, and frees its pages."""
        choice, start = self._choices[at], time.perf_counter()
        async with self._model.stream(choice.prompt, **self._options_of(at)) as pieces:
            if send:
                await send(choice.opening())
            first = await anext(pieces)
            self._metrics.note_first_token(self._name, time.perf_counter() - start)
            with self._metrics.running():
                if send:
                    await send(choice.chunks(first))
                    async for piece in pieces:
                        await send(choice.chunks(piece))
                self._replies[at] = await pieces.finished()

    def _options_of(self, at: int) -> GenerationOptions:
        """A prompt's choices take the seeds from the request's own, upwards."""
        seed = self._request.seed
        if seed is None:
            return self._options
        return self._options | {"seed": seed + at % self._request.n}

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        usages = [self._replies[at].usage for at in range(len(self._choices))]
        firsts = usages[:: self._request.n]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }
