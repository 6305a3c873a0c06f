"""What a composition is written with.

A composition builds an op from other ops, for an engine whose `prepare` declines it. It stands
beside the op's rule, under `@the_op.composed(needs=...)`, and takes a `Composer` and then the op's
checked arguments. Each step is an ordinary op, so graphs, cancelling and the memory limit all work
as usual.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from treadle.core.layout import QuantLayout, Shape
from treadle.ops.op import Op
from treadle_interfaces import DataType

Value: TypeAlias = Any
"""A tensor. `TensorLike` lacks the `layout` and `alias` that compositions use."""

BOUNDS = "stack max mul"
"""The ops that `at_least` and `at_most` need."""


class Composer:
    """A backend's ops, as attributes, and some steps that many compositions share."""

    def __init__(self, apply: Callable[[Op, tuple[Any, ...]], Any], ops: object, full: Op) -> None:
        self.apply, self._ops, self._full = apply, ops, full

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def cast(self, dtype: DataType, x: Value) -> Value:
        return x if x.dtype is dtype else x.to_dtype(dtype)

    def wide(self, x: Value) -> Value:
        """As float32."""
        if isinstance(x.layout, QuantLayout):
            return x.dequantize()
        return self.cast(DataType.FLOAT32, x)

    def full(self, shape: Shape, value: float, dtype: DataType) -> Value:
        return self.apply(self._full, (shape, value, dtype))

    def at_least(self, x: Value, floor: float) -> Value:
        """`maximum(x, floor)`, for an engine that has only the reduction `max`."""
        pair = self.stack([x.reshape(x.size), self.full((x.size,), floor, x.dtype)])
        return self.max(pair, 0).reshape(x.shape)

    def at_most(self, x: Value, ceiling: float) -> Value:
        return -self.at_least(self.mul(x, -1), -ceiling)

    def shifted(self, x: Value, bias: Value | None) -> Value:
        """With the bias added, if there is one."""
        return x if bias is None else x + self.wide(bias)
