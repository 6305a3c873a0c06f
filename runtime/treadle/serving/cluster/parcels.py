"""Tensors as plain arrays, which Ray's object store carries without pickling their bytes."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from treadle.core.trees import map_leaves
from treadle.tensors.tensor import Tensor, adopt
from treadle_interfaces import DataType


@dataclass(frozen=True)
class _Parcel:
    bits: NDArray[Any]
    """Unsigned integers, because NumPy cannot lend out a buffer of bfloat16."""
    dtype: DataType


def pack(value: Any) -> Any:
    def wrap(tensor: Tensor) -> _Parcel:
        return _Parcel(tensor.to_numpy().view(f"u{tensor.dtype.itemsize}"), tensor.dtype)

    return map_leaves(wrap, value, Tensor)


def unpack(value: Any) -> Any:
    """Gives host tensors. They are copies, since the store's memory is read-only and scarce."""
    return map_leaves(lambda each: adopt(each.bits.view(each.dtype.numpy).copy()), value, _Parcel)
