"""From `[n, block]` float32 weights to `[n, bytes]` blocks. For INT8, each block is a whole row.

Each encoder makes a few passes over its input, so give it about `PIECE` weights at a time.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.quant import row_scales
from treadle.quant.form import Bytes
from treadle_interfaces import QuantType

Floats: TypeAlias = NDArray[np.float32]

PIECE = 1 << 17
"""Few enough weights to stay in cache, and enough that threads seldom wait for the GIL."""

_TINY = np.finfo(np.float32).tiny

_Q4_K_TRIALS = (
    *((steps, 0.0) for steps in (15, 14, 14.3, 14.6, 15.3, 15.6, 16)),
    *((15, 0.3), (15, -0.3), (14.6, -0.3), (15.6, 0.3)),
)
"""How many steps span a group's values, and how many lie from its lowest value to code 0."""


def _halves(scales: Floats) -> Bytes:
    """`[n, 2]` bytes. Every weight counts towards a scale, so this finds the unusable ones."""
    if not np.abs(scales).max() < 65520:
        raise OverflowError
    return scales.astype("<f2").view(np.uint8).reshape(-1, 2)


def _inverse(scales: Floats) -> Floats:
    """Zero where a scale is as good as zero."""
    inverse: Floats = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > _TINY)
    return inverse


def _row_max(values: NDArray[Any]) -> NDArray[Any]:
    """`max(axis=1)`, which NumPy is slow at when rows are short."""
    return np.maximum.reduceat(values.reshape(-1), np.arange(0, values.size, values.shape[1]))


def _nibbles(codes: Bytes, run: int) -> Bytes:
    """The inverse of `fields(raw, 4, run)`, eight bytes at a time."""
    words = codes.reshape(-1).view(np.uint64)
    pairs = words.reshape(-1, 2, run // 8)
    packed: Bytes = (pairs[:, 0] | (pairs[:, 1] << np.uint64(4))).view(np.uint8)
    return packed.reshape(len(codes), -1)


def _scaled_bytes(x: Floats) -> tuple[Floats, Bytes]:
    """Each row of `x` as a scale, and the int8 codes that it multiplies."""
    work = np.abs(x)
    # Magnitudes order as their bits do, with NaN on top, and integers compare faster.
    scale = _row_max(work.view(np.int32)).view(np.float32) / np.float32(127)
    np.multiply(x, _inverse(scale)[:, None], out=work)
    return scale, np.rint(work, out=work).astype(np.int8).view(np.uint8)


def _int8(x: Floats) -> Bytes:
    scale, codes = _scaled_bytes(x)
    if not np.isfinite(scale).all():
        raise OverflowError
    return row_scales.join(scale, codes, x.shape[1])


def _q8_0(x: Floats) -> Bytes:
    scale, codes = _scaled_bytes(x)
    return np.hstack([_halves(scale), codes])


def _q4_0(x: Floats) -> Bytes:
    work = np.abs(x)
    # The levels run from -8 to 7, so the weight of largest magnitude takes -8, whatever its sign.
    extreme = x.take(work.argmax(axis=1) + np.arange(0, x.size, 32))
    scale = extreme / np.float32(-8)
    head = _halves(scale)
    np.multiply(x, _inverse(scale)[:, None], out=work)
    work += np.float32(8.5)
    codes = work.astype(np.uint8)
    codes -= codes >> 4  # 16 becomes 15.
    return np.hstack([head, _nibbles(codes, 16)])


def _q1_0(x: Floats) -> Bytes:
    signs = np.packbits(x >= 0, axis=1, bitorder="little")
    return np.hstack([_halves(np.abs(x).mean(axis=1)), signs])


def _nearest_codes(x: Floats, step: Floats, low: Floats) -> Floats:
    codes = x - low
    codes *= _inverse(step)
    np.rint(codes, out=codes)
    return codes.clip(0, 15, out=codes)


def _fit_lines(x: Floats) -> tuple[Floats, Floats]:
    """For each column, the `step` and `low <= 0` that best give it as `low + step * code`.

    Several roundings are tried, and each is refitted by least squares. Large weights count for
    more, as they do in ggml, since a model's output depends on them more.
    """

    def dot(a: Floats, b: Floats) -> Floats:
        total: Floats = np.einsum("ij,ij->j", a, b)
        return total

    weight = np.abs(x) + np.sqrt(dot(x, x) / 32) + np.float32(1e-12)
    weight /= weight.sum(axis=0)
    mean, lowest = dot(weight, x), np.minimum(x.min(axis=0), 0)
    spread = x.max(axis=0) - lowest
    best = np.stack([np.full_like(mean, -np.inf), spread / 15, lowest])
    for steps, margin in _Q4_K_TRIALS:
        step = spread / np.float32(steps)
        codes = _nearest_codes(x, step, lowest + np.float32(margin) * step)
        weighted = weight * codes
        code_mean, square, cross = weighted.sum(axis=0), dot(weighted, codes), dot(weighted, x)
        variance = square - code_mean**2
        slope = (cross - code_mean * mean) * _inverse(np.where(variance > 1e-3, variance, 0))
        low = np.minimum(mean - slope * code_mean, 0)
        step = np.maximum((cross - low * code_mean) * _inverse(square), 0)
        # How far the squared error falls below that of all zeros.
        gain = step * (2 * (cross - low * code_mean) - step * square) + low * (2 * mean - low)
        best = np.where(gain > best[0], np.stack([gain, step, low]), best)
    return best[1], best[2]


def _six_bit_factors(values: Floats) -> tuple[Bytes, Bytes, Floats]:
    """Eight values a block as a float16 scale, their factors, and what those two give back."""
    values = values.reshape(-1, 8)
    head = _halves(_row_max(values) / np.float32(63))
    scale = head.view("<f2").astype(np.float32)
    factors = np.rint(values * _inverse(scale)).clip(0, 63)
    return head, factors.astype(np.uint8), (factors * scale).reshape(-1)


def _q4_k(x: Floats) -> Bytes:
    columns = np.ascontiguousarray(x.reshape(-1, 32).T)  # NumPy is quickest along a long axis.
    step, low = _fit_lines(columns)
    scale, factors, step = _six_bit_factors(step)
    minimum, min_factors, depth = _six_bit_factors(-low)
    codes = _nearest_codes(columns, step, -depth).astype(np.uint8).T.reshape(-1, 256)
    first = [six[:, :4] | ((six[:, 4:] >> 4) << 6) for six in (factors, min_factors)]
    rest = (factors[:, 4:] & 15) | (min_factors[:, 4:] << 4)
    return np.hstack([scale, minimum, *first, rest, _nibbles(codes, 32)])


ENCODERS: dict[QuantType, Callable[[Floats], Bytes]] = {
    QuantType.Q8_0: _q8_0,
    QuantType.Q4_0: _q4_0,
    QuantType.Q4_K: _q4_k,
    QuantType.Q1_0: _q1_0,
    QuantType.INT8: _int8,
}
"""Each raises `OverflowError` where a scale would not be finite in its type."""
