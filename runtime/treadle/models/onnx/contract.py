"""How an ONNX operator is written: one short function over the public ops.

    @operator("Flatten", host=True)
    def flatten(on: Context, x: Tensor, *, axis: int = 1) -> Tensor:
        return x.reshape((prod(x.shape[:axis]), prod(x.shape[axis:])))

Each module in `operators/` is imported by that package. An operator with no function here runs by
ONNX's own definition of it, if there is one.

**Opsets.** A function serves the opsets from `since` up to the next function's `since`, or `until`.

**Inputs** are the positional parameters, and `*inputs` takes any number. One that the node leaves
out is None. A value is either a tensor on the device or, if it is a shape or a small constant, a
NumPy array on the host. The annotation, with or without `| None`, says which the function gets:

| Annotation | Gets |
|---|---|
| `Tensor` | A tensor |
| `Operand` | A tensor, or a Python number for a host scalar. At least one `Operand` is a tensor |
| `Host` | A NumPy array, as from `on.read` |
| `Either` | The value as it is |

**Attributes** are the keyword-only parameters, with ONNX's names and defaults. Text is `str`, a
list is a tuple, a tensor is a NumPy array, and a graph is a `Body`.

**Results** are a value, or a tuple or list of them. Either kind will do. `on.outputs` says how many
the node has, and any beyond those are dropped.

**The host.** With `host=True`, a node whose inputs are all on the host runs there, so that shape
arithmetic costs no kernel. The same function then gets NumPy arrays, and `on.ops` and `on.factory`
are the stand-ins in `host.py`. It must use only what arrays and tensors share, so `on.cast(x, to)`
and `DataType.parse(x.dtype)`. If a stand-in is missing or a result is large, it runs on the device.

**Splits.** A graph cannot read a tensor. So `on.read` of one ends the graph before this node, which
then runs again from its start, outside any graph. `on.split()` does the same for a node that must
run afresh each time, such as a random one. Reading a host value is free.

**Refusals** come at load, and name the operator and the reason. A node is refused for

- an input or attribute that the function has no parameter for,
- an attribute outside its `Literal[...]` annotation,
- more outputs than `outputs`, which is 1 unless given, and None for any number,
- a first input whose dtype is not in `dtypes`, or any type that Treadle lacks, or
- the reason that `check(node)` returns. It sees an `ir.Node`, with dtypes, shapes and constants.

What shows only in a run, such as a rank that the file leaves open, raises `UnsupportedError`.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from treadle import DataType, DTypeLike, TensorFactory, TensorLike, TensorOps
from treadle.models.onnx.ir import Array, Node

F = TypeVar("F", bound=Callable[..., Any])


class Kind(Enum):
    TENSOR = auto()
    OPERAND = auto()
    HOST = auto()
    EITHER = auto()


Tensor: TypeAlias = Annotated[TensorLike, Kind.TENSOR]
Operand: TypeAlias = Annotated[Any, Kind.OPERAND]
Host: TypeAlias = Annotated[Array, Kind.HOST]
Either: TypeAlias = Annotated[Any, Kind.EITHER]

FLOATS = frozenset(dtype for dtype in DataType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DataType if dtype.is_integer)


class Split(Exception):
    """The node that is running cannot be part of a graph."""


class Context:
    """What an operator computes with."""

    def __init__(self, ops: TensorOps, factory: TensorFactory, may_read: bool) -> None:
        self.ops, self.factory, self.may_read = ops, factory, may_read
        self.outputs = 1
        """How many the running node has."""
        self.last_read: tuple[TensorLike, Array] | None = None
        """A tensor and its values, so that later nodes need not split to read it again."""

    def tensor(self, value: Any) -> TensorLike:
        """The value, on the device."""
        return self.factory.from_numpy(value) if isinstance(value, np.ndarray) else value

    def read(self, value: Any) -> Array:
        """The value, on the host. For a tensor, this splits the graph."""
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        self.split()
        # A broadcast view may stand for any amount of memory. Its copy meets the limit.
        whole = value if value.is_contiguous else self.factory.from_tensor(value)
        array: Array = whole.to_numpy()
        self.last_read = value, array
        return array

    def split(self) -> None:
        """Make sure that this node runs outside any graph."""
        if not self.may_read:
            raise Split

    def cast(self, value: Any, dtype: DTypeLike) -> Any:
        """Convert a value, and leave it where it is."""
        dtype = DataType.parse(dtype)
        if isinstance(value, np.ndarray | np.generic):
            return value.astype(dtype.numpy)
        return value if value.dtype is dtype else value.to_dtype(dtype)


@dataclass(frozen=True)
class Body:
    """A subgraph: a function from a list of values to a list of values."""

    run: Callable[[Sequence[Any]], list[Any]]
    outputs: list[tuple[DataType | None, tuple[int | None, ...] | None]]
    """The dtype and shape of each, as far as they are known at load."""

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        return self.run(inputs)


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int
    until: int | None
    host: bool
    outputs: int | None
    dtypes: Collection[DataType] | None
    check: Callable[[Node], str | None] | None

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [each for each in self._parameters if each.kind is not each.KEYWORD_ONLY]

    @cached_property
    def _attributes(self) -> dict[str, inspect.Parameter]:
        return {each.name: each for each in self._parameters if each.kind is each.KEYWORD_ONLY}

    @cached_property
    def _kinds(self) -> list[Kind]:
        return [next(_within(each.annotation, Kind)) for each in self._inputs]

    @cached_property
    def _choices(self) -> dict[str, list[Any]]:
        return {name: list(_literals(each.annotation)) for name, each in self._attributes.items()}

    def kinds(self, count: int) -> list[Kind]:
        """Of that many inputs."""
        return (self._kinds + self._kinds[-1:] * count)[:count]

    def refusals(self, node: Node) -> list[str]:
        """Why it cannot run this node."""
        reasons = []
        takes_any = any(each.kind is each.VAR_POSITIONAL for each in self._inputs)
        if len(node.inputs) > len(self._inputs) and not takes_any:
            reasons.append(f"with {len(node.inputs)} inputs")
        if self.outputs is not None and len(node.outputs) > self.outputs:
            reasons.append(f"with {len(node.outputs)} outputs")
        for name, value in node.attributes.items():
            if name not in self._attributes:
                reasons.append(f"with the attribute {name}")
            elif self._choices[name] and value not in self._choices[name]:
                reasons.append(f"with {name}={value!r}")
        first = node.input(0)
        if self.dtypes is not None and first and first.dtype and first.dtype not in self.dtypes:
            reasons.append(f"on {first.dtype}")
        if not reasons and self.check is not None and (reason := self.check(node)):
            reasons.append(reason)
        return reasons


def _within(annotation: Any, kind: type[Kind]) -> Iterator[Kind]:
    for part in get_args(annotation):
        if isinstance(part, kind):
            yield part
        else:
            yield from _within(part, kind)


def _literals(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif type(None) in get_args(annotation):
        for part in get_args(annotation):
            yield from _literals(part)


OPERATORS: dict[str, list[Operator]] = {}


def operator(
    *names: str,
    since: int = 1,
    until: int | None = None,
    host: bool = False,
    outputs: int | None = 1,
    dtypes: Collection[DataType] | None = None,
    check: Callable[[Node], str | None] | None = None,
) -> Callable[[F], F]:
    """Register a function. A name outside ONNX's own domain starts with its domain."""

    def register(function: F) -> F:
        for name in names:
            versions = OPERATORS.setdefault(name, [])
            if any(each.since == since for each in versions):
                raise ValueError(f"{name} already has a function from opset {since}")
            versions.append(Operator(function, since, until, host, outputs, dtypes, check))
        return function

    return register


def find(name: str, opset: int) -> Operator | None:
    begun = [each for each in OPERATORS.get(name, ()) if each.since <= opset]
    latest = max(begun, key=lambda each: each.since, default=None)
    return latest if latest and opset <= (latest.until or opset) else None
