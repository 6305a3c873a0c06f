"""Checks that rules share. `Op.check` puts the op's name in front of their messages."""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from treadle.core.layout import CacheLayout, Layout, QuantLayout, Shape, axis_index
from treadle_interfaces import (
    DataType,
    DTypeError,
    InvalidArgumentError,
    OutOfRangeError,
    Scalar,
    ShapeError,
)


def _described(value: Any) -> str:
    if isinstance(value, QuantLayout):
        return f"a quantized tensor ({value})"
    if isinstance(value, Layout | CacheLayout):
        return repr(value)
    return "a list" if isinstance(value, tuple) else repr(value)


def tensor(name: str, value: Any, axes: str | None = None) -> Layout:
    """`axes` names the axes that it must have, such as "tokens, heads, dim"."""
    if not isinstance(value, Layout):
        raise DTypeError(f"{name} must be a tensor, got {_described(value)}")
    if axes is not None:
        count = len(axes.split(",")) - axes.startswith("...")
        if value.ndim < count or (value.ndim > count and not axes.startswith("...")):
            raise ShapeError(f"{name} must be [{axes}], got shape {value.shape}")
    return value


def floats(name: str, value: Any, axes: str | None = None) -> Layout:
    layout = tensor(name, value, axes)
    if not layout.dtype.is_float:
        raise DTypeError(f"{name} must be a float tensor, got {layout}. Convert it with to_dtype")
    return layout


def indices(name: str, value: Any, axes: str | None = None) -> Layout:
    layout = tensor(name, value, axes)
    if not layout.dtype.is_integer:
        raise DTypeError(f"{name} must be an integer tensor, got {layout}")
    return layout


def bools(name: str, value: Any) -> Layout:
    layout = tensor(name, value)
    if layout.dtype is not DataType.BOOL:
        raise DTypeError(f"{name} must be a bool tensor, got {layout}")
    return layout


def cache(value: Any) -> CacheLayout:
    if not isinstance(value, CacheLayout):
        raise DTypeError(f"cache must come from factory.kv_cache, got {_described(value)}")
    return value


def shaped(name: str, layout: Layout, shape: Shape, because: str) -> None:
    if layout.shape != shape:
        raise ShapeError(f"{name} has shape {layout.shape} but must be {shape}, to match {because}")


def same_dtype(**operands: Layout) -> DataType:
    dtypes = {layout.dtype for layout in operands.values()}
    if len(dtypes) > 1:
        found = ", ".join(f"{name} is {layout.dtype}" for name, layout in operands.items())
        raise DTypeError(f"operands must have one dtype, but {found}. Convert with to_dtype")
    return dtypes.pop()


def promoted(**operands: Layout) -> DataType:
    """The narrowest dtype that holds every value of operands of one kind."""
    dtypes = {layout.dtype for layout in operands.values()}
    if len(dtypes) == 1:
        return dtypes.pop()
    if all(dtype.is_float for dtype in dtypes):
        return DataType.FLOAT32
    if all(dtype.is_integer for dtype in dtypes):
        holders = (
            wide
            for wide in DataType
            if wide.is_integer and all(np.can_cast(dtype.numpy, wide.numpy) for dtype in dtypes)
        )
        return min(holders, key=lambda dtype: dtype.itemsize)
    found = ", ".join(f"{name} is {layout.dtype}" for name, layout in operands.items())
    raise DTypeError(
        f"operands must be all floats, all integers or all bools, but {found}. "
        "Convert with to_dtype"
    )


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's own function reports a result that is too large as a mismatch."""
    axes = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


def axis(value: Any, shape: Shape, extra: int = 0) -> int:
    return axis_index("", value, shape, extra)


def axis_or_only(value: Any, shape: Shape) -> int:
    """An axis that may be left out if there is only one."""
    if value is None and len(shape) != 1:
        raise ShapeError(f"axis must be given for shape {shape}. Only a vector needs none")
    return axis(0 if value is None else value, shape)


def axes(value: Any, shape: Shape, extra: int = 0) -> tuple[int, ...]:
    """One axis or several, counted from the front and in rising order."""
    given = value if isinstance(value, tuple) else (value,)
    found = sorted({axis(each, shape, extra) for each in given})
    if len(found) < len(given):
        raise ShapeError(f"axis {value} names an axis of shape {shape} twice")
    return tuple(found)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int):
        raise DTypeError(f"{name} must be True or False, got {_described(value)}")
    return bool(value)


def number(name: str, value: Any, rule: str, holds: Callable[[float], bool]) -> float:
    if not isinstance(value, int | float):
        raise DTypeError(f"{name} must be a number, got {_described(value)}")
    if not (abs(value) < 1e308 and holds(value)):
        raise InvalidArgumentError(f"{name} must be {rule}, got {value}")
    return float(value)


def scalar(name: str, value: Any, dtype: DataType) -> Scalar:
    """A Python scalar, adapted to stand beside tensors of `dtype`."""
    if not isinstance(value, int | float):
        raise DTypeError(f"{name} must be a tensor or a number, got {_described(value)}")
    if dtype.is_float:
        too_large = isinstance(value, int) and abs(value) > 1e308
        return (math.inf if value > 0 else -math.inf) if too_large else float(value)
    if isinstance(value, float) and not value.is_integer():
        raise DTypeError(f"{name} is {value}, which {dtype} cannot hold. Convert with to_dtype")
    low, high = (0, 1)
    if dtype.is_integer:
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    if not low <= value <= high:
        raise InvalidArgumentError(f"{name} is {value}, which {dtype} cannot hold")
    return int(value) if dtype.is_integer else bool(value)


def held(value: Scalar, dtype: DataType) -> Any:
    """An adapted scalar, rounded once to what a tensor would hold."""
    with np.errstate(over="ignore"):
        return np.array(value).astype(dtype.numpy).item()


def out_of_range(op: str, what: str, value: int, low: int, end: int) -> OutOfRangeError:
    """For engines, which check indices while they run."""
    return OutOfRangeError(f"{op}: {what} {value} is outside the range {low} to {end - 1}")
