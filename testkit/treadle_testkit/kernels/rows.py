"""The mock's kernels for ops that work along an axis."""

from typing import Any

import numpy as np

from treadle_testkit.arrays import Array, Kernels
from treadle_testkit.kernels.reductions import mean, widest


def softmax(x: Array, axis: int = -1) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=np.finfo(x.dtype).min))
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1)


def log_softmax(x: Array, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=np.finfo(x.dtype).min)
    return shifted - np.log(np.maximum(np.exp(shifted).sum(axis, keepdims=True), 1))


def cumulative_sum(x: Array, axis: int, include_initial: bool) -> Any:
    sums = x.cumsum(axis, widest(x))
    return np.insert(sums, 0, 0, axis) if include_initial else sums


def argsort(x: Array, axis: int, descending: bool, stable: bool) -> Any:
    if not descending:
        return x.argsort(axis, kind="stable")
    backwards = np.flip(x, axis).argsort(axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(backwards, axis)


def sort(x: Array, axis: int, descending: bool, stable: bool) -> Any:
    return np.take_along_axis(x, argsort(x, axis, descending, stable), axis)


def rms_norm(x: Array, weight: Array, eps: float) -> Any:
    return x / np.sqrt(mean(np.square(x, dtype=np.float64), -1, True) + eps) * weight


def layer_norm(x: Array, weight: Array, bias: Array | None, eps: float) -> Any:
    return rms_norm(x - mean(x, -1, True), weight, eps) + (0 if bias is None else bias)


def add_rms_norm(x: Array, residual: Array, weight: Array, eps: float) -> Any:
    return rms_norm(x + residual, weight, eps), x + residual


KERNELS: Kernels = {
    "softmax": softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "log_softmax": log_softmax,
    "cumulative_sum": cumulative_sum,
    "sort": sort,
    "argsort": argsort,
}
