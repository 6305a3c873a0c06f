"""What the rewrites share: one pass over a graph, and patterns to find in it.

A rule gets a node, and returns the value that stands for its output, or None to leave it. Rules
only add nodes. Those that nothing reads any more are dropped afterwards.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from math import isclose
from typing import Any, TypeAlias

from treadle.models.onnx.ir import Graph, Node, Value
from treadle.models.threads import checkpoint

Rule: TypeAlias = Callable[["Rewriter", Node], Value | Sequence[Value | None] | None]

Pattern: TypeAlias = str | float | tuple[Any, ...] | list[Any]
"""A name for any value, a constant scalar, `(op, *inputs)`, or a list of alternatives."""

ANY_OP = "*"
_OPSET = 21
"""Of the nodes that rules add."""
_COMMUTATIVE = "Add", "Mul"


def number(value: Value | None) -> float | None:
    """The value of a constant that broadcasts as a scalar does, against anything with an axis."""
    if value is None or not value.is_constant or value.shape not in ((), (1,)):
        return None
    return float(value.array().item())


def _is_scalar(value: Value, wanted: float) -> bool:
    """As nearly as its dtype can be."""
    found = None if value.shape else number(value)
    if found is None or value.dtype is None or not value.dtype.is_float:
        return found == wanted
    return isclose(found, float(value.dtype.numpy.type(wanted)), rel_tol=1e-6)


class Rewriter:
    def __init__(self, graph: Graph, rules: Mapping[str, Rule]) -> None:
        self._rules = rules
        self._readers = Counter[Value | None]()
        for each in graph.walk():
            self._readers.update([value for node in each.nodes for value in node.inputs])
            self._readers.update(each.outputs)
        self._producers: dict[Value | None, Node] = {}
        self._replacements: dict[Any, Value] = {}
        self._added: dict[Hashable, Value] = {}
        self._nodes: list[Node] = []
        self.graph = graph
        """The graph or subgraph that the rule's node is in."""

    def producer(self, value: Value | None, *ops: str) -> Node | None:
        """The node whose first output this is, if it is one of `ops`."""
        node = self._producers.get(value) if value else None
        return node if node and node.op in ops else None

    def sole_producer(self, value: Value | None, *ops: str) -> Node | None:
        """The same, if the value has only one reader, so that no work would be done twice."""
        return self.producer(value, *ops) if self._readers[value] <= 1 else None

    def add(self, op: str, inputs: Sequence[Value | None], like: Value, **attributes: Any) -> Value:
        """The output of a new node. It has the name and dtype of `like`."""
        output = Value(like.name, like.dtype)
        self._keep(Node(op, list(inputs), [output], attributes, _OPSET, like.name))
        return output

    def add_once(
        self, op: str, inputs: Sequence[Value | None], like: Value, **attributes: Any
    ) -> Value:
        """The same, unless an equal node has been added."""
        key = self.graph, op, *inputs, *attributes.items()
        if key not in self._added:
            self._added[key] = self.add(op, inputs, like, **attributes)
        return self._added[key]

    def match(self, node: Node, pattern: Pattern) -> dict[str, Value] | None:
        """The values that the pattern names, if it describes how the node's output is made."""
        return next(self.matches(node.output, pattern), None)

    def matches(self, value: Value | None, pattern: Pattern) -> Iterator[dict[str, Value]]:
        """Each way in which the pattern describes how the value is made."""
        return self._matches(value, pattern, {})

    def _matches(
        self, value: Value | None, pattern: Pattern, named: dict[str, Value]
    ) -> Iterator[dict[str, Value]]:
        if value is None:
            return
        if isinstance(pattern, str):
            if named.get(pattern, value) is value:
                yield named | {pattern: value}
        elif isinstance(pattern, list):
            for option in pattern:
                yield from self._matches(value, option, named)
        elif not isinstance(pattern, tuple):
            if _is_scalar(value, pattern):
                yield named
        elif (node := self.producer(value, pattern[0])) and len(node.inputs) == len(pattern) - 1:
            yield from self._match_each(node.inputs, pattern[1:], named)
            if node.op in _COMMUTATIVE:
                yield from self._match_each(node.inputs[::-1], pattern[1:], named)

    def _match_each(
        self, values: Sequence[Value | None], patterns: Sequence[Pattern], named: dict[str, Value]
    ) -> Iterator[dict[str, Value]]:
        if not patterns:
            yield named
            return
        for found in self._matches(values[0], patterns[0], named):
            yield from self._match_each(values[1:], patterns[1:], found)

    def _keep(self, node: Node) -> None:
        self._nodes.append(node)
        self._producers[node.outputs[0]] = node

    def apply(self, graph: Graph) -> None:
        outer, self._nodes = self._nodes, []
        for node in graph.nodes:
            checkpoint()
            node.inputs = [self._replacements.get(value, value) for value in node.inputs]
            for body in node.subgraphs():
                self.apply(body)
            self.graph = graph
            self._keep(node)
            for rule in self._rules.get(node.op), self._rules.get(ANY_OP):
                if rule and node.outputs[0] and (found := rule(self, node)):
                    self._replace(node, [found] if isinstance(found, Value) else found)
                    break
        graph.nodes, self._nodes = self._nodes, outer
        graph.outputs = [self._replacements.get(value, value) for value in graph.outputs]

    def _replace(self, node: Node, values: Sequence[Value | None]) -> None:
        for old, new in zip(node.outputs, values, strict=False):
            if old and new:
                self._replacements[old] = new
                self._readers[new] += self._readers[old]
                new.shape = old.shape if new.shape is None else new.shape


def rewrite(graph: Graph, rules: Mapping[str, Rule]) -> None:
    """Offer each node, in order, to the rule for its op, and then to that for `ANY_OP`."""
    Rewriter(graph, rules).apply(graph)
    drop_dead(graph)


def drop_dead(graph: Graph) -> None:
    needed: set[Value | None] = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            for body in node.subgraphs():
                drop_dead(body)
            needed.update(node.reads())
            kept.append(node)
    graph.nodes = kept[::-1]
