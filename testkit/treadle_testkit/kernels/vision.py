"""The mock's kernels for convolutions, pools, resizing and group norm."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from treadle.core.layout import Layout, dense
from treadle.ops import PUBLIC, windows
from treadle.ops.windows import Padding, Sizes, Sources
from treadle_interfaces import DataType
from treadle_testkit.arrays import Array, Kernels
from treadle_testkit.kernels.rows import layer_norm


def _space_of_result(op: str, *args: Any) -> Sizes:
    """By the op's own rule."""

    def described(arg: Any) -> Layout | Any:
        return dense(arg.shape, DataType.FLOAT32) if isinstance(arg, np.ndarray) else arg

    return PUBLIC[op].check(*map(described, args)).outputs[0].shape[2:]


def _taps(kernel: Sizes, stride: Sizes, dilation: Sizes, counts: Sizes) -> Iterator[Any]:
    """Each tap's index in a weight, and the index of the `counts` positions that it meets."""
    for tap in np.ndindex(kernel):
        axes = zip(tap, stride, dilation, counts, strict=True)
        met = [slice(at * gap, at * gap + count * step, step) for at, step, gap, count in axes]
        yield (..., *tap), (..., *met)


def _grouped(array: Array, axis: int, groups: int) -> Array:
    before, size, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    return array.reshape(*before, groups, size // groups, *after).astype(np.float64)


def _per_channel(values: Array | None, default: float, like: Array) -> Any:
    return default if values is None else values.reshape(-1, *[1] * (like.ndim - 2))


def conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Any:
    space = _space_of_result("conv", x, weight, bias, stride, padding, dilation, groups)
    padded = _grouped(np.pad(x, [(0, 0), (0, 0), *padding]), 1, groups)
    filters = _grouped(weight, 0, groups)
    out: Any = sum(
        np.einsum("ngi...,goi->ngo...", padded[met], filters[tap], optimize=True)
        for tap, met in _taps(weight.shape[2:], stride, dilation, space)
    )
    return out.reshape(len(x), -1, *space) + _per_channel(bias, 0, x)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes,
) -> Any:
    uncut = _space_of_result(
        "conv_transpose", x, weight, bias, stride, 0, dilation, groups, output_padding
    )
    out = np.zeros((len(x), groups, weight.shape[1], *uncut))
    inputs, filters = _grouped(x, 1, groups), _grouped(weight, 0, groups)
    for tap, met in _taps(weight.shape[2:], stride, dilation, x.shape[2:]):
        out[met] += np.einsum("ngi...,gio->ngo...", inputs, filters[tap], optimize=True)
    kept: Any = [
        slice(before, n - after) for n, (before, after) in zip(uncut, padding, strict=True)
    ]
    return out.reshape(len(x), -1, *uncut)[..., *kept] + _per_channel(bias, 0, x)


def _combined(x: Array, axes: list[Sources], join: Callable[..., Array], weighs: bool) -> Array:
    for axis, (first, counts, first_weight, later_weight, step) in enumerate(axes, 2):
        rows = np.moveaxis(x, axis, -1)
        out = rows[..., first] * (first_weight if weighs else 1)
        for tap in range(1, counts.max()):
            has = counts > tap
            values = rows[..., first[has] + tap * step] * (later_weight[has] if weighs else 1)
            out[..., has] = join(out[..., has], values)
        x = np.moveaxis(out, -1, axis)
    return x


def _pool_sources(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
    count_include_pad: bool = False,
) -> list[Sources]:
    space = _space_of_result("max_pool", x, kernel_size, stride, padding, dilation, ceil_mode)
    slides = windows.windows_of(kernel_size, stride, padding, dilation)
    axes = zip(slides, x.shape[2:], space, strict=True)
    return [windows.pool_sources(*axis, count_include_pad) for axis in axes]


def max_pool(x: Array, **settings: Any) -> Array:
    return _combined(x, _pool_sources(x, **settings), np.maximum, weighs=False)


def avg_pool(x: Array, **settings: Any) -> Array:
    return _combined(x, _pool_sources(x, **settings), np.add, weighs=True)


def resize(x: Array, size: Sizes, scale_factor: Any, mode: str, align_corners: bool) -> Array:
    samplings = windows.samplings_of(x.shape[2:], size, scale_factor, mode, align_corners)
    axes = zip(samplings, x.shape[2:], size, strict=True)
    return _combined(x, [windows.resize_sources(*axis, mode) for axis in axes], np.add, weighs=True)


def group_norm(
    x: Array, num_groups: int, weight: Array | None, bias: Array | None, eps: float
) -> Any:
    normal = layer_norm(x.reshape(len(x), num_groups, -1), np.ones(1), None, eps).reshape(x.shape)
    return normal * _per_channel(weight, 1, x) + _per_channel(bias, 0, x)


KERNELS: Kernels = {
    each.__name__: each for each in (conv, conv_transpose, max_pool, avg_pool, resize, group_norm)
}
