"""The signatures of products and lookups."""

from typing import Protocol

from treadle_interfaces.tensors import QuantizedTensor, TensorLike
from treadle_interfaces.values import DTypeLike


class ProductOps(Protocol):
    def matmul(self, a: TensorLike, b: TensorLike, transpose_b: bool = False) -> TensorLike:
        """`a @ b` for vectors, matrices and broadcast batches of them."""

    def linear(
        self,
        x: TensorLike,
        weight: TensorLike | QuantizedTensor,
        bias: TensorLike | None = None,
        precise: bool = False,
        experts: TensorLike | None = None,
    ) -> TensorLike:
        """`x @ weight.T + bias`, with weight `[out, in]`.

        Against quantized weights `x` may be rounded to 8 bits, or to 16 when `precise`.

        `experts` holds `[tokens, k]` ids, each of which picks a matrix of an `[experts, out, in]`
        weight and a row of an `[experts, out]` bias. `x` is then `[tokens, in]` or
        `[tokens, k, in]`, and the result is `[tokens, k, out]`. A negative id is an error.
        """

    def embedding(
        self, table: TensorLike | QuantizedTensor, ids: TensorLike, dtype: DTypeLike = "float32"
    ) -> TensorLike:
        """The rows of `table` that `ids` names. A negative id is an error."""
