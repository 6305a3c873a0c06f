"""Find, by probing, how a function rearranges the bits of a block.

Most formats decode by moving bits about. Knowing the moves gives a backend a fast repacker and
the way back to the file's bytes, with no code for any one format.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle.quant.form import Bytes, Format


def _bits(blocks: Bytes) -> Bytes:
    return np.unpackbits(blocks, axis=-1, bitorder="little")


def _bytes(bits: Bytes) -> Bytes:
    return np.packbits(bits, axis=-1, bitorder="little")


@dataclass(frozen=True, eq=False)
class Rewiring:
    """Output bit `i` is input bit `sources[i]`, or 0 where that is -1, xor bit `i` of `flips`."""

    sources: NDArray[np.intp]
    flips: Bytes

    @classmethod
    def of(cls, fn: Callable[[Bytes], Bytes], nbytes: int) -> Self | None:
        """For `fn` from `[n, nbytes]` to `[n, any]` bytes. None if it does more, or loses a bit."""
        flips = fn(np.zeros((1, nbytes), np.uint8))[0]
        reached = _bits(fn(_bytes(np.eye(8 * nbytes, dtype=np.uint8))) ^ flips)
        inputs, outputs = np.nonzero(reached)
        sources = np.full(reached.shape[1], -1)
        sources[outputs] = inputs
        found = cls(sources, flips)
        trial = np.random.default_rng(0).integers(0, 256, (64, nbytes), np.uint8)
        whole = np.array_equal(np.unique(sources[outputs]), np.arange(8 * nbytes))
        return found if whole and np.array_equal(found(trial), fn(trial)) else None

    def __call__(self, blocks: Bytes) -> Bytes:
        result = np.empty((len(blocks), len(self.flips)), np.uint8)
        piece = 4096  # Blocks at a time, since each bit takes a byte here.
        for at in range(0, len(blocks), piece):
            moved = _bits(blocks[at : at + piece])[:, self.sources] & (self.sources >= 0)
            result[at : at + piece] = _bytes(moved) ^ self.flips
        return result

    def inverse(self) -> Self:
        inputs, outputs = np.unique(self.sources, return_index=True)
        sources = outputs[inputs >= 0]
        return type(self)(sources, _bytes(_bits(self.flips)[sources]))


@cache
def way_back(format: Format) -> Rewiring | None:
    """From `Blocks.side_by_side` to the file's bytes. Without one, a backend keeps those too."""
    found = Rewiring.of(lambda raw: format.decode(raw).side_by_side(len(raw)), format.nbytes)
    return found and found.inverse()
