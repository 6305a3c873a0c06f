"""Rules for products and lookups."""

from math import prod
from typing import Any

from treadle.core.layout import Layout, QuantLayout, dense
from treadle.ops import checks
from treadle.ops.composing import Composer, Value
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, DTypeError, ShapeError

EXPERT_LINEAR = "expert_linear"
"""The `op` of a call of `linear` with `experts`, so that nothing takes it for a plain product."""


def _matrix(name: str, value: Any, axes: str) -> Layout | QuantLayout:
    if not isinstance(value, QuantLayout):
        return checks.floats(name, value, axes)
    if len(value.shape) != 2:
        raise ShapeError(f"{name} must be [{axes}], got shape {value.shape}. Index the stack first")
    return value


@Op
def matmul(a: Any, b: Any, transpose_b: Any = False) -> Call:
    dtype = checks.same_dtype(a=checks.floats("a", a, "..., k"), b=checks.floats("b", b, "..., k"))
    transpose_b = checks.flag("transpose_b", transpose_b) and b.ndim > 1
    inner, *columns = b.shape[-2:][::-1] if transpose_b else b.shape[-2:]
    if a.shape[-1] != inner:
        raise ShapeError(
            f"a has {a.shape[-1]} columns (shape {a.shape}) but b has {inner} rows "
            f"(shape {b.shape}{', transposed' if transpose_b else ''})"
            + (". For a weight, use linear" if b.ndim == 2 and a.shape[-1] == columns[0] else "")
        )
    batch = checks.broadcast(a.shape[:-2], b.shape[:-2])
    out = dense((*batch, *a.shape[-2:-1], *columns), dtype)
    return gives(out, batch=prod(batch[:1]), transpose_b=transpose_b)


def _check_features(x: Layout, weight: Layout | QuantLayout) -> None:
    outputs, inputs = weight.shape[-2:]
    if x.shape[-1] != inputs:
        raise ShapeError(
            f"x has {x.shape[-1]} features (shape {x.shape}) "
            f"but the weight expects {inputs} (shape {weight.shape})"
            + (". A weight is [out, in], so transpose it" if x.shape[-1] == outputs else "")
        )


def _expert_linear(x: Layout, weight: Any, bias: Any, precise: bool, experts: Any) -> Call:
    tokens, k = checks.indices("experts", experts, "tokens, k").shape
    if not isinstance(weight, QuantLayout):
        checks.floats("weight", weight)
    if len(weight.shape) != 3:
        raise ShapeError(f"with experts, weight must be [experts, out, in], got {weight.shape}")
    if x.shape[:-1] not in ((tokens,), (tokens, k)):
        raise ShapeError(
            f"x has shape {x.shape} but must be [{tokens}, in] or [{tokens}, {k}, in], "
            f"to match experts of shape {experts.shape}"
        )
    _check_features(x, weight)
    if bias is not None:
        checks.shaped("bias", checks.floats("bias", bias), weight.shape[:2], "the experts' rows")
    call = gives(dense((tokens, k, weight.shape[1]), x.dtype), can_fault=True, precise=precise)
    call.op = EXPERT_LINEAR
    return call


@Op
def linear(
    x: Any, weight: Any, bias: Any = None, precise: Any = False, experts: Any = None
) -> Call:
    checks.floats("x", x, "..., in")
    precise = checks.flag("precise", precise)
    if experts is not None:
        return _expert_linear(x, weight, bias, precise, experts)
    outputs = _matrix("weight", weight, "out, in").shape[0]
    _check_features(x, weight)
    if bias is not None:
        checks.shaped("bias", checks.floats("bias", bias), (outputs,), "the weight's rows")
    return gives(dense((*x.shape[:-1], outputs), x.dtype), precise=precise)


@linear.composed(needs="matmul add")
def _composed_linear(
    ops: Composer, x: Value, weight: Value, bias: Value | None, precise: bool
) -> Value:
    rows = ops.wide(x).reshape((prod(x.shape[:-1]), x.shape[-1]))
    product = ops.shifted(ops.matmul(rows, ops.wide(weight), True), bias)
    return ops.cast(x.dtype, product).reshape((*x.shape[:-1], weight.shape[0]))


@Op
def embedding(table: Any, ids: Any, dtype: Any = "float32") -> Call:
    width = _matrix("table", table, "rows, dim").shape[1]
    dtype = DataType.parse(dtype)
    if not dtype.is_float:
        raise DTypeError(f"dtype must be a float type, got {dtype}")
    out = dense((*checks.indices("ids", ids).shape, width), dtype)
    return gives(out, dtype=dtype, can_fault=True)
