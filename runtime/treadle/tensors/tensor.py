"""Tensors, quantized tensors and caches: a layout at an address, on every backend."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Generic, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.core import arrays
from treadle.core.layout import (
    AnyLayout,
    CacheLayout,
    Layout,
    PackedLayout,
    QuantLayout,
    axis_index,
    dense,
    indexed,
    integers,
    quantized,
    reshaped,
)
from treadle.ops import PUBLIC, Op, internal
from treadle.tensors import dlpack, habits, host, indexing
from treadle.tensors.memory import Buffer
from treadle.tensors.operators import Operators
from treadle_interfaces import (
    ComputeBackend,
    DataType,
    Device,
    DeviceError,
    DeviceLike,
    DTypeError,
    DTypeLike,
    OutOfRangeError,
    QuantType,
    ShapeError,
    ShapeLike,
    TensorLike,
    UnsupportedError,
)

L = TypeVar("L", bound=AnyLayout, covariant=True)

CPU = Device("cpu")
_DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2}


class Owner:
    """Who answers for a buffer. This base class stands for host memory with no backend."""

    @property
    def device(self) -> Device:
        return CPU

    def apply(self, op: Op, args: tuple[Any, ...]) -> Any:
        for arg in args:
            if isinstance(arg, Tensor) and arg.buffer.owner is not self:
                return arg.buffer.owner.apply(op, args)
        if op is internal.copy:
            return adopt(arrays.convert(host.view(args[0]), DataType.parse(args[1])))
        raise DeviceError(
            f"{op.name}: these host tensors have no backend. "
            f"Call backend.ops.{op.name}, or move one with to_device(backend)"
        )

    def acting_for(self, what: str) -> Owner:
        """Itself, unless it stands in for a backend while that captures a graph."""
        return self

    def array_namespace(self, api_version: str | None) -> Any:
        raise DeviceError(
            "__array_namespace__: this host tensor has no backend. Move it with to_device(backend)"
        )

    def require_readable(self, what: str) -> None:
        """Raise unless the host may now read this owner's tensors."""

    def download(self, tensor: Tensor) -> NDArray[Any]:
        self.require_readable("to_numpy")
        return host.view(tensor).copy()

    def stored_nbytes(self, layout: QuantLayout) -> int:
        raise NotImplementedError("Only a backend holds quantized tensors.")

    def download_blocks(self, matrix: Quantized) -> NDArray[np.uint8]:
        raise NotImplementedError("Only a backend holds quantized tensors.")

    def export_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        raise NotImplementedError("Only a backend holds tensors that are not on the CPU.")


HOST = Owner()


def adopt(array: NDArray[Any]) -> Tensor:
    """A tensor with no owner that shares an array's memory."""
    layout, block = host.describe(array)
    return Tensor(layout, Buffer(block, HOST), block.address)


