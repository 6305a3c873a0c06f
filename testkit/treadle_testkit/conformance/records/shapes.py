"""The records of ops that join, split and reorder."""

import numpy as np

from treadle_interfaces import (
    DTypeError,
    ShapeError,
)
from treadle_testkit.conformance.record import (
    ALL,
    TWO_BY_TWO,
    Known,
    OpRecord,
    exact,
    f32,
    float_ones,
    int_zeros,
)
from treadle_testkit.conformance.samples import SMALL, Arguments, Draw


def draw_concat(draw: Draw) -> Arguments:
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
    sizes = [draw.pick(0, *SMALL) for _ in range(draw.pick(0, 1, 2))]
    sizes.insert(draw.pick(0, len(sizes)), draw.count())
    return {"tensors": [draw.array((*before, size, *after)) for size in sizes], "axis": axis}


def draw_stack(draw: Draw) -> Arguments:
    shape = draw.shape()
    tensors = [draw.array(shape) for _ in range(draw.pick(1, 2, 3))]
    return {"tensors": tensors, "axis": draw.axis(len(shape) + 1)}


def draw_split(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(1))
    axis = draw.axis(x.ndim)
    cuts = np.sort(draw.random.integers(x.shape[axis] + 1, size=draw.pick(0, 1, 2)))
    return {"x": x, "sizes": np.diff([0, *cuts, x.shape[axis]]).tolist(), "axis": axis}


def draw_transpose(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(1))
    return {"x": x, "axis0": draw.axis(x.ndim), "axis1": draw.axis(x.ndim)}


def draw_permute(draw: Draw) -> Arguments:
    x = draw.array(draw.shape())
    return {"x": x, "axes": draw.random.permutation(x.ndim).tolist()}


def draw_broadcast_to(draw: Draw) -> Arguments:
    shape = draw.shape()
    return {"x": draw.array(draw.part_of(shape)), "shape": shape}


def draw_flip(draw: Draw) -> Arguments:
    x = draw.array(draw.shape())
    several = tuple(at for at in range(x.ndim) if draw.pick(False, True))
    return {"x": x, "axis": draw.pick(None, several, draw.axis(x.ndim) if x.ndim else ())}


def draw_expand_dims(draw: Draw) -> Arguments:
    x = draw.array(draw.shape())
    return {"x": x, "axis": draw.pick(draw.axis(x.ndim + 1), (-1, 0))}


def draw_squeeze(draw: Draw) -> Arguments:
    args = draw_expand_dims(draw)
    return args | {"x": np.expand_dims(args["x"], args["axis"])}


RECORDS = (
    OpRecord(
        "concat",
        lambda tensors, axis=0: np.concatenate(tensors, axis),
        draw_concat,
        [
            (DTypeError, [[]]),
            (ShapeError, [[float_ones(2, 3), float_ones(2, 4)]]),
            (DTypeError, [[float_ones(2), int_zeros(2)]]),
        ],
        ALL,
        exact,
        known=[Known("columns", {"tensors": [f32([[1]]), f32([[2, 3]])], "axis": 1}, [[1, 2, 3]])],
    ),
    OpRecord(
        "stack",
        lambda tensors, axis=0: np.moveaxis(np.array(tensors), 0, axis),
        draw_stack,
        [
            (DTypeError, [[]]),
            (ShapeError, [[float_ones(2), float_ones(3)]]),
            (ShapeError, [[float_ones(2)], 2]),
        ],
        ALL,
        exact,
        known=[
            Known("columns", {"tensors": [f32([1, 2]), f32([3, 4])], "axis": 1}, [[1, 3], [2, 4]])
        ],
    ),
    OpRecord(
        "split",
        lambda x, sizes, axis=0: tuple(np.split(x, np.cumsum(sizes)[:-1], axis)),
        draw_split,
        [(ShapeError, [float_ones(5), [2, 2]]), (ShapeError, [float_ones(5), [6, -1]])],
        tolerance=exact,
        known=[Known("sizes", {"x": f32([1, 2, 3]), "sizes": [1, 2]}, ([1], [2, 3]))],
    ),
    OpRecord(
        "transpose",
        lambda x, axis0=-2, axis1=-1: np.swapaxes(x, axis0, axis1),
        draw_transpose,
        [(ShapeError, [float_ones(3)]), (ShapeError, [float_ones(2, 3), 0, 2])],
        tolerance=exact,
        known=[Known("last axes", {"x": TWO_BY_TWO}, [[1, 3], [2, 4]])],
    ),
    OpRecord(
        "permute",
        lambda x, axes: np.transpose(x, axes),
        draw_permute,
        [(ShapeError, [float_ones(2, 3), [0, 0]]), (ShapeError, [float_ones(2, 3), [0]])],
        tolerance=exact,
        known=[Known("cycle", {"x": f32([[[1, 2]]]), "axes": [2, 0, 1]}, [[[1]], [[2]]])],
    ),
    OpRecord(
        "broadcast_to",
        lambda x, shape: np.broadcast_to(x, shape),
        draw_broadcast_to,
        [(ShapeError, [float_ones(2, 3), shape]) for shape in ((3,), (2, 1), (3, 3), (-1, 2, 3))],
        tolerance=exact,
        known=[Known("a row", {"x": f32([1, 2]), "shape": (2, 2)}, [[1, 2], [1, 2]])],
    ),
    OpRecord(
        "flip",
        lambda x, axis=None: np.flip(x, axis),
        draw_flip,
        [(ShapeError, [float_ones(2, 3), axis]) for axis in (2, (0, -2))],
        tolerance=exact,
        known=[Known("every axis", {"x": TWO_BY_TWO}, [[4, 3], [2, 1]])],
    ),
    OpRecord(
        "squeeze",
        lambda x, axis: np.squeeze(x, axis),
        draw_squeeze,
        [(ShapeError, [float_ones(1, 3), axis]) for axis in (1, 2, (0, 0), None)],
        tolerance=exact,
        known=[Known("only that axis", {"x": f32([1, 2], 1, 2, 1), "axis": -1}, [[1, 2]])],
    ),
    OpRecord(
        "expand_dims",
        lambda x, axis=0: np.expand_dims(x, axis),
        draw_expand_dims,
        [(ShapeError, [float_ones(3), axis]) for axis in (2, -3, (0, 0))],
        tolerance=exact,
        known=[Known("at the end", {"x": f32([1, 2]), "axis": -1}, [[1], [2]])],
    ),
)
