"""Convolutions, pools, resizing and group norm."""

from treadle.core.layout import Layout, channels_last
from treadle.ops import Call
from treadle.warming.calls.products import bias_for
from treadle.warming.choices import Choices
from treadle.warming.families import Check, family

_MOST = 64
"""No larger size needs another kernel, and planning would take longer."""


def _images(choose: Choices, channels: int) -> Layout:
    dtype, side = choose.float_type(), choose.size(16, _MOST)
    shape = 2, channels, *choose.one_of((side, side), (side,))
    return choose.one_of(choose.tensor(dtype, *shape), channels_last(shape, dtype))


@family("conv", "conv_transpose")
def convolution(choose: Choices, op: Check) -> Call:
    channels, side = choose.size(32, _MOST), choose.one_of(3, 1)
    x, groups = _images(choose, channels), choose.one_of(1, 2, channels or 1)
    kernel = [side] * (x.ndim - 2)
    weight = choose.tensor(choose.weight_type(), channels, channels // groups, *kernel)
    settings = {"stride": choose.one_of(1, 2), "padding": choose.one_of(1, 0), "groups": groups}
    return op(x, weight, bias_for(choose, weight, channels), **settings)


@family("max_pool", "avg_pool")
def pool(choose: Choices, op: Check) -> Call:
    return op(_images(choose, choose.size(32, _MOST)), 2)


@family("resize")
def resize(choose: Choices, op: Check) -> Call:
    x = _images(choose, choose.size(32, _MOST))
    return op(x, scale_factor=2, mode=choose.one_of("nearest", "linear"))


@family("group_norm")
def group_norm(choose: Choices, op: Check) -> Call:
    x = _images(choose, choose.size(32, _MOST))
    weight = choose.tensor(choose.weight_type(), x.shape[1])
    return op(x, 1, choose.optional(weight), bias_for(choose, weight, weight.size))
