"""`conv` and `conv_transpose`, as work for the kernels in `convolving` and `depthwise`.

A transposed convolution of stride s is s ordinary ones, called phases. Each has some of the taps,
and fills every s-th output.
"""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.kernels.convolving import MOST_PIXELS, Grid, Image, Pixels, Runs, convolve_blocks
from treadle.cpu.kernels.depthwise import Taps, convolve_channels
from treadle.cpu.kernels.elementwise import Blocks, full
from treadle.cpu.kernels.filters import WIDTH, Filters, panels_of
from treadle.cpu.kernels.strided import contiguous, with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.kernels.tiling import ROWS
from treadle.cpu.plan import Plan
from treadle.engine.planning import Ref
from treadle.ops.windows import Padding, Sizes, Window, windows_of
from treadle_interfaces import DataType

_BLOCK_INPUTS = 1 << 15
"""The input values that a block's pixels may have, and stay in the second-level cache."""
_LEAST_PIXELS = 12 * ROWS
"""With fewer in a block, fetching the weights would take longer than using them."""
_ITEM_WORK = 1 << 21
"""Multiplications in an item of several panels."""
_FEW_CHANNELS = 4
"""So few would leave a copy's lanes mostly empty, so each is copied alone."""
_DEPTHWISE_BLOCK = 1 << 12
"""Outputs that an epilogue still finds in the first-level cache."""


class Phase(NamedTuple):
    """Along one axis, the nth of `outputs` reads the input at `n * stride + offset`."""

    outputs: range
    stride: int
    offsets: dict[int, int]
    """By tap."""


def _forward(window: Window, outputs: int) -> list[Phase]:
    offsets = {tap: tap * window.dilation - window.padding[0] for tap in range(window.taps)}
    return [Phase(range(outputs), window.stride, offsets)]


def _transposed(window: Window, outputs: int) -> list[Phase]:
    starts = range(min(window.stride, outputs))
    phases = [Phase(range(start, outputs, window.stride), 1, {}) for start in starts]
    for tap in range(window.taps):
        # Through this tap, the first input reaches the output at `moved * stride + start`.
        moved, start = divmod(tap * window.dilation - window.padding[0], window.stride)
        if start < outputs:
            phases[start].offsets[tap] = -moved
    return phases


def _margins(phases: Sequence[Phase], size: int) -> tuple[int, int]:
    """How far the phases read before and after an axis of the input."""
    reads = [
        offset + at * phase.stride
        for phase in phases
        for offset in phase.offsets.values()
        for at in (0, len(phase.outputs) - 1)
    ]
    return -min([0, *reads]), max([size - 1, *reads]) - (size - 1)


def _as_pixels(x: Ref) -> Ref:
    """`[batch, height, width, channels]`."""
    return (x if len(x.shape) == 4 else x[:, :, None]).axis_last(1)


def _readable(plan: Plan, x: Ref, axes: Sequence[Sequence[Phase]]) -> Ref:
    """The pixels as the kernel reads them: where they are, or in a copy with zeros around it."""
    batch, height, width, channels = x.shape
    (top, bottom), (left, right) = map(_margins, axes, (height, width))
    is_ready = x.dtype is DataType.FLOAT32 and (x.strides[3] == 1 or channels < 2)
    if is_ready and not (top or bottom or left or right):
        return x
    padded = plan.scratch((batch, top + height + bottom, left + width + right, channels))
    # Unlike a slice, `narrowed` keeps its place when it is empty, and taps count from that place.
    rows = padded.alias(*padded.layout.narrowed(1, top, height))
    above, below = padded[:, :top], padded[:, top + height :]
    for border in above, below, rows[:, :, :left], rows[:, :, left + width :]:
        full(plan, border, 0.0)
    inside = rows.alias(*rows.layout.narrowed(2, left, width))
    if channels <= _FEW_CHANNELS and x.strides[3] != 1:
        for channel in range(channels):
            plan.copy(inside[..., channel], x[..., channel])
    else:
        plan.copy(inside, x)
    return inside


def _runs(plan: Plan, x: Ref, filters: Filters, columns: int, down: Phase, along: Phase) -> Runs:
    """`columns` is the width of the weight's kernel."""
    _, row_stride, column_stride, _ = x.strides
    taps = [(tap, offset * column_stride) for tap, offset in along.offsets.items()]
    length = filters.inputs
    is_one_run = (np.diff(np.reshape(taps, (-1, 2)), axis=0) == (1, length)).all()
    if is_one_run:
        taps, length = taps[:1], length * len(taps)
    starts = [
        (rows * row_stride + offset, (row * columns + column) * filters.inputs * WIDTH)
        for row, rows in down.offsets.items()
        for column, offset in taps
    ]
    return Runs(plan.constant(starts, "int64"), len(starts), length)


