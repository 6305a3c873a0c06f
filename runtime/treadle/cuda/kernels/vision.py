# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Convolutions, pools, resizing and group norm. One axis of space passes for two."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from treadle.core.layout import has_channels_last
from treadle.core.sizes import ceil_div
from treadle.cuda.kernels.access import INFINITY, load, load_as, share, store, unravel
from treadle.cuda.kernels.products import operand_type
from treadle.cuda.kernels.tf32 import dot
from treadle.cuda.plan import Plan, power_of_two, scalar, varying
from treadle.engine.planning import Ref
from treadle.ops.windows import Padding, Sampling, Sizes, Window, samplings_of, windows_of

_BLOCK = 256
_LEAST_DOT = 16
"""The shortest side of a tile that the tensor cores take."""


class FlatWindow(NamedTuple):
    """A `Window` as a kernel sees it. Kernels take one `down` the rows, and one `along` them."""

    taps: Any
    stride: Any
    padding_before: Any
    padding_after: Any
    dilation: Any


@triton.jit
def _source(position, tap, window, size, TRANSPOSED: tl.constexpr):
    """The input position that an output reads through a tap, and whether there is one."""
    stride, before, dilation = window.stride, window.padding_before, window.dilation
    if TRANSPOSED:
        spread = position + before - tap * dilation
        source = spread // stride
        exists = (spread >= 0) & (source * stride == spread) & (source < size)
    else:
        source = position * stride - before + tap * dilation
        exists = (source >= 0) & (source < size)
    return source, exists


