"""Rules for ops that work along one axis. Engines get an axis counted from the front."""

from typing import Any

from treadle.core.layout import Layout, dense
from treadle.ops import checks
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, ShapeError

LOWEST = -3.4028234663852886e38
"""Stands for -inf as a running maximum, so that subtracting it from -inf is not NaN."""


@Op
def softmax(x: Any, axis: Any = -1) -> Call:
    checks.floats("x", x)
    return gives(dense(x.shape, x.dtype), axis=checks.axis(axis, x.shape))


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


@Op
def rms_norm(x: Any, weight: Any, eps: Any = 1e-6) -> Call:
    return gives(_normalized(x, weight=weight), eps=_eps(eps))


@Op
def add_rms_norm(x: Any, residual: Any, weight: Any, eps: Any = 1e-6) -> Call:
    out = _normalized(x, weight=weight)
    checks.same_dtype(x=x, residual=checks.tensor("residual", residual))
    checks.shaped("residual", residual, x.shape, "x")
    return gives(out, out, eps=_eps(eps))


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


@Op
def max(x: Any, axis: Any = None, keepdims: Any = False) -> Call:
    return reduction(checks.tensor("x", x), axis, keepdims, x.dtype, needs_values=True)
