"""Products with constants: `linear` with its bias, and what folds into a convolution."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from treadle.models.onnx.ir import Array, Node, Value
from treadle.models.onnx.rewrites.rewriter import Rewriter, Rule

LINEAR = "treadle.Linear"


class Product(NamedTuple):
    x: Value | None
    weight: Value
    is_transposed: bool
    """Whether the weight is `[in, out]`, and so not as `linear` takes it."""
    bias: Value | None


def as_product(node: Node) -> Product | None:
    """A `MatMul` or a `Gemm`, if `linear` could compute it."""
    x, weight, bias, settings = node.input(0), node.input(1), node.input(2), node.attributes
    if weight is None or weight.shape is None or len(weight.shape) != 2 or not all(weight.shape):
        return None
    if weight.dtype is not None and not weight.dtype.is_float:
        return None
    if settings.get("transA") or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
        return None
    is_transposed = not settings.get("transB")
    if bias is not None and bias.shape != (weight.shape[1 if is_transposed else 0],):
        return None
    return Product(x, weight, is_transposed, bias)


def making_linears() -> Rule:
    @cache  # Layers may share a weight.
    def transposed(weight: Value) -> Value:
        return Value(weight.name, weight.dtype, weight.sizes[::-1], lambda: weight.array().T)

    def linear(rewriter: Rewriter, node: Node) -> Value | None:
        product = as_product(node)
        if product is None or not product.weight.is_constant:
            return None
        weight = transposed(product.weight) if product.is_transposed else product.weight
        return rewriter.add(LINEAR, [product.x, weight, product.bias], node.output)

    return linear


def absorb(rewriter: Rewriter, node: Node) -> Value | None:
    """An `Add` or a `Mul` of a constant for each feature or channel joins the product before it."""
    for value, constant in node.inputs, node.inputs[::-1]:
        product = rewriter.sole_producer(value, LINEAR, "Conv")
        if not (product and constant and constant.is_constant and (weight := product.input(1))):
            continue
        if product.op == LINEAR:
            has_room = product.input(2) is None and constant.shape == (weight.shape or ())[:1]
            if node.op == "Add" and has_room:
                inputs = product.inputs[0], weight, constant
                return rewriter.add(LINEAR, inputs, node.output, **product.attributes)
        elif _is_foldable(product) and _is_per_channel(constant, weight):
            factor, shift = (constant.array(), 0) if node.op == "Mul" else (1, constant.array())
            return _affine(rewriter, product, np.ravel(factor), np.ravel(shift), node.output)
    return None


def batch_norm(rewriter: Rewriter, node: Node) -> Value | None:
    conv = rewriter.sole_producer(node.inputs[0], "Conv")
    if not (conv and _is_foldable(conv) and (weight := conv.input(1))):
        return None
    rows = [x for x in node.inputs[1:] if x and x.is_constant and x.shape == weight.sizes[:1]]
    if len(rows) != 4 or len(node.outputs) > 1 or node.attributes.get("training_mode"):
        return None
    scale, bias, mean, variance = (row.array().astype(np.float64) for row in rows)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
        return _affine(rewriter, conv, factor, bias - mean * factor, node.output)


def _is_foldable(conv: Node) -> bool:
    weight, bias = conv.input(1), conv.input(2)
    if not (weight and weight.is_constant and len(weight.sizes) > 2):
        return False
    return bias is None or (bias.is_constant and bias.shape == weight.sizes[:1])


def _is_per_channel(constant: Value, weight: Value) -> bool:
    channels, _, *kernel = weight.sizes
    shape = channels, *[1] * len(kernel)
    return constant.shape in (shape, (1, *shape))


def _affine(
    rewriter: Rewriter, conv: Node, factor: Array, shift: Array, result: Value
) -> Value | None:
    """The convolution whose result is `conv`'s times `factor`, plus `shift`."""
    x, weight, bias = conv.input(0), conv.input(1), conv.input(2)
    assert weight is not None
    assert weight.dtype is not None
    if not np.isfinite(factor).all():
        return None
    dtype, factor = weight.dtype.numpy, factor.astype(np.float32)
    before = np.zeros(weight.sizes[0], np.float32) if bias is None else bias.array()
    inputs = [x, weight, Value.of(f"{weight.name}.bias", (before * factor + shift).astype(dtype))]
    if (factor != 1).any():
        inputs[1] = Value(weight.name, weight.dtype, weight.shape, _scaling(weight, factor))
    return rewriter.add("Conv", inputs, result, **conv.attributes)


def _scaling(weight: Value, factor: Array) -> Callable[[], Array]:
    def scaled() -> Array:
        filters = weight.array()
        result: Array = filters * factor.reshape(-1, *[1] * (filters.ndim - 1))
        return result.astype(filters.dtype, copy=False)

    return scaled
