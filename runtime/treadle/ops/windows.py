"""Which input positions each output position of a convolution, a pool or a resize reads.

Everything here is about one axis of space. A tap is one position within a kernel.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Sizes: TypeAlias = tuple[int, ...]
"""A number for each axis of space."""
Padding: TypeAlias = tuple[tuple[int, int], ...]
"""For each axis of space, how much comes before the input and how much after it."""


class Window(NamedTuple):
    """A kernel that slides along one axis."""

    taps: int
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1

    @property
    def span(self) -> int:
        """From its first tap to its last."""
        return (self.taps - 1) * self.dilation + 1


def windows_of(kernel: Sizes, stride: Sizes, padding: Padding, dilation: Sizes) -> list[Window]:
    return list(map(Window, kernel, stride, padding, dilation))


class Sources(NamedTuple):
    """For each output position: the first input that it combines, and how many, `step` apart."""

    first: NDArray[Any]
    counts: NDArray[Any]
    first_weight: NDArray[Any]
    later_weight: NDArray[Any]
    """Of each input but the first."""
    step: int = 1


def pool_sources(
    window: Window, size: int, outputs: int, count_include_pad: bool = False
) -> Sources:
    """The taps that fall on the input, weighted to give their mean."""
    before, after = window.padding
    starts = np.arange(outputs) * window.stride - before

    def taps_below(position: int) -> NDArray[Any]:
        return np.clip(np.ceil((position - starts) / window.dilation), 0, window.taps).astype(int)

    skipped = taps_below(0)
    count = taps_below(size) - skipped
    weight = 1 / np.maximum(taps_below(size + after) if count_include_pad else count, 1)
    return Sources(starts + skipped * window.dilation, count, weight, weight, window.dilation)


class Sampling(NamedTuple):
    """Output position `i` of a resize lies at `(i + offset) * scale - shift` in the input."""

    scale: float
    offset: float = 0.0
    shift: float = 0.0

    @classmethod
    def of(
        cls, size: int, outputs: int, factor: float | None, mode: str, align_corners: bool
    ) -> "Sampling":
        scale = 1 / factor if factor else size / outputs
        if mode != "linear":  # PyTorch works in float32, which decides the ties between two inputs.
            return cls(float(np.float32(scale)), 0.5 if mode == "nearest-exact" else 0.0)
        if size == outputs:
            return cls(1.0)
        return cls((size - 1) / max(outputs - 1, 1)) if align_corners else cls(scale, 0.5, 0.5)


def resize_sources(sampling: Sampling, size: int, outputs: int, mode: str) -> Sources:
    positions = (np.arange(outputs) + sampling.offset) * sampling.scale - sampling.shift
    if mode != "linear":
        positions = np.floor(positions.astype(np.float32)).astype(np.float64)
    fraction, first = np.modf(np.clip(positions, 0, size - 1))
    return Sources(first.astype(int), 1 + (fraction > 0), 1 - fraction, fraction)


def samplings_of(
    space: Sizes, size: Sizes, scale_factor: Any, mode: str, align_corners: bool
) -> list[Sampling]:
    """For each axis of space, given the arguments of a checked `resize`."""
    axes = zip(space, size, scale_factor or [None] * len(space), strict=True)
    return [Sampling.of(*axis, mode, align_corners) for axis in axes]
