"""Rules for rotary embeddings, attention and the paged cache."""

import math
from typing import Any

import numpy as np

from treadle.core.layout import CacheLayout, Layout, dense, strided
from treadle.ops import checks
from treadle.ops.composing import Composer, Value
from treadle.ops.op import Call, Op, gives
from treadle_interfaces import DataType, DTypeError, InvalidArgumentError, ShapeError

_QUERY_BLOCK = 32
_TANH_SERIES = 1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835
"""Of `tanh(x) / x`, in powers of `x * x`. It is exact in float32 up to `_SMALL_RATIO`."""
_SMALL_RATIO = 0.25
_UNDERFLOW = 104
"""`exp(-x)` is 0 in float32 from here on, which compares without needing `compare`."""
_WIDEST_WINDOW = 2**60
"""Longer than any sequence, and small enough for a kernel to add to a position."""


def _per_token(name: str, value: Any, x: Layout) -> None:
    checks.shaped(name, checks.indices(name, value), x.shape[:1], f"the tokens of {x.shape}")


def _scale(scale: Any, dim: int) -> float:
    if scale is None:
        return float(max(dim, 1) ** -0.5)
    return checks.number("scale", scale, "finite", lambda _: True)


def _window(window: Any) -> int | None:
    if window is None:
        return None
    if type(window) is not int:
        raise DTypeError(f"window must be an integer or None, got {window!r}")
    if window < 1:
        raise InvalidArgumentError(f"window must be 1 or more, or None for no window, got {window}")
    return min(window, _WIDEST_WINDOW)


def _softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    # Kernels divide by it in float32.
    rule = "from 1e-30 to 1e30, or None for no cap"
    return checks.number("softcap", softcap, rule, lambda cap: 1e-30 <= cap <= 1e30)


def _grouped(heads: int, kv_heads: int) -> None:
    if not kv_heads or heads % kv_heads:
        raise ShapeError(f"q has {heads} heads, which is not a multiple of the {kv_heads} kv heads")


