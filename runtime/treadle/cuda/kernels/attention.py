# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Flash attention, and the steps of it that `paged.py` shares.

The query heads that share a key head are rows of one tile, so keys are read once for all of them.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from treadle.core.sizes import ceil_div
from treadle.cuda.kernels.access import INFINITY, at_least_once, load, load_as, store, unravel
from treadle.cuda.kernels.products import operand_type
from treadle.cuda.kernels.rows import finite_base, normalized, row_max, row_sum
from treadle.cuda.kernels.tf32 import dot
from treadle.cuda.plan import Plan, power_of_two, scalar, varying
from treadle.engine.planning import Ref
from treadle_interfaces import UnsupportedError

MAX_DIM = 256
SLICE = tl.constexpr(16)
_LOG2_E = tl.constexpr(math.log2(math.e))


class Scale(NamedTuple):
    """A score in base 2 is `factor * (q @ k)`, or with a cap `cap * tanh(factor * (q @ k))`."""

    factor: Any
    cap: Any


@triton.jit
def empty_softmax(ROWS: tl.constexpr, DIM: tl.constexpr):
    """A running softmax: the largest score, the sum of weights, and the weighted sum of values."""
    peak = tl.full((ROWS, 1), -INFINITY, tl.float32)
    return peak, tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, DIM), tl.float32)


