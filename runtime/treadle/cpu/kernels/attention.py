"""`paged_attention`, and `attention`, which copies its keys and values into the paged layout."""

from math import gcd

from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.kernels import cache as paged
from treadle.cpu.kernels.attending import (
    PARTIAL_OUTPUT,
    Partials,
    Queries,
    Unpaged,
    attend,
    merge_partials,
)
from treadle.cpu.kernels.attention_tiles import (
    KEY_COLUMNS,
    MOST_ROWS,
    MOST_SEGMENT_KEYS,
    SEGMENT_RUNS,
    TileShape,
)
from treadle.cpu.kernels.cache import Heads, Pages, Paging
from treadle.cpu.kernels.scores import Bias, Mask
from treadle.cpu.kernels.strided import Rows, with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.kernels.tiling import pairs_up
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import LANES
from treadle.engine.planning import Ref
from treadle_interfaces import DataType


def _tile_shape(dim: int, group: int, decoding: bool, paired: bool) -> TileShape:
    value_columns = 2 if dim <= 2 * LANES else KEY_COLUMNS
    unit = 2 if paired else 1
    if not decoding:
        return TileShape(MOST_ROWS, value_columns, unit)
    # Only the heads of one token can share a tile, so divide them evenly among the fewest tiles.
    tiles_per_token = ceil_div(group, MOST_ROWS)
    return TileShape(ceil_div(group, tiles_per_token), value_columns, unit)


