"""The mock's kernels for rotary embeddings, attention and the paged cache."""

from typing import Any, TypeAlias

import numpy as np

from treadle_testkit.arrays import Array, Kernels, check_range
from treadle_testkit.kernels.rows import softmax

_QUERY_BLOCK = 128

Cache: TypeAlias = tuple[Array, Array]
"""The keys and the values, each `[pages, page_size, kv_heads, width]`."""


def rope(
    x: Array,
    positions: Array,
    theta: float,
    interleaved: bool,
    frequencies: Array | None,
    rotary_dim: int | None = None,
) -> Any:
    x, rest = np.split(x, [rotary_dim or x.shape[-1]], axis=-1)
    half = x.shape[-1] // 2
    rates = theta ** (-np.arange(half) / half) if frequencies is None else frequencies
    angles = positions.astype(np.float64)[:, None, None] * rates
    first, second = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
    result = np.empty_like(x)
    result[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    result[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    return np.concatenate([result, rest], axis=-1)


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    causal: bool,
    scale: float,
    bias: Array | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Any:
    (heads, queries), keys = q.shape[1:3], k.shape[2]
    k, v = (np.repeat(each, heads // each.shape[1], axis=1) for each in (k, v))
    allowed = np.broadcast_to(True if mask is None else mask, (*q.shape[:3], keys))
    added = np.broadcast_to(np.float32(0) if bias is None else bias, allowed.shape)
    positions, reach = np.arange(keys - queries, keys)[:, None], window or keys + queries
    result = np.empty((*q.shape[:3], v.shape[3]), np.float32)
    for start in range(0, queries, _QUERY_BLOCK):
        rows = slice(start, start + _QUERY_BLOCK)
        back = positions[rows] - np.arange(keys)
        seen = allowed[:, :, rows] & (back < reach) & (back >= 0 if causal else -back < reach)
        seen &= added[:, :, rows] != -np.inf
        scores = q[:, :, rows] @ k.mT * scale
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        scores = np.where(seen, scores + added[:, :, rows], -np.inf)
        result[:, :, rows] = mixed = (weights := softmax(scores)) @ v
        for at in map(tuple, np.argwhere(np.isnan(mixed).any(-1))):  # Hidden values do not count.
            shown = scores[at] != -np.inf
            result[:, :, rows][at] = weights[at][shown] @ v[at[:2]][shown]
    return result


def _tokens(op: str, cache: Cache, table: Array, sequences: Array, positions: Array) -> Any:
    """The index, table row and position of each token that is not padding."""
    sequences = check_range(op, "sequence", sequences, -1, len(table))
    live = np.flatnonzero(sequences >= 0)
    positions = check_range(op, "position", positions[live], 0, table.shape[1] * cache[0].shape[1])
    return live, sequences[live], positions


def _slots(op: str, cache: Cache, table: Array, rows: Any, positions: Array) -> tuple[Array, Array]:
    pages, page_size = cache[0].shape[:2]
    found = check_range(op, "page", table[rows, positions // page_size], 0, pages)
    return found, positions % page_size


def write_kv(
    cache: Cache, k: Array, v: Array, block_table: Array, sequences: Array, positions: Array
) -> tuple[()]:
    live, rows, positions = _tokens("write_kv", cache, block_table, sequences, positions)
    pages, slots = _slots("write_kv", cache, block_table, rows, positions)
    keys, values = cache
    keys[pages, slots], values[pages, slots] = k[live], v[live]
    return ()


def paged_attention(
    q: Array,
    cache: Cache,
    block_table: Array,
    sequences: Array,
    positions: Array,
    scale: float,
    distance_bias: Array | None,
    window: int | None = None,
    softcap: float | None = None,
) -> Any:
    op, result = "paged_attention", np.zeros((*q.shape[:2], cache[1].shape[3]), np.float32)
    for token, row, last in zip(
        *_tokens(op, cache, block_table, sequences, positions), strict=True
    ):
        seen = np.arange(max(last + 1 - window, 0) if window else 0, last + 1)
        pages, slots = _slots(op, cache, block_table, row, seen)
        k, v = (part[pages, slots].astype(np.float32).swapaxes(0, 1)[None] for part in cache)
        bias = distance_bias
        if bias is not None:
            bias = bias.take(last - seen, 1, mode="clip")[:, None]
        query = q[None, token, :, None]
        result[token] = attention(query, k, v, None, False, scale, bias, None, softcap)[0, :, 0]
    return result


KERNELS: Kernels = {
    "rope": rope,
    "attention": attention,
    "write_kv": write_kv,
    "paged_attention": paged_attention,
}
