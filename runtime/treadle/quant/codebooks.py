"""The formats that store 4 or 8 weights as one index into a book of patterns.

No book uses more than 16 values, so looking the patterns up gives ordinary 4-bit codes.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.quant.bits import fields, half, joined
from treadle.quant.form import Blocks, Bytes


def _mirrored(*magnitudes: int) -> tuple[int, ...]:
    """Levels in which code `8 + i` is magnitude `i`, and flipping a code's bits negates it."""
    upper = magnitudes + (0,) * (8 - len(magnitudes))
    return tuple(-magnitude for magnitude in reversed(upper)) + upper


IQ1 = (-7, 1, 9, 0, -9, -1, 7, 0) + (0,) * 8
"""In eighths: -1, 0 and 1, first nudged up by an eighth and then nudged down."""
IQ2 = _mirrored(8, 25, 43)
IQ3_XXS = _mirrored(4, 12, 20, 28, 36, 44, 52, 62)
IQ3_S = range(-15, 16, 2)


@cache
def _book(name: str) -> Bytes:
    """A format's patterns, with each value given as its rank among the book's values."""
    import gguf.quants  # Slow to import, and only these formats need it.

    source = getattr(gguf.quants, name)
    source.init_grid()
    ranks: Bytes = np.searchsorted(source.grid_map, source.grid[0, 0]).astype(np.uint8)
    return ranks


def _patterns(book: str, low: NDArray[Any], high: NDArray[Any] | None = None) -> Bytes:
    """`[n, 256]` ranks. `high` holds each index's bits from the ninth up."""
    indices = low if high is None else low | (high.astype(np.uint16) << 8)
    return _book(book).take(indices, axis=0).reshape(len(low), 256)


def _signed(ranks: Bytes, signs: Bytes) -> Bytes:
    """Codes into mirrored levels. A set bit in `signs` means negative."""
    codes: Bytes = (ranks + 8) ^ (np.unpackbits(signs, axis=1, bitorder="little") * np.uint8(15))
    return codes


def _with_parity(signs: NDArray[Any]) -> Bytes:
    """Eight signs from seven, since these formats keep the number of negatives even."""
    seven = signs.astype(np.uint8)
    return joined(seven, np.bitwise_count(seven) & np.uint8(1), 7)


def _words(raw: Bytes, dtype: str) -> NDArray[Any]:
    return np.ascontiguousarray(raw).view(dtype)


def _four_fields(words: NDArray[Any], bits: int) -> Bytes:
    """The lowest four `bits`-wide fields of each word."""
    split = (words[:, :, None] >> np.arange(0, 4 * bits, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    narrow: Bytes = split.astype(np.uint8)
    return narrow.reshape(len(words), 4 * words.shape[1])


def _odd(factors: NDArray[Any]) -> Bytes:
    return factors.astype(np.uint8) * np.uint8(2) + np.uint8(1)


def _xxs(raw: Bytes, ranks: Bytes, words: NDArray[Any]) -> Blocks:
    """One 32-bit word for each 32 weights holds their signs and then their factor."""
    codes = _signed(ranks, _with_parity(_four_fields(words, 7)))
    return Blocks(codes, half(raw, 0), factors=_odd(words >> 28))


def iq2_xxs(raw: Bytes) -> Blocks:
    words = _words(raw[:, 2:], "<u4")
    return _xxs(raw, _patterns("IQ2_XXS", _words(words[:, ::2], "u1")), words[:, 1::2])


def iq3_xxs(raw: Bytes) -> Blocks:
    return _xxs(raw, _patterns("IQ3_XXS", raw[:, 2:66]), _words(raw[:, 66:], "<u4"))


def iq2_xs(raw: Bytes) -> Blocks:
    words = _words(raw[:, 2:66], "<u2")
    codes = _signed(_patterns("IQ2_XS", words & 511), _with_parity(words >> 9))
    return Blocks(codes, half(raw, 0), factors=_odd(fields(raw[:, 66:], 4)))


def iq2_s(raw: Bytes) -> Blocks:
    codes = _signed(_patterns("IQ2_S", raw[:, 2:34], fields(raw[:, 66:74], 2)), raw[:, 34:66])
    return Blocks(codes, half(raw, 0), factors=_odd(fields(raw[:, 74:], 4)))


def iq3_s(raw: Bytes) -> Blocks:
    codes = _signed(_patterns("IQ3_S", raw[:, 2:66], fields(raw[:, 66:74], 1)), raw[:, 74:106])
    return Blocks(codes, half(raw, 0), factors=_odd(fields(raw[:, 106:], 4)))


def _nudged(ranks: Bytes, down: NDArray[Any]) -> Bytes:
    """Codes into `IQ1`. Each bit in `down` serves an equal share of the block."""
    return joined(ranks, down.astype(np.uint8).repeat(256 // down.shape[1], axis=1), 2)


def iq1_s(raw: Bytes) -> Blocks:
    words = _words(raw[:, 34:], "<u2")
    codes = _nudged(_patterns("IQ1_S", raw[:, 2:34], _four_fields(words, 3)), words >> 15)
    return Blocks(codes, half(raw, 0), factors=_odd((words >> 12) & 7))


def iq1_m(raw: Bytes) -> Blocks:
    nibbles, words = fields(raw[:, 32:48], 4), _words(raw[:, 48:], "<u2")
    codes = _nudged(_patterns("IQ1_M", raw[:, :32], nibbles & 7), nibbles >> 3)
    # The scale is spread over the top four bits of the factors' words.
    scale = np.bitwise_or.reduce((words >> 12) << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
    return Blocks(codes, scale.view(np.float16), factors=_odd(_four_fields(words, 3)))
