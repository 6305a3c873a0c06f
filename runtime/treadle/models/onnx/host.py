"""NumPy in the place of a backend's ops and factory, for arithmetic on shapes.

Nothing here makes an array much larger than its arguments, since the memory limit would miss it.
"""

from math import prod
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from treadle import DataType, DTypeLike, TensorFactory, TensorOps
from treadle.models.onnx.contract import Context
from treadle.models.onnx.ir import HOST_SIZE, Array

_SAME_IN_NUMPY = """
    add subtract multiply divide floor_divide remainder negative abs sign minimum maximum clip
    floor ceil trunc round sqrt reciprocal pow where
    equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    sum prod max min any all take concat stack squeeze expand_dims broadcast_to flip
"""


def _split(x: Array, sizes: list[int], axis: int = 0) -> list[Array]:
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError("the sizes do not add up")
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _full(shape: tuple[int, ...], value: Any, dtype: DTypeLike = "float32") -> Array:
    return np.broadcast_to(np.array(value, DataType.parse(dtype).numpy), shape)


def _arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Array:
    """Of integers only: `range` refuses floats, whose rounding is the device's to decide."""
    bounds: Any = (start,) if stop is None else (start, stop, step)
    if len(numbers := range(*bounds)) > HOST_SIZE:
        raise ValueError("too many for the host")
    return np.array(numbers, DataType.parse(dtype or "int64").numpy)


_OPS = SimpleNamespace(
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    sub=np.subtract,
    mul=np.multiply,
    div=np.divide,
    permute=np.transpose,
    split=_split,
)
_FACTORY = SimpleNamespace(full=_full, arange=_arange, from_numpy=np.asarray)


def host_context() -> Context:
    return Context(cast(TensorOps, _OPS), cast(TensorFactory, _FACTORY), may_read=False)


def fits_host(value: Any) -> bool:
    return prod(value.shape) <= HOST_SIZE
