"""Users' data as NumPy arrays, and conversions between dtypes."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle_interfaces import DataType, DTypeError, DTypeLike, InvalidArgumentError, TreadleError


@cache
def _conversion(op: str, source: np.dtype[Any], target: DataType | None) -> tuple[DataType, bool]:
    """The dtype that data becomes, and whether its values may not fit that."""
    if source.kind not in "biuf" and source.name != "bfloat16":
        raise DTypeError(f"{op}: expected real numbers or bools, got {source}")
    if target is None:
        name = "float32" if source.kind == "f" and source.itemsize > 4 else source.name
        if name not in tuple(DataType):
            raise DTypeError(f"{op}: no tensor holds {name}. Pass a dtype: {', '.join(DataType)}")
        target = DataType(name)
    return target, target.is_integer and not np.can_cast(source, target.numpy)


def as_array(op: str, data: ArrayLike, dtype: DTypeLike | None) -> tuple[NDArray[Any], DataType]:
    """A user's data as an array, and the dtype that its tensor will have."""
    try:
        array = np.asarray(data)
    except TreadleError:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{op}: the data is not an array: {error}") from None
    target, may_not_fit = _conversion(
        op, array.dtype, None if dtype is None else DataType.parse(dtype)
    )
    if may_not_fit and array.size:
        bounds = np.iinfo(target.numpy)
        # A broadcast array may show far more values than memory holds, so skip its repeats.
        stored = array[(*(slice(None) if stride else 0 for stride in array.strides), ...)]
        for extreme in stored.min().item(), stored.max().item():
            if not bounds.min - 1 < extreme < bounds.max + 1:
                raise InvalidArgumentError(f"{op}: {extreme} does not fit {target}")
    return array, target


def convert(array: NDArray[Any], dtype: DataType) -> NDArray[Any]:
    """A contiguous copy by the rules of `to_dtype`."""
    with np.errstate(all="ignore"):
        if not dtype.is_integer or array.dtype.kind in "biu":
            return array.astype(dtype.numpy, order="C")
        wide, bounds = array.astype(np.float64), np.iinfo(dtype.numpy)
        result = np.asarray(np.nan_to_num(wide).clip(bounds.min, bounds.max))
        result = result.astype(dtype.numpy, order="C")
        result[wide >= bounds.max] = bounds.max  # float64 cannot hold int64's largest value.
        return result
