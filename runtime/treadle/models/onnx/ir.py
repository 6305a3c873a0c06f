"""A model as the importer holds it: values, and the nodes that make them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, Self, TypeAlias

from numpy.typing import NDArray

from treadle import DataType, QuantType

Array: TypeAlias = NDArray[Any]

HOST_SIZE = 64
"""The most elements in a value that stays on the host. It is enough for any shape."""


@dataclass(eq=False, slots=True)
class Value:
    name: str
    dtype: DataType | None = None
    """None if it is not known."""
    shape: tuple[int | None, ...] | None = None
    """As far as it is known at load. A constant's always is."""
    load: Callable[[], Array] | None = None
    """Gives a constant's elements. They are made only when needed, to keep the peak memory low."""
    qtype: QuantType | None = None
    """Of a weight that only `linear` reads. `load` then gives its blocks."""

    @classmethod
    def of(cls, name: str, array: Array) -> Self:
        return cls(name, DataType.parse(array.dtype), array.shape, lambda: array)

    @property
    def is_constant(self) -> bool:
        return self.load is not None

    @property
    def sizes(self) -> tuple[int, ...]:
        """A constant's shape."""
        assert self.shape is not None
        return tuple(size or 0 for size in self.shape)

    @property
    def size(self) -> int:
        """Of a constant."""
        return prod(self.sizes)

    def array(self) -> Array:
        """A constant's elements."""
        assert self.load is not None
        return self.load()


@dataclass(eq=False, slots=True)
class Node:
    op: str
    """With its domain unless that is ONNX's own, as in `com.microsoft.MatMulNBits`."""
    inputs: list[Value | None]
    outputs: list[Value | None]
    """In both lists, None stands for one that is left out."""
    attributes: dict[str, Any] = field(default_factory=dict)
    opset: int = 1
    name: str = ""

    @property
    def output(self) -> Value:
        assert self.outputs[0] is not None
        return self.outputs[0]

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def subgraphs(self) -> list["Graph"]:
        return [each for each in self.attributes.values() if isinstance(each, Graph)]

    def reads(self) -> list[Value]:
        """Its inputs, and the values from outside that its subgraphs use."""
        borrowed = [value for graph in self.subgraphs() for value in graph.borrowed()]
        return [value for value in self.inputs if value is not None] + borrowed


@dataclass(eq=False, slots=True)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    """In an order in which they may run."""
    outputs: list[Value]

    def borrowed(self) -> list[Value]:
        """The values that it uses and does not make: constants, and those of enclosing graphs."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        used = [value for node in self.nodes for value in node.reads()] + self.outputs
        return [value for value in dict.fromkeys(used) if value not in own]

    def walk(self) -> Iterator["Graph"]:
        """This graph, and then all that are within it."""
        yield self
        for node in self.nodes:
            for graph in node.subgraphs():
                yield from graph.walk()
