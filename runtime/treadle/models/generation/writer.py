"""Turning a generation's tokens into the pieces of its reply."""

from collections.abc import Collection, Sequence

from treadle.models.generation.call_parser import CallParser
from treadle.models.generation.reply import FinishReason, Logprob, Piece, ToolCall
from treadle.models.text import TextStream


class Writer:
    """It also decides where the reply ends: at a stop id or string, or after `room` tokens."""

    def __init__(
        self, text: TextStream, stop_ids: Collection[int], room: int, parser: CallParser | None
    ) -> None:
        self._text, self._stop_ids, self._room, self._parser = text, stop_ids, room, parser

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
        calls: Sequence[ToolCall] = ()
        if self._parser is not None:
            text = self._parser.add(text)
            if reason is not None:
                rest, calls = self._parser.finish()
                text += rest
        if reason == "stop" and calls:
            reason = "tool_calls"
        return Piece(text, tokens[:count], logprobs[:count], calls, reason)
