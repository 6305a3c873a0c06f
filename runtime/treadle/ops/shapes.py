"""Rules for ops that join tensors, and for those that give views."""

from itertools import accumulate
from typing import Any

from treadle.core.layout import Layout, dense, indexed, integers, replaced
from treadle.ops import checks
from treadle.ops.composing import Composer, Value
from treadle.ops.op import Call, Op, ViewOp, gives
from treadle_interfaces import DTypeError, ShapeError


def _parts(tensors: Any) -> Layout:
    """The shape of the first, with the dtype that they all meet in."""
    if not isinstance(tensors, tuple) or not tensors:
        raise DTypeError(f"tensors must be a list of at least one tensor, got {tensors!r}")
    named = {f"tensors[{at}]": part for at, part in enumerate(tensors)}
    dtype = checks.promoted(**{name: checks.tensor(name, part) for name, part in named.items()})
    return dense(tensors[0].shape, dtype)


@Op
def concat(tensors: Any, axis: Any = 0) -> Call:
    first = _parts(tensors)
    axis = checks.axis(axis, first.shape)
    for part in tensors:
        if part.ndim != first.ndim or replaced(part.shape, axis) != replaced(first.shape, axis):
            raise ShapeError(f"{first.shape} and {part.shape} differ in more than axis {axis}")
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in tensors))
    return gives(dense(shape, first.dtype), promotes_to=first.dtype, axis=axis)


@Op
def stack(tensors: Any, axis: Any = 0) -> Call:
    first = _parts(tensors)
    axis = checks.axis(axis, first.shape, extra=1)
    for at, part in enumerate(tensors):
        checks.shaped(f"tensors[{at}]", part, first.shape, "tensors[0]")
    shape = (*first.shape[:axis], len(tensors), *first.shape[axis:])
    return gives(dense(shape, first.dtype), promotes_to=first.dtype, axis=axis)


@stack.composed(needs="concat")
def _composed_stack(ops: Composer, tensors: tuple[Value, ...], axis: int) -> Value:
    return ops.concat([part[(slice(None),) * axis + (None,)] for part in tensors], axis)


@ViewOp
def split(x: Any, sizes: Any, axis: Any = 0) -> Call:
    axis = checks.axis(axis, checks.tensor("x", x).shape)
    sizes = integers("", "sizes", sizes)
    if min(sizes, default=-1) < 0 or sum(sizes) != x.shape[axis]:
        raise ShapeError(f"sizes {sizes} must add up to {x.shape[axis]}, axis {axis} of {x.shape}")
    pieces = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return Call(views=tuple(x.narrowed(axis, *piece) for piece in pieces), returns_tuple=True)


@ViewOp
def transpose(x: Any, axis0: Any = -2, axis1: Any = -1) -> Call:
    axes = list(range(checks.tensor("x", x).ndim))
    first, second = checks.axis(axis0, x.shape), checks.axis(axis1, x.shape)
    axes[first], axes[second] = second, first
    return Call(views=((x.permuted(axes), 0),))


@ViewOp
def permute(x: Any, axes: Any) -> Call:
    checks.tensor("x", x)
    order = [checks.axis(axis, x.shape) for axis in integers("", "axes", axes)]
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"axes {axes} must name each axis of shape {x.shape} once")
    return Call(views=((x.permuted(order), 0),))


@ViewOp
def broadcast_to(x: Any, shape: Any) -> Call:
    shape = dense(integers("", "shape", shape), checks.tensor("x", x).dtype).shape
    if checks.broadcast(x.shape, shape) != shape:
        raise ShapeError(f"shape {x.shape} does not broadcast to {shape}")
    return Call(views=((x.broadcast(shape), 0),))


@ViewOp
def flip(x: Any, axis: Any = None) -> Call:
    checks.tensor("x", x)
    flipped = range(x.ndim) if axis is None else checks.axes(axis, x.shape)
    steps = [-1 if at in flipped else 1 for at in range(x.ndim)]
    return Call(views=(indexed(x, tuple(slice(None, None, step) for step in steps)),))


@ViewOp
def squeeze(x: Any, axis: Any) -> Call:
    removed = checks.axes(axis, checks.tensor("x", x).shape)
    for at in removed:
        if x.shape[at] != 1:
            raise ShapeError(f"axis {at} of shape {x.shape} must have size 1")
    index = tuple(0 if at in removed else slice(None) for at in range(x.ndim))
    return Call(views=(indexed(x, index),))


@ViewOp
def expand_dims(x: Any, axis: Any = 0) -> Call:
    count = len(axis) if isinstance(axis, tuple) else 1
    added = checks.axes(axis, checks.tensor("x", x).shape, extra=count)
    index = tuple(None if at in added else slice(None) for at in range(x.ndim + count))
    return Call(views=(indexed(x, index),))
