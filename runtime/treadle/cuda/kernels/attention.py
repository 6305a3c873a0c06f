# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Rotary embeddings and flash attention.

The query heads that share a key head are rows of one tile, so keys are read once for all of them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from treadle.core.sizes import ceil_div
from treadle.cuda.compiler import Constant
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
_TURNS_PER_RADIAN = tl.constexpr(1 / math.tau)


class Scale(NamedTuple):
    """A score in base 2 is `factor * (q @ k)`, or with a cap `cap * tanh(factor * (q @ k))`."""

    factor: Any
    cap: Any


class Rotation(NamedTuple):
    """A call of `rope` as a kernel sees it."""

    out: Any
    x: Any
    positions: Any
    frequencies: Any
    log_ratio: Any
    heads: Any
    pairs: Any
    interleaved: Any


@triton.jit
def rotate(rotation, HEADS: tl.constexpr, PAIRS: tl.constexpr):
    out, x, heads, pairs = rotation.out, rotation.x, rotation.heads, rotation.pairs
    token, pair = tl.program_id(0), tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)[None, :]
    if rotation.frequencies is None:
        frequency = tl.exp2(pair.to(tl.float64) * rotation.log_ratio)
    else:
        frequency = load(rotation.frequencies, (pair,), pair < pairs).to(tl.float64)
    # Whole turns are dropped in float64, so the angle is accurate at any position.
    position = load(rotation.positions, (token,), True).to(tl.float64)
    turns = position * frequency * tl.full((), _TURNS_PER_RADIAN, tl.float64)
    half_turns = (2 * (turns - tl.floor(turns + 0.5))).to(tl.float32)
    cos, sin = libdevice.cospi(half_turns), libdevice.sinpi(half_turns)
    first, second = (2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + pairs)
    for start in range(0, heads, HEADS):
        head = start + tl.arange(0, HEADS)[:, None]
        live = (head < heads) & (pair < pairs)
        a, b = load(x, (token, head, first), live), load(x, (token, head, second), live)
        store(out, (token, head, first), a * cos - b * sin, live)
        store(out, (token, head, second), a * sin + b * cos, live)


@triton.jit
def no_keys_yet(ROWS: tl.constexpr, DIM: tl.constexpr):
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
    """The softmax's numerators. Any common factor cancels, so in float16 they are given one that
    keeps a slight weight from becoming 0, since its value may be large."""
    weights = tl.exp2(scores - finite_base(peak))
    return weights * 2.0**15 if OPERAND.is_fp16() else weights


@triton.jit
def attend(state, q, k, v, visible, scale, bias):
    """Take in a block of keys."""
    earlier, total, mixed = state
    scores = tl.where(visible, _biased(_scores(q, k), scale, bias), -INFINITY)
    peak = tl.maximum(earlier, row_max(scores))
    weights, decay = _weights(scores, peak, q.dtype), tl.exp2(earlier - finite_base(peak))
    mixed = dot(weights.to(v.dtype), v, mixed * decay, "tf32x3")
    return peak, total * decay + row_sum(weights), mixed


