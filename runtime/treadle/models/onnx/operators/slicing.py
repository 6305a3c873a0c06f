"""Operators that keep a part of a tensor, or add a border to it."""

from typing import Literal

import numpy as np

from treadle import ShapeError
from treadle.models.onnx.contract import Context, Host, Tensor, operator
from treadle.models.onnx.operators.arguments import along, axes_of


@operator("Slice", since=10, host=True)
def slice_(
    on: Context,
    x: Tensor,
    starts: Host,
    ends: Host,
    axes: Host | None = None,
    steps: Host | None = None,
) -> Tensor:
    chosen = axes_of(range(starts.size) if axes is None else axes, x.ndim)
    strides = [1] * starts.size if steps is None else steps.tolist()
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, starts.tolist(), ends.tolist(), strides, strict=True):
        # Going backwards from before the first element, Python takes nothing and ONNX takes that.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@operator("Pad", since=11)
def pad(
    on: Context,
    x: Tensor,
    pads: Host,
    value: Host | None = None,
    axes: Host | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    chosen = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    if pads.shape != (2 * len(chosen),):
        raise ShapeError(f"{len(chosen)} axes need two amounts each, but have {pads.tolist()}")
    amounts = dict(zip(chosen, pads.reshape(2, -1).T.tolist(), strict=True))
    if any(x.shape[axis] + sum(pair) < 0 for axis, pair in amounts.items()):
        raise ShapeError(f"the amounts {pads.tolist()} remove more than {x.shape} has")
    if mode == "constant":
        # A negative amount crops afterwards, since it may reach into the other end's border.
        last_first = [n for axis in reversed(range(x.ndim)) for n in amounts.get(axis, (0, 0))]
        if max(last_first, default=0) > 0:
            fill = value.item() if value is not None and value.size else None
            x = on.ops.pad(x, [max(n, 0) for n in last_first], value=fill)
        return _cropped(x, amounts)
    x = _cropped(x, amounts)
    for axis, (before, after) in amounts.items():
        if before > 0 or after > 0:
            positions = on.factory.arange(-max(before, 0), x.shape[axis] + max(after, 0))
            x = on.ops.take(x, _folded(on, positions, x.shape[axis], mode), axis)
    return x


def _cropped(x: Tensor, amounts: dict[int, list[int]]) -> Tensor:
    for axis, (before, after) in amounts.items():
        x = x[along(axis, slice(max(-before, 0), after if after < 0 else None))]
    return x


def _folded(on: Context, positions: Tensor, size: int, mode: str) -> Tensor:
    """Where the values for positions outside an axis come from."""
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return on.ops.clip(positions, 0, size - 1)
    last = size - 1
    return last - abs(positions % (2 * last) - last)


@operator("Trilu")
def trilu(on: Context, x: Tensor, k: Host | None = None, *, upper: int = 1) -> Tensor:
    return (on.ops.triu if upper else on.ops.tril)(x, 0 if k is None else k.item())


@operator("Compress")
def compress(on: Context, x: Tensor, condition: Host, *, axis: int | None = None) -> Tensor:
    kept = on.tensor(np.flatnonzero(condition))
    return on.ops.take(x.reshape((x.size,)), kept) if axis is None else on.ops.take(x, kept, axis)
