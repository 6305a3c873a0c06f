"""Operators that run subgraphs."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from treadle import ShapeError, TensorLike, UnsupportedError
from treadle.models.onnx.contract import Body, Context, Either, Host, operator


@operator("If", outputs=None)
def if_(on: Context, condition: Host, *, then_branch: Body, else_branch: Body) -> list[Any]:
    return (then_branch if condition.item() else else_branch)([])


def _stop_if_cancelled(on: Context) -> None:
    """Every op does so, but a body that stays on the host calls none."""
    on.factory.zeros((0,))


def _stacked(
    on: Context,
    body: Body,
    iterations: Sequence[Sequence[TensorLike]],
    position: int,
    axis: int = 0,
) -> TensorLike:
    """One output of every iteration. `position` counts from the end of the body's outputs."""
    if iterations:
        return on.ops.stack([outputs[position] for outputs in iterations], axis)
    dtype, shape = body.outputs[position]
    if dtype is None:
        raise UnsupportedError("the body never ran, and the file gives no type for its outputs")
    sizes = [size or 0 for size in shape or ()]
    return on.ops.expand_dims(on.factory.zeros(sizes, dtype), axis).narrow(axis, 0, 0)


@operator("Loop", outputs=None)
def loop(
    on: Context, trips: Host | None = None, go: Host | None = None, *state: Either, body: Body
) -> list[Any]:
    on.split()
    carried, iterations = list(state), []
    goes_on = go is None or bool(go.item())
    for trip in count() if trips is None else range(trips.item()):
        if not goes_on:
            break
        _stop_if_cancelled(on)
        condition, *results = body([np.array(trip, np.int64), np.array(True), *carried])
        carried, scanned = results[: len(state)], results[len(state) :]
        if scanned:
            iterations.append([on.tensor(each) for each in scanned])
        goes_on = bool(on.read(condition).item())
    scans = len(body.outputs) - 1 - len(state)
    return carried + [_stacked(on, body, iterations, position) for position in range(-scans, 0)]


@operator("Scan", since=9, outputs=None)
def scan(
    on: Context,
    *inputs: Either,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> list[Any]:
    on.split()
    states = len(inputs) - num_scan_inputs
    carried, sequences = list(inputs[:states]), []
    for x, (axis, is_reversed) in zip(
        inputs[states:],
        _axes_and_directions(num_scan_inputs, scan_input_axes, scan_input_directions),
        strict=True,
    ):
        axes = list(range(x.ndim))
        x = on.ops.permute(on.tensor(x), [axes.pop(axis), *axes])
        sequences.append(on.ops.flip(x, 0) if is_reversed else x)
    if len(lengths := {len(sequence) for sequence in sequences}) != 1:
        raise ShapeError(f"the scanned inputs must have one length, but have {sorted(lengths)}")

    iterations = []
    for at in range(lengths.pop()):
        _stop_if_cancelled(on)
        results = body([*carried, *(sequence[at] for sequence in sequences)])
        carried, scanned = results[:states], results[states:]
        if scanned:
            iterations.append([on.tensor(each) for each in scanned])
    scans = len(body.outputs) - states
    layouts = _axes_and_directions(scans, scan_output_axes, scan_output_directions)
    return carried + [
        _stacked(on, body, iterations[::-1] if is_reversed else iterations, position, axis)
        for position, (axis, is_reversed) in enumerate(layouts, -scans)
    ]


def _axes_and_directions(
    count: int, axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[int, int]]:
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))
