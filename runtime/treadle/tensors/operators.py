"""A tensor's operators and reduction methods. Each is an op of the backend that owns it."""

from typing import Any, Self

import numpy as np

from treadle.ops import PUBLIC, Op, arithmetic, elementwise, products, transcendental
from treadle.tensors.memory import Buffer
from treadle_interfaces import DataType, TensorLike, UnsupportedError
from treadle_interfaces.values import Axes


def _unary(op: Op) -> Any:
    def method(self: "Operators") -> Any:
        return self.buffer.owner.apply(op, (self,))

    return method


def _binary(op: Op) -> tuple[Any, Any]:
    """The operator, and its reflection."""

    def method(self: "Operators", other: Any) -> Any:
        return self.buffer.owner.apply(op, (self, other))

    def reflected(self: "Operators", other: Any) -> Any:
        return self.buffer.owner.apply(op, (other, self))

    return method, reflected


def _comparison(relation: str) -> Any:
    def method(self: "Operators", other: Any) -> Any:
        if not isinstance(other, Operators | int | float | np.generic | np.ndarray | list):
            return NotImplemented
        return self.buffer.owner.apply(elementwise.compare, (self, other, relation))

    return method


def _reduction(name: str) -> Any:
    op = PUBLIC[name]

    def method(self: "Operators", axis: Axes = None, keepdims: bool = False, **others: Any) -> Any:
        if others:
            from_numpy = "out" in others  # As `np.sum(tensor)` passes.
            advice = ". NumPy's own functions need a copy from to_numpy()" if from_numpy else ""
            raise TypeError(f"{name}: takes axis and keepdims, not {', '.join(others)}{advice}")
        return self.buffer.owner.apply(op, (self, axis, keepdims))

    return method


class Operators:
    __slots__ = ()
    __array_priority__ = 1000  # So that `np.float32(2) * tensor` is the tensor's to compute.

    buffer: Buffer
    layout: Any

    def _apply(self, op: Op, *args: Any) -> Self:
        result: Self = self.buffer.owner.apply(op, (self, *args))
        return result

    __add__, __radd__ = _binary(elementwise.add)
    __sub__, __rsub__ = _binary(elementwise.sub)
    __mul__, __rmul__ = _binary(elementwise.mul)
    __truediv__, __rtruediv__ = _binary(elementwise.div)
    __floordiv__, __rfloordiv__ = _binary(arithmetic.floor_divide)
    __mod__, __rmod__ = _binary(arithmetic.remainder)
    __and__, __rand__ = _binary(arithmetic.bitwise_and)
    __or__, __ror__ = _binary(arithmetic.bitwise_or)
    __xor__, __rxor__ = _binary(arithmetic.bitwise_xor)
    __lshift__, __rlshift__ = _binary(arithmetic.bitwise_left_shift)
    __rshift__, __rrshift__ = _binary(arithmetic.bitwise_right_shift)
    __rpow__ = _binary(transcendental.pow)[1]
    __abs__ = _unary(elementwise.abs)
    __pos__ = _unary(arithmetic.positive)
    __invert__ = _unary(arithmetic.bitwise_invert)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, elementwise.RELATIONS)
    __hash__ = object.__hash__
    sum, mean, max, min = map(_reduction, ("sum", "mean", "max", "min"))

    def __pow__(self, other: Any) -> Self:
        keeps_dtype = type(other) is int or (type(other) is float and self.layout.dtype.is_float)
        if keeps_dtype and other == 2:  # The commonest, and far cheaper this way.
            return self._apply(arithmetic.square)
        return self._apply(transcendental.pow, other)

    def __neg__(self) -> Self:
        if self.layout.dtype in (DataType.UINT8, DataType.UINT32):
            return self._apply(arithmetic.negative)
        return self._apply(elementwise.mul, -1)  # Which even the smallest engine has.

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __round__(self, ndigits: int | None = None) -> Self:
        if ndigits:
            raise UnsupportedError(
                "round: a tensor rounds only to whole numbers. For one value, use "
                f"round(x.item(), {ndigits}), and for several, x.to_numpy().round({ndigits})"
            )
        return self._apply(arithmetic.round)

    def __matmul__(self, other: TensorLike) -> Self:
        return self._apply(products.matmul, other, False)

    def __rmatmul__(self, other: Any) -> Any:
        return self.buffer.owner.apply(products.matmul, (other, self, False))
