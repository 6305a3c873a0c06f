"""Pools, over any number of axes. Each is separable, so more than two go one at a time."""

from collections.abc import Callable
from math import prod
from typing import Any, Literal, NamedTuple

from treadle import ShapeError
from treadle.models.onnx.contract import Context, Either, Host, Tensor, operator
from treadle.models.onnx.ir import Node
from treadle.models.onnx.operators.arguments import AutoPad, Sizes, same_padding
from treadle.models.onnx.operators.indexing import scatter_rows


class _Window(NamedTuple):
    """Along one axis."""

    kernel_size: int
    stride: int
    padding: tuple[int, int]
    dilation: int

    def taps(self, on: Context, count: int) -> Tensor:
        """The positions that each of `count` windows covers, as `[count, kernel_size]`."""
        starts = on.factory.arange(count) * self.stride - self.padding[0]
        return starts[:, None] + on.factory.arange(self.kernel_size) * self.dilation


def _windows(
    space: Sizes, kernel: Sizes, strides: Sizes, pads: Sizes, dilations: Sizes, auto_pad: AutoPad
) -> list[_Window]:
    rank = len(space)
    strides = strides or (1,) * rank
    dilations = dilations or (1,) * rank
    pads = pads or (0, 0) * rank
    if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise ShapeError(f"its kernel {kernel}, strides, pads and dilations must fit {space}")
    windows = []
    for at, size in enumerate(space):
        padding = pads[at], pads[rank + at]
        if auto_pad.startswith("SAME"):
            span = (kernel[at] - 1) * dilations[at] + 1
            padding = same_padding(size, strides[at], span, auto_pad)
        elif auto_pad == "VALID":
            padding = 0, 0
        windows.append(_Window(kernel[at], strides[at], padding, dilations[at]))
    return windows


def _pooled(
    pool: Callable[..., Tensor], x: Tensor, windows: list[_Window], **options: Any
) -> Tensor:
    if len(windows) <= 2:
        kernel, strides, padding, dilations = zip(*windows, strict=True)
        return pool(x, kernel, stride=strides, padding=padding, dilation=dilations, **options)
    # Pool the later axes with the first among the channels, and then the first alone.
    batch, channels, first, *later = x.shape
    x = _pooled(pool, x.reshape((batch, channels * first, *later)), windows[1:], **options)
    rest = x.shape[2:]
    x = x.reshape((batch, channels, first, prod(rest)))
    x = _pooled(pool, x, [windows[0], _Window(1, 1, (0, 0), 1)], **options)
    return x.reshape((*x.shape[:3], *rest))


@operator("MaxPool", outputs=2)
def max_pool(
    on: Context,
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    storage_order: Literal[0, 1] = 0,
) -> list[Either]:
    windows = _windows(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    floats = x if x.dtype.is_float else on.cast(x, "float32")
    rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
    largest = on.cast(_pooled(on.ops.max_pool, floats, windows, ceil_mode=rounds_up), x.dtype)
    if on.outputs == 1:
        return [largest]
    return [largest, _argmax_pool(on, x, windows, largest.shape, bool(storage_order))]


def _argmax_pool(
    on: Context, x: Tensor, windows: list[_Window], shape: Sizes, column_major: bool
) -> Tensor:
    """The flat position in `x` of each window's first largest value."""
    positions = on.factory.arange(x.size).reshape(x.shape)
    if column_major:
        transposed = positions.reshape((*x.shape[:2], *reversed(x.shape[2:])))
        positions = on.ops.permute(transposed, (0, 1, *reversed(range(2, x.ndim))))
    for axis, window in reversed(list(enumerate(windows, 2))):
        # A tap on the padding moves to the window's nearest real one, which changes no winner.
        taps, last = window.taps(on, shape[axis]), x.shape[axis] - 1
        phase = taps % window.dilation
        taps = on.ops.clip(taps, phase, last - (last - phase) % window.dilation)
        x, positions = (on.ops.take(each, taps, axis) for each in (x, positions))
        best = on.ops.argmax(x, axis + 1, keepdims=True)
        x, positions = (
            on.ops.squeeze(on.ops.take_along_axis(each, best, axis + 1), axis + 1)
            for each in (x, positions)
        )
    return positions


def _has_no_agreed_divisor(node: Node) -> str | None:
    """ONNX's own case counts a dilated window's overhang, and ONNX Runtime does not."""
    given = node.attributes
    is_dilated = max(given.get("dilations", ()), default=1) > 1
    if is_dilated and given.get("ceil_mode") and given.get("count_include_pad"):
        return "with dilations, ceil_mode and count_include_pad together"
    return None


@operator("AveragePool", check=_has_no_agreed_divisor)
def average_pool(
    on: Context,
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    windows = _windows(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
    return _pooled(
        on.ops.avg_pool, x, windows, ceil_mode=rounds_up, count_include_pad=bool(count_include_pad)
    )


@operator("LpPool", since=2)
def lp_pool(
    on: Context,
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0] = 0,
    p: int = 2,
) -> Either:
    windows = _windows(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad)
    means = _pooled(on.ops.avg_pool, abs(on.cast(x, "float32")) ** p, windows)
    return on.cast((means * prod(kernel_shape)) ** (1 / p), x.dtype)


def _space(x: Tensor) -> Sizes:
    return tuple(range(2, x.ndim))


@operator("GlobalAveragePool")
def global_average_pool(on: Context, x: Tensor) -> Tensor:
    return on.ops.mean(x, _space(x), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(on: Context, x: Tensor) -> Tensor:
    return on.ops.max(x, _space(x), keepdims=True)


@operator("GlobalLpPool", since=2)
def global_lp_pool(on: Context, x: Tensor, *, p: int = 2) -> Either:
    total = on.ops.sum(abs(on.cast(x, "float32")) ** p, _space(x), keepdims=True)
    return on.cast(total ** (1 / p), x.dtype)


@operator("Col2Im")
def columns_to_image(
    on: Context,
    x: Tensor,
    image_shape: Host,
    block_shape: Host,
    *,
    strides: Sizes = (),
    pads: Sizes = (),
    dilations: Sizes = (),
) -> Tensor:
    """Add each window's values back where they came from. Padding's go to one spare pixel."""
    space, block = tuple(image_shape.tolist()), tuple(block_shape.tolist())
    rank, pixels = len(space), prod(space)
    targets, is_inside = on.factory.zeros((), "int64"), on.factory.ones((), "bool")
    for at, window in enumerate(_windows(space, block, strides, pads, dilations, "NOTSET")):
        span = (window.kernel_size - 1) * window.dilation + 1
        count = (space[at] + sum(window.padding) - span) // window.stride + 1
        shape = [1] * 2 * rank  # The kernel's axes, and then the windows'.
        shape[at], shape[rank + at] = window.kernel_size, count
        taps = window.taps(on, count).T.reshape(shape)
        targets = targets * space[at] + taps
        is_inside = is_inside & (taps >= 0) & (taps < space[at])
    batch, channels = x.shape[0], x.shape[1] // prod(block)
    updates = x.reshape((batch * channels, targets.size)).T
    zeros = on.factory.zeros((pixels + 1, batch * channels), x.dtype)
    image = scatter_rows(on, zeros, on.ops.where(is_inside, targets, pixels), updates, "add")
    return image[:pixels].T.reshape((batch, channels, *space))
