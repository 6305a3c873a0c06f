"""The mock's kernels for ops that work along an axis."""

from typing import Any

import numpy as np

from treadle_testkit.arrays import Array, Kernels


def softmax(x: Array, axis: int = -1) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=np.finfo(x.dtype).min))
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1)


def total(x: Array, axis: int | None, keepdims: bool) -> Any:
    return x.sum(axis, np.float64 if x.dtype.kind == "f" else np.int64, keepdims=keepdims)


def mean(x: Array, axis: int | None, keepdims: bool) -> Any:
    return total(x, axis, keepdims) / (x.size if axis is None else x.shape[axis])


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
    "mean": mean,
    "sum": total,
    "max": lambda x, axis, keepdims: x.max(axis, keepdims=keepdims),
}
