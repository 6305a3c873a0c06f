"""What a request may ask for, and the checks on it."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any, Literal, Self, TypeAlias, TypedDict

from treadle import InvalidArgumentError

MOST_LOGPROBS = 20

Json: TypeAlias = Mapping[str, Any]
ToolChoice: TypeAlias = Literal["auto", "none", "required"] | Json


class GenerationOptions(TypedDict, total=False):
    """The keywords of `generate` and `stream`. None means the default, which `Options` gives."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    schema: Json | None
    tools: Sequence[Json] | None
    tool_choice: ToolChoice | None
    cache_salt: str | None
    speculate: bool | None


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None
    """None runs to the end of the context."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = field(default_factory=lambda: secrets.randbits(63))
    repetition_penalty: float = 1.0
    """On the tokens of the prompt and the reply, as in transformers."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    """Both on the tokens of the reply alone, as in OpenAI's API."""
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many alternatives come with each token's log probability."""
    schema: Json | None = None
    tools: Sequence[Json] = ()
    tool_choice: ToolChoice = "auto"
    cache_salt: str = ""
    """Only requests with the same salt share cached pages."""
    speculate: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        for name, value in given.items():
            _check(name, value)
        stated = *defaults.items(), *given.items()
        values = {name: value for name, value in stated if value is not None}
        stop = values.get("stop", ())
        values["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        if "seed" in values:  # A draw takes its seed modulo 2**64, and tensors hold it as int64.
            values["seed"] = (int(values["seed"]) + 2**63) % 2**64 - 2**63
        return cls(**values)

    @property
    def penalizes_reply(self) -> bool:
        return self.frequency_penalty != 0 or self.presence_penalty != 0


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_list(value: object, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(holds, value))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _is_object(value: object) -> bool:
    return isinstance(value, Mapping)


_Rule: TypeAlias = tuple[str, Callable[[Any], bool]]


def _number(least: float, most: float) -> _Rule:
    return f"a number from {least:g} to {most:g}", lambda x: _is_number(x) and least <= x <= most


def _integer(least: int, most: int) -> _Rule:
    return f"an integer from {least} to {most}", lambda x: is_integer(x) and least <= x <= most


_FLAG: _Rule = "True or False", lambda x: isinstance(x, bool)
_LARGE = 1e6
"""Far past any useful setting, yet a logit that meets it stays finite in float32."""

_RULES: dict[str, _Rule] = {
    "max_tokens": ("an integer, 1 or more", lambda x: is_integer(x) and x >= 1),
    "temperature": _number(0, _LARGE),
    "top_k": _integer(0, 2**31 - 1),
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "seed": ("an integer", is_integer),
    "repetition_penalty": _number(1 / _LARGE, _LARGE),
    "frequency_penalty": _number(-_LARGE, _LARGE),
    "presence_penalty": _number(-_LARGE, _LARGE),
    "stop": (
        "a string that is not empty, or a list of such",
        lambda x: _is_text(x) or _is_list(x, _is_text),
    ),
    "ignore_eos": _FLAG,
    "logprobs": _integer(0, MOST_LOGPROBS),
    "schema": ("a JSON schema, as a dict", _is_object),
    "tools": ("a list of dicts", lambda x: _is_list(x, _is_object)),
    "tool_choice": (
        '"auto", "none", "required" or a dict that names a tool',
        lambda x: _is_object(x) or x in ("auto", "none", "required"),
    ),
    "cache_salt": ("a string", lambda x: isinstance(x, str)),
    "speculate": _FLAG,
}


def _check(name: str, value: object) -> None:
    if name not in _RULES:
        nearest = get_close_matches(name, _RULES, n=1)
        cure = f"Did you mean {nearest[0]}?" if nearest else f"Use any of: {', '.join(_RULES)}"
        raise InvalidArgumentError(f"generate: there is no option {name!r}. {cure}")
    rule, holds = _RULES[name]
    if value is not None and not holds(value):
        raise InvalidArgumentError(f"generate: {name} must be {rule}, got {brief(value)}")