def _partials(
    plan: Plan, chunks: int, items: int, dim: int, segments: int, seen: int
) -> Partials | None:
    """Threads share a row's keys only where they cannot share the rows out evenly.

    A row's window holds about `seen` of its `segments`.
    """
    if seen < 4 or chunks % plan.threads == 0 or chunks > 3 * plan.threads:
        return None
    # The fewest threads for each chunk that give all threads the same number of turns.
    threads = min(seen, plan.threads // gcd(chunks, plan.threads))
    size = PARTIAL_OUTPUT + aligned(dim, LANES)
    return Partials(threads, plan.scratch((items, segments, size)), segments, size)


def _scratch_runs(plan: Plan, count: int, features: int, dtype: DataType) -> Ref:
    """Room for `count` runs in the paged layout, where a key and a value have these `features`."""
    return plan.scratch((count * features * LANES + paged.SLACK,), dtype)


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
    keys: int,
    window: int | None,
    softcap: float | None,
    bias: Bias | None,
    mask: Mask | None = None,
    unpaged: Unpaged | None = None,
) -> None:
    group = heads // cache.heads
    rows = tokens * group
    decoding = tokens <= paging.table_rows  # No more tokens than sequences.
    window = window or paging.capacity
    seen = min(window, keys)
    shape = _tile_shape(cache.value_dim, group, decoding, pairs_up(q.data, cache.data))

    # The items are the rows of each kv head. A chunk takes whole tiles, or whole tokens.
    items = cache.heads * rows
    together = group if decoding else shape.rows
    row_nanoseconds = 100 + 0.01 * (cache.dim + cache.value_dim) * seen
    chunk_rows = together * plan.share(ceil_div(items, together), together * row_nanoseconds)
    if unpaged is not None:  # Each tile lays out its keys anew, so keep a sequence's rows together.
        chunk_rows = aligned(chunk_rows, rows // paging.table_rows)
    chunks = ceil_div(items, chunk_rows)

    padded_dim = aligned(max(cache.dim, cache.value_dim), shape.value_columns * LANES)
    scratch = plan.own_scratch(shape.rows * 2 * padded_dim)
    queries = Queries(q, out, rows, group, scale, scratch, padded_dim, window, keys, softcap or 0.0)
    segment_keys = SEGMENT_RUNS * cache.width
    segments, seen_segments = ceil_div(keys, segment_keys), ceil_div(seen, segment_keys)
    partials = None
    if decoding:
        partials = _partials(plan, chunks, items, cache.value_dim, segments, seen_segments)

    args = Split(items, chunk_rows), shape, queries, cache, paging, mask, bias, unpaged, partials
    faults = paged.paging_faults("paged_attention", cache, paging)
    plan.step(attend, chunks * (partials.threads if partials else 1), *args, faults=faults)
    if partials:
        cost = 20 + seen_segments * (5 + 0.05 * cache.value_dim)
        merged = queries, cache.value_dim, segment_keys, paging, partials
        plan.over(merge_partials, items, cost, *merged)


@lowers("paged_attention")
def paged_attention(
    plan: Plan,
    out: Ref,
    q: Ref,
    cache: Ref,
    scale: float,
    distance_bias: Ref | None,
    window: int | None = None,
    softcap: float | None = None,
    **places: Ref,
) -> None:
    tokens, heads, _ = q.shape
    pages = paged.pages_of(cache, cache.layout)
    paging = paged.paging_of(plan, pages, **places)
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
        paging=paging,
        keys=paging.capacity,
        window=window,
        softcap=softcap,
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


def _paging_of_batch(plan: Plan, batch: int, length: int, keys: int, ahead: int | None) -> Paging:
    """A batch of `length` queries each, as sequences of one page.

    The queries are the last positions, and see `ahead` keys past their own, or all for None.
    Each is given the position of the last key that it would see, if the keys went on.
    """
    tokens = batch * length
    table = plan.scratch((batch,), DataType.INT64)
    sequences = plan.scratch((tokens,), DataType.INT64)
    positions = plan.scratch((tokens,), DataType.INT64)
    paging = Paging(Rows(table, 1), batch, keys + (ahead or 0), sequences, positions)
    first, step = (keys - 1, 0) if ahead is None else (keys - length + ahead, 1)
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
    window: int | None = None,
    softcap: float | None = None,
) -> None:
    batch, heads, length, dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    mask, bias = (x and x.broadcast((batch, heads, length, keys)) for x in (mask, bias))
    ahead = 0 if causal else None
    if window is not None:
        window = min(window, max(length, keys))
        # Keys before the first window are not even copied. Whole segments go, to keep the bits.
        unseen = max(keys - length - window + 1, 0) // MOST_SEGMENT_KEYS * MOST_SEGMENT_KEYS
        k, v, keys = k[:, :, unseen:], v[:, :, unseen:], keys - unseen
        mask, bias = (x and x[..., unseen:] for x in (mask, bias))
        ahead = 0 if causal else window - 1
        window += ahead
    paging = _paging_of_batch(plan, batch, length, keys, ahead)
    q_rows, k_rows, v_rows = (paged.batch_heads(with_adjacent_rows(plan, x)) for x in (q, k, v))

    # Few queries read each key about once, so a copy of them all would only cost memory traffic.
    few_queries = length * heads // kv_heads <= 2 * MOST_ROWS
    page_runs = ceil_div(keys, LANES)
    runs = plan.threads * SEGMENT_RUNS if few_queries else batch * kv_heads * page_runs
    data = _scratch_runs(plan, runs, dim + value_dim, k.dtype)
    cache = Pages(data, batch, kv_heads, dim, value_dim, runs=max(page_runs, 1), width=LANES)
    if not few_queries:
        plan.over(paged.fill_runs, runs, 4 * (dim + value_dim), cache, k_rows, v_rows)

    _plan_attention(
        plan,
        q_rows,
        paged.batch_heads(out),
        tokens=batch * length,
        heads=heads,
        scale=scale,
        cache=cache,
        paging=paging,
        keys=keys,
        window=window,
        softcap=softcap,
        bias=Bias(paged.batch_heads(bias), bias.strides[3], distances=0) if bias else None,
        mask=Mask(paged.batch_heads(mask), mask.strides[3]) if mask else None,
        unpaged=Unpaged(k_rows, v_rows) if few_queries else None,
    )
