"""The signatures of reductions."""

from typing import Protocol

from treadle_interfaces.tensors import TensorLike
from treadle_interfaces.values import Axes


class ReductionOps(Protocol):
    def sum(self, x: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """Integers and bools add up to int64."""

    def prod(self, x: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """Integers and bools multiply to int64. The product of nothing is 1."""

    def mean(self, x: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """The average along the axes."""

    def var(
        self, x: TensorLike, axis: Axes = None, keepdims: bool = False, correction: float = 0.0
    ) -> TensorLike:
        """The squared deviations' sum over `count - correction`, or NaN unless that is positive."""

    def max(self, x: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """The largest value along the axes."""

    def min(self, x: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """The smallest value along the axes, or NaN if there is one."""

    def any(self, x: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """Whether any value is not zero. False for no values."""

    def all(self, x: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """Whether no value is zero. True for no values."""

    def argmin(self, x: TensorLike, axis: int | None = -1, keepdims: bool = False) -> TensorLike:
        """The int64 index of the first smallest value, or of the first NaN."""
