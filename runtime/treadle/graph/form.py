"""The dataflow form: calls, and the values that pass between them.

An operand is an ordinary tensor. Its buffer is either real memory, such as a weight's, or a
`Value`. For a view of a value, the tensor's `address` is its offset within that value.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from treadle.core.layout import Layout
from treadle.engine import Program
from treadle.ops import Call
from treadle.tensors.memory import Block, Buffer
from treadle.tensors.tensor import Operand, Owner, Tensor

_NO_MEMORY = Block(0, 0, None)
_BUFFER = attrgetter("buffer")


class Value(Buffer):
    """An argument of the graph, or the output of one call. It gets its memory last of all."""

    __slots__ = ("layout",)

    def __init__(self, layout: Layout, owner: Owner) -> None:
        super().__init__(_NO_MEMORY, owner)
        self.layout = layout


@dataclass(eq=False, slots=True)
class Node:
    call: Call
    program: Program | None
    """None for a fused call, which gets its program once all the fusing is done."""
    inputs: list[Operand[Any]]
    outputs: list[Tensor]
    """Each is the whole of a new value."""
    order: tuple[int, ...] = ()
    """Where its ops came among those that the user called, once fusing has begun."""

    def touches(self, buffers: frozenset[Buffer]) -> bool:
        return not buffers.isdisjoint(map(_BUFFER, self.inputs + self.outputs))


@dataclass(frozen=True)
class Dataflow:
    arguments: list[Tensor]
    nodes: list[Node]
    """In an order in which they may run."""
    results: list[Tensor]
    constants: frozenset[Buffer] = frozenset()
    """Real memory that the function filled itself. Any other may be shared, and so may change."""
    mutable: frozenset[Buffer] = frozenset()
    """What some call may write to. No pass moves or merges a call that touches these."""


def is_whole(operand: Operand[Any]) -> bool:
    """Whether it is all of a value, arranged as its call wrote it."""
    value = operand.buffer
    if not isinstance(value, Value) or operand.address:
        return False
    seen, written = operand.layout, value.layout
    return seen is written or (seen.shape, seen.strides) == (written.shape, written.strides)


def is_reshaped(operand: Operand[Any]) -> bool:
    """Whether it is all of a contiguous value, in the same order, but perhaps in another shape."""
    value = operand.buffer
    if not isinstance(value, Value) or operand.address:
        return False
    seen, written = operand.layout, value.layout
    return seen.is_contiguous and written.is_contiguous and seen.size == written.size


def redirected(operands: Iterable[Any], stand_ins: Mapping[Buffer, Tensor]) -> list[Any]:
    """The same views, of each buffer's stand-in where it has one."""

    def view(operand: Any) -> Any:
        stand_in = stand_ins.get(operand.buffer)
        if stand_in is None:
            return operand
        return stand_in.alias(operand.layout, operand.address - operand.buffer.block.address)

    return list(map(view, operands))
