"""Rules for ops that copy elements to new places: by index, by repeating, or by padding."""

from typing import Any

from treadle.core.layout import Layout, Shape, dense, integers, replaced
from treadle.ops import checks
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DTypeError, InvalidArgumentError, OutOfRangeError, ShapeError

PAD_MODES = "constant", "reflect", "replicate", "circular"


def _same_rank(name: str, other: Layout, x: Layout) -> None:
    if other.ndim != x.ndim:
        raise ShapeError(f"{name} of shape {other.shape} must have as many axes as x, {x.shape}")


@Op
def take(x: Any, indices: Any, axis: Any = None) -> Call:
    axis = checks.axis_or_only(axis, checks.tensor("x", x).shape)
    shape = replaced(x.shape, axis, *checks.indices("indices", indices).shape)
    return gives(dense(shape, x.dtype), axis=axis, can_fault=True)


@Op
def take_along_axis(x: Any, indices: Any, axis: Any = -1) -> Call:
    axis = checks.axis(axis, checks.tensor("x", x).shape)
    _same_rank("indices", checks.indices("indices", indices), x)
    shape = checks.broadcast(replaced(x.shape, axis, 1), indices.shape)
    return gives(dense(shape, x.dtype), axis=axis, can_fault=True)


def _fits(shape: Shape, bounds: Shape) -> bool:
    return all(size <= bound for size, bound in zip(shape, bounds, strict=True))


@Op
def scatter(x: Any, axis: Any, index: Any, src: Any) -> Call:
    axis = checks.axis(axis, checks.tensor("x", x).shape)
    _same_rank("index", checks.indices("index", index), x)
    if not _fits(replaced(index.shape, axis), replaced(x.shape, axis)):
        raise ShapeError(f"index {index.shape} may exceed x {x.shape} only along axis {axis}")
    if isinstance(src, Layout):
        checks.same_dtype(x=x, src=src)
        _same_rank("src", src, x)
        if not _fits(index.shape, src.shape):
            raise ShapeError(f"index {index.shape} must be no larger than src {src.shape}")
    else:
        src = checks.held(checks.scalar("src", src, x.dtype), x.dtype)
    if index.size and not x.size:
        raise OutOfRangeError(f"every index is outside axis {axis} of shape {x.shape}")
    return gives(dense(x.shape, x.dtype), axis=axis, src=src, can_fault=True)


@Op
def tile(x: Any, repetitions: Any) -> Call:
    """Engines get a count for each axis of the result."""
    checks.tensor("x", x)
    counts = integers("", "repetitions", repetitions)
    if min(counts, default=0) < 0:
        raise ShapeError(f"repetitions must be zero or more, got {counts}")
    counts = (1,) * (x.ndim - len(counts)) + counts
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    shape = tuple(size * count for size, count in zip(sizes, counts, strict=True))
    return gives(dense(shape, x.dtype), repetitions=counts)


@Op
def repeat(x: Any, repeats: Any, axis: Any = None) -> Call:
    checks.tensor("x", x)
    if not isinstance(repeats, int):
        raise DTypeError(
            f"repeats must be one integer, got {repeats!r}. For a count per element, use take"
        )
    if repeats < 0:
        raise ShapeError(f"repeats must be zero or more, got {repeats}")
    if axis is None:
        return gives(dense((x.size * repeats,), x.dtype), repeats=int(repeats))
    axis = checks.axis(axis, x.shape)
    shape = replaced(x.shape, axis, x.shape[axis] * repeats)
    return gives(dense(shape, x.dtype), repeats=int(repeats), axis=axis)


def margins(pad: Shape, ndim: int) -> list[tuple[int, int]]:
    """What `pad` adds before and after each axis, from the first axis."""
    from_the_last = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (ndim - len(from_the_last)) + from_the_last[::-1]


def _padded_size(size: int, before: int, after: int, mode: str) -> int:
    kept = size + min(before, 0) + min(after, 0)
    if kept < 0:
        raise ShapeError(f"pad {(before, after)} removes more than an axis of size {size} has")
    widest = max(before, after, 0)
    limits = {"reflect": size - 1, "circular": kept, "replicate": widest if size else 0}
    if widest and widest > limits.get(mode, widest):
        raise ShapeError(f"pad {(before, after)} is too wide for mode {mode!r} and size {size}")
    return before + size + after


@Op
def pad(x: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Call:
    checks.tensor("x", x)
    pad = integers("", "pad", pad)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ShapeError(f"pad {pad} must hold a pair for each of the last axes of {x.shape}")
    if mode not in PAD_MODES:
        raise InvalidArgumentError(f"mode must be one of {', '.join(PAD_MODES)}, got {mode!r}")
    value = checks.held(checks.scalar("value", 0 if value is None else value, x.dtype), x.dtype)
    if value and mode != "constant":
        raise InvalidArgumentError(f'value is only for mode "constant", not for {mode!r}')
    axes = zip(x.shape, margins(pad, x.ndim), strict=True)
    shape = tuple(_padded_size(size, *margin, mode) for size, margin in axes)
    return gives(dense(shape, x.dtype), pad=pad, value=value)


def _triangle(x: Any, k: Any) -> Call:
    """Engines get a `k` that is at most one step outside the matrix."""
    rows, columns = checks.tensor("x", x, "..., rows, columns").shape[-2:]
    if not isinstance(k, int):
        raise DTypeError(f"k must be an integer, got {k!r}")
    return gives(dense(x.shape, x.dtype), k=max(-rows, min(int(k), columns)))


@Op
def tril(x: Any, k: Any = 0) -> Call:
    return _triangle(x, k)


@Op
def triu(x: Any, k: Any = 0) -> Call:
    return _triangle(x, k)
