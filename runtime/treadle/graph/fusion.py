"""The passes that join calls. `treadle.ops.fused` describes the calls that they make.

No pass changes the arithmetic: every part still rounds to its own dtype.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from treadle.engine import Engine
from treadle.graph.form import Dataflow, Node, is_reshaped
from treadle.graph.rewriting import Rewrite, identity, reads_whole
from treadle.ops import fused

_MOST_ELEMENTWISE_OPS = 24
"""In one formula. More would take long to compile, and would not fit in the registers."""
_MOST_SIBLINGS = 4
"""Siblings' results all exist at once, so there is a limit to their number."""

_NORMS = "rms_norm", "layer_norm"
_PRODUCTS = "linear", fused.EPILOGUE, fused.SIBLINGS


def fuse(graph: Dataflow, engine: Engine) -> Dataflow:
    nodes = enumerate(graph.nodes)
    numbered = [Node(n.call, n.program, n.inputs, n.outputs, (at,)) for at, n in nodes]
    graph = replace(graph, nodes=numbered)
    for fuse_some in (
        fuse_elementwise,
        fuse_add_norms,
        fuse_epilogues,
        fuse_conv_epilogues,
        fuse_siblings,
        fuse_prologues,
    ):
        graph = fuse_some(graph, engine)
    if engine.joins_neighbours:
        graph = fuse_feeds(fuse_rope_writes(graph, engine), engine)
    return graph


def _shape(node: Node) -> tuple[int, ...]:
    return node.outputs[0].layout.shape


def _has(graph: Dataflow, *ops: str) -> bool:
    return any(node.call.op in ops for node in graph.nodes)


def fuse_elementwise(graph: Dataflow, engine: Engine) -> Dataflow:
    """An elementwise call joins the formula that holds all of its readers."""
    rewrite = Rewrite(graph, engine)
    groups: dict[Node | None, list[Node]] = {}
    """Each node's group, which lists its members from the last."""
    for node in reversed(rewrite.nodes):
        if node.call.formula is None:
            continue
        readers = rewrite.readers(node)
        group = groups.get(readers[0], [])
        joins = (
            0 < len(group) < _MOST_ELEMENTWISE_OPS
            and _shape(node) == _shape(group[0])  # Or it would be computed for each repeat.
            and all(x and groups.get(x) is group and reads_whole(x, node) for x in readers)
        )
        groups[node] = group if joins else []
        groups[node].append(node)
    for last, group in groups.items():
        if len(group) > 1 and group[0] is last:
            rewrite.fuse(fused.ELEMENTWISE, group[::-1], group[0])
    return rewrite.result()


def fuse_add_norms(graph: Dataflow, engine: Engine) -> Dataflow:
    """A norm joins the `add` that makes its input. The sum stays for its other readers."""
    if not _has(graph, *_NORMS):
        return graph
    rewrite = Rewrite(graph, engine)
    for norm in rewrite.nodes:
        add = rewrite.producer(norm.inputs[0]) if norm.call.op in _NORMS else None
        if add is None or add.call.op != "add" or not add.outputs[0].is_contiguous:
            continue
        adds_two_alike = [operand.shape for operand in add.inputs] == [_shape(add)] * 2
        reads_it_once = all(x.buffer is not add.outputs[0].buffer for x in norm.inputs[1:])
        if adds_two_alike and reads_it_once and rewrite.can_join(norm, add):
            rewrite.fuse(fused.ADD_NORM, [add, norm], add)
    return rewrite.result()


def fuse_epilogues(graph: Dataflow, engine: Engine) -> Dataflow:
    """A formula takes in the products of one input that nothing else reads."""
    if not _has(graph, "linear"):
        return graph
    rewrite = Rewrite(graph, engine)
    for node in rewrite.nodes:
        if node.call.formula is None or not node.outputs[0].is_contiguous:
            continue
        if linears := _feeding(rewrite, node, "linear"):
            alike = [linear for linear in linears if _input_of(linear) == _input_of(linears[-1])]
            rewrite.fuse(fused.EPILOGUE, [*alike[-_MOST_SIBLINGS:], node], node)
    return rewrite.result()


