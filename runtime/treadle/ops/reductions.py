"""Rules for reductions. Engines get axes counted from the front."""

import math
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from treadle.core.layout import Layout, Shape, dense
from treadle.ops import checks
from treadle.ops.composing import Composer, Value
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, ShapeError, UnsupportedError

Axes: TypeAlias = int | tuple[int, ...] | None
"""What a reduction's engine gets. A tuple is in rising order, and is never one axis or all."""


def reduced_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    return axis if isinstance(axis, tuple) else (axis,)


def values_per_result(shape: Shape, axis: Axes) -> int:
    return math.prod(shape[at] for at in reduced_axes(axis, len(shape)))


def as_one_axis(shape: Shape, axis: Axes) -> tuple[list[int], Shape, int]:
    """How to merge a reduction's axes: permute, then reshape. They become the axis given last."""
    reduced = reduced_axes(axis, len(shape))
    others = [at for at in range(len(shape)) if at not in reduced]
    before = [at for at in others if reduced and at < reduced[-1]]
    after = others[len(before) :]
    merged = (
        *(shape[at] for at in before),
        values_per_result(shape, axis),
        *(shape[at] for at in after),
    )
    return [*before, *reduced, *after], merged, len(before)


def _plainest(axis: Any, x: Layout) -> Axes:
    if axis is None:
        return None
    axes = checks.axes(axis, x.shape)
    if len(axes) == 1:
        return axes[0]
    return None if len(axes) == x.ndim else axes


def reduction(x: Layout, axis: Any, keepdims: Any, dtype: DataType, needs_values: bool) -> Call:
    axis = _plainest(axis, x)
    reduced = reduced_axes(axis, x.ndim)
    if needs_values and not values_per_result(x.shape, axis):
        raise ShapeError(f"there is no value to choose along axis {axis} of shape {x.shape}")
    kept = checks.flag("keepdims", keepdims)
    shape = tuple(
        1 if at in reduced else size for at, size in enumerate(x.shape) if kept or at not in reduced
    )
    return gives(dense(shape, dtype), axis=axis, keepdims=kept)


def _noting_several_axes(op: str, call: Call) -> Call:
    """For the reductions that every engine has. A tuple of axes is an extension of those."""
    if isinstance(call.args["axis"], tuple):
        call.extensions = (f"{op}.axes",)
    return call


def declined(op: str, x: Value) -> UnsupportedError:
    """For a composition that only rephrases an extension, when the plain call has no program."""
    return UnsupportedError(f"{op}: this backend does not support this op on {x.layout}")


def _along_merged_axes(op: Op, ops: Composer, x: Value, axis: Axes, keepdims: bool) -> Value:
    if not isinstance(axis, tuple):
        raise declined(op.name, x)
    order, shape, merged = as_one_axis(x.shape, axis)
    (result,) = op.check(x.layout, axis, keepdims).outputs
    rows = ops.permute(x, order).reshape(shape)
    return ops.apply(op, (rows, merged, False)).reshape(result.shape)


def search(x: Any, axis: Any, keepdims: Any) -> Call:
    """The rule of `argmax` and `argmin`."""
    if isinstance(axis, tuple):
        raise ShapeError(f"axis must be one axis or None, got {axis}")
    return reduction(checks.tensor("x", x), axis, keepdims, DataType.INT64, needs_values=True)


def accumulated(x: Any) -> DataType:
    """The dtype of sums and products of `x`."""
    dtype = checks.tensor("x", x).dtype
    return dtype if dtype.is_float else DataType.INT64


@Op
def sum(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    call = reduction(x, axis, keepdims, accumulated(x), needs_values=False)
    return _noting_several_axes("sum", call)


sum.composed(needs="sum")(partial(_along_merged_axes, sum))


@Op
def prod(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    return reduction(x, axis, keepdims, accumulated(x), needs_values=False)


@Op
def mean(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    call = reduction(checks.floats("x", x), axis, keepdims, x.dtype, needs_values=False)
    return _noting_several_axes("mean", call)


@mean.composed(needs="sum div")
def _composed_mean(ops: Composer, x: Value, axis: Axes, keepdims: bool) -> Value:
    return ops.cast(
        x.dtype, ops.sum(ops.wide(x), axis, keepdims) / values_per_result(x.shape, axis)
    )


@Op
def var(x: Any, axis: Any = None, keepdims: Any = False, correction: Any = 0.0) -> Call:
    call = reduction(checks.floats("x", x), axis, keepdims, x.dtype, needs_values=False)
    call.args["correction"] = checks.number(
        "correction", correction, "zero or more", lambda value: value >= 0
    )
    return call


def degrees_of_freedom(count: int, correction: float) -> float:
    """What `var` divides by. With too few values it is NaN, and so is the result."""
    return count - correction if count > correction else math.nan


@var.composed(needs="mean sum sub mul div")
def _composed_var(ops: Composer, x: Value, axis: Axes, keepdims: bool, correction: float) -> Value:
    wide = ops.wide(x)
    centered = wide - ops.mean(wide, axis, True)
    divisor = degrees_of_freedom(values_per_result(x.shape, axis), correction)
    return ops.cast(x.dtype, ops.sum(centered * centered, axis, keepdims) / divisor)


@Op
def max(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    call = reduction(checks.tensor("x", x), axis, keepdims, x.dtype, needs_values=True)
    return _noting_several_axes("max", call)


max.composed(needs="max")(partial(_along_merged_axes, max))


@Op
def min(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    return reduction(checks.tensor("x", x), axis, keepdims, x.dtype, needs_values=True)


def _reversed(ops: Composer, x: Value) -> Value:
    """It reverses the order of values, never overflows, and is its own inverse."""
    if x.dtype is DataType.BOOL:
        return ops.where(x, False, True)
    if x.dtype.is_float:
        return ops.sub(0, x)
    bounds = np.iinfo(x.dtype.numpy)
    return ops.sub(bounds.min + bounds.max, x)


@min.composed(needs="max sub where")
def _composed_min(ops: Composer, x: Value, axis: Axes, keepdims: bool) -> Value:
    return _reversed(ops, ops.max(_reversed(ops, x), axis, keepdims))


@Op
def argmin(x: Any, axis: Any = -1, keepdims: Any = False) -> Call:
    return search(x, axis, keepdims)


@argmin.composed(needs="argmax sub where")
def _composed_argmin(ops: Composer, x: Value, axis: int | None, keepdims: bool) -> Value:
    return ops.argmax(_reversed(ops, x), axis, keepdims)


@Op
def any(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    return reduction(checks.tensor("x", x), axis, keepdims, DataType.BOOL, needs_values=False)


@any.composed(needs="sum")
def _composed_any(ops: Composer, x: Value, axis: Axes, keepdims: bool) -> Value:
    return ops.cast(DataType.BOOL, ops.sum(ops.cast(DataType.BOOL, x), axis, keepdims))


@Op
def all(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    return reduction(checks.tensor("x", x), axis, keepdims, DataType.BOOL, needs_values=False)


@all.composed(needs="any where")
def _composed_all(ops: Composer, x: Value, axis: Axes, keepdims: bool) -> Value:
    is_zero = _reversed(ops, ops.cast(DataType.BOOL, x))
    return _reversed(ops, ops.any(is_zero, axis, keepdims))
