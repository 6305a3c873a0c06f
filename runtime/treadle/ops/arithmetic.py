"""Elementwise signs, rounding, division, comparisons and bits, named as in the Array API."""

import math
from typing import Any

import numpy as np

from treadle.ops import elementwise_rules as rules
from treadle.ops import formulas
from treadle.ops.elementwise import elementwise
from treadle.ops.formulas import Expression, where
from treadle.ops.op import Call
from treadle_interfaces import DataType

_ALL_WHOLE = 2.0**23
"""Every float32 from here up is a whole number."""


def _is_signed(x: Expression) -> bool:
    return not x.dtype.startswith("uint")


@elementwise(rules.arithmetic)
def subtract(a: Expression, b: Expression) -> Any:
    return a - b


@elementwise(rules.arithmetic)
def multiply(a: Expression, b: Expression) -> Any:
    return a * b


@elementwise(rules.two_floats)
def divide(a: Expression, b: Expression) -> Any:
    return a / b


@elementwise(rules.one_number)
def positive(x: Expression) -> Any:
    return x


@elementwise(rules.one_number)
def negative(x: Expression) -> Any:
    return -x


@elementwise(rules.one_number)
def square(x: Expression) -> Any:
    return x * x


@elementwise(rules.one_float)
def reciprocal(x: Expression) -> Any:
    return 1.0 / x


@elementwise(rules.one_number)
def sign(x: Expression) -> Any:
    return where(x > 0, 1, where(x < 0, -1, x) if _is_signed(x) else x)


@elementwise(rules.float_test)
def signbit(x: Expression) -> Any:
    return formulas.copysign(1.0, x) < 0.0


@elementwise(rules.two_floats)
def copysign(a: Expression, b: Expression) -> Any:
    return formulas.copysign(a, b)


def _clipping(x: Any, low: Any, high: Any) -> Call:
    bounds = {name: each for name, each in (("min", low), ("max", high)) if each is not None}
    return rules.meeting(x=rules.not_bools("x", x), **bounds)


@elementwise(_clipping)
def clip(x: Expression, min: Expression | None = None, max: Expression | None = None) -> Any:
    raised = x if min is None else formulas.maximum(x, min)
    return raised if max is None else formulas.minimum(raised, max)


def nearest_whole(x: Expression) -> Expression:
    """Of a float. The addition itself rounds, with ties to even."""
    size = abs(x)
    return where(size < _ALL_WHOLE, formulas.copysign(size + _ALL_WHOLE - _ALL_WHOLE, x), x)


@elementwise(rules.one_number)
def round(x: Expression) -> Any:
    return nearest_whole(x) if x.dtype.is_float else x


@elementwise(rules.one_number)
def floor(x: Expression) -> Any:
    return formulas.floor(x) if x.dtype.is_float else x


@elementwise(rules.one_number)
def ceil(x: Expression) -> Any:
    return -formulas.floor(-x) if x.dtype.is_float else x


@elementwise(rules.one_number)
def trunc(x: Expression) -> Any:
    return formulas.copysign(formulas.floor(abs(x)), x) if x.dtype.is_float else x


def _overshoots(rest: Expression, divisor: Expression) -> Any:
    """Whether the quotient that was cut toward zero, and left this `rest`, is above the floor."""
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def _integer_division(a: Expression, b: Expression) -> tuple[Expression, Expression]:
    """The quotient, cut toward zero, and what is left. Both are 0 for a divisor of 0."""
    # A processor traps on a divisor of 0, and on -1 under the lowest integer.
    would_trap = ((b == 0) | (b == -1)) if _is_signed(b) else (b == 0)
    divisor = where(would_trap, 1, b)
    quotient = formulas.quotient(a, divisor)
    return where(would_trap, a * b, quotient), a - quotient * divisor


@elementwise(rules.arithmetic)
def floor_divide(a: Expression, b: Expression) -> Any:
    if a.dtype.is_integer:
        quotient, rest = _integer_division(a, b)
        return where(_overshoots(rest, b), quotient - 1, quotient)
    # The floor of `a / b` would be one too high where that rounds up to a whole number.
    rest = formulas.fmod(a, b)
    quotient = nearest_whole((a - rest) / b)
    floored = where(_overshoots(rest, b), quotient - 1.0, quotient)
    return where(b == 0.0, a / b, formulas.copysign(floored, formulas.copysign(1.0, a) * b))


