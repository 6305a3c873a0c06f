"""Rules for rotary embeddings, attention and the paged cache."""

from typing import Any

from treadle.core.layout import CacheLayout, Layout, dense
from treadle.ops import checks
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DTypeError, ShapeError


def _per_token(name: str, value: Any, x: Layout) -> None:
    checks.shaped(name, checks.indices(name, value), x.shape[:1], f"the tokens of {x.shape}")


def _scale(scale: Any, dim: int) -> float:
    if scale is None:
        return float(max(dim, 1) ** -0.5)
    return checks.number("scale", scale, "finite", lambda _: True)


def _grouped(heads: int, kv_heads: int) -> None:
    if not kv_heads or heads % kv_heads:
        raise ShapeError(f"q has {heads} heads, which is not a multiple of the {kv_heads} kv heads")


@Op
def rope(
    x: Any, positions: Any, theta: Any = 10000.0, interleaved: Any = False, frequencies: Any = None
) -> Call:
    dim = checks.floats("x", x, "tokens, heads, dim").shape[2]
    if dim % 2:
        raise ShapeError(f"dim must be even, got shape {x.shape}")
    _per_token("positions", positions, x)
    if frequencies is not None:
        checks.floats("frequencies", frequencies)
        checks.shaped("frequencies", frequencies, (dim // 2,), f"the pairs in dim {dim}")
    return gives(
        dense(x.shape, x.dtype),
        theta=checks.number("theta", theta, "positive", lambda theta: theta > 0),
        interleaved=checks.flag("interleaved", interleaved),
    )


@Op
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: Any = False,
    scale: Any = None,
    bias: Any = None,
) -> Call:
    for name, value in ("q", q), ("k", k), ("v", v):
        checks.floats(name, value, "batch, heads, seq, dim")
    dtype = checks.same_dtype(q=q, k=k, v=v)
    batch, heads, queries, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    checks.shaped("k", k, (batch, kv_heads, keys, dim), f"q of shape {q.shape}")
    checks.shaped("v", v, k.shape, "k")
    _grouped(heads, kv_heads)
    scores = batch, heads, queries, keys
    if isinstance(mask, Layout) and mask.dtype.is_float:
        raise DTypeError(f"mask must be a bool tensor, got {mask}. To add it, pass it as bias")
    for name, value, check in ("mask", mask, checks.bools), ("bias", bias, checks.floats):
        if value is not None and checks.broadcast(check(name, value).shape, scores) != scores:
            raise ShapeError(f"{name} of shape {value.shape} does not broadcast to {scores}")
    return gives(
        dense(q.shape, dtype),
        batch=batch,
        sequence=max(queries, keys),
        causal=checks.flag("causal", causal),
        scale=_scale(scale, dim),
    )


def _paging(x: Layout, cache: CacheLayout, table: Any, sequences: Any, positions: Any) -> Any:
    rows, pages = checks.indices("block_table", table, "sequences, pages").shape
    _per_token("sequences", sequences, x)
    _per_token("positions", positions, x)
    return {"batch": rows, "sequence": pages * cache.page_size, "can_fault": True}


@Op
def write_kv(cache: Any, k: Any, v: Any, block_table: Any, sequences: Any, positions: Any) -> Call:
    checks.cache(cache)
    tokens = checks.floats("k", k, "tokens, kv_heads, dim").shape[0]
    checks.shaped("k", k, (tokens, cache.kv_heads, cache.dim), "the cache")
    checks.shaped("v", checks.floats("v", v), k.shape, "k")
    checks.same_dtype(k=k, v=v)
    return gives(mutates=(0,), **_paging(k, cache, block_table, sequences, positions))


@Op
def paged_attention(
    q: Any,
    cache: Any,
    block_table: Any,
    sequences: Any,
    positions: Any,
    scale: Any = None,
    distance_bias: Any = None,
) -> Call:
    tokens, heads, dim = checks.floats("q", q, "tokens, heads, dim").shape
    checks.shaped("q", q, (tokens, heads, checks.cache(cache).dim), "the cache")
    _grouped(heads, cache.kv_heads)
    if distance_bias is not None:
        reach = checks.floats("distance_bias", distance_bias, "heads, distances").shape[1]
        checks.shaped("distance_bias", distance_bias, (heads, reach or 1), "the heads of q")
    sizes = _paging(q, cache, block_table, sequences, positions)
    return gives(dense(q.shape, q.dtype), scale=_scale(scale, dim), **sizes)
