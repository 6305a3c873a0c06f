"""Attention, where an exporter has spelled it out: `softmax(q @ k.T * scale + bias) @ v`."""

from collections.abc import Sequence
from math import inf, isfinite
from typing import NamedTuple

from treadle.models.onnx.ir import Node, Value
from treadle.models.onnx.rewrites.functions import reduced
from treadle.models.onnx.rewrites.rewriter import Rewriter, number

_GUARDED = "Where", [("IsNaN", "probs"), ("Equal", "largest_bias", "hidden")], "zero", "probs"
"""PyTorch's and ONNX's ways to give zeros to a query that sees no key."""
_SWAMPS_ANY_SCORE = -1e30
"""Beside any real score, one below this gets no weight at all."""


class _Masking(NamedTuple):
    """What happens between the scaled product and the softmax."""

    scores: Value | None
    bias: Value | None = None
    mask: Value | None = None
    """True for the keys that a query sees."""
    filler: float = -inf
    """The score of the other keys."""
    masks_nothing: bool = False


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


def _masking(rewriter: Rewriter, masked: Value | None) -> _Masking:
    if node := rewriter.sole_producer(masked, "Add"):
        for scores, bias in node.inputs, node.inputs[::-1]:
            if rewriter.sole_producer(_unscaled(rewriter, scores)[0], "MatMul"):
                return _Masking(scores, bias)
    if (node := rewriter.sole_producer(masked, "Where")) and (condition := node.inputs[0]):
        _, if_true, if_false = node.inputs
        if (filler := number(if_false)) is not None and filler <= _SWAMPS_ANY_SCORE:
            return _Masking(if_true, None, condition, filler, _is_all_true(rewriter, condition))
        if (filler := number(if_true)) is not None and filler <= _SWAMPS_ANY_SCORE:
            negation = rewriter.producer(condition, "Not")
            seen = (
                negation.inputs[0] if negation else rewriter.add_once("Not", [condition], condition)
            )
            return _Masking(if_false, None, seen, filler)
    return _Masking(masked)


def _bias_as_mask(rewriter: Rewriter, masking: _Masking) -> _Masking:
    """A bias that is either 0 or `-inf` is a mask, which costs less."""
    choice = rewriter.producer(masking.bias, "Where")
    if choice is None or number(choice.inputs[1]) != 0:
        return masking
    condition, filler = choice.inputs[0], number(choice.inputs[2])
    masks_nothing = _is_all_true(rewriter, condition)
    if filler == -inf or (masks_nothing and filler is not None):
        return _Masking(masking.scores, mask=condition, masks_nothing=masks_nothing)
    return masking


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
    probs, v = node.inputs
    guard = next(rewriter.matches(probs, _GUARDED), None)
    if guard and number(guard["zero"]) == 0 and rewriter.sole_producer(probs, "Where"):
        softmax = rewriter.producer(guard["probs"], "Softmax")
    else:
        softmax = rewriter.sole_producer(probs, "Softmax")
    if softmax is None:
        return None
    masking = _masking(rewriter, softmax.inputs[0])
    if guard and "largest_bias" in guard:
        largest = reduced(rewriter, guard["largest_bias"], "ReduceMax")
        if largest != (masking.bias, -1) or number(guard["hidden"]) != -inf:
            return None
    scores, scale = _unscaled(rewriter, masking.scores)
    product = rewriter.sole_producer(scores, "MatMul")
    if product is None:
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(rewriter, value) for value in product.inputs)
    (q, q_factor), (k, k_factor) = _split_off_root(rewriter, q), _split_off_root(rewriter, k)

    masking = _bias_as_mask(rewriter, masking)
    flattens = softmax.opset < 13
    return rewriter.add(
        "treadle.Attention",
        [q, k, v, masking.mask, masking.bias, q_factor, k_factor],
        node.output,
        scale=scale * q_scale * k_scale,
        axis=softmax.attributes.get("axis", 1 if flattens else -1),
        flattens=flattens,
        filler=masking.filler,
        masks_nothing=masking.masks_nothing,
        bias_is_finite=_is_finite(rewriter, masking.bias),
        guard=None if not guard else "hidden" if "largest_bias" in guard else "nan",
    )


def transposed_keys(rewriter: Rewriter, node: Node) -> Value | None:
    """PyTorch's newer exporter transposes keys between two reshapes, which would copy them."""
    transpose = rewriter.producer(node.inputs[0], "Transpose")
    if transpose is None or transpose.attributes.get("perm") != (0, 2, 1):
        return None
    first = rewriter.producer(transpose.inputs[0], "Reshape")
    if first is None or first.attributes.get("allowzero") or node.attributes.get("allowzero"):
        return None
    return rewriter.add("treadle.TransposeMatrices", [*first.inputs, node.inputs[1]], node.output)
