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

    def log_softmax(self, x: TensorLike, axis: int = -1) -> TensorLike:
        """The log of `softmax`, without its underflow. A row that is all `-inf` stays so."""

    def cumulative_sum(
        self, x: TensorLike, axis: int | None = None, include_initial: bool = False
    ) -> TensorLike:
        """Running sums, after a zero if `include_initial`. Only a vector needs no `axis`."""

    def sort(
        self, x: TensorLike, axis: int = -1, descending: bool = False, stable: bool = True
    ) -> TensorLike:
        """NaN ranks highest. Equal values keep their order, whatever `stable` says."""

    def argsort(
        self, x: TensorLike, axis: int = -1, descending: bool = False, stable: bool = True
    ) -> TensorLike:
        """The int64 indices of the values that `sort` gives."""
