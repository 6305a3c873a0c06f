"""One kernel that applies any formula over operands of any strides, and the copies built on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np

from treadle.cpu.plan import Plan, Ref, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    gather,
    minimum,
    primitive,
    routine,
    saturated,
    scatter,
)
from treadle.layout import Shape, merged_axes, reshaped
from treadle_interfaces import DataType, Scalar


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


def plane(plan: Plan, ref: Ref, outer: list[tuple[int, int]], row: int, column: int) -> Plane:
    table = [len(outer), *(number for axis in reversed(outer) for number in axis)]
    return Plane(ref, plan.constant(table, "int64"), row, column)


@routine
def corner(plane: Plane, matrix: int, row: int, column: int) -> Any:
    """The address of one element."""
    offset = row * plane.row + column * plane.column
    for axis in range(plane.outer[0]):
        size = plane.outer[1 + 2 * axis]
        offset += matrix % size * plane.outer[2 + 2 * axis]
        matrix //= size
    return plane.data + offset


@primitive
def _evaluate(formula: Callable[..., Tile], planes: Any, corners: Any, *place: int) -> Tile:
    row, column, count = place
    return formula(
        *(
            gather(start + (row * of.row + column * of.column), of.column, count)
            for of, start in zip(planes, corners, strict=False)
            if of is not None
        )
    )


def apply_formula(
    chunk: int, split: Split, blocks: Blocks, formula: Any, out: Plane, a: Plane, b: Any, c: Any
) -> None:
    for item in part(split, chunk):
        matrix, block = divmod(item, blocks.total)
        top, left = block // blocks.across * blocks.height, block % blocks.across * blocks.width
        width = minimum(blocks.width, blocks.columns - left)
        target, first = corner(out, matrix, top, left), corner(a, matrix, top, left)
        corners = (
            first,
            first if b is None else corner(b, matrix, top, left),
            first if c is None else corner(c, matrix, top, left),
        )
        for row in range(minimum(blocks.height, blocks.rows - top)):
            for column in range(0, width, LANES):
                value = _evaluate(formula, (a, b, c), corners, row, column, width - column)
                at: Pointer = target + (row * out.row + column * out.column)
                scatter(at, out.column, saturated(at, value), width - column)


@primitive
def same(x: Tile) -> Tile:
    return x


def _operand(plan: Plan, value: Ref | Scalar, dtype: DataType) -> Ref:
    if isinstance(value, Ref):
        return value
    with np.errstate(over="ignore"):
        return plan.constant(value, "float32" if dtype.is_float else dtype)


def elementwise(
    plan: Plan, formula: Callable[..., Tile], out: Ref, *inputs: Ref | Scalar, cost: float = 0.1
) -> None:
    """Plan `out = formula(*inputs)`, with broadcasting. `cost` is in nanoseconds per element."""
    if not out.layout.size:
        return
    refs = [out, *(_operand(plan, value, out.dtype) for value in inputs)]
    axes = merged_axes(out.shape, [ref.layout.broadcast(out.shape).strides for ref in refs])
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
    width = min(columns, 64 if crossing and rows > 1 else 4096)
    height = min(rows, 4096 // width)
    across = -(-columns // width)
    blocks = Blocks(rows, columns, height, width, across, across * -(-rows // height))
    planes = [
        plane(plan, ref, [(n, of[at]) for n, of in axes], row_strides[at], column_strides[at])
        for at, ref in enumerate(refs)
    ]
    items = blocks.total * prod(size for size, _ in axes)
    nanoseconds = 20 + height * (2 + width * (cost + 0.5 * len(crossing)))
    unused = [None] * (4 - len(planes))
    plan.over(apply_formula, items, nanoseconds, blocks, formula, *planes, *unused)


def copied(plan: Plan, x: Ref, dtype: DataType | None = None) -> Ref:
    copy = plan.scratch(x.shape, dtype or x.dtype)
    elementwise(plan, same, copy, x)
    return copy


def contiguous(plan: Plan, x: Ref, dtype: DataType | None = None) -> Ref:
    return x if x.layout.is_contiguous and dtype in (None, x.dtype) else copied(plan, x, dtype)


def with_adjacent_rows(plan: Plan, x: Ref) -> Ref:
    """`x`, copied if the elements along its last axis are not side by side."""
    return x if x.strides[-1] == 1 or x.shape[-1] < 2 else copied(plan, x)


class Rows(NamedTuple):
    """A matrix whose rows are contiguous."""

    data: Any
    stride: int


@routine
def row_of(rows: Rows, index: int) -> Any:
    return rows.data + index * rows.stride


def as_rows(plan: Plan, x: Ref, dtype: DataType | None = None) -> Rows:
    """`x` with all its axes but the last merged, copied if need be."""
    shape: Shape = prod(x.shape[:-1]), x.shape[-1]
    layout, shared = reshaped(x.layout, shape)
    if shared and (layout.strides[1] == 1 or shape[1] < 2) and dtype in (None, x.dtype):
        return Rows(x, layout.strides[0])
    return Rows(copied(plan, x, dtype), shape[1])


def axis_last(x: Ref, axis: int) -> Ref:
    return x.viewed(x.layout.permuted([*(at for at in range(len(x.shape)) if at != axis), axis]))


@contextmanager
def writing(plan: Plan, out: Ref, dtype: DataType | None = None) -> Iterator[Ref]:
    """A contiguous place for the steps planned inside to write, which then reaches `out`."""
    direct = out.layout.is_contiguous and dtype in (None, out.dtype)
    target = out if direct else plan.scratch(out.shape, dtype or out.dtype)
    yield target
    if not direct:
        elementwise(plan, same, out, target)
