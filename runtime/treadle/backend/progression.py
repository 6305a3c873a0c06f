"""The values of `arange`. The host works them out, so every backend gives the same ones."""

import math
from fractions import Fraction
from functools import cache, lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.core.layout import Layout, dense
from treadle.ops import checks
from treadle_interfaces import DataType, DTypeError, DTypeLike, InvalidArgumentError

BATCH = 1 << 16
"""The most values that are made at once. So few stay in the cache until they are uploaded."""


class Progression(NamedTuple):
    start: Any
    step: Any
    """With `start`: both int64 or both float64."""
    layout: Layout

    @staticmethod
    def of(start: Any, stop: Any, step: Any, dtype: DTypeLike | None) -> "Progression":
        """From `arange`'s arguments, which it checks."""
        start, stop = (0, start) if stop is None else (start, stop)
        try:
            numbers = _plain("start", start), _plain("stop", stop), _plain("step", step)
            return _progression(*numbers, None if dtype is None else DataType.parse(dtype))
        except InvalidArgumentError as error:
            raise type(error)(f"arange: {error}") from None

    def part(self, first: int, count: int) -> NDArray[Any]:
        numbers = _counting(self.start.dtype)[:count]
        if self.start.dtype == np.int64:  # Where this wraps, it wraps back.
            steps = numbers if self.step == 1 else numbers * self.step
            return steps + (self.start + first * self.step)  # type: ignore[no-any-return]
        values: NDArray[Any] = numbers + first
        values *= self.step
        values += self.start
        return values


@cache
def _counting(dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.arange(BATCH, dtype=dtype)


def _plain(name: str, value: Any) -> float:
    if isinstance(value, int | Integral):
        return int(value)
    if not isinstance(value, Real):
        raise DTypeError(f"{name} must be a number, got {value!r}")
    return checks.number(name, float(value), "finite", math.isfinite)


@lru_cache(256, typed=True)
def _progression(start: Any, stop: Any, step: Any, dtype: DataType | None) -> Progression:
    if step == 0:
        raise InvalidArgumentError("step must not be zero")
    is_whole = all(isinstance(number, int) for number in (start, stop, step))
    dtype = dtype or (DataType.INT64 if is_whole else DataType.FLOAT32)
    if dtype is DataType.BOOL:
        raise DTypeError("dtype must be a float or integer type, got bool")
    for name, number in ("start", start), ("stop", stop), ("step", step):
        checks.number(name, number, "finite", math.isfinite)
    steps = Fraction(stop - start, step) if is_whole else (stop - start) / step
    layout = dense((math.ceil(min(max(steps, 0), 2**63)),), dtype)
    if dtype.is_float:
        return Progression(np.float64(start), np.float64(step), layout)
    start, step = (
        checks.scalar(name, number, DataType.INT64)
        for name, number in (("start", start), ("step", step))
    )
    if layout.size:
        checks.scalar("the first value", start, dtype)
        checks.scalar("the last value", start + (layout.size - 1) * step, dtype)
    return Progression(np.int64(start), np.int64(step), layout)
