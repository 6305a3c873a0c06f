"""Operators that reduce axes, or that scan or sort along one."""

from collections.abc import Callable
from math import inf, prod
from typing import Any, Literal

import numpy as np

from treadle import DataType, InvalidArgumentError
from treadle.models.onnx.contract import Context, Either, Host, Tensor, operator
from treadle.models.onnx.operators.arguments import along, axes_of, axis_of, listed
from treadle.models.onnx.operators.elementwise import divide

Axes = tuple[int, ...]
_Reduction = Callable[[Context, Any, Axes], Any]
"""It keeps the axes, with size 1, and may give any dtype."""


def _reduction(name: str) -> Callable[[_Reduction], _Reduction]:
    def register(function: _Reduction) -> _Reduction:
        @operator(name, host=True)
        def reduce(
            on: Context,
            x: Tensor,
            given: Host | None = None,
            *,
            axes: Axes | None = None,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Either:
            every = () if noop_with_empty_axes else range(x.ndim)
            chosen = tuple(axes_of(listed(given, axes) or every, x.ndim))
            wide = on.cast(x, "float32") if DataType(x.dtype).is_float else x
            result = on.cast(function(on, wide, chosen), x.dtype)
            return result if keepdims else on.ops.squeeze(result, chosen)

        return function

    return register


def _count(x: Any, axes: Axes) -> int:
    return prod(x.shape[axis] for axis in axes)


@_reduction("ReduceSum")
def _sum(on: Context, x: Any, axes: Axes) -> Any:
    return on.ops.sum(x, axes, keepdims=True)


@_reduction("ReduceProd")
def _product(on: Context, x: Any, axes: Axes) -> Any:
    return on.ops.prod(x, axes, keepdims=True)


@_reduction("ReduceMean")
def _mean(on: Context, x: Any, axes: Axes) -> Any:
    if DataType(x.dtype).is_float:
        return on.ops.mean(x, axes, keepdims=True)
    return divide(on, _sum(on, x, axes), _count(x, axes))


@_reduction("ReduceMax")
def _max(on: Context, x: Any, axes: Axes) -> Any:
    return on.ops.max(x, axes, keepdims=True) if _count(x, axes) else _filled(on, x, axes, 0)


@_reduction("ReduceMin")
def _min(on: Context, x: Any, axes: Axes) -> Any:
    return on.ops.min(x, axes, keepdims=True) if _count(x, axes) else _filled(on, x, axes, 1)


def _filled(on: Context, x: Any, axes: Axes, end: Literal[0, 1]) -> Any:
    """The extreme of no values is the type's lowest value, at end 0, or its highest."""
    dtype = DataType(x.dtype)
    ends: tuple[float, float] = (-inf, inf) if dtype.is_float else (False, True)
    if dtype.is_integer:
        ends = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return on.factory.full(shape, ends[end], dtype)


@_reduction("ReduceL1")
def _l1(on: Context, x: Any, axes: Axes) -> Any:
    return _sum(on, abs(x), axes)


@_reduction("ReduceSumSquare")
def _sum_of_squares(on: Context, x: Any, axes: Axes) -> Any:
    return _sum(on, x * x, axes)


@_reduction("ReduceL2")
def _l2(on: Context, x: Any, axes: Axes) -> Any:
    return on.ops.sqrt(_sum_of_squares(on, on.cast(x, "float32"), axes))


@_reduction("ReduceLogSum")
def _log_sum(on: Context, x: Any, axes: Axes) -> Any:
    return on.ops.log(_sum(on, on.cast(x, "float32"), axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(on: Context, x: Any, axes: Axes) -> Any:
    x = on.cast(x, "float32")
    largest = _max(on, x, axes)
    shift = on.ops.where(on.ops.isfinite(largest), largest, 0.0)
    return _log_sum(on, on.ops.exp(x - shift), axes) + shift


def _arg_extreme(name: str, op: str) -> None:
    @operator(name)
    def find(
        on: Context, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Either:
        first = getattr(on.ops, op)
        if select_last_index:
            return x.shape[axis] - 1 - first(on.ops.flip(x, axis), axis, bool(keepdims))
        return first(x, axis, bool(keepdims))


_arg_extreme("ArgMax", "argmax")
_arg_extreme("ArgMin", "argmin")


@operator("TopK", since=10, outputs=2)
def top_k(
    on: Context, x: Tensor, k: Host, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """Sorted results also serve when `sorted` is 0, which allows any order."""
    axis, count = axis_of(axis, x.ndim), k.item()
    if not 0 <= count <= x.shape[axis]:
        raise InvalidArgumentError(f"k is {count}, but axis {axis} has {x.shape[axis]} values")
    if largest and x.dtype.is_float and axis == x.ndim - 1:
        return on.ops.top_k(x, count)
    order = on.ops.argsort(x, axis, descending=bool(largest))[along(axis, slice(count))]
    return on.ops.take_along_axis(x, order, axis), order


def _running_products(on: Context, x: Tensor, axis: int) -> Tensor:
    """With a 1 first. Each round doubles how many values a product covers."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    x, reach = on.ops.concat([on.factory.ones(shape, x.dtype), x], axis), 1
    while reach < x.shape[axis]:
        later = x[along(axis, slice(reach, None))] * x[along(axis, slice(-reach))]
        x, reach = on.ops.concat([x[along(axis, slice(reach))], later], axis), 2 * reach
    return x


def _running_sums(on: Context, x: Tensor, axis: int) -> Tensor:
    """With a 0 first."""
    return on.ops.cumulative_sum(x, axis, include_initial=True)


def _scan(name: str, running: Callable[[Context, Tensor, int], Tensor]) -> None:
    @operator(name)
    def scan(on: Context, x: Tensor, axis: Host, *, exclusive: int = 0, reverse: int = 0) -> Either:
        at = axis_of(axis.item(), x.ndim)
        wide = on.cast(x, "float32") if x.dtype.is_float else x
        totals = running(on, on.ops.flip(wide, at) if reverse else wide, at)
        totals = totals[along(at, slice(-1) if exclusive else slice(1, None))]
        return on.cast(on.ops.flip(totals, at) if reverse else totals, x.dtype)


_scan("CumSum", _running_sums)
_scan("CumProd", _running_products)
