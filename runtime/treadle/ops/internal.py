"""Ops behind tensor methods and the factory. Every engine has them."""

from typing import Any

from treadle.core.layout import Layout, QuantLayout, Shape, dense, packed
from treadle.ops import checks
from treadle.ops.elementwise import as_input
from treadle.ops.formulas import Formula, formula_of, same
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, Scalar


def copying(source: Layout | Scalar, dtype: DataType) -> Formula:
    """The formula that converts a tensor to `dtype`, or fills one with a number."""
    return formula_of(same, dtype, as_input(source, dtype))


@Op
def copy(x: Any, dtype: Any) -> Call:
    dtype = DataType.parse(dtype)
    out = dense(checks.tensor("x", x).shape, dtype)
    return gives(out, dtype=dtype, formula=copying(x, dtype))


@Op
def full(shape: Shape, value: Any, dtype: Any) -> Call:
    dtype = DataType.parse(dtype)
    value = checks.held(checks.scalar("value", value, dtype), dtype)
    return gives(dense(shape, dtype), value=value, dtype=dtype, formula=copying(value, dtype))


@Op
def dequantize(weight: QuantLayout) -> Call:
    return gives(dense(weight.shape, DataType.FLOAT32))


@Op
def pack(weight: Layout, arrangement: Shape, nbytes: int) -> Call:
    """Only an engine whose `packing` or `matrix_packing` asks for it has this."""
    return gives(packed(weight.shape, weight.dtype, arrangement, nbytes))
