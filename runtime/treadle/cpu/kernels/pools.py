"""Pools and resizing, which treat each axis alone: first down the columns, then along a row.

An input is planes of rows. A pixel of a row is all its channels if those come last in memory, and
otherwise one value. The arithmetic is the same either way, and so are the bits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.core.layout import has_channels_last
from treadle.cpu.kernels.strided import with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Own, Plan, Split, mine, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    Tile,
    fma,
    gather_at,
    load,
    load_row,
    maximum,
    minimum,
    primitive,
    routine,
    store,
    store_tile,
    where,
)
from treadle.engine.planning import Ref
from treadle.ops.windows import (
    Padding,
    Sizes,
    Sources,
    Window,
    pool_sources,
    resize_sources,
    samplings_of,
    windows_of,
)

_UNROLL = 4
_RUN = _UNROLL * LANES


@dataclass(frozen=True)
class Combining(Static):
    is_max: bool
    """Otherwise it is a weighted sum."""


class Axis(NamedTuple):
    """`Sources`, as tables that a kernel can read."""

    first: Any
    counts: Any
    first_weight: Any
    later_weight: Any
    step: int
    outputs: int
    most: int
    """The largest of the counts."""


class Planes(NamedTuple):
    data: Any
    plane: int
    row: int
    row_length: int
    pixel_length: int


@primitive
def _started(how: Combining, values: Tile, weight: Any) -> Any:
    return values if how.is_max else values * weight


@primitive
def _joined(how: Combining, so_far: Tile, values: Tile, weight: Any) -> Any:
    if how.is_max:
        return where(values != values, values, maximum(so_far, values))
    return fma(values, weight, so_far)


@routine
def _combine(
    how: Combining, axis: Axis, at: int, x: Pointer, stride: int, length: int, out: Pointer
) -> None:
    """Fill one output position, where each position is `length` contiguous values."""
    first, step, count = x + axis.first[at] * stride, axis.step * stride, axis.counts[at]
    first_weight, later_weight = axis.first_weight[at], axis.later_weight[at]
    whole = length - length % _RUN
    for i in range(0, whole, _RUN):
        run = _started(how, load_row(first + i, _UNROLL), first_weight)
        for tap in range(1, count):
            run = _joined(how, run, load_row(first + (tap * step + i), _UNROLL), later_weight)
        store_tile(out + i, run, 0)
    for i in range(whole, length, LANES):
        result = _started(how, load(first + i, length - i), first_weight)
        for tap in range(1, count):
            result = _joined(how, result, load(first + (tap * step + i), length - i), later_weight)
        store(out + i, result, length - i)


@routine
def _combine_single_values(how: Combining, axis: Axis, x: Pointer, out: Pointer) -> None:
    """Fill a row whose pixels are one value each, with an output position in each lane."""
    for at in range(0, axis.outputs, LANES):
        left = axis.outputs - at
        first, counts = load(axis.first + at, left), load(axis.counts + at, left)
        result = _started(how, gather_at(x, first), load(axis.first_weight + at, left))
        weights, last = load(axis.later_weight + at, left), maximum(counts - 1, 0)
        for tap in range(1, axis.most):
            values = gather_at(x, first + minimum(last, tap) * axis.step)
            result = where(counts > tap, _joined(how, result, values, weights), result)
        store(out + at, result, left)


def combine_rows(
    chunk: int,
    split: Split,
    how: Combining,
    down: Axis,
    along: Axis,
    x: Planes,
    scratch: Own,
    out: Pointer,
) -> None:
    """An item is one row of the output."""
    line, pixel = mine(scratch), x.pixel_length
    for item in part(split, chunk):
        plane, row = divmod(item, down.outputs)
        _combine(how, down, row, x.data + plane * x.plane, x.row, x.row_length, line)
        target = out + item * along.outputs * pixel
        if pixel == 1:
            _combine_single_values(how, along, line, target)
        else:
            for column in range(along.outputs):
                _combine(how, along, column, line, pixel, pixel, target + column * pixel)


def _axis(plan: Plan, sources: Sources, size: int) -> Axis:
    index_type = "int32" if size < 2**31 else "int64"
    return Axis(
        plan.constant(sources.first, index_type),
        plan.constant(sources.counts, "int32"),
        plan.constant(sources.first_weight, "float32"),
        plan.constant(sources.later_weight, "float32"),
        sources.step,
        len(sources.first),
        int(sources.counts.max()),
    )


def _plan_rows(plan: Plan, out: Ref, x: Ref, axes: list[Sources], is_max: bool = False) -> None:
    is_last = has_channels_last(out.layout)
    if len(axes) == 1:  # The one axis goes down the columns, unless that leaves rows of one value.
        unchanged = pool_sources(Window(1), 1, 1)
        x, axes = (
            (x[..., None], [*axes, unchanged]) if is_last else (x[:, :, None], [unchanged, *axes])
        )
    batch, channels, height, width = x.shape
    planes, pixel = (batch, channels) if is_last else (batch * channels, 1)
    x = plan.reshape(x.axis_last(1) if is_last else x, planes, height, width * pixel)
    x = with_adjacent_rows(plan, x)
    down, along = _axis(plan, axes[0], height), _axis(plan, axes[1], width)
    reads = width * down.most + along.outputs * along.most
    plan.over(
        combine_rows,
        planes * down.outputs,
        20 + reads * (0.1 * pixel + 0.3),
        *(
            Combining(is_max),
            down,
            along,
            Planes(x, x.strides[0], x.strides[1], width * pixel, pixel),
        ),
        *(plan.own_scratch(width * pixel), out),
    )


@lowers("avg_pool")
@lowers("max_pool")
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
    windows = windows_of(kernel_size, stride, padding, dilation)
    axes = zip(windows, x.shape[2:], out.shape[2:], strict=True)
    sources = [pool_sources(*axis, bool(count_include_pad)) for axis in axes]
    _plan_rows(plan, out, x, sources, is_max=count_include_pad is None)


@lowers("resize")
def resize(
    plan: Plan, out: Ref, x: Ref, size: Sizes, scale_factor: Any, mode: str, align_corners: bool
) -> None:
    samplings = samplings_of(x.shape[2:], size, scale_factor, mode, align_corners)
    axes = zip(samplings, x.shape[2:], size, strict=True)
    _plan_rows(plan, out, x, [resize_sources(*axis, mode) for axis in axes])
