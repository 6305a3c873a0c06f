"""`/v1/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from treadle.models import GenerationOptions, Piece, Prompt, Reply, Tokenizer
from treadle.server import limits
from treadle.server.fields import ONE_OR_MANY, Items, TextOrIds, bad_field
from treadle.server.generating import Answer, Labels
from treadle.server.logprobs import LogprobWriter
from treadle.server.reading import read_body
from treadle.server.sampling import SamplingRequest
from treadle.server.service import Served

routes = APIRouter()

_LABELS = Labels("cmpl-", "text_completion", "text_completion")


class CompletionRequest(SamplingRequest):
    neutral: ClassVar[dict[str, Any]] = SamplingRequest.neutral | {"echo": False, "suffix": ""}

    prompt: Annotated[Items[TextOrIds], ONE_OR_MANY] = Field(
        min_length=1, max_length=limits.CHOICES
    )
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    best_of: int = 1

    @model_validator(mode="before")
    @classmethod
    def _false_is_not_zero(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("logprobs") is False:
            return given | {"logprobs": None}
        return given

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.best_of not in (1, self.n):
            raise bad_field("best_of", "this is not supported, except as 1 or the same as n")
        if len(self.prompt) * self.n > limits.CHOICES:
            raise bad_field("n", f"times the number of prompts, it may be {limits.CHOICES} at most")
        return self

    def options(self) -> GenerationOptions:
        return super().options() | {"logprobs": self.logprobs}


class _CompletionChoice:
    def __init__(self, prompt: Prompt, request: CompletionRequest, tokenizer: Tokenizer) -> None:
        self.prompt = prompt
        self._logprobs = LogprobWriter(tokenizer, request.ignore_eos)

    def whole(self, reply: Reply | Piece) -> dict[str, Any]:
        logprobs = self._logprobs.for_completion(reply.logprobs) if reply.logprobs else None
        return {"text": reply.text, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def opening(self) -> Iterator[dict[str, Any]]:
        yield from ()

    def chunks(self, piece: Piece) -> Iterator[dict[str, Any]]:
        if piece.text or piece.logprobs or piece.finish_reason:
            yield self.whole(piece)


@routes.post("/v1/completions")
async def complete(request: Request, service: Served) -> Response:
    body = await read_body(request, CompletionRequest)
    name, model = service.choose(body.model, service.language_models, "generate text")
    choices = [
        _CompletionChoice(prompt, body, model.tokenizer)
        for prompt in body.prompt
        for _ in range(body.n)
    ]
    return await Answer(name, model, body, choices, service.metrics).response(_LABELS)
