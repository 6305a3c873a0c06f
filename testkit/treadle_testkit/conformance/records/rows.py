"""The records of ops that work along an axis."""

from math import inf, nan
from typing import Any

import numpy as np

from treadle_interfaces import (
    DTypeError,
    InvalidArgumentError,
    ShapeError,
)
from treadle_testkit.conformance.record import (
    ALL,
    NO_AXIS,
    NOT_FLOAT,
    TWO_BY_TWO,
    Known,
    OpRecord,
    Refusals,
    by_rows,
    exact,
    f16,
    f32,
    float_ones,
    i32,
    int_zeros,
    rounded_twice,
    shares,
)
from treadle_testkit.conformance.samples import Arguments, Array, Draw


def softmax(x: Array, axis: int = -1) -> Array:
    return by_rows(shares, x, axis)


def layer_norm(x: Array, weight: Array, bias: Array | None = None, eps: float = 1e-5) -> Any:
    normal = by_rows(lambda row: (row - row.mean()) / np.sqrt(row.var() + eps), x)
    return normal * weight + (0 if bias is None else bias)


def rms_norm(x: Array, weight: Array, eps: float = 1e-6) -> Any:
    return by_rows(lambda row: row / np.sqrt(row @ row / len(row) + eps), x) * weight


def add_rms_norm(x: Array, residual: Array, weight: Array, eps: float = 1e-6) -> Any:
    return rms_norm(x + residual, weight, eps), x + residual


def total(x: Array, axis: int | None = None, keepdims: bool = False) -> Any:
    return np.sum(x if x.dtype.kind == "f" else x.astype(np.int64), axis, keepdims=keepdims)


def mean(x: Array, axis: int | None = None, keepdims: bool = False) -> Any:
    return total(x, axis, keepdims) / total(np.ones_like(x), axis, keepdims)


def draw_softmax(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(1), 4)
    return {"x": x, "axis": draw.pick(-1, draw.axis(x.ndim))}


def draw_rms_norm(draw: Draw) -> Arguments:
    shape = draw.shape(1)
    eps = draw.pick(1e-5, 0.25)
    return {"x": draw.array(shape, 3), "weight": draw.weight(shape[-1]), "eps": eps}


def draw_layer_norm(draw: Draw) -> Arguments:
    args = draw_rms_norm(draw)
    return args | {"bias": draw.pick(draw.weight(len(args["weight"])), None)}


def draw_add_rms_norm(draw: Draw) -> Arguments:
    args = draw_rms_norm(draw)
    return args | {"residual": draw.array(args["x"].shape)}


def draw_reduction(draw: Draw, filled: bool = False) -> Arguments:
    x = draw.array(draw.shape(filled=filled), 0.5)
    axis = draw.pick(None, draw.axis(x.ndim), draw.axis(x.ndim)) if x.ndim else None
    axis = -1 if filled and not x.size else axis
    return {"x": x, "axis": axis, "keepdims": draw.pick(False, True)}


def draw_max(draw: Draw) -> Arguments:
    return draw_reduction(draw, filled=True)


_NO_NORM: Refusals = [
    (ShapeError, [float_ones(2, 3), float_ones(2)]),
    (DTypeError, [int_zeros(2, 3), float_ones(3)]),
]

RECORDS = (
    OpRecord(
        "softmax",
        softmax,
        draw_softmax,
        NOT_FLOAT + NO_AXIS,
        known=[
            Known("long run of -inf", {"x": f32([-inf] * 4096 + [0])}, [0] * 4096 + [1]),
            Known("all -inf", {"x": f32([-inf, -inf])}, [0, 0]),
            Known("large", {"x": f32([1000, 1001])}, [0.268941, 0.731059]),
            Known("NaN", {"x": f32([[1, nan], [0, 0]])}, [[nan, nan], [0.5, 0.5]]),
        ],
    ),
    OpRecord(
        "layer_norm",
        layer_norm,
        draw_layer_norm,
        [*_NO_NORM, (ShapeError, [float_ones(2, 3), float_ones(3), float_ones(2)])],
        mixes=True,
        known=[
            Known(
                "far from zero",
                {"x": f32([40000, 40001, 40002, 40003]), "weight": float_ones(4)},
                [-1.3416, -0.4472, 0.4472, 1.3416],
                1e-4,
            )
        ],
    ),
    OpRecord(
        "rms_norm",
        rms_norm,
        draw_rms_norm,
        [*_NO_NORM, (InvalidArgumentError, [float_ones(3), float_ones(3), -1.0])],
        mixes=True,
        known=[
            Known("float16 squares", {"x": f16([1000] * 4), "weight": f16([1] * 4)}, [1] * 4),
            Known("zeros", {"x": f32([0, 0]), "weight": float_ones(2)}, [0, 0]),
        ],
    ),
    OpRecord(
        "add_rms_norm",
        add_rms_norm,
        draw_add_rms_norm,
        [
            (ShapeError, [float_ones(2, 3), float_ones(3), float_ones(3)]),
            (DTypeError, [float_ones(3), int_zeros(3), float_ones(3)]),
        ],
        tolerance=rounded_twice,
        mixes=True,
        known=[
            Known(
                "norm then sum",
                {"x": f32([1, 3]), "residual": f32([0, 4]), "weight": f32([5, 10]), "eps": 0},
                ([1, 14], [1, 7]),
            )
        ],
    ),
    OpRecord(
        "sum",
        total,
        draw_reduction,
        NO_AXIS,
        ALL,
        known=[
            Known("float16 adds in float32", {"x": f16([1] * 3000)}, 3000),
            Known("int32 adds in int64", {"x": i32([2**31 - 1] * 2)}, 2**32 - 2),
        ],
    ),
    OpRecord(
        "mean",
        mean,
        draw_reduction,
        NOT_FLOAT + NO_AXIS,
        known=[
            Known("float16 near its largest", {"x": f16([60000] * 4)}, 60000),
            Known("columns", {"x": TWO_BY_TWO, "axis": 0}, [2, 3]),
        ],
    ),
    OpRecord(
        "max",
        lambda x, axis=None, keepdims=False: np.maximum.reduce(x, axis, keepdims=keepdims),
        draw_max,
        [*NO_AXIS, (ShapeError, [float_ones(2, 0), 1])],
        ALL,
        exact,
        known=[Known("NaN", {"x": f32([[3, nan, 5], [-inf, -3, -2]]), "axis": 1}, [nan, -2])],
    ),
)
