"""Turning a generation's tokens into the pieces of its reply."""

from collections.abc import Collection, Sequence

from treadle.models.generation.reply import FinishReason, Logprob, Piece, ToolCall
from treadle.models.generation.tools import CallParser
from treadle.models.text import TextStream


class Writer:
    """It also decides where the reply ends: at a stop id or string, or after `room` tokens."""

    def __init__(
        self, text: TextStream, stop_ids: Collection[int], room: int, parser: CallParser | None
    ) -> None:
        self._text, self._stop_ids, self._room, self._parser = text, stop_ids, room, parser
        self._has_called = False

    def write(self, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> Piece:
        """The piece leaves out any tokens after the reply's end."""
        text, count = "", 0
        reason: FinishReason | None = None
        while count < len(tokens) and reason is None:
            token = tokens[count]
            count += 1
            if token not in self._stop_ids:
                text += self._text.add(token)
            if token in self._stop_ids or self._text.stopped:
                reason = "stop"
            elif count == self._room:
                reason = "length"
        self._room -= count
        if reason is not None:
            text += self._text.finish()
            reason = "stop" if self._text.stopped else reason
        text, calls = self._parse(text, is_last=reason is not None)
        if reason == "stop" and self._has_called:
            reason = "tool_calls"
        return Piece(text, tokens[:count], logprobs[:count], calls, reason)

    def _parse(self, text: str, is_last: bool) -> tuple[str, Sequence[ToolCall]]:
        if self._parser is None:
            return text, ()
        text, calls = self._parser.add(text)
        if is_last:
            rest, last_calls = self._parser.finish()
            text, calls = text + rest, [*calls, *last_calls]
        self._has_called |= bool(calls)
        return text, calls
