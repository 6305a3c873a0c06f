"""Tools: what the template is told, what a forced call must look like, and reading calls back."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from treadle import UnsupportedError
from treadle.models.generation.options import Json, Options
from treadle.models.generation.reply import ToolCall
from treadle.models.text import Tokenizer


class CallParser(Protocol):
    """Splits a reply's text, as it comes, into what is shown and the calls that it completes."""

    def add(self, text: str) -> tuple[str, Sequence[ToolCall]]: ...
    def finish(self) -> tuple[str, Sequence[ToolCall]]: ...


class ToolUse(NamedTuple):
    tools: Sequence[Json] | None = None
    """For the chat template."""
    grammar: str | None = None
    """In any form that llguidance takes. It is enforced in place of the request's `schema`."""
    parser: CallParser | None = None


def plan_tools(tokenizer: Tokenizer, options: Options) -> ToolUse:
    """It is called off the event loop."""
    if options.tools or options.tool_choice not in ("auto", "none"):
        raise UnsupportedError(
            "generate: tools are not supported. Use schema for structured replies"
        )
    return ToolUse()
