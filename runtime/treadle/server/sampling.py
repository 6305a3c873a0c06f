"""The fields that chats and completions share."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from treadle.models import GenerationOptions
from treadle.server import limits
from treadle.server.fields import ONE_OR_MANY, Fields, Items, ModelRequest
from treadle.server.messages import ResponseFormat

StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]


class StreamOptions(Fields):
    inert = frozenset({"include_obfuscation"})

    include_usage: bool = False


class SamplingRequest(ModelRequest):
    neutral: ClassVar[dict[str, Any]] = {"logit_bias": {}}

    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[Items[StopString], ONE_OR_MANY] = Field([], max_length=limits.STOP_STRINGS)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    response_format: ResponseFormat = ResponseFormat(type="text")

    # These are not OpenAI's. Other servers have them under the same names.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=limits.NAME_CHARACTERS)

    def options(self) -> GenerationOptions:
        return {
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": self.seed,
            "stop": self.stop,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "schema": self.response_format.enforced(),
            "top_k": 0 if self.top_k == -1 else self.top_k,  # Some clients say -1 for no limit.
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "ignore_eos": self.ignore_eos,
            "cache_salt": self.cache_salt,
        }
