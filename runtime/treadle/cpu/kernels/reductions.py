"""Sums, maxima and their positions. Each result is one thread's work, in one fixed order."""

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from treadle.core.layout import merged_axes
from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.strided import (
    Plane,
    Rows,
    as_rows,
    contiguous,
    corner,
    plane,
    row_of,
)
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    Tile,
    first_lanes,
    flipped,
    gather,
    how_many,
    largest,
    load,
    load_row,
    load_tile,
    lowest_bit,
    maximum,
    minimum,
    primitive,
    routine,
    splat,
    stack,
    store,
    store_tile,
    to,
    total,
    true_lanes,
    where,
    zeros,
)
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

UNROLL = 4
STRETCH = UNROLL * LANES
_COLUMNS_AT_ONCE = 512
_SQUARE = LANES * LANES


@primitive
def widest(x: Tile) -> Tile:
    """In the widest kind, where sums neither overflow nor drift."""
    return x.to("float64" if x.is_float else "int64")


@routine
def row_sum(x: Pointer, n: int) -> Any:
    whole = n - n % STRETCH
    rest = widest(load(x, 0))
    sums = rest + zeros("int32", 1, UNROLL)
    for i in range(0, whole, STRETCH):
        sums += widest(load_row(x + i, UNROLL))
    for i in range(whole, n, LANES):
        rest += widest(load(x + i, n - i))
    return total(sums) + total(rest)


@routine
def row_peak(x: Pointer, n: int) -> Any:
    """The largest of at least one value, and whether any is NaN, which then spoils the former."""
    whole = n - n % STRETCH
    rest = splat(x[0])
    peaks, nans = rest + zeros("int32", 1, UNROLL), 0
    for i in range(0, whole, STRETCH):
        values = load_row(x + i, UNROLL)
        peaks = maximum(peaks, values)
        nans += how_many(values != values)
    for i in range(whole, n, LANES):
        value = where(first_lanes(n - i), load(x + i, n - i), rest)
        rest = maximum(rest, value)
        nans += how_many(value != value)
    return maximum(largest(peaks), largest(rest)), nans > 0


@routine
def position_of_largest(x: Pointer, n: int) -> Any:
    peak, has_nan = row_peak(x, n)
    for i in range(0, n, LANES):
        value = load(x + i, n - i)
        lanes = true_lanes(((value != value) if has_nan else (value == peak)) & first_lanes(n - i))
        if lanes:
            return i + lowest_bit(lanes)
    return 0  # Only if another thread is writing the row.


def sum_rows(chunk: int, split: Split, n: int, x: Rows, divisor: Any, out: Pointer) -> None:
    for row in part(split, chunk):
        if divisor is None:
            out[row] = row_sum(row_of(x, row), n)
        else:
            out[row] = row_sum(row_of(x, row), n) / divisor


def max_rows(chunk: int, split: Split, n: int, x: Rows, out: Pointer) -> None:
    for row in part(split, chunk):
        source = row_of(x, row)
        peak, has_nan = row_peak(source, n)
        out[row] = source[position_of_largest(source, n)] if has_nan else peak + 0  # Not -0.


def argmax_rows(chunk: int, split: Split, n: int, x: Rows, out: Pointer) -> None:
    for row in part(split, chunk):
        out[row] = position_of_largest(row_of(x, row), n)


def first_true_rows(chunk: int, split: Split, n: int, x: Rows, finds: int, out: Pointer) -> None:
    """The largest bool, or if it `finds`, the position. Either is known at the first True."""
    for row in part(split, chunk):
        source, start, out[row] = row_of(x, row), 0, 0
        while start + STRETCH <= n and how_many(load_row(source + start, UNROLL) != 0) == 0:
            start += STRETCH
        for i in range(start, n, LANES):
            lanes = true_lanes(load(source + i, n - i) != 0)
            if lanes:
                out[row] = i + lowest_bit(lanes) if finds else 1
                break


@dataclass(frozen=True)
class Columns(Static):
    """A reduction with one lane for each result, for axes whose elements lie apart."""

    op: str
    wide: str

    @property
    def adds(self) -> bool:
        return self.op in ("sum", "mean")

    @property
    def finds(self) -> bool:
        return self.op == "argmax"


