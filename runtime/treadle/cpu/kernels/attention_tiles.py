"""Attention's two products for one tile of rows: `q @ k.T`, and `weights @ v`.

Both add up in float32. Where the processor multiplies bfloat16 pairs, and the queries and the cache
are bfloat16, they take two terms at once, and the weights are rounded to bfloat16.
"""

from dataclasses import dataclass
from typing import Any

from treadle.cpu.kernels.cache import Pages
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    Tile,
    dot_pairs,
    fma,
    load_at,
    load_row,
    pointer_to,
    primitive,
    routine,
    spread,
    spread_pairs,
    store,
    where,
    zeros,
    zip_pairs,
)

MOST_ROWS = 6
KEY_COLUMNS = 4 if TARGET.registers == 32 else 2
"""Runs of keys that are scored at once, each in a register."""
MOST_SEGMENT_KEYS = 256
SEGMENT_RUNS = MOST_SEGMENT_KEYS // LANES
SCORES_STRIDE = MOST_SEGMENT_KEYS + (KEY_COLUMNS + 1) * LANES
"""A row of scores has room for a whole result of `score_runs` to be stored at its last key."""

# The bits of a lane that hold each value of a pair.
_FIRST, _SECOND = 0x0000FFFF, 0xFFFF0000


@dataclass(frozen=True)
class TileShape(Static):
    rows: int
    value_columns: int
    """Registers of values at a time, which for small heads is fewer than `KEY_COLUMNS`."""
    unit: int
    """Terms that a lane takes at once: 2 for bfloat16 pairs, and otherwise 1."""


@primitive
def as_operands(shape: TileShape, memory: Pointer) -> Pointer:
    """Float32 memory, to hold queries or weights in the type that the products take."""
    return pointer_to("bfloat16", memory) if shape.unit == 2 else memory


@primitive
def store_query(shape: TileShape, row: Pointer, feature: int, query: Tile, scale: float) -> None:
    """Pairs stay as they are, since scaling would round them again. Their scores are scaled."""
    store(as_operands(shape, row) + feature, query if shape.unit == 2 else query * scale)


@routine
def score_runs(
    shape: TileShape, queries: Pointer, stride: int, cache: Pages, offsets: Pointer, scale: float
) -> Any:
    """The scores of `KEY_COLUMNS` runs, which start at these `offsets` in the cache."""
    q, scores = as_operands(shape, queries), zeros("float32", shape.rows, KEY_COLUMNS)
    whole, apart = cache.dim - cache.dim % shape.unit, shape.unit * stride
    for feature in range(0, whole, shape.unit):
        keys = cache.data + feature * cache.width
        scores = _add_features(scores, shape.unit, q + feature, apart, keys, offsets, cache.width)
    if whole < cache.dim:
        keys = cache.data + whole * cache.width
        scores = _add_features(scores, 1, q + whole, apart, keys, offsets, cache.width)
    return scores * scale if shape.unit == 2 else scores


@primitive
def _add_features(
    scores: Tile, count: int, q: Pointer, stride: int, keys: Pointer, offsets: Pointer, width: int
) -> Any:
    if count == 1:
        return fma(spread(q, scores.rows, stride), load_at(keys, offsets, scores.columns), scores)
    pairs = zip_pairs((keys + offsets[run] for run in range(scores.columns)), width)
    return dot_pairs(spread_pairs(q, scores.rows, stride), pairs, scores)


def _value_pairs(shape: TileShape, values: Pointer, apart: Any) -> Tile:
    return zip_pairs((values + column * LANES for column in range(shape.value_columns)), apart)


@primitive
def add_keys(
    sums: Any, shape: TileShape, weights: Pointer, values: Pointer, dim: int, keys: int
) -> Any:
    """Add the weighted values of `keys` keys. They make whole units, and none is hidden."""
    for key in range(0, keys, shape.unit):
        value = values + Tile.of(dim) * key
        if shape.unit == 2:
            weight = spread_pairs(weights + key, shape.rows, SCORES_STRIDE)
            sums = dot_pairs(weight, _value_pairs(shape, value, dim), sums)
        else:
            weight = spread(weights + key, shape.rows, SCORES_STRIDE)
            sums = fma(weight, load_row(value, shape.value_columns), sums)
    return sums


@primitive
def add_visible_keys(
    sums: Any, shape: TileShape, weights: Pointer, values: Pointer, dim: int, left: int
) -> Any:
    """Like `add_keys` for one unit, where a run has `left` more keys, and some may be hidden.

    A hidden key's weight has its sign set. Its value is left out, since it could be NaN.
    """
    if shape.unit == 1:
        weight = spread(weights, shape.rows, SCORES_STRIDE)
        hidden = weight.bits_as("int32") < 0
        return fma(weight, where(hidden, 0, load_row(values, shape.value_columns)), sums)

    has_second = Tile.of(left) > 1
    weight = spread_pairs(weights, shape.rows, SCORES_STRIDE).bits_as("int32")
    value = _value_pairs(shape, values, where(has_second, dim, 0)).bits_as("int32")
    first = where((weight << 16) >= 0, Tile.of(_FIRST, "int32"), 0)
    second = where((weight >= 0) & has_second, Tile.of(_SECOND, "int32"), 0)
    visible = first | second
    return dot_pairs(weight & visible, value & visible, sums)
