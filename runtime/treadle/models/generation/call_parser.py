"""Reading tool calls out of a reply's text."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from treadle.models.generation.call_forms import CallForm
from treadle.models.generation.options import Json
from treadle.models.generation.reply import ToolCall


class CallParser:
    """Splits a reply, as it comes, into the text to show and the calls.

    From where a call may begin, text is held until the reply ends. What then proves to be no whole
    call of a known tool is text after all, markers included. `schemas` go by the tools' names.
    """

    def __init__(self, form: CallForm, schemas: Mapping[str, Json]) -> None:
        self._form, self._schemas = form, schemas
        openers = {form.opener, *form.other_openers}
        self._markers = openers - {""}
        self._may_be_bare = "" in openers
        self._held, self._is_holding = "", False

    def add(self, text: str) -> str:
        """The text that is now certain not to be a call."""
        self._held += text
        if self._is_holding:
            return ""
        if self._may_be_bare:
            first = self._held.lstrip()[:1]
            self._is_holding = first == ("[" if self._form.is_list else "{")
            if self._is_holding or not first:
                return ""
            self._may_be_bare = False
        starts = [self._held.find(marker) for marker in self._markers if marker in self._held]
        self._is_holding = bool(starts)
        end = min(starts) if starts else self._start_of_partial_marker()
        shown, self._held = self._held[:end], self._held[end:]
        return shown

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls."""
        openers = [*map(re.escape, sorted(self._markers)), *[r"\A"] * self._may_be_bare]
        text, shown, end = self._held, "", 0
        calls: list[ToolCall] = []
        for opener in re.finditer("|".join(openers), text):
            if opener.start() < end:
                continue  # It is within an argument.
            reader = _Reader(opener, self._schemas)
            try:
                calls += reader.calls(self._form.closer)
            except (ValueError, RecursionError):
                continue
            shown += _unless_blank(text[end : opener.start()])
            end = reader.at
        return shown + (_unless_blank(text[end:]) if calls else text), calls

    def _start_of_partial_marker(self) -> int:
        held, longest = self._held, max(map(len, self._markers), default=0)
        for start in range(max(0, len(held) - longest), len(held)):
            if any(marker.startswith(held[start:]) for marker in self._markers):
                return start
        return len(held)


def _unless_blank(text: str) -> str:
    return "" if text.isspace() else text


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_not_json, parse_int=float)  # No integer is too long.


class _Reader:
    """Reads what follows an opener, and raises ValueError unless that is calls of known tools."""

    def __init__(self, opener: re.Match[str], schemas: Mapping[str, Json]) -> None:
        self._text, self.at, self._schemas = opener.string, opener.end(), schemas
        self._no_arguments = "{}" if opener[0] else ""  # With no marker, a name alone is no call.

    def calls(self, closer: str) -> list[ToolCall]:
        if named := self._take(r"([\w.:-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"):
            calls = [self._call(named[1], self._value())]
        elif tagged := self._take(r"<function=([^>]+)>"):
            calls = [self._tagged_call(tagged[1])]
        elif self._take(r"\["):
            calls = [self._json_call()]
            while not self._take(r"\]"):
                self._expect(",")
                calls.append(self._json_call())
        else:
            calls = [self._json_call()]
            calls += self._further_json_calls()
        if closer:
            self._take(re.escape(closer))  # Models often end their reply without it.
        return calls

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Pass over the pattern, and any white space before it, if it comes next."""
        match = re.compile(rf"\s*{pattern}", re.DOTALL).match(self._text, self.at)
        if match:
            self.at = match.end()
        return match

    def _expect(self, pattern: str) -> None:
        if not self._take(pattern):
            raise ValueError(pattern)

    def _value(self) -> str:
        """A JSON value as it was written. Parsing it and writing it again could round a number."""
        self._take("")
        start = self.at
        _, self.at = _JSON.raw_decode(self._text, start)
        return self._text[start : self.at]

    def _call(self, name: object, arguments: str) -> ToolCall:
        if arguments.startswith('"'):  # Some models quote the object.
            arguments = json.loads(arguments)
            arguments.encode()  # This refuses half of a surrogate pair.
        if not isinstance(name, str) or name not in self._schemas:
            raise ValueError(name)
        if not isinstance(_JSON.decode(arguments), dict):
            raise ValueError(arguments)
        return ToolCall(name, arguments)

    def _json_call(self) -> ToolCall:
        self._expect(r"\{")
        members: dict[str, str] = {}
        while not self._take(r"\}"):
            if members:
                self._expect(",")
            key = self._value()
            self._expect(":")
            members[key] = self._value()
        name = json.loads(members.pop('"name"', "null"))
        arguments = members.pop('"arguments"', None) or members.pop('"parameters"', None)
        if members.keys() - {'"id"', '"type"'}:  # Such as a tool's own description, quoted.
            raise ValueError(members)
        return self._call(name, arguments or self._no_arguments)

    def _further_json_calls(self) -> list[ToolCall]:
        """Llama puts a semicolon or a line break between calls."""
        calls: list[ToolCall] = []
        while True:
            end = self.at
            self._take(";")
            try:
                calls.append(self._json_call())
            except ValueError:
                self.at = end
                return calls

    def _tagged_call(self, name: str) -> ToolCall:
        properties = self._schemas.get(name, {}).get("properties")
        members = []
        while tag := self._take(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"):
            schema = properties.get(tag[1]) if isinstance(properties, Mapping) else None
            members.append(f"{_quoted(tag[1])}: {_as_json(tag[2], schema)}")
        self._expect("</function>")
        return self._call(name, "{" + ", ".join(members) + "}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, schema: Any) -> str:
    """A tag holds a string without quotes, so only the schema tells "12" from 12."""
    if _takes_strings(schema):
        return _quoted(text)
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    try:
        _JSON.decode(spelled)
    except ValueError:
        return _quoted(text)
    return spelled


def _takes_strings(schema: Any) -> bool:
    match schema:
        case {"type": "string"}:
            return True
        case {"type": [*types]}:
            return "string" in types
        case {"anyOf": [*options]} | {"oneOf": [*options]}:
            return any(map(_takes_strings, options))
        case {"enum": [*values]}:
            return all(isinstance(value, str) for value in values)
    return False
