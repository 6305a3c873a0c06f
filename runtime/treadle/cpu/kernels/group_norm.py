"""`group_norm`: each channel's moments, then each group's, then the result.

Within a span, a channel's values are dealt in turn to a few partial sums, which are then added in
pairs. Either memory order can do that as it lies, so the order of the input changes no bit.
Spans are summed in float32, and joined in float64.
"""

from math import inf, prod
from typing import Any, NamedTuple

from treadle.core.layout import has_channels_last
from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.strided import contiguous, with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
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
    total,
    zeros,
)
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

_CHAINS = 2
_PARTIALS = _CHAINS * LANES
"""Partial sums of a channel. In one register, each addition would wait for the last."""
_SPAN = 512
"""The positions in one item."""
_SAMPLE = _SPAN // 8
"""The first positions of a span, whose mean is its origin."""
_LEAST_VARIANCE = 1e-30
"""Below this, float32 squares may have lost digits."""
_LINES = 2
_RUN = 16 * _LINES
"""Channels that are taken together. In float32 they fill `_LINES` cache lines."""
_COLUMNS = _RUN // LANES
_PARTIAL_RUNS = _PARTIALS * _RUN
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
    """Each is `[batch, spans, channels]`.

    They sum the distances from an origin near the mean, which keeps a large offset out of them.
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
def _distances_first(source: Pointer, positions: int, origin: float) -> tuple[float, float]:
    """The sum of one channel's distances from `origin`, and of their squares."""
    whole = positions - positions % _PARTIALS
    sums, squares = zeros("float32", 1, _CHAINS), zeros("float32", 1, _CHAINS)
    for i in range(0, whole, _PARTIALS):
        prefetch(source + (i + _SPAN))
        distance = load_row(source + i, _CHAINS) - origin
        sums, squares = sums + distance, fma(distance, distance, squares)
    if whole < positions:
        padded = stack("float32", _PARTIALS)
        for i in range(_PARTIALS):
            padded[i] = source[whole + i] if whole + i < positions else origin
        distance = load_row(padded, _CHAINS) - origin
        sums, squares = sums + distance, fma(distance, distance, squares)
    return total(sums), total(squares)


def measure_channels_first(chunk: int, split: Split, x: Maps, moments: Moments) -> None:
    """An item is one span of one channel. Each lane is a partial sum."""
    for item in part(split, chunk):
        row, span = divmod(item, moments.spans)
        image, channel = divmod(row, x.channels)
        source = x.data + (image * x.image + channel * x.channel + span * _SPAN)
        positions = minimum(_SPAN, x.positions - span * _SPAN)
        sampled = minimum(_SAMPLE, positions)
        offset, _ = _distances_first(source, sampled, source[0])
        origin = source[0] + offset / to("float32", sampled)
        at = (image * moments.spans + span) * x.channels + channel
        moments.origins[at] = origin
        moments.sums[at], moments.squares[at] = _distances_first(source, positions, origin)


@routine
def _load_run(start: Pointer, count: int) -> Any:
    if count >= _RUN:
        return load_row(start, _COLUMNS)
    return load_tile(start, 1, _COLUMNS, 0, None, count)


@routine
def _total_of_runs(runs: Pointer) -> Any:
    """Add up `_PARTIALS` runs in the order in which `total` adds lanes: each half to the other."""
    half = _PARTIALS // 2 * _RUN
    while half >= _RUN:
        for at in range(0, half, LANES):
            store(runs + at, load(runs + at) + load(runs + (at + half)))
        half //= 2
    return load_row(runs, _COLUMNS)


@routine
def _distances_last(
    source: Pointer, stride: int, positions: int, count: int, origin: Any, ahead: Pointer
) -> tuple[Any, Any]:
    """Like `_distances_first`, for a run of `count` channels."""
    all_sums, all_squares = stack("float32", _PARTIAL_RUNS), stack("float32", _PARTIAL_RUNS)
    for first in range(_PARTIALS):
        sums, squares = zeros("float32", 1, _COLUMNS), zeros("float32", 1, _COLUMNS)
        for position in range(first, positions, _PARTIALS):
            prefetch(ahead, _LINES)
            ahead += _RUN
            distance = _load_run(source + position * stride, count) - origin
            sums, squares = sums + distance, fma(distance, distance, squares)
        store_tile(all_sums + first * _RUN, sums, 0)
        store_tile(all_squares + first * _RUN, squares, 0)
    return _total_of_runs(all_sums), _total_of_runs(all_squares)


