"""Reductions. Each result is one thread's work, in one fixed order.

A minimum is a maximum under another `key`: `reversing` in place of `unchanged`.
"""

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
    pointer_to,
    primitive,
    product,
    routine,
    splat,
    stack,
    store,
    store_tile,
    total,
    true_lanes,
    where,
    zeros,
)
from treadle.engine.axes import with_one_axis
from treadle.engine.planning import Ref
from treadle.ops.reductions import Axes
from treadle_interfaces import DataType

UNROLL = 4
STRETCH = UNROLL * LANES
_COLUMNS_AT_ONCE, _ROWS_AT_ONCE = 1024, 8
_SQUARE = LANES * LANES
_FLAGS = 4 * LANES
"""The bools that fit a register, at four to a word."""
_WORDS_AT_ONCE = _COLUMNS_AT_ONCE // 4
_ACCUMULATING = "sum", "mean", "prod"


@primitive
def widest(x: Tile) -> Tile:
    """In the widest kind, where sums neither overflow nor drift."""
    return x.to("float64" if x.is_float else "int64")


@primitive
def unchanged(x: Any) -> Any:
    return x


@primitive
def reversing(x: Any) -> Any:
    """It reverses the order of values, never overflows, and is its own inverse."""
    return -x if x.is_float else ~x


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
def _row_product(x: Pointer, n: int) -> Any:
    whole = n - n % STRETCH
    rest = widest(load(x, 0)) + 1
    products = rest + zeros("int32", 1, UNROLL)
    for i in range(0, whole, STRETCH):
        products *= widest(load_row(x + i, UNROLL))
    for i in range(whole, n, LANES):
        rest *= where(first_lanes(n - i), widest(load(x + i, n - i)), 1)
    return product(products) * product(rest)


@routine
def _largest_key(x: Pointer, n: int, key: Any) -> Any:
    """Of at least one value, and whether any is NaN, which then spoils the former."""
    whole = n - n % STRETCH
    rest = key(splat(x[0]))
    peaks, nans = rest + zeros("int32", 1, UNROLL), 0
    for i in range(0, whole, STRETCH):
        values = key(load_row(x + i, UNROLL))
        peaks = maximum(peaks, values)
        nans += how_many(values != values)
    for i in range(whole, n, LANES):
        value = where(first_lanes(n - i), key(load(x + i, n - i)), rest)
        rest = maximum(rest, value)
        nans += how_many(value != value)
    return maximum(largest(peaks), largest(rest)), nans > 0


@routine
def _position_of_largest_key(x: Pointer, n: int, key: Any) -> Any:
    peak, has_nan = _largest_key(x, n, key)
    start = 0
    while start + STRETCH <= n and not how_many(~(key(load_row(x + start, UNROLL)) < peak)):
        start += STRETCH
    for i in range(start, n, LANES):
        value = key(load(x + i, n - i))
        lanes = true_lanes(((value != value) if has_nan else (value == peak)) & first_lanes(n - i))
        if lanes:
            return i + lowest_bit(lanes)
    return 0  # Only if another thread is writing the row.


@routine
def row_peak(x: Pointer, n: int) -> Any:
    return _largest_key(x, n, unchanged)


@routine
def position_of_largest(x: Pointer, n: int) -> Any:
    return _position_of_largest_key(x, n, unchanged)


def sum_rows(chunk: int, split: Split, n: int, x: Rows, divisor: Any, out: Pointer) -> None:
    for row in part(split, chunk):
        if divisor is None:
            out[row] = row_sum(row_of(x, row), n)
        else:
            out[row] = row_sum(row_of(x, row), n) / divisor


def product_rows(chunk: int, split: Split, n: int, x: Rows, out: Pointer) -> None:
    for row in part(split, chunk):
        out[row] = _row_product(row_of(x, row), n)


def extreme_rows(chunk: int, split: Split, n: int, x: Rows, key: Any, out: Pointer) -> None:
    for row in part(split, chunk):
        source = row_of(x, row)
        peak, has_nan = _largest_key(source, n, key)
        if has_nan:
            out[row] = source[_position_of_largest_key(source, n, key)]
        else:
            out[row] = key(peak) + 0  # Not -0.


def position_rows(chunk: int, split: Split, n: int, x: Rows, key: Any, out: Pointer) -> None:
    for row in part(split, chunk):
        out[row] = _position_of_largest_key(row_of(x, row), n, key)


@routine
def _first_flag(flags: Pointer, n: int, sought: int) -> Any:
    """The position of the first bool that equals `sought`, or `n`."""
    start, four_others = 0, 0 if sought else 0x01010101
    while start + 4 * STRETCH <= n:
        if how_many(load_row(pointer_to("int32", flags + start), UNROLL) != four_others):
            break
        start += 4 * STRETCH
    for i in range(start, n, LANES):
        found = minimum(load(flags + i, n - i), 1) == sought
        lanes = true_lanes(found & first_lanes(n - i))
        if lanes:
            return i + lowest_bit(lanes)
    return n