def _blocks(pixels: int, filters: Filters, terms: int) -> Blocks:
    channels = filters.groups * filters.outputs
    most = min(MOST_PIXELS, max(_LEAST_PIXELS, _BLOCK_INPUTS // max(1, filters.inputs)))
    height = aligned(ceil_div(pixels, ceil_div(pixels, most)), ROWS)
    # A block starts where a panel does, in every group.
    unit = WIDTH if filters.groups == 1 or filters.outputs % WIDTH == 0 else filters.outputs
    units = max(1, _ITEM_WORK // (height * max(1, terms) * aligned(unit, WIDTH)))
    width = aligned(ceil_div(channels, ceil_div(channels, units * unit)), unit)
    return Blocks.of(pixels, channels, height, width)


def _image(pixels: Ref, row_step: int = 1, column_step: int = 1) -> Image:
    image, row, column, _ = pixels.strides
    return Image(pixels, image, row * row_step, column * column_step)


def _plan_product(
    plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref, down: Phase, along: Phase
) -> Blocks:
    filters = Filters(*weight.layout.arrangement)
    runs = _runs(plan, x, filters, weight.shape[-1], down, along)
    terms = runs.total * runs.length
    blocks = _blocks(prod(out.shape[:3]), filters, terms)
    outputs = min(blocks.height, blocks.rows) * aligned(blocks.width, WIDTH)
    plan.over(
        convolve_blocks,
        blocks.total,
        outputs * (0.2 + 0.02 * terms),
        *(Pixels(ROWS), Pixels(ROWS - 1), blocks, Grid(*out.shape[1:3]), filters, runs),
        *(_image(x, down.stride, along.stride), panels_of(weight), bias, _image(out)),
    )
    return blocks


def _taps(plan: Plan, phase: Phase, size: int, weight_stride: int) -> Taps:
    table = [(offset, tap * weight_stride) for tap, offset in phase.offsets.items()]
    return Taps(plan.constant(table, "int64"), len(table), phase.stride, size)


def _plan_depthwise(
    plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref, down: Phase, along: Phase
) -> Blocks:
    width = Filters(*weight.layout.arrangement).width
    rows = _taps(plan, down, x.shape[1], weight.shape[-1] * width)
    columns = _taps(plan, along, x.shape[2], width)
    pixels, channels, terms = prod(out.shape[:3]), out.shape[3], rows.total * columns.total
    blocks = Blocks.of(pixels, channels, min(pixels, ceil_div(_DEPTHWISE_BLOCK, width)), channels)
    plan.over(
        convolve_channels,
        blocks.total,
        blocks.height * (10 + terms * (1 + 0.05 * width)),
        *(
            blocks,
            Grid(*out.shape[1:3]),
            rows,
            columns,
            plan.own_scratch(2 * terms, DataType.INT64),
        ),
        *(_image(x), weight.address("float32"), bias, _image(out)),
    )
    return blocks


def _convolve(
    plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, axes: list[list[Phase]]
) -> Blocks:
    """The phases share the last stage. Returns the blocks of the last of them."""
    out, x = _as_pixels(out), _as_pixels(x)
    axes = axes if len(axes) == 2 else [_forward(Window(1), 1), *axes]
    if Filters(*weight.layout.arrangement).is_depthwise:
        plan_phase, x = _plan_depthwise, with_adjacent_rows(plan, x)
    else:
        plan_phase, x = _plan_product, _readable(plan, x, axes)
    bias = bias or plan.constant(np.zeros(out.shape[3]), "float32")
    bias = contiguous(plan, bias, DataType.FLOAT32)
    stages, item_counts = [], set()
    for phases in product(*axes):
        own = (slice(phase.outputs.start, None, phase.outputs.step) for phase in phases)
        blocks = plan_phase(plan, out[:, *own], x, weight, bias, *phases)
        stages.append(plan.stages.pop())
        item_counts.add(blocks.total)
    if len(item_counts) == 1:  # Each phase then finds a block's inputs still in the cache.
        plan.add_in_turn([step for (step,) in stages], [1] * len(stages))
    else:
        plan.add_side_by_side(stages)
    return blocks


def conv_blocks(
    plan: Plan,
    out: Ref,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Blocks:
    """Plan `conv`. Returns the blocks of `[pixels, channels]` that the last stage's items fill."""
    windows = windows_of(weight.shape[2:], stride, padding, dilation)
    return _convolve(plan, out, x, weight, bias, list(map(_forward, windows, out.shape[2:])))


def packed_product(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None) -> Blocks:
    """`linear` with a packed matrix. Each row of `x` is a pixel."""
    out, x = (rows[None].axis_last(1) for rows in (out, x))
    return _convolve(plan, out, x, weight, bias, [_forward(Window(1), out.shape[2])])


@lowers("conv")
def conv(plan: Plan, out: Ref, **args: Any) -> None:
    conv_blocks(plan, out, **args)


@lowers("conv_transpose")
def conv_transpose(
    plan: Plan,
    out: Ref,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    **_: object,
) -> None:
    windows = windows_of(weight.shape[2:], stride, padding, dilation)
    _convolve(plan, out, x, weight, bias, list(map(_transposed, windows, out.shape[2:])))