def measure_channels_last(chunk: int, split: Split, x: Maps, moments: Moments) -> None:
    """An item is one span of a run of channels. Each lane is a channel."""
    runs = (x.channels + _RUN - 1) // _RUN
    for item in part(split, chunk):
        row, run = divmod(item, runs)
        image, span = divmod(row, moments.spans)
        channel, count = run * _RUN, x.channels - run * _RUN
        start = x.data + (image * x.image + span * _SPAN * x.position)
        source, positions = start + channel, minimum(_SPAN, x.positions - span * _SPAN)
        # Each run fetches its share of the next span, in the order in which that lies.
        ahead = start + _SPAN * (x.position + channel)
        sampled, first = minimum(_SAMPLE, positions), _load_run(source, count)
        offset, _ = _distances_last(source, x.position, sampled, count, first, ahead)
        origin = first + offset / to("float32", sampled)
        sums, squares = _distances_last(source, x.position, positions, count, origin, ahead)
        at = row * x.channels + channel
        store_tile(moments.origins + at, origin, 0, None, count)
        store_tile(moments.sums + at, sums, 0, None, count)
        store_tile(moments.squares + at, squares, 0, None, count)


@routine
def _joined(x: Maps, moments: Moments, image: int, first: int, size: int) -> tuple[float, float]:
    """The mean and variance of the `size` channels from `first` on."""
    start, count = image * moments.spans * x.channels + first, size * x.positions
    origin, sums, squares = to("float64", moments.origins[start]), 0.0, 0.0
    for span in range(moments.spans):
        positions = minimum(_SPAN, x.positions - span * _SPAN)
        for at in range(start + span * x.channels, start + span * x.channels + size):
            moved = moments.origins[at] - origin
            sums += moments.sums[at] + positions * moved
            squares += moments.squares[at] + moved * (2 * moments.sums[at] + positions * moved)
    return origin + sums / count, (squares - sums * sums / count) / count


@routine
def _measured_slowly(x: Maps, image: int, first: int, size: int) -> tuple[float, float]:
    """The same from the values themselves, in float64, where no square is out of range."""
    group, count = x.data + (image * x.image + first * x.channel), size * x.positions
    origin, sums, squares = to("float64", group[0]), 0.0, 0.0
    for channel in range(size):
        for position in range(x.positions):
            distance = group[channel * x.channel + position * x.position] - origin
            sums, squares = sums + distance, squares + distance * distance
    return origin + sums / count, (squares - sums * sums / count) / count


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
        mean, variance = _joined(x, moments, image, first, size)
        if not _LEAST_VARIANCE < variance + eps < inf:
            mean, variance = _measured_slowly(x, image, first, size)
        # The shift makes up for the centre's rounding, which may be large beside the deviation.
        centre, inverse = to("float32", mean), 1 / sqrt(variance + eps)
        for channel in range(first, first + size):
            at, scale = image * x.channels + channel, inverse * weight[channel]
            affine.centre[at], affine.scale[at] = centre, scale
            affine.shift[at] = bias[channel] - (mean - centre) * scale


@routine
def _normalized(x: Any, centre: Any, scale: Any, shift: Any) -> Any:
    return fma(x - centre, scale, shift)


def apply_channels_first(chunk: int, split: Split, x: Maps, affine: Affine, out: Pointer) -> None:
    """An item is one span of one channel."""
    spans = (x.positions + _SPAN - 1) // _SPAN
    for item in part(split, chunk):
        row, span = divmod(item, spans)
        image, channel = divmod(row, x.channels)
        source, target = x.data + (image * x.image + channel * x.channel), out + row * x.positions
        centre, scale, shift = affine.centre[row], affine.scale[row], affine.shift[row]
        for i in range(span * _SPAN, minimum((span + 1) * _SPAN, x.positions), LANES):
            count = x.positions - i
            prefetch(target + (i + _AHEAD))
            store(target + i, _normalized(load(source + i, count), centre, scale, shift), count)


@routine
def _apply_run(x: Pointer, out: Pointer, affine: Affine, at: int, count: int) -> None:
    centre, scale = _load_run(affine.centre + at, count), _load_run(affine.scale + at, count)
    result = _normalized(_load_run(x, count), centre, scale, _load_run(affine.shift + at, count))
    prefetch(out + _AHEAD, _LINES)
    store_tile(out, result, 0, None, count)


def apply_channels_last(chunk: int, split: Split, x: Maps, affine: Affine, out: Pointer) -> None:
    """An item is one position."""
    image, position = divmod(chunk * split.each, x.positions)
    whole = x.channels - x.channels % _RUN
    for item in part(split, chunk):
        source, target = x.data + (image * x.image + position * x.position), out + item * x.channels
        at = image * x.channels
        for i in range(0, whole, _RUN):
            _apply_run(source + i, target + i, affine, at + i, _RUN)
        if whole < x.channels:
            _apply_run(source + whole, target + whole, affine, at + whole, x.channels - whole)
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
    origins, sums, squares = (plan.scratch((batch, spans, x.channels)) for _ in range(3))
    moments, cost = Moments(origins, sums, squares, spans), _COST * min(_SPAN, x.positions)
    if channels_last:
        items = batch * spans * ceil_div(x.channels, _RUN)
        cost *= min(x.channels, _RUN)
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
