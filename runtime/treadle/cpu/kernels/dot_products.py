"""Float products that read each weight row where it lies, as decoding wants.

Each output is summed lane by lane, and then across lanes, in any tile.
"""

from dataclasses import dataclass
from typing import Any

from treadle.cpu.kernels.strided import Plane, corner, with_adjacent_rows
from treadle.cpu.kernels.tiling import COLUMNS, ROOMY, ROWS, Sizes, item_of, plan_product
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    fma,
    lane_sums,
    load,
    load_tile,
    maximum,
    minimum,
    prefetch,
    prefetch_rows,
    stack,
    store_tile,
    transposed,
    zeros,
)
from treadle.memory import aligned
from treadle.planning import Ref

MOST_TILES_ACROSS = 16
PARKED = MOST_TILES_ACROSS * 24 * LANES
_STRETCH_BYTES, _STRIP_BYTES = 24 << 10, 448 << 10
"""What should stay in the first and second levels of cache."""


@dataclass(frozen=True)
class Dots(Static):
    rows: int
    columns: int
    few: bool
    """Whether memory sets the pace, so that each step must prefetch as much as it reads."""

    @property
    def reads(self) -> int:
        return self.columns * LANES

    @property
    def stretch(self) -> int:
        return aligned(_STRETCH_BYTES // (4 * self.rows), LANES)


def dot_products(
    chunk: int, split: Split, tile: Dots, sizes: Sizes, a: Plane, b: Plane, bias: Any, out: Pointer
) -> None:
    """A stretch of a tile's rows stays in the first-level cache while a strip of `b` goes by."""
    parked, whole = stack("float32", PARKED), sizes.depth - sizes.depth % LANES
    for item in part(split, chunk):
        matrix, first, last, start = item_of(sizes, item)
        a_corner, b_corner = corner(a, matrix, 0, 0), corner(b, matrix, 0, 0)
        end = minimum(start + sizes.strip, sizes.columns)
        ahead = b_corner + end * b.column
        for top in range(first, last, tile.rows):
            x, rows = a_corner + top * a.row, sizes.rows - top
            for near in range(0, maximum(whole, 1), tile.stretch):
                far = minimum(near + tile.stretch, whole)
                for left in range(start, end, tile.columns):
                    w, columns = b_corner + left * b.column, minimum(tile.columns, end - left)
                    place = parked + (left - start) * tile.rows * LANES
                    sums = zeros("float32", tile.rows, tile.columns)
                    if near > 0:
                        sums = load_tile(place, tile.rows, tile.columns, tile.reads)
                    for i in range(near, far, LANES):
                        if tile.few:
                            prefetch_rows(w + (tile.columns * b.column + i), tile.columns, b.column)
                        else:
                            prefetch(ahead)
                            ahead += sizes.pace
                        weights = transposed(load_tile(w + i, tile.columns, 1, b.column, columns))
                        sums = fma(load_tile(x + i, tile.rows, 1, a.row, rows), weights, sums)
                    if far < whole:
                        store_tile(place, sums, tile.reads)
                        continue
                    if whole < sizes.depth:
                        rest = sizes.depth - whole
                        ends = load_tile(w + whole, tile.columns, 1, b.column, columns, rest)
                        values = load_tile(x + whole, tile.rows, 1, a.row, rows, rest)
                        sums = fma(values, transposed(ends), sums)
                    results = lane_sums(sums)
                    if bias is not None:
                        results += load(bias + left, columns)
                    target = out + ((matrix * sizes.rows + top) * sizes.columns + left)
                    store_tile(target, results, sizes.columns, rows, columns)


def _aligned_rows(plan: Plan, x: Ref, reused: bool) -> Ref:
    """Float32. If `reused`, its rows start on cache lines and do not compete for the same sets."""
    *outer, length = x.shape
    awkward = reused and outer[-1] > 1 and (x.strides[-2] % 16 or x.strides[-2] % 1024 == 0)
    if x.dtype == "float32" and not awkward:
        return with_adjacent_rows(plan, x)
    padded = plan.scratch((*outer, aligned(length, 16) | 16 if reused else length))
    copy = padded[..., :length]
    plan.copy(copy, x)
    return copy


def multiply(plan: Plan, out: Ref, a: Ref, b: Ref, bias: Ref | None) -> None:
    """The columns of `b` are contiguous."""
    rows, (depth, columns) = a.shape[-2], b.shape[-2:]
    if rows <= 4:
        tile = Dots(1, 4, True) if rows == 1 else Dots(4, COLUMNS, True)
    elif ROOMY and rows in (7, 8, 13, 14, 15, 16):
        tile = Dots(8, 3, rows <= 8)
    else:
        tile = Dots(ROWS, COLUMNS, rows <= 2 * ROWS)
    fitting = _STRIP_BYTES // (tile.columns * depth * b.dtype.itemsize)
    across = 1 if tile.few else max(1, min(fitting, MOST_TILES_ACROSS))
    a = _aligned_rows(plan, a, reused=columns >= 64)
    plan_product(plan, dot_products, tile, across * tile.columns, out, a, b, bias)
