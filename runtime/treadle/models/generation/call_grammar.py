"""Grammars that keep tool calls within their schemas, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from treadle.models.generation.call_forms import CallForm
from treadle.models.generation.grammar import styled_schema
from treadle.models.generation.options import Json


class CallGrammar:
    """`schemas` go by the tools' names, and `controls` has the id of each control marker."""

    def __init__(
        self, form: CallForm, schemas: Mapping[str, Json], controls: Mapping[str, int]
    ) -> None:
        self._form, self._schemas, self._controls = form, schemas, controls
        self._opener = self._spell(form.opener)

    def one_call(self) -> str:
        return self._grammar(f"start: {self._opener} calls", several=False)

    def calls_or_value(self, schema: Json) -> str:
        calls = f"{self._opener} calls"
        if self._form.opener:
            calls += f' ("\\n"? {self._opener} calls)*'
        return self._grammar(f"start: {calls} | value\nvalue: %json {styled_schema(schema)}")

    def calls_or_text(self) -> str:
        if not self._form.opener:
            return self._grammar(r"start: calls | TEXT?" + "\n" + r"TEXT: /\s*[^\s{](?s:.*)/")
        # A lazy rule ends at the first marker. Even a control token can be spelled in characters.
        openings = "spelled"
        if self._form.opener in self._controls:
            openings += f" | TEXT {self._opener}"
        rules = [
            f"start: (({openings}) calls)* TEXT",
            f"spelled[lazy]: TEXT {json.dumps(self._form.opener)}",
            "TEXT: /(?s:.*)/",
        ]
        return self._grammar("\n".join(rules))

    def _grammar(self, start: str, several: bool = True) -> str:
        """`start` may use the rule `calls`, which is all that follows one opener."""
        calls = "call"
        if self._form.is_list:
            calls = '"[" call (", " call)* "]"' if several else '"[" call "]"'
        rules = [start, f"calls: {calls} {self._spell(self._form.closer)}"]
        rules.append("call: " + " | ".join(f"call_{at}" for at in range(len(self._schemas))))
        before, after = self._form.call.split("ARGUMENTS")
        for at, (name, schema) in enumerate(self._schemas.items()):
            head, tail = self._spell(before.replace("NAME", name)), self._spell(after)
            rules.append(f"call_{at}: {head} arguments_{at} {tail}")
            # A rule for each schema, since each has its own $defs.
            rules.append(f"arguments_{at}: %json {styled_schema(schema)}")
        return "\n".join(rules)

    def _spell(self, text: str) -> str:
        markers = "|".join(map(re.escape, self._form.markers))
        return " ".join(
            f"<[{self._controls[part]}]>" if part in self._controls else json.dumps(part)
            for part in re.split(f"({markers})", text)
            if part
        )
