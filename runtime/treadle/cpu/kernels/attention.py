"""`paged_attention`, and `attention`, which copies its keys and values into the paged layout."""

from math import gcd

from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.kernels import cache as paged
from treadle.cpu.kernels.attending import (
    COLUMNS,
    MOST_ROWS,
    SEGMENT_RUNS,
    Bias,
    Height,
    Mask,
    Parts,
    Queries,
    attend,
    merge_segments,
)
from treadle.cpu.kernels.cache import Heads, Pages, Paging
from treadle.cpu.kernels.strided import Rows, with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import LANES
from treadle.engine.planning import Ref
from treadle_interfaces import DataType


def _parts(plan: Plan, chunks: int, items: int, dim: int, segments: int) -> Parts | None:
    """Threads share a query's keys only where they cannot share the queries out evenly."""
    if segments < 4 or chunks % plan.threads == 0 or chunks > 3 * plan.threads:
        return None
    size = LANES + aligned(dim, LANES)
    ways = min(segments, plan.threads // gcd(chunks, plan.threads))
    return Parts(ways, plan.scratch((items, segments, size)), segments, size)


def _plan_attention(
    plan: Plan,
    sides: tuple[Heads, Heads],
    shape: tuple[int, int],
    scale: float,
    cache: Pages,
    paging: Paging,
    bias: Bias | None,
    mask: Mask | None = None,
    source: tuple[Heads, Heads] | None = None,
) -> None:
    """`sides` are the queries and the output, and `shape` is their tokens and heads."""
    tokens, group = shape[0], shape[1] // cache.heads
    columns = 2 if cache.dim <= 2 * LANES else COLUMNS
    rows, padded_dim = tokens * group, aligned(cache.dim, columns * LANES)
    # With no more tokens than sequences, only the heads of one token can share a tile.
    decoding = tokens <= paging.table_rows
    height = ceil_div(group, ceil_div(group, MOST_ROWS)) if decoding else MOST_ROWS
    items, unit = cache.heads * rows, group if decoding else height
    each = unit * plan.share(
        ceil_div(items, unit), unit * (100 + 0.02 * cache.dim * paging.capacity)
    )
    if source is not None:  # Each tile stages its keys anew, so keep a sequence's rows together.
        each = aligned(each, rows // paging.table_rows)
    chunks = ceil_div(items, each)
    if source is not None:
        cache = cache._replace(
            data=_runs(plan, plan.threads * SEGMENT_RUNS, cache.dim, source[0].data)
        )
    work = plan.own_scratch(height * 2 * padded_dim)
    queries = Queries(*sides, rows, group, scale, work, padded_dim)
    reach, faults = (
        SEGMENT_RUNS * cache.width,
        paged.paging_faults("paged_attention", cache, paging),
    )
    segments = ceil_div(paging.capacity, reach)
    parts = _parts(plan, chunks, items, cache.dim, segments) if decoding else None
    args = Split(items, each), Height(height, columns), queries, cache, paging, mask, bias, source
    plan.step(attend, chunks * (parts.ways if parts else 1), *args, parts, faults=faults)
    if parts:
        cost = 20 + segments * (5 + 0.05 * cache.dim)
        plan.over(merge_segments, items, cost, queries, cache.dim, reach, paging, parts)


@lowers("paged_attention")
def paged_attention(
    plan: Plan, out: Ref, q: Ref, cache: Ref, scale: float, distance_bias: Ref | None, **places: Ref
) -> None:
    pages = paged.pages_of(cache, cache.layout)
    sides = paged.token_heads(plan, q), paged.token_heads(plan, out)
    paging = paged.paging_of(plan, pages, **places)
    bias = None
    if distance_bias is not None:
        by_head = Heads(distance_bias, q.shape[0], 0, 0, distance_bias.strides[0])
        bias = Bias(by_head, distance_bias.strides[1], distance_bias.shape[1])
    _plan_attention(plan, sides, (q.shape[0], q.shape[1]), scale, pages, paging, bias)


def number_tokens(
    chunk: int, split: Split, paging: Paging, length: int, first: int, step: int
) -> None:
    """Give each entry of a batch its own page, and its tokens the positions from `first` on."""
    for token in part(split, chunk):
        entry, at = divmod(token, length)
        position = first + at * step
        paging.table.data[entry], paging.positions[token] = entry, position
        paging.sequences[token] = entry if position >= 0 else -1


def _runs(plan: Plan, count: int, dim: int, like: Ref) -> Ref:
    return plan.scratch((count * 2 * dim * LANES + paged.SLACK,), like.dtype)


@lowers("attention")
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
) -> None:
    batch, heads, length, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    tokens, runs = batch * length, ceil_div(keys, LANES)
    table, sequences, positions = (
        plan.scratch((n,), DataType.INT64) for n in (batch, tokens, tokens)
    )
    paging = Paging(Rows(table, 1), batch, keys, sequences, positions)
    first, step = (keys - length, 1) if causal else (keys - 1, 0)
    plan.over(number_tokens, tokens, 4, paging, length, first, step)

    q_rows, k_rows, v_rows = (paged.batch_heads(with_adjacent_rows(plan, x)) for x in (q, k, v))
    cache = Pages(None, batch, kv_heads, dim, max(runs, 1), LANES)
    # Few queries read each key about once, so a copy of them all would only cost memory traffic.
    few = length * heads // kv_heads <= 2 * MOST_ROWS
    if not few:
        cache = cache._replace(data=_runs(plan, batch * kv_heads * runs, dim, k))
        plan.over(paged.fill_runs, batch * kv_heads * runs, 8 * dim, cache, k_rows, v_rows)
    mask, bias = (x and x.broadcast((batch, heads, length, keys)) for x in (mask, bias))
    allowed = Mask(paged.batch_heads(mask), mask.strides[3]) if mask else None
    added = Bias(paged.batch_heads(bias), bias.strides[3], 0) if bias else None
    sides, source = (q_rows, paged.batch_heads(out)), (k_rows, v_rows) if few else None
    _plan_attention(plan, sides, (tokens, heads), scale, cache, paging, added, allowed, source)
