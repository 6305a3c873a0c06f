"""Cumulative sums. Each adds its values one by one, in float64 or int64, whatever the layout."""

from math import prod
from typing import Any, NamedTuple

from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.strided import contiguous
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import LANES, Pointer, load, minimum, primitive, stack, store
from treadle.engine.axes import after_initial
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

_COLUMNS_AT_ONCE = 1024
_ADDED_AT_ONCE = 1 << 20
"""The most elements in an item, which is one thread's work and cannot be cancelled."""


class Matrices(NamedTuple):
    """Contiguous matrices, which are summed down their columns."""

    data: Any
    stride: int


class Carries(NamedTuple):
    """The sums so far, which pass between stages. An axis that takes one stage has none."""

    data: Any
    exist: int


def scan_vectors(
    chunk: int, split: Split, n: int, x: Matrices, out: Matrices, carries: Carries
) -> None:
    """For matrices of one column."""
    for item in part(split, chunk):
        source, target = x.data + item * x.stride, out.data + item * out.stride
        so_far = carries.data[item] if carries.exist else 0
        for i in range(n):
            so_far += source[i]
            target[i] = so_far
        if carries.exist:
            carries.data[item] = so_far


@primitive
def _room_like(pointer: Pointer) -> Pointer:
    return stack(pointer.dtype, _COLUMNS_AT_ONCE)


def scan_columns(
    chunk: int, split: Split, n: int, x: Matrices, out: Matrices, carries: Carries, columns: int
) -> None:
    sums, across = _room_like(carries.data), (columns + _COLUMNS_AT_ONCE - 1) // _COLUMNS_AT_ONCE
    for item in part(split, chunk):
        matrix, left = item // across, item % across * _COLUMNS_AT_ONCE
        width = minimum(_COLUMNS_AT_ONCE, columns - left)
        carried = carries.data + (matrix * columns + left)
        carried_width = width if carries.exist else 0
        for i in range(0, width, LANES):
            store(sums + i, load(carried + i, carried_width - i))
        for row in range(n):
            source = x.data + (matrix * x.stride + row * columns + left)
            target = out.data + (matrix * out.stride + row * columns + left)
            for i in range(0, width, LANES):
                so_far = load(sums + i) + load(source + i, width - i)
                store(sums + i, so_far)
                store(target + i, so_far, width - i)
        for i in range(0, carried_width, LANES):
            store(carried + i, load(sums + i), width - i)


def _carries(plan: Plan, x: Ref, count: int) -> Carries:
    zeros = plan.scratch((count,), DataType.INT64) if count else plan.constant([0] * LANES, "int64")
    if count:
        plan.fill(zeros, 0)  # Zero has the same bits in both kinds.
    return Carries(zeros.address("float64" if x.dtype.is_float else "int64"), count > 0)


@lowers("cumulative_sum")
def cumulative_sum(plan: Plan, out: Ref, x: Ref, axis: int, include_initial: bool) -> None:
    """A long axis takes several stages, each of which carries on from the last."""
    matrices, n, columns = prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])
    x = contiguous(plan, x).shaped(matrices, n, columns)
    out = out.shaped(matrices, out.shape[axis], columns)
    out = after_initial(plan, out, 1, include_initial)

    width = min(columns, _COLUMNS_AT_ONCE)
    span = _ADDED_AT_ONCE // width
    carries = _carries(plan, x, matrices * columns if n > span else 0)
    for start in range(0, n, span):
        rows = min(span, n - start)
        operands = [Matrices(each[:, start:], each.strides[0]) for each in (x, out)]
        if columns == 1:
            plan.over(scan_vectors, matrices, 5 + 0.8 * rows, rows, *operands, carries)
        else:
            items, cost = matrices * ceil_div(columns, width), 10 + rows * (3 + 0.2 * width)
            plan.over(scan_columns, items, cost, rows, *operands, carries, columns)
