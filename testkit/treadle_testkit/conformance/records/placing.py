"""The records of ops that copy elements to new places."""

from math import inf, nan
from typing import Any

import numpy as np

from treadle_interfaces import DataType, DTypeError, InvalidArgumentError, ShapeError
from treadle_testkit.conformance.record import (
    ALL,
    TWO_BY_TWO,
    Known,
    OpRecord,
    Refusals,
    exact,
    f32,
    float_ones,
    i32,
    int_zeros,
)
from treadle_testkit.conformance.samples import LONG, SMALL, Arguments, Array, Draw, Shape


def take(x: Array, indices: Array, axis: int | None = None) -> Any:
    return x[(slice(None),) * ((axis or 0) % x.ndim) + (indices,)]


def scatter(x: Array, axis: int, index: Array, src: Any) -> Array:
    result = x.copy()
    for at in np.ndindex(index.shape):
        target = list(at)
        target[axis] = index[at]
        result[tuple(target)] = src[at] if isinstance(src, np.ndarray) else src
    return result


def pad(x: Array, pad: Shape, mode: str = "constant", value: Any = None) -> Array:
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = x.shape[-axis]
        at = np.arange(-before, size + after)
        if mode == "constant":
            filler = np.full((*x.shape[:-axis], 1, *x.shape[x.ndim - axis + 1 :]), value or 0)
            x = np.concatenate([x, filler.astype(x.dtype)], -axis)
            at = np.where((at < 0) | (at >= size), size, at)
        elif mode == "reflect":
            at = size - 1 - abs(size - 1 - abs(at))
        elif mode == "replicate":
            at = at.clip(0, size - 1)
        else:
            first, end = max(0, -before), min(size, size + after)
            at = first + (at - first) % max(1, end - first)
        x = np.take(x, at, -axis)
    return x


def _diagonals(x: Array) -> Array:
    rows, columns = np.indices(x.shape[-2:])
    return np.asarray(columns - rows)


def _changed(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if at == axis % len(shape) else old for at, old in enumerate(shape))


def _draw_indices(draw: Draw, size: int, shape: Shape) -> Array:
    """Some count from the end, where the type allows."""
    low = 0 if draw.index_type is DataType.UINT8 else -size
    indices = draw.indices(draw.random.integers(low, size or 1, shape))
    repeats = indices.size and shape and draw.pick(False, False, True)
    return np.broadcast_to(indices[..., :1], shape) if repeats else indices


def _draw_number(draw: Draw) -> Any:
    return 1.5 if draw.dtype.is_float else True if draw.dtype is DataType.BOOL else 3


def draw_take(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(1))
    axis = draw.axis(x.ndim)
    shape = draw.pick((), (draw.pick(*LONG),), (draw.count(),), (2, draw.count()))
    indices = _draw_indices(draw, x.shape[axis], shape if x.shape[axis] else (0,))
    return {"x": x, "indices": indices, "axis": None if x.ndim == 1 else axis}


def draw_take_along_axis(draw: Draw) -> Arguments:
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    of_x, of_indices = (tuple(draw.pick(n, n, n, 1) for n in shape) for _ in range(2))
    count = draw.pick(*LONG[:7]) if of_x[axis] else 0
    indices = _draw_indices(draw, of_x[axis], _changed(of_indices, axis, count))
    return {"x": draw.array(of_x), "indices": indices, "axis": axis}


