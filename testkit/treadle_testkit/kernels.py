"""The mock's ops, in NumPy. Each takes its op's checked arguments, with floats as float32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.core import arrays
from treadle.ops import PUBLIC, choice
from treadle.ops.checks import out_of_range
from treadle.ops.elementwise import Elementwise
from treadle.ops.formulas import OPERATORS, Primitives, compute
from treadle_interfaces import DataType

Array: TypeAlias = NDArray[Any]

_QUERY_BLOCK = 128
_erfc = np.vectorize(math.erfc, otypes=[np.float32])
_PRIMITIVES: Primitives = {
    **OPERATORS,
    **{name: getattr(np, name) for name in ("where", "minimum", "maximum")},
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh")},
    "fma": lambda a, b, c: a * b + c,
    "normal_tail": lambda x: _erfc(x / math.sqrt(2)) / 2,
}


def _check_range(op: str, what: str, values: Array, low: int, end: int) -> Array:
    values = values.astype(np.int64)
    for value in values[(values < low) | (values >= end)][:1]:
        raise out_of_range(op, what, int(value), low, end)
    return values


def matmul(a: Array, b: Array, transpose_b: bool) -> Any:
    return a @ (b.mT if transpose_b else b)


def linear(x: Array, weight: Array, bias: Array | None, precise: bool) -> Any:
    return x @ weight.T + (0 if bias is None else bias)


def embedding(table: Array, ids: Array, dtype: DataType) -> Any:
    return table[_check_range("embedding", "id", ids, 0, len(table))]


def softmax(x: Array, axis: int = -1) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=np.finfo(x.dtype).min))
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1)


def total(x: Array, axis: int | None, keepdims: bool) -> Any:
    return x.sum(axis, np.float64 if x.dtype.kind == "f" else np.int64, keepdims=keepdims)


def mean(x: Array, axis: int | None, keepdims: bool) -> Any:
    return total(x, axis, keepdims) / (x.size if axis is None else x.shape[axis])


def rms_norm(x: Array, weight: Array, eps: float) -> Any:
    return x / np.sqrt(mean(np.square(x, dtype=np.float64), -1, True) + eps) * weight


def layer_norm(x: Array, weight: Array, bias: Array | None, eps: float) -> Any:
    return rms_norm(x - mean(x, -1, True), weight, eps) + (0 if bias is None else bias)


def add_rms_norm(x: Array, residual: Array, weight: Array, eps: float) -> Any:
    return rms_norm(x + residual, weight, eps), x + residual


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
    sequences = _check_range(op, "sequence", sequences, -1, len(table))
    live = np.flatnonzero(sequences >= 0)
    positions = _check_range(op, "position", positions[live], 0, table.shape[1] * cache.shape[2])
    return live, sequences[live], positions


def _slots(op: str, cache: Array, table: Array, rows: Any, positions: Array) -> tuple[Array, Array]:
    pages, page_size = cache.shape[1:3]
    found = _check_range(op, "page", table[rows, positions // page_size], 0, pages)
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


def top_k(x: Array, k: int) -> Any:
    order = np.lexsort((-x, ~np.isnan(x)))[..., :k]
    return np.take_along_axis(x, order, -1), order


def _mix(x: int) -> int:
    for shift, factor in choice.MIX_ROUNDS:
        x %= 2**64
        x = (x ^ x >> shift) * factor
    return x


def _draw(
    logits: Array,
    history: Array,
    seed: int,
    position: int,
    temperature: float,
    top_k: int,
    top_p: float,
    penalty: float,
) -> Any:
    logits = logits.astype(np.float64)
    repeated = logits[history]
    logits[history] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
    if not temperature or not np.isfinite(logits.max()):
        return logits.argmax()
    kept = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits - logits.max()) / temperature)
    if top_p < 1:
        shares = weights[kept].cumsum()
        kept = kept[: shares.searchsorted(top_p * shares[-1]) + 1]
    kept.sort()
    shares = weights[kept].cumsum()
    bits = _mix(_mix(seed + choice.GOLDEN) + choice.GOLDEN * (position + 1))
    return kept[shares.searchsorted((bits >> 11) / 2**53 * shares[-1], side="right")]


def sample(logits: Array, history: Array | None, **settings: Any) -> Any:
    rows, vocabulary = logits.shape
    per_row = {name: np.broadcast_to(value, rows).tolist() for name, value in settings.items()}
    for name, (_, holds) in choice.SETTINGS.items():
        for row, value in enumerate(per_row[name]):
            if not holds(value):
                raise choice.bad_setting(name, row)
    history = np.empty((rows, 0)) if history is None else history
    history = _check_range("sample", "history id", history, -1, vocabulary)
    draws = zip(logits, history, *per_row.values(), strict=True)
    return np.array([_draw(row, seen[seen >= 0], *rest) for row, seen, *rest in draws], np.int64)


KERNELS: dict[str, Callable[..., Any]] = {
    "copy": lambda x, dtype: arrays.convert(x, dtype),
    "full": lambda shape, value, dtype: value,
    "dequantize": lambda weight: weight,
    **{
        name: partial(compute, op.expression, _PRIMITIVES)
        for name, op in PUBLIC.items()
        if isinstance(op, Elementwise)
    },
    "sum": total,
    "max": lambda x, axis, keepdims: x.max(axis, keepdims=keepdims),
    "argmax": lambda x, axis: x.argmax(axis),
    "concat": lambda tensors, axis: np.concatenate(tensors, axis),
    "stack": lambda tensors, axis: np.stack(tensors, axis),
    "matmul": matmul,
    "linear": linear,
    "embedding": embedding,
    "softmax": softmax,
    "mean": mean,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "rope": rope,
    "attention": attention,
    "write_kv": write_kv,
    "paged_attention": paged_attention,
    "top_k": top_k,
    "sample": sample,
}
