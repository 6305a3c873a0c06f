"""Rules for ops on `[batch, channels, *space]`: convolutions, pools, resizing and group norm.

Engines get a tuple for each setting, with an entry for each axis of space, and padding as pairs.
"""

from math import floor
from typing import Any

from treadle.core.layout import Layout, Shape, channels_last, dense, has_channels_last
from treadle.core.sizes import ceil_div
from treadle.ops import checks
from treadle.ops.op import Call, Op, gives
from treadle.ops.windows import Padding, Sizes, Window, pool_sources, windows_of
from treadle_interfaces import DTypeError, InvalidArgumentError, ShapeError

_RESIZE_MODES = "nearest", "nearest-exact", "linear", "bilinear"
_LARGEST_SETTING = 2**31 - 1


def _space(x: Any) -> Shape:
    if checks.floats("x", x).ndim not in (3, 4):
        raise ShapeError(
            "x must be [batch, channels, length] or [batch, channels, height, width], "
            f"got shape {x.shape}"
        )
    return tuple(x.shape[2:])


def _ordered_like(x: Layout, space: Shape) -> Layout:
    arrange = channels_last if has_channels_last(x) else dense
    return arrange((*x.shape[:2], *space), x.dtype)


def _integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise DTypeError(f"{name} takes integers, got {value!r}")
    if not least <= value <= _LARGEST_SETTING:
        raise InvalidArgumentError(f"{name} must be from {least} to 2**31 - 1, got {value}")
    return value


def _for_each_axis(name: str, value: Any, space: Shape, hint: str = "") -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * len(space)
    if len(value) != len(space):
        raise ShapeError(f"{name} is {value}, but needs one entry for each axis of {space}{hint}")
    return value


def _sizes(name: str, value: Any, space: Shape, least: int = 1) -> Sizes:
    return tuple(_integer(name, each, least) for each in _for_each_axis(name, value, space))


def _padding(value: Any, space: Shape) -> Padding:
    hint = ". Uneven padding is a (before, after) pair for each axis, such as [(1, 2)]"
    pairs = []
    for entry in _for_each_axis("padding", value, space, hint):
        sides = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, entry)
        pairs.append((_integer("padding", sides[0], 0), _integer("padding", sides[1], 0)))
    return tuple(pairs)


def _same_padding(window: Window, size: int) -> tuple[int, int]:
    """What gives `size / stride` outputs, rounded up. An odd one out goes after the input."""
    total = max(0, (ceil_div(size, window.stride) - 1) * window.stride + window.span - size)
    return total // 2, total - total // 2


