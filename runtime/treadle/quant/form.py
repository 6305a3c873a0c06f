"""The common form to which every block format decodes. Kernels see this, never a format's name.

weight = row_scale * (unit * scale * factor * levels[code] + minimum * min_factor)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.core.sizes import ceil_div
from treadle_interfaces import QuantType

Bytes: TypeAlias = NDArray[np.uint8]

ROW_SCALE_NBYTES = 4


class Factor(StrEnum):
    """How the byte that scales a span of weights is read."""

    INT8 = "int8"
    UINT4 = "uint4"
    """0 to 15, so that a factor and a min factor can share a byte."""
    E8M0 = "e8m0"
    """`2 ** (byte - 128)`."""
    UE4M3 = "ue4m3"
    """Half of an unsigned float with 4 exponent bits (bias 7) and 3 more. 0x7F is 0."""


@dataclass(frozen=True)
class Form:
    """The parameters that packing and kernels depend on. An absent part counts as 1."""

    block: int
    """Weights per block: 32, 64, 128 or 256."""
    levels: Sequence[int]
    """Each code's value: a `range` of step 1 or 2, or a tuple of 16 values that fit int8."""
    scale: bool = True
    minimum: bool = False
    """With `factor`, a minimum comes with min factors of the same kind."""
    factor: Factor | None = None
    span: int = 32
    """Weights per factor: 16 or 32."""
    unit: float = 1.0
    """A power of two."""
    row_scale: bool = False
    """Whether each row has a float32 scale. Such a row may end within a block.

    Its blocks then have no scale, minimum or factor.
    """

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def shares_factor_byte(self) -> bool:
        """Whether a backend keeps the min factor in the factor's upper four bits."""
        return self.minimum and self.factor is Factor.UINT4

    @property
    def factor_bytes(self) -> int:
        """For each span."""
        return 0 if self.factor is None else 1 + self.minimum - self.shares_factor_byte

    @property
    def nbytes(self) -> int:
        """Of a block's parts, tightly packed."""
        halves, spans = self.scale + self.minimum, self.block // self.span
        return self.block * self.bits // 8 + 2 * halves + spans * self.factor_bytes

    def blocks_in(self, length: int) -> int:
        return ceil_div(length, self.block)

    def row_nbytes(self, length: int) -> int:
        """Of all the parts of a row of `length` weights, in whole blocks."""
        return self.blocks_in(length) * self.nbytes + self.row_scale * ROW_SCALE_NBYTES


class Blocks(NamedTuple):
    """`n` decoded blocks. The parts that the form lacks are None."""

    codes: Bytes
    """`[n, block]`, each below `2 ** bits`."""
    scale: NDArray[np.float16] | None = None
    """`[n]`."""
    minimum: NDArray[np.float16] | None = None
    """`[n]`."""
    factors: Bytes | None = None
    """`[n, block / span]`, raw."""
    min_factors: Bytes | None = None

    def side_by_side(self, count: int) -> Bytes:
        """Each of `count` blocks' parts, as one row of bytes."""
        parts = (np.ascontiguousarray(part).view(np.uint8) for part in self if part is not None)
        return np.concatenate([part.reshape(count, -1) for part in parts], axis=1)


@dataclass(frozen=True)
class Format:
    """How one `QuantType` lies in a file."""

    qtype: QuantType
    nbytes: int
    """Bytes per block in a file."""
    form: Form
    decode: Callable[[Bytes], Blocks]
    """From `[n, nbytes]` contiguous bytes. Any bytes decode."""
