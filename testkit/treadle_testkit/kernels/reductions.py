"""The mock's kernels for reductions."""

from typing import Any

import numpy as np

from treadle.ops.reductions import Axes, degrees_of_freedom, values_per_result
from treadle_testkit.arrays import Array, Kernels


def widest(x: Array) -> Any:
    return np.float64 if x.dtype.kind == "f" else np.int64


def total(x: Array, axis: Axes, keepdims: bool) -> Any:
    return x.sum(axis, widest(x), keepdims=keepdims)


def mean(x: Array, axis: Axes, keepdims: bool) -> Any:
    return total(x, axis, keepdims) / values_per_result(x.shape, axis)


def var(x: Array, axis: Axes, keepdims: bool, correction: float) -> Any:
    squares = total(np.square(x - mean(x, axis, True)), axis, keepdims)
    return squares / degrees_of_freedom(values_per_result(x.shape, axis), correction)


KERNELS: Kernels = {
    "sum": total,
    "prod": lambda x, axis, keepdims: x.prod(axis, widest(x), keepdims=keepdims),
    "mean": mean,
    "var": var,
    "max": lambda x, axis, keepdims: x.max(axis, keepdims=keepdims),
    "min": lambda x, axis, keepdims: x.min(axis, keepdims=keepdims),
    "argmin": lambda x, axis, keepdims: x.argmin(axis, keepdims=keepdims),
    "any": lambda x, axis, keepdims: x.any(axis, keepdims=keepdims),
    "all": lambda x, axis, keepdims: x.all(axis, keepdims=keepdims),
}
