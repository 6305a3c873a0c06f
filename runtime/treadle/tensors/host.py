"""Host memory as NumPy sees it."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.core.collector import mark_acyclic
from treadle.core.layout import Layout, dense, strided
from treadle.core.sizes import ALIGNMENT, aligned
from treadle.tensors.memory import SMALL_BLOCK, Block, Buffer
from treadle_interfaces import DataType

if TYPE_CHECKING:
    from treadle.tensors.tensor import Operand, Tensor


_SMALL_LASTING_BLOCK = 8 * mmap.PAGESIZE
"""From here on, rounding up to whole pages wastes at most an eighth."""


def allocate(nbytes: int, lasting: bool = False) -> Block:
    """Memory for one block, which goes back to the system with the block if it is not small.

    Small blocks share the C heap, because Linux allows a process only about 65,000 mappings.
    Lasting blocks are few, so smaller ones are mapped too.
    """
    is_mapped = nbytes >= (_SMALL_LASTING_BLOCK if lasting else SMALL_BLOCK)
    memory = _map_pages(nbytes) if is_mapped else np.empty(nbytes + ALIGNMENT, np.uint8)
    block = Block(aligned(memory.ctypes.data), nbytes, memory, starts_zeroed=is_mapped)
    mark_acyclic(block)
    return block


def _map_pages(nbytes: int) -> NDArray[np.uint8]:
    try:
        # A private mapping, so that a forked child's writes stay its own.
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(str(error)) from error
    with suppress(AttributeError, OSError):  # Huge pages fill faster, where there are any.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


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