@triton.jit
def has_nan(mixed):
    """In a product of tiles, a value that is not finite also spoils the rows that give it no
    weight. That is rare, so such a tile is mixed again with `contribution`: a key at a time, and
    `SLICE` features at a time, since more would not fit in the registers."""
    return tl.max((mixed != mixed).to(tl.int32)) != 0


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
    asked = load_as(q, (batch, head, query, d), (query < queries) & (d < dim), OPERAND)
    seen = tl.minimum(keys, query + 1 + keys - queries) if CAUSAL else keys + 0 * query
    first = 0
    if window is not None:
        position = query + keys - queries
        seen, before = tl.minimum(seen, position + window), position - window
        first = tl.maximum(tl.min(before) + 1, 0) // KEYS * KEYS
    state = no_keys_yet(ROWS, VALUE_DIM)
    for start in range(first, at_least_once(first, tl.max(seen)), KEYS):
        key = start + tl.arange(0, KEYS)
        wanted = key < keys
        if key_mask is not None:  # Padding is never read, so it may hold anything, even NaN.
            wanted = load(key_mask, (batch, key), wanted) != 0
        visible = (key[None, :] < seen) & wanted[None, :]
        if window is not None:
            visible &= key[None, :] > before
        if mask is not None:
            visible &= query < queries
            visible &= load(mask, (batch, head, query, key[None, :]), visible) != 0
        block = (
            load_as(k, (batch, kv_head, key[:, None], d), wanted[:, None] & (d < dim), OPERAND),
            load_as(v, (batch, kv_head, key[:, None], e), wanted[:, None] & (e < width), OPERAND),
        )
        if bias is None:
            state = attend(state, asked, *block, visible, scale, None)
        else:
            added = load(bias, (batch, head, query, key[None, :]), visible & (query < queries))
            state = attend(state, asked, *block, visible, scale, added)
    peak, total, mixed = state
    store(out, (batch, head, query, e), normalized(mixed, total), (query < queries) & (e < width))
    if ((CAUSAL or window is not None) or (mask is not None or bias is not None)) and has_nan(
        mixed
    ):
        tl.debug_barrier()
        for left in range(0, width, SLICE):
            some = left + tl.arange(0, SLICE)[None, :]
            again = tl.zeros((ROWS, SLICE), tl.float32)
            for one in tl.range(first, tl.max(seen), num_stages=1):
                sees = (one < seen) & (query < queries)
                if window is not None:
                    sees &= one > before
                if key_mask is not None:
                    sees &= load(key_mask, (batch, one), True) != 0
                if mask is not None:
                    sees &= load(mask, (batch, head, query, one), sees) != 0
                its_k = load(k, (batch, kv_head, one, d), d < dim)
                its_v = load(v, (batch, kv_head, one, some), some < width)
                if bias is None:
                    again += contribution(asked, its_k, its_v, sees, peak, scale, None)
                else:
                    its_bias = load(bias, (batch, head, query, one), sees)
                    again += contribution(asked, its_k, its_v, sees, peak, scale, its_bias)
            inside = (query < queries) & (some < width)
            store(out, (batch, head, query, some), normalized(again, total), inside)


def tiling(
    plan: Plan, rows: int, value_dim: int, bias: Ref | None, extras: bool, *operands: Ref
) -> dict[str, Any]:
    """The constants of an attention kernel that has about `rows` queries to put in a tile.

    `extras` says that it has a window or a cap.
    """
    dim, operand = operands[0].shape[-1], operand_type(*operands)
    if (widest := max(dim, value_dim)) > MAX_DIM:
        raise UnsupportedError(
            f"{plan.op}: the cuda backend takes heads of up to {MAX_DIM}: {widest}"
        )
    padded = power_of_two(widest, 16)
    if operand == tl.float32:  # Each operand is split in two, so a tile takes four times the room.
        tall = rows > 16 and padded <= 64
        keys, stages = (16 if tall or padded > 128 else 32), 2
    else:
        tall = rows > 16
        keys, stages = (64 if padded <= (128 if plan.gpu.capability == 90 else 64) else 32), 3
    if extras:  # They need registers too.
        keys = min(keys, 32)
    if bias:  # Its tile needs registers too.
        keys = min(keys, 32 if padded <= 64 else 16)
    tile = {"ROWS": 64 if tall else 16, "KEYS": keys, "OPERAND": operand}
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
    if (
        mask is not None and max(tile["DIM"], tile["VALUE_DIM"]) > 64
    ):  # The mask's tile needs registers too.
        tile["KEYS"] = min(32, tile["KEYS"])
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


def rotation(
    plan: Plan,
    out: Ref,
    x: Ref,
    positions: Ref,
    theta: float,
    interleaved: bool,
    frequencies: Ref | None,
    rotary_dim: int | None = None,
) -> Rotation:
    """The features that are not turned are copied now."""
    if rotary_dim is not None:
        plan.copy(out[..., rotary_dim:], x[..., rotary_dim:])
        out, x = out[..., :rotary_dim], x[..., :rotary_dim]
    _, heads, dim = x.shape
    log_ratio = np.float64(-2 * math.log2(theta) / dim)
    return Rotation(
        out, x, positions, frequencies, log_ratio, varying(heads), dim // 2, Constant(interleaved)
    )


def rope(plan: Plan, out: Ref, **arguments: Any) -> None:
    turn = rotation(plan, out, **arguments)
    grid = out.shape[0], ceil_div(turn.pairs, 32)
    plan.launch(rotate, grid, rotation=turn, HEADS=32, PAIRS=32)


PLANNERS: dict[str, Any] = {"attention": attention, "rope": rope}
