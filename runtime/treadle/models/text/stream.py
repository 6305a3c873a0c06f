"""Tokens to text, one token at a time."""

import codecs
from collections.abc import Collection, Sequence

from treadle import InvalidArgumentError
from treadle.models.text.pieces import Pieces, token_id

_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


class TextStream:
    """The text of a reply as its tokens come. `Tokenizer.stream` makes one.

    It holds back half a character, and whatever may begin a stop string.
    """

    def __init__(
        self,
        pieces: Pieces,
        prompt_ids: Sequence[int],
        stop: Sequence[str],
        keep_control: bool | Collection[str],
    ) -> None:
        if not all(isinstance(each, str) and each for each in stop):
            raise InvalidArgumentError("each stop string must be a str that is not empty")
        self.stopped = False
        """Whether a stop string was met. Later tokens add nothing."""
        self._pieces = pieces
        self._hidden = {} if keep_control is True else pieces.controls
        if keep_control and keep_control is not True:
            self._hidden = {
                at: text for at, text in self._hidden.items() if text not in keep_control
            }
        self._searches = [_Search(each) for each in stop]
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = True
        self._held = ""
        shown = [token for token in prompt_ids if token not in self._hidden]
        for token in shown[-_LONGEST_CHARACTER:]:
            self._decode(token)

    def add(self, token: int) -> str:
        """The text that this token makes certain, which may be none."""
        if self.stopped:
            return ""
        if token not in self._hidden:
            return self._show(self._decode(token))
        for search in self._searches:
            search.read_control(self._hidden[token])
        return self._release()

    def finish(self) -> str:
        """The text that was held back, now that no more tokens will come."""
        if self.stopped:
            return ""
        text = self._show(self._utf8.decode(b"", final=True))
        rest, self._held = self._held, ""
        return text if self.stopped else text + rest

    def _decode(self, token: int) -> str:
        piece = self._pieces.piece(token_id(token), first=self._is_first)
        self._is_first = False
        return self._utf8.decode(piece)

    def _show(self, text: str) -> str:
        self._held += text
        for search in self._searches:
            search.read(text)
        return self._release()

    def _release(self) -> str:
        found = [search for search in self._searches if search.found]
        self.stopped = bool(found)
        end = len(self._held) - max((each.held for each in found or self._searches), default=0)
        text, self._held = self._held[:end], self._held[end:]
        return text


class _Search:
    """Looks for one stop string."""

    def __init__(self, stop: str) -> None:
        self._stop = stop
        self._tail = ""
        """The longest end of the text that begins the stop string, or all since it was found."""
        self._shown: list[bool] = []
        """For each character of the tail, whether it is in the reply's text."""
        self.found = False

    @property
    def held(self) -> int:
        """How many of the last characters of the reply's text are in the tail."""
        return sum(self._shown)

    def read(self, text: str, shown: bool = True) -> None:
        tail = self._tail + text
        start = tail.find(self._stop)
        self.found = start >= 0
        if not self.found:
            start = next(at for at in range(len(tail) + 1) if self._stop.startswith(tail[at:]))
        self._tail = tail[start:]
        self._shown = (self._shown + [shown] * len(text))[start:]

    def read_control(self, spelling: str) -> None:
        """A control token counts only where the stop string spells all of it."""
        if spelling in self._stop:
            self.read(spelling, shown=False)
