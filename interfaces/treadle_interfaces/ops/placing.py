"""The signatures of ops that copy elements to new places."""

from collections.abc import Sequence
from typing import Protocol

from treadle_interfaces.tensors import TensorLike
from treadle_interfaces.values import Scalar


class PlacingOps(Protocol):
    """A negative index counts from the end. One out of range raises `OutOfRangeError`."""

    def take(self, x: TensorLike, indices: TensorLike, axis: int | None = None) -> TensorLike:
        """Slices of `x`. The axes of `indices` replace `axis`, which only a vector may omit."""

    def take_along_axis(self, x: TensorLike, indices: TensorLike, axis: int = -1) -> TensorLike:
        """An element of `x` for each index. The two broadcast along their other axes."""

    def scatter(
        self, x: TensorLike, axis: int, index: TensorLike, src: TensorLike | Scalar
    ) -> TensorLike:
        """A copy of `x` with `src` placed along `axis`. Of equal indices, the last wins."""

    def tile(self, x: TensorLike, repetitions: Sequence[int]) -> TensorLike:
        """Copies of the whole of `x`, with a count for each of the last axes."""

    def repeat(self, x: TensorLike, repeats: int, axis: int | None = None) -> TensorLike:
        """Each element `repeats` times in a row. Without `axis`, the result is flat."""

    def pad(
        self, x: TensorLike, pad: Sequence[int], mode: str = "constant", value: Scalar | None = None
    ) -> TensorLike:
        """`pad` has the amounts before and after the last axis, then the one before it, and so on.

        A negative amount crops. `mode` is "constant", "reflect", "replicate" or "circular".
        """

    def tril(self, x: TensorLike, k: int = 0) -> TensorLike:
        """Each matrix with zeros above diagonal `k`, which counts up from the main one."""

    def triu(self, x: TensorLike, k: int = 0) -> TensorLike:
        """Each matrix with zeros below diagonal `k`, which counts up from the main one."""
