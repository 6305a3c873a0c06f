"""Elementwise functions as data, which each backend lowers in its own way.

A function is written once, as Python over `Expression`s. Tracing it gives a `Formula`, whose terms
name only these primitives:

    add sub mul truediv neg abs   in float32, or in an integer type no narrower than the operands'
    eq ne lt le gt ge where       as in NumPy
    minimum maximum               NaN if either operand is
    and_ or_ xor                  of integers, or of bools
    lshift rshift                 by less than the dtype's width; rshift keeps the sign
    quotient(a, b)                of integers, cut toward zero; b is neither 0 nor -1
    floor fmod copysign           of floats, exact, as in C
    exp log log2 sqrt tanh        good to a few units in the last place
    sin cos                       the same, however large the angle
    power(a, b)                   the same, of floats with a >= 0; or of integers with b >= 0
    fma(a, b, c)                  a * b + c, rounded once or twice
    normal_tail(x)                the chance that a standard normal value exceeds x, for x >= 0
    convert(x, dtype)             the value that a tensor of that dtype would hold

A float constant is a float32. An integer constant lies from -128 to 127, and adapts to any dtype
that holds it. An input's `dtype` lets a function treat integers and floats differently.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from treadle_interfaces import DataType

Primitives: TypeAlias = Mapping[str, Callable[..., Any]]

OPERATORS: Primitives = {
    name: getattr(operator, name)
    for name in (
        *("add", "sub", "mul", "truediv", "neg", "abs"),
        *("eq", "ne", "lt", "le", "gt", "ge"),
        *("and_", "or_", "xor", "lshift", "rshift"),
    )
}
"""The primitives that Python's operators spell, for values that have those."""


class Input(NamedTuple):
    dtype: str
    is_number: bool = False
    """A number is the same for every element. It is passed at each run, and never compiled in."""


class Term(NamedTuple):
    primitive: str
    arguments: tuple[int, ...] = ()
    """Values are numbered from 0: first the inputs, then the terms."""
    text: str = ""
    """A `constant`'s value as JSON, which tells -0.0 from 0.0, or the dtype of a `convert`."""


class Formula(NamedTuple):
    """Its content is its name: equal formulas share their compiled code."""

    inputs: tuple[Input, ...]
    terms: tuple[Term, ...]
    dtype: str
    """The last value is the result, which is converted to this as it is stored."""

    def evaluate(self, primitives: Primitives, inputs: Sequence[Any]) -> Any:
        """Constants reach the primitives as Python numbers, which adapt to the other operands."""
        values = list(inputs)
        for primitive, arguments, text in self.terms:
            operands = [values[at] for at in arguments]
            if primitive == "constant":
                values.append(json.loads(text))
            elif primitive == "convert":
                values.append(primitives[primitive](*operands, DataType(text)))
            else:
                values.append(primitives[primitive](*operands))
        return values[-1]

    def inlined(self, inputs: Sequence[Expression]) -> Expression:
        """The result as part of a larger formula, rounded as if it had been stored."""
        result: Expression = self.evaluate(_TRACING, inputs)
        is_rounded = self.dtype == "float32" and DataType(self.inputs[-1].dtype).is_float
        return result if is_rounded else convert(result, self.dtype)


def _operator(primitive: str, reflected: bool = False) -> Any:
    def method(*operands: Expression | float) -> Expression:
        return Expression(primitive, *(reversed(operands) if reflected else operands))

    return method


class Expression:
    """One element's value, while a function is traced."""

    def __init__(self, primitive: str, *arguments: Expression | float, text: str = "") -> None:
        self.primitive, self.text = primitive, text
        self.arguments: list[Expression] = [
            each if isinstance(each, Expression) else Expression("constant", text=json.dumps(each))
            for each in arguments
        ]

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __eq__, __ne__, __lt__, __le__ = map(_operator, ("eq", "ne", "lt", "le"))
    __gt__, __ge__, __neg__, __abs__ = map(_operator, ("gt", "ge", "neg", "abs"))
    __and__, __or__, __xor__ = map(_operator, ("and_", "or_", "xor"))
    __lshift__, __rshift__ = map(_operator, ("lshift", "rshift"))

    @property
    def dtype(self) -> DataType:
        """Of an input. A number beside floats is a float32."""
        assert self.primitive == "input", "only an input has a dtype"
        return DataType(self.text)

    def __bool__(self) -> bool:
        raise TypeError("an expression cannot branch on an element. Use where")


where = partial(Expression, "where")
minimum = partial(Expression, "minimum")
maximum = partial(Expression, "maximum")
exp = partial(Expression, "exp")
log = partial(Expression, "log")
floor = partial(Expression, "floor")
sqrt = partial(Expression, "sqrt")
tanh = partial(Expression, "tanh")
log2 = partial(Expression, "log2")
sin = partial(Expression, "sin")
cos = partial(Expression, "cos")
power = partial(Expression, "power")
quotient = partial(Expression, "quotient")
fmod = partial(Expression, "fmod")
copysign = partial(Expression, "copysign")
fma = partial(Expression, "fma")
normal_tail = partial(Expression, "normal_tail")


def convert(x: Expression, dtype: str) -> Expression:
    return Expression("convert", x, text=str(dtype))


class _Tracing(dict[str, Callable[..., Expression]]):
    def __missing__(self, primitive: str) -> Callable[..., Expression]:
        return partial(Expression, primitive)


_TRACING = _Tracing(convert=convert)


def trace(function: Callable[..., Expression], inputs: Sequence[Input], dtype: str) -> Formula:
    """The formula of `function`, which takes an expression for each input."""
    variables = [Expression("input", text=each.dtype) for each in inputs]
    result = function(*variables)
    numbers = {id(variable): at for at, variable in enumerate(variables)}
    terms: list[Term] = []

    def number_of(value: Expression) -> int:
        if id(value) not in numbers:
            terms.append(Term(value.primitive, tuple(map(number_of, value.arguments)), value.text))
            numbers[id(value)] = len(numbers)
        return numbers[id(value)]

    last = number_of(result)
    assert last == len(numbers) - 1, "the result must be the last value"
    return Formula(tuple(inputs), tuple(terms), str(dtype))


@cache
def formula_of(
    function: Callable[..., Expression], dtype: str, *arguments: Input | str | None
) -> Formula:
    """For one op. An argument that is None, or text such as a relation, is passed on as it is."""

    def with_text(*variables: Expression) -> Expression:
        rest = iter(variables)
        return function(*(next(rest) if isinstance(each, Input) else each for each in arguments))

    return trace(with_text, [each for each in arguments if isinstance(each, Input)], dtype)


def operands_of(args: Mapping[str, Any]) -> list[Any]:
    """Of an elementwise call's arguments, those that are its formula's inputs."""
    return [each for each in args.values() if not isinstance(each, str | tuple | None)]


def same(x: Expression) -> Expression:
    """What a copy computes."""
    return x
