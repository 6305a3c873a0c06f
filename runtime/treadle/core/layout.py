"""Everything about an operand except where its data is.

Layouts are interned, so that one dictionary lookup finds the program for a call.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

from treadle.core.collector import acyclic_cache
from treadle_interfaces import DataType, OutOfRangeError, QuantType, ShapeError

Shape: TypeAlias = tuple[int, ...]

MAX_DIMS = 32
_MAX_ELEMENTS = 2**59  # Every byte offset then fits a signed 64-bit integer.
_INTERNED = 2048
"""Of each kind. One that was dropped is made again."""


class Layout:
    """A tensor's shape, strides (in elements) and dtype. Make one with `strided` or `dense`."""

    __slots__ = ("dtype", "is_contiguous", "nbytes", "ndim", "shape", "size", "strides")

    def __init__(self, shape: Shape, strides: Shape, dtype: DataType) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.ndim, self.size = len(shape), prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.is_contiguous = self.size == 0 or all(
            size == 1 or stride == expected
            for size, stride, expected in zip(shape, strides, _row_major(shape), strict=True)
        )

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def permuted(self, axes: Iterable[int]) -> "Layout":
        axes = list(axes)
        shape, strides = (tuple(of[axis] for axis in axes) for of in (self.shape, self.strides))
        return strided(shape, strides, self.dtype)

    def memory_order(self) -> list[int]:
        """The axes, from the one whose elements lie farthest apart."""
        return sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis]))

    def broadcast(self, shape: Shape) -> "Layout":
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return strided(shape, (0,) * (len(shape) - self.ndim) + tuple(own), self.dtype)

    def narrowed(self, axis: int, start: int, length: int) -> "View":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        offset = start * self.strides[axis] * self.dtype.itemsize
        return strided(shape, self.strides, self.dtype), offset


class PackedLayout(Layout):
    """A weight that an engine has rearranged for its own kernels. Make one with `packed`.

    It has the weight's shape and dtype, so the op's rule accepts it. Its strides mean nothing.
    """

    __slots__ = ("arrangement",)

    def __init__(self, shape: Shape, dtype: DataType, arrangement: Shape, nbytes: int) -> None:
        super().__init__(shape, _row_major(shape), dtype)
        self.arrangement, self.nbytes = arrangement, nbytes


View: TypeAlias = tuple[Layout, int]
"""A layout, and its offset in bytes from the tensor that it views."""


@dataclass(frozen=True, eq=False)
class QuantLayout:
    shape: Shape
    qtype: QuantType

    def __repr__(self) -> str:
        return f"{self.qtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class CacheLayout:
    pages: int
    page_size: int
    kv_heads: int
    dim: int
    dtype: DataType
    value_dim: int

    @property
    def shape(self) -> Shape:
        """Of the keys."""
        return self.pages, self.page_size, self.kv_heads, self.dim

    @property
    def value_shape(self) -> Shape:
        return self.pages, self.page_size, self.kv_heads, self.value_dim

    def __repr__(self) -> str:
        values = "" if self.value_dim == self.dim else f" with values of {self.value_dim}"
        return f"{self.dtype} cache{list(self.shape)}{values}"


AnyLayout: TypeAlias = Layout | QuantLayout | CacheLayout

strided = acyclic_cache(_INTERNED)(Layout)
quantized = acyclic_cache(_INTERNED)(QuantLayout)
packed = acyclic_cache(_INTERNED)(PackedLayout)
paged = acyclic_cache(_INTERNED)(CacheLayout)


