"""The standard's functions that rearrange tensors, and the products that are built on those."""

from collections.abc import Sequence
from math import prod
from typing import Any

from treadle.backend.namespace.base import Part
from treadle.core.layout import axis_index, integers, reshaped
from treadle.ops import checks
from treadle.tensors.tensor import Tensor
from treadle_interfaces import InvalidArgumentError, ShapeError, ShapeLike
from treadle_interfaces.values import Axes


def _axes(op: str, axes: Axes, x: Tensor) -> list[int]:
    found = [axis_index(op, axis, x.shape) for axis in integers(op, "axes", axes)]
    if len(set(found)) < len(found):
        raise ShapeError(f"{op}: {axes} names an axis of {x.shape} twice")
    return found


def _other_axes(axes: list[int], x: Tensor) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


class Manipulation(Part):
    def reshape(self, x: Tensor, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
        if copy is False and not reshaped(x.layout, integers("reshape", "shape", shape))[1]:
            raise InvalidArgumentError("reshape: copy is False, but these strides need a copy")
        return (self._factory.from_tensor(x) if copy else x).reshape(shape)

    def permute_dims(self, x: Tensor, /, axes: Sequence[int]) -> Any:
        return self._ops.permute(x, axes)

    def matrix_transpose(self, x: Tensor, /) -> Any:
        return self._ops.transpose(x)

    def moveaxis(self, x: Tensor, source: Axes, destination: Axes, /) -> Any:
        sources, places = _axes("moveaxis", source, x), _axes("moveaxis", destination, x)
        if len(sources) != len(places):
            raise ShapeError(f"moveaxis: {source} and {destination} differ in length")
        order = _other_axes(sources, x)
        for place, axis in sorted(zip(places, sources, strict=True)):
            order.insert(place, axis)
        return self._ops.permute(x, order)

    def concat(self, arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Any:
        if axis is None:
            return self._ops.concat([x.reshape(-1) for x in arrays])
        return self._ops.concat(arrays, axis)

    def unstack(self, x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
        return tuple(self.moveaxis(x, axis, 0))

    def broadcast_arrays(self, *arrays: Tensor) -> list[Tensor]:
        shape = checks.broadcast(*(x.shape for x in arrays))
        return [self._ops.broadcast_to(x, shape) for x in arrays]

    def meshgrid(self, *arrays: Tensor, indexing: str = "xy") -> list[Tensor]:
        if indexing not in ("xy", "ij"):
            raise InvalidArgumentError(f'meshgrid: indexing must be "xy" or "ij", got {indexing!r}')
        axes = list(range(len(arrays)))
        if indexing == "xy":
            axes[:2] = reversed(axes[:2])
        shapes = ([-1 if at == axis else 1 for at in range(len(axes))] for axis in axes)
        return self.broadcast_arrays(*map(Tensor.reshape, arrays, shapes))

    def roll(self, x: Tensor, /, shift: int | Sequence[int], *, axis: Axes = None) -> Any:
        if axis is None:
            return self.roll(x.reshape(-1), shift, axis=0).reshape(x.shape)
        axes, shifts = integers("roll", "axis", axis), integers("roll", "shift", shift)
        shifts = shifts * len(axes) if len(shifts) == 1 else shifts
        if len(shifts) != len(axes):
            raise ShapeError(f"roll: shift {shift} and axis {axis} differ in length")
        for each, amount in zip(axes, shifts, strict=True):
            size = x.shape[axis_index("roll", each, x.shape)]
            wrapped = amount % size if size else 0
            x = self._ops.concat(self._ops.split(x, [size - wrapped, wrapped], each)[::-1], each)
        return x

    def vecdot(self, x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Any:
        rows, columns = (self.moveaxis(x, axis, -1) for x in (x1, x2))
        return self._ops.matmul(rows[..., None, :], columns[..., None])[..., 0, 0]

    def tensordot(
        self, x1: Tensor, x2: Tensor, /, *, axes: int | Sequence[Sequence[int]] = 2
    ) -> Any:
        if isinstance(axes, int) and axes < 0:
            raise InvalidArgumentError(f"tensordot: a count of axes cannot be negative, got {axes}")
        pair: Any = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
        inner_shapes, outer_shapes, matrices = [], [], []
        for x, given in zip((x1, x2), pair, strict=True):
            inner = _axes("tensordot", given, x)
            outer = _other_axes(inner, x)
            inner_shapes.append([x.shape[axis] for axis in inner])
            outer_shapes.append([x.shape[axis] for axis in outer])
            turned = self._ops.permute(x, outer + inner)
            matrices.append(turned.reshape(prod(outer_shapes[-1]), prod(inner_shapes[-1])))
        if inner_shapes[0] != inner_shapes[1]:
            raise ShapeError(f"tensordot: axes {axes} of {x1.shape} and {x2.shape} differ in size")
        product = self._ops.matmul(*matrices, transpose_b=True)
        return product.reshape(outer_shapes[0] + outer_shapes[1])
