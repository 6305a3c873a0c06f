"""Log probabilities, in the two forms that OpenAI's API gives them."""

import codecs
from collections.abc import Sequence
from typing import Any

from treadle.models import Logprob, Tokenizer

_LEAST = -9999.0
"""What OpenAI gives for a token that cannot be drawn. JSON has no infinity."""


class LogprobWriter:
    """For one reply, from its start. The end token is left out, as it is from the text."""

    def __init__(self, tokenizer: Tokenizer, ignore_eos: bool) -> None:
        self._tokenizer = tokenizer
        self._ends = frozenset() if ignore_eos else tokenizer.stop_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def for_chat(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        content = [
            self._entry(each.token, each.logprob)
            | {"top_logprobs": [self._entry(*other) for other in each.top]}
            for each in logprobs
            if each.token not in self._ends
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        shown = [each for each in logprobs if each.token not in self._ends]
        return {
            "tokens": [self._spelling(each.token) for each in shown],
            "token_logprobs": [max(each.logprob, _LEAST) for each in shown],
            "top_logprobs": [self._alternatives(each) for each in shown],
            "text_offset": [self._advance(each.token) for each in shown],
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._spelling(token),
            "bytes": list(self._tokenizer.token_bytes(token)),
            "logprob": max(logprob, _LEAST),
        }

    def _alternatives(self, drawn: Logprob) -> dict[str, float]:
        """The likeliest tokens, and always the one that was drawn."""
        pairs = *drawn.top, (drawn.token, drawn.logprob)
        return {self._spelling(token): max(logprob, _LEAST) for token, logprob in pairs}

    def _spelling(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _advance(self, token: int) -> int:
        """Where the token begins in the reply's text, in characters."""
        start = self._offset
        if token not in self._tokenizer.control_ids:
            self._offset += len(self._utf8.decode(self._tokenizer.token_bytes(token)))
        return start
