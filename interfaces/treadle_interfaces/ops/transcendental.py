"""The signatures of elementwise powers, logarithms, and circular and hyperbolic functions."""

from typing import Protocol

from treadle_interfaces.tensors import TensorLike
from treadle_interfaces.values import Scalar


class TranscendentalOps(Protocol):
    def pow(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a ** b`. Integers wrap, and their negative powers are cut toward zero."""

    def rsqrt(self, x: TensorLike) -> TensorLike:
        """`1 / sqrt(x)`."""

    def hypot(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`sqrt(a * a + b * b)`, with no overflow on the way."""

    def expm1(self, x: TensorLike) -> TensorLike:
        """`exp(x) - 1`, accurate near 0."""

    def log1p(self, x: TensorLike) -> TensorLike:
        """`log(1 + x)`, accurate near 0."""

    def log2(self, x: TensorLike) -> TensorLike:
        """The logarithm to base 2, which is exact for powers of 2."""

    def log10(self, x: TensorLike) -> TensorLike:
        """The logarithm to base 10."""

    def logaddexp(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`log(exp(a) + exp(b))`, with no overflow on the way."""

    def softplus(self, x: TensorLike) -> TensorLike:
        """`log(1 + exp(x))`, with no overflow on the way."""

    def sigmoid(self, x: TensorLike) -> TensorLike:
        """`1 / (1 + exp(-x))`."""

    def erf(self, x: TensorLike) -> TensorLike:
        """The error function."""

    def sin(self, x: TensorLike) -> TensorLike:
        """The sine of an angle in radians."""

    def cos(self, x: TensorLike) -> TensorLike:
        """The cosine of an angle in radians."""

    def tan(self, x: TensorLike) -> TensorLike:
        """The tangent of an angle in radians."""

    def asin(self, x: TensorLike) -> TensorLike:
        """The inverse sine, from -pi / 2 to pi / 2."""

    def acos(self, x: TensorLike) -> TensorLike:
        """The inverse cosine, from 0 to pi."""

    def atan(self, x: TensorLike) -> TensorLike:
        """The inverse tangent, from -pi / 2 to pi / 2."""

    def atan2(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The angle of the point whose y is `a` and whose x is `b`, from -pi to pi."""

    def sinh(self, x: TensorLike) -> TensorLike:
        """The hyperbolic sine."""

    def cosh(self, x: TensorLike) -> TensorLike:
        """The hyperbolic cosine."""

    def asinh(self, x: TensorLike) -> TensorLike:
        """The inverse hyperbolic sine."""

    def acosh(self, x: TensorLike) -> TensorLike:
        """The inverse hyperbolic cosine."""

    def atanh(self, x: TensorLike) -> TensorLike:
        """The inverse hyperbolic tangent."""