@Op
def rope(
    x: Any,
    positions: Any,
    theta: Any = 10000.0,
    interleaved: Any = False,
    frequencies: Any = None,
    rotary_dim: Any = None,
) -> Call:
    dim = checks.floats("x", x, "tokens, heads, dim").shape[2]
    if rotary_dim is not None:
        if not isinstance(rotary_dim, int) or rotary_dim % 2 or not 0 < rotary_dim <= dim:
            raise ShapeError(
                f"rotary_dim must be an even integer from 2 to {dim} (shape {x.shape}), "
                f"got {rotary_dim!r}"
            )
        dim = rotary_dim
    if dim % 2:
        raise ShapeError(f"dim must be even, got shape {x.shape}")
    _per_token("positions", positions, x)
    if frequencies is not None:
        checks.floats("frequencies", frequencies)
        checks.shaped("frequencies", frequencies, (dim // 2,), f"the pairs in {dim} features")
    return gives(
        dense(x.shape, x.dtype),
        theta=checks.number("theta", theta, "positive", lambda theta: theta > 0),
        interleaved=checks.flag("interleaved", interleaved),
        rotary_dim=None if dim == x.shape[2] else dim,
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
    window: Any = None,
    softcap: Any = None,
) -> Call:
    for name, value in ("q", q), ("k", k), ("v", v):
        checks.floats(name, value, "batch, heads, seq, dim")
    dtype = checks.same_dtype(q=q, k=k, v=v)
    batch, heads, queries, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    checks.shaped("k", k, (batch, kv_heads, keys, dim), f"q of shape {q.shape}")
    value_dim = v.shape[3]
    checks.shaped("v", v, (batch, kv_heads, keys, value_dim), "k")
    _grouped(heads, kv_heads)
    scores = batch, heads, queries, keys
    if isinstance(mask, Layout) and mask.dtype.is_float:
        raise DTypeError(f"mask must be a bool tensor, got {mask}. To add it, pass it as bias")
    for name, value, check in ("mask", mask, checks.bools), ("bias", bias, checks.floats):
        if value is not None and checks.broadcast(check(name, value).shape, scores) != scores:
            raise ShapeError(f"{name} of shape {value.shape} does not broadcast to {scores}")
    call = gives(
        dense((batch, heads, queries, value_dim), dtype),
        batch=batch,
        sequence=max(queries, keys),
        causal=checks.flag("causal", causal),
        scale=_scale(scale, dim),
        window=_window(window),
        softcap=_softcap(softcap),
    )
    if value_dim != dim:
        call.extensions = ("attention.value_dim",)
    return call


def _band_mask(ops: Composer, queries: int, keys: int, causal: bool, window: int | None) -> Value:
    """Which keys are near enough. Each row views one line of flags, to take linear memory."""
    # Flag i of the line is for the key that is `i - (keys - 1)` positions after the query.
    length = keys + queries
    reach = window or length
    start, end = max(keys - reach, 0), keys if causal else min(keys - 1 + reach, length)
    stretches = (start, False), (end - start, True), (length - end, False)
    flags = [ops.full((n,), on, DataType.BOOL) for n, on in stretches]
    layout = strided((queries, keys), (-1, 1), DataType.BOOL)
    return ops.concat(flags).alias(layout, queries - 1)


def _is_not_minus_inf(ops: Composer, x: Value) -> Value:
    """True for NaN too. Scaled this far down, only -inf has an `exp` of 0."""
    return ops.cast(DataType.BOOL, ops.exp(ops.mul(x, 1e-37)))


def _capped(ops: Composer, scores: Value, softcap: float) -> Value:
    """`softcap * tanh(scores / softcap)`.

    A composed `tanh` is good only to about 1e-7 near 0, which a large cap would magnify. So small
    ratios take the series.
    """
    ratio = ops.mul(scores, 1 / softcap)
    square, series = ops.mul(ratio, ratio), 0.0
    for term in reversed(_TANH_SERIES):
        series = square * series + term
    is_small = ops.cast(DataType.BOOL, ops.exp(ops.mul(square, -_UNDERFLOW / _SMALL_RATIO**2)))
    return ops.where(is_small, scores * series, ops.mul(ops.tanh(ratio), softcap))


def _split_infinities(ops: Composer, x: Value) -> tuple[Value, Value, Value]:
    """`x` with 0 for what is not finite, 1 where it is inf, and 1 where it is -inf.

    NaN counts as both, since their sum gives it back.
    """
    not_finite = ops.cast(DataType.BOOL, x - x)
    positive, negative = (
        ops.where(not_finite, ops.wide(_is_not_minus_inf(ops, signed)), 0.0) for signed in (x, -x)
    )
    return ops.where(not_finite, 0.0, x), positive, negative


def _mix_visible(
    ops: Composer, scores: Value, finite: Value, positive: Value, negative: Value
) -> Value:
    """`softmax(scores) @ values`, where a score of -inf hides even a value that is not finite.

    A plain product would give `0 * inf`, which is NaN. So the finite values are mixed alone,
    and each infinity is then added for the queries that see one.
    """
    visible = ops.wide(_is_not_minus_inf(ops, scores))
    mixed = ops.matmul(ops.softmax(scores), finite)
    for flags, infinity in (positive, math.inf), (negative, -math.inf):
        sees_one = ops.cast(DataType.BOOL, ops.matmul(visible, flags))
        mixed = ops.where(sees_one, mixed + infinity, mixed)
    return mixed


@attention.composed(needs="matmul softmax where concat exp tanh add sub mul")
def _composed_attention(
    ops: Composer,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    causal: bool,
    scale: float,
    bias: Value | None,
    window: int | None = None,
    softcap: float | None = None,
) -> Value:
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    masks: list[Value] = [] if mask is None else [mask]
    masks += [_band_mask(ops, queries, keys, causal, window)] if causal or window else []
    masks += [] if bias is None else [_is_not_minus_inf(ops, ops.wide(bias))]
    bias, *masks = (
        None if each is None else each.alias(each.layout.broadcast((*q.shape[:3], keys)))
        for each in (bias, *masks)
    )
    k, v, blocks = ops.wide(k), ops.wide(v), []
    split_values = _split_infinities(ops, v) if masks else None
    for start in range(0, queries, _QUERY_BLOCK):
        rows = np.s_[:, :, start : start + _QUERY_BLOCK]
        block = ops.mul(ops.wide(q[rows]), scale)
        # The heads of a group become more queries for their one kv head.
        apart, grouped = block.shape[:3], (batch, kv_heads, heads // kv_heads * block.shape[2])
        scores = ops.matmul(block.reshape((*grouped, dim)), k, True).reshape((*apart, keys))
        if softcap is not None:
            scores = _capped(ops, scores, softcap)
        scores = ops.shifted(scores, None if bias is None else bias[rows])
        for each in masks:
            scores = ops.where(each[rows], scores, -math.inf)
        scores = scores.reshape((*grouped, keys))
        if split_values is None:
            mixed = ops.matmul(ops.softmax(scores), v)
        else:
            mixed = _mix_visible(ops, scores, *split_values)
        blocks.append(mixed.reshape((*apart, v.shape[3])))
    return ops.cast(q.dtype, ops.concat(blocks, 2))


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
    checks.shaped("v", checks.floats("v", v), (*k.shape[:2], cache.value_dim), "k and the cache")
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
    window: Any = None,
    softcap: Any = None,
) -> Call:
    tokens, heads, dim = checks.floats("q", q, "tokens, heads, dim").shape
    checks.shaped("q", q, (tokens, heads, checks.cache(cache).dim), "the cache")
    _grouped(heads, cache.kv_heads)
    if distance_bias is not None:
        reach = checks.floats("distance_bias", distance_bias, "heads, distances").shape[1]
        checks.shaped("distance_bias", distance_bias, (heads, reach or 1), "the heads of q")
    sizes = _paging(q, cache, block_table, sequences, positions)
    return gives(
        dense((tokens, heads, cache.value_dim), q.dtype),
        scale=_scale(scale, dim),
        window=_window(window),
        softcap=_softcap(softcap),
        **sizes,
    )
