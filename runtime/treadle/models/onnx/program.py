"""Running a graph's nodes, as captured segments between the nodes that read a tensor.

Where a segment ends is found by running it: an operator raises `Split`. What a segment does depends
only on its start, its tensors' shapes and its host values. It runs eagerly the first time that it
meets those, since a capture costs more than it saves on shapes that never come again.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle import ComputeBackend, DataType, GraphError, NotInitializedError
from treadle.models.onnx.contract import Body, Context, Split
from treadle.models.onnx.ir import HOST_SIZE, Graph, Node, Value
from treadle.models.onnx.steps import Step

MAX_VARIANTS = 64
"""Captured segments that a program keeps."""

_Live: TypeAlias = dict[int, Any]
"""Values by their numbers."""


class _HostValue(NamedTuple):
    """A host value, in a hashable form that `compile` takes and returns."""

    dtype: str
    shape: tuple[int, ...]
    hex: str


def _hashable(value: Any) -> Any:
    if type(value) is not np.ndarray:
        return value
    return _HostValue(value.dtype.name, value.shape, value.tobytes().hex())


def _restored(value: Any) -> Any:
    if type(value) is not _HostValue:
        return value
    flat = np.frombuffer(bytes.fromhex(value.hex), DataType(value.dtype).numpy)
    return flat.reshape(value.shape)


class _Instruction(NamedTuple):
    step: Step
    attributes: dict[str, Any]
    bodies: dict[str, tuple["Program", list[int]]]
    """Each subgraph, and the values that it borrows."""
    inputs: list[int]
    outputs: list[int]
    finished: list[int]
    """The values that no later node needs."""


_ABSENT, _DISCARDED = 0, 1
"""The numbers of an input and of an output that a node leaves out."""


def _instruction(
    backend: ComputeBackend,
    node: Node,
    numbers: Mapping[Value, int],
    constants: Mapping[Value, Any],
) -> _Instruction:
    attributes, bodies = {}, {}
    for name, attribute in node.attributes.items():
        if isinstance(attribute, Graph):
            body = Program(backend, attribute, constants)
            bodies[name] = body, [numbers[value] for value in body.borrowed]
        else:
            attributes[name] = attribute
    inputs = [numbers[value] if value else _ABSENT for value in node.inputs]
    outputs = [numbers[value] if value else _DISCARDED for value in node.outputs]
    return _Instruction(Step(node), attributes, bodies, inputs, outputs, finished=[])


class Program:
    """Takes the graph's inputs, and then what it borrows from enclosing graphs."""

    def __init__(
        self, backend: ComputeBackend, graph: Graph, constants: Mapping[Value, Any]
    ) -> None:
        self._backend, self._is_closed = backend, False
        borrowed = graph.borrowed()
        self.borrowed = [value for value in borrowed if not value.is_constant]
        made = [value for node in graph.nodes for value in node.outputs if value is not None]
        numbers = {value: at for at, value in enumerate([*graph.inputs, *borrowed, *made], 2)}
        self._inputs = [numbers[value] for value in (*graph.inputs, *self.borrowed)]
        self._outputs = [numbers[value] for value in graph.outputs]
        self._output_types = [(value.dtype, value.shape) for value in graph.outputs]
        self._constants: _Live = {numbers[x]: constants[x] for x in borrowed if x.is_constant}
        self._constants[_ABSENT] = None

        # For each value, the last node that needs it. That is -1 for none, and the end for outputs.
        self._last_uses = {_DISCARDED: -1} | dict.fromkeys(self._inputs, -1)
        self._instructions = []
        for at, node in enumerate(graph.nodes):
            instruction = _instruction(backend, node, numbers, constants)
            self._instructions.append(instruction)
            used = [numbers[value] for value in node.reads() if not value.is_constant]
            self._last_uses.update(dict.fromkeys([*used, *instruction.outputs], at))
        self._last_uses.update(dict.fromkeys(self._outputs, len(graph.nodes)))
        for number, at in self._last_uses.items():
            if 0 <= at < len(graph.nodes):
                self._instructions[at].finished.append(number)

        self._captures = backend.capabilities().supports_graphs
        self._compiled = backend.compile(self._segment, MAX_VARIANTS)
        self._seen: OrderedDict[Hashable, None] = OrderedDict()

    def __str__(self) -> str:
        return str(self._compiled) if self._compiled.variants else "<no graph has been captured>"

    def close(self) -> None:
        for instruction in self._instructions:
            for body, _ in instruction.bodies.values():
                body.close()
        self._is_closed = True
        self._compiled.close()
        self._constants = {}

    def warm_up(self, inputs: Sequence[Any]) -> None:
        """Compile the first segment, both op by op and as a graph.

        What follows depends on the inputs' values. On made-up ones, a loop might never end.
        """
        for _ in range(2):
            self._run_segment(0, self._given(inputs))

    def _given(self, inputs: Sequence[Any]) -> _Live:
        given = zip(self._inputs, inputs, strict=True)
        return {number: value for number, value in given if self._last_uses[number] >= 0}

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        live = self._given(inputs)
        at, end = 0, len(self._instructions)
        while at < end:
            at, made = self._run_segment(at, {number: _hashable(x) for number, x in live.items()})
            live = {number: x for number, x in live.items() if self._last_uses[number] >= at}
            live.update({number: _restored(value) for number, value in made.items()})
            if at < end:
                self._run_alone(self._instructions[at], live)
                at += 1
        return self._values(self._outputs, live)

    def _run_alone(self, instruction: _Instruction, live: _Live) -> None:
        on = self._context(may_read=True)
        self._execute(on, instruction, live)
        if on.last_read is not None:  # Small integers are likely sizes, so they stay on the host.
            tensor, array = on.last_read
            if tensor.dtype.is_integer and array.size <= HOST_SIZE:
                live.update({number: array for number, x in live.items() if x is tensor})

    def _within_segment(self, on: Context, inputs: Sequence[Any]) -> list[Any]:
        """Run as part of an enclosing graph's segment, which any split ends."""
        live = dict(zip(self._inputs, inputs, strict=True))
        for instruction in self._instructions:
            self._execute(on, instruction, live)
        return self._values(self._outputs, live)

    def _run_segment(self, start: int, live: _Live) -> tuple[int, _Live]:
        key = start, *[x if type(x) is _HostValue else x.shape for x in live.values()]
        is_repeat = key in self._seen
        self._seen[key] = None
        self._seen.move_to_end(key)
        if len(self._seen) > MAX_VARIANTS:
            self._seen.popitem(last=False)
        if not (is_repeat and self._captures):
            return self._segment(start, live)
        try:
            return self._compiled(start, live)
        except GraphError:
            self._require_open()
            raise

    def _require_open(self) -> None:
        if self._is_closed:
            raise NotInitializedError("OnnxModel: it was closed during this run")

    def _segment(self, start: int, given: _Live) -> tuple[int, _Live]:
        """Run up to a split. Returns where that is, and the new values that are still needed."""
        on = self._context(may_read=False)
        live = {number: _restored(value) for number, value in given.items()}
        at = start
        for instruction in self._instructions[start:]:
            try:
                self._execute(on, instruction, live)
            except Split:
                break
            at += 1
        return at, {number: _hashable(x) for number, x in live.items() if number not in given}

    def _context(self, may_read: bool) -> Context:
        return Context(self._backend.ops, self._backend.factory, may_read)

    def _values(self, numbers: list[int], live: _Live) -> list[Any]:
        constants = self._constants
        self._require_open()
        return [constants[number] if number in constants else live[number] for number in numbers]

    def _execute(self, on: Context, instruction: _Instruction, live: _Live) -> None:
        step, attributes, bodies, inputs, outputs, finished = instruction
        if bodies:
            attributes = attributes | {
                name: body._as_body(on, self._values(borrowed, live))
                for name, (body, borrowed) in bodies.items()
            }
        results = step(on, self._values(inputs, live), attributes)
        live.update(zip(outputs, results, strict=True))
        live.pop(_DISCARDED, None)
        for number in finished:
            live.pop(number, None)

    def _as_body(self, on: Context, borrowed: list[Any]) -> Body:
        run = self if on.may_read else partial(self._within_segment, on)
        return Body(lambda inputs: run([*inputs, *borrowed]), self._output_types)
