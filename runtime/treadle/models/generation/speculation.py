"""Guessing a sequence's next tokens from what followed the same n-gram earlier in it."""

from collections.abc import Sequence

_NGRAMS = (2, 3), (3, 3), (4, 3), (6, 11), (12, 15)
"""Lengths to look for, and how many tokens a match of each is trusted for."""


class Guesser:
    """Each miss makes it ask for a longer match, and each hit for a shorter one again."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = _as_text(tokens)
        self._caution = 0
        """How many of the shortest n-grams it passes over."""

    def guess(self, tokens: Sequence[int], most: int) -> Sequence[int]:
        """`tokens` is the whole sequence, which only ever grows."""
        text = self._text = self._text + _as_text(tokens[len(self._text) :])
        start = count = 0
        for length, trusted_for in _NGRAMS[self._caution :]:
            found = text.rfind(text[-length:], 0, len(text) - 1)
            if found < 0:
                break
            start, count = found + length, min(trusted_for, most)
        # A match near the end is a loop, so what follows it comes round again.
        period = len(tokens) - start
        return [tokens[start + at % period] for at in range(count)]

    def learn(self, accepted: int) -> None:
        change = -1 if accepted else 1
        self._caution = min(max(self._caution + change, 0), len(_NGRAMS) - 1)


def _as_text(tokens: Sequence[int]) -> str:
    """With a character for each token, `str.rfind` searches fast and needs no index."""
    return "".join(map(chr, tokens))
