"""Attention, where an exporter has spelled it out: `softmax(q @ k.T * scale + bias) @ v`."""

from collections.abc import Sequence
from math import inf, isfinite

import numpy as np

from treadle.models.onnx.form import Node, Value
from treadle.models.onnx.rewrites.functions import reduced
from treadle.models.onnx.rewrites.rewriter import Rewriter, number

_GUARDED = "Where", [("IsNaN", "shares"), ("Equal", "largest_bias", "hidden")], "zero", "shares"
"""PyTorch's and ONNX's zeros for a query that sees no key. `ops.attention` gives those too."""
_SWAMPS_ANY_SCORE = -1e30
"""Adding a score to a number below this leaves it as it is."""


def _unscaled(rewriter: Rewriter, value: Value | None) -> tuple[Value | None, float]:
    """What lies under any products with numbers, and the product of those."""
    scale = 1.0
    while node := rewriter.producer(value, "Mul", "Div"):
        a, b = node.inputs
        if node.op == "Mul" and number(a) is not None:
            a, b = b, a
        if not ((constant := number(b)) and isfinite(constant)):
            break
        value, scale = a, scale * (constant if node.op == "Mul" else 1 / constant)
    return value, scale


def _split_off_root(rewriter: Rewriter, value: Value | None) -> Sequence[Value | None]:
    """Where a head's width is open, PyTorch multiplies by a root that it takes from the shape."""
    node = rewriter.producer(value, "Mul")
    return node.inputs if node and rewriter.producer(node.inputs[1], "Sqrt") else (value, None)


def _split_off_bias(rewriter: Rewriter, biased: Value | None) -> tuple[Value | None, Value | None]:
    """The scores, and what is added to them."""
    if node := rewriter.sole_producer(biased, "Add"):
        for scores, bias in node.inputs, node.inputs[::-1]:
            if rewriter.sole_producer(_unscaled(rewriter, scores)[0], "MatMul"):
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


def _is_finite(rewriter: Rewriter, bias: Value | None) -> bool:
    """Whether it is a choice between two finite numbers, as most masks are."""
    choice = rewriter.producer(bias, "Where")
    options = [number(option) for option in choice.inputs[1:]] if choice else [None]
    return all(option is not None and isfinite(option) for option in options)


def attention(rewriter: Rewriter, node: Node) -> Value | None:
    shares, v = node.inputs
    guarded = next(rewriter.matches(shares, _GUARDED), None)
    if guarded and number(guarded["zero"]) == 0 and rewriter.sole_producer(shares, "Where"):
        softmax = rewriter.producer(guarded["shares"], "Softmax")
    else:
        softmax = rewriter.sole_producer(shares, "Softmax")
    if softmax is None:
        return None
    scores, bias = _split_off_bias(rewriter, softmax.inputs[0])
    if guarded and "largest_bias" in guarded:
        largest = reduced(rewriter, guarded["largest_bias"], "ReduceMax")
        if largest != (bias, -1) or number(guarded["hidden"]) != -inf:
            return None
    scores, scale = _unscaled(rewriter, scores)
    product = rewriter.sole_producer(scores, "MatMul")
    if product is None:
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(rewriter, value) for value in product.inputs)
    (q, q_factor), (k, k_factor) = _split_off_root(rewriter, q), _split_off_root(rewriter, k)

    gives_nan = not (guarded or _is_finite(rewriter, bias))
    mask, masks_nothing = None, False
    if (choice := rewriter.producer(bias, "Where")) and number(choice.inputs[1]) == 0:
        condition, _, filler = choice.inputs
        masks_nothing = _is_all_true(rewriter, condition)
        if number(filler) == -inf or (masks_nothing and number(filler) is not None):
            mask, bias = condition, None
    flattens = softmax.opset < 13
    return rewriter.add(
        "treadle.Attention",
        [q, k, v, mask, bias, q_factor, k_factor],
        node.output,
        scale=scale * q_scale * k_scale,
        axis=softmax.attributes.get("axis", 1 if flattens else -1),
        flattens=flattens,
        masks_nothing=masks_nothing,
        gives_nan=gives_nan,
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
