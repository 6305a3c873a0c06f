"""The number types of weight files, and what each becomes in a tensor."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import quant
from treadle.quant.form import Bytes
from treadle_interfaces import DataType, QuantType


class Number(NamedTuple):
    """A type that is not a block format."""

    name: str
    """As both GGUF and safetensors spell it."""
    itemsize: int
    numpy: str
    dtype: DataType
    """The type that it loads as."""


FileType: TypeAlias = Number | QuantType

NUMBERS = {
    number.name: number
    for number in (
        Number("F64", 8, "float64", DataType.FLOAT32),
        Number("F32", 4, "float32", DataType.FLOAT32),
        Number("F16", 2, "float16", DataType.FLOAT16),
        Number("BF16", 2, "bfloat16", DataType.BFLOAT16),
        Number("F8_E4M3", 1, "float8_e4m3fn", DataType.FLOAT16),
        Number("F8_E4M3FNUZ", 1, "float8_e4m3fnuz", DataType.FLOAT16),
        Number("F8_E5M2", 1, "float8_e5m2", DataType.FLOAT16),
        Number("F8_E5M2FNUZ", 1, "float8_e5m2fnuz", DataType.FLOAT16),
        Number("F8_E8M0", 1, "float8_e8m0fnu", DataType.FLOAT32),
        Number("I64", 8, "int64", DataType.INT64),
        Number("I32", 4, "int32", DataType.INT32),
        Number("I16", 2, "int16", DataType.INT32),
        Number("I8", 1, "int8", DataType.INT8),
        Number("U64", 8, "uint64", DataType.INT64),
        Number("U32", 4, "uint32", DataType.UINT32),
        Number("U16", 2, "uint16", DataType.INT32),
        Number("U8", 1, "uint8", DataType.UINT8),
        Number("BOOL", 1, "uint8", DataType.BOOL),  # Any byte but 0 is true.
    )
}


def nbytes(kind: FileType, count: int) -> int:
    """The bytes that `count` values take in a file."""
    return count * kind.itemsize if isinstance(kind, Number) else quant.row_nbytes(kind, count)


def convert(raw: Bytes, kind: FileType, dtype: DataType) -> NDArray[Any]:
    """File bytes as values of `dtype`. Raises `ArithmeticError` for one that is out of range."""
    if isinstance(kind, QuantType):
        return cast(quant.dequantize(raw, kind), dtype)
    if kind.numpy == dtype:
        return raw.view(f"u{kind.itemsize}") if dtype is DataType.BFLOAT16 else raw.view(dtype)
    if kind.dtype is DataType.BFLOAT16:
        # Not through ml_dtypes, which takes longer to import than a small model takes to load.
        bits = raw.view(np.uint16).astype(np.uint32)
        bits <<= 16
        return cast(bits.view(np.float32), dtype)
    if kind.numpy.startswith("float8"):
        import ml_dtypes

        values: NDArray[Any] = raw.view(getattr(ml_dtypes, kind.numpy))
    else:
        values = raw.view(kind.numpy)
    if kind.numpy == "uint64" and values.max() >= 2**63:
        raise OverflowError
    return cast(values, dtype)


def cast(values: NDArray[Any], dtype: DataType) -> NDArray[Any]:
    """Raises `ArithmeticError` for a value that is out of range."""
    with np.errstate(all="ignore", over="raise"):
        return values.astype(dtype.numpy, copy=False)
