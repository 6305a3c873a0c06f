"""Gathers and scatters. Elements move as plain bits, so one kernel serves each element size."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from treadle.core.layout import merged_axes, replaced
from treadle.cpu.kernels.elementwise import Axis, Blocks, block_of
from treadle.cpu.kernels.strided import Plane, corner, plane
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, fault, part
from treadle.cpu.vector import LANES, Pointer, Static, load, routine, store
from treadle.engine import placing
from treadle.engine.placing import Indexed
from treadle.engine.planning import Ref
from treadle.ops.checks import out_of_range
from treadle_interfaces import Scalar

_BLOCK_AREA = 4096
_SCATTERED_AT_ONCE = 1 << 18
"""The most elements in a block, which is one thread's work and cannot be cancelled."""
_BITS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


@dataclass(frozen=True)
class Direction(Static):
    gathers: bool


class Planes(NamedTuple):
    """An `Indexed`, as the kernel walks it."""

    values: Plane
    indices: Plane
    table: Plane
    step: int
    size: int


class Row(NamedTuple):
    """Where one row of a block starts, in each operand."""

    values: Pointer
    indices: Pointer
    table: Pointer


@routine
def _position(index: int, size: int) -> int:
    """Negative if the index is out of range."""
    if 0 <= index < size:
        return index
    return index + size if index < 0 else -1


@routine
def _move_run(direction: Direction, row: Row, width: int, step: int, size: int) -> Any:
    """For adjacent elements that share one index."""
    index = row.indices[0]
    position = _position(index, size)
    if position < 0:
        return fault(0, index)
    entries = row.table + position * step
    source, target = (entries, row.values) if direction.gathers else (row.values, entries)
    whole = width - width % LANES
    for i in range(0, whole, LANES):
        store(target + i, load(source + i))
    for i in range(whole, width):
        target[i] = source[i]
    return 0


@routine
def _move_each(
    direction: Direction, row: Row, width: int, strides: Any, step: int, size: int
) -> Any:
    value_stride, index_stride, table_stride = strides
    for i in range(width):
        index = row.indices[i * index_stride]
        position = _position(index, size)
        if position < 0:
            return fault(0, index)
        entry = row.table + (i * table_stride + position * step)
        _move_one(direction, row.values + i * value_stride, entry)
    return 0


@routine
def _move_one(direction: Direction, value: Pointer, entry: Pointer) -> None:
    if direction.gathers:
        value[0] = entry[0]
    else:
        entry[0] = value[0]


@routine
def _move_along_row(direction: Direction, row: Row, width: int, size: int) -> Any:
    """For contiguous operands. It goes by fours, for as long as no index is negative."""
    done = 0
    while done + 4 <= width:
        values, indices = row.values + done, row.indices + done
        a, b, c, d = indices[0], indices[1], indices[2], indices[3]
        if not (0 <= a < size and 0 <= b < size and 0 <= c < size and 0 <= d < size):
            break
        _move_one(direction, values, row.table + a)
        _move_one(direction, values + 1, row.table + b)
        _move_one(direction, values + 2, row.table + c)
        _move_one(direction, values + 3, row.table + d)
        done += 4
    rest = Row(row.values + done, row.indices + done, row.table)
    return _move_each(direction, rest, width - done, (1, 1, 0), 1, size)


def move_blocks(chunk: int, split: Split, blocks: Blocks, direction: Direction, at: Planes) -> Any:
    """A block is walked in order, so in a scatter the last of equal indices wins."""
    strides = at.values.column, at.indices.column, at.table.column
    for item in part(split, chunk):
        matrix, top, left, height, width = block_of(blocks, item)
        values = corner(at.values, matrix, top, left)
        indices = corner(at.indices, matrix, top, left)
        table = corner(at.table, matrix, top, left)
        for down in range(height):
            row = Row(
                values + down * at.values.row,
                indices + down * at.indices.row,
                table + down * at.table.row,
            )
            if strides == (1, 0, 1):
                failure = _move_run(direction, row, width, at.step, at.size)
            elif strides == (1, 1, 0) and at.step == 1:
                failure = _move_along_row(direction, row, width, at.size)
            else:
                failure = _move_each(direction, row, width, strides, at.step, at.size)
            if failure:
                return failure
    return 0


