"""Elementwise powers, logarithms, and circular and hyperbolic functions.

Each is good to a few units in float32's last place. Where the textbook formula would cancel or
overflow, that range has a formula of its own.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ops import elementwise_rules as rules
from treadle.ops import formulas
from treadle.ops.arithmetic import nearest_whole, signbit
from treadle.ops.elementwise import elementwise
from treadle.ops.formulas import Expression, copysign, where
from treadle.ops.polynomials import fitted, horner

_FAR_FROM_ONE = 2.0**13
"""From here up, adding 1 to a square changes nothing."""


def _series(
    t: Expression, fn: Callable[[float], float], degree: int, low: float, high: float
) -> Any:
    """`fn(t)`, for `t` from `low` to `high`. Its constant term is exact, so tiny inputs are too."""
    at_zero = fn(1e-300)
    slopes = fitted(lambda t: (fn(t) - at_zero) / t, degree - 1, low, high)
    return horner(formulas.fma, t, np.array([at_zero, *slopes], np.float32).tolist())


def _odd_ratio(square: Expression, fn: Callable[[float], float], degree: int, reach: float) -> Any:
    """`fn(x) / x` for an odd function, given the square of an `x` within `reach` of zero."""
    return _series(square, lambda t: fn(math.sqrt(t)) / math.sqrt(t), degree, 0, reach**2)


def _integer_power(a: Expression, b: Expression) -> Expression:
    if a.dtype.startswith("uint"):
        return formulas.power(a, b)
    # A negative power is a fraction, which is cut to 0, unless the base is 1 or -1.
    power = formulas.power(a, where(b < 0, b & 1, b))
    return where((b < 0) & (a != 1) & (a != -1), 0, power)


@elementwise(rules.arithmetic)
def pow(a: Expression, b: Expression) -> Any:
    if a.dtype.is_integer:
        return _integer_power(a, b)
    size = where((b == 0.0) | (a == 1.0), 1.0, formulas.power(abs(a), b))
    size = where((a == -1.0) & (b == b), 1.0, size)
    half = b * 0.5
    if_whole = where(nearest_whole(half) == half, size, copysign(size, a))
    if_fraction = where((a < 0.0) & (a > -math.inf), math.nan, size)
    return where(nearest_whole(b) == b, if_whole, if_fraction)


@elementwise(rules.one_float)
def rsqrt(x: Expression) -> Any:
    return 1.0 / formulas.sqrt(x)


@elementwise(rules.two_floats)
def hypot(a: Expression, b: Expression) -> Any:
    # A power of two brings the squares into range, and rounds nothing.
    size = abs(a) + abs(b)
    scale = where(size > 2.0**50, 2.0**-80, where(size < 2.0**-50, 2.0**100, 1.0))
    x, y = a * scale, b * scale
    length = formulas.sqrt(x * x + y * y) / scale
    return where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)


@elementwise(rules.one_float)
def expm1(x: Expression) -> Any:
    near_zero = x * _series(x, lambda t: math.expm1(t) / t, 8, -1, 1)
    return where(abs(x) < 1.0, near_zero, formulas.exp(x) - 1.0)


@elementwise(rules.one_float)
def log1p(x: Expression) -> Any:
    total = x + 1.0
    lost = x - (total - 1.0)  # What rounding took from the total, whose log has slope 1 / total.
    logarithm = formulas.log(total) + where(abs(x) < 1.0, lost / total, 0.0)
    return where(total == 1.0, x, logarithm)


@elementwise(rules.one_float)
def log2(x: Expression) -> Any:
    return formulas.log2(x)


@elementwise(rules.one_float)
def log10(x: Expression) -> Any:
    return formulas.log2(x) * math.log10(2)


def _log1p_exp(x: Expression) -> Any:
    """`log(1 + exp(x))`, for `x` up to 0."""
    power = formulas.exp(x)
    return power * _series(power, lambda t: math.log1p(t) / t, 9, 0, 1)


@elementwise(rules.two_floats)
def logaddexp(a: Expression, b: Expression) -> Any:
    distance = where(a == b, 0.0, abs(a - b))  # Equal infinities would give NaN.
    return formulas.maximum(a, b) + _log1p_exp(-distance)


@elementwise(rules.one_float)
def softplus(x: Expression) -> Any:
    return formulas.maximum(x, 0.0) + _log1p_exp(-abs(x))


@elementwise(rules.one_float)
def sigmoid(x: Expression) -> Any:
    return 1.0 / (formulas.exp(-x) + 1.0)


@elementwise(rules.one_float)
def erf(x: Expression) -> Any:
    far = 1.0 - 2.0 * formulas.normal_tail(abs(x) * math.sqrt(2))
    return where(abs(x) >= 1.0, copysign(far, x), x * _odd_ratio(x * x, math.erf, 6, 1))


@elementwise(rules.one_float)
def sin(x: Expression) -> Any:
    return formulas.sin(x)


@elementwise(rules.one_float)
def cos(x: Expression) -> Any:
    return formulas.cos(x)


@elementwise(rules.one_float)
def tan(x: Expression) -> Any:
    return formulas.sin(x) / formulas.cos(x)


def _small_asin(x: Expression) -> tuple[Expression, Expression]:
    """Whether `abs(x)` is over a half, and then `acos(abs(x)) / 2`, or otherwise `asin(x)`."""
    is_steep = abs(x) > 0.5
    square = where(is_steep, (1.0 - abs(x)) * 0.5, x * x)
    sine = where(is_steep, formulas.sqrt(square), x)
    return is_steep, sine * _odd_ratio(square, math.asin, 5, 0.5)


@elementwise(rules.one_float)
def asin(x: Expression) -> Any:
    is_steep, angle = _small_asin(x)
    return where(is_steep, copysign(math.pi / 2 - 2.0 * angle, x), angle)


@elementwise(rules.one_float)
def acos(x: Expression) -> Any:
    is_steep, angle = _small_asin(x)
    return where(is_steep, where(x > 0.0, 2.0 * angle, math.pi - 2.0 * angle), math.pi / 2 - angle)


def _first_quadrant(is_steep: Expression, slope: Expression) -> Expression:
    """The angle of a `slope` up to 1, which is measured from the vertical if it `is_steep`."""
    angle = slope * _odd_ratio(slope * slope, math.atan, 9, 1)
    return where(is_steep, math.pi / 2 - angle, angle)


@elementwise(rules.one_float)
def atan(x: Expression) -> Any:
    is_steep = abs(x) > 1.0
    return copysign(_first_quadrant(is_steep, where(is_steep, 1.0 / abs(x), abs(x))), x)


@elementwise(rules.two_floats)
def atan2(a: Expression, b: Expression) -> Any:
    rise, run = abs(a), abs(b)
    is_steep = rise > run
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    slope = where(rise == run, where(run == 0.0, 0.0, 1.0), slope)  # 0 / 0 and inf / inf.
    angle = _first_quadrant(is_steep, slope)
    return copysign(where(signbit.expression(b), math.pi - angle, angle), a)


def _half_exp(size: Expression) -> Any:
    """`exp(size) / 2`, which is finite a little further than `exp(size)` is."""
    is_large = size > 80.0
    return formulas.exp(where(is_large, size - 2.0, size)) * where(is_large, math.e**2 / 2, 0.5)


@elementwise(rules.one_float)
def sinh(x: Expression) -> Any:
    half = _half_exp(abs(x))
    near_zero = x * _odd_ratio(x * x, math.sinh, 4, 1)
    return where(abs(x) < 1.0, near_zero, copysign(half - 0.25 / half, x))


@elementwise(rules.one_float)
def cosh(x: Expression) -> Any:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _log_of_sum(size: Expression, excess: Expression) -> Any:
    """`log(size + root)` for a root near `size`, given by how much that sum exceeds 1."""
    is_far = size > _FAR_FROM_ONE  # The sum is then twice the size, and its square may overflow.
    return log1p.expression(where(is_far, size - 1.0, excess)) + where(is_far, math.log(2), 0.0)


@elementwise(rules.one_float)
def asinh(x: Expression) -> Any:
    size, square = abs(x), x * x
    return copysign(_log_of_sum(size, size + square / (formulas.sqrt(square + 1.0) + 1.0)), x)


@elementwise(rules.one_float)
def acosh(x: Expression) -> Any:
    over = x - 1.0
    return where(x < 1.0, math.nan, _log_of_sum(x, over + formulas.sqrt(over * (x + 1.0))))


@elementwise(rules.one_float)
def atanh(x: Expression) -> Any:
    size = abs(x)
    return copysign(0.5 * log1p.expression((size + size) / (1.0 - size)), x)
