"""`group_norm`: each channel's moments, then each group's, then one elementwise formula.

Lanes are channels in either memory order, and positions are added in turn. So the order of the
input changes no bit.
"""

from math import prod
from typing import Any, NamedTuple

from treadle.core.layout import has_channels_last
from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.elementwise import elementwise
from treadle.cpu.kernels.reductions import widest
from treadle.cpu.kernels.strided import contiguous, transpose_block, with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    fma,
    load,
    minimum,
    prefetch,
    routine,
    sqrt,
    stack,
    store,
    to,
    zeros,
)
from treadle.engine.planning import Ref
from treadle.ops.formulas import Expression, Input, formula_of
from treadle_interfaces import DataType

_SPAN = 256
"""The positions in one item."""
_TURNED = _SPAN * LANES


class Maps(NamedTuple):
    """The input as `[batch, channels, positions]`. One of the last two strides is 1."""

    data: Any
    channels: int
    positions: int
    image: int
    channel: int
    position: int


class Moments(NamedTuple):
    """Each is float64 `[batch, spans, channels]`."""

    means: Any
    squares: Any
    """The sums of squared distances from the means."""
    spans: int


class Affine(NamedTuple):
    """Each is `[batch, channels]`. The result is `(x - centre) * scale + shift`."""

    centre: Any
    scale: Any
    shift: Any


@routine
def _measure(
    x: Pointer, stride: int, positions: int, channels: int, means: Pointer, squares: Pointer
) -> None:
    # Measuring from the first value keeps a large offset out of the sums.
    origin, sums, powers = widest(load(x, channels)), zeros("float64"), zeros("float64")
    for at in range(positions):
        prefetch(x + (at + _SPAN) * stride)
        value = widest(load(x + at * stride, channels)) - origin
        sums, powers = sums + value, fma(value, value, powers)
    store(means, origin + sums / positions, channels)
    store(squares, powers - sums * sums / positions, channels)


def measure_spans(chunk: int, split: Split, x: Maps, moments: Moments) -> None:
    """An item is one span of one register's worth of channels."""
    turned, strips = stack("float32", _TURNED), (x.channels + LANES - 1) // LANES
    for item in part(split, chunk):
        image, within = divmod(item, strips * moments.spans)
        if x.channel == 1:  # Items follow each other as their values do in memory.
            span, strip = divmod(within, strips)
        else:
            strip, span = divmod(within, moments.spans)
        channel, position = strip * LANES, span * _SPAN
        channels = minimum(LANES, x.channels - channel)
        positions = minimum(_SPAN, x.positions - position)
        source = x.data + (image * x.image + channel * x.channel + position * x.position)
        at = (image * moments.spans + span) * x.channels + channel
        means, squares = moments.means + at, moments.squares + at
        if x.channel == 1:
            _measure(source, x.position, positions, channels, means, squares)
        else:
            transpose_block(source, x.channel, turned, LANES, positions, channels)
            _measure(turned, LANES, positions, channels, means, squares)


def join_groups(
    chunk: int,
    split: Split,
    x: Maps,
    moments: Moments,
    size: int,
    eps: float,
    weight: Pointer,
    bias: Pointer,
    affine: Affine,
) -> None:
    """An item is one group of `size` channels."""
    for item in part(split, chunk):
        image, first = divmod(item * size, x.channels)
        start, count = image * moments.spans * x.channels + first, size * x.positions
        origin, total, squares = moments.means[start], 0.0, 0.0
        for span in range(moments.spans):
            positions = minimum(_SPAN, x.positions - span * _SPAN)
            for at in range(start + span * x.channels, start + span * x.channels + size):
                distance = moments.means[at] - origin
                total += positions * distance
                squares += moments.squares[at] + positions * distance * distance
        mean, variance = origin + total / count, (squares - total * total / count) / count
        # The shift makes up for the centre's rounding, which may be large beside the deviation.
        centre, inverse = to("float32", mean), 1 / sqrt(variance + eps)
        for channel in range(first, first + size):
            at, scale = image * x.channels + channel, inverse * weight[channel]
            affine.centre[at], affine.scale[at] = centre, scale
            affine.shift[at] = bias[channel] - (mean - centre) * scale


def _normalized(x: Expression, centre: Expression, scale: Expression, shift: Expression) -> Any:
    return (x - centre) * scale + shift


def _maps(plan: Plan, x: Ref) -> Maps:
    batch, channels, positions = *x.shape[:2], prod(x.shape[2:])
    if has_channels_last(x.layout):
        x = with_adjacent_rows(plan, plan.reshape(x.axis_last(1), batch, positions, channels))
        return Maps(x, channels, positions, x.strides[0], 1, x.strides[1])
    x = with_adjacent_rows(plan, plan.reshape(x, batch, channels, positions))
    return Maps(x, channels, positions, x.strides[0], x.strides[1], 1)


@lowers("group_norm")
def group_norm(
    plan: Plan, out: Ref, x: Ref, num_groups: int, weight: Ref | None, bias: Ref | None, eps: float
) -> None:
    maps, (batch, channels) = _maps(plan, x), x.shape[:2]
    spans, size = ceil_div(maps.positions, _SPAN), channels // num_groups
    means, squares = (plan.scratch((batch, spans, channels), DataType.INT64) for _ in range(2))
    moments = Moments(means.address("float64"), squares.address("float64"), spans)
    strips = batch * spans * ceil_div(channels, LANES)
    plan.over(measure_spans, strips, 20 + 2 * min(_SPAN, maps.positions), maps, moments)

    parameters = (
        contiguous(plan, given or plan.constant([default] * channels, "float32"), DataType.FLOAT32)
        for given, default in ((weight, 1), (bias, 0))
    )
    per_channel = batch, channels, *[1] * (len(x.shape) - 2)
    affine = Affine(*(plan.scratch(per_channel) for _ in Affine._fields))
    args = maps, moments, size, eps, *parameters, affine
    plan.over(join_groups, batch * num_groups, 30 + 2 * size * spans, *args)

    inputs = [Input(str(each.dtype)) for each in (x, *affine)]
    elementwise(plan, out, formula_of(_normalized, str(out.dtype), *inputs), [x, *affine])
