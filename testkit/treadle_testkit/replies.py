"""Make a language model on a mock backend say what a test needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.models import LanguageModel
from treadle_testkit.arrays import Array
from treadle_testkit.backend import MockBackend, StandIn


def script_reply(
    backend: MockBackend | StandIn, llm: LanguageModel, reply: str | Sequence[int]
) -> None:
    """From now on, every request gets this text or these ids, and then the model's end token.

    It takes the place of drawing, so stop strings, `max_tokens` and tool calls work as usual,
    and a schema has no effect. It lasts until the next `script_reply` or `backend.script.clear()`.
    """
    ids = llm.tokenizer.encode(reply) if isinstance(reply, str) else reply
    tokens = np.array([*ids, *sorted(llm.tokenizer.stop_ids)[:1]])

    def draw(positions: Array, **_: Any) -> Array:
        """The engine gives each draw its place in the reply as its position."""
        drawn: Array = tokens[np.minimum(positions, len(tokens) - 1)]
        return drawn

    backend.script.computes("sample", draw)
