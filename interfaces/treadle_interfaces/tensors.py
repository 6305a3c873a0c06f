"""Tensors, and the factory that makes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from numpy.typing import ArrayLike, NDArray

from treadle_interfaces.values import (
    Axes,
    DataType,
    Device,
    DeviceLike,
    DTypeLike,
    QuantType,
    Scalar,
    ShapeLike,
)

if TYPE_CHECKING:
    from treadle_interfaces.backend import ComputeBackend


@runtime_checkable
class TensorLike(Protocol):
    """An n-dimensional array on one device. No op changes a tensor, and views share its memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DataType: ...
    @property
    def device(self) -> Device: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def is_contiguous(self) -> bool: ...

    def view(self, start: Sequence[int], end: Sequence[int]) -> TensorLike:
        """The box from `start` up to `end`, which each hold one index per axis."""

    def narrow(self, axis: int, start: int, length: int) -> TensorLike:
        """A view of `length` entries along one axis."""

    def reshape(self, shape: ShapeLike, *sizes: int) -> TensorLike:
        """A view where the strides allow one, and otherwise a copy. One size may be -1."""

    def __getitem__(self, index: Any) -> TensorLike:
        """A view by integers, slices, `...` and `None`. Integer tensors gather, as in NumPy."""

    if TYPE_CHECKING:  # Python 3.11's `isinstance` reads each property, and these two can raise.

        @property
        def T(self) -> TensorLike:
            """A view of a matrix, transposed."""

        @property
        def mT(self) -> TensorLike:
            """A view with the last two axes swapped."""

    def sum(self, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """As `ops.sum`."""

    def mean(self, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """As `ops.mean`."""

    def max(self, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """As `ops.max`."""

    def min(self, axis: Axes = None, keepdims: bool = False) -> TensorLike:
        """As `ops.min`."""

    def to_dtype(self, dtype: DTypeLike) -> TensorLike:
        """Convert. Floats become integers by truncating and saturating, and NaN becomes 0."""

    def to_device(self, target: ComputeBackend | DeviceLike) -> TensorLike:
        """Move to a backend, to the CPU, or to the tensor's own device."""

    def to_cpu(self) -> TensorLike:
        """A host copy with no owner, which any CPU backend accepts."""

    def to_numpy(self) -> NDArray[Any]:
        """A host copy, once the work that produces the tensor is done."""

    def tolist(self) -> Any:
        """Nested lists of Python numbers, or one number for a 0-d tensor."""

    def item(self) -> Any:
        """The one element, as a Python number."""

    def __len__(self) -> int: ...
    def __add__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __radd__(self, other: Scalar) -> TensorLike: ...
    def __sub__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rsub__(self, other: Scalar) -> TensorLike: ...
    def __mul__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rmul__(self, other: Scalar) -> TensorLike: ...
    def __truediv__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rtruediv__(self, other: Scalar) -> TensorLike: ...
    def __floordiv__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rfloordiv__(self, other: Scalar) -> TensorLike: ...
    def __mod__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rmod__(self, other: Scalar) -> TensorLike: ...
    def __divmod__(self, other: TensorLike | Scalar) -> tuple[TensorLike, TensorLike]: ...
    def __rdivmod__(self, other: Scalar) -> tuple[TensorLike, TensorLike]: ...
    def __pow__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rpow__(self, other: Scalar) -> TensorLike: ...
    def __and__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rand__(self, other: Scalar) -> TensorLike: ...
    def __or__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __ror__(self, other: Scalar) -> TensorLike: ...
    def __xor__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rxor__(self, other: Scalar) -> TensorLike: ...
    def __lshift__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rlshift__(self, other: Scalar) -> TensorLike: ...
    def __rshift__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __rrshift__(self, other: Scalar) -> TensorLike: ...
    def __eq__(self, other: TensorLike | Scalar) -> TensorLike: ...  # type: ignore[override]
    def __ne__(self, other: TensorLike | Scalar) -> TensorLike: ...  # type: ignore[override]
    def __lt__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __le__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __gt__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __ge__(self, other: TensorLike | Scalar) -> TensorLike: ...
    def __hash__(self) -> int: ...
    def __abs__(self) -> TensorLike: ...
    def __round__(self) -> TensorLike: ...
    def __neg__(self) -> TensorLike: ...
    def __pos__(self) -> TensorLike: ...
    def __invert__(self) -> TensorLike: ...
    def __matmul__(self, other: TensorLike) -> TensorLike: ...
    def __bool__(self) -> bool: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        """The Array API standard's functions, on this tensor's backend."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Share a CPU tensor with NumPy. A tensor on any other device refuses."""

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the memory, which then outlives pool reuse and `shutdown`."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


@runtime_checkable
class QuantizedTensor(Protocol):
    """Weights in a block format, for `linear` and `embedding`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def qtype(self) -> QuantType: ...
    @property
    def device(self) -> Device: ...
    @property
    def nbytes(self) -> int:
        """The memory that it takes on the device, in the backend's own layout."""

    def __getitem__(self, index: int) -> QuantizedTensor:
        """One matrix of a stack, such as one expert's weights."""

    def dequantize(self) -> TensorLike:
        """The float32 values, on the same backend."""

    def to_bytes(self) -> bytes:
        """The blocks as GGUF stores them."""


@runtime_checkable
class KVCache(Protocol):
    """Pages of keys and values for `write_kv` and `paged_attention`, in the backend's layout."""

    @property
    def pages(self) -> int: ...
    @property
    def page_size(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def dim(self) -> int: ...
    @property
    def value_dim(self) -> int: ...
    @property
    def dtype(self) -> DataType: ...
    @property
    def device(self) -> Device: ...
    @property
    def nbytes(self) -> int: ...


@runtime_checkable
class TensorFactory(Protocol):
    """Makes tensors on one backend. `device`, when given, must be that backend's own."""

    def from_numpy(
        self, array: ArrayLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> TensorLike:
        """Copy an array. Without `dtype` it keeps its type, except that float64 becomes float32."""

    def from_dlpack(self, source: Any) -> TensorLike:
        """Share the memory of another library's tensor."""

    def from_slice(
        self,
        data: ArrayLike,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
    ) -> TensorLike:
        """Copy flat, row-major `data` into a tensor of this shape."""

    def from_tensor(
        self, tensor: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> TensorLike:
        """A contiguous copy of any backend's tensor."""

    def empty(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", device: DeviceLike | None = None
    ) -> TensorLike:
        """A tensor whose values are arbitrary."""

    def zeros(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", device: DeviceLike | None = None
    ) -> TensorLike: ...

    def ones(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", device: DeviceLike | None = None
    ) -> TensorLike: ...

    def full(
        self,
        shape: ShapeLike,
        value: Scalar,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
    ) -> TensorLike: ...

    def arange(
        self,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
    ) -> TensorLike:
        """`start + i * step` in `[start, stop)`, or in `[0, start)` without `stop`.

        The default dtype is int64 if all three are integers, and otherwise float32.
        """

    def zeros_like(
        self, tensor: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> TensorLike: ...

    def uniform(
        self,
        shape: ShapeLike,
        low: float = 0,
        high: float = 1,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
    ) -> TensorLike:
        """Values in `[low, high)`. A seed gives the same values on every backend."""

    def normal(
        self,
        shape: ShapeLike,
        mean: float = 0,
        std: float = 1,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
    ) -> TensorLike:
        """Gaussian values. A seed gives the same values on every backend."""

    def kv_cache(
        self,
        pages: int,
        page_size: int,
        kv_heads: int,
        dim: int,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
        value_dim: int | None = None,
    ) -> KVCache:
        """A cache of zeros with room for `pages * page_size` tokens.

        Keys are `dim` wide. So are values, unless `value_dim` says otherwise.
        """
