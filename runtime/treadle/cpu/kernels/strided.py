"""Operands as kernels walk them, as matrices or rows, copied where their strides do not suit."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

from treadle.cpu.plan import Plan
from treadle.cpu.vector import (
    LANES,
    Pointer,
    flipped,
    gather,
    load_tile,
    minimum,
    routine,
    saturated,
    store,
    store_tile,
)
from treadle.engine.planning import Ref
from treadle_interfaces import DataType


class Plane(NamedTuple):
    """An operand as matrices. `outer` is the `outer_table` of its further axes."""

    data: Any
    outer: Any
    row: int
    column: int


def outer_table(outer: list[tuple[int, int]]) -> list[int]:
    """A count, then each axis's size and stride, from the innermost."""
    return [len(outer), *(number for axis in reversed(outer) for number in axis)]


def plane(plan: Plan, ref: Ref, outer: list[tuple[int, int]], row: int, column: int) -> Plane:
    return Plane(ref, plan.constant(outer_table(outer), "int64"), row, column)


@routine
def matrix_offset(outer: Pointer, matrix: int) -> int:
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
        matrix_offset(plane.outer, matrix) + row * plane.row + column * plane.column
    )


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
