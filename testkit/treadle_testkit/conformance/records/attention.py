"""The records of rotary embeddings, attention and the paged cache."""

import cmath
from math import inf, log, nan
from typing import Any

import numpy as np

from treadle_interfaces import (
    ComputeBackend,
    DataType,
    DTypeError,
    InvalidArgumentError,
    ShapeError,
)
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.record import (
    Known,
    OpRecord,
    f16,
    f32,
    float_ones,
    i32,
    int_zeros,
    shares,
    trues,
    weighted,
)
from treadle_testkit.conformance.samples import LONG, Arguments, Array, Draw, Pages


def rope(
    x: Array,
    positions: Array,
    theta: float = 10000.0,
    interleaved: bool = False,
    frequencies: Array | None = None,
    rotary_dim: int | None = None,
) -> Array:
    result, dim = x.copy(), rotary_dim or x.shape[-1]
    for token, position in enumerate(positions.tolist()):
        for pair in range(dim // 2):
            i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + dim // 2)
            rate = theta ** (-2 * pair / dim) if frequencies is None else frequencies[pair]
            turned = (x[token, :, i] + 1j * x[token, :, j]) * cmath.exp(1j * position * rate)
            result[token, :, i], result[token, :, j] = turned.real, turned.imag
    return result


def _attend(
    query: Array, keys: Array, values: Array, scale: float | None, bias: Any, softcap: float | None
) -> Any:
    visible = bias != -np.inf
    keys, values, bias = keys[visible], values[visible], bias[visible]
    scores = keys @ query * (len(query) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    return shares(scores + bias) @ values


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    bias: Array | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Array:
    (_, heads, queries, _), (_, kv_heads, keys, value_dim) = q.shape, v.shape
    result = np.empty((*q.shape[:3], value_dim))
    allowed = np.broadcast_to(True if mask is None else mask, (*q.shape[:3], keys))
    added = np.broadcast_to(0 if bias is None else bias, allowed.shape)
    for batch, head, query in np.ndindex(q.shape[:3]):
        end = keys - queries + query + 1 if causal else keys
        seen = [key for key in range(end) if allowed[batch, head, query, key]]
        seen = [key for key in seen if abs(keys - queries + query - key) < (window or inf)]
        at = batch, head * kv_heads // heads
        row = batch, head, query
        result[row] = _attend(q[row], k[at][seen], v[at][seen], scale, added[row][seen], softcap)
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
    window: int | None = None,
    softcap: float | None = None,
) -> Array:
    bias = np.zeros((q.shape[1], 1)) if distance_bias is None else distance_bias
    _, page_size, kv_heads, value_dim = cache.values.shape
    result = np.zeros((*q.shape[:2], value_dim))
    for token, head in np.ndindex(q.shape[:2]):
        if sequences[token] != -1:
            position, kv_head = int(positions[token]), head * kv_heads // q.shape[1]
            seen = np.array(
                [key for key in range(position + 1) if position - key < (window or inf)]
            )
            pages = block_table[sequences[token], seen // page_size]
            keys, values = (part[pages, seen % page_size, kv_head] for part in cache)
            added = bias[head, np.minimum(position - seen, bias.shape[1] - 1)]
            result[token, head] = _attend(q[token, head], keys, values, scale, added, softcap)
    return result


def draw_rope(draw: Draw) -> Arguments:
    tokens, dim = draw.count(), draw.pick(2, 6, 16, 34, 64)
    positions = draw.random.integers(draw.pick(100, 1 << 20), size=tokens)
    return {
        "x": draw.array((tokens, draw.pick(1, 3), dim)),
        "positions": draw.indices(positions),
        "theta": draw.pick(10000.0, 500000.0),
        "interleaved": draw.pick(False, True),
        "frequencies": draw.pick(None, None, draw.weight(dim // 2)),
    }


def draw_heads(draw: Draw) -> tuple[int, int, int]:
    heads, kv_heads = draw.pick((1, 1), (2, 2), (3, 1), (4, 2))
    return heads, kv_heads, draw.pick(3, 8, 16, 20, 64)


def draw_attention(draw: Draw) -> Arguments:
    (heads, kv_heads, dim), batch = draw_heads(draw), draw.pick(1, 1, 2)
    queries, keys = draw.pick(1, 2, 5, 17), draw.pick(*LONG)
    if draw.is_empty:
        queries, keys = draw.pick((0, keys), (queries, 0))
    mask = draw.array(draw.part_of((batch, heads, queries, keys)), dtype=DataType.BOOL)
    return {
        "q": draw.array((batch, heads, queries, dim)),
        "k": draw.array((batch, kv_heads, keys, dim)),
        "v": draw.array((batch, kv_heads, keys, dim)),
        "mask": draw.pick(mask, None),
        "causal": draw.pick(False, True),
        "scale": draw.pick(None, 0.1),
        "bias": draw.pick(None, draw.weight(*draw.part_of((batch, heads, queries, keys)))),
    }


def draw_paging(draw: Draw, kv_heads: int, dim: int) -> Arguments:
    rows, width, page_size = draw.pick(1, 2), draw.pick(1, 2, 3), draw.pick(1, 3, 4, 16)
    pages, tokens = rows * width + 1, min(draw.count(), width * page_size)
    sequences = draw.random.integers(rows, size=tokens)
    sequences[draw.random.random(tokens) < 0.15] = -1
    return {
        "cache": Pages(*(draw.weight(pages, page_size, kv_heads, dim) for _ in "kv")),
        "block_table": draw.indices(draw.random.permutation(pages)[1:].reshape(rows, width)),
        "sequences": draw.indices(sequences),
        "positions": draw.indices(draw.random.permutation(width * page_size)[:tokens]),
    }


def draw_write_kv(draw: Draw) -> Arguments:
    _, kv_heads, dim = draw_heads(draw)
    args = draw_paging(draw, kv_heads, dim)
    shape = len(args["positions"]), kv_heads, dim
    # Eighths, which every float type holds exactly, so that the cache's type loses nothing.
    k, v = (draw.random.integers(-24, 25, shape) / 8 for _ in "kv")
    return args | {"k": k.astype(draw.dtype.numpy), "v": v.astype(draw.dtype.numpy)}


def draw_paged_attention(draw: Draw) -> Arguments:
    heads, kv_heads, dim = draw_heads(draw)
    args = draw_paging(draw, kv_heads, dim)
    q = draw.array((len(args["positions"]), heads, dim))
    args |= {"q": q, "scale": draw.pick(None, 0.1)}
    return args | {"distance_bias": draw.pick(None, draw.weight(heads, draw.pick(1, 3, 40)))}


def _probe(pages: int, page_size: int, kv_heads: int, dim: int) -> list[Array]:
    """Paged attention's arguments for one query on each whole page, to which every slot counts."""
    q = (np.arange(pages * kv_heads * dim, dtype=np.float32) % 7 - 3) / 4  # Exact in any dtype.
    each = np.arange(pages, dtype=np.int32)
    return [q.reshape(pages, kv_heads, dim), each[:, None], each, np.full_like(each, page_size - 1)]


class _WriteRecord(OpRecord):
    """A cache's layout is the backend's own, so attention is the only way to see a write."""

    def run(self, backend: ComputeBackend, *args: Any, **keywords: Any) -> Any:
        super().run(backend, *args, **keywords)
        cache = keywords["cache"]
        q, *paging = place(backend, _probe(cache.pages, cache.page_size, cache.kv_heads, cache.dim))
        return backend.ops.paged_attention(q.to_dtype(keywords["k"].dtype), cache, *paging)


def _write_then_probe(cache: Pages, **args: Any) -> Array:
    q, table, sequences, positions = _probe(*cache.keys.shape)
    written = write_kv(cache, **args)
    return paged_attention(q, written, table, sequences, positions)


_CACHE = Pages(float_ones(2, 4, 2, 8), float_ones(2, 4, 2, 8))
_PAGING = int_zeros(1, 2), int_zeros(3), int_zeros(3)
_ROPE = {"x": f32([1, 2, 3, 4], 1, 1, 4), "positions": i32([1])}
_RAMP = {
    "q": 0 * float_ones(1, 1, 2, 1),
    "k": float_ones(1, 1, 5, 1),
    "v": f32(range(5), 1, 1, 5, 1),
}
_PAGED = {
    "q": 0 * float_ones(2, 1, 1),
    "cache": Pages(
        f32([1, nan, nan, nan, 1, 1], 3, 2, 1, 1), f32([9, nan, nan, nan, 1, 2], 3, 2, 1, 1)
    ),
    "block_table": i32([[2, 0, 1]]),
    "sequences": i32([0, 0]),
    "positions": i32([0, 2]),
}

RECORDS = (
    OpRecord(
        "rope",
        rope,
        draw_rope,
        [
            (ShapeError, [float_ones(2, 1, 3), int_zeros(2)]),
            (ShapeError, [float_ones(2, 1, 4), int_zeros(3)]),
            (DTypeError, [float_ones(2, 1, 4), float_ones(2)]),
            (InvalidArgumentError, [float_ones(2, 1, 4), int_zeros(2), 0.0]),
            (ShapeError, [float_ones(2, 1, 4), int_zeros(2), 1e4, False, float_ones(4)]),
        ],
        mixes=True,
        known=[
            Known("halves", _ROPE, [[[-1.9841, 1.9599, 2.4624, 4.0198]]], 1e-4),
            Known(
                "interleaved",
                _ROPE | {"interleaved": True},
                [[[-1.1426, 1.9221, 2.9599, 4.0298]]],
                1e-4,
            ),
            Known(
                "angles of 1e8 and 1e6",
                {"x": f16([[[1, 1, 0, 0]]]), "positions": i32([10**8])},
                [[[-0.363385, 0.936752, 0.931639, -0.349994]]],
                5e-4,
            ),
        ],
    ),
    OpRecord(
        "attention",
        attention,
        draw_attention,
        [
            (ShapeError, [float_ones(1, 3, 2, 4), float_ones(1, 2, 5, 4), float_ones(1, 2, 5, 4)]),
            (ShapeError, [float_ones(1, 2, 2, 4), float_ones(1, 2, 5, 4), float_ones(1, 2, 4, 4)]),
            (
                ShapeError,
                [
                    float_ones(1, 2, 2, 4),
                    float_ones(1, 2, 5, 4),
                    float_ones(1, 2, 5, 4),
                    trues(2, 4),
                ],
            ),
            (
                DTypeError,
                [
                    float_ones(1, 2, 2, 4),
                    float_ones(1, 2, 5, 4),
                    float_ones(1, 2, 5, 4),
                    float_ones(2, 5),
                ],
            ),
            (ShapeError, [*[float_ones(1, 2, 5, 4)] * 3, None, False, None, float_ones(3, 5, 5)]),
        ],
        tolerance=weighted,
        mixes=True,
        known=[
            Known("queries come last", _RAMP | {"causal": True}, [[[[1.5], [2]]]]),
            Known(
                "a row that sees nothing",
                _RAMP | {"mask": np.array([[False] * 5, [False] * 3 + [True] * 2])},
                [[[[0], [3.5]]]],
            ),
            Known(
                "grouped heads",
                {
                    "q": float_ones(1, 4, 1, 1),
                    "k": float_ones(1, 2, 1, 1),
                    "v": f32([5, 7], 1, 2, 1, 1),
                },
                [[[[5]], [[5]], [[7]], [[7]]]],
            ),
            Known(
                "a bias",
                _RAMP | {"bias": f32([[-inf, 0, -inf, -inf, log(3)], [-inf] * 5])},
                [[[[3.25], [0]]]],
            ),
            Known(
                "NaN under a bias of -inf",
                {
                    "q": float_ones(1, 1, 1, 1),
                    "k": f32([nan, 1], 1, 1, 2, 1),
                    "v": f32([nan, 3], 1, 1, 2, 1),
                }
                | {"bias": f32([-inf, 0])},
                [[[[3]]]],
            ),
            Known("the least bias", _RAMP | {"bias": f32([-3.4028234e38] * 5)}, [[[[2], [2]]]]),
            Known("a huge bias", _RAMP | {"bias": f32([0, 3e38, 0, 2.9e38, 0])}, [[[[1], [1]]]]),
            Known(
                "a score that overflows to -inf",
                {
                    "q": f32([1e30], 1, 1, 1, 1),
                    "k": f32([-1e30, 0], 1, 1, 2, 1),
                    "v": f32([5, 7], 1, 1, 2, 1),
                },
                [[[[7]]]],
            ),
        ],
    ),
    _WriteRecord(
        "write_kv",
        _write_then_probe,
        draw_write_kv,
        [
            (
                DTypeError,
                [float_ones(2, 4, 2, 8), float_ones(3, 2, 8), float_ones(3, 2, 8), *_PAGING],
            ),
            (ShapeError, [_CACHE, float_ones(3, 1, 8), float_ones(3, 1, 8), *_PAGING]),
            (ShapeError, [_CACHE, float_ones(2, 2, 8), float_ones(2, 2, 8), *_PAGING]),
        ],
        tolerance=weighted,
        mixes=True,
        known=[
            Known(
                "one slot, and padding",
                {
                    "cache": Pages(0 * float_ones(2, 2, 1, 1), 0 * float_ones(2, 2, 1, 1)),
                    "k": 0 * float_ones(2, 1, 1),
                    "v": f32([6, 8], 2, 1, 1),
                    "block_table": i32([[1, 0]]),
                    "sequences": i32([0, -1]),
                    "positions": i32([1, 2]),
                },
                [[[0]], [[3]]],
            )
        ],
    ),
    OpRecord(
        "paged_attention",
        paged_attention,
        draw_paged_attention,
        [
            (ShapeError, [float_ones(3, 3, 8), _CACHE, *_PAGING]),
            (ShapeError, [float_ones(3, 2, 4), _CACHE, *_PAGING]),
            (
                DTypeError,
                [float_ones(3, 2, 8), _CACHE, float_ones(1, 2), int_zeros(3), int_zeros(3)],
            ),
            (ShapeError, [float_ones(3, 2, 8), _CACHE, *_PAGING, None, float_ones(2, 0)]),
        ],
        tolerance=weighted,
        mixes=True,
        known=[
            Known(
                "the last bias serves all beyond",
                _PAGED | {"distance_bias": f32([[log(2), 0]])},
                [[[1]], [[5.25]]],
            ),
            Known("NaN past the length", _PAGED, [[[1]], [[4]]]),
            Known(
                "unreached table entries",
                _PAGED | {"block_table": i32([[2, 0, -7]])},
                [[[1]], [[4]]],
            ),
            Known(
                "padding",
                _PAGED | {"sequences": i32([-1, 0]), "positions": i32([999, 1])},
                [[[0]], [[1.5]]],
            ),
        ],
    ),
)
