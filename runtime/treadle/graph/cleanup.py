"""The passes that remove work: dead calls, calls on constants, and repeated calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from treadle.graph.form import Dataflow, Node, redirected
from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Tensor

Run: TypeAlias = Callable[[Node], list[Tensor]]
"""Carries out a node whose inputs are all real, and returns its outputs."""


def clean_up(graph: Dataflow, run: Run) -> Dataflow:
    return fold_constants(merge_repeats(drop_dead(graph)), run)


def drop_dead(graph: Dataflow) -> Dataflow:
    """A call stays if a result depends on it, or if it writes to something or can fault."""
    needed = {result.buffer for result in graph.results}
    kept = []
    for node in reversed(graph.nodes):
        has_effect = node.call.mutates or node.call.can_fault
        if has_effect or not needed.isdisjoint([output.buffer for output in node.outputs]):
            kept.append(node)
            needed.update([operand.buffer for operand in node.inputs])
    return replace(graph, nodes=kept[::-1])


def merge_repeats(graph: Dataflow) -> Dataflow:
    """Of equal calls on the same operands, the first serves for all."""
    first_calls: dict[tuple[Any, ...], Node] = {}
    stand_ins: dict[Buffer, Tensor] = {}
    kept = []
    for node in graph.nodes:
        node = _reading(node, stand_ins)
        if node.call.mutates or node.touches(graph.mutable):
            kept.append(node)
            continue
        # A call fixes its operands' layouts, so only their places remain to compare.
        key = node.call, *[(operand.buffer, operand.address) for operand in node.inputs]
        first = first_calls.setdefault(key, node)
        if first is node:
            kept.append(node)
        else:
            stand_ins.update(zip((x.buffer for x in node.outputs), first.outputs, strict=True))
    return replace(graph, nodes=kept, results=redirected(graph.results, stand_ins))


def fold_constants(graph: Dataflow, run: Run) -> Dataflow:
    """A call whose inputs never change runs now, once."""
    constants = set(graph.constants - graph.mutable)
    folded = set()
    for node in graph.nodes:
        is_pure = not (node.call.mutates or node.call.can_fault or node.touches(graph.mutable))
        if is_pure and constants.issuperset([operand.buffer for operand in node.inputs]):
            folded.add(node)
            constants.update(output.buffer for output in node.outputs)
    if not folded:
        return graph

    last_readers = {operand.buffer: node for node in graph.nodes for operand in node.inputs}
    returned = {result.buffer for result in graph.results}
    known: dict[Buffer, Tensor] = {}
    kept = []
    for node in graph.nodes:
        if node in folded:
            outputs = [output.buffer for output in node.outputs]
            known.update(zip(outputs, run(_reading(node, known)), strict=True))
        else:
            kept.append(_reading(node, known))
        for operand in node.inputs:  # Or a long chain of constants would all be held at once.
            if last_readers[operand.buffer] is node and operand.buffer not in returned:
                known.pop(operand.buffer, None)
    return replace(graph, nodes=kept, results=redirected(graph.results, known))


def _reading(node: Node, stand_ins: dict[Buffer, Tensor]) -> Node:
    if not stand_ins or stand_ins.keys().isdisjoint([x.buffer for x in node.inputs]):
        return node
    return Node(node.call, node.program, redirected(node.inputs, stand_ins), node.outputs)
