"""Chat messages as OpenAI's clients write them, in the form that a template expects."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from treadle import InvalidArgumentError
from treadle.models.text.template import ChatTemplate

_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"


def prepare(messages: Sequence[Mapping[str, Any]], template: ChatTemplate) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidArgumentError("a chat must be a list of one or more messages")
    return [_message(each, f"message {at}", template) for at, each in enumerate(messages)]


def _message(given: object, where: str, template: ChatTemplate) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InvalidArgumentError(f"{where} must be a dict with a role, which is a str")
    # Templates ask whether a key is there, and clients send null for one that is not.
    message = {key: value for key, value in given.items() if value is not None}
    text = _text(message.get("content", ""), where)
    calls = _tool_calls(message.pop("tool_calls", []), where)
    message["content"] = text
    if calls and "tool_calls" in template.words:
        message["tool_calls"] = calls
        if not text and template.tests_for_null_content:
            message["content"] = None
    elif calls:
        lines = [text, *map(_spell_call, calls)]
        message["content"] = "\n".join(line for line in lines if line)
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message.setdefault("thinking", reasoning[0])
        message["reasoning_content"] = reasoning[0]
    return message


def _text(content: object, where: str) -> str:
    """Parts go on lines of their own: a template would print their list, or run them together."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidArgumentError(f"the content of {where} must be a str, a list of parts or None")
    return "\n".join(_part(part, where) for part in content)


def _part(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InvalidArgumentError(f"{where} has a part of type {kind!r}. Send only text")
    raise InvalidArgumentError(f'each part of {where} must be {{"type": "text", "text": a str}}')


def _tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list | tuple):
        raise InvalidArgumentError(f"the tool_calls of {where} must be a list")
    return [_tool_call(call, where) for call in calls]


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            return {**call, "function": _with_parsed_arguments(function)}
        case {"name": str()}:
            return {"type": "function", **call, "function": _with_parsed_arguments(call)}
    raise InvalidArgumentError(f"each tool call of {where} must have a function with a name")


def _with_parsed_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send the arguments as JSON text, which a template would quote a second time."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(json.JSONDecodeError):  # A model may have written them badly.
            arguments = json.loads(arguments)
    return {**function, "arguments": arguments}


def _spell_call(call: Mapping[str, Any]) -> str:
    """A tool call as text, for a template that would drop it."""
    function = {key: call["function"][key] for key in ("name", "arguments")}
    return json.dumps(function, ensure_ascii=False)
