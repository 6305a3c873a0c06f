"""The records of ops that work on each element alone."""

import math
from math import inf, nan
from typing import Any

import numpy as np

from treadle_interfaces import (
    DataType,
    DTypeError,
    InvalidArgumentError,
    ShapeError,
)
from treadle_testkit.conformance.record import (
    ALL,
    NOT_FLOAT,
    NUMBERS,
    Known,
    OpRecord,
    Refusals,
    exact,
    f32,
    float_ones,
    int_zeros,
    trues,
)
from treadle_testkit.conformance.samples import Arguments, Array, Draw


def silu(x: Array) -> Any:
    return np.where(x == -np.inf, 0, x * (1 + np.tanh(x / 2)) / 2)


def gelu(x: Array, approximate: str = "none") -> Any:
    if approximate == "tanh":
        curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        curve = np.reshape([math.erf(value / math.sqrt(2)) for value in x.flat], x.shape)
    return np.where(x == -np.inf, 0, x * (1 + curve) / 2)


def compare(a: Any, b: Any, relation: str) -> Any:
    less, equal, greater = np.less(a, b), np.equal(a, b), np.greater(a, b)
    if relation == "!=":
        return ~equal
    return (less & ("<" in relation)) | (equal & ("=" in relation)) | (greater & (">" in relation))


def draw_unary(draw: Draw) -> Arguments:
    return {"x": draw.array(draw.shape(), 2)}


def draw_gelu(draw: Draw) -> Arguments:
    return draw_unary(draw) | {"approximate": draw.pick("none", "tanh")}


def draw_binary(draw: Draw) -> Arguments:
    shape = draw.shape()
    scalar = 1.5 if draw.dtype.is_float else True if draw.dtype is DataType.BOOL else 3
    whole, part = draw.array(shape), draw.array(draw.part_of(shape))
    a, b = draw.pick((whole, part), (part, whole), (whole, scalar), (scalar, whole))
    return {"a": a, "b": b}


def draw_compare(draw: Draw) -> Arguments:
    args = draw_binary(draw)
    if isinstance(a := args["a"], np.ndarray) and a.size and draw.pick(False, True):
        args["b"] = np.asarray(a.flat[0])  # So that some are equal.
    return args | {"relation": draw.pick("==", "!=", "<", "<=", ">", ">=")}


def draw_silu_mul(draw: Draw) -> Arguments:
    shape = draw.shape()
    return {"gate": draw.array(shape, 2), "up": draw.array(draw.part_of(shape))}


def draw_where(draw: Draw) -> Arguments:
    pair = draw_binary(draw)
    shape = draw.part_of(np.broadcast_shapes(*map(np.shape, pair.values())))
    return {"condition": draw.array(shape, dtype=DataType.BOOL), **pair}


_MISMATCHED: Refusals = [
    (ShapeError, [float_ones(2, 3), float_ones(2)]),
    (DTypeError, [float_ones(3), int_zeros(3)]),
]
_NO_ARITHMETIC: Refusals = [
    *_MISMATCHED,
    (DTypeError, [trues(3), trues(3)]),
    (DTypeError, [int_zeros(3), 0.5]),
]
_EDGES = {"x": f32([-inf, -200, 0, 200, inf, nan])}