def draw_scatter(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(1))
    axis = draw.axis(x.ndim)
    shape = tuple(draw.pick(size, size, (size + 1) // 2) for size in x.shape)
    shape = _changed(shape, axis, draw.pick(0, *LONG[:7]) if x.shape[axis] else 0)
    values = draw.array(tuple(size + draw.pick(0, 0, 1) for size in shape))
    index = _draw_indices(draw, x.shape[axis], shape)
    src = draw.pick(values, values, values, _draw_number(draw))
    return {"x": x, "axis": axis, "index": index, "src": src}


def draw_tile(draw: Draw) -> Arguments:
    counts = tuple(draw.pick(1, 2, 3) for _ in range(draw.pick(0, 1, 2, 3)))
    return {"x": draw.array(draw.shape()), "repetitions": counts}


def draw_repeat(draw: Draw) -> Arguments:
    x = draw.array(draw.shape())
    axis = draw.pick(None, draw.axis(x.ndim), draw.axis(x.ndim)) if x.ndim else None
    return {"x": x, "repeats": draw.pick(0, *SMALL, 17), "axis": axis}


def draw_pad(draw: Draw) -> Arguments:
    x = draw.array(draw.shape())
    mode = draw.pick("constant", "reflect", "replicate", "circular") if x.size else "constant"
    amounts: list[int] = []
    for size in x.shape[::-1][: draw.pick(1, 2, 3)]:
        most = size // 2 if mode in ("reflect", "circular") else 9
        most = min(most, size - 1) if mode == "reflect" else most
        amounts += draw.random.integers(-(size // 3), most + 1, 2).tolist()
    value = draw.pick(None, _draw_number(draw)) if mode == "constant" else None
    return {"x": x, "pad": tuple(amounts), "mode": mode, "value": value}


def draw_triangle(draw: Draw) -> Arguments:
    shape = draw.shape(2)
    x = draw.array(shape if len(shape) > 1 else (draw.pick(*LONG), *shape))
    return {"x": x, "k": draw.pick(0, 0, 1, -1, 4, -4, 500, -500)}


_ROW = f32([1, 2, 3, 4])
_NO_GATHER: Refusals = [
    (DTypeError, [float_ones(3), float_ones(2)]),
    (DTypeError, [float_ones(3), 0]),
    (ShapeError, [float_ones(3), int_zeros(2), 1]),
    (ShapeError, [float_ones(2, 3), int_zeros(2)]),
]
_NO_TRIANGLE: Refusals = [(ShapeError, [float_ones(3)]), (DTypeError, [float_ones(2, 2), 0.5])]

RECORDS = (
    OpRecord(
        "take",
        take,
        draw_take,
        _NO_GATHER,
        ALL,
        exact,
        mixes=True,
        known=[
            Known("from the end", {"x": _ROW, "indices": i32([-1, 0, -4])}, [4, 1, 1]),
            Known("columns", {"x": TWO_BY_TWO, "indices": i32([1]), "axis": 1}, [[2], [4]]),
        ],
    ),
    OpRecord(
        "take_along_axis",
        lambda x, indices, axis=-1: np.take_along_axis(x, indices, axis),
        draw_take_along_axis,
        [*_NO_GATHER, (ShapeError, [float_ones(2, 3), int_zeros(3, 1)])],
        ALL,
        exact,
        mixes=True,
        known=[Known("one a row", {"x": TWO_BY_TWO, "indices": i32([[-1], [0]])}, [[2], [3]])],
    ),
    OpRecord(
        "scatter",
        scatter,
        draw_scatter,
        [
            (DTypeError, [float_ones(3), 0, float_ones(2), 1.0]),
            (DTypeError, [float_ones(3), 0, int_zeros(2), int_zeros(2)]),
            (ShapeError, [float_ones(3), 0, int_zeros(2), float_ones(1)]),
            (ShapeError, [float_ones(2, 3), 0, int_zeros(2), 1.0]),
            (ShapeError, [float_ones(2, 3), 0, int_zeros(2, 4), 1.0]),
        ],
        ALL,
        exact,
        mixes=True,
        known=[
            Known(
                "the last wins",
                {"x": _ROW, "axis": 0, "index": i32([3, 0, -1]), "src": f32([7, 8, 9])},
                [8, 2, 3, 9],
            ),
            Known(
                "a number",
                {"x": TWO_BY_TWO, "axis": 1, "index": i32([[1], [0]]), "src": -inf},
                [[1, -inf], [-inf, 4]],
            ),
        ],
    ),
    OpRecord(
        "tile",
        lambda x, repetitions: np.tile(x, repetitions),
        draw_tile,
        [(ShapeError, [float_ones(3), (-1,)]), (ShapeError, [float_ones(3), (1.5,)])],
        ALL,
        exact,
        known=[Known("a new axis", {"x": f32([1, 2]), "repetitions": (2, 2)}, [[1, 2, 1, 2]] * 2)],
    ),
    OpRecord(
        "repeat",
        lambda x, repeats, axis=None: np.repeat(x, repeats, axis),
        draw_repeat,
        [
            (ShapeError, [float_ones(3), -1]),
            (ShapeError, [float_ones(3), 2, 1]),
            (DTypeError, [float_ones(3), int_zeros(3)]),
        ],
        ALL,
        exact,
        known=[Known("flat", {"x": TWO_BY_TWO, "repeats": 2}, [1, 1, 2, 2, 3, 3, 4, 4])],
    ),
    OpRecord(
        "pad",
        pad,
        draw_pad,
        [
            (ShapeError, [float_ones(3), (1,)]),
            (ShapeError, [float_ones(3), (1, 1, 1, 1)]),
            (ShapeError, [float_ones(3), (-2, -2)]),
            (ShapeError, [float_ones(3), (3, 0), "reflect"]),
            (ShapeError, [float_ones(3), (0, 4), "circular"]),
            (ShapeError, [float_ones(0), (0, 1), "replicate"]),
            (InvalidArgumentError, [float_ones(3), (1, 1), "edge"]),
            (InvalidArgumentError, [float_ones(3), (1, 1), "reflect", 2.0]),
        ],
        ALL,
        exact,
        known=[
            Known(
                "the last axis is first",
                {"x": TWO_BY_TWO, "pad": (1, 0, 0, -1), "value": 9},
                [[9, 1, 2]],
            ),
            Known("reflect", {"x": _ROW, "pad": (2, 1), "mode": "reflect"}, [3, 2, 1, 2, 3, 4, 3]),
            Known("replicate", {"x": _ROW, "pad": (2, -1), "mode": "replicate"}, [1, 1, 1, 2, 3]),
            Known(
                "circular", {"x": _ROW, "pad": (1, 2), "mode": "circular"}, [4, 1, 2, 3, 4, 1, 2]
            ),
        ],
    ),
    OpRecord(
        "tril",
        lambda x, k=0: np.where(_diagonals(x) <= k, x, np.zeros_like(x)),
        draw_triangle,
        _NO_TRIANGLE,
        ALL,
        exact,
        known=[Known("NaN is erased", {"x": f32([[1, nan], [3, 4]])}, [[1, 0], [3, 4]])],
    ),
    OpRecord(
        "triu",
        lambda x, k=0: np.where(_diagonals(x) >= k, x, np.zeros_like(x)),
        draw_triangle,
        _NO_TRIANGLE,
        ALL,
        exact,
        known=[Known("above the main one", {"x": TWO_BY_TWO, "k": 1}, [[0, 2], [0, 0]])],
    ),
)
