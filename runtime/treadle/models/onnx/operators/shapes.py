"""Operators that read or change a tensor's shape."""

from math import prod
from typing import Literal

import numpy as np

from treadle import ShapeError
from treadle.core.sizes import ceil_div
from treadle.models.onnx.contract import Context, Either, Host, Tensor, operator
from treadle.models.onnx.operators.arguments import axis_of, listed


@operator("Shape")
def shape(on: Context, x: Either, *, start: int = 0, end: int | None = None) -> Host:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size(on: Context, x: Either) -> Host:
    return np.array(x.size, np.int64)


@operator("Identity", "OptionalGetElement")
def identity(on: Context, x: Either) -> Either:
    return x


@operator("OptionalHasElement")
def has_element(on: Context, x: Either | None = None) -> Host:
    return np.array(x is not None)


def with_sizes_copied(shape: Host, before: tuple[int, ...]) -> list[int]:
    """To `Reshape`, a size of 0 means the input's size along the same axis."""
    sizes = shape.tolist()
    if 0 in sizes[len(before) :]:
        raise ShapeError(f"a 0 in {sizes} copies the size of an axis that {before} lacks")
    return [size or before[axis] for axis, size in enumerate(sizes)]


@operator("Reshape", host=True)
def reshape(on: Context, x: Tensor, shape: Host, *, allowzero: int = 0) -> Tensor:
    return x.reshape(shape.tolist() if allowzero else with_sizes_copied(shape, x.shape))


@operator("Flatten", host=True)
def flatten(on: Context, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape((prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze", host=True)
def squeeze(
    on: Context, x: Tensor, given: Host | None = None, *, axes: tuple[int, ...] | None = None
) -> Tensor:
    if given is None and axes is None:
        axes = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
    return on.ops.squeeze(x, listed(given, axes))


@operator("Unsqueeze", host=True)
def unsqueeze(
    on: Context, x: Tensor, given: Host | None = None, *, axes: tuple[int, ...] | None = None
) -> Tensor:
    return on.ops.expand_dims(x, listed(given, axes))


@operator("Transpose", host=True)
def transpose(on: Context, x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return on.ops.permute(x, tuple(reversed(range(x.ndim))) if perm is None else perm)


@operator("Expand", host=True)
def expand(on: Context, x: Tensor, shape: Host) -> Tensor:
    return on.ops.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


@operator("Tile")
def tile(on: Context, x: Tensor, repeats: Host) -> Tensor:
    if repeats.shape != (x.ndim,):
        raise ShapeError(f"{x.shape} needs a count for each axis, but has {repeats.tolist()}")
    return on.ops.tile(x, repeats.tolist())


@operator("Concat", host=True)
def concat(on: Context, *inputs: Tensor, axis: int) -> Tensor:
    return on.ops.concat(inputs, axis)


@operator("Split", host=True, outputs=None)
def split(
    on: Context,
    x: Tensor,
    given: Host | None = None,
    *,
    axis: int = 0,
    split: tuple[int, ...] | None = None,
    num_outputs: int | None = None,
) -> list[Tensor]:
    sizes = list(listed(given, split))
    if not sizes:
        length, parts = x.shape[axis], num_outputs or on.outputs
        width = ceil_div(length, parts)
        sizes = [min(width, max(0, length - width * part)) for part in range(on.outputs)]
        return list(on.ops.split(x, [*sizes, length - sum(sizes)], axis))
    return list(on.ops.split(x, sizes, axis))


@operator("DepthToSpace")
def depth_to_space(
    on: Context, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        x = on.ops.permute(x.reshape((batch, *block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = on.ops.permute(x.reshape((batch, channels, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return x.reshape((batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(
    on: Context, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = x.reshape((batch, channels, height, blocksize, width, blocksize))
    x = on.ops.permute(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape((batch, channels * blocksize**2, height, width))
