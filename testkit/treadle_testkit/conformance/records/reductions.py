"""The records of reductions."""

from functools import partial
from math import inf, nan
from typing import Any

import numpy as np

from treadle_interfaces import InvalidArgumentError, ShapeError
from treadle_testkit.conformance.record import (
    ALL,
    NO_AXIS,
    NOT_FLOAT,
    TWO_BY_TWO,
    Known,
    OpRecord,
    Refusals,
    exact,
    f16,
    f32,
    float_ones,
    i32,
)
from treadle_testkit.conformance.samples import Arguments, Array, Draw


def folded(how: np.ufunc, x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    return how.reduce(x, axis, keepdims=keepdims)


def accumulated(how: np.ufunc, x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    return folded(how, x if x.dtype.kind == "f" else x.astype(np.int64), axis, keepdims)


total = partial(accumulated, np.add)


def mean(x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    return total(x, axis, keepdims) / total(np.ones_like(x), axis, keepdims)


def var(x: Array, axis: Any = None, keepdims: bool = False, correction: float = 0.0) -> Any:
    freedom = total(np.ones_like(x), axis, keepdims) - correction
    squares = total((x - mean(x, axis, True)) ** 2, axis, keepdims)
    return np.where(freedom > 0, squares / freedom, nan)


def argmin(x: Array, axis: int | None = -1, keepdims: bool = False) -> Any:
    is_least = (x == folded(np.minimum, x, axis, True)) | (x != x)
    return np.argmax(is_least, axis, keepdims=keepdims)


def draw_reduction(draw: Draw, filled: bool = False) -> Arguments:
    x = draw.array(draw.shape(filled=filled), 0.5)
    several = tuple(at - draw.pick(0, x.ndim) for at in range(x.ndim) if draw.pick(1, 1, 0))
    axis = draw.pick(None, draw.axis(x.ndim), draw.axis(x.ndim), several[::-1]) if x.ndim else None
    axis = -1 if filled and not x.size else axis
    return {"x": x, "axis": axis, "keepdims": draw.pick(False, True)}


draw_extreme = partial(draw_reduction, filled=True)


def draw_prod(draw: Draw) -> Arguments:
    """Floats are near 1 or -1 and integers are odd, so that long products do not become zero."""
    args = draw_reduction(draw)
    x = args["x"]
    if draw.dtype.is_float:
        wide = x.astype(np.float64)
        args["x"] = np.asarray(np.copysign(1, wide) + wide / 8, x.dtype)
    elif draw.dtype.is_integer:
        args["x"] = np.asarray(x | 1)
    return args


def draw_var(draw: Draw) -> Arguments:
    return draw_reduction(draw) | {"correction": draw.pick(0, 1, 1.5)}


def draw_argmin(draw: Draw) -> Arguments:
    args = draw_extreme(draw)
    if draw.dtype.is_float:  # So that many are equal.
        args["x"] = np.asarray(np.floor(args["x"]))
    return args | {"axis": None} if isinstance(args["axis"], tuple) else args


def draw_truth_test(draw: Draw) -> Arguments:
    """Nearly all the values are zero, or nearly none, so that both answers come up."""
    args = draw_reduction(draw)
    is_zero = draw.random.random(args["x"].shape) < draw.pick(0.02, 0.98)
    return args | {"x": np.where(is_zero, 0, draw.pick(1, 2)).astype(draw.dtype.numpy)}


_CUBE = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
_NO_AXES: Refusals = [
    *NO_AXIS,
    (ShapeError, [float_ones(2, 3), (0, 2)]),
    (ShapeError, [float_ones(2, 3), (1, -1)]),
]
_NO_VALUES: Refusals = [*_NO_AXES, (ShapeError, [float_ones(2, 0), 1])]

RECORDS = (
    OpRecord(
        "sum",
        total,
        draw_reduction,
        _NO_AXES,
        ALL,
        known=[
            Known("float16 adds in float32", {"x": f16([1] * 3000)}, 3000),
            Known("int32 adds in int64", {"x": i32([2**31 - 1] * 2)}, 2**32 - 2),
            Known("axes apart", {"x": _CUBE, "axis": (2, 0)}, [10, 18]),
            Known("no axes", {"x": TWO_BY_TWO, "axis": ()}, TWO_BY_TWO),
        ],
    ),
    OpRecord(
        "mean",
        mean,
        draw_reduction,
        NOT_FLOAT + _NO_AXES,
        known=[
            Known("float16 near its largest", {"x": f16([60000] * 4)}, 60000),
            Known("columns", {"x": TWO_BY_TWO, "axis": 0}, [2, 3]),
            Known("two axes", {"x": _CUBE, "axis": (1, 2), "keepdims": True}, [[[1.5]], [[5.5]]]),
        ],
    ),
    OpRecord(
        "max",
        partial(folded, np.maximum),
        draw_extreme,
        _NO_VALUES,
        ALL,
        exact,
        known=[
            Known("NaN", {"x": f32([[3, nan, 5], [-inf, -3, -2]]), "axis": 1}, [nan, -2]),
            Known("two axes", {"x": _CUBE, "axis": (0, 1)}, [6, 7]),
        ],
    ),
    OpRecord(
        "min",
        partial(folded, np.minimum),
        draw_extreme,
        _NO_VALUES,
        ALL,
        exact,
        known=[
            Known("NaN", {"x": f32([[3, nan, 5], [inf, 3, 2]]), "axis": 1}, [nan, 2]),
            Known("NaN in a long row", {"x": f32([1] * 70 + [nan, 0])}, nan),
            Known("the lowest int32", {"x": i32([0] * 40 + [-(2**31)])}, -(2**31)),
        ],
    ),
    OpRecord(
        "argmin",
        argmin,
        draw_argmin,
        [*NO_AXIS, (ShapeError, [float_ones(2, 0)]), (ShapeError, [float_ones(2, 3), (0, 1)])],
        ALL,
        known=[
            Known("ties and NaN", {"x": f32([[2, 1, 1], [-inf, nan, nan]])}, [1, 1]),
            Known("the zeros are equal", {"x": f32([1] * 40 + [0.0, -0.0])}, 40),
        ],
    ),
    OpRecord(
        "prod",
        partial(accumulated, np.multiply),
        draw_prod,
        _NO_AXES,
        ALL,
        known=[
            Known("nothing", {"x": float_ones(2, 0), "axis": 1}, [1, 1]),
            Known("int32 multiplies in int64", {"x": i32([2**20, -(2**20)])}, -(2**40)),
            Known("float16 passes its largest", {"x": f16([1024, 1024, 2**-10])}, 1024),
            Known("zero times inf", {"x": f32([0, inf])}, nan),
        ],
    ),
    OpRecord(
        "var",
        var,
        draw_var,
        [*NOT_FLOAT, *_NO_AXES, (InvalidArgumentError, [float_ones(3), None, False, -1])],
        known=[
            Known("far from zero", {"x": f32([40000, 40001, 40002, 40003])}, 1.25),
            Known("of a sample", {"x": TWO_BY_TWO, "axis": 0, "correction": 1}, [2, 2]),
            Known("too few values", {"x": f32([1, 2]), "correction": 2}, nan),
        ],
    ),
    OpRecord(
        "any",
        lambda x, axis=None, keepdims=False: total(x != 0, axis, keepdims) > 0,
        draw_truth_test,
        _NO_AXES,
        ALL,
        known=[
            Known("NaN is true", {"x": f32([[0, nan], [0, -0.0]]), "axis": 1}, [True, False]),
            Known("nothing", {"x": f32([])}, False),
            Known("the last of many", {"x": np.arange(1000) == 999}, True),
        ],
    ),
    OpRecord(
        "all",
        lambda x, axis=None, keepdims=False: total(x == 0, axis, keepdims) == 0,
        draw_truth_test,
        _NO_AXES,
        ALL,
        known=[
            Known("NaN is true", {"x": f32([[-1, nan], [1, -0.0]]), "axis": 1}, [True, False]),
            Known("nothing", {"x": f32([])}, True),
            Known("one among many", {"x": np.arange(1000) != 601}, False),
        ],
    ),
)
