"""How the two kinds of float product cut up their work."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.elementwise import Blocks
from treadle.cpu.kernels.strided import Plane, plane
from treadle.cpu.plan import Plan
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    Tile,
    dot_pairs,
    fma,
    load_pairs,
    load_tile,
    minimum,
    primitive,
    routine,
)
from treadle.engine.planning import Ref

ROOMY = TARGET.registers == 32
ROWS, COLUMNS = 6, 4 if ROOMY else 2
"""The largest tile of sums that leaves registers for its operands."""

_MOST_ROWS = 1024
_MOST_WORK = 1 << 28
"""Multiplications in one item, so that a cancel is soon seen."""


@dataclass(frozen=True)
class Tiling(Static):
    """A tile of sums: `rows` by `columns` registers."""

    rows: int
    columns: int
    unit: int
    """Terms that a lane takes at once: 2 with the bfloat16 dot instruction, and otherwise 1."""
    few: bool
    """Whether there are so few rows that memory sets the pace."""

    @property
    def width(self) -> int:
        return self.columns * LANES


@primitive
def load_units(
    tile: Tiling, start: Pointer, rows: int, stride: int, valid: Any, count: Any
) -> Tile:
    """Like `load_tile`, for one column, with a unit in each lane."""
    if tile.unit == 2:
        return load_pairs(start, rows, stride, valid, count)
    return load_tile(start, rows, 1, stride, valid, count)


@primitive
def add_products(tile: Tiling, a: Tile, b: Tile, sums: Tile) -> Tile:
    return dot_pairs(a, b, sums) if tile.unit == 2 else fma(a, b, sums)


class Sizes(NamedTuple):
    """An item is a block of rows of one matrix, times a strip of columns."""

    rows: int
    columns: int
    depth: int
    block: int
    blocks: int
    span: int
    """The columns at which a tile may start."""
    strip: int
    strips: int
    pace: int
    """Elements of the next strip to prefetch at each step, to have it all as this one ends."""


@routine
def item_of(sizes: Sizes, item: int) -> tuple[int, int, int, int]:
    """Its matrix, its first and end rows, and its first column."""
    block, strip = divmod(item, sizes.strips)
    matrix, block = divmod(block, sizes.blocks)
    first = block * sizes.block
    return matrix, first, minimum(first + sizes.block, sizes.rows), strip * sizes.strip


@routine
def with_rows(sizes: Sizes, rows: int) -> Sizes:
    """For another number of rows, where there is one block."""
    _, columns, depth, _, blocks, span, strip, strips, pace = sizes
    return Sizes(rows, columns, depth, rows, blocks, span, strip, strips, pace)


def pairs_up(a: Ref, b: Ref) -> bool:
    return TARGET.has_bfloat_dot and a.dtype == b.dtype == "bfloat16"


def _matrices(plan: Plan, x: Ref, batch: list[int]) -> Plane:
    *outer, row, column = x.layout.broadcast((*batch, *x.shape[-2:])).strides
    return plane(plan, x, list(zip(batch, outer, strict=True)), row, column)


def most_rows(tile: Tiling, depth: int, width: int) -> int:
    """In one item, whose strip has `width` columns."""
    return max(tile.rows, min(_MOST_ROWS, _MOST_WORK // (depth * width)))


def prefetch_pace(tile: Any, tiles: int, b: Ref) -> int:
    """`Sizes.pace`, where this many tiles of rows meet each strip."""
    return min(ceil_div(tile.reads, tiles), 64 // b.dtype.itemsize)


def item_nanoseconds(rows: int, depth: int, width: int) -> float:
    return 20 + depth * width * (0.1 + rows / 100)


def plan_product(
    plan: Plan,
    kernel: Callable[..., None],
    tile: Any,
    strip: int,
    span: int,
    out: Ref,
    a: Ref,
    b: Ref,
    bias: Ref | None,
    *rest: Any,
) -> Blocks | None:
    """`tile` is a `Tiling` with `reads`: how many elements of `b` one step takes.

    Returns the block that each item fills, unless its columns lie apart.
    """
    *batch, rows, columns = out.shape
    depth, strips = a.shape[-1], ceil_div(span, strip)
    width = strip * ceil_div(columns, span)
    fitting = most_rows(tile, depth, width)
    if prod(batch) * strips < 3 * plan.threads:  # Too few strips to share out evenly.
        fitting = min(fitting, max(8 * tile.rows, ceil_div(rows, plan.threads)))
    tiles = ceil_div(rows, ceil_div(rows, fitting) * tile.rows)
    block, pace = tiles * tile.rows, prefetch_pace(tile, tiles, b)
    sizes = Sizes(rows, columns, depth, block, ceil_div(rows, block), span, strip, strips, pace)
    items = prod(batch) * sizes.blocks * strips
    cost = item_nanoseconds(block, depth, width)
    matrices = _matrices(plan, a, batch), _matrices(plan, b, batch)
    plan.over(kernel, items, cost, tile, sizes, *matrices, bias, out, *rest)
    return Blocks.of(rows, columns, block, strip) if span == columns else None
