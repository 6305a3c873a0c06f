"""The signatures of ops that work along an axis."""

from typing import Protocol

from treadle_interfaces.tensors import TensorLike


class RowOps(Protocol):
    def softmax(self, x: TensorLike, axis: int = -1) -> TensorLike:
        """A row that is all `-inf` gives zeros."""

    def layer_norm(
        self, x: TensorLike, weight: TensorLike, bias: TensorLike | None = None, eps: float = 1e-5
    ) -> TensorLike:
        """Normalize the last axis to mean 0 and variance 1, then scale and shift."""

    def rms_norm(self, x: TensorLike, weight: TensorLike, eps: float = 1e-6) -> TensorLike:
        """Divide the last axis by its root mean square, then scale."""

    def add_rms_norm(
        self, x: TensorLike, residual: TensorLike, weight: TensorLike, eps: float = 1e-6
    ) -> tuple[TensorLike, TensorLike]:
        """`rms_norm(x + residual, weight)` and `x + residual`."""

    def sum(self, x: TensorLike, axis: int | None = None, keepdims: bool = False) -> TensorLike:
        """Integers and bools add up to int64."""

    def mean(self, x: TensorLike, axis: int | None = None, keepdims: bool = False) -> TensorLike:
        """The average along one axis, or of all the elements."""

    def max(self, x: TensorLike, axis: int | None = None, keepdims: bool = False) -> TensorLike:
        """The largest value along one axis, or of all the elements."""
