"""The part of OpenAI's wire format that the server speaks. Any other field is refused by name."""

import base64
import json
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Text = Annotated[str, Field(max_length=200_000)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class TextPart(_Body):
    type: Literal["text"]
    text: Text


class Message(BaseModel):
    """Clients send earlier replies back whole, so a message's other fields are ignored."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Text | list[TextPart]

    def plain(self) -> dict[str, str]:
        parts = self.content
        text = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class StreamOptions(_Body):
    include_usage: bool = False


class ChatRequest(_Body):
    model: Text
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int = Field(0, ge=0, lt=2**31)
    seed: Int64 | None = None
    stop: Annotated[
        Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=4)]
        | None,
        _ONE_OR_MANY,
    ] = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = 1
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = 0
    user: Text | None = None


class EmbeddingRequest(_Body):
    model: Text
    input: Annotated[list[Text], Field(min_length=1, max_length=256), _ONE_OR_MANY]
    encoding_format: Literal["float", "base64"] = "float"
    user: Text | None = None


def envelope(model: str, kind: str) -> dict[str, Any]:
    """The fields that a completion, or all the chunks of one, begin with."""
    identity = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def choice(finish_reason: str | None = None, **fields: Any) -> dict[str, Any]:
    return {"choices": [{"index": 0, "finish_reason": finish_reason, **fields}]}


def usage(prompt: int, completion: int = 0) -> dict[str, Any]:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return {"usage": counts | {"total_tokens": prompt + completion}}


def embeddings(vectors: Sequence[NDArray[np.float32]], encoding: str) -> dict[str, Any]:
    def encoded(vector: NDArray[np.float32]) -> Any:
        if encoding == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    data = [
        {"object": "embedding", "index": at, "embedding": encoded(vector)}
        for at, vector in enumerate(vectors)
    ]
    return {"object": "list", "data": data}


def failure(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 429 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def event(payload: dict[str, Any]) -> str:
    """One server-sent event. JSON escapes line breaks, so no text can end it early."""
    return f"data: {json.dumps(payload)}\n\n"
