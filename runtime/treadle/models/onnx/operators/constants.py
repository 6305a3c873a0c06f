"""Operators that make a tensor from a few numbers."""

from typing import Any, Literal

import numpy as np

from treadle import DataType, InvalidArgumentError, UnsupportedError
from treadle.models.onnx.contract import Context, Either, Host, Tensor, operator
from treadle.models.onnx.ir import Array, Node
from treadle.models.onnx.operators.arguments import axis_of, spread
from treadle.models.onnx.tensors import DTYPES


@operator("ConstantOfShape", host=True)
def constant_of_shape(on: Context, shape: Host, *, value: Array | None = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return on.factory.full(tuple(shape.tolist()), value.item(), value.dtype)


@operator("Range", host=True)
def range_(
    on: Context, start: Host, limit: Host, delta: Host, *, stash_type: Literal[1] = 1
) -> Tensor:
    return on.factory.arange(start.item(), limit.item(), delta.item(), start.dtype)


@operator("EyeLike")
def eye_like(on: Context, x: Either, *, dtype: int | None = None, k: int = 0) -> Either:
    rows, columns = map(on.factory.arange, x.shape)
    return on.cast(columns - rows[:, None] == k, x.dtype if dtype is None else DTYPES[dtype])


@operator("OneHot", since=11)
def one_hot(on: Context, indices: Tensor, depth: Host, values: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = int(depth.item()), axis_of(axis, indices.ndim + 1)
    if count < 1 or values.shape != (2,):
        raise InvalidArgumentError(
            f"it needs a positive depth and two values, but has {count} and {values.shape}"
        )
    chosen = on.ops.expand_dims(on.cast(indices, "int64"), axis)
    classes = spread(on.factory.arange(count), axis, chosen.ndim)
    return on.ops.where((chosen == classes) | (chosen == classes - count), values[1], values[0])


# No random operator takes a `seed`, so one is refused: each runtime draws its own values from it.


def _drawn(on: Context, draw: Any, shape: Any, first: float, second: float, dtype: Any) -> Either:
    on.split()
    return on.cast(draw(shape, first, second), dtype)


@operator("RandomNormal")
def random_normal(
    on: Context, *, shape: tuple[int, ...], dtype: int = 1, mean: float = 0, scale: float = 1
) -> Either:
    return _drawn(on, on.factory.normal, shape, mean, scale, DTYPES[dtype])


@operator("RandomNormalLike")
def random_normal_like(
    on: Context, x: Either, *, dtype: int = 0, mean: float = 0, scale: float = 1
) -> Either:
    return _drawn(on, on.factory.normal, x.shape, mean, scale, _or_like(dtype, x))


@operator("RandomUniform")
def random_uniform(
    on: Context, *, shape: tuple[int, ...], dtype: int = 1, low: float = 0, high: float = 1
) -> Either:
    return _drawn(on, on.factory.uniform, shape, low, high, DTYPES[dtype])


@operator("RandomUniformLike")
def random_uniform_like(
    on: Context, x: Either, *, dtype: int = 0, low: float = 0, high: float = 1
) -> Either:
    return _drawn(on, on.factory.uniform, x.shape, low, high, _or_like(dtype, x))


def _or_like(dtype: int, x: Any) -> DataType:
    return DTYPES[dtype] if dtype else DataType(x.dtype)


_IN_TRAINING = "in training mode"


def _trains(node: Node) -> str | None:
    ratio, training = node.input(1), node.input(2)
    if not (training and training.is_constant and training.array().any()):
        return None
    return _IN_TRAINING if ratio is None or (ratio.is_constant and ratio.array().any()) else None


@operator("Dropout", outputs=2, check=_trains)
def dropout(
    on: Context,
    x: Either,
    given_ratio: Either | None = None,
    training: Host | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Either, ...]:
    """Outside training it drops nothing, whatever the ratio and the seed."""
    if training is not None and training.any() and (given_ratio is None or on.read(given_ratio)):
        raise UnsupportedError(f"Treadle does not run it {_IN_TRAINING}")
    return (x,) if on.outputs == 1 else (x, on.factory.ones(x.shape, "bool"))