def reduce_columns(
    chunk: int,
    split: Split,
    n: int,
    x: Plane,
    how: Columns,
    columns: int,
    divisor: Any,
    out: Pointer,
) -> None:
    results, places = stack(how.wide, _COLUMNS_AT_ONCE), stack("int64", _COLUMNS_AT_ONCE)
    across = (columns + _COLUMNS_AT_ONCE - 1) // _COLUMNS_AT_ONCE
    for item in part(split, chunk):
        matrix, left = item // across, item % across * _COLUMNS_AT_ONCE
        source, width = corner(x, matrix, 0, left), minimum(_COLUMNS_AT_ONCE, columns - left)
        for i in range(0, width, LANES):
            store(results + i, gather(source + i * x.column, x.column, width - i))
            store(places + i, 0)
        for row in range(1, n):
            for i in range(0, width, LANES):
                value = to(
                    how.wide, gather(source + (row * x.row + i * x.column), x.column, width - i)
                )
                so_far = load(results + i)
                better = ~(value <= so_far) & (so_far == so_far)
                store(results + i, so_far + value if how.adds else where(better, value, so_far))
                if how.finds and how_many(better) > 0:
                    store(places + i, where(better, row, load(places + i)))
        for i in range(0, width, LANES):
            target = out + (matrix * columns + left + i)
            if how.finds:
                store(target, load(places + i), width - i)
            elif divisor is None:
                store(target, load(results + i) + 0, width - i)
            else:
                store(target, load(results + i) / divisor + 0, width - i)


def sum_turned_columns(
    chunk: int, split: Split, n: int, x: Plane, columns: int, divisor: float, out: Pointer
) -> None:
    """Adds in the order of `reduce_columns`, where each column's own elements are adjacent."""
    square, across = stack("float32", _SQUARE), (columns + LANES - 1) // LANES
    for item in part(split, chunk):
        matrix, left = item // across, item % across * LANES
        source, sums = corner(x, matrix, 0, left), zeros("float64")
        for top in range(0, n, LANES):
            values = load_tile(source + top, LANES, 1, x.column, columns - left, n - top)
            store_tile(square, flipped(values), LANES)
            for row in range(LANES):
                sums += widest(load(square + row * LANES))
        store(out + (matrix * columns + left), sums / divisor + 0, columns - left)


def over_rows(plan: Plan, kernel: Any, cost: float, x: Ref, *args: Any) -> None:
    """Plan `kernel(chunk, split, n, rows, *args)`. `cost` is in nanoseconds per element."""
    n = x.shape[-1]
    plan.over(kernel, prod(x.shape[:-1]), 15 + cost * n, n, as_rows(plan, x), *args)


def _reduce(op: str, plan: Plan, out: Ref, x: Ref, axis: int | None, **_: object) -> None:
    # The two kernels add floats in different orders, so there the shape decides, not the strides.
    orderly = op in ("sum", "mean") and x.dtype.is_float
    if axis is None:
        if op != "argmax" and not orderly:
            x = x.permuted(x.layout.memory_order())
        x, axis = contiguous(plan, x).shaped(x.layout.size), 0
    apart = prod(x.shape[axis + 1 :]) > 1 if orderly else x.strides[axis] != 1
    x = x.axis_last(axis)
    *outer, n = x.shape
    divisor = float(n) if op == "mean" else None
    if n and (n < LANES or (outer and apart)):
        *axes, (columns, (step,)) = merged_axes(x.shape[:-1], [x.strides[:-1]]) or [(1, (1,))]
        source = plane(plan, x, [(size, stride) for size, (stride,) in axes], x.strides[-1], step)
        wide = ("float64" if op in ("sum", "mean") else "float32") if x.dtype.is_float else "int64"
        if x.strides[-1] == 1 and n >= LANES:
            items = prod(outer) // columns * ceil_div(columns, LANES)
            plan.over(sum_turned_columns, items, 30 + n, n, source, columns, divisor or 1.0, out)
            return
        items = prod(outer) // columns * ceil_div(columns, _COLUMNS_AT_ONCE)
        cost = 30 + n * (2 + min(columns, _COLUMNS_AT_ONCE) * (0.1 if step == 1 else 0.5))
        plan.over(reduce_columns, items, cost, n, source, Columns(op, wide), columns, divisor, out)
    elif op in ("sum", "mean"):
        over_rows(plan, sum_rows, 0.08, x, divisor, out)
    elif x.dtype is DataType.BOOL:
        over_rows(plan, first_true_rows, 0.02, x, op == "argmax", out)
    else:
        over_rows(plan, max_rows if op == "max" else argmax_rows, 0.06, x, out)


for _op in "sum", "mean", "max", "argmax":
    lowers(_op)(partial(_reduce, _op))
