"""What the fusing passes share: who makes and reads each value, and joining nodes into one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from treadle.engine import Engine
from treadle.graph.form import Dataflow, Node, is_whole
from treadle.ops import Call
from treadle.ops.fused import fused_call
from treadle.ops.op import Part
from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Operand


class Rewrite:
    """One pass's changes to a graph. Its questions are answered for the graph as it was."""

    def __init__(self, graph: Dataflow, engine: Engine) -> None:
        self._graph, self._engine = graph, engine
        self._positions = {node: at for at, node in enumerate(graph.nodes)}
        self._producers = {out.buffer: node for node in graph.nodes for out in node.outputs}
        self._readers: defaultdict[Buffer, list[Node | None]] = defaultdict(list)
        """None stands for the graph's caller, who reads its results."""
        for node in graph.nodes:
            for operand in node.inputs:
                self._readers[operand.buffer].append(node)
        for result in graph.results:
            self._readers[result.buffer].append(None)
        pinned = {self._producers.get(buffer) for buffer in graph.mutable}
        pinned.update(*(self._readers[buffer] for buffer in graph.mutable))
        self.nodes = [node for node in graph.nodes if node not in pinned]
        """Those that may be fused."""
        self._free = set(self.nodes)
        self._replacements: dict[Node, Node | None] = {}
        self._calls: dict[tuple[Any, ...], Call | None] = {}
        """Layers repeat, so each distinct fused call is made, and offered to the engine, once."""

    def producer(self, operand: Operand[Any]) -> Node | None:
        """The node whose whole output this is, if that may still be fused."""
        node = self._producers.get(operand.buffer)
        return node if node in self._free and is_whole(operand) else None

    def readers(self, node: Node) -> list[Node | None]:
        """Of a node's one output."""
        return self._readers[node.outputs[0].buffer]

    def feeds_only(self, node: Node, reader: Node) -> bool:
        """Whether nothing else reads the node's output, and `reader` takes it as it is."""
        return all(each is reader for each in self.readers(node)) and reads_whole(reader, node)

    def can_join(self, node: Node, earlier: Node) -> bool:
        """Whether the node could run in the place of an earlier one, right after it."""
        limit = self._positions[earlier]
        producers = (self._producers.get(operand.buffer) for operand in node.inputs)
        return all(each is None or self._positions[each] <= limit for each in producers)

    def has_fused(self, node: Node) -> bool:
        """Whether this pass has made the node a part of another."""
        return node in self._replacements

    def fuse(self, kind: str, members: Sequence[Node], place: Node) -> None:
        """If the engine takes them as one call, put that where `place`, one of them, is now."""
        order = tuple([at for member in members for at in member.order])
        if self._engine.keeps_order and order != tuple(range(order[0], order[0] + len(order))):
            return
        made = {output.buffer: output for member in members for output in member.outputs}
        operands = [operand for member in members for operand in member.inputs]
        names = [x.buffer if x.buffer in made else identity(x) for x in operands]
        inputs = {name: x for name, x in zip(names, operands, strict=True) if name not in made}
        numbers = {name: at for at, name in enumerate([*inputs, *made])}
        inside = set(members)
        escaping = [value for value in made if not inside.issuperset(self._readers[value])]
        sources = tuple([numbers[name] for name in names])
        results = tuple([numbers[value] for value in escaping])
        key = kind, tuple([member.call for member in members]), sources, results
        if key not in self._calls:
            rest = iter(sources)
            parts = tuple(
                Part(each.call, tuple(islice(rest, len(each.inputs)))) for each in members
            )
            offered = fused_call(kind, [x.layout for x in inputs.values()], parts, results)
            self._calls[key] = offered if self._engine.takes(offered) else None
        if (call := self._calls[key]) is None:
            return
        self._free -= inside
        self._replacements.update(dict.fromkeys(members))
        outputs = [made[value] for value in escaping]
        self._replacements[place] = Node(call, None, list(inputs.values()), outputs, order)

    def result(self) -> Dataflow:
        nodes = (self._replacements.get(node, node) for node in self._graph.nodes)
        return replace(self._graph, nodes=[node for node in nodes if node is not None])


def identity(operand: Operand[Any]) -> tuple[Any, ...]:
    """Equal for two operands that are the same view of the same memory."""
    return operand.buffer, operand.address, operand.layout


def reads_whole(reader: Node, producer: Node) -> bool:
    """Whether `reader` takes the outputs of `producer` only as they were written."""
    values = [output.buffer for output in producer.outputs]
    return all(is_whole(operand) for operand in reader.inputs if operand.buffer in values)
