"""Chat templates, rendered as transformers renders them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from treadle import InvalidArgumentError, TreadleError
from treadle.models.errors import ModelError

_DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": True}
_TRIAL_TEXT = "Timbuktu"


class ChatTemplate:
    """A template comes with the model, so it runs in a sandbox, on copies of its variables."""

    def __init__(self, text: str, named_tokens: Mapping[str, str]) -> None:
        jinja = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        jinja.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
        try:
            tree = jinja.parse(text)
            self.words = frozenset(_words(tree))
            """The names, attributes and quoted strings that it uses."""
            self._template = jinja.from_string(tree, {**helpers, **named_tokens})
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is not valid Jinja at line {error.lineno}: {error.message}. "
                "Correct it, or send raw prompts"
            ) from None
        # A template for text and images may loop over a string's letters, and print none of them.
        self._needs_parts = not self._shows(_TRIAL_TEXT) and self._shows(_parts(_TRIAL_TEXT))

    def render(self, variables: Mapping[str, Any]) -> str:
        messages = variables["messages"]
        if self._needs_parts:
            messages = [{**each, "content": _parts(each["content"])} for each in messages]
        return self._render({**variables, "messages": messages})

    def _shows(self, content: object) -> bool:
        with suppress(TreadleError):
            chat = {"messages": [{"role": "user", "content": content}], "tools": []}
            return _TRIAL_TEXT in self._render(chat)
        return False

    def _render(self, variables: Mapping[str, Any]) -> str:
        copied = _copy({**_DEFAULTS, **variables})
        try:
            return self._template.render(copied)
        except SecurityError as error:
            raise ModelError(f"the chat template tried to leave its sandbox: {error}") from None
        except Exception as error:  # A template is a program, and fails in any of Python's ways.
            raise InvalidArgumentError(
                f"the model's chat template does not take this chat: {error}"
            ) from error


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _parts(text: str | None) -> list[dict[str, str]] | None:
    return None if text is None else [{"type": "text", "text": text}]


def _copy(value: Any) -> Any:
    """Some templates append to lists or pop from them, and a chat is rendered more than once."""
    if isinstance(value, Mapping):
        return {key: _copy(each) for key, each in value.items()}
    return [_copy(each) for each in value] if isinstance(value, list | tuple) else value


def _words(tree: nodes.Template) -> list[str]:
    names = [node.name for node in tree.find_all(nodes.Name)]
    attributes = [node.attr for node in tree.find_all(nodes.Getattr)]
    constants = [node.value for node in tree.find_all(nodes.Const)]
    return [*names, *attributes, *(each for each in constants if isinstance(each, str))]


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter is for HTML: it escapes `<` and non-ASCII letters, and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_now(layout: str) -> str:
    return datetime.now().strftime(layout)
