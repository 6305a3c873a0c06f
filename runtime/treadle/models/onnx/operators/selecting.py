"""Operators whose results have shapes that depend on data, so that the host must work them out."""

from typing import Literal

import numpy as np

from treadle.models.onnx.contract import Context, Host, operator
from treadle.models.onnx.ir import Array
from treadle.models.onnx.operators.arguments import axis_of


@operator("NonZero")
def nonzero(on: Context, x: Host) -> Host:
    return np.argwhere(x).T.astype(np.int64)


@operator("Unique", outputs=4)
def unique(on: Context, x: Host, *, axis: int | None = None, sorted: int = 1) -> list[Host]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    keys = x.astype(np.float32) if x.dtype.name == "bfloat16" else x  # NumPy cannot sort its rows.
    _, first, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return [x.take(first, axis), first, inverse.ravel(), counts]


@operator("NonMaxSuppression")
def non_max_suppression(
    on: Context,
    boxes: Host,
    scores: Host,
    max_boxes: Host | None = None,
    iou_threshold: Host | None = None,
    score_threshold: Host | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Host:
    """Rows of (batch, class, box)."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    limit = 0 if max_boxes is None else max_boxes.item()
    threshold = 0.0 if iou_threshold is None else iou_threshold.item()

    chosen: list[tuple[int, int, int]] = []
    for batch, label in np.ndindex(scores.shape[:2]):
        ranked = np.argsort(-scores[batch, label], kind="stable")
        if score_threshold is not None:
            ranked = ranked[scores[batch, label, ranked] > score_threshold.item()]
        for _ in range(min(limit, len(ranked))):
            if not len(ranked):
                break
            chosen.append((batch, label, ranked[0]))
            overlaps = _overlaps_with_first(low[batch, ranked], high[batch, ranked])
            ranked = ranked[1:][~(overlaps[1:] > threshold)]
    return np.array(chosen, np.int64).reshape(-1, 3)


def _overlaps_with_first(low: Array, high: Array) -> Array:
    """Intersection over union. It is NaN for boxes with no area."""
    with np.errstate(all="ignore"):
        areas = (high - low).prod(-1)
        shared = (np.minimum(high, high[0]) - np.maximum(low, low[0])).clip(0).prod(-1)
        ratios: Array = shared / (areas + areas[0] - shared)
    return ratios
