"""`linear` and `matmul`."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from treadle.cpu.kernels import panel_products
from treadle.cpu.kernels.strided import (
    Plane,
    contiguous,
    corner,
    elementwise,
    plane,
    same,
    with_adjacent_rows,
    writing,
)
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Ref, Split, part
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    HAS_BFLOAT_DOT,
    LANES,
    Pointer,
    Static,
    Tile,
    dot_pairs,
    fma,
    lane_sums,
    load_pairs,
    load_row,
    load_tile,
    maximum,
    minimum,
    prefetch,
    prefetch_rows,
    load,
    primitive,
    spread,
    stack,
    store_tile,
    transposed,
    zeros,
)
from treadle.layout import QuantLayout, indexed, reshaped
from treadle.memory import aligned
from treadle_interfaces import DataType

COLUMNS = 4 if TARGET.registers == 32 else 2
MOST_ROWS = 6
WIDTH = COLUMNS * LANES
DEPTH = 128
PACKED = DEPTH * WIDTH
FEW_ROWS = 16
MOST_STRIPS = 16
PARKED = MOST_STRIPS * 24 * LANES
_EIGHTS = 7, 8, 13, 14, 15, 16
_STRETCH_BYTES, _BLOCK_BYTES = 24 << 10, 448 << 10
"""What should stay in the first and second levels of cache."""
_MOST_WORK = 1 << 28
"""Multiplications in one item, so that a cancel is soon seen."""


@dataclass(frozen=True)
class Shape(Static):
    rows: int
    columns: int
    paired: bool = False
    """Whether each lane takes two bfloat16 values at a time."""
    streams: bool = False
    """Whether the weights come from memory and are used once."""

    @property
    def stride(self) -> int:
        return LANES * (1 + self.paired)


class Sizes(NamedTuple):
    rows: int
    columns: int
    depth: int
    rows_at_once: int
    blocks: int
    width: int
    strips: int
    stretch: int
    pace: int
    """Elements of the next block of `b` to prefetch at each step."""


@primitive
def _add_products(tile: Shape, sums: Tile, *operands: Any) -> Tile:
    x, x_stride, rows, w, w_stride, columns, count = operands
    if tile.paired and count is None:
        weights = transposed(load_pairs(w, tile.columns, w_stride, columns))
        return dot_pairs(load_pairs(x, tile.rows, x_stride, rows), weights, sums)
    weights = transposed(load_tile(w, tile.columns, 1, w_stride, columns, count))
    return fma(load_tile(x, tile.rows, 1, x_stride, rows, count), weights, sums)


def dot_products(
    chunk: int, split: Split, tile: Shape, sizes: Sizes, a: Plane, b: Plane, out: Pointer, bias: Any
) -> None:
    """`a @ b.T`. Each output is summed lane by lane, and then across lanes, in any tile.

    A stretch of a tile's rows stays in the first-level cache while a few strips of `b` go by.
    """
    parked, pitch = stack("float32", PARKED), tile.columns * LANES
    whole = sizes.depth - sizes.depth % tile.stride
    for item in part(split, chunk):
        block, strip = divmod(item, sizes.strips)
        matrix, first = block // sizes.blocks, block % sizes.blocks * sizes.rows_at_once
        start, end = strip * sizes.width, minimum((strip + 1) * sizes.width, sizes.columns)
        a_corner, b_corner = corner(a, matrix, 0, 0), corner(b, matrix, 0, 0)
        ahead = b_corner + end * b.row
        for top in range(first, minimum(first + sizes.rows_at_once, sizes.rows), tile.rows):
            x, rows = a_corner + top * a.row, sizes.rows - top
            for near in range(0, maximum(whole, 1), sizes.stretch):
                far = minimum(near + sizes.stretch, whole)
                for left in range(start, end, tile.columns):
                    w, columns = b_corner + left * b.row, minimum(tile.columns, end - left)
                    place = parked + (left - start) * tile.rows * LANES
                    sums = zeros("float32", tile.rows, tile.columns)
                    if near > 0:
                        sums = load_tile(place, tile.rows, tile.columns, pitch)
                    for i in range(near, far, tile.stride):
                        if tile.streams:
                            prefetch_rows(w + (tile.columns * b.row + i), tile.columns, b.row)
                        else:
                            prefetch(ahead)
                            ahead += sizes.pace
                        sums = _add_products(
                            tile, sums, x + i, a.row, rows, w + i, b.row, columns, None
                        )
                    if far < whole:
                        store_tile(place, sums, pitch)
                        continue
                    for i in range(whole, sizes.depth, LANES):
                        sums = _add_products(
                            tile, sums, x + i, a.row, rows, w + i, b.row, columns, sizes.depth - i
                        )
                    target = out + ((matrix * sizes.rows + top) * sizes.columns + left)
                    results = lane_sums(sums)
                    if bias is not None:
                        results += load(bias + left, columns)
                    store_tile(target, results, sizes.columns, rows, columns)


def outer_products(
    chunk: int, split: Split, tile: Shape, sizes: Sizes, a: Plane, b: Plane, out: Pointer
) -> None:
    """`a @ b`. Many rows go through a slab of `b` that fits the first-level cache."""
    slab = stack("float32", PACKED)
    for item in part(split, chunk):
        block, strip = divmod(item, sizes.strips)
        matrix, first = block // sizes.blocks, block % sizes.blocks * sizes.rows_at_once
        left, columns = strip * WIDTH, sizes.columns - strip * WIDTH
        for start in range(0, sizes.depth, DEPTH):
            depth, source = minimum(DEPTH, sizes.depth - start), corner(b, matrix, start, left)
            for i in range(0 if tile.streams else depth):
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
                    if tile.streams:
                        values = load_tile(source + i * b.row, 1, COLUMNS, 0, None, columns)
                    else:
                        values = load_row(slab + i * WIDTH, COLUMNS)
                    sums = fma(spread(x + i, tile.rows, a.row, rows), values, sums)
                store_tile(target, sums, sizes.columns, rows, columns)


def _matrices(plan: Plan, x: Ref, batch: tuple[int, ...]) -> Plane:
    *outer, row, _ = x.layout.broadcast((*batch, *x.shape[-2:])).strides
    return plane(plan, x, list(zip(batch, outer, strict=True)), row, 1)


def _multiply(plan: Plan, out: Ref, a: Ref, b: Ref, by_rows: bool, bias: Ref | None = None) -> None:
    """Float32 `out = a @ b.T + bias` if `by_rows`, and otherwise `a @ b`. All have two axes or more."""
    *batch, rows, columns = out.shape
    depth = a.shape[-1]
    if not depth:
        elementwise(plan, same, out, bias or 0.0)
        return
    few, wide = rows <= FEW_ROWS, TARGET.registers == 32
    height = (
        1
        if rows == 1
        else 4
        if rows <= 4
        else 8
        if by_rows and wide and rows in _EIGHTS
        else MOST_ROWS
    )
    paired = by_rows and HAS_BFLOAT_DOT and a.dtype == b.dtype == "bfloat16"
    a = _aligned_rows(plan, a, a.dtype if paired else DataType.FLOAT32, by_rows and columns >= 64)
    if by_rows:
        tile = Shape(height, {1: 4, 8: 3}.get(height, COLUMNS), paired, few)
        strips = _BLOCK_BYTES // (tile.columns * depth * b.dtype.itemsize)
        width = tile.columns * (1 if rows <= height else max(1, min(strips, MOST_STRIPS)))
        stretch = depth if rows == 1 else _STRETCH_BYTES // (height * a.dtype.itemsize)
        fitting = max(height, _MOST_WORK // (depth * width))
    else:
        tile, width, stretch = Shape(height, COLUMNS, streams=rows <= height), WIDTH, DEPTH
        fitting = max(
            height, min(_BLOCK_BYTES // (4 * (DEPTH + WIDTH)), _MOST_WORK // (depth * width))
        )
    at_once = -(-rows // (-(-rows // fitting) * height)) * height
    stretch = aligned(-(-depth // -(-depth // stretch)), tile.stride)
    pace = min(-(-tile.columns * tile.stride * height // at_once), 64 // b.dtype.itemsize)
    sizes = Sizes(
        rows,
        columns,
        depth,
        at_once,
        -(-rows // at_once),
        width,
        -(-columns // width),
        stretch,
        pace,
    )
    plan.over(
        dot_products if by_rows else outer_products,
        prod(batch) * sizes.blocks * sizes.strips,
        20 + depth * width * (0.15 + at_once / 70),
        tile,
        sizes,
        _matrices(plan, a, tuple(batch)),
        _matrices(plan, with_adjacent_rows(plan, b), tuple(batch)),
        out,
        *[bias] * by_rows,
    )


def _aligned_rows(plan: Plan, x: Ref, dtype: DataType, reused: bool) -> Ref:
    """If `reused`, its rows start on cache lines and do not compete for the same sets."""
    *outer, length = x.shape
    pitch = x.strides[-2] * dtype.itemsize
    awkward = reused and outer[-1] > 1 and (pitch % 64 or pitch % 4096 == 0)
    if x.dtype == dtype and not awkward:
        return with_adjacent_rows(plan, x)
    padded = (aligned(length * dtype.itemsize) | 64) // dtype.itemsize if reused else length
    copy = _index(plan.scratch((*outer, padded), dtype), ..., slice(length))
    elementwise(plan, same, copy, x)
    return copy


def _flattened(plan: Plan, x: Ref) -> Ref:
    """With all axes but the last merged."""
    shape = prod(x.shape[:-1]), x.shape[-1]
    layout, shared = reshaped(x.layout, shape)
    return x.viewed(layout) if shared else contiguous(plan, x).reshaped(*shape)


@lowers("linear")
def linear(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool) -> None:
    tokens, is_quantized = prod(x.shape[:-1]), isinstance(weight.layout, QuantLayout)
    streams = panel_products.prepare(plan, x, tokens, precise) if is_quantized else None
    bias = bias and contiguous(plan, bias)
    with writing(plan, out.reshaped(tokens, out.shape[-1]), DataType.FLOAT32) as sums:
        if streams is None:
            _multiply(plan, sums, _flattened(plan, x), weight, True, bias)
        else:
            panel_products.product(plan, sums, streams, weight, bias)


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
    with writing(plan, out.reshaped(*batch, rows, columns), DataType.FLOAT32) as sums:
        _multiply(plan, sums, a, _swapped(b) if by_rows else b, by_rows)
