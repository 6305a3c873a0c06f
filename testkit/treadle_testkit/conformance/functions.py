"""The record of an elementwise function, which follows from its reference and a few values."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf, nan, pi
from typing import Any

import numpy as np

from treadle_interfaces import DataType, DTypeError, ShapeError
from treadle_testkit.conformance.record import FLOATS, Known, OpRecord, Refusals
from treadle_testkit.conformance.samples import Arguments, Array, Draw, Shape
from treadle_testkit.helpers import TOLERANCES, Tolerance

INTEGERS = tuple(dtype for dtype in DataType if dtype.is_integer)
BOOLS = (DataType.BOOL,)

_KINDS = DataType.FLOAT32, DataType.INT32, DataType.BOOL
_FLOAT_EDGES = 0, 1e-30, 1e-7, 0.5, 1, 1.5, 2, 2.5, 3, pi, 89, 2**23 + 1, 1e22, 3e38, inf
_INTEGER_EDGES = 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100


def few_ulps(dtype: str) -> Tolerance:
    """Four units in float32's last place, and one in a half type's. Below 1e-37, 0 will do."""
    if dtype not in TOLERANCES:
        return Tolerance()
    rtol = 4 * 2**-23 if dtype == "float32" else TOLERANCES[dtype].rtol
    return Tolerance(rtol, 2**-24 if dtype == "float16" else 1e-37)


def edges(dtype: DataType) -> Array:
    """The values at which a function is most often wrong."""
    if dtype is DataType.BOOL:
        return np.array([False, True])
    if dtype.is_float:
        sizes = np.array(_FLOAT_EDGES)
        with np.errstate(over="ignore"):
            return np.array([*sizes, *-sizes, nan]).astype(dtype.numpy)
    bounds = np.iinfo(dtype.numpy)
    values = np.array([*_INTEGER_EDGES, -1, -2, -7, bounds.min, bounds.max])
    return values[values >= bounds.min].astype(dtype.numpy)


def _values(draw: Draw, shape: Shape) -> Array:
    """Mostly ordinary values, among edges and floats of every size."""
    values = draw.array(shape, 2)
    if draw.dtype.is_float:
        sizes = 10 ** draw.random.uniform(-4, 4, shape) if draw.pick(False, True) else 1
        with np.errstate(over="ignore"):
            values = np.asarray(values.astype(np.float64) * sizes).astype(draw.dtype.numpy)
    is_edge = draw.random.random(shape) < 0.2
    return np.where(is_edge, draw.random.choice(edges(draw.dtype), shape), values)


def _draw_operands(names: Sequence[str], draw: Draw) -> Arguments:
    shape = draw.shape()
    operands: list[Any] = [_values(draw, shape)]
    if len(names) == 2:
        number = 1.5 if draw.dtype.is_float else 3 if draw.dtype.is_integer else True
        part = _values(draw, draw.part_of(shape))
        operands.insert(draw.pick(0, 1), draw.pick(part, part, number))
    return dict(zip(names, operands, strict=True))


def _refusals(count: int, dtypes: Sequence[DataType]) -> Refusals:
    ones = {kind: np.ones(3, kind.numpy) for kind in _KINDS}
    bad: Refusals = [(DTypeError, [1] * count)]
    bad += [(DTypeError, [ones[kind]] * count) for kind in _KINDS if kind not in dtypes]
    if count == 2:
        taken = next(ones[kind] for kind in _KINDS if kind in dtypes)
        bad += [(ShapeError, [taken, taken[:2]]), (DTypeError, list(ones.values())[:2])]
    return bad


class FunctionRecord(OpRecord):
    """Of an elementwise function of `x`, or of `a` and `b`. Each is also tried on all `edges`."""

    def example_count(self, usual: int) -> int:
        return min(usual, 6)  # Strides and sizes are the work of one kernel that all of them share.

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.reference).parameters)


def function(
    name: str,
    reference: Callable[..., Any],
    known: Mapping[Any, float],
    dtypes: Sequence[DataType] = FLOATS,
    tolerance: Callable[[str], Tolerance] = few_ulps,
) -> FunctionRecord:
    """`known` gives the results for some values of `x`, or for some pairs `(a, b)`."""
    kind = next(kind for kind in _KINDS if kind in dtypes)
    columns = np.array(list(known), kind.numpy).reshape(len(known), -1).T
    is_unary = len(columns) == 1
    names = ["x"] if is_unary else ["a", "b"]
    return FunctionRecord(
        name,
        (lambda x: reference(x)) if is_unary else (lambda a, b: reference(a, b)),
        partial(_draw_operands, names),
        _refusals(len(names), dtypes),
        dtypes,
        tolerance,
        known=[Known("written out", dict(zip(names, columns, strict=True)), list(known.values()))],
    )
