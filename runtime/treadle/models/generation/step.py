"""A step's inputs and results as plain data, which can travel to another process."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.models.generation.capacity import NO_LIMITS, StepLimits
from treadle.models.generation.pages import pages_for
from treadle.models.generation.reply import Logprob
from treadle.models.generation.scheduler import GUESSING_STEP, PROMPT_CHUNK, Share

GRAPH_SIZES = 1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256
"""The decoding steps that get a graph. Those between are padded."""
_LONE_SIZES = 1, 4, 12, GUESSING_STEP
"""Fewer for one sequence and its guesses, since each capture pauses it."""
_PROMPT_SIZES = range(24, 129, 8)
"""A lone prompt's short step is padded to one of these. Eagerly, Python would be a third of it."""
_NARROWEST_TABLE = 32
"""In pages. Each wider block table is four times the one before."""

Integers: TypeAlias = NDArray[np.int64]


class Shape(NamedTuple):
    """The sizes of a step, with any padding."""

    tokens: int
    draws: int
    table_rows: int
    table_width: int

    @property
    def recurs(self) -> bool:
        """Whether it is worth a graph. Other steps with prompts have too many sizes."""
        is_usual_prompt = self.table_rows == 1 and self.tokens in (*_PROMPT_SIZES, PROMPT_CHUNK)
        return is_usual_prompt or self.tokens == self.draws <= GRAPH_SIZES[-1]


class Extras(NamedTuple):
    """What only some requests need, with a row for each draw. None means that none does."""

    seen: Integers | None
    """The ids that the repetition penalty falls on, padded with -1."""
    replied: Integers | None
    """Those that the frequency and presence penalties fall on."""
    penalties: NDArray[np.float32]
    """Repetition, frequency and presence."""
    allowed: NDArray[np.int32] | None
    alternatives: int | None
    """How many come with each log probability."""


class Step(NamedTuple):
    shape: Shape
    integers: Integers
    """In one array, since each upload takes time. `unpack` gives the parts."""
    reals: NDArray[np.float32]
    """For each draw: temperature, top_p and min_p."""
    extras: Extras | None


class Draws(NamedTuple):
    """A step's results, in the order of its shares. Any padding comes last."""

    tokens: list[int]
    logprobs: list[Logprob] | None = None


def unpack(integers: Any, shape: Shape) -> tuple[Any, Any, Any]:
    """Views of the parts of a step's `integers`, as an array or a tensor.

    - `[4, tokens]`: ids, sequences, positions and lengths, as in `Batch`.
    - `[4, draws]`: the token that each follows, its seed, its place in the reply, and top_k.
    - The block table.
    """
    first, second = 4 * shape.tokens, 4 * (shape.tokens + shape.draws)
    return (
        integers[:first].reshape((4, shape.tokens)),
        integers[first:second].reshape((4, shape.draws)),
        integers[second:].reshape((shape.table_rows, shape.table_width)),
    )


def pack(shares: Sequence[Share], limits: StepLimits = NO_LIMITS) -> Step:
    """It computes the grammars' masks, so call it off the event loop."""
    tokens: list[tuple[int, ...]] = []
    draws: list[tuple[int, ...]] = []
    reals: list[tuple[float, ...]] = []
    for row, (generation, start, end, guesses, _) in enumerate(shares):
        options, length = generation.options, len(generation.tokens)
        ids = enumerate([*generation.tokens[start:end], *guesses], start)
        tokens += [(token, row, position, length) for position, token in ids]
        last, place = len(tokens) - len(guesses) - 1, length - generation.prompt_length
        for at in range(len(guesses) + 1):
            draws.append((last + at, options.seed, place + at, options.top_k))
            reals.append((options.temperature, options.top_p, options.min_p))

    shape = _padded_shape(shares, len(tokens), len(draws), limits)
    tokens += [(0, -1, 0, 1)] * (shape.tokens - len(tokens))
    draws += [(0, 0, 0, 0)] * (shape.draws - len(draws))
    reals += [(0, 1, 0)] * (shape.draws - len(reals))
    columns = [
        value for rows in (tokens, draws) for column in zip(*rows, strict=True) for value in column
    ]
    integers = np.zeros(len(columns) + shape.table_rows * shape.table_width, np.int64)
    integers[: len(columns)] = columns
    for row, share in enumerate(shares):
        first, pages = len(columns) + row * shape.table_width, share.pages[: shape.table_width]
        integers[first : first + len(pages)] = pages
    return Step(shape, integers, np.array(reals, np.float32), _extras(shares, shape.draws))


def _padded_shape(shares: Sequence[Share], tokens: int, draws: int, limits: StepLimits) -> Shape:
    pages = pages_for(max([share.end + len(share.guesses) for share in shares]))
    width = _NARROWEST_TABLE
    while width < pages:
        width *= 4
    width = min(width, limits.pages)
    if len(shares) == 1 and GUESSING_STEP < tokens <= _PROMPT_SIZES[-1]:
        return Shape(_PROMPT_SIZES[bisect_left(_PROMPT_SIZES, tokens)], draws, 1, width)
    if tokens > draws or tokens > GRAPH_SIZES[-1]:
        return Shape(tokens, draws, len(shares), width)
    sizes = _LONE_SIZES if len(shares) == 1 else GRAPH_SIZES
    size = min(sizes[bisect_left(sizes, tokens)], limits.draws)
    return Shape(size, size, 1 if len(shares) == 1 else size, width)


def _extras(shares: Sequence[Share], rows: int) -> Extras | None:
    if not any(map(_needs_extras, shares)):
        return None
    seen: dict[int, Sequence[int]] = {}
    replied: dict[int, Sequence[int]] = {}
    masks: dict[int, NDArray[np.int32]] = {}
    penalties = np.tile(np.array([1, 0, 0], np.float32), (rows, 1))
    first = 0
    for generation, _, _, guesses, _ in shares:
        options, reply = generation.options, generation.tokens[generation.prompt_length :]
        for at in range(len(guesses) + 1):
            row = first + at
            penalties[row] = (
                options.repetition_penalty,
                options.frequency_penalty,
                options.presence_penalty,
            )
            if options.repetition_penalty != 1:
                seen[row] = list({*generation.tokens, *guesses[:at]})
            if options.penalizes_reply:
                replied[row] = [*reply, *guesses[:at]]
        if generation.grammar is not None:
            masks.update(enumerate(generation.grammar.masks(reply, guesses), first))
        first += len(guesses) + 1
    asked = [share.generation.options.logprobs for share in shares]
    alternatives = max((count for count in asked if count is not None), default=None)
    allowed = None
    if masks:
        allowed = np.full((rows, len(next(iter(masks.values())))), -1, np.int32)
        allowed[list(masks)] = list(masks.values())
    return Extras(_id_rows(seen, rows), _id_rows(replied, rows), penalties, allowed, alternatives)


def _needs_extras(share: Share) -> bool:
    options = share.generation.options
    is_penalized = options.repetition_penalty != 1 or options.penalizes_reply
    return is_penalized or options.logprobs is not None or share.generation.grammar is not None


def _id_rows(ids: dict[int, Sequence[int]], rows: int) -> Integers | None:
    if not ids:
        return None
    width = 1 << max(map(len, ids.values())).bit_length()  # Each new shape costs a new plan.
    padded = np.full((rows, width), -1, np.int64)
    for row, each in ids.items():
        padded[row, : len(each)] = each
    return padded
