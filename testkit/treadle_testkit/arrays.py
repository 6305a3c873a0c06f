"""What the mock's kernels share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.ops.checks import out_of_range

Array: TypeAlias = NDArray[Any]
Kernels: TypeAlias = dict[str, Callable[..., Any]]


def check_range(op: str, what: str, values: Array, low: int, end: int) -> Array:
    values = values.astype(np.int64)
    for value in values[(values < low) | (values >= end)][:1]:
        raise out_of_range(op, what, int(value), low, end)
    return values
