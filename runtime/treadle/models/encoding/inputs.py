"""From what callers give to the tokens that a network takes."""

import reprlib
from collections.abc import Sequence, Sized
from contextlib import suppress
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import InvalidArgumentError, OutOfRangeError
from treadle.models.encoding.packing import Tokens
from treadle.models.encoding.pipeline import Pipeline
from treadle.models.text import Tokenizer

Input: TypeAlias = str | Sequence[str] | Sequence[int] | NDArray[np.integer] | Tokens
"""A text, a pair of texts, token ids, or what `Encoder.tokenize` gave."""


class InputReader:
    """Making one blocks, and so does `read`."""

    def __init__(self, pipeline: Pipeline) -> None:
        folder, settings = pipeline.transformer, pipeline.transformer_file
        self._network, self._model_file = pipeline.network, pipeline.model_file
        self._pools_prompt = pipeline.pooling.include_prompt
        self._tokenizer = Tokenizer.read(folder, lower_case=settings.do_lower_case)
        self._max_length = pipeline.max_length

    def choose_prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None or not isinstance(prompt, str):
                raise InvalidArgumentError("Encoder: give either a str as prompt, or a prompt_name")
            return prompt
        prompts = self._model_file.all_prompts
        if name is None:
            name = self._model_file.default_prompt_name
        elif name not in prompts:
            raise InvalidArgumentError(
                f"Encoder: there is no prompt named {name!r:.80}. The model has {sorted(prompts)}"
            )
        return "" if name is None else prompts[name]

    def read(self, items: Sequence[Any], first: int, prompt: str, truncate: bool) -> list[Tokens]:
        """`first` is the place of the first item in its call, for errors."""
        tokens: list[Tokens] = []
        for is_text, alike in groupby(items, _is_text):
            start = first + len(tokens)
            if is_text:
                tokens += self._from_texts(list(alike), start, prompt, truncate)
            else:
                tokens += [self._from_ids(ids, at, truncate) for at, ids in enumerate(alike, start)]
        for at, text in enumerate(tokens, first):
            if len(text.ids) <= text.unpooled:
                raise InvalidArgumentError(f"input {at} has no tokens of its own to pool")
        return tokens

    def _from_texts(
        self, items: list[str | Sequence[str]], first: int, prompt: str, truncate: bool
    ) -> list[Tokens]:
        prompted = [
            prompt + item if isinstance(item, str) else (prompt + item[0], *item[1:])
            for item in items
        ]
        unpooled = self._prompt_length(prompt) if prompt and not self._pools_prompt else 0
        has_types = self._network.token_types > 1
        return [
            Tokens(
                np.array(text.ids, np.int32),
                np.array(text.type_ids, np.int32) if has_types else _one_type(text.ids),
                unpooled,
            )
            for text in self._tokenizer.encode_inputs(prompted, self._max_length, truncate, first)
        ]

    def _prompt_length(self, prompt: str) -> int:
        """With the special token that opens a text, but not the one that closes it."""
        (encoded,) = self._tokenizer.encode_inputs([prompt], self._max_length, truncate=True)
        is_closed = bool(encoded.ids) and not self._tokenizer.decode(encoded.ids[-1:])
        return len(encoded.ids) - is_closed

    def _from_ids(self, item: object, at: int, truncate: bool) -> Tokens:
        ids = _integers(item.ids if isinstance(item, Tokens) else item, at)
        if len(ids) > self._max_length and not truncate:
            raise InvalidArgumentError(
                f"input {at} has {len(ids)} tokens, but the model takes at most "
                f"{self._max_length}. Shorten it, or ask to truncate"
            )
        ids, vocabulary = ids[: self._max_length], self._network.vocabulary
        if (unknown := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise OutOfRangeError(
                f"input {at} has the token id {unknown[0]}, "
                f"but the model's go from 0 to {vocabulary - 1}"
            )
        if isinstance(item, Tokens):
            return Tokens(ids.astype(np.int32), item.type_ids[: len(ids)], item.unpooled)
        return Tokens(ids.astype(np.int32), _one_type(ids))


def _is_text(item: object) -> bool:
    is_pair = isinstance(item, tuple | list) and len(item) > 0 and isinstance(item[0], str)
    return is_pair or isinstance(item, str)


def _integers(item: object, at: int) -> NDArray[np.integer]:
    with suppress(ValueError):  # NumPy's, for lists of unequal lengths.
        ids = np.asarray(item)
        if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size):
            return ids
    raise InvalidArgumentError(
        f"input {at} must be a text, a pair of texts or a list of token ids, "
        f"got {reprlib.repr(item)}"
    )


def _one_type(ids: Sized) -> NDArray[np.int32]:
    return np.zeros(len(ids), np.int32)
