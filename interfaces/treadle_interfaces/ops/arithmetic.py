"""The signatures of elementwise signs, rounding, division, comparisons and bits."""

from typing import Protocol

from treadle_interfaces.tensors import TensorLike
from treadle_interfaces.values import Scalar


class ArithmeticOps(Protocol):
    def subtract(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The Array API's name for `sub`."""

    def multiply(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The Array API's name for `mul`."""

    def divide(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The Array API's name for `div`."""

    def positive(self, x: TensorLike) -> TensorLike:
        """A copy of `x`."""

    def negative(self, x: TensorLike) -> TensorLike:
        """`-x`. Integers wrap."""

    def square(self, x: TensorLike) -> TensorLike:
        """`x * x`. Integers wrap."""

    def reciprocal(self, x: TensorLike) -> TensorLike:
        """`1 / x`, for floats."""

    def sign(self, x: TensorLike) -> TensorLike:
        """-1, 0 or 1, and NaN for NaN."""

    def signbit(self, x: TensorLike) -> TensorLike:
        """Whether a float's sign bit is set, as it is in -0.0."""

    def copysign(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The magnitude of `a` with the sign of `b`."""

    def clip(
        self,
        x: TensorLike,
        min: TensorLike | Scalar | None = None,
        max: TensorLike | Scalar | None = None,
    ) -> TensorLike:
        """`x` raised to `min` and then lowered to `max`, or NaN if any of them is."""

    def round(self, x: TensorLike) -> TensorLike:
        """The nearest whole number. Ties go to the even one."""

    def floor(self, x: TensorLike) -> TensorLike:
        """The greatest whole number that is not above `x`."""

    def ceil(self, x: TensorLike) -> TensorLike:
        """The least whole number that is not below `x`."""

    def trunc(self, x: TensorLike) -> TensorLike:
        """`x` without its fraction."""

    def floor_divide(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a // b`, as in Python. An integer divided by 0 gives 0."""

    def remainder(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a % b`, with the sign of `b`. For a `b` of 0, integers give 0 and floats NaN."""

    def nextafter(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The value of the dtype that follows `a` in the direction of `b`."""

    def isnan(self, x: TensorLike) -> TensorLike:
        """Whether each element is NaN."""

    def isinf(self, x: TensorLike) -> TensorLike:
        """Whether each element is `inf` or `-inf`."""

    def isfinite(self, x: TensorLike) -> TensorLike:
        """Whether each element is neither infinite nor NaN."""

    def equal(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a == b`, as bools."""

    def not_equal(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a != b`, as bools."""

    def less(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a < b`, as bools."""

    def less_equal(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a <= b`, as bools."""

    def greater(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a > b`, as bools."""

    def greater_equal(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a >= b`, as bools."""

    def logical_and(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a & b`, for bools."""

    def logical_or(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a | b`, for bools."""

    def logical_xor(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a ^ b`, for bools."""

    def logical_not(self, x: TensorLike) -> TensorLike:
        """`~x`, for bools."""

    def bitwise_and(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a & b`, for integers or bools."""

    def bitwise_or(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a | b`, for integers or bools."""

    def bitwise_xor(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a ^ b`, for integers or bools."""

    def bitwise_invert(self, x: TensorLike) -> TensorLike:
        """`~x`, for integers or bools."""

    def bitwise_left_shift(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a << b`. A count that is negative, or the dtype's width or more, gives 0."""

    def bitwise_right_shift(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a >> b`. A count that is negative, or the width or more, gives 0, or -1 if `a < 0`."""
