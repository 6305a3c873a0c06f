"""The standard's functions that describe dtypes and devices."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.core.layout import MAX_DIMS, dense
from treadle.ops import checks, elementwise_rules
from treadle.tensors.tensor import Tensor
from treadle_interfaces import (
    BackendCapabilities,
    DataType,
    Device,
    DTypeError,
    InvalidArgumentError,
    Scalar,
)

Kind: TypeAlias = DataType | str | tuple[DataType | str, ...]

_KINDS: dict[str, Callable[[DataType], bool]] = {
    "bool": lambda dtype: dtype is DataType.BOOL,
    "signed integer": lambda dtype: dtype.startswith("int"),
    "unsigned integer": lambda dtype: dtype.startswith("uint"),
    "integral": lambda dtype: dtype.is_integer,
    "real floating": lambda dtype: dtype.is_float,
    "complex floating": lambda dtype: False,
    "numeric": lambda dtype: dtype is not DataType.BOOL,
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DataType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DataType


def _dtype_of(value: Tensor | DataType) -> DataType:
    return value.dtype if isinstance(value, Tensor) else DataType.parse(value)


def _is_of_kind(dtype: DataType, kind: Kind) -> bool:
    if isinstance(kind, tuple):
        return any(_is_of_kind(dtype, each) for each in kind)
    if isinstance(kind, DataType):
        return dtype is kind
    if kind not in _KINDS:
        raise InvalidArgumentError(f"kind must be a dtype or one of {list(_KINDS)}, got {kind!r}")
    return _KINDS[kind](dtype)


class DataTypes:
    def isdtype(self, dtype: DataType, kind: Kind) -> bool:
        return _is_of_kind(DataType.parse(dtype), kind)

    def result_type(self, *arrays_and_dtypes: Tensor | DataType | Scalar) -> DataType:
        operands = {
            f"argument {at}": x if isinstance(x, int | float) else dense((), _dtype_of(x))
            for at, x in enumerate(arrays_and_dtypes)
        }
        if all(isinstance(x, int | float) for x in operands.values()):
            raise DTypeError("result_type: needs at least one tensor or dtype")
        return elementwise_rules.meeting(**operands).outputs[0].dtype

    def can_cast(self, from_: Tensor | DataType, to: DataType, /) -> bool:
        source, target = (dense((), _dtype_of(each)) for each in (from_, to))
        try:
            return checks.promoted(source=source, target=target) is target.dtype
        except DTypeError:
            return False

    def finfo(self, type: Tensor | DataType, /) -> FloatInfo:
        import ml_dtypes  # Slow to import. Its `finfo` knows bfloat16 too.

        dtype = checks.floats("finfo: type", dense((), _dtype_of(type))).dtype
        info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        eps, largest, smallest = map(float, (info.eps, info.max, info.smallest_normal))
        return FloatInfo(info.bits, eps, largest, -largest, smallest, dtype)

    def iinfo(self, type: Tensor | DataType, /) -> IntegerInfo:
        dtype = checks.indices("iinfo: type", dense((), _dtype_of(type))).dtype
        info = np.iinfo(dtype.numpy)
        return IntegerInfo(info.bits, info.max, info.min, dtype)


class Info:
    """What `__array_namespace_info__` gives. A namespace has the one device of its backend."""

    def __init__(self, device: Device, capabilities: BackendCapabilities) -> None:
        self._device, self._can = device, capabilities

    def capabilities(self) -> dict[str, Any]:
        most = self._can.max_tensor_dims or MAX_DIMS
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": most}

    def default_device(self) -> Device:
        return self._device

    def devices(self) -> list[Device]:
        return [self._device]

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DataType]:
        integer = DataType.INT64
        return {"real floating": DataType.FLOAT32, "integral": integer, "indexing": integer}

    def dtypes(
        self, *, device: Device | None = None, kind: Kind | None = None
    ) -> dict[str, DataType]:
        offered = (dtype for dtype in DataType if dtype in self._can.supported_dtypes)
        return {str(dtype): dtype for dtype in offered if kind is None or _is_of_kind(dtype, kind)}
