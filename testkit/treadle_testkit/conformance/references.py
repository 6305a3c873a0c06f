"""Each op's definition in float64, one row at a time. It shares no code with any backend."""

import cmath
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Pages(NamedTuple):
    """A cache's contents, each `[pages, page_size, kv_heads, dim]`."""

    keys: Array
    values: Array


def _rows(fn: Callable[[Array], Any], x: Array, axis: int = -1) -> Array:
    rows = np.moveaxis(x, axis, -1)
    result = np.empty(rows.shape)
    for at in np.ndindex(rows.shape[:-1]) if x.size else ():
        result[at] = fn(rows[at])
    return np.moveaxis(result, -1, axis)


def matmul(a: Array, b: Array, transpose_b: bool = False) -> Any:
    left, right = "...mk" if a.ndim > 1 else "k", "...nk" if transpose_b else "...kn"
    right = right if b.ndim > 1 else "k"
    return np.einsum(f"{left},{right}->...{'m' * (a.ndim > 1)}{'n' * (b.ndim > 1)}", a, b)


def linear(x: Array, weight: Array, bias: Array | None = None, precise: bool = False) -> Any:
    return np.einsum("...i,oi->...o", x, weight) + (0 if bias is None else bias)


def silu(x: Array) -> Any:
    return np.where(x == -np.inf, 0, x * (1 + np.tanh(x / 2)) / 2)


def gelu(x: Array, approximate: str = "none") -> Any:
    if approximate == "tanh":
        curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        curve = np.reshape([math.erf(value / math.sqrt(2)) for value in x.flat], x.shape)
    return np.where(x == -np.inf, 0, x * (1 + curve) / 2)


def _shares(row: Array) -> Any:
    row = row - max(row[np.isfinite(row)], default=0)  # A huge offset would swallow the log.
    whole = np.logaddexp.reduce(row)
    return np.zeros_like(row) if whole == -np.inf else np.exp(row - whole)


def softmax(x: Array, axis: int = -1) -> Array:
    return _rows(_shares, x, axis)


def layer_norm(x: Array, weight: Array, bias: Array | None = None, eps: float = 1e-5) -> Any:
    normal = _rows(lambda row: (row - row.mean()) / np.sqrt(row.var() + eps), x)
    return normal * weight + (0 if bias is None else bias)


def rms_norm(x: Array, weight: Array, eps: float = 1e-6) -> Any:
    return _rows(lambda row: row / np.sqrt(row @ row / len(row) + eps), x) * weight


def add_rms_norm(x: Array, residual: Array, weight: Array, eps: float = 1e-6) -> Any:
    return rms_norm(x + residual, weight, eps), x + residual


def total(x: Array, axis: int | None = None, keepdims: bool = False) -> Any:
    return np.sum(x if x.dtype.kind == "f" else x.astype(np.int64), axis, keepdims=keepdims)


def mean(x: Array, axis: int | None = None, keepdims: bool = False) -> Any:
    return total(x, axis, keepdims) / total(np.ones_like(x), axis, keepdims)


def _ranking(row: Array) -> list[int]:
    """Best first: NaN, then by value, then by index."""
    values = row.tolist()
    keys = [(0, 0) if value != value else (1, -value) for value in values]
    return sorted(range(len(values)), key=keys.__getitem__)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    order = _rows(_ranking, x)[..., :k].astype(np.int64)
    return np.take_along_axis(x, order, -1), order


def argmax(x: Array, axis: int = -1) -> Array:
    return top_k(np.moveaxis(x, axis, -1), 1)[1][..., 0]


