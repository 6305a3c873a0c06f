"""`sort` as a merge sort of ranks in registers, which is fast because it moves no positions.

A rank gives its value back, except for the sign of a zero and the bits of a NaN. A row that has
those gets them again at the end, in their first order, so the sort is stable.
"""

from math import log2
from typing import Any

from treadle.core.sizes import aligned
from treadle.cpu.kernels.sorting import BY_POSITIONS, HIGHEST_RANK, flipped_if_negative, rank
from treadle.cpu.kernels.strided import Rows, as_rows, row_of, writing
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Own, Plan, Split, mine, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    first_lanes,
    halves,
    how_many,
    load,
    load_row,
    merged_rows,
    minimum,
    primitive,
    routine,
    sorted_row,
    store,
    store_tile,
    where,
)
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

_REGISTERS = 4
_BLOCK = _REGISTERS * LANES
_LONGEST_ROW = 1 << 21
"""A row is one thread's work, and cannot be cancelled."""


@primitive
def _value_of(ranks: Tile, like: Pointer) -> Tile:
    return flipped_if_negative(ranks).bits_as("float32") if "float" in like.kind else ranks


@primitive
def _is_lost(values: Tile) -> Any:
    """Whether each is NaN or -0."""
    if not values.is_float:
        return values != values
    return (values != values) | (values.bits_as("int32") == -(2**31))


@routine
def _merge(runs: Pointer, middle: int, end: int, out: Pointer) -> None:
    """Two sorted runs of whole blocks. The highest block so far waits in registers."""
    highest, left, right = load_row(runs, _REGISTERS), _BLOCK, middle
    for written in range(0, end - _BLOCK, _BLOCK):
        # Arithmetic in place of branches, since the choice cannot be predicted.
        left_is_lower = runs[minimum(left, middle - 1)] <= runs[minimum(right, end - 1)]
        from_left = (left < middle) & (left_is_lower | (right == end))
        both = merged_rows(highest, load_row(runs + where(from_left, left, right), _REGISTERS))
        left, right = left + from_left * _BLOCK, right + (1 - from_left) * _BLOCK
        store_tile(out + written, halves(both, 0), 0)
        highest = halves(both, 1)
    store_tile(out + (end - _BLOCK), highest, 0)


@routine
def _sorted(keys: Pointer, spare: Pointer, n: int) -> Pointer:
    """`n` is a whole number of blocks. The result is in either of the two places."""
    for i in range(0, n, _BLOCK):
        store_tile(keys + i, sorted_row(load_row(keys + i, _REGISTERS)), 0)
    run = _BLOCK
    while run < n:
        for i in range(0, n, 2 * run):
            _merge(keys + i, minimum(run, n - i), minimum(2 * run, n - i), spare + i)
        keys, spare, run = spare, keys, 2 * run
    return keys


@routine
def _restore_zeros_and_nans(source: Pointer, n: int, target: Pointer) -> None:
    zero = nan = 0
    for i in range(n):
        value = source[i]
        if value == 0:
            while zero < n - 1 and target[zero] != 0:
                zero += 1
            target[minimum(zero, n - 1)], zero = value, zero + 1
        elif value != value:
            while nan < n - 1 and target[nan] == target[nan]:
                nan += 1
            target[minimum(nan, n - 1)], nan = value, nan + 1


def merge_sort_rows(
    chunk: int, split: Split, n: int, padded: int, x: Rows, mask: int, room: Own, out: Pointer
) -> None:
    for row in part(split, chunk):
        source, target, keys, lost = row_of(x, row), out + row * n, mine(room), 0
        for i in range(0, padded, LANES):
            values = load(source + i, n - i)
            store(keys + i, where(first_lanes(n - i), rank(values) ^ mask, HIGHEST_RANK))
            lost += how_many(_is_lost(values))
        keys = _sorted(keys, keys + padded, padded)
        for i in range(0, n, LANES):
            store(target + i, _value_of(load(keys + i) ^ mask, target), n - i)
        if lost:
            _restore_zeros_and_nans(source, n, target)


@lowers("sort")
def sort(plan: Plan, out: Ref, x: Ref, axis: int, descending: bool, stable: bool) -> None:
    n = x.shape[axis]
    if n > _LONGEST_ROW or x.dtype in (DataType.INT64, DataType.UINT32):
        BY_POSITIONS["sort"](plan, out, x, axis, descending, stable)
        return
    rows, padded = as_rows(plan, x.axis_last(axis)), aligned(n, _BLOCK)
    room, cost = plan.own_scratch(2 * padded, DataType.INT32), 0.3 * padded * log2(padded)
    with writing(plan, out.axis_last(axis)) as target:
        args = n, padded, rows, ~0 if descending else 0, room, target
        plan.over(merge_sort_rows, x.layout.size // n, cost, *args)
