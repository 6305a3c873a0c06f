"""Tools: how the model is told of them, and what its calls may look like."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import InvalidArgumentError
from treadle.models.generation.call_forms import PHI, PLAIN, find_form
from treadle.models.generation.call_grammar import CallGrammar
from treadle.models.generation.call_parser import CallParser
from treadle.models.generation.options import Json, Options
from treadle.models.text import Tokenizer

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_ARGUMENTS = {"type": "object"}
_INSTRUCTION = 'Reply with a call of one of these tools, as JSON with its "name" and "arguments":'


class ToolUse:
    """One request's tools. Making it blocks, and so does `encode`."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer, self._tools = tokenizer, options.tools
        functions = _functions(options.tools)
        forced = _forced(options.tool_choice, functions)
        own_form = find_form(tokenizer.tool_template)
        if own_form is None and not forced:
            raise InvalidArgumentError(
                "generate: tools were given, but this model's chat template has no known form for "
                'a call. Force one with tool_choice="required", or use a model that calls tools'
            )
        self._form = form = own_form or PLAIN
        self.markers = form.markers
        """The control tokens that must reach the parser."""
        self.grammar: str | None = None
        """It is enforced in place of the request's `schema`."""

        schemas = {name: _schema(name, function) for name, function in functions.items()}
        strict = {name: schemas[name] for name in functions if functions[name].get("strict")}
        enforced = dict.fromkeys(schemas, _ANY_ARGUMENTS) | strict
        controls = self._controls()
        if forced:
            chosen = {name: schemas[name] for name in forced}
            self.grammar = CallGrammar(form, chosen, controls).one_call()
        elif options.schema is not None:
            self.grammar = CallGrammar(form, enforced, controls).calls_or_value(options.schema)
        elif strict:
            self.grammar = CallGrammar(form, enforced, controls).calls_or_text()
        if self.grammar is not None:  # Another opener would lead around the grammar.
            form = form._replace(other_openers=())
        self.parser = CallParser(form, schemas)

    def encode(self, messages: Sequence[Json]) -> list[int]:
        """The prompt of a chat that offers the tools."""
        if self._form not in (PHI, PLAIN):
            return self._tokenizer.encode_chat(messages, self._tools)
        functions = json.dumps([tool["function"] for tool in self._tools], ensure_ascii=False)
        if self._form == PLAIN:
            return self._tokenizer.encode_chat(_noted(messages, f"{_INSTRUCTION}\n{functions}"))
        if messages[0].get("role") != "system":  # Phi's template reads them from that message.
            messages = [{"role": "system", "content": ""}, *messages]
        return self._tokenizer.encode_chat([{**messages[0], "tools": functions}, *messages[1:]])

    def _controls(self) -> dict[str, int]:
        ids = {marker: self._tokenizer.encode(marker) for marker in self.markers}
        controls = self._tokenizer.control_ids
        return {marker: at[-1] for marker, at in ids.items() if at and at[-1] in controls}


def plan_tools(tokenizer: Tokenizer, options: Options) -> ToolUse | None:
    """None if the reply can have no calls. The model is then told of no tools."""
    if options.tool_choice == "none" or (options.tool_choice == "auto" and not options.tools):
        return None
    return ToolUse(tokenizer, options)


def _functions(tools: Sequence[Json]) -> dict[str, Json]:
    functions: dict[str, Json] = {}
    for at, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(name)}} if _NAME.fullmatch(name):
                if name in functions:
                    raise InvalidArgumentError(f"generate: two tools are named {name!r}")
                functions[name] = tool["function"]
            case _:
                raise InvalidArgumentError(
                    f'generate: tools[{at}] must be {{"type": "function", "function": {{"name": '
                    "...}}, with a name of 1 to 128 ASCII letters, digits, or any of _ - . :"
                )
    return functions


def _forced(choice: object, functions: Mapping[str, Json]) -> list[str]:
    """The tools of which one must be called."""
    match choice:
        case "auto":
            return []
        case "required" if functions:
            return list(functions)
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return [name]
    raise InvalidArgumentError(
        "generate: tool_choice forces a tool that is not in tools. Name one of them, as in "
        '{"type": "function", "function": {"name": ...}}'
    )


def _schema(name: str, function: Json) -> Json:
    schema = function.get("parameters") or _NO_ARGUMENTS
    if isinstance(schema, Mapping) and schema.get("type", "object") == "object":
        return {**schema, "type": "object"}
    raise InvalidArgumentError(
        f"generate: the parameters of the tool {name!r} must be the JSON schema of an object"
    )


def _noted(messages: Sequence[Json], note: str) -> list[Json]:
    """With the note after the last message's text. Some templates take no system message."""
    *earlier, last = messages
    content: Any = last.get("content") if isinstance(last, Mapping) else last
    if isinstance(content, list | tuple):
        return [*earlier, {**last, "content": [*content, {"type": "text", "text": f"\n{note}"}]}]
    if isinstance(last, Mapping) and isinstance(content, str | None):
        return [*earlier, {**last, "content": f"{content or ''}\n\n{note}"}]
    return list(messages)  # The template's own checks say what is wrong with it.
