"""Attention over the paged layout. Plain `attention` copies its keys and values into it.

A query meets its keys in segments that start at fixed positions, and every sum runs in key
order, so its result does not depend on which queries share its tile.
"""

from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from treadle.cpu.kernels import cache as paged
from treadle.cpu.kernels.cache import BAD_PAGE, Heads, Pages, Paging, head_of
from treadle.cpu.kernels.strided import Rows, row_of, with_adjacent_rows
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Own, Plan, Split, fault, mine, part
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    exp,
    first_lanes,
    fma,
    gather,
    largest,
    load,
    load_at,
    load_row,
    load_tile,
    maximum,
    minimum,
    routine,
    splat,
    spread,
    stack,
    store,
    store_tile,
    to,
    total,
    where,
    zeros,
)
from treadle.memory import aligned
from treadle.ops.rows import LOWEST
from treadle.planning import Ref
from treadle_interfaces import DataType

MOST_ROWS = 6
COLUMNS = 4 if TARGET.registers == 32 else 2
SEGMENT_RUNS = 256 // LANES
STRIDE = 256 + LANES
SCORES = MOST_ROWS * STRIDE
HIDDEN = -1.0
"""The weight of a key that a query may not see. Even NaN in its value then has no effect."""


@dataclass(frozen=True)
class Height(Static):
    rows: int
    columns: int
    """Registers of values at a time, which for small heads is fewer than of keys."""


class Queries(NamedTuple):
    """One row for each token and each head of a kv head's group."""

    q: Heads
    out: Heads
    rows: int
    group: int
    scale: float
    work: Own
    """For each row of a tile: the scaled query, then the weighted values so far."""
    padded_dim: int


class Mask(NamedTuple):
    rows: Heads
    stride: int


@routine
def _score(
    tile: Height,
    q: Pointer,
    stride: int,
    cache: Pages,
    offsets: Pointer,
    runs: int,
    scores: Pointer,
) -> None:
    for run in range(0, runs, COLUMNS):
        sums = zeros("float32", tile.rows, COLUMNS)
        for i in range(cache.dim):
            keys = load_at(cache.data + i * cache.width, offsets + run, COLUMNS)
            sums = fma(spread(q + i, tile.rows, stride), keys, sums)
        store_tile(scores + run * cache.width, sums, STRIDE, None, None, cache.width)


@routine
def _weigh(scores: Pointer, keys: int, visible: int, mask: Any, stride: int) -> Any:
    """Turn one row's scores into weights, and return their peak and sum."""
    peaks, sums = splat(to("float32", LOWEST)), zeros("float32")
    for i in range(0, keys, LANES):
        seen = first_lanes(visible - i)
        if mask is not None:
            seen &= gather(mask + i * stride, stride, keys - i) != 0
        score = where(seen, load(scores + i), -inf)
        store(scores + i, score)
        peaks = maximum(peaks, score)
    peak = largest(peaks)
    for i in range(0, keys, LANES):
        score = load(scores + i)
        weight = exp(score - peak)
        store(scores + i, where(score == -inf, HIDDEN, weight))
        sums += weight
    return peak, total(sums)


@routine
def _gather_values(
    tile: Height,
    weights: Pointer,
    values: Pointer,
    cache: Pages,
    offsets: Pointer,
    keys: int,
    shared: int,
) -> Any:
    """The weighted sum of some columns of the values. All rows see the first `shared` keys."""
    sums = zeros("float32", tile.rows, tile.columns)
    for run, start in enumerate(range(0, keys, cache.width)):
        value, end = values + offsets[run], minimum(start + cache.width, keys)
        middle = maximum(minimum(end, shared), start)
        for key in range(start, middle):
            sums = fma(
                spread(weights + key, tile.rows, STRIDE), load_row(value, tile.columns), sums
            )
            value += cache.dim
        for key in range(middle, end):
            weight = spread(weights + key, tile.rows, STRIDE)
            sums = where(weight < 0, sums, fma(weight, load_row(value, tile.columns), sums))
            value += cache.dim
    return sums


