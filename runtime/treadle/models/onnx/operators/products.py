"""Products of matrices."""

from math import prod

import numpy as np

from treadle import ShapeError
from treadle.models.onnx.contract import FLOATS, Context, Either, Tensor, operator

_MAX_TERMS = 1 << 20
"""How many of an integer product's terms exist at once, unless its result alone has more."""


@operator("MatMul")
def matmul(on: Context, a: Tensor, b: Tensor) -> Tensor:
    return _integer_matmul(on, a, b) if a.dtype.is_integer else on.ops.matmul(a, b)


def _integer_matmul(on: Context, a: Tensor, b: Tensor) -> Tensor:
    """`ops.matmul` takes only floats, which would round. These sums are exact, or wrap around."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2:][0]:
        raise ShapeError(f"{a.shape} and {b.shape} have no matrix product")
    rows, columns = on.cast(a, "int64"), on.cast(b, "int64")
    if b.ndim > 1:  # Both get the shared axis last, and broadcast along the others.
        columns = columns.mT
        if a.ndim > 1:
            rows, columns = rows[..., None, :], columns[..., None, :, :]
    *shape, depth = np.broadcast_shapes(rows.shape, columns.shape)
    step = max(_MAX_TERMS // max(prod(shape), 1), 1)
    total = on.factory.zeros(shape, "int64")
    for start in range(0, depth, step):
        piece = slice(start, start + step)
        total = total + on.ops.sum(rows[..., piece] * columns[..., piece], -1)
    return total.to_dtype(a.dtype)


@operator("Gemm", dtypes=FLOATS)
def gemm(
    on: Context,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = on.ops.matmul(a.mT if transA and a.ndim > 1 else a, b, transpose_b=bool(transB))
    if alpha != 1:
        product = product * alpha
    if c is None or not beta:
        return product
    return product + on.ops.broadcast_to(c if beta == 1 else c * beta, product.shape)


@operator("treadle.Linear")
def linear(
    on: Context, x: Tensor, weight: Either, bias: Tensor | None = None, *, precise: bool = False
) -> Tensor:
    """A product with a constant, which is `[out, in]` and may be quantized."""
    return on.ops.linear(x, on.tensor(weight), bias, precise)
