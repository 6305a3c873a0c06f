"""The standard's functions that make tensors."""

from typing import Any

import numpy as np

from treadle.backend.namespace.base import Part
from treadle.core.layout import integers
from treadle.ops import checks
from treadle.tensors.tensor import Tensor
from treadle_interfaces import (
    DataType,
    Device,
    DeviceLike,
    DTypeLike,
    InvalidArgumentError,
    Scalar,
    ShapeLike,
)

_DType = DTypeLike | None
_Device = DeviceLike | None


def _or_float32(dtype: _DType) -> DTypeLike:
    return DataType.FLOAT32 if dtype is None else dtype


class Creation(Part):
    def _is_here(self, x: Tensor, device: _Device) -> bool:
        is_ours = x.buffer.owner.acting_for("asarray") is self._dispatcher
        return is_ours and (device is None or Device(device) == x.device)

    def asarray(
        self, obj: Any, /, *, dtype: _DType = None, device: _Device = None, copy: bool | None = None
    ) -> Tensor:
        is_tensor = isinstance(obj, Tensor)
        fits = is_tensor and (dtype is None or DataType.parse(dtype) is obj.dtype)
        if fits and not copy and self._is_here(obj, device):
            tensor: Tensor = obj
            return tensor
        if copy is False:
            raise InvalidArgumentError(
                "asarray: copy is False, but this needs a copy. To share memory, use from_dlpack"
            )
        make = self._factory.from_tensor if is_tensor else self._factory.from_numpy
        return make(obj, dtype, device)

    def astype(
        self, x: Tensor, dtype: DTypeLike, /, *, copy: bool = True, device: _Device = None
    ) -> Tensor:
        return self.asarray(x, dtype=dtype, device=device, copy=copy or None)

    def from_dlpack(self, x: Any, /, *, device: _Device = None, copy: bool | None = None) -> Tensor:
        return self.asarray(self._factory.from_dlpack(x), device=device, copy=copy)

    def arange(
        self,
        start: float,
        /,
        stop: float | None = None,
        step: float = 1,
        *,
        dtype: _DType = None,
        device: _Device = None,
    ) -> Tensor:
        return self._factory.arange(start, stop, step, dtype, device)

    def linspace(
        self,
        start: float,
        stop: float,
        /,
        num: int,
        *,
        dtype: _DType = None,
        device: _Device = None,
        endpoint: bool = True,
    ) -> Tensor:
        checks.number("linspace: num", num, "a count", lambda n: isinstance(n, int) and n >= 0)
        values = np.linspace(start, stop, num, endpoint=endpoint)
        return self._factory.from_numpy(values, dtype, device)

    def eye(
        self,
        n_rows: int,
        n_cols: int | None = None,
        /,
        *,
        k: int = 0,
        dtype: _DType = None,
        device: _Device = None,
    ) -> Any:
        shape = integers("eye", "the sizes", (n_rows, n_rows if n_cols is None else n_cols))
        ones = self._ops.broadcast_to(self.ones((), dtype=dtype, device=device), shape)
        return self._ops.tril(self._ops.triu(ones, k), k)

    def full(
        self, shape: ShapeLike, fill_value: Scalar, *, dtype: _DType = None, device: _Device = None
    ) -> Tensor:
        if dtype is None and isinstance(fill_value, int):
            dtype = DataType.BOOL if isinstance(fill_value, bool) else DataType.INT64
        return self._factory.full(shape, fill_value, _or_float32(dtype), device)

    def empty(self, shape: ShapeLike, *, dtype: _DType = None, device: _Device = None) -> Tensor:
        return self._factory.empty(shape, _or_float32(dtype), device)

    def empty_like(self, x: Tensor, /, *, dtype: _DType = None, device: _Device = None) -> Tensor:
        return self._factory.empty(x.shape, x.dtype if dtype is None else dtype, device)

    def zeros(self, shape: ShapeLike, *, dtype: _DType = None, device: _Device = None) -> Tensor:
        return self._factory.zeros(shape, _or_float32(dtype), device)

    def zeros_like(self, x: Tensor, /, *, dtype: _DType = None, device: _Device = None) -> Tensor:
        return self._factory.zeros(x.shape, x.dtype if dtype is None else dtype, device)

    def ones(self, shape: ShapeLike, *, dtype: _DType = None, device: _Device = None) -> Tensor:
        return self._factory.ones(shape, _or_float32(dtype), device)

    def ones_like(self, x: Tensor, /, *, dtype: _DType = None, device: _Device = None) -> Tensor:
        return self._factory.ones(x.shape, x.dtype if dtype is None else dtype, device)

    def full_like(
        self, x: Tensor, /, fill_value: Scalar, *, dtype: _DType = None, device: _Device = None
    ) -> Tensor:
        return self._factory.full(x.shape, fill_value, x.dtype if dtype is None else dtype, device)