@triton.jit
def convolve_tiles(
    out,
    x,
    weight,
    bias,
    sizes,
    pixels,
    space,
    down,
    along,
    tiles,
    outputs,
    inputs,
    TRANSPOSED: tl.constexpr,
    OPERAND: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """A product of `M` pixels by `N` of a group's `outputs`, which gathers its terms as it goes.

    `weight` is `[groups, outputs, inputs, rows, columns]`.
    """
    tile_m, group, tile_n = unravel(tl.program_id(0).to(tl.int64), tiles)
    m, n = tile_m * M + tl.arange(0, M)[:, None], tile_n * N + tl.arange(0, N)[None, :]
    image, row, column = unravel(m, sizes)
    total = tl.zeros((M, N), tl.float32)
    for tap in range(down.taps * along.taps):
        tap_row, tap_column = tap // along.taps, tap % along.taps
        x_row, has_row = _source(row, tap_row, down, space[0], TRANSPOSED)
        x_column, has_column = _source(column, tap_column, along, space[1], TRANSPOSED)
        live = (m < pixels) & has_row & has_column
        for start in range(0, inputs, K):
            k = start + tl.arange(0, K)
            place = image, group * inputs + k[None, :], x_row, x_column
            values = load_as(x, place, live & (k < inputs)[None, :], OPERAND)
            term = group, n, k[:, None], tap_row, tap_column
            weights = load_as(weight, term, (n < outputs) & (k < inputs)[:, None], OPERAND)
            total = dot(values, weights, total, "tf32x3")
    channel = group * outputs + n
    if bias is not None:
        total += load(bias, (channel,), n < outputs)
    store(out, (image, channel, row, column), total, (m < pixels) & (n < outputs))


@triton.jit
def _own_outputs(sizes, count, CHANNELS_LAST: tl.constexpr, BLOCK: tl.constexpr):
    """This program's outputs, which lie side by side in memory, and which of them exist."""
    flat = share(BLOCK)
    if CHANNELS_LAST:
        image, row, column, channel = unravel(flat, sizes)
    else:
        image, channel, row, column = unravel(flat, sizes)
    return image, channel, row, column, flat < count


@triton.jit
def convolve_depthwise(
    out,
    x,
    weight,
    bias,
    sizes,
    count,
    space,
    down,
    along,
    outputs,
    TRANSPOSED: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For groups of one input channel, which would leave the tensor cores nearly idle."""
    image, channel, row, column, live = _own_outputs(sizes, count, CHANNELS_LAST, BLOCK)
    group, total = channel // outputs, tl.zeros((BLOCK,), tl.float32)
    for tap in range(down.taps * along.taps):
        tap_row, tap_column = tap // along.taps, tap % along.taps
        x_row, has_row = _source(row, tap_row, down, space[0], TRANSPOSED)
        x_column, has_column = _source(column, tap_column, along, space[1], TRANSPOSED)
        values = load(x, (image, group, x_row, x_column), live & has_row & has_column)
        total += values * load(weight, (group, channel % outputs, 0, tap_row, tap_column), live)
    if bias is not None:
        total += load(bias, (channel,), live)
    store(out, (image, channel, row, column), total, live)


@triton.jit
def pool_windows(
    out,
    x,
    sizes,
    count,
    space,
    down,
    along,
    IS_MAX: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    image, channel, row, column, live = _own_outputs(sizes, count, CHANNELS_LAST, BLOCK)
    peak = tl.full((BLOCK,), -INFINITY, tl.float32)
    total, divisor = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for tap in range(down.taps * along.taps):
        x_row, has_row = _source(row, tap // along.taps, down, space[0], False)
        x_column, has_column = _source(column, tap % along.taps, along, space[1], False)
        inside = has_row & has_column
        values = load(x, (image, channel, x_row, x_column), live & inside)
        peak = tl.where(inside & ((values > peak) | (values != values)), values, peak)
        total += values
        if COUNTS_PADDING:
            inside = x_row < space[0] + down.padding_after
            inside &= x_column < space[1] + along.padding_after
        divisor += inside.to(tl.int32)
    result = peak if IS_MAX else total / tl.maximum(divisor, 1).to(tl.float32)
    store(out, (image, channel, row, column), result, live)


@triton.jit
def _sample(position, sampling, size, LINEAR: tl.constexpr):
    """The input at or before an output position, and how far past that the position lies."""
    place = (position.to(tl.float64) + sampling.offset) * sampling.scale - sampling.shift
    if not LINEAR:
        place = place.to(tl.float32).to(tl.float64)
    first = tl.minimum(place.to(tl.int64), size - 1)
    is_between = (place > 0) & (first < size - 1)
    return first, tl.where(is_between, place - first.to(tl.float64), 0.0).to(tl.float32)


@triton.jit
def _blend(first, second, fraction):
    return tl.where(fraction > 0, first * (1 - fraction) + second * fraction, first)


@triton.jit
def _between_rows(x, image, channel, row, column, fraction, live):
    upper = load(x, (image, channel, row, column), live)
    lower = load(x, (image, channel, row + 1, column), live & (fraction > 0))
    return _blend(upper, lower, fraction)


@triton.jit
def resample(
    out,
    x,
    sizes,
    count,
    space,
    down,
    along,
    LINEAR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`down` and `along` are each a `Sampling`."""
    image, channel, row, column, live = _own_outputs(sizes, count, CHANNELS_LAST, BLOCK)
    top, below = _sample(row, down, space[0], LINEAR)
    left, beyond = _sample(column, along, space[1], LINEAR)
    if LINEAR:
        first = _between_rows(x, image, channel, top, left, below, live)
        second = _between_rows(x, image, channel, top, left + 1, below, live & (beyond > 0))
        result = _blend(first, second, beyond)
    else:
        result = load(x, (image, channel, top, left), live)
    store(out, (image, channel, row, column), result, live)


@triton.jit
def _group_part(
    image, first, start, size, positions, CHANNELS_LAST: tl.constexpr, BLOCK: tl.constexpr
):
    """The index of a block of a group's values, in the order of memory, and its mask."""
    flat = start + tl.arange(0, BLOCK).to(tl.int64)
    if CHANNELS_LAST:
        channel, position = flat % size, flat // size
    else:
        channel, position = flat // positions, flat % positions
    return (image, first + channel, position), (channel < size) & (position < positions)


@triton.jit
def norm_groups(
    out,
    x,
    weight,
    bias,
    eps,
    groups,
    size,
    positions,
    count,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes one group of `size` channels, which has `count` values."""
    program = tl.program_id(0).to(tl.int64)
    image, first = program // groups, program % groups * size
    # Measuring from the first value keeps a large offset out of the sums.
    origin = load(x, (image, first, 0), first >= 0)
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        index, mask = _group_part(image, first, start, size, positions, CHANNELS_LAST, BLOCK)
        sums += tl.where(mask, load(x, index, mask) - origin, 0.0)
    mean = tl.sum(sums, 0) / count
    for start in range(0, count, BLOCK):
        index, mask = _group_part(image, first, start, size, positions, CHANNELS_LAST, BLOCK)
        values = tl.where(mask, load(x, index, mask) - origin - mean, 0.0)
        squares += values * values
    inverse = tl.rsqrt(tl.sum(squares, 0) / count + eps)
    for start in range(0, count, BLOCK):
        index, mask = _group_part(image, first, start, size, positions, CHANNELS_LAST, BLOCK)
        result = (load(x, index, mask) - origin - mean) * inverse
        if weight is not None:
            result *= load(weight, (index[1],), mask)
        if bias is not None:
            result += load(bias, (index[1],), mask)
        store(out, index, result, mask)


def _in_two_axes(x: Ref) -> Ref:
    return x if len(x.shape) == 4 else x[:, :, None]


def _sliding(x: Ref, windows: list[Window]) -> dict[str, Any]:
    down, along = (
        FlatWindow(*map(varying, (taps, stride, *padding, dilation)))
        for taps, stride, padding, dilation in [Window(1), *windows][-2:]
    )
    return _reading(x) | {"down": down, "along": along}


def _reading(x: Ref) -> dict[str, Any]:
    x = _in_two_axes(x)
    return {"x": x, "space": tuple(map(varying, x.shape[2:]))}


def _launch_outputs(plan: Plan, kernel: Any, out: Ref, **arguments: Any) -> None:
    """For a kernel that calls `_own_outputs`."""
    out, count = _in_two_axes(out), out.layout.size
    is_last = has_channels_last(out.layout)
    sizes = tuple(map(varying, (out.axis_last(1) if is_last else out).shape))
    arguments |= {"out": out, "sizes": sizes, "count": varying(count)}
    plan.launch(
        kernel, (ceil_div(count, _BLOCK),), CHANNELS_LAST=is_last, BLOCK=_BLOCK, **arguments
    )


def convolve(
    plan: Plan,
    out: Ref,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes | None = None,
) -> None:
    """Only `conv_transpose` has an `output_padding`."""
    transposed = output_padding is not None
    shared = _sliding(x, windows_of(weight.shape[2:], stride, padding, dilation))
    out, weight = _in_two_axes(out), _in_two_axes(weight)
    weight = plan.reshape(weight, groups, weight.shape[0] // groups, *weight.shape[1:])
    weight = weight.permuted([0, 2, 1, 3, 4]) if transposed else weight
    _, outputs, inputs, *_ = weight.shape
    shared |= {"weight": weight, "bias": bias, "outputs": outputs, "TRANSPOSED": transposed}
    if inputs == 1:
        _launch_outputs(plan, convolve_depthwise, out, **shared)
        return
    sizes, operand = (out.shape[0], *out.shape[2:]), operand_type(x, weight)
    tile = {
        "M": 64,
        "N": power_of_two(outputs, _LEAST_DOT, 64),
        "K": power_of_two(inputs, _LEAST_DOT, 16 if operand == tl.float32 else 32),
    }
    tiles = ceil_div(prod(sizes), tile["M"]), groups, ceil_div(outputs, tile["N"])
    plan.launch(
        convolve_tiles,
        (prod(tiles),),
        warps=8,
        stages=2,
        registers=255,
        out=out,
        sizes=tuple(map(varying, sizes)),
        pixels=varying(prod(sizes)),
        tiles=tuple(map(varying, tiles)),
        inputs=inputs,
        OPERAND=operand,
        **tile | shared,
    )


def pool(
    plan: Plan,
    out: Ref,
    x: Ref,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
    count_include_pad: bool | None = None,
) -> None:
    """Only `avg_pool` has `count_include_pad`."""
    sliding = _sliding(x, windows_of(kernel_size, stride, padding, dilation))
    kind = {"IS_MAX": count_include_pad is None, "COUNTS_PADDING": bool(count_include_pad)}
    _launch_outputs(plan, pool_windows, out, **sliding, **kind)


def resize(
    plan: Plan, out: Ref, x: Ref, size: Sizes, scale_factor: Any, mode: str, align_corners: bool
) -> None:
    samplings = samplings_of(x.shape[2:], size, scale_factor, mode, align_corners)
    down, along = (Sampling._make(map(np.float64, each)) for each in [Sampling(1), *samplings][-2:])
    is_linear = mode == "linear"
    _launch_outputs(plan, resample, out, down=down, along=along, LINEAR=is_linear, **_reading(x))


def group_norm(
    plan: Plan, out: Ref, x: Ref, num_groups: int, weight: Ref | None, bias: Ref | None, eps: float
) -> None:
    batch, channels, positions = *x.shape[:2], prod(x.shape[2:])
    size = channels // num_groups
    plan.launch(
        norm_groups,
        (batch * num_groups,),
        warps=8,
        out=plan.reshape(out, batch, channels, positions),
        x=plan.reshape(x, batch, channels, positions),
        weight=weight,
        bias=bias,
        eps=scalar(eps),
        groups=varying(num_groups),
        size=varying(size),
        positions=varying(positions),
        count=varying(size * positions),
        CHANNELS_LAST=has_channels_last(out.layout),
        BLOCK=4 * _BLOCK,
    )


PLANNERS: dict[str, Any] = {
    "conv": convolve,
    "conv_transpose": convolve,
    "max_pool": pool,
    "avg_pool": pool,
    "resize": resize,
    "group_norm": group_norm,
}
