"""Planners for the ops that place elements, as far as the CPU and CUDA share them.

Tiling, repeating, padding and triangles are copies between views, so they need no kernel.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from treadle.core.layout import Shape, replaced, strided
from treadle.engine.planning import BasePlan, Planners, Ref
from treadle.ops import elementwise
from treadle.ops.placing import margins
from treadle_interfaces import DataType, Scalar


class Indexed(NamedTuple):
    """The operands of a gather or a scatter, as views of one shape.

    Element `i` of `values` belongs `indices[i] * step` elements past element `i` of `table`.
    """

    values: Ref
    indices: Ref
    table: Ref
    step: int
    size: int
    """Of the axis that is indexed."""

    @property
    def views(self) -> tuple[Ref, Ref, Ref]:
        return self.values, self.indices, self.table


def _indexed(values: Ref, index: Ref, table: Ref, axis: int, index_axes: int = 1) -> Indexed:
    """In `values`, `index_axes` axes stand where `table` has `axis`."""
    shape = replaced(table.shape, axis, *[1] * index_axes)
    strides = replaced(table.strides, axis, *[0] * index_axes)
    starts = table.alias(strided(shape, strides, table.dtype))
    views = index.broadcast(values.shape), starts.broadcast(values.shape)
    return Indexed(values, *views, table.strides[axis], table.shape[axis])


def taken(out: Ref, x: Ref, indices: Ref, axis: int) -> Indexed:
    later_axes = [None] * (len(x.shape) - axis - 1)
    return _indexed(out, indices[(..., *later_axes)], x, axis, len(indices.shape))


def taken_along_axis(out: Ref, x: Ref, indices: Ref, axis: int) -> Indexed:
    return _indexed(out, indices, x, axis)


def scattered(plan: BasePlan, out: Ref, axis: int, index: Ref, src: Ref | Scalar) -> Indexed:
    if isinstance(src, Ref):
        return _indexed(src[tuple(map(slice, index.shape))], index, out, axis)
    number = plan.scratch((), out.dtype)
    plan.fill(number, src)
    return _indexed(number.broadcast(index.shape), index, out, axis)


def _copy_in_order(plan: BasePlan, out: Ref, x: Ref, axes: list[tuple[int, int]]) -> None:
    """Fill `out` by walking `x` along these axes, each a size and a stride."""
    shape = tuple(size for size, _ in axes if size > 1)
    strides = tuple(stride for size, stride in axes if size > 1)
    plan.copy(out.shaped(*shape), x.alias(strided(shape, strides, x.dtype)))


def tile(plan: BasePlan, out: Ref, x: Ref, repetitions: Shape) -> None:
    """Each axis of the result is two: which copy, and which element of it."""
    x = x[(None,) * (len(repetitions) - len(x.shape))]
    axes = []
    for count, size, stride in zip(repetitions, x.shape, x.strides, strict=True):
        axes += [(count, 0), (size, stride)]
    _copy_in_order(plan, out, x, axes)


def repeat(plan: BasePlan, out: Ref, x: Ref, repeats: int, axis: int | None) -> None:
    """A new axis for the copies follows `axis`, or the last axis."""
    axes = list(zip(x.shape, x.strides, strict=True))
    axes.insert(len(axes) if axis is None else axis + 1, (repeats, 0))
    _copy_in_order(plan, out, x, axes)


class _Run(NamedTuple):
    """Along one axis: a stretch of the padded tensor, and the elements of `x` that fill it."""

    target: slice
    source: slice


def _runs(size: int, before: int, after: int, mode: str) -> Iterator[_Run]:
    """The elements that are kept, and then the margins that `mode` takes from `x`."""
    first, end = max(0, -before), size + min(0, after)
    left, right = max(0, before), max(0, after)
    yield _Run(slice(left, left + end - first), slice(first, end))
    if mode == "constant":
        return
    left_source, right_source = {
        "reflect": (slice(left, 0, -1), slice(-2, -2 - right, -1)),
        "replicate": (slice(1), slice(-1, None)),
        "circular": (slice(end - left, end), slice(first, first + right)),
    }[mode]
    if left:
        yield _Run(slice(left), left_source)
    if right:
        yield _Run(slice(-right, None), right_source)


def pad(plan: BasePlan, out: Ref, x: Ref, pad: Shape, mode: str, value: Scalar) -> None:
    axes = zip(x.shape, margins(pad, len(x.shape)), strict=True)
    runs = [list(_runs(size, *margin, mode)) for size, margin in axes]
    with plan.in_any_order():
        for block in product(*runs):
            target = out[tuple(run.target for run in block)]
            plan.copy(target, x[tuple(run.source for run in block)])
        if mode == "constant":
            kept = [run.target for (run,) in runs]
            for axis, inside in enumerate(kept):
                plan.fill(out[(*kept[:axis], slice(inside.start))], value)
                plan.fill(out[(*kept[:axis], slice(inside.stop, None))], value)


def _triangle(plan: BasePlan, out: Ref, x: Ref, k: int, lower: bool) -> None:
    """There is a flag for each diagonal, and each row of the mask is a window on them."""
    rows, columns = x.shape[-2:]
    flags = plan.scratch((rows + columns + 1,), DataType.BOOL)  # Diagonal d is at rows + d.
    border = rows + k + 1 if lower else rows + k
    plan.fill(flags[:border], lower)
    plan.fill(flags[border:], not lower)
    mask = flags[rows:].alias(strided((rows, columns), (-1, 1), DataType.BOOL))
    plan.add(elementwise.where.check(mask.layout, x.layout, False), [mask, x, out])


PLACING: Planners = {
    "tile": tile,
    "repeat": repeat,
    "pad": pad,
    "tril": partial(_triangle, lower=True),
    "triu": partial(_triangle, lower=False),
}
"""The planners that need only a backend's `FORMULA`."""
