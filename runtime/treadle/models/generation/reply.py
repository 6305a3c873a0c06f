"""A reply, whole and in pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

import anyio

from treadle import NotInitializedError

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


class Logprob(NamedTuple):
    """How likely the model found a token, before penalties, masks and temperature."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]
    """The likeliest tokens in that place with their log probabilities, best first."""


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object, as text."""


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens came from the prefix cache."""
    completion_tokens: int


class Piece(NamedTuple):
    """What one step added. `text` lags while it could be part of a character or a stop string."""

    text: str
    tokens: Sequence[int]
    logprobs: Sequence[Logprob] = ()
    tool_calls: Sequence[ToolCall] = ()
    """Only the last piece has any."""
    finish_reason: FinishReason | None = None
    """Set in the last piece."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]
    """All that were drawn, with any that ended the reply and so are not in `text`."""
    finish_reason: FinishReason
    logprobs: list[Logprob] | None
    """One for each token, if they were asked for."""
    tool_calls: list[ToolCall]
    usage: Usage


class ReplyStream:
    """Iterating gives the pieces as they come. After the last, `reply` has the whole."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._read = 0
        self._ending: Usage | Exception | None = None
        self._news: anyio.Event | None = None
        self._ended = anyio.Event()

    def put(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._wake()

    def end(self, ending: Usage | Exception) -> None:
        if self._ending is None:
            self._ending = ending
            self._ended.set()
            self._wake()

    def _wake(self) -> None:
        if self._news is not None:
            self._news.set()
            self._news = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        while self._read == len(self._pieces):
            if isinstance(self._ending, Exception):
                raise self._ending
            if self._ending is not None:
                raise StopAsyncIteration
            self._news = self._news or anyio.Event()
            await self._news.wait()
        self._read += 1
        return self._pieces[self._read - 1]

    async def finished(self) -> Reply:
        """Wait for the whole reply."""
        await self._ended.wait()
        return self.reply

    @property
    def reply(self) -> Reply:
        if isinstance(self._ending, Exception):
            raise self._ending
        pieces = self._pieces
        if self._ending is None or pieces[-1].finish_reason is None:
            raise NotInitializedError(
                "stream: the reply is not finished. Read all its pieces first"
            )
        return Reply(
            text="".join(piece.text for piece in pieces),
            tokens=[token for piece in pieces for token in piece.tokens],
            finish_reason=pieces[-1].finish_reason,
            logprobs=[each for piece in pieces for each in piece.logprobs] or None,
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
            usage=self._ending,
        )
