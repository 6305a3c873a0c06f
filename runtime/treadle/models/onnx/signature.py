"""What a model takes and gives, and the check of a caller's arrays against that."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from treadle import DataType, DTypeError, InvalidArgumentError, ShapeError
from treadle.models.onnx.ir import Array


class TensorSpec(NamedTuple):
    """One of a model's inputs or outputs."""

    dtype: DataType
    shape: tuple[int | str | None, ...] | None
    """A dynamic axis is its name, or None if it has none. All is None if the rank is open too."""

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        sizes = ("?" if size is None else _printable(str(size)) for size in self.shape)
        return f"{self.dtype}[{', '.join(sizes)}]"

    def allows(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == expected or not isinstance(expected, int)
            for size, expected in zip(shape, self.shape, strict=True)
        )


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def checked(given: Any, inputs: Mapping[str, TensorSpec]) -> list[Array]:
    """The caller's arrays, in the order of `inputs`."""
    if not isinstance(given, Mapping):
        raise DTypeError(
            f"run: give a dict of arrays, not {type(given).__name__}. {_takes(inputs)}"
        )
    faults = [f"{name!r:.200} is not an input" for name in given if name not in inputs]
    faults += [f"{name!r} is missing" for name in inputs if name not in given]
    if faults:
        raise InvalidArgumentError(f"run: {', and '.join(faults)}. {_takes(inputs)}")
    return [_array(name, given[name], spec) for name, spec in inputs.items()]


def clashing_axis(arrays: list[Array], inputs: Mapping[str, TensorSpec]) -> str | None:
    """A named axis that has two sizes. It may explain a run that failed.

    It cannot be refused beforehand, since many files give one name to unrelated axes.
    """
    first_seen: dict[str, tuple[str, int]] = {}
    for (name, spec), array in zip(inputs.items(), arrays, strict=True):
        for axis, size in zip(spec.shape or (), array.shape, strict=False):
            if isinstance(axis, str):
                other, other_size = first_seen.setdefault(axis, (name, size))
                if size != other_size:
                    return f"the axis {axis!r} is {other_size} in {other!r}, but {size} in {name!r}"
    return None


def shape_of_one(spec: TensorSpec) -> tuple[int, ...] | None:
    """An input's shape in a batch of one. None if an axis after the first is dynamic."""
    if spec.shape is None or not all(isinstance(size, int) for size in spec.shape[1:]):
        return None
    return tuple(size if isinstance(size, int) else 1 for size in spec.shape)


def _takes(inputs: Mapping[str, TensorSpec]) -> str:
    listed = ", ".join(f"{name!r}: {spec}" for name, spec in inputs.items())
    return f"The model takes {listed or 'nothing'}"


def _array(name: str, value: Any, spec: TensorSpec) -> Array:
    try:
        array = np.asarray(value)
        # Python's numbers have no width of their own. Floats still never become integers.
        is_plain = type(value) in (list, tuple, int, float)
        if is_plain and array.dtype.kind in ("if" if spec.dtype.is_float else "i"):
            array = array if spec.dtype is DataType.BOOL else np.array(value, spec.dtype.numpy)
    except (ValueError, OverflowError) as error:
        raise DTypeError(f"run: {name!r} must be an array of {spec}: {error}") from None
    got = f"run: {name!r} must be {spec}, but is {array.dtype}{list(array.shape)}"
    if array.dtype != spec.dtype.numpy:
        raise DTypeError(f"{got}. Convert it with astype")
    if not spec.allows(array.shape):
        raise ShapeError(got)
    return array
