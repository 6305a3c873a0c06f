"""The signatures of rotary embeddings, attention and the paged cache."""

from typing import Protocol

from treadle_interfaces.tensors import KVCache, TensorLike


class AttentionOps(Protocol):
    def rope(
        self,
        x: TensorLike,
        positions: TensorLike,
        theta: float = 10000.0,
        interleaved: bool = False,
        frequencies: TensorLike | None = None,
        rotary_dim: int | None = None,
    ) -> TensorLike:
        """Rotate pairs of features of `[tokens, heads, dim]` by `position * frequency`.

        Pair i is features i and i + dim / 2, or 2i and 2i + 1 when `interleaved`. Its frequency is
        `theta ** (-2i / dim)`, unless `frequencies` gives all `dim / 2` of them. With `rotary_dim`,
        only that many first features are rotated, as if they were all, and the rest are copied.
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
        window: int | None = None,
        softcap: float | None = None,
    ) -> TensorLike:
        """Attention on `[batch, heads, seq, dim]`, in memory that is linear in length.

        `k` and `v` may have fewer heads than `q`. The bool `mask` broadcasts to
        `[batch, heads, queries, keys]`, and True means attend. When `causal`, the queries are the
        last positions. A query that sees no key gives zeros. `scale` defaults to `dim ** -0.5`.
        The float `bias` broadcasts as the mask does, and is added to the scaled scores.

        With `window`, a query sees its own position and the `window - 1` before it, and unless
        `causal` also as many after it. The queries are then the last positions in either case.
        `softcap` replaces each scaled score by `softcap * tanh(score / softcap)`, before the bias.
        `v` may have another width than `k`, which the result then has.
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
        """Store `[tokens, kv_heads, dim]` keys and `[tokens, kv_heads, value_dim]` values.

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
        window: int | None = None,
        softcap: float | None = None,
    ) -> TensorLike:
        """Token t of `[tokens, heads, dim]` attends to its sequence, from 0 to `positions[t]`.

        Sequence -1 is padding, and gives zeros. Table entries that no token reaches are ignored.
        `distance_bias[head, d]` is added to the scaled score of the key d positions back, and its
        last column serves all keys beyond.

        With `window`, a token sees itself and the `window - 1` keys before it, and does not reach
        the pages before those. `softcap` is as in `attention`. The result is
        `[tokens, heads, cache.value_dim]`.
        """