RECORDS = (
    OpRecord(
        "add",
        lambda a, b: np.add(a, b),
        draw_binary,
        _NO_ARITHMETIC,
        NUMBERS,
        known=[
            Known("0-d", {"a": f32(2), "b": f32(3)}, 5),
            Known("past 2**53", {"a": np.array([2**60]), "b": 1}, [2**60 + 1]),
        ],
    ),
    OpRecord(
        "sub",
        lambda a, b: np.subtract(a, b),
        draw_binary,
        _NO_ARITHMETIC,
        NUMBERS,
        known=[Known("scalar first", {"a": 1, "b": f32([3, inf])}, [-2, -inf])],
    ),
    OpRecord(
        "mul",
        lambda a, b: np.multiply(a, b),
        draw_binary,
        _NO_ARITHMETIC,
        NUMBERS,
        known=[Known("broadcast", {"a": f32([[1], [2]]), "b": f32([3, 4])}, [[3, 4], [6, 8]])],
    ),
    OpRecord(
        "div",
        lambda a, b: a / b,
        draw_binary,
        [*_MISMATCHED, (DTypeError, [int_zeros(3), 2])],
        known=[
            Known(
                "by zero", {"a": f32([1, -1, 0, 3]), "b": f32([0, 0, 0, 2])}, [inf, -inf, nan, 1.5]
            )
        ],
    ),
    OpRecord(
        "minimum",
        lambda a, b: np.minimum(a, b),
        draw_binary,
        _NO_ARITHMETIC,
        NUMBERS,
        exact,
        known=[
            Known("NaN", {"a": f32([1, nan, 3, inf]), "b": f32([2, 0, nan, 4])}, [1, nan, nan, 4])
        ],
    ),
    OpRecord(
        "maximum",
        lambda a, b: np.maximum(a, b),
        draw_binary,
        _NO_ARITHMETIC,
        NUMBERS,
        exact,
        known=[
            Known("NaN", {"a": f32([1, nan, 3, 5]), "b": f32([2, 0, nan, 4])}, [2, nan, nan, 5])
        ],
    ),
    OpRecord(
        "compare",
        compare,
        draw_compare,
        [
            (DTypeError, [float_ones(3), int_zeros(3), "<"]),
            (InvalidArgumentError, [float_ones(3), 0, "=<"]),
        ],
        ALL,
        known=[
            *(
                Known(relation, {"a": f32([0, 1, 2, nan]), "b": 1, "relation": relation}, holds)
                for relation, holds in {
                    "==": [0, 1, 0, 0],
                    "!=": [1, 0, 1, 1],
                    "<": [1, 0, 0, 0],
                    "<=": [1, 1, 0, 0],
                    ">": [0, 0, 1, 0],
                    ">=": [0, 1, 1, 0],
                }.items()
            )
        ],
    ),
    OpRecord(
        "abs",
        lambda x: np.abs(x),
        draw_unary,
        [(DTypeError, [trues(3)])],
        NUMBERS,
        exact,
        known=[Known("edges", _EDGES, [inf, 200, 0, 200, inf, nan])],
    ),
    OpRecord(
        "log",
        lambda x: np.log(x),
        draw_unary,
        NOT_FLOAT,
        known=[Known("edges", _EDGES, [nan, nan, -inf, 5.298317, inf, nan])],
    ),
    OpRecord(
        "exp",
        lambda x: np.e**x,
        draw_unary,
        NOT_FLOAT,
        known=[Known("edges", _EDGES, [0, 0, 1, inf, inf, nan])],
    ),
    OpRecord(
        "sqrt",
        lambda x: x**0.5,
        draw_unary,
        NOT_FLOAT,
        known=[Known("edges", {"x": f32([-1, 0, 9, inf])}, [nan, 0, 3, inf])],
    ),
    OpRecord(
        "tanh",
        lambda x: 1 - 2 / (np.exp(2 * x) + 1),
        draw_unary,
        NOT_FLOAT,
        known=[Known("edges", _EDGES, [-1, -1, 0, 1, 1, nan])],
    ),
    OpRecord(
        "relu",
        lambda x: np.where(x < 0, 0, x),
        draw_unary,
        NOT_FLOAT,
        tolerance=exact,
        known=[Known("edges", _EDGES, [0, 0, 0, 200, inf, nan])],
    ),
    OpRecord(
        "silu",
        silu,
        draw_unary,
        NOT_FLOAT,
        known=[Known("edges", _EDGES, [0, 0, 0, 200, inf, nan])],
    ),
    OpRecord(
        "silu_mul",
        lambda gate, up: silu(gate) * up,
        draw_silu_mul,
        _MISMATCHED,
        known=[Known("gate", {"gate": f32([1, -inf]), "up": f32([2, 2])}, [1.462117, 0])],
    ),
    OpRecord(
        "gelu",
        gelu,
        draw_gelu,
        [*NOT_FLOAT, (InvalidArgumentError, [float_ones(3), "erf"])],
        known=[
            Known("exact", {"x": f32([1])}, [0.841345]),
            Known("tanh", {"x": f32([1, 12]), "approximate": "tanh"}, [0.841192, 12]),
            Known("edges", _EDGES, [0, 0, 0, 200, inf, nan]),
            Known("tanh edges", _EDGES | {"approximate": "tanh"}, [0, 0, 0, 200, inf, nan]),
        ],
    ),
    OpRecord(
        "where",
        lambda condition, a, b: np.where(condition, a, b),
        draw_where,
        [
            (DTypeError, [float_ones(3), float_ones(3), float_ones(3)]),
            (ShapeError, [trues(2), float_ones(3), 0]),
        ],
        ALL,
        exact,
        known=[
            Known(
                "NaN not chosen",
                {"condition": np.array([True, False]), "a": f32([1, nan]), "b": -inf},
                [1, -inf],
            )
        ],
    ),
)
