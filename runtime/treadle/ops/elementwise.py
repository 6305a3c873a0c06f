"""Ops that work on each element alone: how one is made from an expression, and the commonest."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.core.layout import Layout
from treadle.ops import checks, formulas
from treadle.ops import elementwise_rules as rules
from treadle.ops.composing import BOUNDS, Composer, Value
from treadle.ops.formulas import Expression, Input, Primitives
from treadle.ops.op import Call, Op
from treadle_interfaces import DataType, InvalidArgumentError, Scalar

RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _approximation(x: Any, approximate: Any) -> Call:
    if approximate not in ("none", "tanh"):
        raise InvalidArgumentError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return rules.one_float(x)


def _comparison(a: Any, b: Any, relation: Any) -> Call:
    if not (isinstance(relation, str) and relation in RELATIONS):
        raise InvalidArgumentError(f"relation must be one of {' '.join(RELATIONS)}: {relation!r}")
    return rules.comparison(a, b)


def _gating(gate: Any, up: Any) -> Call:
    return rules.meeting(gate=checks.floats("gate", gate), up=checks.floats("up", up))


def _selection(condition: Any, a: Any, b: Any) -> Call:
    return rules.meeting(checks.bools("condition", condition), a=a, b=b)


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
            arg if isinstance(arg, str | None) else as_input(arg, beside)
            for arg in call.args.values()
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


@elementwise(rules.arithmetic)
def add(a: Expression, b: Expression) -> Any:
    return a + b


@elementwise(rules.arithmetic)
def sub(a: Expression, b: Expression) -> Any:
    return a - b


@elementwise(rules.arithmetic)
def mul(a: Expression, b: Expression) -> Any:
    return a * b


@elementwise(rules.two_floats)
def div(a: Expression, b: Expression) -> Any:
    return a / b


@elementwise(rules.two_numbers)
def minimum(a: Expression, b: Expression) -> Any:
    return formulas.minimum(a, b)


@elementwise(rules.two_numbers)
def maximum(a: Expression, b: Expression) -> Any:
    return formulas.maximum(a, b)


@elementwise(rules.one_number)
def abs(x: Expression) -> Any:
    return operator.abs(x)


@elementwise(_comparison)
def compare(a: Expression, b: Expression, relation: str) -> Any:
    return RELATIONS[relation](a, b)


@elementwise(_selection)
def where(condition: Expression, a: Expression, b: Expression) -> Any:
    return formulas.where(condition, a, b)


@elementwise(rules.one_float)
def exp(x: Expression) -> Any:
    return formulas.exp(x)


@elementwise(rules.one_float)
def log(x: Expression) -> Any:
    return formulas.log(x)


@elementwise(rules.one_float)
def sqrt(x: Expression) -> Any:
    return formulas.sqrt(x)


@elementwise(rules.one_float)
def tanh(x: Expression) -> Any:
    return formulas.tanh(x)


@elementwise(rules.one_float)
def relu(x: Expression) -> Any:
    return formulas.maximum(x, 0.0)


def _times_sigmoid(x: Expression, of: Expression) -> Any:
    """`x * sigmoid(of)`. The floor makes it 0, and not NaN, when both are -inf."""
    return formulas.maximum(x, -3e38) / (formulas.exp(-of) + 1.0)


@elementwise(rules.one_float)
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
    described = (x if isinstance(x, str) else Input("float32") for x in wide.values())
    formula = formulas.formula_of(op.expression, "float32", *described)
    return ops.cast(dtype, formula.evaluate(primitives, formulas.operands_of(wide)))


for _op in relu, tanh, silu, silu_mul, gelu:
    _op.composed(needs=f"add sub div exp {BOUNDS}")(partial(_evaluate, _op))
del _op
