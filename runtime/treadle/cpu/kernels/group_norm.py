"""`group_norm`: each channel's moments, then each group's, then the result.

Within a span, a channel's values are dealt in turn to `LANES` partial sums, which are then added
in order. Either memory order can do that as it lies, so the order of the input changes no bit.
"""

from math import prod
from typing import Any, NamedTuple

from treadle.core.layout import has_channels_last
from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.reductions import widest
from treadle.cpu.kernels.strided import contiguous, with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    first_lanes,
    fma,
    load,
    load_row,
    load_tile,
    minimum,
    prefetch,
    routine,
    sqrt,
    stack,
    store,
    store_tile,
    to,
    where,
    zeros,
)
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

_SPAN = 32 * LANES
"""The positions in one item."""
_CHANNELS_AT_ONCE = 256
_RUN = 16
"""Channels that are measured together. They fill a cache line."""
_COLUMNS = _RUN // LANES
_COST = 0.15
"""Nanoseconds for each element, in either pass."""
_AHEAD = 1024
"""How many elements ahead the result's memory is fetched, since a store must wait for its line."""


class Maps(NamedTuple):
    """The input as `[batch, channels, positions]`. One of the last two strides is 1."""

    data: Any
    channels: int
    positions: int
    image: int
    channel: int
    position: int


class Moments(NamedTuple):
    """Each is float64 `[batch, spans, channels]`.

    They sum the distances from the span's first value, which keeps a large offset out of them.
    """

    origins: Any
    sums: Any
    squares: Any
    spans: int


class Affine(NamedTuple):
    """Each is `[batch, channels]`. The result is `(x - centre) * scale + shift`."""

    centre: Any
    scale: Any
    shift: Any


@routine
def _lanes_in_order(partial_sums: Tile) -> float:
    lanes, result = stack("float64", LANES), 0.0
    store(lanes, partial_sums)
    for lane in range(LANES):
        result += lanes[lane]
    return result


def measure_channels_first(chunk: int, split: Split, x: Maps, moments: Moments) -> None:
    """An item is one span of one channel. Each lane is a partial sum."""
    for item in part(split, chunk):
        row, span = divmod(item, moments.spans)
        image, channel = divmod(row, x.channels)
        source = x.data + (image * x.image + channel * x.channel + span * _SPAN)
        positions = minimum(_SPAN, x.positions - span * _SPAN)
        whole = positions - positions % LANES
        origin, sums, squares = widest(source[0]), zeros("float64"), zeros("float64")
        for i in range(0, whole, LANES):
            prefetch(source + (i + _SPAN))
            distance = widest(load(source + i)) - origin
            sums, squares = sums + distance, fma(distance, distance, squares)
        rest = widest(load(source + whole, positions - whole)) - origin
        rest = where(first_lanes(positions - whole), rest, 0)
        at = (image * moments.spans + span) * x.channels + channel
        moments.origins[at] = origin
        moments.sums[at] = _lanes_in_order(sums + rest)
        moments.squares[at] = _lanes_in_order(fma(rest, rest, squares))


@routine
def _load_run(start: Pointer, count: int) -> Any:
    if count >= _RUN:
        return load_row(start, _COLUMNS)
    return load_tile(start, 1, _COLUMNS, 0, None, count)


def measure_channels_last(chunk: int, split: Split, x: Maps, moments: Moments) -> None:
    """An item is one span of a block of channels. Each lane is a channel."""
    blocks = (x.channels + _CHANNELS_AT_ONCE - 1) // _CHANNELS_AT_ONCE
    for item in part(split, chunk):
        row, block = divmod(item, blocks)
        image, span = divmod(row, moments.spans)
        source = x.data + (image * x.image + span * _SPAN * x.position)
        positions = minimum(_SPAN, x.positions - span * _SPAN)
        left = block * _CHANNELS_AT_ONCE
        ahead = source + _SPAN * (x.position + left)
        for first in range(minimum(LANES, positions)):
            for channel in range(left, minimum(left + _CHANNELS_AT_ONCE, x.channels), _RUN):
                at, count = row * x.channels + channel, x.channels - channel
                origin = widest(_load_run(source + channel, count))
                sums, squares = zeros("float64", 1, _COLUMNS), zeros("float64", 1, _COLUMNS)
                for position in range(first, positions, LANES):
                    values = source + (position * x.position + channel)
                    prefetch(ahead)  # The next span, in the order in which it lies.
                    ahead += _RUN
                    distance = widest(_load_run(values, count)) - origin
                    sums, squares = sums + distance, fma(distance, distance, squares)
                if first:
                    sums += _load_run(moments.sums + at, count)
                    squares += _load_run(moments.squares + at, count)
                store_tile(moments.origins + at, origin, 0, None, count)
                store_tile(moments.sums + at, sums, 0, None, count)
                store_tile(moments.squares + at, squares, 0, None, count)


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
        origin = moments.origins[start] + moments.sums[start] / minimum(_SPAN, x.positions)
        total, squares = 0.0, 0.0
        for span in range(moments.spans):
            positions = minimum(_SPAN, x.positions - span * _SPAN)
            for at in range(start + span * x.channels, start + span * x.channels + size):
                moved = moments.origins[at] - origin
                total += moments.sums[at] + positions * moved
                squares += moments.squares[at] + moved * (2 * moments.sums[at] + positions * moved)
        mean, variance = origin + total / count, (squares - total * total / count) / count
        # The shift makes up for the centre's rounding, which may be large beside the deviation.
        centre, inverse = to("float32", mean), 1 / sqrt(variance + eps)
        for channel in range(first, first + size):
            at, scale = image * x.channels + channel, inverse * weight[channel]
            affine.centre[at], affine.scale[at] = centre, scale
            affine.shift[at] = bias[channel] - (mean - centre) * scale


