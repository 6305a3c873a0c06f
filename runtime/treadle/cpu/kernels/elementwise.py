"""Elementwise formulas, and the ops that only copy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.cpu import vector
from treadle.cpu.kernels.strided import elementwise, same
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
)
from treadle.planning import Ref
from treadle_interfaces import Scalar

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
    size = minimum(abs(x), LAST_DEVIATION)
    return fma(-size, normal_tail(size), maximum(x, 0))


@primitive
def gelu_tanh(x: Tile) -> Tile:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    return times_sigmoid(x, x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def _lower_formulas(*formulas: Callable[..., Any], cost: float) -> None:
    def lower(formula: Callable[..., Any], plan: Plan, out: Ref, **inputs: Ref | Scalar) -> None:
        elementwise(plan, formula, out, *inputs.values(), cost=cost)

    for formula in formulas:
        lowers(formula.__name__)(partial(lower, formula))


_lower_formulas(add, sub, mul, div, relu, vector.where, cost=_CHEAP)
_lower_formulas(vector.exp, vector.sqrt, vector.tanh, silu, silu_mul, cost=_COSTLY)


@lowers("gelu")
def gelu(plan: Plan, out: Ref, x: Ref, approximate: str) -> None:
    elementwise(plan, gelu_tanh if approximate == "tanh" else gelu_exact, out, x, cost=_COSTLY)


@lowers("copy")
def copy(plan: Plan, out: Ref, x: Ref, **_: object) -> None:
    elementwise(plan, same, out, x)


@lowers("full")
def full(plan: Plan, out: Ref, value: Scalar, **_: object) -> None:
    elementwise(plan, same, out, value)
