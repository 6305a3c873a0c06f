"""The records of elementwise signs, rounding, division, comparisons and bits."""

from math import inf, nan
from typing import Any

import numpy as np

from treadle_interfaces import DataType, DTypeError, ShapeError
from treadle_testkit.conformance.functions import BOOLS, INTEGERS, function
from treadle_testkit.conformance.record import (
    ALL,
    NUMBERS,
    Known,
    OpRecord,
    exact,
    f32,
    float_ones,
    int_zeros,
    trues,
)
from treadle_testkit.conformance.samples import Arguments, Array, Draw


def clip(x: Array, min: Any = None, max: Any = None) -> Any:
    raised = x if min is None else np.maximum(x, min)
    return raised if max is None else np.minimum(raised, max)


def draw_clip(draw: Draw) -> Arguments:
    shape = draw.shape()
    low, high = (draw.array(draw.part_of(shape)) for _ in range(2))
    bounds: Any = draw.pick({"min": 0, "max": 1}, {"min": low}, {"min": 0, "max": high}, {})
    return {"x": draw.array(shape), **bounds}


def nextafter(a: Any, b: Any) -> Any:
    """References see only float64, so this is float32's. `ElementwiseTests` has the half types."""
    return np.nextafter(np.float32(a), np.float32(b)).astype(np.float64)


_HALVES = -1.5, -0.5, 0.5, 2.5, 2.75
_ORDERS = (0, 1), (1, 1), (2, 1), (nan, nan)
_TRUTHS = (0, 0), (0, 1), (1, 0), (1, 1)
_BITS = INTEGERS + BOOLS


def _at(inputs: tuple[Any, ...], *results: float) -> dict[Any, float]:
    return dict(zip(inputs, results, strict=True))


RECORDS = (
    function("subtract", np.subtract, {(1, 3): -2, (inf, inf): nan}, NUMBERS),
    function("multiply", np.multiply, {(2, -3): -6, (0, inf): nan}, NUMBERS),
    function("divide", np.divide, {(3, 2): 1.5, (-1, 0): -inf}),
    function("positive", np.positive, {-2: -2}, NUMBERS, exact),
    function("negative", np.negative, {2: -2, -inf: inf}, NUMBERS, exact),
    function("square", np.square, {-3: 9}, NUMBERS),
    function("reciprocal", np.reciprocal, {4: 0.25, 0: inf}),
    function(
        "sign",
        lambda x: np.where(x == 0, x, np.sign(x)),
        {-3: -1, 0: 0, 0.1: 1, nan: nan},
        NUMBERS,
        exact,
    ),
    function("signbit", np.signbit, {-0.0: True, 1: False, -inf: True}),
    function("copysign", np.copysign, {(2, -0.0): -2, (-3, 1): 3}, tolerance=exact),
    OpRecord(
        "clip",
        clip,
        draw_clip,
        [
            (DTypeError, [trues(3), 0, 1]),
            (DTypeError, [int_zeros(3), 0.5]),
            (ShapeError, [float_ones(3), float_ones(2)]),
        ],
        NUMBERS,
        exact,
        known=[
            Known("both", {"x": f32([-inf, 0.5, 7, nan]), "min": 0, "max": 6}, [0, 0.5, 6, nan]),
            Known("crossed bounds", {"x": f32([0, 9]), "min": 2, "max": 1}, [1, 1]),
            Known("a NaN bound", {"x": f32([0]), "max": nan}, [nan]),
        ],
    ),
    function("round", np.round, _at(_HALVES, -2, 0, 0, 2, 3), NUMBERS, exact),
    function(
        "floor",
        lambda x: np.floor(x) if x.dtype.kind == "f" else x,
        _at(_HALVES, -2, -1, 0, 2, 2),
        NUMBERS,
        exact,
    ),
    function(
        "ceil",
        lambda x: np.ceil(x) if x.dtype.kind == "f" else x,
        _at(_HALVES, -1, 0, 1, 3, 3),
        NUMBERS,
        exact,
    ),
    function(
        "trunc",
        lambda x: np.trunc(x) if x.dtype.kind == "f" else x,
        _at(_HALVES, -1, 0, 0, 2, 2),
        NUMBERS,
        exact,
    ),
    function("floor_divide", np.floor_divide, {(-7, 2): -4, (1, 0.1): 9, (1, 0): inf}, NUMBERS),
    function(
        "remainder", np.remainder, {(-7, 2): 1, (7, -2): -1, (2.0**100, 3): 1, (1, 0): nan}, NUMBERS
    ),
    function(
        "nextafter",
        nextafter,
        {(2**24, inf): 2**24 + 2, (2**24, 0): 2**24 - 1},
        [DataType.FLOAT32],
        exact,
    ),
    function("isnan", np.isnan, {nan: True, inf: False}, NUMBERS),
    function("isinf", np.isinf, {nan: False, -inf: True, 3e38: False}, NUMBERS),
    function("isfinite", np.isfinite, {nan: False, -inf: False, 3e38: True}, NUMBERS),
    function("equal", np.equal, _at(_ORDERS, 0, 1, 0, 0), ALL),
    function("not_equal", np.not_equal, _at(_ORDERS, 1, 0, 1, 1), ALL),
    function("less", np.less, _at(_ORDERS, 1, 0, 0, 0), ALL),
    function("less_equal", np.less_equal, _at(_ORDERS, 1, 1, 0, 0), ALL),
    function("greater", np.greater, _at(_ORDERS, 0, 0, 1, 0), ALL),
    function("greater_equal", np.greater_equal, _at(_ORDERS, 0, 1, 1, 0), ALL),
    function("logical_and", np.logical_and, _at(_TRUTHS, 0, 0, 0, 1), BOOLS),
    function("logical_or", np.logical_or, _at(_TRUTHS, 0, 1, 1, 1), BOOLS),
    function("logical_xor", np.logical_xor, _at(_TRUTHS, 0, 1, 1, 0), BOOLS),
    function("logical_not", np.logical_not, {0: 1, 1: 0}, BOOLS),
    function("bitwise_and", np.bitwise_and, {(12, 10): 8, (-1, 5): 5}, _BITS),
    function("bitwise_or", np.bitwise_or, {(12, 10): 14, (-1, 5): -1}, _BITS),
    function("bitwise_xor", np.bitwise_xor, {(12, 10): 6, (-1, 5): -6}, _BITS),
    function("bitwise_invert", np.invert, {0: -1, 5: -6}, _BITS),
    function("bitwise_left_shift", np.left_shift, {(3, 2): 12, (1, 32): 0, (1, -1): 0}, INTEGERS),
    function(
        "bitwise_right_shift", np.right_shift, {(-7, 1): -4, (9, 32): 0, (-9, 32): -1}, INTEGERS
    ),
)