@triton.jit
def _scores(q, k):
    if q.dtype == tl.float32 and q.shape[1] > 128:
        # All of q would not fit in a warp's registers, so each warp takes a slice of the features.
        q = q.reshape(q.shape[0], 8, q.shape[1] // 8).permute(1, 0, 2)
        k = k.reshape(k.shape[0], 8, k.shape[1] // 8).permute(1, 2, 0)
        scores = tl.sum(dot(q, k, None, "tf32x3"), 0)
    else:
        scores = dot(q, k.T, None, "tf32x3")
    return scores


@triton.jit
def _biased(scores, scale, bias):
    scores *= scale.factor
    if scale.cap is not None:
        scores = scale.cap * libdevice.tanh(scores)
    if bias is not None:
        # Past 1e30 only the order of biases matters, and scaling one could overflow.
        scores += bias + tl.clamp(bias, -1e30, 1e30) * (_LOG2_E - 1)
        # A bias of -inf hides its key, even where the score is NaN or inf.
        scores = tl.where(bias == -INFINITY, -INFINITY, scores)
    return scores


@triton.jit
def _weights(scores, peak, OPERAND: tl.constexpr):
    """The softmax's numerators, times a factor that cancels in the division by their sum.

    Without it float16 would turn a slight weight into 0, though its value may be large.
    """
    weights = tl.exp2(scores - finite_base(peak))
    return weights * 2.0**15 if OPERAND.is_fp16() else weights


@triton.jit
def attend(state, q, k, v, visible, scale, bias):
    """Update the running softmax with a block of keys and their values."""
    old_peak, total, weighted = state
    scores = tl.where(visible, _biased(_scores(q, k), scale, bias), -INFINITY)
    peak = tl.maximum(old_peak, row_max(scores))
    weights = _weights(scores, peak, q.dtype)
    decay = tl.exp2(old_peak - finite_base(peak))
    weighted = dot(weights.to(v.dtype), v, weighted * decay, "tf32x3")
    return peak, total * decay + row_sum(weights), weighted


@triton.jit
def has_nan(weighted):
    """Whether a tile must be summed again, with `contribution`.

    In a product of tiles, a value that is not finite also spoils the rows that give it no weight.
    That is rare, so the second sum takes one key and `SLICE` features at a time, to save registers.
    """
    return tl.max((weighted != weighted).to(tl.int32)) != 0


@triton.jit
def contribution(q, k, v, visible, peak, scale, bias):
    """What one key adds to the weighted sum of values."""
    score = row_max(_scores(q, tl.broadcast_to(k.to(q.dtype), (16, k.shape[1]))))
    score = _biased(score, scale, bias)
    return tl.where(visible & (score != -INFINITY), _weights(score, peak, q.dtype) * v, 0)


@triton.jit
def value_features(d, dim, value_dim, VALUE_DIM: tl.constexpr):
    """Their indices and count. Without a `value_dim` they are the keys', which saves registers."""
    if value_dim is not None:
        d, dim = tl.arange(0, VALUE_DIM)[None, :], value_dim
    return d, dim


@triton.jit
def flash_attention(
    out,
    q,
    k,
    v,
    mask,
    key_mask,
    bias,
    scale,
    tiles,
    group,
    queries,
    keys,
    window,
    dim,
    value_dim,
    CAUSAL: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):
    batch, kv_head, tile = unravel(tl.program_id(0), tiles)
    # The last queries see the most keys, so they start first.
    flat = (tiles[2] - 1 - tile).to(queries.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    query, head, d = flat // group, kv_head * group + flat % group, tl.arange(0, DIM)[None, :]
    e, width = value_features(d, dim, value_dim, VALUE_DIM)
    q_tile = load_as(q, (batch, head, query, d), (query < queries) & (d < dim), OPERAND)
    # Each query sees the keys after `key_before`, up to but not including `key_end`.
    key_end = tl.minimum(keys, query + 1 + keys - queries) if CAUSAL else keys + 0 * query
    first = 0
    if window is not None:
        position = query + keys - queries
        key_end, key_before = tl.minimum(key_end, position + window), position - window
        first = tl.maximum(tl.min(key_before) + 1, 0) // KEYS * KEYS
    state = empty_softmax(ROWS, VALUE_DIM)
    for start in range(first, at_least_once(first, tl.max(key_end)), KEYS):
        key = start + tl.arange(0, KEYS)
        wanted = key < keys
        if key_mask is not None:  # Padding is never read, so it may hold anything, even NaN.
            wanted = load(key_mask, (batch, key), wanted) != 0
        visible = (key[None, :] < key_end) & wanted[None, :]
        if window is not None:
            visible &= key[None, :] > key_before
        if mask is not None:
            visible &= query < queries
            visible &= load(mask, (batch, head, query, key[None, :]), visible) != 0
        block = (
            load_as(k, (batch, kv_head, key[:, None], d), wanted[:, None] & (d < dim), OPERAND),
            load_as(v, (batch, kv_head, key[:, None], e), wanted[:, None] & (e < width), OPERAND),
        )
        place = batch, head, query, key[None, :]
        bias_tile = None if bias is None else load(bias, place, visible & (query < queries))
        state = attend(state, q_tile, *block, visible, scale, bias_tile)
    peak, total, weighted = state
    result = normalized(weighted, total)
    store(out, (batch, head, query, e), result, (query < queries) & (e < width))
    hides_keys: tl.constexpr = CAUSAL or window is not None or mask is not None or bias is not None
    if hides_keys and has_nan(weighted):
        tl.debug_barrier()
        for offset in range(0, width, SLICE):
            features = offset + tl.arange(0, SLICE)[None, :]
            redone = tl.zeros((ROWS, SLICE), tl.float32)
            for key_at in tl.range(first, tl.max(key_end), num_stages=1):
                sees = (key_at < key_end) & (query < queries)
                if window is not None:
                    sees &= key_at > key_before
                if key_mask is not None:
                    sees &= load(key_mask, (batch, key_at), True) != 0
                if mask is not None:
                    sees &= load(mask, (batch, head, query, key_at), sees) != 0
                its_k = load(k, (batch, kv_head, key_at, d), d < dim)
                its_v = load(v, (batch, kv_head, key_at, features), features < width)
                its_bias = None if bias is None else load(bias, (batch, head, query, key_at), sees)
                redone += contribution(q_tile, its_k, its_v, sees, peak, scale, its_bias)
            inside = (query < queries) & (features < width)
            store(out, (batch, head, query, features), normalized(redone, total), inside)


def tiling(
    plan: Plan, rows: int, value_dim: int, bias: Ref | None, has_window_or_cap: bool, *operands: Ref
) -> dict[str, Any]:
    """The constants of an attention kernel that has about `rows` queries to put in a tile."""
    dim, operand = operands[0].shape[-1], operand_type(*operands)
    if (widest := max(dim, value_dim)) > MAX_DIM:
        raise UnsupportedError(
            f"{plan.op}: the cuda backend takes heads of up to {MAX_DIM}: {widest}"
        )
    padded, is_hopper = power_of_two(widest, 16), plan.gpu.capability == 90
    if operand == tl.float32:  # Each operand is split in two, so a tile takes four times the room.
        tall = rows > 16 and padded <= 64
        keys, stages = (16 if tall or padded > 128 else 32), 2
    else:
        tall = rows > 16
        keys, stages = (64 if padded <= (128 if is_hopper else 64) else 32), 3
    if has_window_or_cap:  # They need registers too.
        keys = min(keys, 32)
    if bias:  # Its tile needs registers too.
        keys = min(keys, 32 if padded <= 64 else 16)
    # Without Hopper's instruction all operands pass through registers, and 64 long rows spill.
    tall_rows = 64 if is_hopper or (padded <= 64 and operand != tl.float32) else 32
    tile = {"ROWS": tall_rows if tall else 16, "KEYS": keys, "OPERAND": operand}
    tile |= {"DIM": power_of_two(dim, 16), "VALUE_DIM": power_of_two(value_dim, 16)}
    tile |= {"dim": dim, "value_dim": None if value_dim == dim else value_dim}
    return tile | {"warps": 8 if padded > 128 else 4, "stages": stages, "registers": 255}


def binary_scale(scale: float, softcap: float | None) -> Scale:
    if softcap is None:
        return Scale(scalar(scale * _LOG2_E.value), None)
    return Scale(scalar(scale / softcap), scalar(softcap * _LOG2_E.value))


def attention(
    plan: Plan,
    out: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    mask: Ref | None,
    causal: bool,
    scale: float,
    bias: Ref | None,
    window: int | None = None,
    softcap: float | None = None,
) -> None:
    (batch, heads, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    group = heads // kv_heads
    tile = tiling(plan, queries * group, v.shape[3], bias, bool(window or softcap), q, k, v)
    tiles = batch, kv_heads, ceil_div(queries * group, tile["ROWS"])
    if mask and max(tile["DIM"], tile["VALUE_DIM"]) > 64:  # Its tile needs registers too.
        tile["KEYS"] = min(16 if tile["OPERAND"] == tl.float32 else 32, tile["KEYS"])
    mask, key_mask = mask and mask.broadcast((batch, heads, queries, keys)), None
    if mask is not None and mask.layout.strides[1:3] == (0, 0):
        key_mask, mask = mask[:, 0, 0], None
    plan.launch(
        flash_attention,
        (math.prod(tiles),),
        out=out,
        q=q,
        k=k,
        v=v,
        mask=mask,
        key_mask=key_mask,
        bias=bias and bias.broadcast((batch, heads, queries, keys)),
        scale=binary_scale(scale, softcap),
        tiles=tuple(map(varying, tiles)),
        group=varying(group),
        queries=varying(queries),
        keys=varying(keys),
        window=window and varying(min(window, max(queries, keys))),
        CAUSAL=causal,
        **tile,
    )


PLANNERS: dict[str, Any] = {"attention": attention}
