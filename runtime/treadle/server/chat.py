"""`/v1/chat/completions`."""

import random
import string
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from treadle.models import GenerationOptions, Piece, Prompt, Reply, Tokenizer, ToolCall
from treadle.server import limits
from treadle.server.fields import OR_STRING, Items, bad_field
from treadle.server.generating import Answer, Labels
from treadle.server.logprobs import LogprobWriter
from treadle.server.messages import Message, NamedTool, Tool
from treadle.server.reading import check_structure, read_body
from treadle.server.sampling import SamplingRequest
from treadle.server.service import Served

routes = APIRouter()

_LABELS = Labels("chatcmpl-", "chat.completion", "chat.completion.chunk")


class ChatRequest(SamplingRequest):
    inert = SamplingRequest.inert | {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    }
    neutral: ClassVar[dict[str, Any]] = SamplingRequest.neutral | {
        "function_call": "none",
        "functions": [],
        "modalities": ["text"],
        "verbosity": "medium",
    }

    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Annotated[NamedTool, OR_STRING] | None = None
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "this needs logprobs to be true")
        return self

    @model_validator(mode="after")
    def _arguments_are_within_limits(self) -> Self:
        """They are strings in the body, but are parsed for the template."""
        texts = (text for message in self.messages for text in message.call_arguments())
        check_structure(map(str.encode, texts), "the JSON in the tool calls' arguments")
        return self

    def options(self) -> GenerationOptions:
        choice = self.tool_choice
        return {
            **super().options(),
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": [tool.plain() for tool in self.tools],
            "tool_choice": choice.model_dump() if isinstance(choice, NamedTool) else choice,
        }


def _call_id() -> str:
    """Mistral's templates refuse an id unless it is nine letters and digits."""
    return "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))


class _ChatChoice:
    def __init__(self, prompt: Prompt, request: ChatRequest, tokenizer: Tokenizer) -> None:
        self.prompt = prompt
        self._logprobs = LogprobWriter(tokenizer, request.ignore_eos)
        self._most_calls = None if request.parallel_tool_calls else 1

    def whole(self, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": self._calls(reply.tool_calls)}
        logprobs = self._logprobs.for_chat(reply.logprobs) if reply.logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def opening(self) -> Iterator[dict[str, Any]]:
        yield {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}

    def chunks(self, piece: Piece) -> Iterator[dict[str, Any]]:
        if piece.text or piece.logprobs:
            logprobs = self._logprobs.for_chat(piece.logprobs) if piece.logprobs else None
            yield {"delta": {"content": piece.text}, "logprobs": logprobs, "finish_reason": None}
        for at, call in enumerate(self._calls(piece.tool_calls)):  # The last piece has them all.
            yield {"delta": {"tool_calls": [{"index": at, **call}]}, "finish_reason": None}
        if piece.finish_reason:
            yield {"delta": {}, "finish_reason": piece.finish_reason}

    def _calls(self, calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
        return [
            {"id": _call_id(), "type": "function", "function": call._asdict()}
            for call in calls[: self._most_calls]
        ]


@routes.post("/v1/chat/completions")
async def chat(request: Request, service: Served) -> Response:
    body = await read_body(request, ChatRequest)
    name, model = service.choose(body.model, service.language_models, "generate text")
    messages = [message.plain() for message in body.messages]
    choices = [_ChatChoice(messages, body, model.tokenizer) for _ in range(body.n)]
    return await Answer(name, model, body, choices, service.metrics).response(_LABELS)
