"""The ops that every backend offers."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from treadle_interfaces.tensors import KVCache, QuantizedTensor, TensorLike
from treadle_interfaces.values import DTypeLike, Scalar


@runtime_checkable
class TensorOps(Protocol):
    """Ops with NumPy's broadcasting and axis names.

    Operands have one dtype, except that Python scalars adapt, indices are any integer type, and
    weights and caches may be any float type. The result follows `x`. Floats are computed in
    float32 or wider. NaN propagates and ranks highest, and ties go to the lowest index.
    """

    def matmul(self, a: TensorLike, b: TensorLike, transpose_b: bool = False) -> TensorLike:
        """`a @ b` for vectors, matrices and broadcast batches of them."""

    def linear(
        self,
        x: TensorLike,
        weight: TensorLike | QuantizedTensor,
        bias: TensorLike | None = None,
        precise: bool = False,
    ) -> TensorLike:
        """`x @ weight.T + bias`, with weight `[out, in]`.

        Against quantized weights `x` may be rounded to 8 bits, or to 16 when `precise`.
        """

    def embedding(
        self, table: TensorLike | QuantizedTensor, ids: TensorLike, dtype: DTypeLike = "float32"
    ) -> TensorLike:
        """The rows of `table` that `ids` names. A negative id is an error."""

    def add(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a + b`. Integers wrap."""

    def sub(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a - b`. Integers wrap."""

    def mul(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a * b`. Integers wrap."""

    def div(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """`a / b`, for floats."""

    def minimum(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The lesser of each pair, or NaN if either is."""

    def maximum(self, a: TensorLike | Scalar, b: TensorLike | Scalar) -> TensorLike:
        """The greater of each pair, or NaN if either is."""

    def compare(self, a: TensorLike | Scalar, b: TensorLike | Scalar, relation: str) -> TensorLike:
        """Bools, by one of `== != < <= > >=`, which also work between tensors."""

    def abs(self, x: TensorLike) -> TensorLike:
        """The magnitude of each float or integer."""

    def log(self, x: TensorLike) -> TensorLike:
        """The natural logarithm."""

    def exp(self, x: TensorLike) -> TensorLike:
        """`e ** x`."""

    def sqrt(self, x: TensorLike) -> TensorLike:
        """The square root."""

    def tanh(self, x: TensorLike) -> TensorLike:
        """The hyperbolic tangent."""

    def relu(self, x: TensorLike) -> TensorLike:
        """`maximum(x, 0)`."""

    def silu(self, x: TensorLike) -> TensorLike:
        """`x * sigmoid(x)`, which is 0 at `-inf`."""

    def silu_mul(self, gate: TensorLike, up: TensorLike) -> TensorLike:
        """`silu(gate) * up`."""

    def gelu(self, x: TensorLike, approximate: str = "none") -> TensorLike:
        """The exact form, or with `approximate="tanh"` the one that GPT-2 uses."""

    def where(
        self, condition: TensorLike, a: TensorLike | Scalar, b: TensorLike | Scalar
    ) -> TensorLike:
        """`a` where the bool `condition` holds, and `b` elsewhere."""

    def softmax(self, x: TensorLike, axis: int = -1) -> TensorLike:
        """A row that is all `-inf` gives zeros."""

    def layer_norm(
        self, x: TensorLike, weight: TensorLike, bias: TensorLike | None = None, eps: float = 1e-5
    ) -> TensorLike:
        """Normalize the last axis to mean 0 and variance 1, then scale and shift."""

    def rms_norm(self, x: TensorLike, weight: TensorLike, eps: float = 1e-6) -> TensorLike:
        """Divide the last axis by its root mean square, then scale."""

    def add_rms_norm(
        self, x: TensorLike, residual: TensorLike, weight: TensorLike, eps: float = 1e-6
    ) -> tuple[TensorLike, TensorLike]:
        """`rms_norm(x + residual, weight)` and `x + residual`."""

    def sum(self, x: TensorLike, axis: int | None = None, keepdims: bool = False) -> TensorLike:
        """Integers and bools add up to int64."""

    def mean(self, x: TensorLike, axis: int | None = None, keepdims: bool = False) -> TensorLike:
        """The average along one axis, or of all the elements."""

    def max(self, x: TensorLike, axis: int | None = None, keepdims: bool = False) -> TensorLike:
        """The largest value along one axis, or of all the elements."""

    def concat(self, tensors: Sequence[TensorLike], axis: int = 0) -> TensorLike:
        """A copy of the tensors, joined along an axis that they have."""

    def stack(self, tensors: Sequence[TensorLike], axis: int = 0) -> TensorLike:
        """A copy of the tensors, joined along a new axis."""

    def split(self, x: TensorLike, sizes: Sequence[int], axis: int = 0) -> tuple[TensorLike, ...]:
        """Views of the given sizes, which must add up to the axis's length."""

    def transpose(self, x: TensorLike, axis0: int = -2, axis1: int = -1) -> TensorLike:
        """A view with two axes swapped."""

    def permute(self, x: TensorLike, axes: Sequence[int]) -> TensorLike:
        """A view with the axes in the given order."""

    def rope(
        self,
        x: TensorLike,
        positions: TensorLike,
        theta: float = 10000.0,
        interleaved: bool = False,
        frequencies: TensorLike | None = None,
    ) -> TensorLike:
        """Rotate pairs of features of `[tokens, heads, dim]` by `position * frequency`.

        Pair i is features i and i + dim / 2, or 2i and 2i + 1 when `interleaved`. Its frequency is
        `theta ** (-2i / dim)`, unless `frequencies` gives all `dim / 2` of them.
        """

    def attention(
        self,
        q: TensorLike,
        k: TensorLike,
        v: TensorLike,
        mask: TensorLike | None = None,
        causal: bool = False,
        scale: float | None = None,
        bias: TensorLike | None = None,
    ) -> TensorLike:
        """Attention on `[batch, heads, seq, dim]`, in memory that is linear in length.

        `k` and `v` may have fewer heads than `q`. The bool `mask` broadcasts to
        `[batch, heads, queries, keys]`, and True means attend. When `causal`, the queries are the
        last positions. A query that sees no key gives zeros. `scale` defaults to `dim ** -0.5`.
        The float `bias` broadcasts as the mask does, and is added to the scaled scores.
        """

    def write_kv(
        self,
        cache: KVCache,
        k: TensorLike,
        v: TensorLike,
        block_table: TensorLike,
        sequences: TensorLike,
        positions: TensorLike,
    ) -> None:
        """Store `[tokens, kv_heads, dim]` keys and values.

        Token t goes to page `block_table[sequences[t], positions[t] // page_size]`. Sequence -1 is
        padding, and writes nothing.
        """

    def paged_attention(
        self,
        q: TensorLike,
        cache: KVCache,
        block_table: TensorLike,
        sequences: TensorLike,
        positions: TensorLike,
        scale: float | None = None,
        distance_bias: TensorLike | None = None,
    ) -> TensorLike:
        """Token t of `[tokens, heads, dim]` attends to its sequence, from 0 to `positions[t]`.

        Sequence -1 is padding, and gives zeros. Table entries that no token reaches are ignored.
        `distance_bias[head, d]` is added to the scaled score of the key d positions back, and its
        last column serves all keys beyond.
        """

    def argmax(self, x: TensorLike, axis: int = -1) -> TensorLike:
        """The int64 index of the largest value."""

    def top_k(self, x: TensorLike, k: int) -> tuple[TensorLike, TensorLike]:
        """The `k` largest values of the last axis, largest first, and their int64 indices."""

    def sample(
        self,
        logits: TensorLike,
        seeds: TensorLike | int,
        positions: TensorLike | int,
        temperature: TensorLike | float = 1.0,
        top_k: TensorLike | int = 0,
        top_p: TensorLike | float = 1.0,
        repetition_penalty: TensorLike | float = 1.0,
        history: TensorLike | None = None,
    ) -> TensorLike:
        """Draw one int64 token from each row of `[rows, vocabulary]`.

        Each setting is a scalar or one value per row, and a draw depends only on the row, its seed
        and its position. In order: the penalty divides the positive logits, and multiplies the
        others, of the ids in `history` (`[rows, n]`, padded with -1); `temperature` divides, and 0
        means argmax; `top_k` keeps the k best, and 0 keeps all; `top_p` keeps the fewest best whose
        share of what is left reaches p. A row whose largest logit is not finite gives its argmax.
        """
