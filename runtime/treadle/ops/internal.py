"""Ops behind tensor methods and the factory. Every engine has them."""

from typing import Any

from treadle.core.layout import QuantLayout, Shape, dense
from treadle.ops import checks
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType


@Op
def copy(x: Any, dtype: Any) -> Call:
    dtype = DataType.parse(dtype)
    return gives(dense(checks.tensor("x", x).shape, dtype), dtype=dtype)


@Op
def full(shape: Shape, value: Any, dtype: Any) -> Call:
    dtype = DataType.parse(dtype)
    value = checks.held(checks.scalar("value", value, dtype), dtype)
    return gives(dense(shape, dtype), value=value, dtype=dtype)


@Op
def dequantize(weight: QuantLayout) -> Call:
    return gives(dense(weight.shape, DataType.FLOAT32))
