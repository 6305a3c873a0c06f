"""Rules for ops that work on each element alone."""

import operator
from typing import Any

import numpy as np

from treadle.core.layout import Layout, dense
from treadle.ops import checks
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, DTypeError, InvalidArgumentError

RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _result(dtype: DataType, *operands: Layout) -> Layout:
    """Where the operands are transposed alike, so is the result, and nothing need be turned."""
    result = dense(checks.broadcast(*(each.shape for each in operands)), dtype)
    whole = [each for each in operands if each.shape == result.shape]
    if not whole or any(each.is_contiguous or 0 in each.strides for each in whole):
        return result
    order = whole[0].memory_order()
    if any(each.memory_order() != order for each in whole):
        return result
    return dense(whole[0].permuted(order).shape, dtype).permuted(np.argsort(order))


def _pair(a: Any, b: Any, *others: Layout) -> Call:
    """Two operands of one dtype, either of which may be a scalar."""
    tensors = {name: x for name, x in (("a", a), ("b", b)) if isinstance(x, Layout)}
    if tensors:
        dtype = checks.same_dtype(**tensors)
    elif isinstance(a, int) and isinstance(b, int):
        dtype = DataType.BOOL if isinstance(a, bool) and isinstance(b, bool) else DataType.INT64
    else:
        dtype = DataType.FLOAT32
    scalars: dict[str, Any] = {
        name: checks.scalar(name, x, dtype)
        for name, x in (("a", a), ("b", b))
        if name not in tensors
    }
    return gives(_result(dtype, *others, *tensors.values()), **scalars)


def _with_a_tensor(a: Any, b: Any) -> Call:
    call = _pair(a, b)
    if len(call.args) == 2:
        raise DTypeError(f"at least one operand must be a tensor, got {a!r} and {b!r}")
    return call


def _arithmetic(a: Any, b: Any) -> Call:
    call = _with_a_tensor(a, b)
    if call.outputs[0].dtype is DataType.BOOL:
        raise DTypeError("bool tensors have no arithmetic. Use where, or convert with to_dtype")
    return call


def _float_function(x: Any) -> Call:
    return gives(_result(checks.floats("x", x).dtype, x))


add, sub, mul, minimum, maximum = (
    Op(_arithmetic, name) for name in ("add", "sub", "mul", "minimum", "maximum")
)
exp, log, sqrt, tanh, relu, silu = (
    Op(_float_function, name) for name in ("exp", "log", "sqrt", "tanh", "relu", "silu")
)


@Op
def abs(x: Any) -> Call:
    return gives(*_arithmetic(checks.tensor("x", x), x).outputs)


@Op
def compare(a: Any, b: Any, relation: Any) -> Call:
    if not (isinstance(relation, str) and relation in RELATIONS):
        raise InvalidArgumentError(f"relation must be one of {' '.join(RELATIONS)}: {relation!r}")
    call = _with_a_tensor(a, b)
    dtype, tensors = call.outputs[0].dtype, (x for x in (a, b) if isinstance(x, Layout))
    # A number is rounded as a tensor would hold it, so that `full(shape, 0.1) == 0.1`.
    held = {name: checks.held(x, dtype) for name, x in call.args.items()}
    return gives(_result(DataType.BOOL, *tensors), **held)


@Op
def div(a: Any, b: Any) -> Call:
    checks.floats(*(("a", a) if isinstance(a, Layout) else ("b", b)))
    return _arithmetic(a, b)


@Op
def gelu(x: Any, approximate: Any = "none") -> Call:
    if approximate not in ("none", "tanh"):
        raise InvalidArgumentError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return _float_function(x)


@Op
def silu_mul(gate: Any, up: Any) -> Call:
    dtype = checks.same_dtype(gate=checks.floats("gate", gate), up=checks.floats("up", up))
    return gives(_result(dtype, gate, up))


@Op
def where(condition: Any, a: Any, b: Any) -> Call:
    return _pair(a, b, checks.bools("condition", condition))
