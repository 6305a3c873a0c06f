"""What a record of an op holds, and the pieces that the records of several groups share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle_interfaces import (
    ComputeBackend,
    DataType,
    DTypeError,
    ShapeError,
    TreadleError,
)
from treadle_testkit.conformance.samples import Arguments, Array, Draw
from treadle_testkit.helpers import TOLERANCES, Tolerance

Refusals: TypeAlias = list[tuple[type[TreadleError], list[Any]]]
"""Errors, each with arguments that must raise it."""

FLOATS = tuple(dtype for dtype in DataType if dtype.is_float)
NUMBERS = tuple(dtype for dtype in DataType if dtype is not DataType.BOOL)
ALL = tuple(DataType)


def exact(dtype: str) -> Tolerance:
    return Tolerance()


def rounded(dtype: str) -> Tolerance:
    """Computed in float32 or wider, and rounded once."""
    return TOLERANCES.get(dtype, Tolerance())


def rounded_twice(dtype: str) -> Tolerance:
    rtol, atol = rounded(dtype)
    return Tolerance(2 * rtol, atol)


def weighted(dtype: str) -> Tolerance:
    """A weighted mean of values near 1, whose weights a tensor core takes rounded to the dtype."""
    rtol, _ = rounded(dtype)
    return Tolerance(rtol, 2 * rtol)


class Known(NamedTuple):
    """Arguments with their right values, written out. They pin the reference and the backends."""

    about: str
    args: Arguments
    expected: Any
    within: float = 1e-6


@dataclass(frozen=True)
class OpRecord:
    name: str
    reference: Callable[..., Any]
    """The op's definition in float64. It shares no code with any backend."""
    sample: Callable[[Draw], Arguments]
    bad: Refusals
    dtypes: Sequence[DataType] = FLOATS
    tolerance: Callable[[str], Tolerance] = rounded
    known: Sequence[Known] = field(kw_only=True)
    mixes: bool = field(default=False, kw_only=True)
    """Whether it takes weights, caches or indices, whose dtypes are their own."""

    def example_count(self, usual: int) -> int:
        """How many random cases it needs in each dtype."""
        return usual

    @property
    def usual_dtype(self) -> DataType:
        """For a test that needs only one."""
        common = DataType.FLOAT32, DataType.INT32, *self.dtypes
        return next(dtype for dtype in common if dtype in self.dtypes)

    def example(self, seed: int, case: int = 0) -> Arguments:
        return self.sample(Draw([seed], case, self.usual_dtype, ()))

    def run(self, backend: ComputeBackend, *args: Any, **keywords: Any) -> Any:
        return getattr(backend.ops, self.name)(*args, **keywords)


def by_rows(fn: Callable[[Array], Any], x: Array, axis: int = -1) -> Array:
    rows = np.moveaxis(x, axis, -1)
    result = np.empty(rows.shape)
    for at in np.ndindex(rows.shape[:-1]) if x.size else ():
        result[at] = fn(rows[at])
    return np.moveaxis(result, -1, axis)


def shares(row: Array) -> Any:
    row = row - max(row[np.isfinite(row)], default=0)  # A huge offset would swallow the log.
    whole = np.logaddexp.reduce(row)
    return np.zeros_like(row) if whole == -np.inf else np.exp(row - whole)


def f32(values: Any, *shape: int) -> Array:
    return np.array(values, np.float32).reshape(shape or np.shape(values))


def f16(values: Any) -> Array:
    return np.array(values, np.float16)


def i32(values: Any) -> Array:
    return np.array(values, np.int32)


def float_ones(*shape: int) -> Array:
    return np.ones(shape, np.float32)


def int_zeros(*shape: int) -> Array:
    return np.zeros(shape, np.int32)


def trues(*shape: int) -> Array:
    return np.ones(shape, np.bool_)


TWO_BY_TWO = f32([[1, 2], [3, 4]])
NOT_FLOAT: Refusals = [(DTypeError, [int_zeros(3)]), (DTypeError, [2.0])]
NO_AXIS: Refusals = [(ShapeError, [float_ones(2, 3), 2]), (ShapeError, [float_ones(2, 3), -3])]
