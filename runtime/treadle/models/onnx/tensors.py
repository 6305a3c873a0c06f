"""ONNX's types, and the tensors that a file holds or points to."""

from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from treadle import DataType, WeightFileError
from treadle.models.onnx.files import OnnxFile
from treadle.models.onnx.ir import Array

DTYPES: dict[int, DataType] = {
    helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DataType
}
"""By ONNX's number for each, as in the attribute `to`."""

CODES = {dtype: code for code, dtype in DTYPES.items()}

NIBBLES: dict[int, DataType] = {TensorProto.INT4: DataType.INT8, TensorProto.UINT4: DataType.UINT8}
"""The 4-bit types, and what a constant of each is widened to."""


def type_name(code: int) -> str:
    if code not in helper.get_all_tensor_dtypes():
        return f"the unknown type {code}"
    return "string" if code == TensorProto.STRING else helper.tensor_dtype_to_np_dtype(code).name


def loader(tensor: TensorProto, file: OnnxFile) -> Callable[[], Array]:
    """A function that reads the tensor. Its size is checked now."""
    if min(tensor.dims, default=0) < 0:
        raise _damaged(tensor, file, f"its shape is {list(tensor.dims)}")
    if tensor.data_location != TensorProto.EXTERNAL:
        if not tensor.HasField("raw_data"):
            _inline(tensor, file)
        elif (length := len(tensor.raw_data)) != _nbytes(tensor):
            raise _damaged(tensor, file, f"it needs {_nbytes(tensor):,} bytes, but has {length:,}")
        return partial(_inline, tensor, file)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    nbytes = _nbytes(tensor)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
    except ValueError:
        raise _damaged(tensor, file, "its offset or length is not a number") from None
    if offset < 0 or length != nbytes:
        raise _damaged(tensor, file, f"it needs {nbytes:,} bytes, but has {length:,} at {offset:,}")
    location = entries.get("location", "")
    if offset + nbytes > (size := file.data_size(location)):
        reason = f"it ends at byte {offset + nbytes:,} of {location!r}, which has only {size:,}"
        raise _damaged(tensor, file, reason)
    return lambda: _external(tensor, file, file.data_path(location), offset)


def _nbytes(tensor: TensorProto) -> int:
    count: int = prod(tensor.dims)
    if tensor.data_type in NIBBLES:
        return (count + 1) // 2
    return count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _inline(tensor: TensorProto, file: OnnxFile) -> Array:
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise _damaged(tensor, file, str(error)) from None
    return array.astype(NIBBLES[tensor.data_type].numpy) if tensor.data_type in NIBBLES else array


def _external(tensor: TensorProto, file: OnnxFile, path: Path, offset: int) -> Array:
    try:
        raw = np.fromfile(path, np.uint8, _nbytes(tensor), offset=offset)
    except OSError as error:
        raise _damaged(tensor, file, f"its data cannot be read: {error.strerror}") from error
    if raw.size != _nbytes(tensor):
        raise _damaged(tensor, file, "its data has been cut short")
    if tensor.data_type in NIBBLES:
        packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
        return _inline(packed, file)
    return raw.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)


def _damaged(tensor: TensorProto, file: OnnxFile, reason: str) -> WeightFileError:
    return WeightFileError(f"{file.name}: the tensor {tensor.name!r:.200} is damaged: {reason}")
