"""The last pass: each call gets its program, and each value its place in memory.

Most values lie in one arena. A large argument or result stays in the caller's own tensor, so the
steps that touch it learn its address only at each replay.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from treadle.core.layout import Layout
from treadle.engine import Program
from treadle.graph.arena import Arena
from treadle.graph.form import Dataflow, Value
from treadle.ops import Call
from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Operand

_COPIED_IN_A_LAUNCH = 64 << 10
"""About how many bytes can be copied in the time that launching one step from Python takes."""


class Place(NamedTuple):
    """A view of a value."""

    start: int
    """Where the value starts in the arena, or `~n` if it is the nth argument or result."""
    offset: int
    layout: Layout

    @property
    def is_in_arena(self) -> bool:
        return self.start >= 0


Source: TypeAlias = Place | Operand[Any]
"""A value, or memory that is not the graph's, such as a weight's."""


class Step(NamedTuple):
    call: Call
    program: Program
    operands: tuple[Source, ...]
    """The inputs, the outputs, and any scratch."""
    is_fixed: bool
    """Whether its addresses are the same at every replay."""


@dataclass(frozen=True)
class Schedule:
    arguments: list[Place]
    steps: list[Step]
    results: list[Source]
    arena_nbytes: int


def _left_in_place(graph: Dataflow) -> dict[Buffer, int]:
    """The values that cost more to copy than their steps cost to launch, and their numbers."""
    touches = Counter([x.buffer for node in graph.nodes for x in node.inputs + node.outputs])
    arguments = {argument.buffer for argument in graph.arguments}
    chosen: dict[Buffer, int] = {}
    for at, tensor in enumerate([*graph.arguments, *graph.results]):
        value = tensor.buffer
        if not isinstance(value, Value) or tensor.nbytes < touches[value] * _COPIED_IN_A_LAUNCH:
            continue
        if at < len(graph.arguments):
            may_stay = value not in graph.mutable
        else:  # The caller's tensor must be able to hold the whole value, and nothing else.
            is_all = tensor.is_contiguous and tensor.nbytes == value.layout.nbytes
            may_stay = is_all and value not in arguments
        if may_stay:
            chosen.setdefault(value, ~at)
    return chosen


def schedule(graph: Dataflow, prepare: Callable[[Call], Program]) -> Schedule:
    """`prepare` gives the program for a fused call."""
    arena, in_place = Arena(), _left_in_place(graph)
    starts = dict(in_place)
    last_users = {x.buffer: node for node in graph.nodes for x in (*node.inputs, *node.outputs)}
    for result in graph.results:
        last_users.pop(result.buffer, None)
    # Layers reuse the same places and calls, and few objects keep garbage collections short.
    place, prepare = cache(Place), cache(prepare)

    def source(operand: Operand[Any]) -> Source:
        value = operand.buffer
        if not isinstance(value, Value):
            return operand
        if value not in starts:
            starts[value] = arena.take(value.layout.nbytes)
        return place(starts[value], operand.address, operand.layout)

    arguments: list[Any] = [source(argument) for argument in graph.arguments]
    steps = []
    for node in graph.nodes:
        program = node.program or prepare(node.call)
        tensors = *node.inputs, *node.outputs
        operands = [source(tensor) for tensor in tensors]
        if program.scratch:
            scratch = arena.take(program.scratch)
            operands.append(place(scratch, 0, program.writes(node.call)[-1]))
            arena.give_back(scratch)
        buffers = {tensor.buffer: None for tensor in tensors}
        steps.append(Step(node.call, program, tuple(operands), in_place.keys().isdisjoint(buffers)))
        for buffer in buffers:
            if last_users.get(buffer) is node and starts.get(buffer, -1) >= 0:
                arena.give_back(starts[buffer])
    return Schedule(arguments, steps, [source(result) for result in graph.results], arena.nbytes)
