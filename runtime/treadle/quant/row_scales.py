"""Formats with one scale for each row. A row is that scale and then a byte for each weight:

    | float32 scale | int8 | int8 | ... |

Kernels still work in blocks, so a backend keeps the scales apart and pads each row with zeros.
"""

import numpy as np
from numpy.typing import NDArray

from treadle.core.sizes import aligned
from treadle.quant.form import ROW_SCALE_NBYTES, Bytes, Form


def split(rows: Bytes, form: Form) -> tuple[NDArray[np.float32], Bytes]:
    """From `[n, bytes]` rows to their `n` scales, and the rest as rows of whole blocks."""
    scales, rest = rows[:, :ROW_SCALE_NBYTES], rows[:, ROW_SCALE_NBYTES:]
    padding = aligned(rest.shape[1], form.block) - rest.shape[1]
    return scales.copy().view("<f4").reshape(-1), np.pad(rest, ((0, 0), (0, padding)))


def join(scales: NDArray[np.float32], blocks: Bytes, length: int) -> Bytes:
    """The inverse of `split`, for rows of `length` weights."""
    head = scales.astype("<f4").view(np.uint8).reshape(-1, ROW_SCALE_NBYTES)
    return np.hstack([head, blocks[:, :length]])
