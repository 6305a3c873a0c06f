"""The records of convolutions, pools, resizing and group norm.

Each reference works out one output position at a time, from the op's definition.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import ceil, floor, inf, nan
from typing import Any

import numpy as np

from treadle_interfaces import DTypeError, InvalidArgumentError, ShapeError
from treadle_testkit.conformance.record import (
    Known,
    OpRecord,
    Refusals,
    exact,
    f16,
    f32,
    float_ones,
    int_zeros,
)
from treadle_testkit.conformance.samples import Arguments, Array, Draw, Shape


def _each(setting: Any, x: Array) -> list[Any]:
    return list(setting) if isinstance(setting, tuple | list) else [setting] * (x.ndim - 2)


def _axes(x: Array, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Iterator[Any]:
    """For each axis: its size, its taps' offsets, its stride, and the padding on each side."""
    settings = (_each(setting, x) for setting in (kernel, stride, padding, dilation))
    for size, taps, step, pad, gap in zip(x.shape[2:], *settings, strict=True):
        offsets = range(0, taps * gap, gap)
        if isinstance(pad, str):
            missing = (ceil(size / step) - 1) * step + offsets[-1] + 1 - size
            pad = (missing // 2, ceil(missing / 2)) if pad == "same" and missing > 0 else 0
        yield size, offsets, step, *((pad, pad) if np.ndim(pad) == 0 else pad)


def _windows(axis: Any, ceil_mode: bool = False) -> list[list[int]]:
    """The input positions under each window, where padding lies outside the input's range."""
    size, offsets, step, before, after = axis
    end = size + after - offsets[-1]
    starts = range(-before, min(end + step - 1, size) if ceil_mode else end, step)
    return [[start + offset for offset in offsets] for start in starts]


def _mixing(weight: Array, groups: int) -> Array:
    """A grouped weight as an ungrouped one, with zeros between the groups."""
    rows, columns = len(weight) // groups, weight.shape[1]
    whole = np.zeros((len(weight), groups * columns, *weight.shape[2:]))
    for group in range(groups):
        own = slice(group * rows, (group + 1) * rows)
        whole[own, group * columns : (group + 1) * columns] = weight[own]
    return whole


def _links(windows: list[list[list[int]]], space: Shape) -> Iterator[Any]:
    """The indices of each window, of each of its taps within `space`, and of that tap's place."""
    for at in np.ndindex(*map(len, windows)):
        taps = (enumerate(axis[n]) for axis, n in zip(windows, at, strict=True))
        for pairs in product(*taps):
            tap, place = zip(*pairs, strict=True)
            if all(0 <= n < size for n, size in zip(place, space, strict=True)):
                yield (..., *at), (..., *tap), (..., *place)


def _by_channel(values: Any, x: Array) -> Any:
    return np.reshape(values, (-1, *[1] * (x.ndim - 2)))


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    windows = list(map(_windows, _axes(x, weight.shape[2:], stride, padding, dilation)))
    out, whole = np.zeros((len(x), len(weight), *map(len, windows))), _mixing(weight, groups)
    for at, tap, place in _links(windows, x.shape[2:]):
        out[at] += x[place] @ whole[tap].T
    return out if bias is None else out + _by_channel(bias, x)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = 0,
) -> Any:
    windows, space = [], []
    axes = _axes(x, weight.shape[2:], stride, padding, dilation)
    for axis, extra in zip(axes, _each(output_padding, x), strict=True):
        size, offsets, step, before, after = axis
        windows.append([[at * step - before + offset for offset in offsets] for at in range(size)])
        space.append(windows[-1][-1][-1] + 1 - after + extra)
    whole = _mixing(weight, groups)
    out = np.zeros((len(x), whole.shape[1], *space))
    for at, tap, place in _links(windows, tuple(space)):
        out[place] += x[at] @ whole[tap]
    return out if bias is None else out + _by_channel(bias, x)


