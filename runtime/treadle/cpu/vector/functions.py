"""Elementary functions of float32 tiles, good to a few units in the last place.

`normal_tail` loses more far out, where the rounding of `x * x` counts.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from treadle.cpu.vector.bridge import primitive
from treadle.cpu.vector.lanes import fma, minimum
from treadle.cpu.vector.tile import Tile, select
from treadle.ops.polynomials import fitted, horner

ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, and leaves that integer in the low bits."""

_LAST_DEVIATION = 13.27
"""Here `normal_tail` is exactly 0."""

_LN2_HIGH = 355 / 512  # So few bits that its product with any exponent is exact.


_polynomial: Callable[[Tile, Sequence[float]], Tile] = partial(horner, fma)


@primitive
def exp(x: Any) -> Any:
    """Results below 1e-37 become 0."""
    x = minimum(Tile.of(x, "float32"), 89.0)
    shifted = fma(x, 1 / math.log(2), ROUNDER)
    power = shifted - ROUNDER
    rest = fma(power, _LN2_HIGH - math.log(2), fma(power, -_LN2_HIGH, x))
    # Twice the series times half the power, because 2**128 is not a float32.
    series = _polynomial(rest, [2 / math.factorial(n) for n in range(7)])
    half_power = (shifted.bits_as("int32") + 126 << 23).bits_as("float32")
    return select(x < -86.0, 0.0, series * half_power)


def split_exponent(x: Tile) -> tuple[Tile, Tile]:
    """`power` and `m`, where a positive `x` is `2**power * m`, and `m * m` is from 1/2 to 2."""
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**24, x).bits_as("int32")
    biased = bits + (0x3F800000 - 0x3F3504F3) >> 23
    m = (bits - (biased - 127 << 23)).bits_as("float32")
    return (biased - 127).to("float32") - select(tiny, 24.0, 0.0), m


def or_log_of_edge(x: Tile, result: Tile) -> Tile:
    """`result` where `x` is positive and finite, and elsewhere what any logarithm gives."""
    return select(x > 0, select(x < math.inf, result, x), select(x == 0, -math.inf, math.nan))


def _logarithm(x: Tile, log_of_base: float) -> Tile:
    power, m = split_exponent(x)
    s = (m - 1) / (m + 1)  # log(m) is 2 * atanh(s).
    series = _polynomial(s * s, [2 / n / log_of_base for n in range(1, 10, 2)])
    return or_log_of_edge(x, fma(power, math.log(2) / log_of_base, s * series))


@primitive
def log(x: Tile) -> Tile:
    return _logarithm(x, 1)


@primitive
def log2(x: Tile) -> Tile:
    return _logarithm(x, math.log(2))


@primitive
def tanh(x: Tile) -> Tile:
    near_zero = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(abs(x) < 0.25, near_zero, 1 - 2 / (exp(x + x) + 1))


@primitive
def normal_tail(x: Tile) -> Tile:
    """The chance that a standard normal value exceeds `x`, for `x` from 0 up."""
    x = minimum(x, _LAST_DEVIATION)

    # It is exp(-x**2 / 2) * t * p(t) for t = 1 / (x + 4), and p is nearly a polynomial.
    def smooth_part(t: float) -> float:
        z = (1 / t - 4) / math.sqrt(2)
        return math.erfc(z) * math.exp(z * z) / 2 / t

    t, square, rate = 1 / (x + 4), x * x, -0.5 / math.log(2)
    shifted = fma(square, rate, ROUNDER + 127)
    rest = fma(square, rate, ROUNDER + 127 - shifted)
    power = (shifted.bits_as("int32") << 23).bits_as("float32")
    bell = _polynomial(rest, fitted(np.exp2, 5, -0.5, 0.5)) * power
    smooth = _polynomial(t, fitted(smooth_part, 8, 1 / (_LAST_DEVIATION + 4), 1 / 4))
    tail: Tile = bell * t * smooth
    return tail


def _half_angle(turns: Tile, odd: bool) -> Tile:
    """The sine or cosine of half of an angle given in float64 turns."""
    half = ((turns - (turns + 1.5 * 2**52 - 1.5 * 2**52)) * math.pi).to("float32")
    terms = [(-1) ** n / math.factorial(2 * n + odd) for n in range(7)]
    series = _polynomial(half * half, terms)
    return half * series if odd else series


@primitive
def sin_turns(turns: Tile) -> Tile:
    return _half_angle(turns, True) * _half_angle(turns, False) * 2


@primitive
def cos_turns(turns: Tile) -> Tile:
    sine, cosine = _half_angle(turns, True), _half_angle(turns, False)
    return (cosine - sine) * (cosine + sine)
