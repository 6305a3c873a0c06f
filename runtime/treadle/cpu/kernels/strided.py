"""Any formula over operands of any strides, and the copies that other ops are built on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from treadle.core.layout import merged_axes
from treadle.core.sizes import ceil_div
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    Tile,
    end_streams,
    flipped,
    gather,
    load_tile,
    minimum,
    primitive,
    routine,
    saturated,
    scatter,
    store,
    store_tile,
    stream_out,
)
from treadle.engine.planning import Ref, in_order_of
from treadle.tensors.host import BEYOND_CACHE
from treadle_interfaces import DataType, Scalar

_BLOCK_SIDE = 64
_BLOCK_AREA = _BLOCK_SIDE**2


class Plane(NamedTuple):
    """An operand as matrices. `outer` lists a count, then each further axis's size and stride."""

    data: Any
    outer: Any
    row: int
    column: int


class Blocks(NamedTuple):
    """How a matrix is cut up."""

    rows: int
    columns: int
    height: int
    width: int
    across: int
    total: int


@dataclass(frozen=True)
class Steps(Static):
    known: tuple[int | None, ...]
    """Each operand's stride along the lanes, where it is 0 or 1, and otherwise None."""
    streams: bool
    """Whether the output goes straight to memory, past the cache."""


def plane(plan: Plan, ref: Ref, outer: list[tuple[int, int]], row: int, column: int) -> Plane:
    table = [len(outer), *(number for axis in reversed(outer) for number in axis)]
    return Plane(ref, plan.constant(table, "int64"), row, column)


@routine
def _matrix_offset(outer: Pointer, matrix: int) -> int:
    offset = 0
    for axis in range(outer[0] - 1):
        matrix, at = divmod(matrix, outer[1 + 2 * axis])
        offset += at * outer[2 + 2 * axis]
    last: int = outer[2 * outer[0]]  # With no axes this is the count, 0.
    return offset + matrix * last


@routine
def corner(plane: Plane, matrix: int, row: int, column: int) -> Any:
    """The address of one element."""
    return plane.data + (
        _matrix_offset(plane.outer, matrix) + row * plane.row + column * plane.column
    )


@routine
def _block(blocks: Blocks, item: int) -> tuple[int, int, int, int, int]:
    """Its matrix, its top left corner and its size."""
    matrix, block = divmod(item, blocks.total)
    down, along = divmod(block, blocks.across)
    top, left = down * blocks.height, along * blocks.width
    height, width = (
        minimum(blocks.height, blocks.rows - top),
        minimum(blocks.width, blocks.columns - left),
    )
    return matrix, top, left, height, width


@primitive
def _evaluate(formula: Any, steps: Steps, planes: Any, starts: Any, *place: int) -> None:
    """One register of the first plane, from the others."""
    row, column, count = place
    places = []
    for known, of, start in zip(steps.known, planes, starts, strict=False):
        step = of.column if known is None else known
        places.append((start + (row * of.row + column * step), step))
    (target, step), *sources = places
    value = formula(*(gather(*source, count) for source in sources))
    if steps.streams and isinstance(count, int):
        stream_out(target, saturated(target, value))
    else:
        scatter(target, step, saturated(target, value), count)


def apply_formula(
    chunk: int,
    split: Split,
    blocks: Blocks,
    formula: Any,
    steps: Steps,
    out: Plane,
    a: Plane,
    b: Plane,
    c: Plane,
) -> None:
    planes = out, a, b, c
    for item in part(split, chunk):
        matrix, top, left, height, width = _block(blocks, item)
        at = matrix, top, left
        starts = corner(out, *at), corner(a, *at), corner(b, *at), corner(c, *at)
        whole = width - width % LANES
        for row in range(height):
            for column in range(0, whole, LANES):
                _evaluate(formula, steps, planes, starts, row, column, LANES)
            if whole < width:
                _evaluate(formula, steps, planes, starts, row, whole, width - whole)
    if steps.streams:
        end_streams()


@routine
def transpose_block(
    source: Pointer,
    source_stride: int,
    target: Pointer,
    target_stride: int,
    height: int,
    width: int,
) -> None:
    """Fill `height` rows of `width` elements from `width` rows of `height`."""
    for left in range(0, width, LANES):
        for top in range(0, height, LANES):
            start, end = (
                source + (left * source_stride + top),
                target + (top * target_stride + left),
            )
            if height - top >= LANES and width - left >= LANES:
                square = flipped(load_tile(start, LANES, 1, source_stride))
                store_tile(end, saturated(end, square), target_stride)
            else:
                for row in range(minimum(LANES, height - top)):
                    values = gather(start + row, source_stride, width - left)
                    store(end + row * target_stride, saturated(end, values), width - left)


def transpose_blocks(chunk: int, split: Split, blocks: Blocks, out: Plane, x: Plane) -> None:
    for item in part(split, chunk):
        matrix, top, left, height, width = _block(blocks, item)
        source, target = corner(x, matrix, top, left), corner(out, matrix, top, left)
        transpose_block(source, x.column, target, out.row, height, width)


