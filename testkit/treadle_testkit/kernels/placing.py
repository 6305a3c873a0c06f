"""The mock's kernels for ops that copy elements to new places."""

from typing import Any

import numpy as np

from treadle.ops import ranges
from treadle.ops.placing import margins
from treadle_interfaces import Scalar
from treadle_testkit.arrays import Array, Kernels, check_range


def _positions(op: str, indices: Array, size: int) -> Array:
    return check_range(op, "index", indices, -size, size)


def take(x: Array, indices: Array, axis: int) -> Any:
    return x.take(_positions("take", indices, x.shape[axis]), axis)


def take_along_axis(x: Array, indices: Array, axis: int) -> Any:
    return np.take_along_axis(x, _positions("take_along_axis", indices, x.shape[axis]), axis)


def scatter(x: Array, axis: int, index: Array, src: Array | Scalar) -> Any:
    places = list(np.indices(index.shape).reshape(index.ndim, index.size))
    values = src[tuple(places)] if isinstance(src, np.ndarray) else np.full(index.size, src)
    places[axis] = _positions("scatter", index, x.shape[axis]).ravel()
    # NumPy does not promise which of equal indices wins, so only the last is kept.
    backwards = np.ravel_multi_index(places, x.shape, mode="wrap")[::-1]
    targets, last = np.unique(backwards, return_index=True)
    result = x.copy()
    result.flat[targets] = values[::-1][last]
    return result


def pad(x: Array, pad: tuple[int, ...], mode: str, value: Scalar) -> Any:
    if not x.ndim:
        return x
    amounts = np.array(margins(pad, x.ndim))
    added = amounts.clip(0)
    kept = tuple(slice(before or None, -after or None) for before, after in added - amounts)
    if mode == "constant":
        return np.pad(x[kept], added, constant_values=np.array(value, x.dtype))
    if mode == "circular":
        return np.pad(x[kept], added, "wrap")
    return np.pad(x, added, "reflect" if mode == "reflect" else "edge")[kept]


KERNELS: Kernels = {
    "arange": ranges.values,
    "take": take,
    "take_along_axis": take_along_axis,
    "scatter": scatter,
    "tile": lambda x, repetitions: np.tile(x, repetitions),
    "repeat": lambda x, repeats, axis: x.repeat(repeats, axis),
    "pad": pad,
    "tril": lambda x, k: np.tril(x, k),
    "triu": lambda x, k: np.triu(x, k),
}
