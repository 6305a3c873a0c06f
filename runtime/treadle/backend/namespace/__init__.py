"""The Array API standard's namespace: a thin view of one backend's ops and factory.

It leaves out float64, complex and 16-bit integer dtypes, uint64, mutation, results whose shapes
depend on the data, and the `linalg` and `fft` extensions.
"""

import math
from typing import Any, NoReturn

from treadle.backend.dispatch import Dispatcher
from treadle.backend.factory import Factory
from treadle.backend.namespace.creation import Creation
from treadle.backend.namespace.dtypes import DataTypes, Info
from treadle.backend.namespace.manipulation import Manipulation
from treadle.backend.namespace.statistics import Statistics
from treadle.ops import bind_ops
from treadle.ops.support import ELEMENTWISE_OPS
from treadle.tensors.tensor import Tensor
from treadle_interfaces import DataType, InvalidArgumentError

VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12"
"""The editions of the standard that a caller may ask for."""

_ELEMENTWISE = ELEMENTWISE_OPS - {"clip"}
_ALIKE = (
    *("all", "any", "argsort", "broadcast_to", "expand_dims", "flip", "matmul", "max", "mean"),
    *("min", "repeat", "sort", "squeeze", "stack", "take", "take_along_axis", "tile", "tril"),
    *("triu", "var"),
)
"""With the elementwise ops, those that are the standard's functions just as they stand."""


class Namespace(Creation, DataTypes, Manipulation, Statistics):
    __array_api_version__ = VERSIONS[-1]
    __name__ = "treadle"
    e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._factory = dispatcher, Factory(dispatcher)
        self._ops = ops = bind_ops(dispatcher.apply)
        vars(self).update({name: getattr(ops, name) for name in (*_ELEMENTWISE, *_ALIKE)})
        vars(self).update({str(dtype): dtype for dtype in DataType})
        self.real = self.conj = ops.positive

    def clip(self, x: Tensor, /, min: Any = None, max: Any = None) -> Any:
        """In the standard, the bounds have no say in the dtype."""
        return self._ops.clip(x, min, max).to_dtype(x.dtype)

    def __array_namespace_info__(self) -> Info:
        return Info(self._dispatcher.device, self._dispatcher.capabilities)

    def of_version(self, version: str | None) -> "Namespace":
        if version is not None and version not in VERSIONS:
            raise InvalidArgumentError(
                f"api_version must be one of {', '.join(VERSIONS)}, got {version!r}"
            )
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"Treadle's array namespace has no {name!r}. For what it leaves out, such as float64, "
            "complex numbers and shapes that depend on data, use NumPy on a copy from to_numpy()"
        )
