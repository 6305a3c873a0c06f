"""The op behind `factory.arange`. An engine that lacks it is given the values by upload."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.core.layout import dense
from treadle.ops import checks
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, DTypeError, InvalidArgumentError


@Op
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Call:
    """Element i is `start + i * step`, worked out in float64 or int64.

    Engines get those two as floats if `dtype` is a float type. `stop` becomes the end of i.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    for name, number in ("start", start), ("stop", stop), ("step", step):
        checks.number(name, number, "finite", math.isfinite)
    if step == 0:
        raise InvalidArgumentError("step must not be zero")
    is_whole = all(isinstance(number, int) for number in (start, stop, step))
    default = DataType.INT64 if is_whole else DataType.FLOAT32
    dtype = default if dtype is None else DataType.parse(dtype)
    if dtype is DataType.BOOL:
        raise DTypeError("dtype must be a float or integer type, got bool")

    steps = Fraction(stop - start, step) if is_whole else (stop - start) / step
    count = math.ceil(min(max(steps, 0), 2**63))
    out = dense((count,), dtype)
    wide = dtype if dtype.is_float else DataType.INT64
    start, step = checks.scalar("start", start, wide), checks.scalar("step", step, wide)
    if count:
        checks.scalar("the first value", start, dtype)
        checks.scalar("the last value", start + (count - 1) * step, dtype)
    return gives(out, start=start, stop=count, step=step, dtype=dtype)


def values(start: float, stop: int, step: float, dtype: DataType) -> NDArray[Any]:
    """From a checked call's arguments."""
    return np.asarray(start + np.arange(stop) * step)
