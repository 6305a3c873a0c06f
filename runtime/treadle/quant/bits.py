"""Reading the parts of `[n, bytes]` blocks."""

import numpy as np
from numpy.typing import NDArray

from treadle.quant.form import Bytes


def half(raw: Bytes, at: int) -> NDArray[np.float16]:
    """The float16 that starts at byte `at` of each block."""
    return raw[:, at : at + 2].copy().view("<f2")[:, 0]


def fields(raw: Bytes, bits: int, run: int = 1) -> Bytes:
    """Split each `run` bytes into `bits`-wide fields: every byte's lowest, then every next one.

    With 4 bits and a run of 2, the bytes `0xBA 0xDC` give `A C B D`.
    """
    runs = raw.reshape(len(raw), raw.shape[1] // run, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    split: Bytes = (runs >> shifts) & np.uint8((1 << bits) - 1)
    return split.reshape(len(raw), raw.shape[1] * 8 // bits)


def joined(low: Bytes, high: Bytes, at: int) -> Bytes:
    """Values whose bits from `at` up are stored apart from the rest."""
    return low | (high << np.uint8(at))
