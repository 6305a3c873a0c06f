"""Float products with one lane for each output, which never sum across lanes.

The right operand passes, a slab at a time, through a buffer that fits the first-level cache.
Each output adds its terms in order, in any tile.
"""

from dataclasses import dataclass
from typing import Any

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
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    flipped,
    fma,
    gather,
    load_row,
    load_tile,
    minimum,
    prefetch,
    primitive,
    routine,
    spread,
    spread_pairs,
    stack,
    store,
    store_tile,
    zeros,
)
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

DEPTH = 8192 // (COLUMNS * LANES)
"""Of a slab of 32 KB."""


@dataclass(frozen=True)
class Slabs(Tiling):
    """With `few` rows, one tile holds them all."""

    depth: int
    turned: bool
    """Whether the right operand's columns are contiguous, as a weight's are, and not its rows."""

    @property
    def reads(self) -> int:
        return self.width * self.unit

    @property
    def size(self) -> int:
        return (self.depth + 1) * self.width

    @property
    def square_lines(self) -> int:
        return LANES * LANES // 16

    @property
    def in_place(self) -> bool:
        return self.few and not self.turned


@primitive
def _square(tile: Slabs, b: Pointer, stride: int, columns: Any, count: Any) -> Tile:
    return flipped(load_units(tile, b, LANES, stride, columns, count))


@primitive
def _add_unit(tile: Slabs, sums: Tile, x: Pointer, stride: int, rows: int, values: Tile) -> Tile:
    terms = (spread_pairs if tile.unit == 2 else spread)(x, tile.rows, stride, rows)
    return add_products(tile, terms, values, sums)


@routine
def _turn_slab(
    tile: Slabs, slab: Pointer, b: Pointer, stride: int, terms: int, columns: int, ahead: Pointer
) -> None:
    units = terms // tile.unit
    for left in range(0, tile.width, LANES):
        start = b + minimum(left, columns - 1) * stride  # Spare lanes repeat the last column.
        valid = columns - minimum(left, columns - 1)
        for i in range(0, units, LANES):
            source, target = start + i * tile.unit, slab + (i * tile.width + left)
            if tile.few:
                prefetch(ahead + (i * tile.columns + left) * LANES * tile.unit, tile.square_lines)
            if valid >= LANES and units - i >= LANES:
                store_tile(target, _square(tile, source, stride, None, None), tile.width)
            else:
                store_tile(target, _square(tile, source, stride, valid, units - i), tile.width)
        if terms % tile.unit:
            store(slab + (units * tile.width + left), gather(start + (terms - 1), stride, valid))


@routine
def slab_products(
    chunk: int, split: Split, tile: Slabs, sizes: Sizes, a: Plane, b: Plane, bias: Any, out: Pointer
) -> None:
    slab, reach = stack("float32", tile.size), tile.depth * tile.unit
    for item in part(split, chunk):
        matrix, first, last, left = item_of(sizes, item)
        a_corner, b_corner = corner(a, matrix, 0, 0), corner(b, matrix, 0, left)
        next_strip, columns = b_corner + tile.width * b.column, sizes.columns - left
        for start in range(0, sizes.depth, reach):
            terms, source = minimum(reach, sizes.depth - start), b_corner + start * b.row
            units, ahead = terms // tile.unit, next_strip + start * tile.width
            if tile.turned:
                _turn_slab(tile, slab, source, b.column, terms, columns, ahead)
            elif not tile.in_place:
                for i in range(units):
                    values = load_tile(source + i * b.row, 1, tile.columns, 0, None, columns)
                    store_tile(slab + i * tile.width, values, 0)
            for top in range(first, last, tile.rows):
                x, rows = a_corner + (top * a.row + start), sizes.rows - top
                target = out + ((matrix * sizes.rows + top) * sizes.columns + left)
                sums = zeros("float32", tile.rows, tile.columns)
                if start > 0:
                    sums = load_tile(target, tile.rows, tile.columns, sizes.columns, rows, columns)
                for i in range(units):
                    if tile.turned and not tile.few:
                        prefetch(ahead)
                        ahead += sizes.pace
                    if tile.in_place:
                        values = load_tile(source + i * b.row, 1, tile.columns, 0, None, columns)
                    else:
                        values = load_row(slab + i * tile.width, tile.columns)
                    sums = _add_unit(tile, sums, x + i * tile.unit, a.row, rows, values)
                if terms % tile.unit:
                    odd = spread(x + (terms - 1), tile.rows, a.row, rows)
                    sums = fma(odd, load_row(slab + units * tile.width, tile.columns), sums)
                if bias is not None:  # noqa: SIM102 (Numba prunes only this form.)
                    if start + reach >= sizes.depth:
                        sums += load_tile(bias + left, 1, tile.columns, 0, None, columns)
                store_tile(target, sums, sizes.columns, rows, columns)


def tile_for(rows: int, turned: bool, paired: bool) -> Slabs:
    if rows > (8 if ROOMY and turned else 4):
        shape = ROWS, COLUMNS, DEPTH
    elif turned:  # Short slabs keep fetching and arithmetic overlapped.
        shape = (1, 2, 16) if rows == 1 else (4 if rows <= 4 else 8, 2, 64)
    else:
        shape = 1 if rows == 1 else 4, COLUMNS, DEPTH
    height, columns, depth = shape
    return Slabs(height, columns, 1 + paired, rows <= height != ROWS, depth, turned)


def multiply(plan: Plan, out: Ref, a: Ref, b: Ref, bias: Ref | None, turned: bool) -> Blocks | None:
    """The columns of `b` are contiguous if `turned`, and otherwise its rows are."""
    paired = turned and pairs_up(a, b)
    tile = tile_for(a.shape[-2], turned, paired)
    ready = paired or a.dtype == "float32"
    a = with_adjacent_rows(plan, a) if ready else plan.copied(a, DataType.FLOAT32)
    return plan_product(plan, slab_products, tile, tile.width, b.shape[-1], out, a, b, bias)
