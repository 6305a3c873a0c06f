"""`sort` and `argsort`, planned from a backend's stable order of 32-bit keys and its gather."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, TypeAlias

from treadle.core.layout import dense, strided
from treadle.engine.planning import BasePlan, Planners, Ref
from treadle.ops import placing
from treadle_interfaces import DataType

SIGN_BIT = -(2**31)

Order: TypeAlias = Callable[[Any, Ref, int], Ref]
"""Takes a plan, a matrix whose values fit int32 or float32, and a mask. Gives int32 positions.

Each row's positions put `rank(value) ^ mask` in rising order, and equal ones stay as they were. A
rank is an int32 in the order of the values, with NaN highest and the two zeros equal.
"""


def _gather(plan: BasePlan, out: Ref, x: Ref, positions: Ref) -> Ref:
    """Along the last axis, into a contiguous `out`."""
    call = placing.take_along_axis.check(x.layout, positions.layout, -1)
    plan.add(call, [x, positions, out])
    return out


def _positions(order: Order, plan: BasePlan, rows: Ref, descending: bool) -> Ref:
    mask = ~0 if descending else 0
    if rows.dtype is DataType.UINT32:
        signed = rows.alias(strided(rows.shape, rows.strides, DataType.INT32))
        return order(plan, signed, mask ^ SIGN_BIT)
    if rows.dtype is not DataType.INT64:
        return order(plan, rows, mask)
    # Order by the low halves, which are unsigned, and then stably by the high halves.
    whole = rows if rows.layout.is_contiguous else plan.copied(rows)
    halves = whole.alias(dense((*rows.shape, 2), DataType.INT32))
    by_low = order(plan, halves[..., 0], mask ^ SIGN_BIT)
    high = _gather(plan, plan.scratch(rows.shape, DataType.INT32), halves[..., 1], by_low)
    by_high = order(plan, high, mask)
    return _gather(plan, plan.scratch(rows.shape, DataType.INT32), by_low, by_high)


def _as_rows(plan: BasePlan, x: Ref, axis: int) -> Ref:
    *leading, length = (x := x.axis_last(axis)).shape
    return plan.reshape(x, prod(leading), length)


def _argsort(
    order: Order, plan: BasePlan, out: Ref, x: Ref, axis: int, descending: bool, stable: bool
) -> None:
    positions = _positions(order, plan, _as_rows(plan, x, axis), descending)
    target = out.axis_last(axis)
    plan.copy(target, plan.reshape(positions, *target.shape))


def _sort(
    order: Order, plan: BasePlan, out: Ref, x: Ref, axis: int, descending: bool, stable: bool
) -> None:
    rows, target = _as_rows(plan, x, axis), out.axis_last(axis)
    positions = _positions(order, plan, rows, descending)
    if target.layout.is_contiguous:
        _gather(plan, target.shaped(*rows.shape), rows, positions)
    else:
        values = _gather(plan, plan.scratch(rows.shape, x.dtype), rows, positions)
        plan.copy(target, values.shaped(*target.shape))


def sorting_planners(order: Order) -> Planners:
    return {"sort": partial(_sort, order), "argsort": partial(_argsort, order)}