def flag_rows(
    chunk: int, split: Split, n: int, x: Rows, sought: int, finds: int, out: Pointer
) -> None:
    """The extreme bool, or if it `finds`, the position. Either is known at the first `sought`."""
    for row in part(split, chunk):
        position = _first_flag(row_of(x, row), n, sought)
        if position < n:
            out[row] = position if finds else sought
        else:
            out[row] = 0 if finds else 1 - sought


@routine
def _truths(words: Tile) -> Any:
    """Each word is four bools. A byte's top bit is set if any of its bits was."""
    return ((words & 0x7F7F7F7F) + 0x7F7F7F7F) | words


def flag_columns(
    chunk: int, split: Split, n: int, x: Plane, sought: int, columns: int, out: Pointer
) -> None:
    """The extreme bool of each column, with four columns to a lane. They must fill a register."""
    found, flip = stack("int32", _WORDS_AT_ONCE), 0 if sought else -1
    across = (columns + _COLUMNS_AT_ONCE - 1) // _COLUMNS_AT_ONCE
    last = columns - _FLAGS  # The last register overlaps the one before, so none is partial.
    for item in part(split, chunk):
        matrix, left = item // across, item % across * _COLUMNS_AT_ONCE
        source = corner(x, matrix, 0, 0)
        registers = (minimum(_COLUMNS_AT_ONCE, columns - left) + _FLAGS - 1) // _FLAGS
        for i in range(registers):
            store(found + i * LANES, 0)
        for top in range(0, n, _ROWS_AT_ONCE):
            for i in range(registers):
                column, so_far = minimum(left + i * _FLAGS, last), load(found + i * LANES)
                for row in range(top, minimum(top + _ROWS_AT_ONCE, n)):
                    words = load(pointer_to("int32", source + (row * x.row + column)))
                    so_far |= _truths(words) ^ flip
                store(found + i * LANES, so_far)
        for i in range(registers):
            target = out + (matrix * columns + minimum(left + i * _FLAGS, last))
            store(pointer_to("int32", target), ((load(found + i * LANES) ^ flip) >> 7) & 0x01010101)


@dataclass(frozen=True)
class Reduction(Static):
    op: str
    wide: str
    """The kind in which it keeps results so far."""

    @property
    def accumulates(self) -> bool:
        return self.op in _ACCUMULATING

    @property
    def multiplies(self) -> bool:
        return self.op == "prod"

    @property
    def finds(self) -> bool:
        return self.op in ("argmax", "argmin")

    @property
    def seeks_least(self) -> bool:
        return self.op in ("min", "argmin")


@primitive
def _combined(how: Reduction, so_far: Tile, values: Tile, row: int, places: Pointer) -> Tile:
    """The results with one more row. If it `finds`, `places` keeps the row of each."""
    values = values.to(how.wide)
    if how.accumulates:
        return so_far * values if how.multiplies else so_far + values
    no_better = values >= so_far if how.seeks_least else values <= so_far
    better = ~no_better & (so_far == so_far)  # NaN beats every number, and nothing beats NaN.
    if how.finds:
        store_tile(places, where(better, row, load_row(places, values.columns)), 0)
    return where(better, values, so_far)


def reduce_columns(
    chunk: int,
    split: Split,
    n: int,
    x: Plane,
    how: Reduction,
    columns: int,
    divisor: Any,
    out: Pointer,
) -> None:
    """With one lane for each result, for axes whose elements lie apart."""
    results, places = stack(how.wide, _COLUMNS_AT_ONCE), stack("int64", _COLUMNS_AT_ONCE)
    across = (columns + _COLUMNS_AT_ONCE - 1) // _COLUMNS_AT_ONCE
    for item in part(split, chunk):
        matrix, left = item // across, item % across * _COLUMNS_AT_ONCE
        source, width = corner(x, matrix, 0, left), minimum(_COLUMNS_AT_ONCE, columns - left)
        for i in range(0, width, LANES):
            store(results + i, gather(source + i * x.column, x.column, width - i))
            store(places + i, 0)
        whole = width - width % STRETCH if x.column == 1 else 0
        for top in range(1, n, _ROWS_AT_ONCE):
            rows = range(top, minimum(top + _ROWS_AT_ONCE, n))
            for i in range(0, whole, STRETCH):
                so_far = load_row(results + i, UNROLL)
                for row in rows:
                    values = load_row(source + (row * x.row + i), UNROLL)
                    so_far = _combined(how, so_far, values, row, places + i)
                store_tile(results + i, so_far, 0)
            for i in range(whole, width, LANES):
                rest = load(results + i)
                for row in rows:
                    value = gather(source + (row * x.row + i * x.column), x.column, width - i)
                    rest = _combined(how, rest, value, row, places + i)
                store(results + i, rest)
        for i in range(0, width, LANES):
            target = out + (matrix * columns + left + i)
            if how.finds:
                store(target, load(places + i), width - i)
            elif how.multiplies:
                store(target, load(results + i), width - i)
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


