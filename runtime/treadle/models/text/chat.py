"""Chats to tokens: check the messages, render a template, and keep the user's text as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle import InvalidArgumentError
from treadle.models.text.control_tokens import ControlTokens, Marker
from treadle.models.text.messages import prepare
from treadle.models.text.template import ChatTemplate
from treadle.models.text.vocabulary import Vocabulary


class ChatEncoder:
    def __init__(self, vocabulary: Vocabulary, controls: Mapping[int, str]) -> None:
        self._vocabulary = vocabulary
        self._spellings = list(controls.values())
        self._controls = ControlTokens(vocabulary.pipeline, controls)
        self._compiled: dict[str, tuple[ChatTemplate, Marker]] = {}

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
    ) -> list[int]:
        has_own_template = tools and "tool_use" in self._vocabulary.templates
        template, marker = self._template("tool_use" if has_own_template else "default")
        if tools:
            _check_tools(tools, template)
        try:
            chat = {**variables, "messages": prepare(messages, template, bool(tools))}
            try:
                return self._encode(template, marker, chat | {"tools": tools or None})
            except InvalidArgumentError:
                if not tools:
                    raise
            return self._encode(template, marker, chat | {"tools": list(map(_described, tools))})
        except RecursionError:
            raise InvalidArgumentError("the messages or tools are nested too deeply") from None

    def _encode(self, template: ChatTemplate, marker: Marker, chat: Mapping[str, Any]) -> list[int]:
        def render(values: Sequence[Any]) -> str:
            return template.render(dict(zip(chat, values, strict=True)))

        # Only the values, since the marker would change the variables' names too.
        return self._controls.encode(render, list(chat.values()), marker)

    def _template(self, name: str) -> tuple[ChatTemplate, Marker]:
        if name not in self._vocabulary.templates:
            raise InvalidArgumentError("this model has no chat template. Send it a raw prompt")
        if name not in self._compiled:
            template = ChatTemplate(self._vocabulary.templates[name], self._vocabulary.named_tokens)
            self._compiled[name] = template, Marker(self._spellings, template.words)
        return self._compiled[name]


def _described(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """With "" for each missing description. They are optional, but some templates fail without."""
    match tool:
        case {"function": Mapping() as function}:
            return {**tool, "function": _described(function)}
        case {"parameters": {"properties": {**properties}} as parameters}:
            filled = {
                name: {"description": "", **schema} if isinstance(schema, Mapping) else schema
                for name, schema in properties.items()
            }
            return {"description": "", **tool, "parameters": {**parameters, "properties": filled}}
    return {"description": "", **tool}


def _check_tools(tools: object, template: ChatTemplate) -> None:
    if not isinstance(tools, list | tuple) or not all(isinstance(each, Mapping) for each in tools):
        raise InvalidArgumentError("tools must be a list of dicts, each a function's JSON schema")
    if "tools" not in template.words:
        raise InvalidArgumentError(
            "this model's chat template has no place for tools. "
            "Describe them in a system message, or use a model that calls tools"
        )