_NO_AXIS = Axis(1, (0, 0, 0))


def _merged(shape: tuple[int, ...], strides: list[tuple[int, ...]]) -> list[Axis]:
    return [Axis(*each) for each in merged_axes(shape, strides)]


def _move(plan: Plan, op: str, operands: Indexed, axes: list[Axis], blocks: Blocks) -> None:
    """The last two axes are the blocks'."""
    *outer, down, along = axes
    values, index, table, step, size = operands
    bits = _BITS[values.dtype.itemsize]
    pointers: list[Any] = [values.address(bits), index, table.address(bits)]
    values_plane, index_plane, table_plane = (
        plane(plan, data, [(n, of[at]) for n, of in outer], down.strides[at], along.strides[at])
        for at, data in enumerate(pointers)
    )
    planes = Planes(values_plane, index_plane, table_plane, step, size)
    per_element = 0.2 if along.strides == (1, 0, 1) else 1.0
    plan.over(
        move_blocks,
        blocks.total * prod(axis.size for axis in outer),
        30 + blocks.height * (3 + blocks.width * per_element),
        *(blocks, Direction(gathers=op != "scatter"), planes),
        faults=[lambda value: out_of_range(op, "index", value, -size, size)],
    )


def _gather(plan: Plan, op: str, operands: Indexed) -> None:
    strides = [ref.strides for ref in operands.views]
    axes = _merged(operands.values.shape, strides)
    *_, down, along = axes = [_NO_AXIS] * (2 - len(axes)) + axes
    width = min(along.size, _BLOCK_AREA)
    height = min(down.size, _BLOCK_AREA // width)
    _move(plan, op, operands, axes, Blocks.of(down.size, along.size, height, width))


@lowers("take")
def take(plan: Plan, out: Ref, x: Ref, indices: Ref, axis: int) -> None:
    _gather(plan, "take", placing.taken(out, x, indices, axis))


@lowers("take_along_axis")
def take_along_axis(plan: Plan, out: Ref, x: Ref, indices: Ref, axis: int) -> None:
    _gather(plan, "take_along_axis", placing.taken_along_axis(out, x, indices, axis))


@lowers("scatter")
def scatter(plan: Plan, out: Ref, x: Ref, axis: int, index: Ref, src: Ref | Scalar) -> None:
    """Only elements along `axis` can collide. So a block spans it, or one stage's part of it."""
    plan.copy(out, x)
    if not index.layout.size:
        return
    whole = placing.scattered(plan, out, axis, index, src)
    others = _merged(replaced(index.shape, axis), [replaced(r.strides, axis) for r in whole.views])
    *outer, beside = others or [_NO_AXIS]
    length, is_last = index.shape[axis], prod(index.shape[axis + 1 :]) == 1
    lines = min(beside.size, max(1, _BLOCK_AREA // length) if is_last else 256)
    span = _SCATTERED_AT_ONCE // lines
    for start in range(0, length, span):
        stretch = (slice(None),) * axis + (slice(start, start + span),)
        values, indices, table = (view[stretch] for view in whole.views)
        operands = whole._replace(values=values, indices=indices, table=table)
        along = Axis(values.shape[axis], tuple(view.strides[axis] for view in whole.views))
        if is_last:
            axes, blocks = [beside, along], Blocks.of(beside.size, along.size, lines, along.size)
        else:
            axes, blocks = [along, beside], Blocks.of(along.size, beside.size, along.size, lines)
        _move(plan, "scatter", operands, [*outer, *axes], blocks)