def fuse_conv_epilogues(graph: Dataflow, engine: Engine) -> Dataflow:
    """A formula takes in the last of the convolutions that nothing else reads."""
    if not _has(graph, "conv"):
        return graph
    rewrite = Rewrite(graph, engine)
    for node in rewrite.nodes:
        if node.call.formula is not None and (convs := _feeding(rewrite, node, "conv")):
            rewrite.fuse(fused.CONV_EPILOGUE, [convs[-1], node], node)
    return rewrite.result()


def _feeding(rewrite: Rewrite, formula: Node, op: str) -> list[Node]:
    """In order, the calls of `op` whose results only the formula reads, element for element."""
    producers = [
        producer
        for producer in dict.fromkeys(map(rewrite.producer, formula.inputs))
        if producer
        and producer.call.op == op
        and _shape(producer) == _shape(formula)
        and rewrite.feeds_only(producer, formula)
    ]
    return sorted(producers, key=lambda producer: producer.order)


def _input_of(products: Node) -> tuple[Any, ...]:
    """The `x` of a `linear`, an epilogue or siblings."""
    return identity(products.inputs[0])


def fuse_siblings(graph: Dataflow, engine: Engine) -> Dataflow:
    """Products of one input move up to the first of them."""
    if not _has(graph, "linear", fused.EPILOGUE):
        return graph
    rewrite = Rewrite(graph, engine)
    groups: list[list[Node]] = []
    open_groups: dict[tuple[Any, ...], list[Node]] = {}
    for node in rewrite.nodes:
        if node.call.op not in ("linear", fused.EPILOGUE):
            continue
        group = open_groups.get(_input_of(node), [])
        if 0 < len(group) < _MOST_SIBLINGS and _is_independent(rewrite, node, group[0]):
            group.append(node)
        else:
            groups.append([node])
            open_groups[_input_of(node)] = groups[-1]
    for group in groups:
        if len(group) > 1:
            rewrite.fuse(fused.SIBLINGS, group, group[0])
    return rewrite.result()


def _is_independent(rewrite: Rewrite, node: Node, earlier: Node) -> bool:
    reads_it = any(operand.buffer is earlier.outputs[0].buffer for operand in node.inputs)
    return rewrite.can_join(node, earlier) and not reads_it


def fuse_prologues(graph: Dataflow, engine: Engine) -> Dataflow:
    """Products move up to the norm that makes their input."""
    norms = *_NORMS, "add_rms_norm", fused.ADD_NORM
    if not _has(graph, *norms):
        return graph
    rewrite = Rewrite(graph, engine)
    for node in rewrite.nodes:
        if node.call.op not in _PRODUCTS:
            continue
        norm = rewrite.producer(node.inputs[0])
        is_norm = norm is not None and norm.call.op in norms
        if norm and is_norm and reads_whole(node, norm) and rewrite.can_join(node, norm):
            rewrite.fuse(fused.PROLOGUE, [norm, node], norm)
    return rewrite.result()


def fuse_rope_writes(graph: Dataflow, engine: Engine) -> Dataflow:
    """A `write_kv` joins the `rope`s just before it. No call moves, so it may touch a cache."""
    rewrite = Rewrite(graph, engine)
    ropes: list[Node] = []
    for node in graph.nodes:
        if node.call.op == "write_kv" and ropes and all(reads_whole(node, x) for x in ropes):
            rewrite.fuse(fused.ROPE_WRITE, [*ropes, node], node)
        ropes = [*ropes[-1:], node] if node.call.op == "rope" else []
    return rewrite.result()


def fuse_feeds(graph: Dataflow, engine: Engine) -> Dataflow:
    """Products join the call just before them, if it makes their input. No call moves."""
    rewrite = Rewrite(graph, engine)
    for before, node in pairwise(graph.nodes):
        if node.call.op not in _PRODUCTS or rewrite.has_fused(before):
            continue
        made = [output.buffer for output in before.outputs]
        passed = [operand for operand in node.inputs if operand.buffer in made]
        if node.inputs[0].buffer in made and all(map(is_reshaped, passed)):
            rewrite.fuse(fused.FEED, [before, node], node)
    return rewrite.result()
