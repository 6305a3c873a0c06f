"""The standard's reductions and scans, where they take more than the op of the same name."""

from collections.abc import Callable
from typing import Any

from treadle.backend.namespace.base import Part
from treadle.core.layout import axis_index
from treadle.ops import checks
from treadle.tensors.tensor import Tensor
from treadle_interfaces import DTypeLike
from treadle_interfaces.values import Axes


def _in_dtype(dtype: DTypeLike | None, op: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """Integers widen to int64 in the op. Narrowing afterwards wraps as a narrow sum would have."""
    return op(x, *args) if dtype is None else op(x.to_dtype(dtype), *args).to_dtype(dtype)


class Statistics(Part):
    def sum(
        self,
        x: Tensor,
        /,
        *,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
    ) -> Any:
        return _in_dtype(dtype, self._ops.sum, x, axis, keepdims)

    def prod(
        self,
        x: Tensor,
        /,
        *,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        keepdims: bool = False,
    ) -> Any:
        return _in_dtype(dtype, self._ops.prod, x, axis, keepdims)

    def cumulative_sum(
        self,
        x: Tensor,
        /,
        *,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        include_initial: bool = False,
    ) -> Any:
        return _in_dtype(dtype, self._ops.cumulative_sum, x, axis, include_initial)

    def std(
        self, x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
    ) -> Any:
        wide = x.to_dtype("float32") if x.dtype.is_float else x  # A half type's variance overflows.
        return self._ops.sqrt(self._ops.var(wide, axis, keepdims, correction)).to_dtype(x.dtype)

    def argmax(self, x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
        return self._ops.argmax(x, axis, keepdims)

    def argmin(self, x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
        return self._ops.argmin(x, axis, keepdims)

    def count_nonzero(self, x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
        return self._ops.sum(x.to_dtype("bool"), axis, keepdims)

    def diff(
        self,
        x: Tensor,
        /,
        *,
        axis: int = -1,
        n: int = 1,
        prepend: Tensor | None = None,
        append: Tensor | None = None,
    ) -> Any:
        checks.number("diff: n", n, "zero or more", lambda n: n >= 0)
        before = (slice(None),) * axis_index("diff", axis, x.shape)
        if prepend is not None or append is not None:
            x = self._ops.concat([part for part in (prepend, x, append) if part is not None], axis)
        for _ in range(n):
            x = x[(*before, slice(1, None))] - x[(*before, slice(-1))]
        return x