def _row_major(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@acyclic_cache(_INTERNED)
def dense(shape: Shape, dtype: DataType) -> Layout:
    """The contiguous layout."""
    if len(shape) > MAX_DIMS:
        raise ShapeError(f"a tensor has at most {MAX_DIMS} axes, not {len(shape)}")
    if min(shape, default=0) < 0:
        raise ShapeError(f"shape {shape} has a negative size")
    if prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ShapeError(f"shape {shape} has more than 2**59 elements")
    return strided(shape, _row_major(shape), dtype)


def replaced(values: Shape, axis: int, *new: int) -> Shape:
    """A shape or strides, with any number of values in place of one axis's."""
    return (*values[:axis], *new, *values[axis + 1 :])


def channels_last(shape: Shape, dtype: DataType) -> Layout:
    """`[batch, channels, *space]`, with each position's channels side by side in memory."""
    batch, channels, *space = shape
    stored = dense((batch, *space, channels), dtype)
    return stored.permuted([0, len(shape) - 1, *range(1, len(shape) - 1)])


def has_channels_last(layout: Layout) -> bool:
    """Whether there are several channels, which lie closer together than positions do."""
    (channels, *space), (gap, *others) = layout.shape[1:], map(abs, layout.strides[1:])
    return channels > 1 and all(gap < x for n, x in zip(space, others, strict=True) if n > 1)


def integers(op: str, name: str, values: Any) -> Shape:
    """One integer or a sequence of them, as a tuple."""
    try:
        return tuple(map(operator.index, values if hasattr(values, "__len__") else (values,)))
    except TypeError:
        raise ShapeError(f"{op}: {name} must hold integers, got {values!r}") from None


def axis_index(op: str, axis: Any, shape: Shape, extra: int = 0) -> int:
    """An axis of `shape` counted from the front. `extra` allows for axes that the op adds."""
    ndim = len(shape) + extra
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -ndim <= axis < ndim:
        raise ShapeError(f"{op}: axis {axis!r} does not exist in shape {shape}")
    return operator.index(axis) % ndim


@acyclic_cache(_INTERNED)
def reshaped(layout: Layout, shape: Shape) -> tuple[Layout, bool]:
    """The layout with a new shape, and whether it still describes the same memory."""
    known = -prod(shape)
    if shape.count(-1) == 1 and known > 0 and layout.size % known == 0:
        shape = tuple(layout.size // known if size == -1 else size for size in shape)
    if prod(shape) != layout.size or min(shape, default=0) < 0:
        raise ShapeError(f"reshape: the {layout.size} elements of {layout.shape} are not {shape}")
    result = dense(shape, layout.dtype)
    if layout.is_contiguous:
        return result, True
    # Each new axis must come out of one evenly strided run of the old ones.
    runs, strides = merged_axes(layout.shape, [layout.strides]), []
    left, stride = 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, (stride,) = runs.pop()
        if left % size:
            return result, False
        strides.append(stride)
        left, stride = left // size, stride * size
    return strided(shape, tuple(reversed(strides)), layout.dtype), True


def merged_axes(shape: Shape, strides: list[Shape]) -> list[tuple[int, Shape]]:
    """The fewest (size, each operand's stride) that walk operands of one shape in order."""
    axes: list[tuple[int, Shape]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if axes and axes[-1][1] == tuple(size * step for step in steps):
            axes[-1] = axes[-1][0] * size, steps
        elif size != 1:
            axes.append((size, steps))
    return axes


def indexed(layout: Layout, index: Any) -> View:
    """NumPy's basic indexing."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    spare = layout.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise OutOfRangeError(f"index: {index!r} has too many parts for shape {layout.shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare

    axes = zip(layout.shape, layout.strides, strict=True)
    shape, strides, offset = [], [], 0
    for item in items:
        size, stride = (1, 0) if item is None else next(axes)
        try:
            if isinstance(item, bool):
                raise TypeError
            chosen: int | range = range(size)[slice(None) if item is None else item]
        except IndexError:
            raise OutOfRangeError(f"index: {item} is outside an axis of {layout.shape}") from None
        except (TypeError, ValueError):
            raise ShapeError(
                f"index: {item!r} is not an integer, a valid slice, ..., None or a tensor. "
                "To index by a list or an array, copy it in with backend.factory.from_numpy"
            ) from None
        if isinstance(chosen, range):
            shape.append(len(chosen))
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
            chosen = chosen.start if chosen else 0
        offset += chosen * stride
    dense(tuple(shape), layout.dtype)  # It refuses too many axes.
    return strided(tuple(shape), tuple(strides), layout.dtype), offset * layout.dtype.itemsize
