"""Elementwise formulas, and the ops that only copy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.core.layout import dense
from treadle.cpu import vector
from treadle.cpu.kernels.strided import as_operand, elementwise, same
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan
from treadle.cpu.vector import (
    LAST_DEVIATION,
    Tile,
    fma,
    maximum,
    minimum,
    normal_tail,
    primitive,
    times_sigmoid,
    where,
)
from treadle.engine.planning import Ref, dtype_of
from treadle.ops.elementwise import RELATIONS
from treadle_interfaces import DataType, Scalar

_CHEAP, _COSTLY = 0.1, 0.3


@primitive
def add(a: Tile, b: Tile) -> Tile:
    return a + b


@primitive
def sub(a: Tile, b: Tile) -> Tile:
    return a - b


@primitive
def mul(a: Tile, b: Tile) -> Tile:
    return a * b


@primitive
def div(a: Tile, b: Tile) -> Tile:
    return a / b


@primitive
def lesser(a: Tile, b: Tile) -> Any:
    return where(a != a, a, minimum(b, a))


@primitive
def greater(a: Tile, b: Tile) -> Any:
    return where(a != a, a, maximum(b, a))


@primitive
def size(x: Tile) -> Any:
    return abs(x) if x.is_float else maximum(x, -x)


def _relation(holds: Callable[[Tile, Tile], Tile]) -> Callable[..., Tile]:
    def formula(a: Tile, b: Tile) -> Tile:
        return holds(a, b)

    formula.__qualname__ = holds.__name__  # The kernel cache goes by this name.
    return primitive(formula)


_RELATIONS = {relation: _relation(holds) for relation, holds in RELATIONS.items()}


@primitive
def relu(x: Tile) -> Any:
    return maximum(x, 0)


@primitive
def silu(x: Tile) -> Tile:
    return times_sigmoid(x, x)


@primitive
def silu_mul(gate: Tile, up: Tile) -> Tile:
    return silu(gate) * up


@primitive
def gelu_exact(x: Tile) -> Any:
    distance = minimum(abs(x), LAST_DEVIATION)
    return fma(-distance, normal_tail(distance), maximum(x, 0))


@primitive
def gelu_tanh(x: Tile) -> Tile:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    return times_sigmoid(x, x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def _lower_formulas(cost: float, *formulas: Callable[..., Any], **renamed: Any) -> None:
    def lower(formula: Callable[..., Any], plan: Plan, out: Ref, **inputs: Ref | Scalar) -> None:
        elementwise(plan, formula, out, *inputs.values(), cost=cost)

    for name, formula in ({each.__name__: each for each in formulas} | renamed).items():
        lowers(name)(partial(lower, formula))


_lower_formulas(_CHEAP, add, sub, mul, div, relu, where, minimum=lesser, maximum=greater, abs=size)
_lower_formulas(_COSTLY, vector.exp, vector.log, vector.sqrt, vector.tanh, silu, silu_mul)


@lowers("compare")
def compare(plan: Plan, out: Ref, a: Ref | Scalar, b: Ref | Scalar, relation: str) -> None:
    dtype = dtype_of(a, b)
    elementwise(plan, _RELATIONS[relation], out, *(as_operand(plan, x, dtype) for x in (a, b)))


@lowers("gelu")
def gelu(plan: Plan, out: Ref, x: Ref, approximate: str) -> None:
    elementwise(plan, gelu_tanh if approximate == "tanh" else gelu_exact, out, x, cost=_COSTLY)


@lowers("copy")
def copy(plan: Plan, out: Ref, x: Ref, **_: object) -> None:
    elementwise(plan, same, out, x)


@lowers("full")
def full(plan: Plan, out: Ref, value: Scalar, **_: object) -> None:
    if out.dtype.itemsize == 1:  # Lanes are 32 bits wide, so fill four bytes with each.
        words = dense((out.layout.size // 4,), DataType.INT32)
        word = int.from_bytes([int(value) % 256] * 4, signed=True)
        elementwise(plan, same, out.alias(words), word)
        out = out.shaped(out.layout.size)[words.nbytes :]
    elementwise(plan, same, out, value)
