"""What a checkpoint says about its tokens, whichever kind of file said it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tokenizers

from treadle import InvalidArgumentError

TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<\uff5cend▁of▁sentence\uff5c>",
)
"""Tokens that end a reply, though many checkpoints name only one of them as their end token."""


@dataclass(frozen=True)
class Vocabulary:
    pipeline: tokenizers.Tokenizer
    """It neither pads nor truncates, and nothing changes it, so threads may share it."""
    named_tokens: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and the like, for chat templates."""
    templates: Mapping[str, str]
    """Chat templates, under the names `default` and `tool_use`."""
    stop_ids: frozenset[int]
    padding_ids: frozenset[int] = frozenset()
    """Tokens such as `[PAD151669]`, which only fill a vocabulary up to the model's rows."""
    truncates_left: bool = False
    has_type_ids: bool = True
    """Whether the model is told which text of a pair each token belongs to."""


def encode_texts(
    pipeline: tokenizers.Tokenizer, texts: Sequence[str], *, add_special_tokens: bool = False
) -> list[list[int]]:
    """Even one text goes as a batch, since the library's `encode` holds the GIL."""
    for text in texts:
        _check_text(text)
    encodings = pipeline.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)
    return [encoding.ids for encoding in encodings]


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InvalidArgumentError(f"a text must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"the text holds the lone surrogate {text[error.start]!r}, which UTF-8 cannot encode. "
            "Remove it, or decode the text with its right encoding"
        ) from None