class Operand(Generic[L]):
    """Anything that an op takes from device memory. The three attributes are for engines."""

    __slots__ = ("address", "buffer", "layout")

    def __init__(self, layout: L, buffer: Buffer, address: int) -> None:
        self.layout, self.buffer, self.address = layout, buffer, address

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def device(self) -> Device:
        return self.buffer.owner.device

    @property
    def nbytes(self) -> int:
        return self.buffer.block.nbytes

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.layout} on {self.device}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Without this, NumPy would quietly make an array of one object."""
        raise DTypeError(f"{self!r} is not a plain tensor, so NumPy cannot read it")

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(f"{self!r} cannot be pickled. Send to_numpy() or to_bytes()")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _is_corner(indices: Any, ndim: int) -> bool:
    try:
        return len(indices) == ndim
    except TypeError:
        return False


class Tensor(Operand[Layout], Operators):
    """The `TensorLike` of every backend."""

    __slots__ = ()

    @property
    def dtype(self) -> DataType:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def is_contiguous(self) -> bool:
        return self.layout.is_contiguous

    def alias(self, layout: Layout, offset: int = 0) -> Self:
        """The same memory under another layout, unchecked. For engines."""
        return type(self)(layout, self.buffer, self.address + offset)

    def view(self, start: Sequence[int], end: Sequence[int] = (), *extra: object) -> Self:
        # Bare integers are never corners: in PyTorch, `view(1, 6)` asks for a new shape.
        if extra or not (_is_corner(start, self.ndim) and _is_corner(end, self.ndim)):
            raise ShapeError(
                f"view: takes two corners, each a sequence with one index per axis of "
                f"{self.shape}, but got {start!r} and {end!r}. To change the shape, use reshape"
            )
        start, end = integers("view", "start", start), integers("view", "end", end)
        if not all(0 <= a <= b <= n for a, b, n in zip(start, end, self.shape, strict=True)):
            raise OutOfRangeError(f"view: {start} to {end} is not a box within {self.shape}")
        return self[tuple(map(slice, start, end))]

    def narrow(self, axis: int, start: int, length: int) -> Self:
        axis = axis_index("narrow", axis, self.shape)
        start, length = integers("narrow", "start and length", (start, length))
        if not 0 <= start <= start + length <= self.shape[axis]:
            raise OutOfRangeError(
                f"narrow: {length} entries from {start} are not within axis {axis} of {self.shape}"
            )
        return self.alias(*self.layout.narrowed(axis, start, length))

    def reshape(self, shape: ShapeLike, *sizes: int) -> Self:
        wanted = integers("reshape", "shape", (shape, *sizes) if sizes else shape)
        layout, shared = reshaped(self.layout, wanted)
        source: Self = self if shared else self._apply(internal.copy, self.dtype)
        return source.alias(layout)

    def __getitem__(self, index: Any) -> Self:
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            if isinstance(item, Tensor):
                result: Self = indexing.gathered(self, items)
                return result
        return self.alias(*indexed(self.layout, index))

    __setitem__ = habits.refuse_assignment

    @property
    def T(self) -> Self:
        if self.ndim != 2:
            raise ShapeError(f"T: needs a matrix, not shape {self.shape}. Use mT or ops.permute")
        return self.mT

    @property
    def mT(self) -> Self:
        if self.ndim < 2:
            raise ShapeError(f"mT: needs at least two axes, but the shape is {self.shape}")
        return self.alias(self.layout.permuted([*range(self.ndim - 2), -1, -2]))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def to_dtype(self, dtype: DTypeLike) -> Self:
        dtype = DataType.parse(dtype)
        return self if dtype is self.dtype else self._apply(internal.copy, dtype)

    def to_device(self, target: ComputeBackend | DeviceLike) -> TensorLike:
        if not isinstance(target, Device | str):
            if not hasattr(target, "factory"):
                raise DeviceError(f"to_device: {target!r} is neither a backend nor a device")
            if getattr(target, "dispatcher", None) is self.buffer.owner.acting_for("to_device"):
                return self
            return target.factory.from_tensor(self)
        if Device(target) == self.device:
            return self
        if Device(target) == CPU:
            return self.to_cpu()
        raise DeviceError(f"to_device: to reach {target}, pass the backend that drives it")

    def to_cpu(self) -> Tensor:
        return adopt(self.to_numpy())

    def to_numpy(self) -> NDArray[Any]:
        return self.buffer.owner.download(self)

    def tolist(self) -> Any:
        self.buffer.owner.require_readable("tolist")
        return self.to_numpy().tolist()

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"item: needs one element, but the shape is {self.shape}. Use tolist")
        self.buffer.owner.require_readable("item")
        return self.to_numpy().item()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ShapeError(f"bool: shape {self.shape} is not one element. Use ops.any or ops.all")
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self.buffer.owner.acting_for("__array_namespace__").array_namespace(api_version)

    def _shared_array(self, what: str) -> NDArray[Any]:
        self.buffer.owner.require_readable(what)
        if self.device != CPU:
            raise DeviceError(f"{what}: the tensor is on {self.device}. Copy it with to_numpy()")
        array = host.view(self)
        array.flags.writeable = not self.buffer.readonly
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._shared_array("__array__"), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        self.buffer.owner.require_readable("__dlpack__")
        if self.device != CPU:
            return self.buffer.owner.export_dlpack(self, **options)
        return dlpack.to_capsule(self._shared_array("__dlpack__"), self.dtype, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_DEVICE_TYPES[self.device.kind], self.device.index

    def __repr__(self) -> str:
        """With the values, where reading them is free and allowed."""
        try:
            array = self._shared_array("repr")
        except (DeviceError, RuntimeError):
            return super().__repr__()
        prefix = f"{type(self).__name__}("
        values = np.array2string(array, separator=", ", prefix=prefix, threshold=64, precision=4)
        return f"{prefix}{values}, shape={self.shape}, dtype={self.dtype}, device={self.device})"


habits.explain_what_it_lacks(Tensor, list(PUBLIC))


class Quantized(Operand[QuantLayout]):
    """The `QuantizedTensor` of every backend. The matrices of a stack lie one after another."""

    __slots__ = ()

    @property
    def qtype(self) -> QuantType:
        return self.layout.qtype

    @property
    def nbytes(self) -> int:
        return self.buffer.owner.stored_nbytes(self.layout)

    def __getitem__(self, index: int) -> Quantized:
        if len(self.shape) < 3 or not hasattr(index, "__index__"):
            raise ShapeError(
                f"index: a quantized tensor takes one integer, to pick a matrix from a stack. "
                f"Got {index!r} for shape {self.shape}"
            )
        _, at = indexed(dense(self.shape[:1], DataType.UINT8), operator.index(index))
        layout = quantized(self.shape[1:], self.qtype)
        return Quantized(layout, self.buffer, self.address + at * (self.nbytes // self.shape[0]))

    def dequantize(self) -> Tensor:
        result: Tensor = self.buffer.owner.apply(internal.dequantize, (self,))
        return result

    def to_bytes(self) -> bytes:
        owner = self.buffer.owner
        owner.require_readable("to_bytes")
        return b"".join(owner.download_blocks(matrix).tobytes() for matrix in self.matrices())

    def matrices(self) -> list[Quantized]:
        if len(self.shape) == 2:
            return [self]
        return [matrix for at in range(self.shape[0]) for matrix in self[at].matrices()]


class PackedMatrix(Operand[PackedLayout]):
    """A float matrix that `weights.pack` has rearranged for `linear`."""

    __slots__ = ()

    @property
    def dtype(self) -> DataType:
        return self.layout.dtype


_TENSOR_MEMBERS = [name for name in dir(Tensor) if name[0] != "_" and hasattr(Tensor, name)]
habits.explain(
    Quantized,
    "a quantized weight",
    dict.fromkeys(_TENSOR_MEMBERS, "Call dequantize() for a tensor of its values"),
)
habits.explain(
    PackedMatrix,
    "a packed weight",
    dict.fromkeys(_TENSOR_MEMBERS, "Only linear can read it, so read it before weights.pack"),
)


class Cache(Operand[CacheLayout]):
    """The `KVCache` of every backend."""

    __slots__ = ()

    @property
    def pages(self) -> int:
        return self.layout.pages

    @property
    def page_size(self) -> int:
        return self.layout.page_size

    @property
    def kv_heads(self) -> int:
        return self.layout.kv_heads

    @property
    def dim(self) -> int:
        return self.layout.dim

    @property
    def value_dim(self) -> int:
        return self.layout.value_dim

    @property
    def dtype(self) -> DataType:
        return self.layout.dtype
