"""Rules for ops along one axis: softmax, norms, scans and sorts.

Engines get an axis counted from the front.
"""

from typing import Any

from treadle.core.layout import Layout, dense, replaced
from treadle.ops import checks
from treadle.ops.composing import BOUNDS, Composer, Value
from treadle.ops.op import Call, Op, gives
from treadle.ops.reductions import accumulated
from treadle_interfaces import DataType, ShapeError

LOWEST = -3.4028234663852886e38
"""Stands for -inf as a running maximum, so that subtracting it from -inf is not NaN."""

MAX_SORTED = 2**31 - 1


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


@Op
def log_softmax(x: Any, axis: Any = -1) -> Call:
    checks.floats("x", x)
    return gives(dense(x.shape, x.dtype), axis=checks.axis(axis, x.shape))


@log_softmax.composed(needs=f"exp log sub sum {BOUNDS}")
def _composed_log_softmax(ops: Composer, x: Value, axis: int) -> Value:
    wide = ops.wide(x)
    shifted = wide - ops.at_least(ops.max(wide, axis, True), LOWEST)
    mass = ops.at_least(ops.sum(ops.exp(shifted), axis, True), 1)
    return ops.cast(x.dtype, shifted - ops.log(mass))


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


@Op
def cumulative_sum(x: Any, axis: Any = None, include_initial: Any = False) -> Call:
    axis = checks.axis_or_only(axis, checks.tensor("x", x).shape)
    initial = checks.flag("include_initial", include_initial)
    shape = replaced(x.shape, axis, x.shape[axis] + initial)
    return gives(dense(shape, accumulated(x)), axis=axis, include_initial=initial)


def _sorting(x: Layout, axis: Any, descending: Any, stable: Any, dtype: DataType) -> Call:
    axis = checks.axis(axis, x.shape)
    if x.shape[axis] > MAX_SORTED:
        raise ShapeError(f"axis {axis} of {x.shape} is longer than {MAX_SORTED}")
    descending, stable = checks.flag("descending", descending), checks.flag("stable", stable)
    return gives(dense(x.shape, dtype), axis=axis, descending=descending, stable=stable)


@Op
def sort(x: Any, axis: Any = -1, descending: Any = False, stable: Any = True) -> Call:
    return _sorting(checks.tensor("x", x), axis, descending, stable, x.dtype)


@Op
def argsort(x: Any, axis: Any = -1, descending: Any = False, stable: Any = True) -> Call:
    return _sorting(checks.tensor("x", x), axis, descending, stable, DataType.INT64)
