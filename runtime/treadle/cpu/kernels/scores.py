"""What attention does to one row of scores: cap, bias and mask them, and keep a running softmax."""

from math import inf
from typing import Any, NamedTuple

from treadle.cpu.kernels.cache import Heads
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    exp,
    first_lanes,
    fma,
    gather,
    largest,
    load,
    load_row,
    lowest_bit,
    maximum,
    minimum,
    primitive,
    routine,
    splat,
    store,
    store_tile,
    tanh,
    to,
    total,
    true_lanes,
    where,
    zeros,
)
from treadle.ops.rows import LOWEST

HIDDEN = -0.0
"""The weight of a key that a query may not see. By its sign, even a NaN value is skipped."""
_AT_ONCE = 4
"""Registers to exponentiate side by side. One alone would wait on each step of the last."""


class Mask(NamedTuple):
    rows: Heads
    stride: int


class Bias(NamedTuple):
    rows: Heads
    stride: int
    distances: int
    """If not 0, a row has this many entries, by how far back the key is."""


class Segment(NamedTuple):
    first_key: int
    keys: int
    first_run: int
    """The runs before this one are outside the window of every row of the tile."""
    start: int
    """Where the register of scores begins that holds that run's first key."""


@routine
def cap(scores: Pointer, segment: Segment, softcap: float) -> None:
    inverse = 1 / softcap
    for i in range(segment.start, segment.keys, LANES):
        store(scores + i, tanh(load(scores + i) * inverse) * softcap)


@routine
def hide(scores: Pointer, start: int, end: int) -> None:
    for i in range(start, end, LANES):
        store(scores + i, where(first_lanes(end - i), -inf, load(scores + i)))


@routine
def add_bias(
    scores: Pointer, segment: Segment, causal_keys: int, bias: Bias, terms: Pointer
) -> None:
    """`causal_keys` counts from the segment's first key up to and including the query's own."""
    if bias.distances == 0:
        _add_terms(scores, segment.keys, terms + segment.first_key * bias.stride, bias.stride)
        return
    # The last term serves the keys that are farther back than the table goes.
    visible = minimum(segment.keys, causal_keys)
    far = maximum(minimum(causal_keys - bias.distances, visible), 0)
    _add_terms(scores, far, terms + (bias.distances - 1) * bias.stride, 0)
    # From there on, each key is one nearer than the last.
    distance = causal_keys - 1 - far
    _add_terms(scores + far, visible - far, terms + distance * bias.stride, -bias.stride)


@routine
def _add_terms(scores: Pointer, count: int, terms: Pointer, stride: int) -> None:
    for i in range(0, count, LANES):
        term = gather(terms + i * stride, stride, count - i)
        # A bias of -inf hides its key, even where the score is NaN or inf.
        store(scores + i, where(term == -inf, term, load(scores + i) + term), count - i)


@routine
def apply_mask(scores: Pointer, segment: Segment, mask: Mask, flags: Pointer) -> None:
    for i in range(segment.start, segment.keys, LANES):
        first = flags + (segment.first_key + i) * mask.stride
        allowed = gather(first, mask.stride, segment.keys - i) != 0
        store(scores + i, where(allowed, load(scores + i), -inf))


@routine
def apply_causal_mask(scores: Pointer, segment: Segment, causal_keys: int) -> Any:
    """Hide all but the first `causal_keys`, and return the largest score that is left."""
    maxes = splat(to("float32", LOWEST))
    untouched = maximum(minimum(segment.keys, causal_keys), segment.start) // LANES * LANES
    for i in range(segment.start, untouched, LANES):
        maxes = maximum(maxes, load(scores + i))
    for i in range(untouched, segment.keys, LANES):
        score = where(first_lanes(causal_keys - i), load(scores + i), -inf)
        store(scores + i, score)
        maxes = maximum(maxes, score)
    return largest(maxes)


@routine
def first_hidden(scores: Pointer, start: int, limit: int) -> Any:
    """The index of the first score of -inf from `start` on, or `limit` if that is less."""
    for i in range(start, limit, LANES):
        hidden = true_lanes(load(scores + i) == -inf)
        if hidden:
            return minimum(limit, i + lowest_bit(hidden))
    return limit


@routine
def exponentiate(scores: Pointer, weights: Pointer, segment: Segment, segment_max: float) -> Any:
    """Store each score's weight, and return the sum."""
    sums, step = zeros("float32"), _AT_ONCE * LANES
    rest = segment.keys - (segment.keys - segment.start) % step
    for i in range(segment.start, rest, step):
        sums = _exponentiate_registers(scores + i, weights + i, _AT_ONCE, segment_max, sums)
    for i in range(rest, segment.keys, LANES):
        sums = _exponentiate_registers(scores + i, weights + i, 1, segment_max, sums)
    return total(sums)


@primitive
def _exponentiate_registers(
    scores: Pointer, weights: Pointer, count: int, segment_max: float, sums: Tile
) -> Tile:
    row = load_row(scores, count)
    powers = exp(row - segment_max)
    store_tile(weights, where(row == -inf, HIDDEN, powers), 0)
    for register in powers.grid[0]:
        sums += Tile("float32", [[register]])
    return sums


@routine
def merge_softmax(row_max: Pointer, row_sum: Pointer, new_max: float, new_sum: float) -> Any:
    """Take a segment into a running softmax, and return the factors for the old and the new."""
    merged_max = maximum(row_max[0], new_max)
    old, new = exp(row_max[0] - merged_max), exp(new_max - merged_max)
    row_max[0] = merged_max
    row_sum[0] = fma(row_sum[0], old, new_sum * new)
    return old, new


@routine
def reset_softmax(row_max: Pointer, row_sum: Pointer, output: Pointer, dim: int) -> None:
    """Put a row in the state of having met no keys."""
    row_max[0], row_sum[0] = LOWEST, 0
    for i in range(0, dim, LANES):
        store(output + i, 0.0)


@routine
def normalize(out: Pointer, output: Pointer, row_sum: float, dim: int) -> None:
    """A row that saw no keys gives zeros."""
    scale = 0.0 if row_sum == 0 else 1 / row_sum
    for i in range(0, dim, LANES):
        store(out + i, load(output + i) * scale, dim - i)