def _windows(space: Shape, kernel: Sizes, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    is_named = isinstance(padding, str)
    if is_named and padding not in ("same", "valid"):
        raise InvalidArgumentError(f"padding must be numbers, 'same' or 'valid', got {padding!r}")
    pairs = _padding(0 if is_named else padding, space)
    stride, dilation = _sizes("stride", stride, space), _sizes("dilation", dilation, space)
    windows = windows_of(kernel, stride, pairs, dilation)
    if padding == "same":
        return windows_of(kernel, stride, tuple(map(_same_padding, windows, space)), dilation)
    return windows


def _settled(windows: list[Window]) -> dict[str, Any]:
    _, stride, padding, dilation = zip(*windows, strict=True)
    return {"stride": stride, "padding": padding, "dilation": dilation}


def _positions(window: Window, size: int, ceil_mode: bool = False) -> int:
    """How many places the window takes along an axis."""
    room = size + sum(window.padding) - window.span
    count = 1 + (ceil_div(room, window.stride) if ceil_mode else room // window.stride)
    if ceil_mode and (count - 1) * window.stride >= size + window.padding[0]:
        count -= 1  # The last window would start past the input.
    if count < 1:
        raise ShapeError(
            f"the kernel spans {window.span} positions, but x has only {size} along that axis, "
            f"with padding of {window.padding}"
        )
    return count


def _kernel(x: Layout, weight: Any, axes: str) -> Sizes:
    space = "length" if x.ndim == 3 else "height, width"
    kernel = checks.floats("weight", weight, f"{axes}, {space}").shape[2:]
    if 0 in kernel:
        raise ShapeError(f"the weight's kernel is empty (shape {weight.shape})")
    return kernel


def _check_channels(x: Layout, weight: Layout, groups: int, expected: int) -> None:
    if weight.shape[0] % groups:
        raise ShapeError(f"groups={groups} does not divide the first axis of weight {weight.shape}")
    if x.shape[1] != expected:
        raise ShapeError(
            f"x has {x.shape[1]} channels (shape {x.shape}) "
            f"but the weight expects {expected} (shape {weight.shape}, groups={groups})"
        )


def _check_per_channel(name: str, value: Any, channels: int) -> None:
    if value is not None:
        checks.shaped(name, checks.floats(name, value), (channels,), "the result's channels")


@Op
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Call:
    space, groups = _space(x), _integer("groups", groups, 1)
    windows = _windows(space, _kernel(x, weight, "out, in / groups"), stride, padding, dilation)
    _check_channels(x, weight, groups, weight.shape[1] * groups)
    _check_per_channel("bias", bias, weight.shape[0])
    shape = x.shape[0], weight.shape[0], *map(_positions, windows, space)
    return gives(channels_last(shape, x.dtype), batch=x.shape[0], **_settled(windows))


def _transposed_positions(window: Window, size: int, extra: int) -> int:
    if extra >= max(window.stride, window.dilation):
        raise InvalidArgumentError(
            f"output_padding must be less than the stride or the dilation, got {extra}"
        )
    count = (size - 1) * window.stride + window.span + extra - sum(window.padding)
    if not size or count < 1:
        raise ShapeError(f"{size} positions with padding of {window.padding} leave no output")
    return count


@Op
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    output_padding: Any = 0,
) -> Call:
    space, groups = _space(x), _integer("groups", groups, 1)
    kernel = _kernel(x, weight, "in, out / groups")
    windows = _windows(space, kernel, stride, _padding(padding, space), dilation)
    extra = _sizes("output_padding", output_padding, space, least=0)
    _check_channels(x, weight, groups, weight.shape[0])
    channels = weight.shape[1] * groups
    _check_per_channel("bias", bias, channels)
    shape = x.shape[0], channels, *map(_transposed_positions, windows, space, extra)
    out = channels_last(shape, x.dtype)
    return gives(out, batch=x.shape[0], output_padding=extra, **_settled(windows))


def _pool_positions(window: Window, size: int, ceil_mode: bool) -> int:
    count = _positions(window, size, ceil_mode)
    last_start = (count - 1) * window.stride - window.padding[0]
    misses = not size or window.padding[0] >= window.span or last_start >= size
    if not misses and window.dilation > size:  # Its taps may fall on both sides of the input.
        # If more windows than there are inputs all meet one, the pattern has begun to repeat.
        misses = not pool_sources(window, size, min(count, size + 1)).counts.all()
    if misses:
        raise ShapeError(f"with padding of {window.padding}, a window holds none of x's values")
    return count


def _pool(
    x: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, **rest: Any
) -> Call:
    space, ceil_mode = _space(x), checks.flag("ceil_mode", ceil_mode)
    kernel = _sizes("kernel_size", kernel_size, space)
    windows = _windows(space, kernel, kernel if stride is None else stride, padding, dilation)
    sizes = tuple(_pool_positions(*axis, ceil_mode) for axis in zip(windows, space, strict=True))
    rest |= _settled(windows) | {"kernel_size": kernel, "ceil_mode": ceil_mode}
    return gives(_ordered_like(x, sizes), batch=x.shape[0], **rest)


@Op
def max_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
) -> Call:
    return _pool(x, kernel_size, stride, padding, dilation, ceil_mode)


@Op
def avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    dilation: Any = 1,
) -> Call:
    counted = checks.flag("count_include_pad", count_include_pad)
    return _pool(x, kernel_size, stride, padding, dilation, ceil_mode, count_include_pad=counted)


@Op
def resize(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = False,
) -> Call:
    """Engines always get a `size`, and "linear" in place of "bilinear"."""
    space, align_corners = _space(x), checks.flag("align_corners", align_corners)
    if mode not in _RESIZE_MODES:
        raise InvalidArgumentError(f"mode must be one of {', '.join(_RESIZE_MODES)}, got {mode!r}")
    mode = mode.removeprefix("bi")
    if align_corners and mode != "linear":
        raise InvalidArgumentError(f"align_corners is for linear resizing, not mode={mode!r}")
    if (size is None) == (scale_factor is None):
        raise InvalidArgumentError("give either size or scale_factor")
    if 0 in space:
        raise ShapeError(f"x has no positions to take values from (shape {x.shape})")
    if size is None:
        scale_factor = tuple(
            checks.number("scale_factor", each, "from 0 to 2**31", lambda f: 0 < f < 2**31)
            for each in _for_each_axis("scale_factor", scale_factor, space)
        )
        size = tuple(floor(n * factor) for n, factor in zip(space, scale_factor, strict=True))
    size = _sizes("size", size, space)
    settled: dict[str, Any] = {"scale_factor": scale_factor, "align_corners": align_corners}
    return gives(_ordered_like(x, size), batch=x.shape[0], size=size, mode=mode, **settled)


@Op
def group_norm(
    x: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Call:
    if checks.floats("x", x).ndim < 2:
        raise ShapeError(f"x must be [batch, channels, ...], got shape {x.shape}")
    if x.shape[1] % _integer("num_groups", num_groups, 1):
        raise ShapeError(f"num_groups={num_groups} does not divide the channels of x {x.shape}")
    _check_per_channel("weight", weight, x.shape[1])
    _check_per_channel("bias", bias, x.shape[1])
    eps = checks.number("eps", eps, "zero or more", lambda eps: eps >= 0)
    return gives(_ordered_like(x, x.shape[2:]), batch=x.shape[0], eps=eps)
