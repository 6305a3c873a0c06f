"""Functions of tiles whose inner steps need more bits than a float32 has.

Some have a slow path for rare inputs. A lane's result never depends on which path its neighbours
made the register take.
"""

import math
from collections.abc import Callable

from llvmlite import ir

from treadle.cpu.vector.functions import or_log_of_edge, split_exponent
from treadle.cpu.vector.lanes import fma, maximum, minimum, true_lanes
from treadle.cpu.vector.tile import Operand, Tile, combine, either, intrinsic, select, unified
from treadle.ops.polynomials import fitted, horner

_ROUNDER = 1.5 * 2**52
"""Adding this rounds a float64 to an integer, and leaves that integer in the low bits."""

_TWO_OVER_PI = 0xA2F9836_E4E4415_29FC275_7D1F534_DDC0DB6_295993C_439041F_E5163AB
"""Its first 224 bits after the point."""
_ONE_OVER_PI = [
    (_TWO_OVER_PI >> low & 0xFFFFFFF) * 2.0 ** (low - 225) for low in range(196, -1, -28)
]
"""In pieces of 28 bits, largest first. A piece times a float32 is exact in float64."""
_LARGE_ANGLE = 2.0**17

_QUOTIENT_BITS = 26
"""A quotient of this many bits times a float32 is exact in float64."""
_EXPONENT_SPAN = 277
"""The largest float32 is less than 2 to this power times the smallest."""
_USUAL_EXPONENT_BITS = 4


def _unless_rare(
    is_rare: Callable[..., Tile],
    usual: Callable[..., Tile],
    rare: Callable[..., Tile],
    *tiles: Tile,
) -> Tile:
    """`usual(*tiles)`, except that the lanes for which `is_rare` get `rare(*tiles)`."""
    kind = tiles[0].kind

    def register(*values: ir.Value) -> ir.Value:
        own = [Tile(kind, [[value]]) for value in values]
        lanes, result = is_rare(*own), usual(*own)
        none_is_rare = (true_lanes(lanes) == 0).value
        return either(
            none_is_rare, lambda: result.value, lambda: select(lanes, rare(*own), result).value
        )

    return combine(kind, register, *tiles)


def _nearest(x: Tile) -> Tile:
    return x + _ROUNDER - _ROUNDER


def copysign(a: Operand, b: Operand) -> Tile:
    def register(size: ir.Value, sign: ir.Value) -> ir.Value:
        return intrinsic("copysign", size.type, size, sign, of=[size.type])

    return combine("float32", register, *unified(a, b))


def _sin_pi(whole: Tile, rest: Tile) -> Tile:
    """The sine of `pi * (whole + rest)`, for a `rest` up to about a half."""

    def ratio(square: float) -> float:
        return math.sin(math.pi * math.sqrt(square)) / math.sqrt(square)

    sine: Tile = rest * horner(fma, rest * rest, fitted(ratio, 4, 0, 0.501**2))
    flips = (whole + _ROUNDER).bits_as("int64") << 63
    return (sine.bits_as("int64") ^ flips).bits_as("float64").to("float32")


def _shifted_sine(x: Tile, half_turns: float) -> Tile:
    """The sine of `x + pi * half_turns`."""

    def usual(x: Tile) -> Tile:
        wide = x.to("float64")
        head = fma(wide, _ONE_OVER_PI[0], half_turns)
        whole = _nearest(head)
        return _sin_pi(whole, fma(wide, sum(_ONE_OVER_PI[1:]), head - whole))

    def large(x: Tile) -> Tile:
        """Payne and Hanek's reduction: drop the full turns from each exact partial product."""
        wide = x.to("float64")
        whole = wide - wide  # 0, or NaN for an infinite angle.
        rest = whole + half_turns
        for piece in _ONE_OVER_PI:
            term = wide * piece
            rest += select(abs(term) < 2.0**52, term - _nearest(term * 0.5) * 2, 0.0)
            carry = _nearest(rest)
            whole, rest = whole + carry, rest - carry
        return _sin_pi(whole, rest)

    return _unless_rare(lambda x: abs(x) > _LARGE_ANGLE, usual, large, x)


def sin(x: Tile) -> Tile:
    return select(abs(x) < 2.0**-12, x, _shifted_sine(x, 0.0))  # This keeps the sign of a zero.


def cos(x: Tile) -> Tile:
    return _shifted_sine(x, 0.5)


def fmod(a: Tile, b: Tile) -> Tile:
    """Exact, by long division with digits of `_QUOTIENT_BITS` bits."""

    def divided(a: Tile, b: Tile, bits: int = _QUOTIENT_BITS) -> Tile:
        rest, divisor = a.to("float64"), b.to("float64")
        for place in reversed(range(0, bits, _QUOTIENT_BITS)):
            multiple = divisor * 2.0**place
            rest -= _nearest(rest / multiple) * multiple
        return select(rest < 0, rest + divisor, rest).to("float32")

    rest = _unless_rare(
        lambda a, b: a > b * 2.0**_QUOTIENT_BITS,
        divided,
        lambda a, b: divided(a, b, _EXPONENT_SPAN),
        abs(a),
        abs(b),
    )
    return select(abs(a) < abs(b), a, copysign(rest, a))


def quotient(a: Tile, b: Tile) -> Tile:
    """Processors divide integers one lane at a time, but float64 is exact for 32 bits."""
    a, b = unified(a, b)
    return (a.to("float64") / b.to("float64")).to("int32") if a.kind == "int32" else a / b


def _float_power(a: Tile, b: Tile) -> Tile:
    """`2 ** (b * log2(a))`. The exponent magnifies the error of the logarithm 128 times."""

    def ratio(square: float) -> float:
        return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square) / math.log(2)

    power, m = split_exponent(a)
    s = (m - 1).to("float64") / (m.to("float64") + 1)
    power = or_log_of_edge(a, power).to("float64")
    logarithm = fma(s, horner(fma, s * s, fitted(ratio, 4, 0, 0.03)), power)
    exponent = maximum(minimum(logarithm * b.to("float64"), 200.0), -200.0)
    shifted = exponent + (_ROUNDER + 1023)
    scale = (shifted.bits_as("int64") << 52).bits_as("float64")
    rest = exponent - (shifted - (_ROUNDER + 1023))
    result: Tile = horner(fma, rest, fitted(math.exp2, 6, -0.5, 0.5)) * scale
    return result.to("float32")


def _integer_power(a: Tile, b: Tile, bits: int) -> Tile:
    """Square and multiply, for the low `bits` of the exponent."""
    result = select((b & 1) != 0, a, 1)
    for bit in range(1, bits):
        a = a * a
        result = select((b & (1 << bit)) != 0, result * a, result)
    return result


def power(a: Tile, b: Tile) -> Tile:
    a, b = unified(a, b)
    if a.is_float:
        return _float_power(a, b)
    return _unless_rare(
        lambda a, b: b >= 1 << _USUAL_EXPONENT_BITS,
        lambda a, b: _integer_power(a, b, _USUAL_EXPONENT_BITS),
        lambda a, b: _integer_power(a, b, 31 if a.kind == "int32" else 63),
        a,
        b,
    )
