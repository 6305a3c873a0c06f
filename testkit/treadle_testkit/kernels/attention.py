"""The mock's kernels for rotary embeddings, attention and the paged cache."""

from typing import Any

import numpy as np

from treadle_testkit.arrays import Array, Kernels, check_range
from treadle_testkit.kernels.rows import softmax

_QUERY_BLOCK = 128


def rope(
    x: Array, positions: Array, theta: float, interleaved: bool, frequencies: Array | None
) -> Any:
    half = x.shape[-1] // 2
    rates = theta ** (-np.arange(half) / half) if frequencies is None else frequencies
    angles = positions.astype(np.float64)[:, None, None] * rates
    first, second = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
    result = np.empty_like(x)
    result[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    result[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    return result


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    causal: bool,
    scale: float,
    bias: Array | None = None,
) -> Any:
    (heads, queries), keys = q.shape[1:3], k.shape[2]
    k, v = (np.repeat(each, heads // each.shape[1], axis=1) for each in (k, v))
    allowed = np.broadcast_to(True if mask is None else mask, (*q.shape[:3], keys))
    added = np.broadcast_to(np.float32(0) if bias is None else bias, allowed.shape)
    last_seen = np.arange(queries)[:, None] + (keys - queries if causal else keys)
    result = np.empty(q.shape, np.float32)
    for start in range(0, queries, _QUERY_BLOCK):
        rows = slice(start, start + _QUERY_BLOCK)
        seen = allowed[:, :, rows] & (np.arange(keys) <= last_seen[rows])
        seen &= added[:, :, rows] != -np.inf
        scores = q[:, :, rows] @ k.mT * scale + added[:, :, rows]
        scores = np.where(seen, scores, -np.inf)
        result[:, :, rows] = mixed = (weights := softmax(scores)) @ v
        for at in map(tuple, np.argwhere(np.isnan(mixed).any(-1))):  # Hidden values do not count.
            shown = scores[at] != -np.inf
            result[:, :, rows][at] = weights[at][shown] @ v[at[:2]][shown]
    return result


def _tokens(op: str, cache: Array, table: Array, sequences: Array, positions: Array) -> Any:
    """The index, table row and position of each token that is not padding."""
    sequences = check_range(op, "sequence", sequences, -1, len(table))
    live = np.flatnonzero(sequences >= 0)
    positions = check_range(op, "position", positions[live], 0, table.shape[1] * cache.shape[2])
    return live, sequences[live], positions


def _slots(op: str, cache: Array, table: Array, rows: Any, positions: Array) -> tuple[Array, Array]:
    pages, page_size = cache.shape[1:3]
    found = check_range(op, "page", table[rows, positions // page_size], 0, pages)
    return found, positions % page_size


def write_kv(
    cache: Array, k: Array, v: Array, block_table: Array, sequences: Array, positions: Array
) -> tuple[()]:
    live, rows, positions = _tokens("write_kv", cache, block_table, sequences, positions)
    pages, slots = _slots("write_kv", cache, block_table, rows, positions)
    cache[:, pages, slots] = k[live], v[live]
    return ()


def paged_attention(
    q: Array,
    cache: Array,
    block_table: Array,
    sequences: Array,
    positions: Array,
    scale: float,
    distance_bias: Array | None,
) -> Any:
    op, result = "paged_attention", np.zeros(q.shape, np.float32)
    for token, row, last in zip(
        *_tokens(op, cache, block_table, sequences, positions), strict=True
    ):
        pages, slots = _slots(op, cache, block_table, row, np.arange(last + 1))
        k, v = cache[:, pages, slots].astype(np.float32).swapaxes(1, 2)[:, None]
        bias = distance_bias
        if bias is not None:
            bias = bias.take(np.arange(last, -1, -1), 1, mode="clip")[:, None]
        result[token] = attention(q[None, token, :, None], k, v, None, False, scale, bias)[0, :, 0]
    return result


KERNELS: Kernels = {
    "rope": rope,
    "attention": attention,
    "write_kv": write_kv,
    "paged_attention": paged_attention,
}
