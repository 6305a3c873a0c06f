"""An encoder's inputs: texts or pairs of texts, between the model's special tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer, models

from treadle import InvalidArgumentError
from treadle.models.text.vocabulary import Vocabulary, encode_texts

Item = str | Sequence[str]
"""A text, or a pair of texts."""
_SLOT = 2**31
"""This id and the next are in no vocabulary. They show where a post-processor puts each text."""


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    type_ids: list[int]
    """For each token, 1 in the second text of a pair if the model is told so, and otherwise 0."""


class InputEncoder:
    """Frames and cuts texts itself, since the library's length limit is shared by all threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        probe = Tokenizer(models.WordLevel({"first": _SLOT, "second": _SLOT + 1}, "first"))
        probe.post_processor = vocabulary.pipeline.post_processor
        self._frames = {1: probe.encode("first"), 2: probe.encode("first", "second")}

    def encode(
        self, items: Sequence[Item], max_length: int, truncate: bool, first: int
    ) -> list[Encoded]:
        if isinstance(items, str):
            raise InvalidArgumentError("items must be a list of texts or pairs, not one str")
        groups = [_texts(item, at) for at, item in enumerate(items, first)]
        texts = [text for group in groups for text in group]
        tokens = iter(encode_texts(self._vocabulary.pipeline, texts))
        parts = [[next(tokens) for _ in group] for group in groups]
        return [
            self._frame(self._fit(each, at, max_length, truncate))
            for at, each in enumerate(parts, first)
        ]

    def _fit(
        self, parts: list[list[int]], at: int, max_length: int, truncate: bool
    ) -> list[list[int]]:
        special = len(self._frames[len(parts)]) - len(parts)
        lengths = [len(part) for part in parts]
        if special + sum(lengths) <= max_length:
            return parts
        if not truncate or max_length < special:
            cure = "Raise the limit" if truncate else "Shorten it, or ask to truncate"
            raise InvalidArgumentError(
                f"input {at} has {special + sum(lengths)} tokens, "
                f"but the model takes at most {max_length}. {cure}"
            )
        kept = zip(parts, _longest_first(lengths, max_length - special), strict=True)
        if self._vocabulary.truncates_left:
            return [part[len(part) - length :] for part, length in kept]
        return [part[:length] for part, length in kept]

    def _frame(self, parts: list[list[int]]) -> Encoded:
        frame = self._frames[len(parts)]
        ids: list[int] = []
        type_ids: list[int] = []
        for token, type_id in zip(frame.ids, frame.type_ids, strict=True):
            run = [token] if token < _SLOT else parts[token - _SLOT]
            ids += run
            type_ids += [type_id if self._vocabulary.has_type_ids else 0] * len(run)
        return Encoded(ids, type_ids)


def _texts(item: object, at: int) -> Sequence[str]:
    if isinstance(item, str):
        return [item]
    if isinstance(item, tuple | list) and len(item) == 2:
        return item
    raise InvalidArgumentError(f"input {at} must be a text or a pair of texts")


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The shorter text of a pair keeps up to half of the room, and the longer takes the rest."""
    if len(lengths) == 1:
        return [room]
    first, second = lengths
    shorter = min(first, second, room // 2)
    return [shorter, room - shorter] if first <= second else [room - shorter, shorter]
