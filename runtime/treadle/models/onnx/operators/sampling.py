"""Operators that read an image between its pixels."""

from functools import reduce
from itertools import product
from math import ceil, prod
from typing import Literal

import numpy as np

from treadle import OutOfRangeError, ShapeError
from treadle.models.onnx.contract import FLOATS, Context, Either, Host, Tensor, operator
from treadle.models.onnx.ir import Array
from treadle.models.onnx.operators.resizing import cubic_weights

_MAX_SAMPLES = 1 << 20


def _neighbours(on: Context, at: Tensor, mode: str) -> list[tuple[Tensor, Either]]:
    """Along one axis: whole positions, still as floats, and their weights."""
    if mode == "nearest":
        return [(on.ops.round(at), 1.0)]
    left = on.ops.floor(at)
    past = at - left
    if mode in ("linear", "bilinear"):
        return [(left, 1 - past), (left + 1, past)]
    return [
        (left - 1, cubic_weights(1 + past, -0.75)[1]),
        (left, cubic_weights(past, -0.75)[0]),
        (left + 1, cubic_weights(1 - past, -0.75)[0]),
        (left + 2, cubic_weights(2 - past, -0.75)[1]),
    ]


def _reflected(at: Tensor, size: int, align_corners: int) -> Tensor:
    """The mirrors are at the outer pixels' centres with `align_corners`, or else at their edges."""
    low, width = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
    return low + width - abs((at - low) % (2 * width) - width)


@operator("GridSample", dtypes=FLOATS)
def grid_sample(
    on: Context,
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: int = 0,
) -> Either:
    batch, channels, *space = x.shape
    if (grid.ndim, grid.shape[0], grid.shape[-1]) != (x.ndim, batch, len(space)):
        raise ShapeError(f"the grid {grid.shape} does not fit {x.shape}")
    points = on.cast(grid, "float32").reshape((batch, 1, prod(grid.shape[1:-1]), len(space)))

    each_axis = []
    for axis, size in enumerate(space):
        unit = points[..., -1 - axis] + 1  # The grid lists the last axis first.
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        taps = []
        for position, weight in _neighbours(on, at, mode):
            if padding_mode == "reflection":
                position = _reflected(position, size, align_corners)
            inside = on.ops.clip(position, 0, size - 1)
            if padding_mode == "zeros":
                weight = on.cast(inside == position, "float32") * weight
            taps.append((on.cast(inside, "int64") * prod(space[axis + 1 :]), weight))
        each_axis.append(taps)

    pixels, total = x.reshape((batch, channels, prod(space))), on.factory.zeros(())
    for corner in product(*each_axis):
        offsets, weights = zip(*corner, strict=True)
        values = on.ops.take_along_axis(pixels, reduce(on.ops.add, offsets), 2)
        total = total + on.cast(values, "float32") * prod(weights)
    return on.cast(total, x.dtype).reshape((batch, channels, *grid.shape[1:-1]))


def _bin_weights(start: float, length: float, bins: int, samples: int, size: int) -> Array:
    """Each pixel's share of each bin's mean along one axis, as `[bins, size]`."""
    at = start + (np.arange(bins * samples) + 0.5) * length / max(bins * samples, 1)
    is_near = (at >= -1) & (at <= size)
    bin_of, at = np.arange(bins * samples)[is_near] // samples, at[is_near].clip(0, size - 1)
    left, weights = at.astype(np.int64), np.zeros((bins, size + 1), np.float32)
    np.add.at(weights, (bin_of, left), (1 - (at - left)) / samples)
    np.add.at(weights, (bin_of, left + 1), (at - left) / samples)
    return weights[:, :size]


@operator("RoiAlign", since=16)
def roi_align(
    on: Context,
    x: Tensor,
    rois: Host,
    batch_indices: Host,
    *,
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
) -> Either:
    """Interpolating and averaging are both linear, so a region is two matrix products."""
    is_centred = coordinate_transformation_mode == "half_pixel"
    regions = [on.factory.empty((0, x.shape[1], output_height, output_width))]
    for image, box in zip(batch_indices.tolist(), rois.astype(np.float32), strict=True):
        left, top, right, bottom = box * spatial_scale - (0.5 if is_centred else 0)
        matrices = []
        for start, end, bins, size in (
            (top, bottom, output_height, x.shape[2]),
            (left, right, output_width, x.shape[3]),
        ):
            length = end - start if is_centred else max(end - start, 1)
            samples = sampling_ratio or max(ceil(length / bins), 0)
            if bins * samples > _MAX_SAMPLES:
                raise OutOfRangeError(f"a region has over {_MAX_SAMPLES:,} samples along an axis")
            on.factory.empty((bins, size))  # The memory limit would not see the host's copy.
            matrices.append(on.tensor(_bin_weights(start, length, bins, samples, size)))
        down, across = matrices
        regions.append((down @ on.cast(x[image], "float32") @ across.T)[None])
    return on.cast(on.ops.concat(regions), x.dtype)


@operator("RoiAlign", since=10)
def roi_align_before_16(
    on: Context,
    x: Tensor,
    rois: Host,
    batch_indices: Host,
    *,
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Either:
    return roi_align(
        on,
        x,
        rois,
        batch_indices,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
        coordinate_transformation_mode="output_half_pixel",
    )
