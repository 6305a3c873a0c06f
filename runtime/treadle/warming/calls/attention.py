"""Rotary embeddings, attention and the paged cache."""

from treadle.core.layout import CacheLayout, Layout, paged
from treadle.ops import Call
from treadle.warming.choices import Choices
from treadle.warming.families import Check, family
from treadle_interfaces import DataType


def _heads(choose: Choices) -> tuple[int, int, int]:
    """Query heads, kv heads, and the size of each."""
    kv_heads = choose.size(1, most=8)
    return kv_heads * choose.size(1, most=32), kv_heads, choose.size(most=512)


@family("rope")
def rope(choose: Choices, op: Check) -> Call:
    tokens, pairs = choose.size(), choose.size(32, most=512)
    x = choose.tensor(choose.float_type(), tokens, choose.size(1, most=32), 2 * pairs)
    frequencies = choose.optional(choose.tensor(choose.weight_type(), pairs))
    return op(x, choose.indices(tokens), interleaved=choose.flag(), frequencies=frequencies)


@family("attention")
def attention(choose: Choices, op: Check) -> Call:
    dtype, (heads, kv_heads, dim) = choose.float_type(), _heads(choose)
    batch, queries, keys = choose.size(1, most=4), choose.size(1), choose.size(4096)
    q = choose.tensor(dtype, batch, heads, queries, dim)
    k = v = choose.tensor(dtype, batch, kv_heads, keys, dim)
    mask = choose.optional(choose.tensor(DataType.BOOL, queries, keys))
    bias = choose.optional(choose.tensor(choose.float_type(), queries, keys))
    return op(q, k, v, mask, causal=choose.flag(), bias=bias)


def _cache(choose: Choices, kv_heads: int, dim: int) -> CacheLayout:
    """In the type of the activations, or in float16 to save memory."""
    return paged(
        1, choose.size(16, most=32), kv_heads, dim, choose.float_type(DataType.FLOAT16), dim
    )


def _places(choose: Choices, tokens: int) -> tuple[Layout, Layout, Layout]:
    """The block table, and each token's sequence and position."""
    table = choose.indices(choose.size(1, most=64), choose.size(256))
    per_token = choose.tensor(table.dtype, tokens)
    return table, per_token, per_token


@family("write_kv")
def write_kv(choose: Choices, op: Check) -> Call:
    tokens, (_, kv_heads, dim) = choose.size(), _heads(choose)
    k = v = choose.tensor(choose.float_type(), tokens, kv_heads, dim)
    return op(_cache(choose, kv_heads, dim), k, v, *_places(choose, tokens))


@family("paged_attention")
def paged_attention(choose: Choices, op: Check) -> Call:
    tokens, (heads, kv_heads, dim) = choose.size(1), _heads(choose)
    q = choose.tensor(choose.float_type(), tokens, heads, dim)
    bias = choose.optional(choose.tensor(choose.float_type(), heads, 64))
    return op(q, _cache(choose, kv_heads, dim), *_places(choose, tokens), distance_bias=bias)
