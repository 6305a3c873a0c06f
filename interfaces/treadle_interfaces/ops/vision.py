"""The signatures of ops on images and sound: `[batch, channels, *space]`."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

from treadle_interfaces.tensors import TensorLike

Sizes: TypeAlias = int | Sequence[int]
"""One number for all the axes of space, or one for each."""
Padding: TypeAlias = int | Sequence[int | Sequence[int]]
"""Like `Sizes`, except that an axis may have a `(before, after)` pair."""


class VisionOps(Protocol):
    def conv(
        self,
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Sizes = 1,
        padding: Padding | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> TensorLike:
        """Convolve one or two axes with a weight of `[out, in / groups, *kernel]`.

        `padding` may also be "same" or "valid". The result has its channels last in memory.
        """

    def conv_transpose(
        self,
        x: TensorLike,
        weight: TensorLike,
        bias: TensorLike | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        output_padding: Sizes = 0,
    ) -> TensorLike:
        """The transpose of `conv`, with a weight of `[in, out / groups, *kernel]`.

        `padding` is cut from the result, and `output_padding` lengthens its end.
        """

    def max_pool(
        self,
        x: TensorLike,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding | str = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> TensorLike:
        """The largest value in each window. The stride defaults to the kernel's size."""

    def avg_pool(
        self,
        x: TensorLike,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding | str = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        dilation: Sizes = 1,
    ) -> TensorLike:
        """The mean of each window. The stride defaults to the kernel's size."""

    def resize(
        self,
        x: TensorLike,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> TensorLike:
        """PyTorch's `interpolate`. `mode` is "nearest", "nearest-exact", "linear" or "bilinear"."""

    def group_norm(
        self,
        x: TensorLike,
        num_groups: int,
        weight: TensorLike | None = None,
        bias: TensorLike | None = None,
        eps: float = 1e-5,
    ) -> TensorLike:
        """Normalize each group of channels in each item, then scale and shift each channel."""
