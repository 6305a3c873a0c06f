"""Forms that many operators' arguments share."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from treadle import ShapeError
from treadle.models.onnx.ir import Array

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes: TypeAlias = tuple[int, ...]


def listed(given: Array | None, attribute: Sequence[int] | None) -> tuple[int, ...]:
    """A list that older opsets give as an attribute, and newer ones as an input."""
    return tuple(attribute or ()) if given is None else tuple(given.ravel().tolist())


def axis_of(axis: int, rank: int) -> int:
    """Counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} among {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    found = [axis_of(int(axis), rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {found} name one twice")
    return found


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """An index for one axis, counted from the front, that leaves the others whole."""
    return (*[slice(None)] * axis, index)


def spread(vector: Any, axis: int, rank: int) -> Any:
    """The vector, shaped to broadcast along one axis, counted from the front."""
    return vector.reshape((vector.size, *[1] * (rank - axis - 1)))


def halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    """Padding, shared between an axis's start and end."""
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def same_padding(size: int, stride: int, span: int, auto_pad: AutoPad) -> tuple[int, int]:
    """Enough that a window of `span` starts at every multiple of `stride` within `size`."""
    last_start = (size - 1) // stride * stride
    return halves(max(last_start + span - size, 0), auto_pad)