def rope(
    x: Array,
    positions: Array,
    theta: float = 10000.0,
    interleaved: bool = False,
    frequencies: Array | None = None,
) -> Array:
    result, dim = np.empty(x.shape), x.shape[-1]
    for token, position in enumerate(positions.tolist()):
        for pair in range(dim // 2):
            i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + dim // 2)
            rate = theta ** (-2 * pair / dim) if frequencies is None else frequencies[pair]
            turned = (x[token, :, i] + 1j * x[token, :, j]) * cmath.exp(1j * position * rate)
            result[token, :, i], result[token, :, j] = turned.real, turned.imag
    return result


def _attend(query: Array, keys: Array, values: Array, scale: float | None, bias: Any) -> Any:
    visible = bias != -np.inf
    keys, values, bias = keys[visible], values[visible], bias[visible]
    return _shares(keys @ query * (len(query) ** -0.5 if scale is None else scale) + bias) @ values


def compare(a: Any, b: Any, relation: str) -> Any:
    less, equal, greater = np.less(a, b), np.equal(a, b), np.greater(a, b)
    if relation == "!=":
        return ~equal
    return less & ("<" in relation) | equal & ("=" in relation) | greater & (">" in relation)


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    bias: Array | None = None,
) -> Array:
    result, (_, heads, queries, _), (_, kv_heads, keys, _) = np.empty(q.shape), q.shape, k.shape
    allowed = np.broadcast_to(True if mask is None else mask, (*q.shape[:3], keys))
    added = np.broadcast_to(0 if bias is None else bias, allowed.shape)
    for batch, head, query in np.ndindex(q.shape[:3]):
        end = keys - queries + query + 1 if causal else keys
        seen = [key for key in range(end) if allowed[batch, head, query, key]]
        at = batch, head * kv_heads // heads
        row = batch, head, query
        result[row] = _attend(q[row], k[at][seen], v[at][seen], scale, added[row][seen])
    return result


def write_kv(
    cache: Pages, k: Array, v: Array, block_table: Array, sequences: Array, positions: Array
) -> Pages:
    result = Pages(cache.keys.copy(), cache.values.copy())
    for token, (row, position) in enumerate(zip(sequences, positions.tolist(), strict=True)):
        if row != -1:
            page, slot = divmod(position, cache.keys.shape[1])
            at = block_table[row, page], slot
            result.keys[at], result.values[at] = k[token], v[token]
    return result


def paged_attention(
    q: Array,
    cache: Pages,
    block_table: Array,
    sequences: Array,
    positions: Array,
    scale: float | None = None,
    distance_bias: Array | None = None,
) -> Array:
    bias = np.zeros((q.shape[1], 1)) if distance_bias is None else distance_bias
    result, (_, page_size, kv_heads, _) = np.zeros(q.shape), cache.keys.shape
    for token, head in np.ndindex(q.shape[:2]):
        if sequences[token] != -1:
            length = int(positions[token]) + 1
            pages = block_table[sequences[token], : math.ceil(length / page_size)]
            keys, values = (
                np.concatenate(part[pages])[:length, head * kv_heads // q.shape[1]]
                for part in cache
            )
            added = [bias[head, min(length - 1 - key, bias.shape[1] - 1)] for key in range(length)]
            result[token, head] = _attend(q[token, head], keys, values, scale, np.array(added))
    return result


def splitmix64(state: int, steps: int) -> int:
    """Output number `steps` of the generator of Steele, Lea and Flood."""
    z = (state + steps * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


def sample(
    logits: Array,
    seeds: Any,
    positions: Any,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    repetition_penalty: Any = 1.0,
    history: Array | None = None,
) -> Array:
    def draw(at: int) -> int:
        seed, position, row_temperature, k, p, penalty = (
            np.broadcast_to(each, len(logits))[at].item()
            for each in (seeds, positions, temperature, top_k, top_p, repetition_penalty)
        )
        row = logits[at].copy()
        for token in set(() if history is None else history[at].tolist()) - {-1}:
            row[token] *= 1 / penalty if row[token] > 0 else penalty
        kept = _ranking(row)[: k or len(row)]
        if row_temperature == 0 or not math.isfinite(row[kept[0]]):
            return kept[0]
        short_of_p = np.cumsum(_shares(row[kept] / row_temperature)) < p
        kept = sorted(kept[: short_of_p.sum() + 1])
        u = (splitmix64(splitmix64(seed, 1), position + 1) >> 11) / 2**53
        return kept[int(np.argmax(np.cumsum(_shares(row[kept] / row_temperature)) > u))]

    return np.array([draw(at) for at in range(len(logits))], np.int64)
