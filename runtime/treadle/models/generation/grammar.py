"""Keeping a reply within a grammar, by llguidance's masks. All of this blocks."""

import json
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle import InvalidArgumentError, UnsupportedError
from treadle.models.generation.options import Json
from treadle.models.text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MOST_GRAMMAR_CHARACTERS = 200_000

JSON_STYLE = {
    # A model that may write any whitespace can write nothing else until its tokens run out.
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    # Either would let replies through that break the schema.
    "lenient": False,
    "coerce_one_of": False,
}


def schema_grammar(schema: Json) -> str:
    """The grammar of the JSON values that fit a schema."""
    return f'{{"grammars": [{{"json_schema": {styled_schema(schema)}}}]}}'


def styled_schema(schema: Json) -> str:
    """A schema as JSON, with the style that replies are held to."""
    try:
        return json.dumps({**schema, "x-guidance": JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"generate: schema must be plain JSON: {error}") from None


class Grammar:
    """One reply's place in its grammar."""

    def __init__(self, matcher: "LLMatcher", words: int) -> None:
        self._matcher, self._words, self._consumed = matcher, words, 0

    def masks(self, reply: Sequence[int], guesses: Sequence[int]) -> list[NDArray[np.int32]]:
        """The tokens allowed after `reply`, and after each guess for as long as those are allowed.

        No draw can agree with a guess that is not allowed, so those after it need no mask.
        """
        self._matcher.consume_tokens(list(reply[self._consumed :]))
        self._consumed = len(reply)
        masks = [self._mask(self._matcher)]
        if allowed := guesses and self._matcher.validate_tokens(list(guesses)):
            ahead = self._matcher.deep_copy()
            for guess in guesses[:allowed]:
                ahead.consume_token(guess)
                masks.append(self._mask(ahead))
        return masks

    def _mask(self, matcher: "LLMatcher") -> NDArray[np.int32]:
        mask = matcher.compute_bitmask()
        _check(matcher)
        return np.frombuffer(mask, np.int32, self._words)


class Grammars:
    """Compiles grammars over the first `size` ids of a tokenizer. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._indexing = threading.Lock()
        self._index: LLTokenizer | None = None

    def compile(self, grammar: str) -> Grammar:
        """`grammar` is in any form that llguidance takes."""
        from llguidance import LLMatcher, LLParserLimits

        if len(grammar) > MOST_GRAMMAR_CHARACTERS:
            raise InvalidArgumentError(
                f"generate: the schema has {len(grammar):,} characters as a grammar, but the limit "
                f"is {MOST_GRAMMAR_CHARACTERS:,}"
            )
        limits = LLParserLimits(verbose_errors=False)  # Or an error would quote the reply.
        matcher = LLMatcher(self._indexed(), grammar, log_level=0, limits=limits)
        # Some faults show only in the first mask, and should come before the request is queued.
        matcher.compute_bitmask()
        _check(matcher)
        return Grammar(matcher, words=(self._size + 31) // 32)

    def _indexed(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._indexing:
            if self._index is None:
                vocabulary = _Vocabulary(self._tokenizer, self._size)
                self._index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)
            return self._index


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        reason = matcher.get_error().removesuffix("<non-verbose/>").strip()
        if reason == "NoExtensionBias":  # llguidance's name for a mask that allows no token.
            reason = "no value fits it. Look for a $ref that leads only back to itself"
        raise InvalidArgumentError(f"generate: the schema cannot be enforced: {reason}")


class _Vocabulary:
    """What llguidance asks of a tokenizer. Its tokens have the very bytes that replies get."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.ends = sorted(token for token in tokenizer.stop_ids if token < size)
        if not self.ends:
            raise UnsupportedError("generate: a schema needs an end token, and this model has none")
        self.eos_token_id = self.ends[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        special = {*tokenizer.control_ids, *tokenizer.unused_ids, *self.ends}
        self.special_token_ids = sorted(token for token in special if token < size)
        self._plain = {piece: at for at, piece in enumerate(self.tokens) if at not in special}

    def __call__(self, forced: bytes | str) -> list[int]:
        """The tokens for text that the grammar forces: the model's usual ones, if they spell it."""
        text = forced.encode() if isinstance(forced, str) else forced
        for before in "", "\n":  # SentencePiece puts a space before the start of a text.
            ids = self._tokenizer.encode(before + text.decode(errors="replace"))
            if usual := self._tail_that_spells(text, ids):
                return usual
        return self._longest_first(text)

    def _tail_that_spells(self, text: bytes, ids: Sequence[int]) -> list[int] | None:
        start = len(ids)
        while text and start:
            start -= 1
            piece = self._tokenizer.token_bytes(ids[start])
            if piece not in self._plain or not text.endswith(piece):
                return None
            text = text.removesuffix(piece)
        return (
            None if text else [self._plain[self._tokenizer.token_bytes(at)] for at in ids[start:]]
        )

    def _longest_first(self, text: bytes) -> list[int]:
        ids, longest = [], max(map(len, self._plain))
        while text:
            starts = (text[:length] for length in range(longest, 0, -1))
            piece = next((each for each in starts if each in self._plain), None)
            if piece is None:
                raise InvalidArgumentError(f"this model has no token for the byte {text[:1]!r}")
            ids.append(self._plain[piece])
            text = text.removeprefix(piece)
        return ids
