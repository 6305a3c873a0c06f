"""The rules that elementwise ops share: which operands they take, and what they give."""

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.core.layout import Layout, dense
from treadle.ops import checks
from treadle.ops.op import Call, gives
from treadle_interfaces import DataType, DTypeError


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


def meeting(*others: Layout, **operands: Any) -> Call:
    """Tensors and numbers that meet in one dtype. `others` have a say only in the shape."""
    tensors = {name: x for name, x in operands.items() if isinstance(x, Layout)}
    if tensors:
        dtype = checks.promoted(**tensors)
    elif all(isinstance(x, bool) for x in operands.values()):
        dtype = DataType.BOOL
    elif all(isinstance(x, int) for x in operands.values()):
        dtype = DataType.INT64
    else:
        dtype = DataType.FLOAT32
    scalars: dict[str, Any] = {
        name: checks.scalar(name, x, dtype) for name, x in operands.items() if name not in tensors
    }
    return gives(_result(dtype, *others, *tensors.values()), promotes_to=dtype, **scalars)


def _pair(a: Any, b: Any, check: Callable[[str, Any], Layout]) -> Call:
    """Two operands, of which one may be a number. `check` sees those that are tensors."""
    call = meeting(a=a, b=b)
    if len(call.args) == 2:
        raise DTypeError(f"at least one operand must be a tensor, got {a!r} and {b!r}")
    check(*(("a", a) if isinstance(a, Layout) else ("b", b)))  # Both are of one kind.
    return call


def not_bools(name: str, value: Any) -> Layout:
    layout = checks.tensor(name, value)
    if layout.dtype is DataType.BOOL:
        raise DTypeError("bool tensors have no arithmetic. Use where, or convert with to_dtype")
    return layout


def _not_floats(name: str, value: Any) -> Layout:
    layout = checks.tensor(name, value)
    if layout.dtype.is_float:
        raise DTypeError(f"{name} must be an integer or bool tensor, got {layout}")
    return layout


def one_number(x: Any) -> Call:
    return gives(_result(not_bools("x", x).dtype, x))


def one_float(x: Any) -> Call:
    return gives(_result(checks.floats("x", x).dtype, x))


def one_bool(x: Any) -> Call:
    return gives(_result(checks.bools("x", x).dtype, x))


def one_bit_pattern(x: Any) -> Call:
    return gives(_result(_not_floats("x", x).dtype, x))


def number_test(x: Any) -> Call:
    return gives(_result(DataType.BOOL, not_bools("x", x)))


def float_test(x: Any) -> Call:
    return gives(_result(DataType.BOOL, checks.floats("x", x)))


def two_numbers(a: Any, b: Any) -> Call:
    return _pair(a, b, not_bools)


def arithmetic(a: Any, b: Any) -> Call:
    """`ids * 2.0` asks for floats. Integers, which wrap and cut, would give another answer."""
    for number, other in (a, b), (b, a):
        if isinstance(number, float) and isinstance(other, Layout) and other.dtype.is_integer:
            raise DTypeError(
                f"{number} is a float, but the tensor is {other}. "
                "Convert the tensor with to_dtype, or write an integer"
            )
    return two_numbers(a, b)


def two_floats(a: Any, b: Any) -> Call:
    return _pair(a, b, checks.floats)


def two_integers(a: Any, b: Any) -> Call:
    return _pair(a, b, checks.indices)


def two_bools(a: Any, b: Any) -> Call:
    return _pair(a, b, checks.bools)


def two_bit_patterns(a: Any, b: Any) -> Call:
    return _pair(a, b, _not_floats)


def with_held_numbers(call: Call) -> Call:
    """Round each number as a tensor would hold it, so that `full(shape, 0.1) == 0.1`."""
    call.args = {name: checks.held(x, call.outputs[0].dtype) for name, x in call.args.items()}
    return call


def comparison(a: Any, b: Any) -> Call:
    call = with_held_numbers(_pair(a, b, checks.tensor))
    call.outputs = (_result(DataType.BOOL, *(x for x in (a, b) if isinstance(x, Layout))),)
    return call
