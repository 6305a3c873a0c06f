"""Attention, where an exporter has spelled it out: `softmax(q @ k.T * scale + bias) @ v`."""

from math import inf, isfinite
from typing import NamedTuple

import numpy as np

from treadle.models.onnx.form import Node, Value
from treadle.models.onnx.rewrites.functions import reduced
from treadle.models.onnx.rewrites.rewriter import Rewriter, number

_GUARDED = "Where", [("IsNaN", "shares"), ("Equal", "largest_bias", -inf)], 0, "shares"
"""PyTorch's and ONNX's zeros for a query that sees no key. `ops.attention` gives those too."""
_SWAMPS_ANY_SCORE = -1e30
"""Adding a score to a number below this leaves it as it is."""


class _Scaled(NamedTuple):
    value: Value | None
    scale: float
    factors: list[Value]
    """Numbers that are computed from a shape."""


def _is_root_of_size(rewriter: Rewriter, value: Value | None) -> bool:
    """Whether it is one number made from a shape, as is the scale of a head of open width."""
    if value is None or rewriter.producer(value, "Sqrt") is None:
        return False
    while node := rewriter.producer(value, "Sqrt", "Cast", "Div", "Reciprocal"):
        if node.op == "Div" and number(node.inputs[0]) is None:
            return False
        value = node.inputs[-1]
    node = rewriter.producer(value, "Slice", "Gather")
    if node is None or not rewriter.producer(node.inputs[0], "Shape"):
        return False
    start, end = number(node.input(1)), number(node.input(2))
    if node.op == "Gather" or start is None or end is None:
        return node.op == "Gather" and start is not None
    return len(node.inputs) < 5 and (end == start + 1 != 0 or (start == -1 and end > 64))


def _unscaled(rewriter: Rewriter, value: Value | None) -> _Scaled:
    """What lies under any products with numbers."""
    scale, factors = 1.0, []
    while node := rewriter.producer(value, "Mul", "Div"):
        a, b = node.inputs
        if node.op == "Mul" and number(a) is not None:
            a, b = b, a
        if (constant := number(b)) and isfinite(constant):
            scale *= constant if node.op == "Mul" else 1 / constant
        elif b and node.op == "Mul" and _is_root_of_size(rewriter, b):
            factors.append(b)
        else:
            break
        value = a
    return _Scaled(value, scale, factors)


def _split_off_bias(rewriter: Rewriter, biased: Value | None) -> tuple[Value | None, Value | None]:
    """The scores, and what is added to them."""
    if node := rewriter.sole_producer(biased, "Add"):
        for scores, bias in node.inputs, node.inputs[::-1]:
            if rewriter.sole_producer(_unscaled(rewriter, scores).value, "MatMul"):
                return scores, bias
    if (node := rewriter.sole_producer(biased, "Where")) and node.output.dtype:
        condition, *options = node.inputs
        for kept in 0, 1:
            filler = number(options[1 - kept])
            if filler is not None and filler <= _SWAMPS_ANY_SCORE:
                scores = options[kept]
                options[kept] = Value.of("zero", np.zeros((), node.output.dtype.numpy))
                return scores, rewriter.add("Where", [condition, *options], node.output)
    return biased, None


def _is_all_true(rewriter: Rewriter, flags: Value | None) -> bool:
    if expand := rewriter.producer(flags, "Expand"):
        flags = expand.inputs[0]
    return bool(flags and flags.is_constant and flags.array().all())


def attention(rewriter: Rewriter, node: Node) -> Value | None:
    shares, v = node.inputs
    if guarded := next(rewriter.matches(shares, _GUARDED), None):
        is_unshared = rewriter.sole_producer(shares, "Where")
        softmax = is_unshared and rewriter.producer(guarded["shares"], "Softmax")
    else:
        softmax = rewriter.sole_producer(shares, "Softmax")
    if softmax is None:
        return None
    scores, bias = _split_off_bias(rewriter, softmax.inputs[0])
    largest = guarded and guarded.get("largest_bias")
    if largest and reduced(rewriter, largest, "ReduceMax") != (bias, -1):
        return None
    scaled = _unscaled(rewriter, scores)
    product = rewriter.sole_producer(scaled.value, "MatMul")
    if product is None:
        return None
    q, k = (_unscaled(rewriter, value) for value in product.inputs)

    mask, masks_nothing = None, False
    if (choice := rewriter.producer(bias, "Where")) and number(choice.inputs[1]) == 0:
        condition, _, filler = choice.inputs
        masks_nothing = _is_all_true(rewriter, condition)
        if number(filler) == -inf or (masks_nothing and number(filler) is not None):
            mask, bias = condition, None
    flattens = softmax.opset < 13
    return rewriter.add(
        "treadle.Attention",
        [q.value, k.value, v, mask, bias, *q.factors, *k.factors, *scaled.factors],
        node.output,
        scale=q.scale * k.scale * scaled.scale,
        axis=softmax.attributes.get("axis", 1 if flattens else -1),
        flattens=flattens,
        masks_nothing=masks_nothing,
    )


def turned_keys(rewriter: Rewriter, node: Node) -> Value | None:
    """PyTorch's newer exporter transposes keys between two reshapes, which would copy them."""
    turn = rewriter.producer(node.inputs[0], "Transpose")
    if turn is None or turn.attributes.get("perm") != (0, 2, 1):
        return None
    first = rewriter.producer(turn.inputs[0], "Reshape")
    if first is None or first.attributes.get("allowzero") or node.attributes.get("allowzero"):
        return None
    return rewriter.add("treadle.TurnMatrices", [*first.inputs, node.inputs[1]], node.output)
