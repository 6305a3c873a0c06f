"""Float products that run along the weight's rows, as decoding wants.

Each output is summed lane by lane, and then across lanes, in any tile.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.core.layout import Shape
from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.kernels.elementwise import Blocks
from treadle.cpu.kernels.strided import Plane, corner, with_adjacent_rows
from treadle.cpu.kernels.tiling import (
    COLUMNS,
    ROOMY,
    ROWS,
    Sizes,
    Tiling,
    add_products,
    item_of,
    load_units,
    pairs_up,
    plan_product,
)
from treadle.cpu.plan import Own, Plan, Split, mine, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    fma,
    gather,
    lane_sums,
    load_row,
    load_tile,
    maximum,
    minimum,
    prefetch,
    prefetch_rows,
    routine,
    scatter_tile,
    stack,
    store_tile,
    transposed,
    zeros,
)
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

MOST_TILES_ACROSS = 16
PARKED = MOST_TILES_ACROSS * 24 * LANES
_STRETCH_BYTES, _STRIP_BYTES = 24 << 10, 448 << 10
"""What should stay in the first and second levels of cache."""
_PREFETCH_DISTANCE = 2048


@dataclass(frozen=True)
class Dots(Tiling):
    """With `few` rows a tile's columns lie far apart, and each moves on by one from tile to tile,
    because memory delivers a few long streams faster than many short ones."""

    @property
    def step(self) -> int:
        return self.unit * LANES

    @property
    def reads(self) -> int:
        return self.step * (1 if self.few else self.columns)

    @property
    def advance(self) -> int:
        return 1 if self.few else self.columns

    @property
    def stretch(self) -> int:
        return self.unit * aligned(_STRETCH_BYTES // (4 * self.rows), LANES)


@routine
def _line_up(tile: Dots, copy: Pointer, w: Pointer, stride: int, columns: int, whole: int) -> None:
    """Copy a tile's columns, in the order in which it reads them."""
    for i in range(0, whole, tile.step):
        terms = load_units(tile, w + i, tile.columns, stride, columns, None)
        store_tile(copy + i // tile.step * tile.width, terms, LANES)


@routine
def dot_products(
    chunk: int,
    split: Split,
    tile: Dots,
    sizes: Sizes,
    a: Plane,
    b: Plane,
    bias: Any,
    out: Pointer,
    lead: int,
    copies: Any,
) -> None:
    """A stretch of a tile's rows stays in the first-level cache while a strip of `b` goes by.

    Prefetching starts `lead` elements into the strip. With `copies`, each thread first lines the
    strip up there, and then takes the rows whole while it fetches the next tile's.
    """
    parked, whole = stack("float32", PARKED), sizes.depth - sizes.depth % tile.step
    gap = sizes.span if tile.few else 1
    apart, stretch = gap * b.column, tile.stretch if copies is None else sizes.depth
    for item in part(split, chunk):
        matrix, first, last, start = item_of(sizes, item)
        a_corner, b_corner = corner(a, matrix, 0, 0), corner(b, matrix, 0, 0)
        end = minimum(start + sizes.strip, sizes.span)
        ahead = b_corner + (start * b.column + lead)
        if copies is not None:
            for left in range(start, end, tile.columns):
                copy = mine(copies) + (left - start) * whole // tile.unit
                _line_up(tile, copy, b_corner + left * b.column, apart, end - left, whole)
        for top in range(first, last, tile.rows):
            x, rows = a_corner + top * a.row, sizes.rows - top
            for near in range(0, maximum(whole, 1), stretch):
                far = minimum(near + stretch, whole)
                for left in range(start, end, tile.advance):
                    w = b_corner + left * b.column
                    place = parked + (left - start) // tile.advance * tile.rows * tile.width
                    columns = minimum(tile.columns, (sizes.columns - left + gap - 1) // gap)
                    sums = zeros("float32", tile.rows, tile.columns)
                    if near > 0:
                        sums = load_tile(place, tile.rows, tile.columns, tile.width)
                    if copies is not None:
                        copy = mine(copies) + (left - start) * whole // tile.unit
                        soon = x + (tile.rows + (left - start) // tile.columns % tile.rows) * a.row
                    for i in range(near, far, tile.step):
                        if tile.few:
                            prefetch_rows(ahead, tile.columns, apart)
                        else:
                            prefetch(ahead)
                        ahead += sizes.pace
                        if copies is None:
                            terms = load_units(tile, w + i, tile.columns, apart, columns, None)
                            weights = transposed(terms)
                        else:
                            weights = load_row(copy, tile.columns)
                            copy += tile.width
                            prefetch(soon + i)
                        values = load_units(tile, x + i, tile.rows, a.row, rows, None)
                        sums = add_products(tile, values, weights, sums)
                    if far < whole:
                        store_tile(place, sums, tile.width)
                        continue
                    for i in range(whole, sizes.depth, LANES):
                        ends = load_tile(w + i, tile.columns, 1, apart, columns, sizes.depth - i)
                        values = load_tile(x + i, tile.rows, 1, a.row, rows, sizes.depth - i)
                        sums = fma(values, transposed(ends), sums)
                    results = lane_sums(sums)
                    if bias is not None:
                        results += gather(bias + left, gap, columns)
                    target = out + ((matrix * sizes.rows + top) * sizes.columns + left)
                    scatter_tile(target, results, sizes.columns, gap, rows, columns)


def scratch_rows(plan: Plan, shape: Shape, dtype: DataType) -> Ref:
    """Room for rows that start on cache lines and do not compete for the same sets."""
    (*outer, length), line = shape, 64 // dtype.itemsize
    return plan.scratch((*outer, aligned(length, line) | line), dtype)[..., :length]


def _aligned_rows(plan: Plan, x: Ref, dtype: DataType, reused: bool) -> Ref:
    """If `reused`, its rows lie as `scratch_rows` do."""
    line = 64 // dtype.itemsize
    crowded = x.strides[-2] % line or x.strides[-2] % (64 * line) == 0
    if x.dtype is dtype and not (reused and x.shape[-2] > 1 and crowded):
        return with_adjacent_rows(plan, x)
    copy = scratch_rows(plan, x.shape, dtype) if reused else plan.scratch(x.shape, dtype)
    plan.copy(copy, x)
    return copy


class Schedule(NamedTuple):
    """How some rows meet `b`. See `Sizes` and `dot_products`."""

    tile: Dots
    strip: int
    span: int
    lead: int
    copies: Own | None


def schedule(plan: Plan, rows: int, b: Ref, paired: bool) -> Schedule:
    depth, columns = b.shape[-2:]
    if rows <= 4:
        shape = (1, 4) if rows == 1 else (4, COLUMNS)
    else:
        shape = (8, 3) if ROOMY and rows in (7, 8, 13, 14, 15, 16) else (ROWS, COLUMNS)
    tile = Dots(*shape, 1 + paired, few=rows <= 16)
    fitting = _STRIP_BYTES // (tile.columns * depth * b.dtype.itemsize)
    across = 1 if rows <= 4 else max(1, min(fitting, MOST_TILES_ACROSS // (1 + tile.few)))
    strip = across * tile.advance
    span = ceil_div(columns, tile.columns) if tile.few else columns
    lead = _PREFETCH_DISTANCE // b.dtype.itemsize if rows <= 4 else strip * b.strides[-1]
    # A narrower weight would grow in its copy, which costs more than the order gains.
    is_wide = b.dtype.itemsize * tile.unit == 4
    lined_up = ROOMY and is_wide and rows >= 256 and across >= tile.rows
    copies = plan.own_scratch(strip * depth // tile.unit) if lined_up else None
    return Schedule(tile, strip, span, lead, copies)


def multiply(plan: Plan, out: Ref, a: Ref, b: Ref, bias: Ref | None) -> Blocks | None:
    """The columns of `b` are contiguous."""
    columns, paired = b.shape[-1], pairs_up(a, b)
    tile, strip, span, lead, copies = schedule(plan, a.shape[-2], b, paired)
    a = _aligned_rows(plan, a, a.dtype if paired else DataType.FLOAT32, reused=columns >= 64)
    return plan_product(plan, dot_products, tile, strip, span, out, a, b, bias, lead, copies)
