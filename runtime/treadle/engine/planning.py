"""What the CPU and CUDA planners share: operands whose addresses are not known yet, and scratch.

A planner is a function named for its op. It takes the plan, the outputs, and the op's arguments by
name, with a `Ref` for each tensor. The planner named `FORMULA` serves every elementwise call, and
takes the plan, the output, the formula and its inputs. A fused call's planner takes the plan, the
call and all its operands.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, Self, TypeAlias

from treadle.core.layout import Layout, Shape, dense, indexed, reshaped
from treadle.core.sizes import aligned
from treadle.ops import Call
from treadle.ops.formulas import operands_of
from treadle.ops.internal import copying
from treadle_interfaces import DataType, Scalar

Planners: TypeAlias = Mapping[str, Callable[..., None]]

FORMULA = "formula"


@dataclass(frozen=True)
class Address:
    """`offset` bytes past the start of the operand in `slot`."""

    slot: int
    offset: int
    dtype: str


@dataclass(frozen=True)
class Ref:
    """Stands for an operand, or part of one."""

    slot: int
    layout: Any
    offset: int = 0

    @property
    def shape(self) -> Shape:
        return tuple(self.layout.shape)

    @property
    def strides(self) -> Shape:
        return tuple(self.layout.strides)

    @property
    def dtype(self) -> DataType:
        """A quantized matrix is bytes."""
        return getattr(self.layout, "dtype", DataType.UINT8)

    def address(self, dtype: str | None = None, offset: int = 0) -> Address:
        return Address(self.slot, self.offset + offset, dtype or self.dtype)

    def alias(self, layout: Any, offset: int = 0) -> Ref:
        return Ref(self.slot, layout, self.offset + offset)

    def __getitem__(self, index: Any) -> Ref:
        return self.alias(*indexed(self.layout, index))

    def shaped(self, *shape: int) -> Ref:
        """Of a contiguous operand."""
        return self.alias(dense(shape, self.dtype))

    def broadcast(self, shape: Shape) -> Ref:
        return self.alias(self.layout.broadcast(shape))

    def permuted(self, axes: list[int]) -> Ref:
        return self.alias(self.layout.permuted(axes))

    def axis_last(self, axis: int) -> Ref:
        axes = list(range(len(self.shape)))
        axes.append(axes.pop(axis))
        return self.permuted(axes)


class BasePlan:
    """Collects one op's work. Its scratch is the operand after the inputs and outputs."""

    first_slot = 0
    _planners: Planners

    def __init__(self) -> None:
        self.scratch_slot, self.scratch_nbytes = self.first_slot, 0

    def of(self, call: Call, planners: Planners) -> Self:
        layouts = *call.inputs, *call.outputs
        self._planners, self.scratch_slot = planners, self.first_slot + len(layouts)
        self.add(call, list(map(Ref, count(self.first_slot), layouts)))
        return self

    def add(self, call: Call, operands: list[Ref]) -> None:
        """Plan a call, given its inputs and then its outputs."""
        arguments, outputs = call.bind(operands)
        if call.op not in self._planners:
            self._planners[FORMULA](self, *outputs, call.formula, operands_of(arguments))
        elif call.parts:
            self._planners[call.op](self, call, operands)
        else:
            self._planners[call.op](self, *outputs, **arguments)

    def scratch(self, shape: Shape, dtype: DataType = DataType.FLOAT32) -> Ref:
        ref = Ref(self.scratch_slot, dense(shape, dtype), self.scratch_nbytes)
        self.scratch_nbytes += aligned(ref.layout.nbytes or 1)
        return ref

    def scratch_like(self, layout: Layout) -> Ref:
        return self.scratch(layout.shape, layout.dtype).alias(layout)

    def in_any_order(self) -> AbstractContextManager[None]:
        """The copies and fills that are planned within do not depend on each other."""
        return nullcontext()

    def copy(self, out: Ref, x: Ref) -> None:
        self._planners[FORMULA](self, out, copying(x.layout, out.dtype), [x])

    def fill(self, out: Ref, value: Scalar) -> None:
        self._planners[FORMULA](self, out, copying(value, out.dtype), [value])

    def copied(self, x: Ref, dtype: DataType | None = None) -> Ref:
        self.copy(copy := self.scratch(x.shape, dtype or x.dtype), x)
        return copy

    def reshape(self, x: Ref, *shape: int) -> Ref:
        """A view if the strides allow one, and otherwise a copy."""
        layout, shared = reshaped(x.layout, shape)
        return (x if shared else self.copied(x)).alias(layout)


def has_planner(call: Call, planners: Planners) -> bool:
    return call.op in planners or call.formula is not None


def in_order_of(out: Ref, inputs: Sequence[Ref | Scalar]) -> tuple[Ref, list[Ref | Scalar]]:
    """`out`, and the inputs broadcast to it, with the axes in the order that it has in memory."""
    shape, order = out.shape, out.layout.memory_order()

    def arranged(ref: Ref) -> Ref:
        ref = ref if ref.shape == shape else ref.broadcast(shape)
        return ref if order == sorted(order) else ref.permuted(order)

    return arranged(out), [arranged(x) if isinstance(x, Ref) else x for x in inputs]


def concat(plan: BasePlan, out: Ref, tensors: tuple[Ref, ...], axis: int) -> None:
    start = 0
    for part in tensors:
        plan.copy(out.alias(*out.layout.narrowed(axis, start, part.shape[axis])), part)
        start += part.shape[axis]


def stack(plan: BasePlan, out: Ref, tensors: tuple[Ref, ...], axis: int) -> None:
    for at, part in enumerate(tensors):
        plan.copy(out[(slice(None),) * axis + (at,)], part)


def as_matrices(out: Ref, a: Ref, b: Ref, transpose_b: bool) -> tuple[Ref, Ref, Ref]:
    """`matmul`'s operands as `[..., m, n]`, `[..., m, k]` and `[..., n, k]`."""
    if len(b.shape) == 1:
        b, out = b[None], out[..., None]
    elif not transpose_b:
        b = b.axis_last(-2)
    return (out[..., None, :], a[None], b) if len(a.shape) == 1 else (out, a, b)


BY_COPYING: Planners = {"concat": concat, "stack": stack}
"""The planners that need only a backend's `FORMULA`."""