def attend(
    chunk: int,
    split: Split,
    tile: Height,
    queries: Queries,
    cache: Pages,
    paging: Paging,
    mask: Any,
    source: Any,
) -> int:
    """With a `source` of keys and values, each thread stages one segment at a time in `cache`."""
    scores, offsets = stack("float32", SCORES), stack("int64", SEGMENT_RUNS)
    ends, peaks, masses = (
        stack("int64", MOST_ROWS),
        stack("float32", MOST_ROWS),
        stack("float32", MOST_ROWS),
    )
    old_shares, new_shares = stack("float32", MOST_ROWS), stack("float32", MOST_ROWS)
    dim, group, stride = cache.dim, queries.group, 2 * queries.padded_dim
    scaled = mine(queries.work)
    results = scaled + queries.padded_dim

    item, stop = chunk * split.each, minimum((chunk + 1) * split.each, split.items)
    while item < stop:
        # A tile is the next few rows of one sequence and one kv head.
        kv_head, first = divmod(item, queries.rows)
        sequence, rows, longest, shortest = paging.sequences[first // group], 0, 0, paging.capacity
        while rows < minimum(tile.rows, minimum(stop - item, queries.rows - first)):
            token, member = divmod(first + rows, group)
            if rows > 0 and paging.sequences[token] != sequence:
                break
            position = paging.positions[token]
            problem = paged.token_fault(paging, sequence, position)
            if problem != 0:
                return problem
            ends[rows], peaks[rows], masses[rows] = position + 1 if sequence >= 0 else 0, LOWEST, 0
            longest, shortest = maximum(longest, ends[rows]), minimum(shortest, ends[rows])
            q = head_of(queries.q, token, kv_head * group + member)
            for i in range(0, queries.padded_dim, LANES):
                store(scaled + (rows * stride + i), load(q + i, dim - i) * queries.scale)
                store(results + (rows * stride + i), 0.0)
            rows += 1
        item += rows

        for base in range(0, longest, SEGMENT_RUNS * cache.width):
            keys = minimum(SEGMENT_RUNS * cache.width, longest - base)
            runs = (keys + cache.width - 1) // cache.width
            entry, within = divmod(base // cache.width, cache.runs)
            for run in range(runs):
                if source is None:
                    page = row_of(paging.table, sequence)[entry]
                    if not 0 <= page < cache.pages:
                        return fault(BAD_PAGE, page)
                    offsets[run] = paged.run_offset(cache, page, kv_head, within)
                    entry, within = (
                        (entry + 1, 0) if within + 1 == cache.runs else (entry, within + 1)
                    )
                else:
                    offsets[run] = (queries.work.member * SEGMENT_RUNS + run) * 2 * dim * LANES
                    start = base + run * LANES
                    paged.fill_run(
                        cache.data + offsets[run],
                        dim,
                        source[0],
                        source[1],
                        sequence,
                        kv_head,
                        start,
                    )
            for run in range(runs, minimum(runs + COLUMNS, SEGMENT_RUNS)):
                offsets[run] = offsets[0]
            _score(tile, scaled, stride, cache, offsets, runs, scores)

            for row in range(rows):
                if mask is None:
                    peak, mass = _weigh(scores + row * STRIDE, keys, ends[row] - base, None, 0)
                else:
                    token, member = divmod(first + row, group)
                    allowed = (
                        head_of(mask.rows, token, kv_head * group + member) + base * mask.stride
                    )
                    peak, mass = _weigh(
                        scores + row * STRIDE, keys, ends[row] - base, allowed, mask.stride
                    )
                highest = maximum(peaks[row], peak)
                old_shares[row], new_shares[row] = exp(peaks[row] - highest), exp(peak - highest)
                peaks[row], masses[row] = (
                    highest,
                    fma(masses[row], old_shares[row], mass * new_shares[row]),
                )

            shared = shortest - base if mask is None else 0
            for i in range(0, dim, tile.columns * LANES):
                values = cache.data + (cache.width * dim + i)
                sums = _gather_values(tile, scores, values, cache, offsets, keys, shared)
                sums *= spread(new_shares, tile.rows, 1)
                so_far = load_tile(results + i, tile.rows, tile.columns, stride)
                store_tile(results + i, fma(so_far, spread(old_shares, tile.rows, 1), sums), stride)

        for row in range(rows):
            token, member = divmod(first + row, group)
            out = head_of(queries.out, token, kv_head * group + member)
            scale = 0.0 if masses[row] == 0 else 1 / masses[row]
            for i in range(0, dim, LANES):
                store(out + i, load(results + (row * stride + i)) * scale, dim - i)
    return 0


def _plan_attention(
    plan: Plan,
    sides: tuple[Heads, Heads],
    shape: tuple[int, int],
    scale: float,
    cache: Pages,
    paging: Paging,
    mask: Mask | None = None,
    source: tuple[Heads, Heads] | None = None,
) -> None:
    """`sides` are the queries and the output, and `shape` is their tokens and heads."""
    tokens, group = shape[0], shape[1] // cache.heads
    columns = 2 if cache.dim <= 2 * LANES else COLUMNS
    rows, padded_dim = tokens * group, aligned(cache.dim, columns * LANES)
    # With no more tokens than sequences, only the heads of one token can share a tile.
    decoding = tokens <= paging.table_rows
    height = -(-group // -(-group // MOST_ROWS)) if decoding else MOST_ROWS
    items, unit = cache.heads * rows, group if decoding else height
    each = unit * plan.share(-(-items // unit), unit * (100 + 0.02 * cache.dim * paging.capacity))
    if source is not None:  # Each tile stages its keys anew, so keep a sequence's rows together.
        each = aligned(each, rows // paging.table_rows)
    chunks = -(-items // each)
    if source is not None:
        cache = cache._replace(
            data=_runs(plan, plan.threads * SEGMENT_RUNS, cache.dim, source[0].data)
        )
    work = plan.own_scratch(height * 2 * padded_dim)
    queries = Queries(*sides, rows, group, scale, work, padded_dim)
    args = Split(items, each), Height(height, columns), queries, cache, paging, mask, source
    plan.step(attend, chunks, *args, faults=paged.paging_faults("paged_attention", cache, paging))


@lowers("paged_attention")
def paged_attention(plan: Plan, out: Ref, q: Ref, cache: Ref, scale: float, **places: Ref) -> None:
    pages = paged.pages_of(cache, cache.layout)
    sides = paged.token_heads(plan, q), paged.token_heads(plan, out)
    paging = paged.paging_of(plan, pages, **places)
    _plan_attention(plan, sides, (q.shape[0], q.shape[1]), scale, pages, paging)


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
    plan: Plan, out: Ref, q: Ref, k: Ref, v: Ref, mask: Ref | None, causal: bool, scale: float
) -> None:
    batch, heads, length, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    tokens, runs = batch * length, -(-keys // LANES)
    table, sequences, positions = (
        plan.scratch((n,), DataType.INT64) for n in (batch, tokens, tokens)
    )
    paging = Paging(Rows(table, 1), batch, keys, sequences, positions)
    first, step = (keys - length, 1) if causal else (keys - 1, 0)
    plan.over(number_tokens, tokens, 4, paging, length, first, step)

    q_rows, k_rows, v_rows = (paged.batch_heads(with_adjacent_rows(plan, x)) for x in (q, k, v))
    cache, allowed = Pages(None, batch, kv_heads, dim, max(runs, 1), LANES), None
    # Few queries read each key about once, so a copy of them all would only cost memory traffic.
    few = length * heads // kv_heads <= 2 * MOST_ROWS
    if not few:
        cache = cache._replace(data=_runs(plan, batch * kv_heads * runs, dim, k))
        plan.over(paged.fill_runs, batch * kv_heads * runs, 8 * dim, cache, k_rows, v_rows)
    if mask is not None:
        mask = mask.broadcast((batch, heads, length, keys))
        allowed = Mask(paged.batch_heads(mask), mask.strides[3])
    sides, source = (q_rows, paged.batch_heads(out)), (k_rows, v_rows) if few else None
    _plan_attention(plan, sides, (tokens, heads), scale, cache, paging, allowed, source)
