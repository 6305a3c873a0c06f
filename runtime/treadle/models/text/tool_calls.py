"""The tool calls of an earlier turn, in a form that the chat template renders.

Most templates take arguments as a dict, beside any content. Some want JSON text, some render calls
only where the content is None, and some have no place for them. A trial call shows which.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from treadle import InvalidArgumentError
from treadle.models.text.template import ChatTemplate

Message = dict[str, Any]


@dataclass(frozen=True)
class _Form:
    empty_content: str | None
    arguments_as_text: bool

    def apply(self, message: Message, calls: list[Message]) -> Message:
        if self.arguments_as_text:
            calls = [_with_arguments(call, _json(call["function"]["arguments"])) for call in calls]
        return {**message, "content": message["content"] or self.empty_content, "tool_calls": calls}


_FORMS = [_Form(content, as_text) for as_text in (False, True) for content in ("", None)]


def with_tool_calls(message: Message, given: object, where: str, template: ChatTemplate) -> Message:
    if not isinstance(given, list | tuple):
        raise InvalidArgumentError(f"the tool_calls of {where} must be a list")
    calls = [_parsed(call, where) for call in given]
    if form := _form_for(template):
        return form.apply(message, calls)
    spelled = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
    lines = [message["content"], *map(_json, spelled)]
    return {**message, "content": "\n".join(line for line in lines if line)}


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
        with suppress(json.JSONDecodeError):  # A model may have written them badly.
            arguments = json.loads(arguments)
    return _with_arguments({"type": "function", **call}, arguments)


def _with_arguments(call: Mapping[str, Any], arguments: object) -> Message:
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _json(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise InvalidArgumentError(f"the arguments of a tool call must be JSON: {error}") from None


@lru_cache(maxsize=16)
def _form_for(template: ChatTemplate) -> _Form | None:
    """None if the template would drop the calls."""
    if "tool_calls" not in template.words:
        return None
    rendered = {form: text for form in _FORMS if (text := _trial(template, form)) is not None}
    if not rendered:
        return _FORMS[0]  # It refused the trial for another reason, and may take the real chat.
    return next((form for form, text in rendered.items() if "Timbuktu" in text), None)


def _trial(template: ChatTemplate, form: _Form) -> str | None:
    call_id = "123456789"  # Mistral's templates insist on nine characters.
    function = {"name": "visit", "arguments": {"city": "Timbuktu"}}
    call = {"id": call_id, "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "Go."},
        form.apply({"role": "assistant", "content": ""}, [call]),
        {"role": "tool", "tool_call_id": call_id, "name": "visit", "content": "Done."},
    ]
    with suppress(InvalidArgumentError):
        return template.render({"messages": messages})
    return None
