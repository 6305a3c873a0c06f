"""`paged_attention`, and `attention`, which copies its keys and values into the paged layout."""

from math import gcd

from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.kernels import cache as paged
from treadle.cpu.kernels.attending import (
    KEY_COLUMNS,
    MOST_ROWS,
    PARTIAL_OUTPUT,
    SEGMENT_RUNS,
    Bias,
    Mask,
    Partials,
    Queries,
    TileShape,
    Unpaged,
    attend,
    merge_partials,
)
from treadle.cpu.kernels.cache import Heads, Pages, Paging
from treadle.cpu.kernels.strided import Rows, with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import LANES
from treadle.engine.planning import Ref
from treadle_interfaces import DataType


def _tile_shape(dim: int, group: int, decoding: bool) -> TileShape:
    value_columns = 2 if dim <= 2 * LANES else KEY_COLUMNS
    if not decoding:
        return TileShape(MOST_ROWS, value_columns)
    # Only the heads of one token can share a tile, so divide them evenly among the fewest tiles.
    tiles_per_token = ceil_div(group, MOST_ROWS)
    return TileShape(ceil_div(group, tiles_per_token), value_columns)


def _partials(plan: Plan, chunks: int, items: int, dim: int, segments: int) -> Partials | None:
    """Threads share a row's keys only where they cannot share the rows out evenly."""
    if segments < 4 or chunks % plan.threads == 0 or chunks > 3 * plan.threads:
        return None
    # The fewest threads for each chunk that give all threads the same number of turns.
    threads = min(segments, plan.threads // gcd(chunks, plan.threads))
    size = PARTIAL_OUTPUT + aligned(dim, LANES)
    return Partials(threads, plan.scratch((items, segments, size)), segments, size)


def _scratch_runs(plan: Plan, count: int, dim: int, dtype: DataType) -> Ref:
    """Room for `count` runs of keys and values in the paged layout."""
    return plan.scratch((count * 2 * dim * LANES + paged.SLACK,), dtype)


def _plan_attention(
    plan: Plan,
    q: Heads,
    out: Heads,
    *,
    tokens: int,
    heads: int,
    scale: float,
    cache: Pages,
    paging: Paging,
    bias: Bias | None,
    mask: Mask | None = None,
    unpaged: Unpaged | None = None,
) -> None:
    group = heads // cache.heads
    rows = tokens * group
    decoding = tokens <= paging.table_rows  # No more tokens than sequences.
    shape = _tile_shape(cache.dim, group, decoding)

    # The items are the rows of each kv head. A chunk takes whole tiles, or whole tokens.
    items = cache.heads * rows
    together = group if decoding else shape.rows
    row_nanoseconds = 100 + 0.02 * cache.dim * paging.capacity
    chunk_rows = together * plan.share(ceil_div(items, together), together * row_nanoseconds)
    if unpaged is not None:  # Each tile lays out its keys anew, so keep a sequence's rows together.
        chunk_rows = aligned(chunk_rows, rows // paging.table_rows)
    chunks = ceil_div(items, chunk_rows)

    padded_dim = aligned(cache.dim, shape.value_columns * LANES)
    scratch = plan.own_scratch(shape.rows * 2 * padded_dim)
    queries = Queries(q, out, rows, group, scale, scratch, padded_dim)
    segment_keys = SEGMENT_RUNS * cache.width
    segments = ceil_div(paging.capacity, segment_keys)
    partials = _partials(plan, chunks, items, cache.dim, segments) if decoding else None

    args = Split(items, chunk_rows), shape, queries, cache, paging, mask, bias, unpaged, partials
    faults = paged.paging_faults("paged_attention", cache, paging)
    plan.step(attend, chunks * (partials.threads if partials else 1), *args, faults=faults)
    if partials:
        cost = 20 + segments * (5 + 0.05 * cache.dim)
        plan.over(merge_partials, items, cost, queries, cache.dim, segment_keys, paging, partials)


@lowers("paged_attention")
def paged_attention(
    plan: Plan, out: Ref, q: Ref, cache: Ref, scale: float, distance_bias: Ref | None, **places: Ref
) -> None:
    tokens, heads, _ = q.shape
    pages = paged.pages_of(cache, cache.layout)
    bias = None
    if distance_bias is not None:
        head_stride, distance_stride = distance_bias.strides
        by_head = Heads(distance_bias, length=tokens, batch=0, token=0, head=head_stride)
        bias = Bias(by_head, distance_stride, distances=distance_bias.shape[1])
    _plan_attention(
        plan,
        paged.token_heads(plan, q),
        paged.token_heads(plan, out),
        tokens=tokens,
        heads=heads,
        scale=scale,
        cache=pages,
        paging=paged.paging_of(plan, pages, **places),
        bias=bias,
    )


def number_tokens(
    chunk: int, split: Split, paging: Paging, length: int, first: int, step: int
) -> None:
    """Give each entry of a batch its own page, and its tokens the positions from `first` on."""
    for token in part(split, chunk):
        entry, at = divmod(token, length)
        position = first + at * step
        paging.table.data[entry], paging.positions[token] = entry, position
        paging.sequences[token] = entry if position >= 0 else -1


def _paging_of_batch(plan: Plan, batch: int, length: int, keys: int, causal: bool) -> Paging:
    """A batch of `length` queries each, as sequences of one page."""
    tokens = batch * length
    table = plan.scratch((batch,), DataType.INT64)
    sequences = plan.scratch((tokens,), DataType.INT64)
    positions = plan.scratch((tokens,), DataType.INT64)
    paging = Paging(Rows(table, 1), batch, keys, sequences, positions)
    # Causal queries are the last positions. The others all stand at the last, and see every key.
    first, step = (keys - length, 1) if causal else (keys - 1, 0)
    plan.over(number_tokens, tokens, 4, paging, length, first, step)
    return paging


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
    paging = _paging_of_batch(plan, batch, length, keys, causal)
    q_rows, k_rows, v_rows = (paged.batch_heads(with_adjacent_rows(plan, x)) for x in (q, k, v))

    # Few queries read each key about once, so a copy of them all would only cost memory traffic.
    few_queries = length * heads // kv_heads <= 2 * MOST_ROWS
    page_runs = ceil_div(keys, LANES)
    runs = plan.threads * SEGMENT_RUNS if few_queries else batch * kv_heads * page_runs
    data = _scratch_runs(plan, runs, dim, k.dtype)
    cache = Pages(data, batch, kv_heads, dim, runs=max(page_runs, 1), width=LANES)
    if not few_queries:
        plan.over(paged.fill_runs, runs, 8 * dim, cache, k_rows, v_rows)

    mask, bias = (x and x.broadcast((batch, heads, length, keys)) for x in (mask, bias))
    _plan_attention(
        plan,
        q_rows,
        paged.batch_heads(out),
        tokens=batch * length,
        heads=heads,
        scale=scale,
        cache=cache,
        paging=paging,
        bias=Bias(paged.batch_heads(bias), bias.strides[3], distances=0) if bias else None,
        mask=Mask(paged.batch_heads(mask), mask.strides[3]) if mask else None,
        unpaged=Unpaged(k_rows, v_rows) if few_queries else None,
    )