@routine
def _normalize(x: Pointer, out: Pointer, count: int, centre: Any, scale: Any, shift: Any) -> None:
    prefetch(out + _AHEAD)
    store(out, (load(x, count) - centre) * scale + shift, count)


def apply_channels_first(chunk: int, split: Split, x: Maps, affine: Affine, out: Pointer) -> None:
    """An item is one span of one channel."""
    spans = (x.positions + _SPAN - 1) // _SPAN
    for item in part(split, chunk):
        row, span = divmod(item, spans)
        image, channel = divmod(row, x.channels)
        source, target = x.data + (image * x.image + channel * x.channel), out + row * x.positions
        centre, scale, shift = affine.centre[row], affine.scale[row], affine.shift[row]
        for i in range(span * _SPAN, minimum((span + 1) * _SPAN, x.positions), LANES):
            _normalize(source + i, target + i, x.positions - i, centre, scale, shift)


def apply_channels_last(chunk: int, split: Split, x: Maps, affine: Affine, out: Pointer) -> None:
    """An item is one position."""
    image, position = divmod(chunk * split.each, x.positions)
    whole = x.channels - x.channels % _RUN
    for item in part(split, chunk):
        source, target = x.data + (image * x.image + position * x.position), out + item * x.channels
        for i in range(0, whole, _RUN):
            at = image * x.channels + i
            centred = load_row(source + i, _COLUMNS) - load_row(affine.centre + at, _COLUMNS)
            scaled = centred * load_row(affine.scale + at, _COLUMNS)
            prefetch(target + (i + _AHEAD))
            store_tile(target + i, scaled + load_row(affine.shift + at, _COLUMNS), 0)
        for i in range(whole, x.channels, LANES):
            at, count = image * x.channels + i, x.channels - i
            centre, scale = load(affine.centre + at, count), load(affine.scale + at, count)
            _normalize(source + i, target + i, count, centre, scale, load(affine.shift + at, count))
        position += 1
        if position == x.positions:
            image, position = image + 1, 0


def _maps(plan: Plan, x: Ref) -> Maps:
    batch, channels, positions = *x.shape[:2], prod(x.shape[2:])
    if has_channels_last(x.layout):
        x = with_adjacent_rows(plan, plan.reshape(x.axis_last(1), batch, positions, channels))
        return Maps(x, channels, positions, x.strides[0], 1, x.strides[1])
    x = with_adjacent_rows(plan, plan.reshape(x, batch, channels, positions))
    return Maps(x, channels, positions, x.strides[0], x.strides[1], 1)


def _measure(plan: Plan, x: Maps, batch: int, channels_last: bool) -> Moments:
    spans = ceil_div(x.positions, _SPAN)
    tables = (plan.scratch((batch, spans, x.channels), DataType.INT64) for _ in range(3))
    origins, sums, squares = (table.address("float64") for table in tables)
    moments, cost = Moments(origins, sums, squares, spans), _COST * min(_SPAN, x.positions)
    if channels_last:
        items = batch * spans * ceil_div(x.channels, _CHANNELS_AT_ONCE)
        cost *= min(x.channels, _CHANNELS_AT_ONCE)
        plan.over(measure_channels_last, items, 20 + cost, x, moments)
    else:
        plan.over(measure_channels_first, batch * spans * x.channels, 20 + cost, x, moments)
    return moments


@lowers("group_norm")
def group_norm(
    plan: Plan, out: Ref, x: Ref, num_groups: int, weight: Ref | None, bias: Ref | None, eps: float
) -> None:
    maps, (batch, channels) = _maps(plan, x), x.shape[:2]
    channels_last, size = has_channels_last(x.layout), channels // num_groups
    moments = _measure(plan, maps, batch, channels_last)

    parameters = (
        contiguous(plan, given or plan.constant([default] * channels, "float32"), DataType.FLOAT32)
        for given, default in ((weight, 1), (bias, 0))
    )
    affine = Affine(*(plan.scratch((batch, channels)) for _ in Affine._fields))
    args = maps, moments, size, eps, *parameters, affine
    plan.over(join_groups, batch * num_groups, 30 + 2 * size * moments.spans, *args)

    if channels_last:
        items, cost = batch * maps.positions, 2 + _COST * channels
        plan.over(apply_channels_last, items, cost, maps, affine, out)
    else:
        items, cost = batch * channels * moments.spans, 10 + _COST * min(_SPAN, maps.positions)
        plan.over(apply_channels_first, items, cost, maps, affine, out)
