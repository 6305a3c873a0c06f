# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code=assignment
"""One kernel for every formula, copies included."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from treadle.core.sizes import ceil_div
from treadle.cuda.kernels.access import load, share, store, unravel
from treadle.cuda.plan import Plan, View, flatten, scalar
from treadle.engine.planning import FORMULA, Ref, in_order_of
from treadle.ops.formulas import Formula, Term
from treadle_interfaces import DataType, Scalar

_BLOCK = 1024


@dataclass(frozen=True)
class Instruction:
    """A formula's term, as the kernel reads it while it compiles."""

    primitive: str
    first: int | None = None
    second: int | None = None
    third: int | None = None
    number: float | None = None
    """A constant's value."""
    target: Any = None
    """The type of a constant, or the one that a conversion gives."""
    low: int | None = None
    high: int | None = None
    """The bounds of that type, if it is an integer."""


@dataclass(frozen=True)
class Instructions:
    """Triton keys compiled code by a constant's `repr`, which here is the formula's content."""

    terms: tuple[Instruction, ...]


@triton.jit
def _convert(x, DTYPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr):
    """Floats become integers by truncating and saturating, and NaN becomes 0."""
    if DTYPE.is_floating():
        result = x.to(tl.float32).to(DTYPE).to(tl.float32)
    elif LOW is None:
        result = (x != 0).to(DTYPE)
    elif x.dtype.is_floating():
        low, high = tl.full((), LOW, DTYPE), tl.full((), HIGH, DTYPE)
        below, above = x <= low.to(tl.float32), x >= high.to(tl.float32)
        inside = tl.where(below | above | (x != x), 0.0, x).to(DTYPE)
        result = tl.where(below, low, tl.where(above, high, inside))
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def _unary(NAME: tl.constexpr, x):
    if NAME == "neg":
        result = x * -1.0 if x.dtype.is_floating() else -x  # Triton's `-x` is `0 - x`.
    elif NAME == "abs":
        result = tl.abs(x)
    elif NAME == "exp":
        result = libdevice.exp(x)
    elif NAME == "log":
        result = tl.log(x)
    elif NAME == "log2":
        result = libdevice.log2(x)
    elif NAME == "sin":
        result = libdevice.sin(x)
    elif NAME == "cos":
        result = libdevice.cos(x)
    elif NAME == "floor":
        result = tl.floor(x)
    elif NAME == "sqrt":
        result = tl.sqrt_rn(x)
    elif NAME == "tanh":
        result = libdevice.tanh(x)
    else:
        tl.static_assert(NAME == "normal_tail")
        result = 0.5 * libdevice.erfc(x * 0.7071067811865476)
    return result


@triton.jit
def _copysign(a, b):
    size = a.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    sign = b.to(tl.int32, bitcast=True) >> 31 << 31
    return (size | sign).to(tl.float32, bitcast=True)


@triton.jit
def _power(a, b):
    if a.dtype.is_floating():
        result = libdevice.pow(a, b)
    else:  # Square and multiply, for each bit of the exponent.
        a, b = tl.broadcast(a, b)
        result = tl.full(a.shape, 1, a.dtype)
        for _ in range(a.dtype.primitive_bitwidth):
            result = tl.where((b & 1) != 0, result * a, result)
            a, b = a * a, b >> 1
    return result


@triton.jit
def _binary(NAME: tl.constexpr, a, b):
    if NAME == "add":
        result = a + b
    elif NAME == "sub":
        result = a - b
    elif NAME == "mul":
        result = a * b
    elif NAME == "truediv":
        result = tl.div_rn(a, b)
    elif NAME == "minimum":
        result = tl.where((a < b) | (a != a), a, b)
    elif NAME == "maximum":
        result = tl.where((a > b) | (a != a), a, b)
    elif NAME == "and_":
        result = a & b
    elif NAME == "or_":
        result = a | b
    elif NAME == "xor":
        result = a ^ b
    elif NAME == "lshift":
        result = a << b
    elif NAME == "rshift":
        result = a >> b
    elif NAME == "quotient":
        result = a // b
    elif NAME == "fmod":
        result = libdevice.fmod(a, b)
    elif NAME == "copysign":
        result = _copysign(a, b)
    elif NAME == "power":
        result = _power(a, b)
    elif NAME == "eq":
        result = a == b
    elif NAME == "ne":
        result = a != b
    elif NAME == "lt":
        result = a < b
    elif NAME == "le":
        result = a <= b
    elif NAME == "gt":
        result = a > b
    else:
        tl.static_assert(NAME == "ge")
        result = a >= b
    return result


