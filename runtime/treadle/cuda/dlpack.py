"""Sharing device memory with other libraries."""

from typing import Any

from treadle.core.layout import Layout, strided
from treadle.cuda.driver import Driver
from treadle.ops import internal
from treadle.tensors import dlpack
from treadle.tensors.memory import Block
from treadle.tensors.tensor import Tensor
from treadle_interfaces import DataType, TreadleError, UnsupportedError

_READ_ONLY, _IS_COPIED = 1, 2  # Flags of the header, which CuPy neither reads nor sets.
_HOST = 1, 0


def export(driver: Driver, tensor: Tensor, copy: bool | None = None, **options: Any) -> Any:
    if options.get("dl_device") == _HOST:
        if copy is False:
            raise BufferError(f"a tensor on {tensor.device} cannot reach the CPU without a copy")
        return tensor.to_cpu().__dlpack__(max_version=options.get("max_version"))
    if copy:
        tensor = tensor.buffer.owner.apply(internal.copy, (tensor, tensor.dtype))
    # The consumer may let go while its own stream still uses the memory. The pool would hand it
    # out again at once, whereas freeing it waits for every stream.
    tensor.buffer.lasting = True
    capsule = driver.export(tensor.address, tensor.layout, tensor.buffer, **options)
    if (header := dlpack.header(capsule)) is not None:
        header.flags |= _READ_ONLY * tensor.buffer.readonly | _IS_COPIED * bool(copy)
    elif tensor.buffer.readonly:
        raise BufferError("only DLPack 1.0 can mark a tensor read-only. Ask for it, or for a copy")
    return capsule


def share(driver: Driver, source: Any) -> tuple[Layout, Block, bool]:
    """The producer makes our stream wait for its own."""
    try:
        try:
            capsule = source.__dlpack__(stream=driver.stream_handle, max_version=(1, 0))
        except TypeError:  # A producer from before DLPack 1.0.
            capsule = source.__dlpack__(stream=driver.stream_handle)
        header = dlpack.header(capsule)
        readonly = header is not None and bool(header.flags & _READ_ONLY)
        address, array, handle = driver.consume(capsule)
    except TreadleError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"from_dlpack: cannot share this tensor: {error}") from error
    dtype = DataType.parse(array.dtype)
    if address % dtype.itemsize:  # Reading it would kill the context.
        raise UnsupportedError(f"from_dlpack: {dtype} data at {address:#x} is misaligned")
    layout = strided(array.shape, tuple(step // dtype.itemsize for step in array.strides), dtype)
    return layout, Block(address, layout.nbytes, handle), readonly
