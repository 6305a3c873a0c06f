"""Block formats in NumPy: bytes to the common form, and on to floats."""

import numpy as np
from numpy.typing import NDArray

from treadle.quant.form import Bytes, Factor
from treadle.quant.formats import FORMATS
from treadle_interfaces import QuantType, ShapeError

__all__ = ["FORMATS", "dequantize", "row_nbytes"]


def row_nbytes(qtype: QuantType, length: int) -> int:
    """The bytes that a row of `length` weights takes in a file."""
    row = FORMATS[qtype]
    if length % row.form.block:
        raise ShapeError(f"{qtype} holds rows in multiples of {row.form.block}, not of {length}")
    return length // row.form.block * row.nbytes


def _factor_values(kind: Factor | None, raw: Bytes | None) -> NDArray[np.float32]:
    if raw is None:
        return np.ones((1, 1), np.float32)
    if kind is Factor.E8M0:
        return np.ldexp(np.float32(1), raw.astype(np.int32) - 128)
    if kind is Factor.UE4M3:
        exponent, mantissa = (raw >> 3 & 15).astype(np.int32), raw & 7
        digits = np.where(raw == 0x7F, 0, np.where(exponent, mantissa + 8, 2 * mantissa))
        return np.ldexp(digits.astype(np.float32), exponent - 11)
    return raw.view(np.int8).astype(np.float32)


def dequantize(raw: Bytes, qtype: QuantType) -> NDArray[np.float32]:
    """The flat float32 values of GGUF blocks."""
    row = FORMATS[qtype]
    form, blocks = row.form, row.decode(raw.reshape(-1, row.nbytes))
    levels = np.array(form.levels, np.float32)
    values = levels[blocks.codes].reshape(-1, form.block // form.span, form.span)
    with np.errstate(all="ignore"):
        scale = _factor_values(form.factor, blocks.factors) * np.float32(form.unit)
        if blocks.scale is not None:
            scale = scale * blocks.scale[:, None]
        values *= scale[..., None]
        if blocks.minimum is not None:
            minimum = _factor_values(form.factor, blocks.min_factors) * blocks.minimum[:, None]
            values += minimum[..., None]
    return values.reshape(-1)