@triton.jit
def _term(values, TERM: tl.constexpr):
    """Triton 3.6 passes text or an object to a function only if it is wrapped in `constexpr`."""
    if TERM.primitive == "constant":
        result = tl.full((), TERM.number, TERM.target)
    elif TERM.primitive == "convert":
        result = _convert(values[TERM.first], TERM.target, TERM.low, TERM.high)
    elif TERM.primitive == "where":
        result = tl.where(values[TERM.first] != 0, values[TERM.second], values[TERM.third])
    elif TERM.primitive == "fma":
        result = values[TERM.first] * values[TERM.second] + values[TERM.third]
    elif TERM.second is None:
        result = _unary(tl.constexpr(TERM.primitive), values[TERM.first])
    else:
        result = _binary(tl.constexpr(TERM.primitive), values[TERM.first], values[TERM.second])
    return result


@triton.jit
def evaluate(values, PROGRAM: tl.constexpr):
    """The loop over the terms unrolls as this compiles, so each formula is straight code."""
    for at in tl.static_range(len(PROGRAM.terms)):
        values += (_term(values, tl.constexpr(PROGRAM.terms[at])),)
    return values[len(values) - 1]


@triton.jit
def map_elements(out, operands, sizes, count, PROGRAM: tl.constexpr, BLOCK: tl.constexpr):
    flat = share(BLOCK)
    index, live = unravel(flat, sizes), flat < count
    values = ()
    for at in tl.static_range(len(operands)):
        values += (load(operands[at], index, live),)
    store(out, index, evaluate(values, PROGRAM), live)


def _instruction(term: Term) -> Instruction:
    instruction = Instruction(term.primitive, *term.arguments)
    if term.primitive == "constant":
        number = json.loads(term.text)
        # Beside any other type, an int8 takes that type.
        target = tl.int8 if isinstance(number, int) else tl.float32
        return replace(instruction, number=number, target=target)
    if term.primitive != "convert":
        return instruction
    dtype = DataType(term.text)
    if dtype is DataType.BOOL:
        return replace(instruction, target=tl.uint8)
    if dtype.is_float:
        return replace(instruction, target=getattr(tl, dtype))
    bounds = np.iinfo(dtype.numpy)
    return replace(instruction, target=getattr(tl, dtype), low=bounds.min, high=bounds.max)


@lru_cache(256)
def instructions(formula: Formula) -> Instructions:
    result = len(formula.inputs) + len(formula.terms) - 1
    terms = *formula.terms, Term("convert", (result,), formula.dtype)
    return Instructions(tuple(map(_instruction, terms)))


def as_operands(formula: Formula, inputs: Sequence[Ref | Scalar]) -> tuple[Ref | View, ...]:
    """A formula's inputs as arguments that a kernel can `load`."""
    return tuple(
        x if isinstance(x, Ref) else View(scalar(x, DataType(described.dtype)))
        for x, described in zip(inputs, formula.inputs, strict=True)
    )


def apply(plan: Plan, out: Ref, formula: Formula, inputs: Sequence[Ref | Scalar]) -> None:
    out, inputs = in_order_of(out, inputs)
    tensors = [x for x in inputs if isinstance(x, Ref)]
    sizes, (target, *sources) = flatten([out, *tensors], len(out.shape))
    flat = iter(sources)
    operands = as_operands(formula, [next(flat) if isinstance(x, Ref) else x for x in inputs])
    plan.launch(
        map_elements,
        (ceil_div(out.layout.size, _BLOCK),),
        out=target,
        operands=operands,
        sizes=sizes,
        count=out.layout.size,
        PROGRAM=instructions(formula),
        BLOCK=_BLOCK,
    )


PLANNERS: dict[str, Any] = {FORMULA: apply}
