"""Chat messages as OpenAI's clients write them, in the form that a template expects."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle import InvalidArgumentError
from treadle.models.text.template import ChatTemplate
from treadle.models.text.tool_calls import fit_tool_turns, parse_calls

_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"


def prepare(
    messages: Sequence[Mapping[str, Any]], template: ChatTemplate, has_tools: bool
) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidArgumentError("a chat must be a list of one or more messages")
    chat = [_message(each, f"message {at}") for at, each in enumerate(messages)]
    return fit_tool_turns(chat, template, has_tools)


def _message(given: object, where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InvalidArgumentError(f"{where} must be a dict with a role, which is a str")
    # Templates ask whether a key is there, and clients send null for one that is not.
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = _text(message.get("content", ""), where)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = parse_calls(calls, where)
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
