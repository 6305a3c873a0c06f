"""Block formats in NumPy: bytes to the common form and on to floats, and floats to bytes."""

from collections.abc import Iterator
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.core import arrays
from treadle.quant import row_scales
from treadle.quant.encoders import ENCODERS, PIECE
from treadle.quant.form import ROW_SCALE_NBYTES, Bytes, Factor, Format
from treadle.quant.formats import FORMATS
from treadle_interfaces import (
    DataType,
    DTypeError,
    InvalidArgumentError,
    QuantLike,
    QuantType,
    ShapeError,
)

__all__ = [
    "FORMATS",
    "BytesLike",
    "as_bytes",
    "dequantize",
    "encodable",
    "encode",
    "nearest_format",
    "quantize",
    "row_nbytes",
]

BytesLike: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]

_FALLBACKS = {QuantType.Q4_K: QuantType.Q4_0, QuantType.Q1_0: QuantType.Q4_0}
"""For rows that a format cannot hold: one with shorter blocks, and no fewer bits."""


def as_bytes(what: str, data: BytesLike) -> Bytes:
    """A user's blocks as a flat array of bytes."""
    try:
        array = np.ascontiguousarray(memoryview(data))  # type: ignore[arg-type]
        raw = array.reshape(-1).view(np.uint8)
    except (TypeError, ValueError):
        raise DTypeError(f"{what}: expected bytes, got {data!r:.60}") from None
    if array.dtype.kind == "f":
        raise DTypeError(f"{what}: expected bytes, got {array.dtype} values. Quantize them first")
    return raw


def _holds_rows_of(qtype: QuantType, length: int) -> bool:
    form = FORMATS[qtype].form
    return form.row_scale or length % form.block == 0


def row_nbytes(qtype: QuantLike, length: int) -> int:
    """The bytes that a row of `length` weights takes in a file."""
    qtype = QuantType.parse(qtype)
    format = FORMATS[qtype]
    block = format.form.block
    if not _holds_rows_of(qtype, length):
        raise ShapeError(f"{qtype} holds rows in multiples of {block}, not of {length}")
    return ROW_SCALE_NBYTES + length if format.form.row_scale else length // block * format.nbytes


def _factor_values(kind: Factor | None, raw: Bytes | None) -> NDArray[np.float32]:
    if raw is None:
        return np.ones((1, 1), np.float32)
    if kind is Factor.E8M0:
        return np.ldexp(np.float32(1), raw.astype(np.int32) - 128)
    if kind is Factor.UE4M3:
        exponent, mantissa = ((raw >> 3) & 15).astype(np.int32), raw & 7
        digits = np.where(raw == 0x7F, 0, np.where(exponent, mantissa + 8, 2 * mantissa))
        return np.ldexp(digits.astype(np.float32), exponent - 11)
    return raw.view(np.int8).astype(np.float32)


def dequantize(raw: BytesLike, qtype: QuantLike, length: int | None = None) -> NDArray[np.float32]:
    """The flat float32 values of blocks. INT8 also needs the `length` of a row."""
    raw, format = as_bytes("dequantize", raw), FORMATS[QuantType.parse(qtype)]
    if not format.form.row_scale:
        return _block_values(_whole(raw, format.nbytes, f"{format.qtype} blocks"), format)
    if length is None or length < 0:
        raise ShapeError(f"dequantize: {format.qtype} needs the length of a row, but got {length}")
    rows = _whole(raw, row_nbytes(format.qtype, length), f"{format.qtype} rows")
    scales, blocks = row_scales.split(rows, format.form)
    values = _block_values(blocks, format).reshape(blocks.shape)[:, :length]
    with np.errstate(all="ignore"):
        return (values * scales[:, None]).reshape(-1)


def _whole(raw: Bytes, nbytes: int, what: str) -> Bytes:
    """The flat bytes, cut into rows of `nbytes`."""
    if raw.size % nbytes:
        raise ShapeError(
            f"dequantize: {raw.size} bytes are not whole {what}, of {nbytes} bytes each"
        )
    return raw.reshape(-1, nbytes)


def _block_values(raw: Bytes, format: Format) -> NDArray[np.float32]:
    if not raw.size:
        return np.empty(0, np.float32)
    form, blocks = format.form, format.decode(raw.reshape(-1, format.nbytes))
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


def encodable(qtype: QuantLike) -> QuantType:
    """The format of that name, provided that Treadle can write it."""
    names = ", ".join(map(str, ENCODERS))
    try:
        qtype = QuantType.parse(qtype)
    except InvalidArgumentError:
        message = f"quantize: {qtype!r} is not a quantized type. Use {names}"
        raise InvalidArgumentError(message) from None
    if qtype not in ENCODERS:
        raise InvalidArgumentError(f"quantize: {qtype} can be read but not made. Use {names}")
    return qtype


def nearest_format(qtype: QuantType, length: int) -> QuantType | None:
    """`qtype` if it can hold rows of this length, or else its fallback if that can."""
    if _holds_rows_of(qtype, length):
        return qtype
    return nearest_format(_FALLBACKS[qtype], length) if qtype in _FALLBACKS else None


def encode(rows: NDArray[Any], qtype: QuantType, name: str) -> Iterator[Bytes]:
    """The bytes of a matrix that errors will call `name`, in flat pieces."""
    if not rows.size:
        return
    form = FORMATS[qtype].form
    blocks = rows if form.row_scale else rows.reshape(-1, form.block)
    step = max(1, PIECE // blocks.shape[1])
    for at in range(0, len(blocks), step):
        yield _encode_piece(arrays.convert(blocks[at : at + step], DataType.FLOAT32), qtype, name)


def _encode_piece(values: NDArray[np.float32], qtype: QuantType, name: str) -> Bytes:
    try:
        with np.errstate(all="ignore"):
            return ENCODERS[qtype](values).reshape(-1)
    except OverflowError:
        largest = np.abs(values).max()
        reason = ", which is too large for a float16 scale" if np.isfinite(largest) else ""
        raise InvalidArgumentError(
            f"quantize: {name} cannot become {qtype}, because it holds {largest:g}{reason}"
        ) from None


def quantize(array: ArrayLike, qtype: QuantLike, name: str = "the array") -> Bytes:
    """An array's rows as blocks: the last axis becomes bytes. Errors call it `name`."""
    qtype = encodable(qtype)
    array, _ = arrays.as_array("quantize", array, DataType.FLOAT32)
    if not array.ndim:
        raise ShapeError(f"quantize: {name} is a single number, not rows")
    *leading, length = array.shape
    blocks = np.zeros((*leading, row_nbytes(qtype, length)), np.uint8)
    unfilled = blocks.reshape(-1)
    for piece in encode(array.reshape(prod(leading), length), qtype, name):
        unfilled[: piece.size] = piece
        unfilled = unfilled[piece.size :]
    return blocks