@primitive
def same(x: Tile) -> Tile:
    return x


def as_operand(plan: Plan, value: Ref | Scalar, dtype: DataType) -> Ref:
    if isinstance(value, Ref):
        return value
    with np.errstate(over="ignore"):
        return plan.constant(value, "float32" if dtype.is_float else dtype)


def _may_stream(out: Ref, columns: int) -> bool:
    """Whether `out` would leave the cache before it is read, and its registers are aligned."""
    whole_lines = columns == out.layout.size or columns * out.dtype.itemsize % 64 == 0
    lines_up = out.layout.is_contiguous and out.offset % 64 == 0 and whole_lines
    return bool(out.layout.nbytes >= BEYOND_CACHE and lines_up)


def elementwise(
    plan: Plan, formula: Callable[..., Tile], out: Ref, *inputs: Ref | Scalar, cost: float = 0.1
) -> None:
    """Plan `out = formula(*inputs)`, with broadcasting. `cost` is in nanoseconds per element."""
    if not out.layout.size:
        return None
    refs = in_order_of(out, *(as_operand(plan, value, out.dtype) for value in inputs))
    out = refs[0]
    axes = merged_axes(out.shape, [ref.strides for ref in refs])
    unit = 1, (1,) * len(refs)
    # Lanes run along the output's last axis, unless that would leave most of them empty.
    if len(axes) > 1 and axes[-1][0] < 3:
        axes.sort(key=lambda axis: axis[0])
    columns, column_strides = axes.pop() if axes else unit
    # An operand that is strided along the lanes goes block by block, beside its own last axis.
    crossing = [at for at, stride in enumerate(column_strides) if abs(stride) > 1]
    if crossing:
        axes.sort(key=lambda axis: -abs(axis[1][crossing[0]]))
    elif axes and axes[-1][0] * columns < 256:
        axes.sort(key=lambda axis: axis[0])
    rows, row_strides = axes.pop() if axes else unit
    flippable = min(rows, columns) >= LANES and column_strides[0] == 1
    transposed = [at for at in crossing if flippable and row_strides[at] == 1]
    if transposed and formula is not same:  # Turning beats gathering.
        refs[transposed[0]] = plan.copied(refs[transposed[0]])
        return elementwise(plan, formula, *refs, cost=cost)
    width = min(columns, _BLOCK_SIDE if crossing and rows > 1 else _BLOCK_AREA)
    height = min(rows, _BLOCK_SIDE if transposed else _BLOCK_AREA // width)
    across = ceil_div(columns, width)
    blocks = Blocks(rows, columns, height, width, across, across * ceil_div(rows, height))
    planes = [
        plane(plan, ref, [(n, of[at]) for n, of in axes], row_strides[at], column_strides[at])
        for at, ref in enumerate(refs)
    ]
    items = blocks.total * prod(size for size, _ in axes)
    nanoseconds = 20 + height * (2 + width * (cost + 0.5 * len(crossing)))
    if transposed:
        return plan.over(transpose_blocks, items, nanoseconds / 2, blocks, *planes)
    known = tuple(stride if stride in (0, 1) else None for stride in column_strides)
    steps = Steps(known, _may_stream(out, columns) and column_strides[0] == 1 and not crossing)
    unused = [planes[0]] * (4 - len(planes))  # `steps` says how many there really are.
    return plan.over(apply_formula, items, nanoseconds, blocks, formula, steps, *planes, *unused)


def contiguous(plan: Plan, x: Ref, dtype: DataType | None = None) -> Ref:
    return x if x.layout.is_contiguous and dtype in (None, x.dtype) else plan.copied(x, dtype)


def with_adjacent_rows(plan: Plan, x: Ref) -> Ref:
    """`x`, copied if the elements along its last axis are not side by side."""
    return x if x.strides[-1] == 1 or x.shape[-1] < 2 else plan.copied(x)


class Rows(NamedTuple):
    """A matrix whose rows are contiguous."""

    data: Any
    stride: int


@routine
def row_of(rows: Rows, index: int) -> Any:
    return rows.data + index * rows.stride


def flattened(plan: Plan, x: Ref) -> Ref:
    """`x` with all its axes but the last merged, copied if need be."""
    return plan.reshape(x, prod(x.shape[:-1]), x.shape[-1])


def as_rows(plan: Plan, x: Ref, dtype: DataType | None = None) -> Rows:
    converted = x if dtype in (None, x.dtype) else plan.copied(x, dtype)
    matrix = with_adjacent_rows(plan, flattened(plan, converted))
    return Rows(matrix, matrix.strides[0])


@contextmanager
def writing(plan: Plan, out: Ref, dtype: DataType | None = None) -> Iterator[Ref]:
    """A contiguous place for the steps planned inside to write, which then reaches `out`."""
    direct = out.layout.is_contiguous and dtype in (None, out.dtype)
    target = out if direct else plan.scratch(out.shape, dtype or out.dtype)
    yield target
    if not direct:
        plan.copy(out, target)
