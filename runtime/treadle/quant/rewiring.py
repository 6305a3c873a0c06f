"""Find, by probing, how a function rearranges the bits of a block.

Most formats decode by moving bits about. Knowing the moves gives a backend a fast repacker and
the way back to the file's bytes, with no code for any one format.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle.quant.form import Bytes, Format

_BLOCKS_AT_ONCE = 8192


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
        result = np.tile(self.flips, (len(blocks), 1))
        for at in range(0, len(blocks), _BLOCKS_AT_ONCE):
            # With a row for each byte of a block, a move is one pass over adjacent memory.
            source = blocks[at : at + _BLOCKS_AT_ONCE].T.copy()
            target = np.zeros((len(self.flips), source.shape[1]), np.uint8)
            for (to_byte, from_byte, up), mask in self._moves.items():
                moved = source[from_byte] << up if up >= 0 else source[from_byte] >> -up
                target[to_byte] |= moved & mask
            result[at : at + _BLOCKS_AT_ONCE] ^= target.T
        return result

    @cached_property
    def _moves(self) -> dict[tuple[int, int, int], int]:
        """The output bits that go to one byte, from one byte, and up by one distance."""
        masks: dict[tuple[int, int, int], int] = defaultdict(int)
        for bit, source in enumerate(self.sources.tolist()):
            if source >= 0:
                masks[bit // 8, source // 8, bit % 8 - source % 8] |= 1 << (bit % 8)
        return masks

    @cached_property
    def inverse(self) -> Self:
        inputs, outputs = np.unique(self.sources, return_index=True)
        sources = outputs[inputs >= 0]
        return type(self)(sources, _bytes(_bits(self.flips)[sources]))


@cache
def way_back(format: Format) -> Rewiring | None:
    """From `Blocks.side_by_side` to the file's bytes. Without one, a backend keeps those too."""
    found = Rewiring.of(lambda raw: format.decode(raw).side_by_side(len(raw)), format.nbytes)
    return found and found.inverse
