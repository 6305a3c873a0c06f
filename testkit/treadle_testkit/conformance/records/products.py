"""The records of products and lookups."""

from math import nan
from typing import Any

import numpy as np

from treadle_interfaces import (
    DTypeError,
    ShapeError,
)
from treadle_testkit.conformance.record import (
    TWO_BY_TWO,
    Known,
    OpRecord,
    f16,
    f32,
    float_ones,
    i32,
    int_zeros,
)
from treadle_testkit.conformance.samples import LONG, Arguments, Array, Draw, Shape


def matmul(a: Array, b: Array, transpose_b: bool = False) -> Any:
    left, right = "...mk" if a.ndim > 1 else "k", "...nk" if transpose_b else "...kn"
    right = right if b.ndim > 1 else "k"
    return np.einsum(f"{left},{right}->...{'m' * (a.ndim > 1)}{'n' * (b.ndim > 1)}", a, b)


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    precise: bool = False,
    experts: Array | None = None,
) -> Any:
    if experts is not None:
        rows = "ti" if x.ndim == 2 else "tki"
        products = np.einsum(f"{rows},tkoi->tko", x, weight[experts])
        return products + (0 if bias is None else bias[experts])
    return np.einsum("...i,oi->...o", x, weight) + (0 if bias is None else bias)


def draw_matmul(draw: Draw) -> Arguments:
    m, k, n = draw.pick(*LONG[:7]), draw.pick(*LONG), draw.pick(*LONG[:9])
    if draw.is_empty:
        m, k, n = draw.pick((0, k, n), (m, 0, n), (m, k, 0))
    batch: Shape = draw.pick((), (), (2,), (2, 3))
    transposed = draw.pick(False, True)
    a = draw.pick((k,), *[(*draw.part_of(batch), m, k)] * 4)
    b = draw.pick((k,), *[(*draw.part_of(batch), *((n, k) if transposed else (k, n)))] * 4)
    a, b = ((k,), (k,)) if draw.is_flat else (a, b)
    return {"a": draw.array(a), "b": draw.array(b, 0.25), "transpose_b": transposed}


def draw_linear(draw: Draw) -> Arguments:
    shape, outputs = draw.shape(1), draw.pick(*LONG)
    weight, bias = draw.weight(outputs, shape[-1], spread=0.25), draw.weight(outputs)
    return {"x": draw.array(shape), "weight": weight, "bias": draw.pick(bias, None)}


def draw_embedding(draw: Draw) -> Arguments:
    table = draw.weight(draw.pick(*LONG), draw.pick(*LONG))
    shape = () if draw.is_flat else draw.pick((draw.count(),), (2, draw.count()))
    ids = draw.indices(draw.random.integers(len(table), size=shape))
    return {"table": table, "ids": ids, "dtype": draw.dtype}


RECORDS = (
    OpRecord(
        "matmul",
        matmul,
        draw_matmul,
        [
            (ShapeError, [float_ones(2, 3), float_ones(2, 3)]),
            (ShapeError, [float_ones(2, 3), float_ones(3, 2), True]),
            (ShapeError, [float_ones(2, 1, 1), float_ones(3, 1, 1)]),
            (ShapeError, [float_ones(), float_ones(1)]),
            (DTypeError, [int_zeros(2, 2), int_zeros(2, 2)]),
        ],
        known=[
            Known("plain", {"a": TWO_BY_TWO, "b": TWO_BY_TWO}, [[7, 10], [15, 22]]),
            Known(
                "transposed",
                {"a": TWO_BY_TWO, "b": TWO_BY_TWO, "transpose_b": True},
                [[5, 11], [11, 25]],
            ),
            Known("no inner axis", {"a": float_ones(2, 0), "b": float_ones(0, 3)}, [[0, 0, 0]] * 2),
            Known("float16 adds in float32", {"a": f16([1] * 3000), "b": f16([1] * 3000)}, 3000),
        ],
    ),
    OpRecord(
        "linear",
        linear,
        draw_linear,
        [
            (ShapeError, [float_ones(2, 3), float_ones(3, 2)]),
            (ShapeError, [float_ones(2, 3), float_ones(3)]),
            (ShapeError, [float_ones(2, 3), float_ones(4, 3), float_ones(3)]),
            (DTypeError, [float_ones(2, 3), int_zeros(4, 3)]),
        ],
        mixes=True,
        known=[
            Known("bias", {"x": f32([1, -1]), "weight": TWO_BY_TWO, "bias": f32([5, 1])}, [4, 0]),
            Known(
                "NaN stays in its row",
                {"x": f32([[nan, 0], [1, 0]]), "weight": TWO_BY_TWO},
                [[nan, nan], [1, 3]],
            ),
        ],
    ),
    OpRecord(
        "embedding",
        lambda table, ids, dtype="float32": np.take(table, ids, axis=0),
        draw_embedding,
        [
            (DTypeError, [float_ones(4, 2), float_ones(3)]),
            (ShapeError, [float_ones(4), int_zeros(3)]),
            (DTypeError, [float_ones(4, 2), int_zeros(3), "int32"]),
        ],
        mixes=True,
        known=[Known("rows", {"table": TWO_BY_TWO, "ids": i32([1, 0])}, [[3, 4], [1, 2]])],
    ),
)