def _pool(
    is_max: bool,
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    axes = list(_axes(x, kernel_size, stride or kernel_size, padding, dilation))
    windows = [_windows(axis, ceil_mode) for axis in axes]
    out = np.zeros((*x.shape[:2], *map(len, windows)))
    for at in np.ndindex(out.shape[2:]):
        inside, divisor = [], 1
        for (size, *_, after), places, n in zip(axes, windows, at, strict=True):
            inside.append([place for place in places[n] if 0 <= place < size])
            counted = [place for place in places[n] if place < size + after]
            divisor *= len(counted if count_include_pad else inside[-1])
        values = np.stack([x[..., *place] for place in product(*inside)])
        out[..., *at] = values.max(0) if is_max else values.sum(0) / divisor
    return out


def _resampled(row: Array, size: int, ratio: float, mode: str, align_corners: bool) -> Any:
    at = np.arange(size)
    if mode.startswith("nearest"):  # PyTorch finds the position in float32.
        places = (at + 0.5 * (mode == "nearest-exact")).astype(np.float32) * np.float32(ratio)
        return row[np.minimum(places.astype(int), len(row) - 1)]
    if align_corners or size == len(row):
        return np.interp(np.linspace(0, len(row) - 1, size), range(len(row)), row)
    return np.interp((at + 0.5) * ratio - 0.5, range(len(row)), row)


def resize(
    x: Array,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Array:
    for axis, length, factor in zip((2, 3), _each(size, x), _each(scale_factor, x), strict=False):
        rows = np.moveaxis(x, axis, -1)
        length = length or floor(x.shape[axis] * factor)
        ratio = 1 / factor if factor else x.shape[axis] / length
        out = np.zeros((*rows.shape[:-1], length))
        for at in np.ndindex(rows.shape[:-1]):
            out[at] = _resampled(rows[at], length, ratio, mode, align_corners)
        x = np.moveaxis(out, -1, axis)
    return x


def group_norm(
    x: Array, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    out = np.array(x)
    for image in out if x.size else ():
        for group in np.split(image, num_groups):
            group[...] = (group - group.mean()) / np.sqrt(group.var() + eps)
    out = out if weight is None else out * _by_channel(weight, x)
    return out if bias is None else out + _by_channel(bias, x)


def _images(draw: Draw, channels: int, space: Shape) -> Array:
    return draw.array((0 if draw.is_empty else draw.pick(1, 2), channels, *space))


def _draw_windows(draw: Draw) -> tuple[Shape, Shape, Arguments]:
    """The input's space, a kernel that fits in it, and how that slides."""
    axes = []
    for _ in range(1 if draw.is_flat else draw.pick(1, 2, 2)):
        taps, gap = draw.pick(1, 2, 3, 3), draw.pick(1, 1, 2)
        size = (taps - 1) * gap + draw.pick(1, 2, 5, 9)
        pad = draw.pick(0, taps // 2, (0, taps - 1), (taps - 1, 0))
        axes.append((size, taps, draw.pick(1, 1, 2, 3), pad, gap))
    space, kernel, stride, padding, dilation = zip(*axes, strict=True)
    return space, kernel, {"stride": stride, "padding": padding, "dilation": dilation}


def _draw_conv(transposed: bool, draw: Draw) -> Arguments:
    space, kernel, settings = _draw_windows(draw)
    dense, depthwise = [(1, 3, 17), (1, 17, 8), (1, 8, 67)], [(19, 1, 1), (64, 1, 1)]
    groups, inputs, outputs = draw.pick(*dense, *depthwise, (2, 5, 18), (3, 1, 2))
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    if transposed:
        settings["output_padding"] = tuple(draw.pick(0, step - 1) for step in settings["stride"])
    elif draw.pick(False, False, False, True):
        settings["padding"] = draw.pick("same", "valid")
    return {
        "x": _images(draw, groups * inputs, space),
        "weight": draw.weight(*channels, *kernel, spread=0.25),
        "bias": draw.pick(draw.weight(groups * outputs), None),
        "groups": groups,
    } | settings


def draw_max_pool(draw: Draw) -> Arguments:
    space, kernel, settings = _draw_windows(draw)
    settings["stride"] = draw.pick(settings["stride"], settings["stride"], None)
    x = _images(draw, draw.pick(1, 3, 17), space)
    return {"x": x, "kernel_size": kernel, "ceil_mode": draw.pick(False, True)} | settings


def draw_avg_pool(draw: Draw) -> Arguments:
    return draw_max_pool(draw) | {"count_include_pad": draw.pick(False, True)}


def draw_resize(draw: Draw) -> Arguments:
    space = tuple(draw.pick(2, 3, 7, 18) for _ in range(1 if draw.is_flat else draw.pick(1, 2, 2)))
    size = {"size": tuple(draw.pick(1, 2, 5, 19) for _ in space)}
    factor = {"scale_factor": tuple(draw.pick(0.5, 1.0, 1.7, 2.0) for _ in space)}
    mode = draw.pick("nearest", "nearest-exact", "linear", "linear")
    aligned = mode == "linear" and draw.pick(False, True)
    x = _images(draw, draw.pick(1, 3, 17), space)
    return {"x": x, "mode": mode, "align_corners": aligned, **draw.pick(size, factor)}


def draw_group_norm(draw: Draw) -> Arguments:
    groups, size = draw.pick((1, 3), (2, 4), (3, 6), (5, 1))
    space: Shape = () if draw.is_flat else draw.pick((7,), (3, 5), (17, 19), (2, 3, 4))
    weight, bias = (draw.pick(draw.weight(groups * size), None) for _ in range(2))
    x = _images(draw, groups * size, space)
    return {"x": x, "num_groups": groups, "weight": weight, "bias": bias}


def _line(*values: float) -> Array:
    return f32([[values]])


def _known(about: str, values: list[float], expected: list[float], **args: Any) -> Known:
    """On one channel of one axis."""
    return Known(about, {"x": _line(*values), **args}, [[expected]])


def _not_images(*rest: Any) -> Refusals:
    return [
        (DTypeError, [int_zeros(1, 2, 4), *rest]),
        (ShapeError, [float_ones(2, 4), *rest]),
        (ShapeError, [float_ones(1, 2, 4, 4, 4), *rest]),
    ]


_X, _WEIGHT = float_ones(1, 2, 4), float_ones(2, 2, 3)
_RISING, _PAIR = [1.0, 2, 3, 4, 5], _line(1, 10)
_BAD_CONVS: Refusals = [
    *_not_images(_WEIGHT),
    (DTypeError, [_X, int_zeros(2, 2, 3)]),
    (ShapeError, [_X, float_ones(3, 3, 3)]),
    (ShapeError, [_X, float_ones(2, 2, 3, 3)]),
    (ShapeError, [_X, float_ones(2, 2, 0)]),
    (ShapeError, [_X, _WEIGHT, float_ones(3)]),
    (InvalidArgumentError, [_X, _WEIGHT, None, 0]),
    (DTypeError, [_X, _WEIGHT, None, 1.5]),
    (InvalidArgumentError, [_X, _WEIGHT, None, 1, -1]),
    (InvalidArgumentError, [_X, _WEIGHT, None, 1, "full"]),
    (ShapeError, [_X, _WEIGHT, None, 1, (1, 2)]),
    (ShapeError, [_X, _WEIGHT, None, 1, 0, 1, 3]),
]
_BAD_POOLS: Refusals = [
    *_not_images(2),
    (InvalidArgumentError, [_X, 0]),
    (ShapeError, [_X, 5]),
    (ShapeError, [_X, (2, 2)]),
    (ShapeError, [_X, 2, 1, 2]),
]

RECORDS = (
    OpRecord(
        "conv",
        conv,
        partial(_draw_conv, False),
        [*_BAD_CONVS, (ShapeError, [_X, float_ones(2, 2, 5)])],
        mixes=True,
        known=[
            _known("the kernel is not flipped", _RISING, [21, 32, 43, 54], weight=_PAIR),
            _known("same", _RISING, [21, 32, 43, 54, 5], weight=_PAIR, padding="same"),
            _known("uneven", _RISING, [10, 32, 54], weight=_PAIR, stride=2, padding=[(1, 0)]),
            _known("dilated", _RISING, [42, 53], weight=_PAIR, bias=f32([1]), dilation=3),
            _known("NaN stays in its windows", [nan, 1, 2], [nan, 21], weight=_PAIR),
            Known(
                "no input channels",
                {"x": float_ones(1, 0, 2), "weight": float_ones(1, 0, 1), "bias": f32([7])},
                [[[7, 7]]],
            ),
            Known(
                "nothing but padding",
                {"x": float_ones(1, 2, 0), "weight": _WEIGHT, "bias": f32([7, 8]), "padding": 2},
                [[[7, 7], [8, 8]]],
            ),
            Known(
                "float16 adds in float32",
                {"x": f16([[[1]] * 3000]), "weight": f16([[[1]] * 3000])},
                [[[3000]]],
            ),
        ],
    ),
    OpRecord(
        "conv_transpose",
        conv_transpose,
        partial(_draw_conv, True),
        [
            *_BAD_CONVS,
            (ShapeError, [_X, _WEIGHT, None, 1, 3]),
            (InvalidArgumentError, [_X, _WEIGHT, None, 2, 0, 1, 1, 2]),
        ],
        mixes=True,
        known=[
            _known("overlapping", [1, 2], [1, 12, 20], weight=_PAIR),
            _known("gaps", [1, 2], [2, 11, 1, 3, 21], weight=_PAIR, bias=f32([1]), stride=3),
            _known(
                "cut and lengthened",
                [1, 2],
                [10, 2, 20],
                weight=_PAIR,
                stride=2,
                padding=1,
                output_padding=1,
            ),
        ],
    ),
    OpRecord(
        "max_pool",
        partial(_pool, True),
        draw_max_pool,
        [*_BAD_POOLS, (ShapeError, [_X, 2, 1, 2**30, 2**30])],
        tolerance=exact,
        known=[
            _known("floor", _RISING, [2, 4], kernel_size=2),
            _known("ceil", _RISING, [2, 4, 5], kernel_size=2, ceil_mode=True),
            _known("padding never wins", [-1, -inf], [-1, -inf], kernel_size=2, padding=1),
            _known("NaN wins", [nan, 1, 1, nan, 1, 2], [nan, nan, 2], kernel_size=2),
        ],
    ),
    OpRecord(
        "avg_pool",
        partial(_pool, False),
        draw_avg_pool,
        _BAD_POOLS,
        known=[
            _known("padding counts", _RISING, [0.5, 2.5, 4.5], kernel_size=2, padding=1),
            _known(
                "padding is left out",
                _RISING,
                [1, 2.5, 4.5],
                kernel_size=2,
                padding=1,
                count_include_pad=False,
            ),
            _known("overhang never counts", _RISING, [1.5, 3.5, 5], kernel_size=2, ceil_mode=True),
        ],
    ),
    OpRecord(
        "resize",
        resize,
        draw_resize,
        [
            *_not_images(2),
            (InvalidArgumentError, [_X]),
            (InvalidArgumentError, [_X, 2, 2.0]),
            (InvalidArgumentError, [_X, 0]),
            (InvalidArgumentError, [_X, None, -1.0]),
            (InvalidArgumentError, [_X, 2, None, "bicubic"]),
            (InvalidArgumentError, [_X, 2, None, "nearest", True]),
            (ShapeError, [float_ones(1, 2, 0), 2]),
        ],
        known=[
            _known("nearest", [1, inf, nan], [1, 1, inf, inf, nan, nan], scale_factor=2),
            _known("nearest rounds down", _RISING, [1, 3], size=2),
            _known("nearest-exact", _RISING, [2, 4], size=2, mode="nearest-exact"),
            _known("linear", [0, 4], [0, 1, 3, 4], size=4, mode="linear"),
            _known("corners", [0, 3], [0, 1, 2, 3], size=4, mode="linear", align_corners=True),
        ],
    ),
    OpRecord(
        "group_norm",
        group_norm,
        draw_group_norm,
        [
            (DTypeError, [int_zeros(1, 2, 4), 1]),
            (ShapeError, [float_ones(4), 1]),
            (ShapeError, [_X, 3]),
            (InvalidArgumentError, [_X, 0]),
            (ShapeError, [_X, 1, float_ones(4)]),
            (InvalidArgumentError, [_X, 1, None, None, -1.0]),
        ],
        mixes=True,
        known=[
            _known("affine", [1, 3], [3, 7], num_groups=1, weight=f32([2]), bias=f32([5]), eps=0),
            _known("a large offset", [1e7, 1e7 + 1], [-1, 1], num_groups=1, eps=0),
            Known(
                "NaN stays in its group",
                {"x": f32([[nan, 1, 2, 4]]), "num_groups": 2, "eps": 0},
                [[nan, nan, -1, 1]],
            ),
        ],
    ),
)