def _by_columns(plan: Plan, how: Reduction, out: Ref, x: Ref, divisor: float | None) -> None:
    *outer, n = x.shape
    *axes, (columns, (step,)) = merged_axes(x.shape[:-1], [x.strides[:-1]]) or [(1, (1,))]
    source = plane(plan, x, [(size, stride) for size, (stride,) in axes], x.strides[-1], step)
    if x.strides[-1] == 1 and n >= LANES and not how.multiplies:
        items = prod(outer) // columns * ceil_div(columns, LANES)
        plan.over(sum_turned_columns, items, 30 + n, n, source, columns, divisor or 1.0, out)
        return
    items = prod(outer) // columns * ceil_div(columns, _COLUMNS_AT_ONCE)
    is_truth_test = x.dtype is DataType.BOOL and how.op in ("max", "min")
    if is_truth_test and step == 1 and columns >= _FLAGS:
        cost = 30 + n * (1 + min(columns, _COLUMNS_AT_ONCE) * 0.02)
        plan.over(flag_columns, items, cost, n, source, not how.seeks_least, columns, out)
        return
    cost = 30 + n * (2 + min(columns, _COLUMNS_AT_ONCE) * (0.1 if step == 1 else 0.5))
    plan.over(reduce_columns, items, cost, n, source, how, columns, divisor, out)


def _by_rows(plan: Plan, how: Reduction, out: Ref, x: Ref, divisor: float | None) -> None:
    if how.multiplies:
        over_rows(plan, product_rows, 0.1, x, out)
    elif how.accumulates:
        over_rows(plan, sum_rows, 0.08, x, divisor, out)
    elif x.dtype is DataType.BOOL:
        over_rows(plan, flag_rows, 0.02, x, not how.seeks_least, how.finds, out)
    else:
        key = reversing if how.seeks_least else unchanged
        over_rows(plan, position_rows if how.finds else extreme_rows, 0.06, x, key, out)


def _wide_kind(op: str, dtype: DataType) -> str:
    if op in _ACCUMULATING:
        return "float64" if dtype.is_float else "int64"
    if dtype.is_float:
        return "float32"
    return "int64" if dtype in (DataType.INT64, DataType.UINT32) else "int32"


def _last_run_reduced(op: str, plan: Plan, x: Ref, axes: tuple[int, ...]) -> tuple[Ref, Axes]:
    """If the axes lie apart, reduce the last adjacent ones, which saves copying `x`."""
    gaps = [at for at in range(1, len(axes)) if axes[at - 1] + 1 < axes[at]]
    # A partial product could overflow float32 where the whole one does not.
    if not gaps or op == "prod" or prod(x.shape[at] for at in axes[gaps[-1] :]) < LANES:
        return x, axes
    first, last = axes[: gaps[-1]], axes[gaps[-1] :]
    dtype = x.dtype
    if op in _ACCUMULATING:
        dtype = DataType.FLOAT32 if dtype.is_float else DataType.INT64
    results = plan.scratch(tuple(n for at, n in enumerate(x.shape) if at not in last), dtype)
    if results.layout.size:
        _reduce(op, plan, results, x, last)
    return results, first


def _reduce(op: str, plan: Plan, out: Ref, x: Ref, axis: Axes, **_: object) -> None:
    if isinstance(axis, tuple):
        x, axis = _last_run_reduced(op, plan, x, axis)
    how = Reduction(op, _wide_kind(op, x.dtype))
    # The two kernels add floats in different orders, so there the shape decides, not the strides.
    orderly = how.accumulates and x.dtype.is_float
    if axis is None:
        if not how.finds and not orderly:
            x = x.permuted(x.layout.memory_order())
        x, axis = contiguous(plan, x).shaped(x.layout.size), 0
    x, axis = with_one_axis(plan, x, axis)
    apart = prod(x.shape[axis + 1 :]) > 1 if orderly else x.strides[axis] != 1
    x = x.axis_last(axis)
    *outer, n = x.shape
    planner = _by_columns if n and (n < LANES or (outer and apart)) else _by_rows
    planner(plan, how, out, x, float(n) if op == "mean" else None)


for _op in *_ACCUMULATING, "max", "min", "argmax", "argmin":
    lowers(_op)(partial(_reduce, _op))
