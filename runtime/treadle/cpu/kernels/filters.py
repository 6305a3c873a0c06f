"""A convolution's weight, packed as float32 in the order in which its kernel reads it.

    [group][panel of outputs][tap][input channel][output within the panel]

Zeros fill out a group's last panel. A depthwise weight is packed as one group with one input
channel and one wide panel, which makes it `[tap][channel]`.

A matrix is packed as a convolution with one tap. It keeps its dtype, as it has no other copy.
"""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from treadle.core.layout import Layout, PackedLayout, packed
from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.kernels.table import lowers
from treadle.cpu.kernels.tiling import COLUMNS
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    first_lanes,
    gather,
    minimum,
    store,
    where,
)
from treadle.engine.planning import Address, Ref
from treadle.ops import Call

WIDTH = COLUMNS * LANES
"""Of a panel, unless the weight is depthwise."""


class Filters(NamedTuple):
    """The arrangement of a packed weight."""

    groups: int
    outputs: int
    """In each group, as are `inputs`."""
    inputs: int
    taps: int
    panels: int
    width: int
    is_depthwise: int
    is_transposed: int
    """Whether the weight came as `[in, out / groups, ...]`."""


@lru_cache(256)
def packing(call: Call) -> PackedLayout | None:
    """The layout that a convolution's weight has yet to be given."""
    if call.op not in ("conv", "conv_transpose"):
        return None
    weight, groups = call.args["weight"], call.args["groups"]
    if isinstance(weight, PackedLayout):
        return None
    outputs, inputs, taps = weight.shape[0] // groups, weight.shape[1], prod(weight.shape[2:])
    is_depthwise = outputs == inputs == 1
    is_transposed = call.op == "conv_transpose" and not is_depthwise
    if is_depthwise:
        groups, outputs = 1, groups
    if is_transposed:
        outputs, inputs = inputs, outputs
    width = aligned(outputs or 1, LANES) if is_depthwise else WIDTH
    panels, kind = ceil_div(outputs, width), (int(is_depthwise), int(is_transposed))
    filters = Filters(groups, outputs, inputs, taps, panels, width, *kind)
    nbytes = 4 * groups * panels * taps * inputs * width
    return packed(weight.shape, weight.dtype, tuple(filters), nbytes)


def matrix_packing(weight: Layout) -> PackedLayout | None:
    if TARGET.has_bfloat_dot and weight.dtype == "bfloat16":  # The plain product takes pairs.
        return None
    outputs, inputs = weight.shape
    filters = Filters(1, outputs, inputs, 1, ceil_div(outputs, WIDTH), WIDTH, 0, 0)
    nbytes = weight.dtype.itemsize * filters.panels * inputs * WIDTH
    return packed(weight.shape, weight.dtype, tuple(filters), nbytes)


def panels_of(weight: Ref) -> Address:
    """Of a packed weight."""
    return weight.address(weight.dtype if len(weight.shape) == 2 else "float32")


class Weight(NamedTuple):
    """The weight as it came, with its strides."""

    data: Any
    group: int
    output: int
    input: int
    row: int
    column: int
    columns: int


def pack_filters(chunk: int, split: Split, filters: Filters, weight: Weight, out: Pointer) -> None:
    """An item is one input channel of one panel."""
    width = filters.width
    for item in part(split, chunk):
        panel, channel = divmod(item, filters.inputs)
        group, first = panel // filters.panels, panel % filters.panels * width
        for lane in range(0, width, LANES):
            output = minimum(first + lane, filters.outputs - 1)
            start = group * weight.group + output * weight.output + channel * weight.input
            is_used = first_lanes(filters.outputs - first - lane)
            target = out + ((panel * filters.taps * filters.inputs + channel) * width + lane)
            for row in range(filters.taps // weight.columns):
                for column in range(weight.columns):
                    source = weight.data + (start + row * weight.row + column * weight.column)
                    values = gather(source, weight.output, filters.outputs - output)
                    store(target, where(is_used, values, 0))
                    target += filters.inputs * width


@lowers("pack")
def pack(plan: Plan, out: Ref, weight: Ref, arrangement: tuple[int, ...], nbytes: int) -> None:
    filters = Filters(*arrangement)
    while len(weight.shape) < 4:
        weight = weight[:, :, None]
    first, second, row, column = weight.strides
    channels = (second, first) if filters.is_transposed else (first, second)
    group = first * (weight.shape[0] // filters.groups)
    source = Weight(weight, group, *channels, row, column, weight.shape[3])
    items = filters.groups * filters.panels * filters.inputs
    nanoseconds = filters.taps * filters.width
    plan.over(pack_filters, items, nanoseconds, filters, source, panels_of(out))
