"""The bytes that each token adds to a text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders

from treadle import InvalidArgumentError
from treadle.models.errors import ModelError

_INTEGERS = int, np.integer
_BYTE_TOKEN = re.compile("<0x([89A-F][0-9A-F])>")
"""SentencePiece's token for a byte that is not a whole character."""


def _byte_letters() -> dict[str, int]:
    """GPT-2's alphabet: a printable byte is its own letter, and the others follow from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    letters = {chr(byte): byte for byte in printable}
    return letters | {chr(0x100 + at): byte for at, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_letters()


def token_id(token: Any) -> int:
    """A Python or NumPy integer, checked."""
    if not isinstance(token, _INTEGERS) or not 0 <= token < 2**32:
        raise InvalidArgumentError(f"{token!r} is not a token id")
    return int(token)


class Pieces:
    """The library decodes to text, which cannot tell half a character from a real U+FFFD."""

    def __init__(self, pipeline: Tokenizer) -> None:
        self._pipeline = pipeline
        self._decoder = pipeline.decoder
        if isinstance(self._decoder, decoders.BPEDecoder | decoders.CTC):
            raise ModelError(
                f"tokenizer.json has a {type(self._decoder).__name__} decoder, which is not "
                "implemented. Use a model with a byte-level, SentencePiece or WordPiece vocabulary"
            )
        self._added = pipeline.get_added_tokens_decoder()
        self._is_byte_level = self._decode("a", "Ġ") == "a "
        self._has_byte_tokens = self._decode("<0x41>") == "A"
        self.controls: Mapping[int, str] = {
            at: token.content for at, token in self._added.items() if token.special
        }
        """The spelling of each control token."""
        self._known: dict[int, bytes] = {}

    def piece(self, token: int, *, first: bool = False) -> bytes:
        """The `first` token of a text loses the space that only marks the start of a word."""
        if first:
            return self._spell(token, first=True)
        if token in self._known:
            return self._known[token]
        piece = self._spell(token, first=False)
        if piece:  # So only the vocabulary's own tokens are kept.
            self._known[token] = piece
        return piece

    def text(self, ids: Sequence[int]) -> str:
        pieces = self.piece(ids[0], first=True) if ids else b"", *map(self.piece, ids[1:])
        return b"".join(pieces).decode(errors="replace")

    def _spell(self, token: int, first: bool) -> bytes:
        added = self._added.get(token)
        spelling = added.content if added else self._pipeline.id_to_token(token)
        if spelling is None:
            return b""  # A model's table of embeddings may be padded past its vocabulary.
        if self._is_byte_level:
            if added or not _BYTE_OF_LETTER.keys() >= set(spelling):
                return spelling.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        text = self._decode(spelling) if first else self._decode("a", spelling).removeprefix("a")
        return text.encode()

    def _decode(self, *spellings: str) -> str:
        return self._decoder.decode(list(spellings)) if self._decoder else " ".join(spellings)
