"""Ops that work on each element alone: their rules, and the one expression for each."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from treadle.core.layout import Layout, dense
from treadle.ops import checks, formulas
from treadle.ops.composing import BOUNDS, Composer, Value
from treadle.ops.formulas import Expression, Input, Primitives, compute
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, DTypeError, InvalidArgumentError, Scalar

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


def _one_number(x: Any) -> Call:
    return gives(*_arithmetic(checks.tensor("x", x), x).outputs)


def _one_float(x: Any) -> Call:
    return gives(_result(checks.floats("x", x).dtype, x))


def _comparison(a: Any, b: Any, relation: Any) -> Call:
    if not (isinstance(relation, str) and relation in RELATIONS):
        raise InvalidArgumentError(f"relation must be one of {' '.join(RELATIONS)}: {relation!r}")
    call = _with_a_tensor(a, b)
    dtype, tensors = call.outputs[0].dtype, (x for x in (a, b) if isinstance(x, Layout))
    # A number is rounded as a tensor would hold it, so that `full(shape, 0.1) == 0.1`.
    held = {name: checks.held(x, dtype) for name, x in call.args.items()}
    return gives(_result(DataType.BOOL, *tensors), **held)


def _division(a: Any, b: Any) -> Call:
    checks.floats(*(("a", a) if isinstance(a, Layout) else ("b", b)))
    return _arithmetic(a, b)


def _approximation(x: Any, approximate: Any) -> Call:
    if approximate not in ("none", "tanh"):
        raise InvalidArgumentError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return _one_float(x)


def _gating(gate: Any, up: Any) -> Call:
    dtype = checks.same_dtype(gate=checks.floats("gate", gate), up=checks.floats("up", up))
    return gives(_result(dtype, gate, up))


def _selection(condition: Any, a: Any, b: Any) -> Call:
    return _pair(a, b, checks.bools("condition", condition))


class Elementwise(Op):
    """An op that takes its name, its parameters and its values from an expression."""

    def __init__(self, rule: Callable[..., Call], expression: Callable[..., Expression]) -> None:
        super().__init__(rule, like=expression)
        self.expression = expression

    def check(self, *args: Any) -> Call:
        call = super().check(*args)
        dtype = call.outputs[0].dtype
        # A number adapts to the result's dtype, or in a comparison to the other operand's.
        tensors = [arg for arg in call.args.values() if isinstance(arg, Layout)]
        beside = tensors[-1].dtype if dtype is DataType.BOOL else dtype
        described = (
            arg if isinstance(arg, str) else as_input(arg, beside) for arg in call.args.values()
        )
        call.formula = formulas.formula_of(self.expression, dtype, *described)
        return call


def as_input(operand: Layout | Scalar, beside: DataType) -> Input:
    """A tensor, or a number among tensors of the dtype `beside`."""
    if isinstance(operand, Layout):
        return Input(str(operand.dtype))
    return Input("float32" if beside.is_float else str(beside), is_number=True)


def elementwise(rule: Callable[..., Call]) -> Callable[[Callable[..., Expression]], Elementwise]:
    return partial(Elementwise, rule)


@elementwise(_arithmetic)
def add(a: Expression, b: Expression) -> Any:
    return a + b


@elementwise(_arithmetic)
def sub(a: Expression, b: Expression) -> Any:
    return a - b


@elementwise(_arithmetic)
def mul(a: Expression, b: Expression) -> Any:
    return a * b


@elementwise(_division)
def div(a: Expression, b: Expression) -> Any:
    return a / b


@elementwise(_arithmetic)
def minimum(a: Expression, b: Expression) -> Any:
    return formulas.minimum(a, b)


@elementwise(_arithmetic)
def maximum(a: Expression, b: Expression) -> Any:
    return formulas.maximum(a, b)


@elementwise(_one_number)
def abs(x: Expression) -> Any:
    return operator.abs(x)


@elementwise(_comparison)
def compare(a: Expression, b: Expression, relation: str) -> Any:
    return RELATIONS[relation](a, b)


@elementwise(_selection)
def where(condition: Expression, a: Expression, b: Expression) -> Any:
    return formulas.where(condition, a, b)


@elementwise(_one_float)
def exp(x: Expression) -> Any:
    return formulas.exp(x)


@elementwise(_one_float)
def log(x: Expression) -> Any:
    return formulas.log(x)


@elementwise(_one_float)
def sqrt(x: Expression) -> Any:
    return formulas.sqrt(x)


@elementwise(_one_float)
def tanh(x: Expression) -> Any:
    return formulas.tanh(x)


@elementwise(_one_float)
def relu(x: Expression) -> Any:
    return formulas.maximum(x, 0.0)


def _times_sigmoid(x: Expression, of: Expression) -> Any:
    """`x * sigmoid(of)`. The floor makes it 0, and not NaN, when both are -inf."""
    return formulas.maximum(x, -3e38) / (formulas.exp(-of) + 1.0)


@elementwise(_one_float)
def silu(x: Expression) -> Any:
    return _times_sigmoid(x, x)


@elementwise(_gating)
def silu_mul(gate: Expression, up: Expression) -> Any:
    return silu.expression(gate) * up


@elementwise(_approximation)
def gelu(x: Expression, approximate: str = "none") -> Any:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
        return _times_sigmoid(x, x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
    # The tail is 0 in float32 long before 15. Stopping there avoids inf * 0.
    distance = formulas.minimum(operator.abs(x), 15.0)
    return formulas.fma(-distance, formulas.normal_tail(distance), relu.expression(x))


# Abramowitz and Stegun 7.1.26, highest power first. It gives erfc to within 1.5e-7.
_ERFC_RATE = 0.3275911
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def _tanh(ops: Composer, x: Value) -> Value:
    return 1 - 2 / (ops.exp(ops.mul(x, 2)) + 1)


def _normal_tail(ops: Composer, x: Value) -> Value:
    t, series = 1 / (1 + x * (_ERFC_RATE / math.sqrt(2))), 0
    for term in _ERFC_TERMS:
        series = (series + term) * t
    return series * ops.exp(x * x / -2) / 2


def _evaluate(op: Elementwise, ops: Composer, **args: Any) -> Value:
    """An op's own expression, with each of its primitives built from ops."""
    primitives: Primitives = {
        "add": ops.add,
        "mul": ops.mul,
        "truediv": ops.div,
        "neg": lambda x: ops.mul(x, -1),
        "abs": lambda x: ops.at_least(x, 0) - ops.at_most(x, 0),
        "maximum": ops.at_least,
        "minimum": ops.at_most,
        "fma": lambda a, b, c: ops.mul(a, b) + c,
        "exp": ops.exp,
        "tanh": partial(_tanh, ops),
        "normal_tail": partial(_normal_tail, ops),
    }
    dtype = next(iter(args.values())).dtype
    wide = {name: x if isinstance(x, str) else ops.wide(x) for name, x in args.items()}
    return ops.cast(dtype, compute(op.expression, primitives, **wide))


for _op in relu, tanh, silu, silu_mul, gelu:
    _op.composed(needs=f"add sub div exp {BOUNDS}")(partial(_evaluate, _op))
del _op
