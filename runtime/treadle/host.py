"""Host memory as NumPy sees it."""

from __future__ import annotations

import mmap
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.layout import Layout, dense, strided
from treadle.memory import ALIGNMENT, Block, Buffer
from treadle_interfaces import DataType, DTypeError, DTypeLike, InvalidArgumentError, TreadleError

if TYPE_CHECKING:
    from treadle.tensor import Operand, Tensor


BEYOND_CACHE = 16 << 20
"""Outputs of this many bytes leave the cache before they are read, and get their own kernels."""
_WORTH_MAPPING = 1 << 20


def allocate(nbytes: int, lasting: bool = False) -> Block:
    memory: NDArray[np.uint8]
    if lasting and nbytes >= _WORTH_MAPPING:  # `malloc` may keep an unloaded model's memory.
        try:
            pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(str(error)) from error
        with suppress(AttributeError, OSError):  # Huge pages fill faster, where there are any.
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(pages, np.uint8)
    else:
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = memory.ctypes.data
    return Block(start + -start % ALIGNMENT, nbytes, memory)


class _Window:
    """Shows memory to NumPy, which then keeps this object, and so the buffer, alive."""

    def __init__(self, buffer: Buffer, address: int, layout: Layout) -> None:
        size = layout.dtype.itemsize
        self.buffer = buffer
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": f"u{size}",
            "shape": layout.shape,
            "strides": tuple(stride * size for stride in layout.strides),
        }


def view(tensor: Tensor) -> NDArray[Any]:
    """A writable array over a tensor that lies in host memory."""
    window = _Window(tensor.buffer, tensor.address, tensor.layout)
    return np.asarray(window).view(tensor.dtype.numpy)


def raw(operand: Operand[Any]) -> NDArray[np.uint8]:
    """The bytes of a quantized tensor or cache that lies in host memory."""
    layout = dense((operand.nbytes,), DataType.UINT8)
    return np.asarray(_Window(operand.buffer, operand.address, layout))


def describe(array: NDArray[Any]) -> tuple[Layout, Block]:
    """What it takes to share an array's memory."""
    strides = tuple(stride // array.itemsize for stride in array.strides)
    layout = strided(array.shape, strides, DataType.parse(array.dtype))
    return layout, Block(array.ctypes.data, array.nbytes, array)


@cache
def _conversion(op: str, source: np.dtype[Any], target: DataType | None) -> tuple[DataType, bool]:
    """The dtype that data becomes, and whether its values may not fit that."""
    if source.kind not in "biuf" and source.name != "bfloat16":
        raise DTypeError(f"{op}: expected real numbers or bools, got {source}")
    if target is None:
        name = "float32" if source.kind == "f" and source.itemsize > 4 else source.name
        if name not in tuple(DataType):
            raise DTypeError(f"{op}: no tensor holds {name}. Pass a dtype: {', '.join(DataType)}")
        target = DataType(name)
    return target, target.is_integer and not np.can_cast(source, target.numpy)


def as_array(op: str, data: ArrayLike, dtype: DTypeLike | None) -> tuple[NDArray[Any], DataType]:
    """A user's data as an array, and the dtype that its tensor will have."""
    try:
        array = np.asarray(data)
    except TreadleError:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{op}: the data is not an array: {error}") from None
    target, may_not_fit = _conversion(
        op, array.dtype, None if dtype is None else DataType.parse(dtype)
    )
    if may_not_fit and array.size:
        bounds = np.iinfo(target.numpy)
        # A broadcast array may show far more values than memory holds, so skip its repeats.
        stored = array[(*(slice(None) if stride else 0 for stride in array.strides), ...)]
        for extreme in stored.min().item(), stored.max().item():
            if not bounds.min - 1 < extreme < bounds.max + 1:
                raise InvalidArgumentError(f"{op}: {extreme} does not fit {target}")
    return array, target


def convert(array: NDArray[Any], dtype: DataType) -> NDArray[Any]:
    """A contiguous copy by the rules of `to_dtype`."""
    with np.errstate(all="ignore"):
        if not dtype.is_integer or array.dtype.kind in "biu":
            return array.astype(dtype.numpy, order="C")
        wide, bounds = array.astype(np.float64), np.iinfo(dtype.numpy)
        result = np.asarray(np.nan_to_num(wide).clip(bounds.min, bounds.max))
        result = result.astype(dtype.numpy, order="C")
        result[wide >= bounds.max] = bounds.max  # float64 cannot hold int64's largest value.
        return result
