"""The rewrites that remove work: copies, repeated shape arithmetic, and nodes on constants."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from treadle import ComputeBackend, InvalidArgumentError, OutOfMemoryError, UnsupportedError
from treadle.models.onnx.contract import Context, Split, find
from treadle.models.onnx.ir import HOST_SIZE, Node, Value
from treadle.models.onnx.rewrites.rewriter import Rewriter, Rule
from treadle.models.onnx.steps import Step
from treadle.models.onnx.tensors import CODES, DTYPES

_MAX_GROWTH = 8
_ALWAYS_FOLDED = 1 << 16
"""A result is stored if it has at most this many elements, or `_MAX_GROWTH` times its inputs'."""


def identity(rewriter: Rewriter, node: Node) -> Value | None:
    return node.input(0)


def needless_cast(rewriter: Rewriter, node: Node) -> Value | None:
    x = node.input(0)
    return x if x and x.dtype and x.dtype is DTYPES.get(node.attributes.get("to", 0)) else None


def cast_like(rewriter: Rewriter, node: Node) -> Value | None:
    """As a plain cast, it folds even if the value that gives its type is no constant."""
    if (dtype := node.output.dtype) is None:
        return None
    return rewriter.add("Cast", node.inputs[:1], node.output, to=CODES[dtype])


def merging_repeats() -> Rule:
    """Of equal nodes in one graph, the first serves for all.

    Only operators that may run on the host are merged, since none of those is random.
    """
    first_nodes: dict[Hashable, Node] = {}

    def merge(rewriter: Rewriter, node: Node) -> Sequence[Value | None] | None:
        operator = find(node.op, node.opset)
        if not (operator and operator.host) and node.op != "Shape":
            return None
        attributes = [(name, _content(value)) for name, value in node.attributes.items()]
        wanted = [value is not None for value in node.outputs]
        inputs = tuple(map(_merge_key, node.inputs))
        key = rewriter.graph, node.op, node.opset, inputs, tuple(attributes), tuple(wanted)
        first = first_nodes.setdefault(key, node)
        return None if first is node else first.outputs

    return merge


def _merge_key(value: Value | None) -> Hashable:
    is_small_constant = value and value.is_constant and value.size <= HOST_SIZE
    return _content(value.array()) if value and is_small_constant else value


def _content(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return repr(value)


def transposed_constant(rewriter: Rewriter, node: Node) -> Value | None:
    """Exporters transpose whole weights. Folding those would hold a second copy of each."""
    x = node.input(0)
    if not (x and x.is_constant):
        return None
    axes = list(range(len(x.sizes)))
    order = node.attributes.get("perm", axes[::-1])
    if sorted(order) != axes:
        return None
    shape = tuple(x.sizes[axis] for axis in order)
    return Value(x.name, x.dtype, shape, lambda: x.array().transpose(order))


def folding_constants(backend: ComputeBackend) -> Rule:
    """A node whose inputs are all constants runs now, once."""
    room = backend.memory.info().limit  # Results wait on the host, where no limit would see them.

    def fold(rewriter: Rewriter, node: Node) -> list[Value | None] | None:
        nonlocal room
        inputs = [value for value in node.inputs if value]
        if node.subgraphs() or not all(value.is_constant for value in inputs):
            return None
        on = Context(backend.ops, backend.factory, may_read=False)
        try:
            results = Step(node)(on, [_placed(on, x) for x in node.inputs], node.attributes)
        except (Split, InvalidArgumentError, OutOfMemoryError, UnsupportedError):
            return None  # It is random, or it fails. That is for a run to meet, if one gets here.
        made = [result for result in results if result is not None]
        most = max(_MAX_GROWTH * sum(value.size for value in inputs), _ALWAYS_FOLDED)
        nbytes = sum(result.nbytes for result in made)
        if nbytes > room or any(result.size > most for result in made):
            return None
        room -= nbytes
        on.may_read = True
        named = zip(node.outputs, results, strict=True)
        return [value and Value.of(value.name, on.read(result)) for value, result in named]

    return fold


def _placed(on: Context, value: Value | None) -> Any:
    if value is None:
        return None
    return value.array() if value.size <= HOST_SIZE else on.tensor(value.array())
