"""Random arguments for ops. Sizes are small, odd, and either side of a vector's width."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle_interfaces import DataType

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Arguments: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]

SMALL = 1, 2, 3, 5
LONG = 1, 2, 7, 8, 15, 16, 17, 33, 64, 67, 130


class Pages(NamedTuple):
    """A cache's contents, each `[pages, page_size, kv_heads, dim]`."""

    keys: Array
    values: Array


class Draw:
    """One case's source of randomness.

    Case 1 of every op is empty and case 2 has the fewest axes that the op allows, so that even a
    short run has them. Weights and indices take their dtypes in turn from `mixed`.
    """

    def __init__(self, seed: Sequence[int], case: int, dtype: DataType, mixed: Sequence[DataType]):
        self.random, self.dtype = np.random.default_rng([*seed, case]), dtype
        self.is_empty, self.is_flat = case == 1, case == 2
        # One weight type and one index type for each case keep the number of kernels small.
        floats = [each for each in mixed if each.is_float]
        integers = [each for each in mixed if each.is_integer]
        self.weight_type = floats[case % len(floats)] if floats else dtype
        self.index_type = integers[case % len(integers)] if integers else DataType.INT32

    def pick(self, *options: T) -> T:
        return options[self.random.integers(len(options))]

    def count(self) -> int:
        return 0 if self.is_empty else self.pick(*SMALL)

    def shape(self, least: int = 0, filled: bool = False) -> Shape:
        """When `filled`, the last axis is never empty."""
        if self.is_flat:
            return (self.pick(*LONG),) * least
        if self.is_empty:
            return self.pick((0, 3), (2, 0, 3), *(() if filled else ((3, 0), (0,))))
        return (*(self.pick(*SMALL) for _ in range(self.pick(0, 1, 1, 2))), self.pick(*LONG))

    def array(self, shape: Shape, spread: float = 1, dtype: DataType | None = None) -> Array:
        """Now and then it repeats along an axis, with a stride of zero."""
        dtype, core = dtype or self.dtype, list(shape)
        if len(shape) > 1 and self.random.random() < 0.15:
            core[self.random.integers(len(shape) - 1)] = 1
        values: Any = self.random.normal(0, spread, core)
        if dtype is DataType.BOOL:
            values = values > -0.3
        elif dtype.is_integer:
            bounds = np.iinfo(dtype.numpy)
            low, high = max(bounds.min, -(2**54)), min(bounds.max, 2**54)
            values = self.random.integers(low, high, core, endpoint=True)
        return np.broadcast_to(np.asarray(values).astype(dtype.numpy), shape)

    def weight(self, *shape: int, spread: float = 1) -> Array:
        return self.array(shape, spread, self.weight_type)

    def indices(self, values: Any) -> Array:
        values = np.asarray(values, np.int64)
        fits = (values.astype(self.index_type.numpy) == values).all()
        return np.asarray(values, self.index_type.numpy if fits else np.int32)

    def part_of(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        start = self.pick(0, 0, int(self.random.integers(len(shape) + 1)))
        return tuple(self.pick(size, size, size, 1) for size in shape[start:])

    def axis(self, ndim: int) -> int:
        return int(self.random.integers(-ndim, ndim))
