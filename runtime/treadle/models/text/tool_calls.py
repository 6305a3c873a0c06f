"""The tool calls of earlier turns and their results, in a form that the chat template renders.

Most templates take them as clients send them, but with the arguments as a dict. Others refuse or
drop some part of such a chat. A trial chat shows which rewrites a template needs.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from treadle import InvalidArgumentError
from treadle.models.text.template import ChatTemplate

Message = dict[str, Any]
_Rewrite = Callable[[list[Message]], Iterator[Message]]


def parse_calls(given: object, where: str) -> list[Message]:
    if not isinstance(given, list | tuple):
        raise InvalidArgumentError(f"the tool_calls of {where} must be a list")
    return [_parsed(call, where) for call in given]


def fit_tool_turns(chat: list[Message], template: ChatTemplate, has_tools: bool) -> list[Message]:
    if not any("tool_calls" in message or _is_result(message) for message in chat):
        return chat
    return _rewritten(chat, _rewrites_for(template, has_tools))


def _parsed(call: Any, where: str) -> Message:
    """Clients send the arguments as JSON text, which a template would quote a second time."""
    match call:
        case {"function": {"name": str()}}:
            pass
        case {"name": str()}:
            call = {**call, "function": call}
        case _:
            raise InvalidArgumentError(f"each tool call of {where} needs a function with a name")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):  # A model may have written them badly.
            arguments = json.loads(arguments)
    return _with_arguments({"type": "function", **call}, arguments)


def _with_arguments(call: Mapping[str, Any], arguments: object) -> Message:
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _is_result(message: Message) -> bool:
    return bool(message["role"] == "tool")


def _json(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise InvalidArgumentError(f"the arguments of a tool call must be JSON: {error}") from None


def _short_ids(chat: list[Message]) -> Iterator[Message]:
    """Mistral's templates insist on ids of nine characters."""

    def shortened(fields: Message, key: str) -> Message:
        given = fields.get(key)
        if not isinstance(given, str) or len(given) == 9:
            return fields
        return {**fields, key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    for message in chat:
        if calls := message.get("tool_calls"):
            yield {**message, "tool_calls": [shortened(call, "id") for call in calls]}
        else:
            yield shortened(message, "tool_call_id")


def _one_call_a_turn(chat: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result. Llama 3's templates take no more in a turn."""
    waiting: list[Message] = []  # The turns of calls whose results have not come yet.
    for message in chat:
        if _is_result(message):
            ids = [turn["tool_calls"][0].get("id") for turn in waiting]
            answered = message.get("tool_call_id")
            if waiting:
                yield waiting.pop(ids.index(answered) if answered in ids else 0)
            yield message
            continue
        yield from waiting
        waiting = [
            {**message, "content": "" if at else message["content"], "tool_calls": [call]}
            for at, call in enumerate(message.get("tool_calls", ()))
        ]
        if not waiting:
            yield message
    yield from waiting


def _text_before_calls(chat: list[Message]) -> Iterator[Message]:
    """DeepSeek-R1's templates drop calls that have text beside them."""
    for message in chat:
        if "tool_calls" in message and message["content"]:
            yield {"role": message["role"], "content": message["content"]}
            yield {**message, "content": ""}
        else:
            yield message


def _null_content(chat: list[Message]) -> Iterator[Message]:
    for message in chat:
        is_only_calls = "tool_calls" in message and not message["content"]
        yield {**message, "content": None} if is_only_calls else message


def _arguments_as_text(chat: list[Message]) -> Iterator[Message]:
    for message in chat:
        calls = [
            _with_arguments(call, _json(call["function"]["arguments"]))
            for call in message.get("tool_calls", ())
        ]
        yield {**message, "tool_calls": calls} if calls else message


def _calls_as_text(chat: list[Message]) -> Iterator[Message]:
    for message in chat:
        rest = dict(message)
        calls = [
            _json({key: call["function"][key] for key in ("name", "arguments")})
            for call in rest.pop("tool_calls", ())
        ]
        yield {**rest, "content": "\n".join(filter(None, [rest["content"], *calls]))}


def _results_from_user(chat: list[Message]) -> Iterator[Message]:
    """Results join the user's turns around them, since roles may have to alternate."""
    for is_input, group in groupby(chat, lambda message: message["role"] in ("tool", "user")):
        turns = list(group)
        if is_input and any(map(_is_result, turns)):
            yield {"role": "user", "content": "\n".join(turn["content"] for turn in turns)}
        else:
            yield from turns


_CALL_REWRITES: list[tuple[_Rewrite, ...]] = [
    (*ids, *turns, *content, *arguments)
    for turns in ((), (_one_call_a_turn,))
    for arguments in ((), (_arguments_as_text,))
    for content in ((), (_null_content,), (_text_before_calls, _null_content))
    for ids in ((), (_short_ids,))
]
"""Those that change a chat least come first."""
_TEXT_REWRITES: list[tuple[_Rewrite, ...]] = [
    (_calls_as_text,),
    (_calls_as_text, _results_from_user),
]

_CITIES = "Timbuktu", "Samarkand", "Valparaiso"
_WEATHER = "Sandstorm", "Hailstorm", "Drizzle"
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "visit",
        "description": "Go to a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}


def _rewritten(chat: list[Message], rewrites: Iterable[_Rewrite]) -> list[Message]:
    for rewrite in rewrites:
        chat = list(rewrite(chat))
    return chat


@lru_cache(maxsize=16)
def _rewrites_for(template: ChatTemplate, has_tools: bool) -> tuple[_Rewrite, ...]:
    """The first candidate that shows the most of the trial chat's calls and results."""
    tools = [_TRIAL_TOOL] if has_tools else None  # A template for tools may fail without any.

    def shown(rewrites: tuple[_Rewrite, ...]) -> int:
        try:
            text = template.render(
                {"messages": _rewritten(_trial_chat(), rewrites), "tools": tools}
            )
        except InvalidArgumentError:
            return 0
        return sum(word in text for word in (*_CITIES, *_WEATHER))

    if "tool_calls" not in template.words:
        return max(_TEXT_REWRITES, key=shown)
    return max(_CALL_REWRITES + _TEXT_REWRITES, key=shown)


def _trial_chat() -> list[Message]:
    """One call alone, and then two beside some text."""
    calls, results = [], []
    for at, (city, weather) in enumerate(zip(_CITIES, _WEATHER, strict=True)):
        call_id = f"call_{at:024}"
        function = {"name": "visit", "arguments": {"city": city}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(
            {"role": "tool", "tool_call_id": call_id, "name": "visit", "content": weather}
        )
    return [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": calls[:1]},
        results[0],
        {"role": "assistant", "content": "Two more.", "tool_calls": calls[1:]},
        *results[1:],
    ]
