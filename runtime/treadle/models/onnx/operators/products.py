"""Products of matrices."""

from treadle.models.onnx.contract import FLOATS, Context, Either, Tensor, operator


@operator("MatMul", dtypes=FLOATS)
def matmul(on: Context, a: Tensor, b: Tensor) -> Tensor:
    return on.ops.matmul(a, b)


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
