"""The signatures of ops that work on each element alone."""

from typing import Protocol

from treadle_interfaces.tensors import TensorLike
from treadle_interfaces.values import Scalar


class ElementwiseOps(Protocol):
    def add(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a + b`. Integers wrap."""

    def sub(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a - b`. Integers wrap."""

    def mul(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a * b`. Integers wrap."""

    def div(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a / b`, for floats."""

    def minimum(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The lesser of each pair, or NaN if either is."""

    def maximum(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The greater of each pair, or NaN if either is."""

    def compare(self, a: TensorLike | Scalar, b: TensorLike | Scalar, relation: str) -> TensorLike:
        """Bools, by one of `== != < <= > >=`, which also work between tensors."""

    def abs(self, x: TensorLike) -> TensorLike:
        """The magnitude of each float or integer."""

    def log(self, x: TensorLike) -> TensorLike:
        """The natural logarithm."""

    def exp(self, x: TensorLike) -> TensorLike:
        """`e ** x`."""

    def sqrt(self, x: TensorLike) -> TensorLike:
        """The square root."""

    def tanh(self, x: TensorLike) -> TensorLike:
        """The hyperbolic tangent."""

    def relu(self, x: TensorLike) -> TensorLike:
        """`maximum(x, 0)`."""

    def silu(self, x: TensorLike) -> TensorLike:
        """`x * sigmoid(x)`, which is 0 at `-inf`."""

    def silu_mul(self, gate: TensorLike, up: TensorLike) -> TensorLike:
        """`silu(gate) * up`."""

    def gelu(self, x: TensorLike, approximate: str = "none") -> TensorLike:
        """The exact form, or with `approximate="tanh"` the one that GPT-2 uses."""

    def where(
        self, condition: TensorLike, a: TensorLike | Scalar, b: TensorLike | Scalar
    ) -> TensorLike:
        """`a` where the bool `condition` holds, and `b` elsewhere."""