@elementwise(rules.arithmetic)
def remainder(a: Expression, b: Expression) -> Any:
    rest = formulas.fmod(a, b) if a.dtype.is_float else _integer_division(a, b)[1]
    floored = where(_overshoots(rest, b), rest + b, rest)
    return formulas.copysign(floored, b) if a.dtype.is_float else floored


def _float_format(dtype: DataType) -> tuple[float, float, float]:
    """The gap above 1, the smallest positive value and the largest finite one."""
    if dtype is DataType.BFLOAT16:
        return 2.0**-7, 2.0**-133, (2 - 2.0**-7) * 2.0**127
    info = np.finfo(dtype.numpy)
    return float(info.eps), float(info.smallest_subnormal), float(info.max)


@elementwise(lambda a, b: rules.with_held_numbers(rules.two_floats(a, b)))
def nextafter(a: Expression, b: Expression) -> Any:
    gap, smallest, largest = _float_format(min(a.dtype, b.dtype, key=lambda each: each.itemsize))
    # A step of 0.625 to 1.25 gaps rounds to exactly one. Scaling keeps it from underflowing.
    is_tiny, scale = abs(a) < 2.0**-90, 2.0**40
    scaled = a * where(is_tiny, scale, 1.0)
    step, least = abs(scaled) * (0.625 * gap), where(is_tiny, smallest * scale, smallest)
    step = formulas.copysign(where(step < least, least, step), b - a)
    moved = (scaled + step) * where(is_tiny, 1 / scale, 1.0)
    moved = where(abs(a) == math.inf, largest, moved)
    moved = formulas.copysign(moved, where(a == 0.0, b, a))
    return where((a == b) | (b != b), b, moved)


@elementwise(rules.number_test)
def isnan(x: Expression) -> Any:
    return x != x


@elementwise(rules.number_test)
def isinf(x: Expression) -> Any:
    return abs(x) == math.inf if x.dtype.is_float else x != x


@elementwise(rules.number_test)
def isfinite(x: Expression) -> Any:
    return abs(x) < math.inf if x.dtype.is_float else x == x


@elementwise(rules.comparison)
def equal(a: Expression, b: Expression) -> Any:
    return a == b


@elementwise(rules.comparison)
def not_equal(a: Expression, b: Expression) -> Any:
    return a != b


@elementwise(rules.comparison)
def less(a: Expression, b: Expression) -> Any:
    return a < b


@elementwise(rules.comparison)
def less_equal(a: Expression, b: Expression) -> Any:
    return a <= b


@elementwise(rules.comparison)
def greater(a: Expression, b: Expression) -> Any:
    return a > b


@elementwise(rules.comparison)
def greater_equal(a: Expression, b: Expression) -> Any:
    return a >= b


@elementwise(rules.two_bools)
def logical_and(a: Expression, b: Expression) -> Any:
    return a & b


@elementwise(rules.two_bools)
def logical_or(a: Expression, b: Expression) -> Any:
    return a | b


@elementwise(rules.two_bools)
def logical_xor(a: Expression, b: Expression) -> Any:
    return a ^ b


@elementwise(rules.one_bool)
def logical_not(x: Expression) -> Any:
    return x == 0


@elementwise(rules.two_bit_patterns)
def bitwise_and(a: Expression, b: Expression) -> Any:
    return a & b


@elementwise(rules.two_bit_patterns)
def bitwise_or(a: Expression, b: Expression) -> Any:
    return a | b


@elementwise(rules.two_bit_patterns)
def bitwise_xor(a: Expression, b: Expression) -> Any:
    return a ^ b


@elementwise(rules.one_bit_pattern)
def bitwise_invert(x: Expression) -> Any:
    return -x - 1 if x.dtype.is_integer else x == 0


def _shift_count(count: Expression) -> tuple[Expression, Expression]:
    """Whether a count is within the dtype's width, and a count that always is."""
    width = 8 * count.dtype.itemsize
    fits = (count >= 0) & (count < width)
    return fits, where(fits, count, width - 1)


@elementwise(rules.two_integers)
def bitwise_left_shift(a: Expression, b: Expression) -> Any:
    fits, count = _shift_count(b)
    return where(fits, a << count, 0)


@elementwise(rules.two_integers)
def bitwise_right_shift(a: Expression, b: Expression) -> Any:
    fits, count = _shift_count(b)
    return a >> count if _is_signed(a) else where(fits, a >> count, 0)
