"""Operators that read or write by a tensor of indices."""

from math import prod
from typing import Literal, TypeAlias

import numpy as np

from treadle import ShapeError
from treadle.models.onnx.contract import Context, Either, Host, Tensor, operator
from treadle.models.onnx.operators.arguments import along, axis_of, spread

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_COMBINING = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


@operator("Gather", host=True)
def gather(on: Context, x: Tensor, indices: Either, *, axis: int = 0) -> Tensor:
    if isinstance(indices, np.ndarray) and not indices.ndim:  # A view, where `take` would copy.
        return x[along(axis_of(axis, x.ndim), indices.item())]
    return on.ops.take(x, on.tensor(indices), axis)


@operator("GatherElements")
def gather_elements(on: Context, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """Along the other axes `indices` may be the shorter, and nothing broadcasts."""
    axis = axis_of(axis, x.ndim)
    if any(indices.shape[at] > size for at, size in enumerate(x.shape) if at != axis):
        raise ShapeError(f"the indices {indices.shape} reach outside {x.shape}")
    corner = [slice(None if at == axis else size) for at, size in enumerate(indices.shape)]
    return on.ops.take_along_axis(x[tuple(corner)], indices, axis)


@operator("GatherND")
def gather_nd(on: Context, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if x.shape[:batch_dims] != indices.shape[:batch_dims] or not indices.shape[-1]:
        raise ShapeError(f"the indices {indices.shape} do not fit {x.shape}")
    batches = [
        spread(on.factory.arange(size), axis, indices.ndim - 1)
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *(indices[..., at] for at in range(indices.shape[-1])))]


def _numbered(on: Context, shape: tuple[int, ...]) -> Tensor:
    """Each element's flat position. Gathering from it checks indices, and settles negative ones."""
    return on.factory.arange(prod(shape)).reshape(shape)


@operator("ScatterElements")
def scatter_elements(
    on: Context,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Tensor:
    if updates.shape != indices.shape:
        raise ShapeError(f"the updates are {updates.shape}, but the indices {indices.shape}")
    if reduction == "none":
        return on.ops.scatter(x, axis, indices, updates)
    targets = gather_elements(on, _numbered(on, x.shape), indices, axis=axis)
    return scatter_rows(on, x.reshape((x.size, 1)), targets, updates, reduction).reshape(x.shape)


@operator("ScatterND")
def scatter_nd(
    on: Context, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    if updates.shape != (expected := (*indices.shape[:-1], *rest)):
        raise ShapeError(f"the updates must be {expected}, but are {updates.shape}")
    targets = gather_nd(on, _numbered(on, indexed), indices)
    rows = x.reshape((prod(indexed), prod(rest)))
    return scatter_rows(on, rows, targets, updates, reduction).reshape(x.shape)


def scatter_rows(
    on: Context, rows: Tensor, targets: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    """A matrix with a row of `updates` put in, or combined with, each row that `targets` names."""
    targets = targets.reshape((targets.size,))
    updates = updates.reshape((targets.size, rows.shape[1]))
    if reduction == "none":
        return on.ops.scatter(
            rows, 0, on.ops.broadcast_to(targets[:, None], updates.shape), updates
        )

    dtype = rows.dtype
    rows, updates = (on.cast(x, "float32" if dtype.is_float else "int64") for x in (rows, updates))
    if reduction == "mean":
        own, added = (on.factory.ones((len(x), 1), rows.dtype) for x in (rows, updates))
        counts = scatter_rows(on, own, targets, added, "add")
        totals = scatter_rows(on, rows, targets, updates, "add")
        result = totals / counts if dtype.is_float else totals // counts
    else:
        result = _combined(on, rows, targets, updates, _COMBINING[reduction])
    converted: Tensor = on.cast(result, dtype)
    return converted


def _combined(on: Context, rows: Tensor, targets: Tensor, updates: Tensor, op: str) -> Tensor:
    """Sort by target, and scan each run of equal ones. Its last, which wins, then has them all."""
    combine, order = getattr(on.ops, op), on.ops.argsort(targets)
    targets, updates, reach = targets[order], updates[order], 1
    while reach < len(targets):
        is_same_run = (targets[reach:] == targets[:-reach])[:, None]
        earlier, later = updates[:-reach], updates[reach:]
        later = on.ops.where(is_same_run, combine(earlier, later), later)
        updates, reach = on.ops.concat([updates[:reach], later]), 2 * reach
    return scatter_rows(on, rows, targets, combine(rows[targets], updates), "none")


@operator("TensorScatter")
def tensor_scatter(
    on: Context,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    positions = spread(on.factory.arange(update.shape[axis]), axis, cache.ndim)
    if starts is not None:
        positions = positions + spread(starts, 0, cache.ndim)
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return on.ops.scatter(cache, axis, on.ops.broadcast_to(positions, update.shape), update)


@operator("ReverseSequence")
def reverse_sequence(
    on: Context,
    x: Tensor,
    lengths: Tensor,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Tensor:
    times = spread(on.factory.arange(x.shape[time_axis]), time_axis, x.ndim)
    lengths = spread(lengths, batch_axis, x.ndim)
    sources = on.ops.where(times < lengths, lengths - 1 - times, times)
    return on.ops.take_along_axis(x, sources, time_axis)


@operator("MaxUnpool")
def max_unpool(
    on: Context,
    x: Tensor,
    indices: Tensor,
    output_shape: Host | None = None,
    *,
    kernel_shape: tuple[int, ...],
    pads: tuple[int, ...] | None = None,
    strides: tuple[int, ...] | None = None,
) -> Tensor:
    if output_shape is None:
        borders = np.reshape(pads, (2, -1)).sum(0) if pads else 0
        space = (np.array(x.shape[2:]) - 1) * (strides or 1) + kernel_shape - borders
        output_shape = np.array([*x.shape[:2], *space])
    shape = output_shape.tolist()
    zeros = on.factory.zeros((prod(shape), 1), x.dtype)
    return scatter_rows(on, zeros, indices, x, "none").reshape(shape)
