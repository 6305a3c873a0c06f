"""The records of ops that work along an axis."""

from math import inf, isnan, nan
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


def log_shares(row: Array) -> Any:
    return row if (row == -inf).all() else row - np.logaddexp.reduce(row)


def cumulative_sum(x: Array, axis: int | None = None, include_initial: bool = False) -> Array:
    rows = np.moveaxis(x, axis or 0, -1)
    ends = range(0 if include_initial else 1, rows.shape[-1] + 1)
    sums = np.empty((*rows.shape[:-1], len(ends)), "f8" if x.dtype.kind == "f" else "i8")
    for at, end in enumerate(ends):
        sums[..., at] = rows[..., :end].sum(-1, sums.dtype)
    return np.moveaxis(sums, -1, axis or 0)


def argsort(x: Array, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    def order(row: Array) -> list[int]:
        keys = [(1, 0) if isnan(value) else (0, value) for value in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)

    return by_rows(order, x, axis).astype(np.int64)


def sort(x: Array, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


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


def draw_cumulative_sum(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(1), 0.5)
    axis = None if x.ndim == 1 else draw.axis(x.ndim)
    return {"x": x, "axis": axis, "include_initial": draw.pick(False, True)}


def draw_sort(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(1), 2)
    if x.size and draw.pick(False, True):  # So that many are equal.
        x = draw.random.choice(x.ravel()[:5], x.shape)
    return {"x": x, "axis": draw.pick(-1, draw.axis(x.ndim)), "descending": draw.pick(False, True)}


_AWKWARD = f32([nan, 0.0, -0.0, inf, -nan, -inf, -1])
_NO_SORT: Refusals = [
    *NO_AXIS,
    (ShapeError, [float_ones()]),
    (DTypeError, [float_ones(2), 0, "up"]),
]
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
        "log_softmax",
        lambda x, axis=-1: by_rows(log_shares, x, axis),
        draw_softmax,
        NOT_FLOAT + NO_AXIS,
        known=[
            Known("large", {"x": f32([1000, 1001])}, [-1.313262, -0.313262]),
            Known("past exp's range", {"x": f32([0, -200, -inf])}, [0, -200, -inf]),
            Known("all -inf", {"x": f32([-inf, -inf])}, [-inf, -inf]),
            Known("NaN", {"x": f32([[1, nan], [0, -inf]])}, [[nan, nan], [0, -inf]]),
        ],
    ),
    OpRecord(
        "cumulative_sum",
        cumulative_sum,
        draw_cumulative_sum,
        [*NO_AXIS, (ShapeError, [float_ones(2, 3)]), (ShapeError, [float_ones()])],
        ALL,
        known=[
            Known("initial", {"x": i32([1, 2, 3]), "include_initial": True}, [0, 1, 3, 6]),
            Known("only initial", {"x": f32([]), "include_initial": True}, [0]),
            Known("columns", {"x": TWO_BY_TWO, "axis": 0}, [[1, 2], [4, 6]]),
            Known("int32 adds in int64", {"x": i32([2**31 - 1] * 2)}, [2**31 - 1, 2**32 - 2]),
            Known("not finite", {"x": f32([1, inf, -inf, 1])}, [1, inf, nan, nan]),
        ],
    ),
    OpRecord(
        "sort",
        sort,
        draw_sort,
        _NO_SORT,
        ALL,
        exact,
        known=[
            Known("NaN is last", {"x": _AWKWARD}, [-inf, -1, 0, 0, inf, nan, nan]),
            Known(
                "NaN is first", {"x": _AWKWARD, "descending": True}, [nan, nan, inf, 0, 0, -1, -inf]
            ),
        ],
    ),
    OpRecord(
        "argsort",
        argsort,
        draw_sort,
        _NO_SORT,
        ALL,
        known=[
            Known("ties rising", {"x": _AWKWARD}, [5, 6, 1, 2, 3, 0, 4]),
            Known("ties falling", {"x": _AWKWARD, "descending": True}, [0, 4, 3, 1, 2, 6, 5]),
            Known(
                "past 32 bits", {"x": np.array([2**32, 2**31, -1, 1, -(2**63)])}, [4, 2, 3, 1, 0]
            ),
        ],
    ),
)
