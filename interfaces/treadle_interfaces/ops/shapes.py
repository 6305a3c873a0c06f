"""The signatures of ops that join, split and reorder."""

from collections.abc import Sequence
from typing import Protocol

from treadle_interfaces.tensors import TensorLike


class ShapeOps(Protocol):
    def concat(self, tensors: Sequence[TensorLike], axis: int = 0) -> TensorLike:
        """A copy of the tensors, joined along an axis that they have."""

    def stack(self, tensors: Sequence[TensorLike], axis: int = 0) -> TensorLike:
        """A copy of the tensors, joined along a new axis."""

    def split(self, x: TensorLike, sizes: Sequence[int], axis: int = 0) -> tuple[TensorLike, ...]:
        """Views of the given sizes, which must add up to the axis's length."""

    def transpose(self, x: TensorLike, axis0: int = -2, axis1: int = -1) -> TensorLike:
        """A view with two axes swapped."""

    def permute(self, x: TensorLike, axes: Sequence[int]) -> TensorLike:
        """A view with the axes in the given order."""

    def broadcast_to(self, x: TensorLike, shape: Sequence[int]) -> TensorLike:
        """A view that repeats `x` along new leading axes, and along axes of size 1."""

    def flip(self, x: TensorLike, axis: int | Sequence[int] | None = None) -> TensorLike:
        """A view with these axes reversed, or all of them."""

    def squeeze(self, x: TensorLike, axis: int | Sequence[int]) -> TensorLike:
        """A view without these axes, which must have size 1."""

    def expand_dims(self, x: TensorLike, axis: int | Sequence[int] = 0) -> TensorLike:
        """A view with axes of size 1 at these places in the result."""
