"""Rules for ops that work along one axis. Engines get an axis counted from the front."""

from typing import Any

from treadle.core.layout import Layout, dense
from treadle.ops import checks
from treadle.ops.composing import BOUNDS, Composer, Value
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, ShapeError

LOWEST = -3.4028234663852886e38
"""Stands for -inf as a running maximum, so that subtracting it from -inf is not NaN."""


@Op
def softmax(x: Any, axis: Any = -1) -> Call:
    checks.floats("x", x)
    return gives(dense(x.shape, x.dtype), axis=checks.axis(axis, x.shape))


@softmax.composed(needs=f"exp sub div sum {BOUNDS}")
def _composed_softmax(ops: Composer, x: Value, axis: int) -> Value:
    # The two floors change only a row that is all -inf, which then gives zeros.
    wide = ops.wide(x)
    weights = ops.exp(wide - ops.at_least(ops.max(wide, axis, True), LOWEST))
    return ops.cast(x.dtype, weights / ops.at_least(ops.sum(weights, axis, True), 1))


def _normalized(x: Any, **parameters: Any) -> Layout:
    checks.floats("x", x, "..., features")
    for name, value in parameters.items():
        checks.shaped(name, checks.floats(name, value), x.shape[-1:], f"x of shape {x.shape}")
    return dense(x.shape, x.dtype)


def _eps(value: Any) -> float:
    return checks.number("eps", value, "zero or more", lambda eps: eps >= 0)


@Op
def layer_norm(x: Any, weight: Any, bias: Any = None, eps: Any = 1e-5) -> Call:
    optional = {} if bias is None else {"bias": bias}
    return gives(_normalized(x, weight=weight, **optional), eps=_eps(eps))


@layer_norm.composed(needs="rms_norm mean add sub")
def _composed_layer_norm(
    ops: Composer, x: Value, weight: Value, bias: Value | None, eps: float
) -> Value:
    wide = ops.wide(x)
    scaled = ops.rms_norm(wide - ops.mean(wide, -1, True), weight, eps)
    return ops.cast(x.dtype, ops.shifted(scaled, bias))


@Op
def rms_norm(x: Any, weight: Any, eps: Any = 1e-6) -> Call:
    return gives(_normalized(x, weight=weight), eps=_eps(eps))


@rms_norm.composed(needs="sqrt mean add mul div")
def _composed_rms_norm(ops: Composer, x: Value, weight: Value, eps: float) -> Value:
    wide = ops.wide(x)
    root = ops.sqrt(ops.mean(ops.mul(wide, wide), -1, True) + eps)
    return ops.cast(x.dtype, wide / root * ops.wide(weight))


@Op
def add_rms_norm(x: Any, residual: Any, weight: Any, eps: Any = 1e-6) -> Call:
    out = _normalized(x, weight=weight)
    checks.same_dtype(x=x, residual=checks.tensor("residual", residual))
    checks.shaped("residual", residual, x.shape, "x")
    return gives(out, out, eps=_eps(eps))


@add_rms_norm.composed(needs="add rms_norm")
def _composed_add_rms_norm(
    ops: Composer, x: Value, residual: Value, weight: Value, eps: float
) -> Value:
    total = ops.add(x, residual)
    return ops.rms_norm(total, weight, eps), total


def reduction(x: Layout, axis: Any, keepdims: Any, dtype: DataType, needs_values: bool) -> Call:
    axis = None if axis is None else checks.axis(axis, x.shape)
    if needs_values and not (x.size if axis is None else x.shape[axis]):
        raise ShapeError(f"there is no value to choose along axis {axis} of shape {x.shape}")
    kept = checks.flag("keepdims", keepdims)
    reduced = [axis in (None, at) for at in range(x.ndim)]
    sizes = zip(x.shape, reduced, strict=True)
    shape = tuple(1 if gone else size for size, gone in sizes if kept or not gone)
    return gives(dense(shape, dtype), axis=axis, keepdims=kept)


@Op
def sum(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    dtype = x.dtype if checks.tensor("x", x).dtype.is_float else DataType.INT64
    return reduction(x, axis, keepdims, dtype, needs_values=False)


@Op
def mean(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    return reduction(checks.floats("x", x), axis, keepdims, x.dtype, needs_values=False)


@mean.composed(needs="sum div")
def _composed_mean(ops: Composer, x: Value, axis: int | None, keepdims: bool) -> Value:
    count = x.size if axis is None else x.shape[axis]
    return ops.cast(x.dtype, ops.sum(ops.wide(x), axis, keepdims) / count)


@Op
def max(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    return reduction(checks.tensor("x", x), axis, keepdims, x.dtype, needs_values=True)
