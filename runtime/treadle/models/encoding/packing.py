"""Texts laid end to end. With no padding, a text's result owes nothing to the others."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle import TensorLike, TensorOps


class Tokens(NamedTuple):
    """A text or a pair, as the network takes it."""

    ids: NDArray[np.int32]
    type_ids: NDArray[np.int32]
    """Which text of a pair each token belongs to."""
    unpooled: int = 0
    """How many tokens at the start, those of a prompt, pooling leaves out."""


class Run(NamedTuple):
    """Neighbouring texts of one length, which one call can attend over or pool."""

    texts: int
    length: int
    unpooled: int


class Packed(NamedTuple):
    """The texts of one pass through the network. Each tensor is `[tokens]`."""

    ids: TensorLike
    type_ids: TensorLike
    positions: TensorLike
    runs: tuple[Run, ...]

    def by_run(self, ops: TensorOps, x: TensorLike, *features: int) -> list[TensorLike]:
        """A `[texts, length, *features]` view of `x`, which is `[tokens, width]`, for each run."""
        parts = ops.split(x, [run.texts * run.length for run in self.runs])
        return [
            part.reshape((run.texts, run.length, *features))
            for part, run in zip(parts, self.runs, strict=True)
        ]


def find_runs(texts: Sequence[Tokens], most_texts: int) -> tuple[Run, ...]:
    runs: list[Run] = []
    for (length, unpooled), alike in groupby((len(text.ids), text.unpooled) for text in texts):
        count = len(list(alike))
        sizes = (min(most_texts, count - done) for done in range(0, count, most_texts))
        runs += (Run(size, length, unpooled) for size in sizes)
    return tuple(runs)


def join(ops: TensorOps, parts: Sequence[TensorLike], axis: int = 0) -> TensorLike:
    """As `concat`, but a lone part is not copied."""
    return parts[0] if len(parts) == 1 else ops.concat(parts, axis)


def plan_passes(texts: Sequence[Tokens], pass_tokens: int) -> list[NDArray[np.intp]]:
    """The indices of the texts in each pass of about `pass_tokens`, from the shortest text up."""
    if not texts:
        return []
    lengths = np.array([len(text.ids) for text in texts])
    order = np.argsort(lengths, kind="stable")
    pass_of_text = (np.cumsum(lengths[order]) - 1) // pass_tokens
    return np.split(order, np.flatnonzero(np.diff(pass_of_text)) + 1)
