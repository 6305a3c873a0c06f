"""`linear` and `matmul`."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from treadle.cpu.kernels import quantized
from treadle.cpu.kernels.elementwise import add
from treadle.cpu.kernels.strided import (
    Plane,
    contiguous,
    copied,
    corner,
    elementwise,
    plane,
    same,
    with_adjacent_rows,
)
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Ref, Split, part
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    fma,
    lane_sums,
    load_row,
    load_tile,
    minimum,
    prefetch_rows,
    spread,
    stack,
    store_tile,
    transposed,
    zeros,
)
from treadle.layout import QuantLayout, indexed, reshaped
from treadle_interfaces import DataType

COLUMNS = 4 if TARGET.registers == 32 else 2
MOST_ROWS = 6
WIDTH = COLUMNS * LANES
DEPTH = 128
PACKED = DEPTH * WIDTH
_BLOCK_BYTES = 384 << 10
"""How much of the left operand should stay in the second-level cache."""


@dataclass(frozen=True)
class Shape(Static):
    rows: int
    columns: int


class Sizes(NamedTuple):
    rows: int
    columns: int
    depth: int
    rows_at_once: int
    blocks: int
    strips: int


def dot_products(
    chunk: int, split: Split, tile: Shape, sizes: Sizes, a: Plane, b: Plane, out: Pointer
) -> None:
    """`a @ b.T`. Each output is summed lane by lane, and then across lanes, in any tile."""
    whole = sizes.depth - sizes.depth % LANES
    for item in part(split, chunk):
        block, strip = divmod(item, sizes.strips)
        matrix, first = block // sizes.blocks, block % sizes.blocks * sizes.rows_at_once
        left = strip * tile.columns
        w, columns = corner(b, matrix, left, 0), minimum(tile.columns, sizes.columns - left)
        start = corner(a, matrix, 0, 0)
        for top in range(first, minimum(first + sizes.rows_at_once, sizes.rows), tile.rows):
            x, rows = start + top * a.row, sizes.rows - top
            sums = zeros("float32", tile.rows, tile.columns)
            for i in range(0, whole, LANES):
                if tile.rows < MOST_ROWS:
                    prefetch_rows(w + (tile.columns * b.row + i), tile.columns, b.row)
                weights = transposed(load_tile(w + i, tile.columns, 1, b.row, columns))
                sums = fma(load_tile(x + i, tile.rows, 1, a.row, rows), weights, sums)
            if whole < sizes.depth:
                rest = sizes.depth - whole
                weights = transposed(load_tile(w + whole, tile.columns, 1, b.row, columns, rest))
                sums = fma(load_tile(x + whole, tile.rows, 1, a.row, rows, rest), weights, sums)
            target = out + ((matrix * sizes.rows + top) * sizes.columns + left)
            store_tile(target, lane_sums(sums), sizes.columns, rows, columns)


def outer_products(
    chunk: int, split: Split, tile: Shape, sizes: Sizes, a: Plane, b: Plane, out: Pointer
) -> None:
    """`a @ b`, through a slab of `b` that fits the first-level cache."""
    slab = stack("float32", PACKED)
    for item in part(split, chunk):
        block, strip = divmod(item, sizes.strips)
        matrix, first = block // sizes.blocks, block % sizes.blocks * sizes.rows_at_once
        left, columns = strip * WIDTH, sizes.columns - strip * WIDTH
        for start in range(0, sizes.depth, DEPTH):
            depth, source = minimum(DEPTH, sizes.depth - start), corner(b, matrix, start, left)
            for i in range(depth):
                store_tile(
                    slab + i * WIDTH, load_tile(source + i * b.row, 1, COLUMNS, 0, None, columns), 0
                )
            origin = corner(a, matrix, 0, start)
            for top in range(first, minimum(first + sizes.rows_at_once, sizes.rows), tile.rows):
                x, rows = origin + top * a.row, sizes.rows - top
                target = out + ((matrix * sizes.rows + top) * sizes.columns + left)
                sums = zeros("float32", tile.rows, COLUMNS)
                if start > 0:
                    sums = load_tile(target, tile.rows, COLUMNS, sizes.columns, rows, columns)
                for i in range(depth):
                    sums = fma(
                        spread(x + i, tile.rows, a.row, rows),
                        load_row(slab + i * WIDTH, COLUMNS),
                        sums,
                    )
                store_tile(target, sums, sizes.columns, rows, columns)


def _matrices(plan: Plan, x: Ref, batch: tuple[int, ...]) -> Plane:
    *outer, row, _ = x.layout.broadcast((*batch, *x.shape[-2:])).strides
    return plane(plan, x, list(zip(batch, outer, strict=True)), row, 1)


def _multiply(plan: Plan, out: Ref, a: Ref, b: Ref, by_rows: bool) -> None:
    """Float32 `out = a @ b.T` if `by_rows`, and otherwise `a @ b`. All have two axes or more."""
    *batch, rows, columns = out.shape
    depth = a.shape[-1]
    if not depth:
        elementwise(plan, same, out, 0.0)
        return
    a = with_adjacent_rows(plan, a) if a.dtype == "float32" else copied(plan, a, DataType.FLOAT32)
    height = 1 if rows == 1 else 4 if rows in (2, 3, 4, 7, 8) else MOST_ROWS
    width = (4 if height == 1 else COLUMNS) if by_rows else WIDTH
    fitting = max(height, _BLOCK_BYTES // (4 * (depth if by_rows else DEPTH + WIDTH)))
    fitting = min(fitting, max(8 * height, (1 << 27) // (depth * width)))  # To notice a cancel.
    at_once = -(-rows // (-(-rows // fitting) * height)) * height
    sizes = Sizes(rows, columns, depth, at_once, -(-rows // at_once), -(-columns // width))
    plan.over(
        dot_products if by_rows else outer_products,
        prod(batch) * sizes.blocks * sizes.strips,
        20 + depth * width * (0.15 + at_once / 70),
        Shape(height, width),
        sizes,
        _matrices(plan, a, tuple(batch)),
        _matrices(plan, with_adjacent_rows(plan, b), tuple(batch)),
        out,
    )


def _flattened(plan: Plan, x: Ref) -> Ref:
    """With all axes but the last merged."""
    shape = prod(x.shape[:-1]), x.shape[-1]
    layout, shared = reshaped(x.layout, shape)
    return x.viewed(layout) if shared else contiguous(plan, x).reshaped(*shape)


def _wide(plan: Plan, out: Ref) -> Ref:
    return out if out.dtype == "float32" else plan.scratch(out.shape)


def _finish(plan: Plan, out: Ref, sums: Ref, bias: Ref | None = None) -> None:
    if bias is not None:
        elementwise(plan, add, out, sums, bias)
    elif sums is not out:
        elementwise(plan, same, out, sums)


@lowers("linear")
def linear(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool) -> None:
    tokens = prod(x.shape[:-1])
    if isinstance(weight.layout, QuantLayout):
        streams = quantized.prepare(plan, x, tokens, precise)
        sums = _wide(plan, out)
        quantized.product(plan, sums, streams, tokens, weight)
    else:
        sums = _wide(plan, out)
        _multiply(plan, sums.reshaped(tokens, out.shape[-1]), _flattened(plan, x), weight, True)
    _finish(plan, out, sums, bias)


def _index(x: Ref, *index: Any) -> Ref:
    return x.viewed(*indexed(x.layout, index))


def _swapped(x: Ref) -> Ref:
    *outer, rows, columns = range(len(x.shape))
    return x.viewed(x.layout.permuted([*outer, columns, rows]))


@lowers("matmul")
def matmul(plan: Plan, out: Ref, a: Ref, b: Ref, transpose_b: bool) -> None:
    batch = out.shape[: len(out.shape) - (len(a.shape) > 1) - (len(b.shape) > 1)]
    a = a if len(a.shape) > 1 else _index(a, None)
    b = _index(b, ..., None) if len(b.shape) == 1 else _swapped(b) if transpose_b else b
    if len(b.shape) == 2:
        a, batch = _flattened(plan, a), ()
    rows, (depth, columns) = a.shape[-2], b.shape[-2:]
    # Dot products need no copy of a transposed `b`, but pay for a sum across lanes per output.
    by_rows = columns < LANES // 2 or (b.strides[-2] == 1 and (rows < 32 or depth >= 512))
    sums = _wide(plan, out)
    _multiply(plan, sums.reshaped(*batch, rows, columns), a, _swapped(b) if by_rows else b, by_rows)
    _finish(plan, out, sums)
