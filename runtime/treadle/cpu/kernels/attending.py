"""The attention kernel, over the paged layout.

A query meets its keys in segments that start at fixed positions, and every sum runs in key
order, so its result does not depend on which queries share its tile.
"""

from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from treadle.cpu.kernels import cache as paged
from treadle.cpu.kernels.cache import BAD_PAGE, Heads, Pages, Paging, head_of
from treadle.cpu.kernels.strided import row_of
from treadle.cpu.plan import Own, Split, fault, mine, part
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Static,
    bits_as,
    exp,
    first_lanes,
    fma,
    gather,
    largest,
    load,
    load_at,
    load_row,
    load_tile,
    lowest_bit,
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
    true_lanes,
    where,
    zeros,
)
from treadle.ops.rows import LOWEST

MOST_ROWS = 6
COLUMNS = 4 if TARGET.registers == 32 else 2
SEGMENT_RUNS = 256 // LANES
STRIDE = 256 + LANES
SCORES = MOST_ROWS * STRIDE
HIDDEN = -0.0
"""The weight of a key that a query may not see. By its sign, even a NaN value is skipped."""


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


class Bias(NamedTuple):
    rows: Heads
    stride: int
    distances: int
    """If not 0, a row has this many entries, by how far back the key is."""


class Parts(NamedTuple):
    """Where threads share a query's keys, and each segment's result waits to be merged."""

    ways: int
    results: Any
    """For each row and segment: a peak, a mass, and from `LANES` on the weighted values."""
    segments: int
    size: int


@routine
def _add(scores: Pointer, count: int, terms: Pointer, stride: int) -> None:
    for i in range(0, count, LANES):
        term = gather(terms + i * stride, stride, count - i)
        # A bias of -inf hides its key, even where the score is NaN or inf.
        store(scores + i, where(term == -inf, term, load(scores + i) + term), count - i)


@routine
def _add_bias(scores: Pointer, keys: int, bias: Bias, row: Pointer, base: int, own: int) -> None:
    """To the scores of the keys from `base` on, for the query at position `own`."""
    if bias.distances == 0:
        _add(scores, keys, row + base * bias.stride, bias.stride)
    else:
        seen = minimum(keys, own + 1 - base)
        far = maximum(minimum(own + 1 - base - bias.distances, seen), 0)
        _add(scores, far, row + (bias.distances - 1) * bias.stride, 0)
        _add(scores + far, seen - far, row + (own - base - far) * bias.stride, -bias.stride)


@routine
def _merge(peak: Pointer, mass: Pointer, new_peak: float, new_mass: float) -> Any:
    """Take a segment into a running softmax, and return the shares of the old and the new."""
    highest = maximum(peak[0], new_peak)
    old, new = exp(peak[0] - highest), exp(new_peak - highest)
    peak[0], mass[0] = highest, fma(mass[0], old, new_mass * new)
    return old, new


@routine
def _finish(out: Pointer, results: Pointer, mass: float, dim: int) -> None:
    scale = 0.0 if mass == 0 else 1 / mass
    for i in range(0, dim, LANES):
        store(out + i, load(results + i) * scale, dim - i)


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
def _weigh(scores: Pointer, keys: int, visible: int, mask: Any, stride: int, bias: Any) -> Any:
    """Turn one row's scores into weights, and return their peak, their sum, and a count of
    leading keys among which none is hidden."""
    peaks, sums = splat(to("float32", LOWEST)), zeros("float32")
    for i in range(0, keys, LANES):
        seen = first_lanes(visible - i)
        if mask is not None:
            seen &= gather(mask + i * stride, stride, keys - i) != 0
        score = where(seen, load(scores + i), -inf)
        store(scores + i, score)
        peaks = maximum(peaks, score)
    peak = largest(peaks)
    shown = minimum(keys, visible)
    for i in range(0, keys, LANES):
        score = load(scores + i)
        if mask is not None or bias is not None:
            hidden = true_lanes(score == -inf)
            shown = minimum(shown, i + lowest_bit(hidden)) if hidden else shown
        weight = exp(score - peak)
        store(scores + i, where(score == -inf, HIDDEN, weight))
        sums += weight
    return peak, total(sums), shown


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
            hidden = bits_as("int32", weight) < 0
            sums = where(hidden, sums, fma(weight, load_row(value, tile.columns), sums))
            value += cache.dim
    return sums


@routine
def _kept(parts: Parts, item: int, segment: int) -> Any:
    return parts.results + (item * parts.segments + segment) * parts.size


def attend(
    chunk: int,
    split: Split,
    tile: Height,
    queries: Queries,
    cache: Pages,
    paging: Paging,
    mask: Any,
    bias: Any,
    source: Any,
    parts: Any,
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

    first_base, reach = 0, SEGMENT_RUNS * cache.width
    advance = reach
    if parts is not None:
        chunk, nth = divmod(chunk, parts.ways)
        first_base, advance = nth * reach, parts.ways * reach
    item, stop = chunk * split.each, minimum((chunk + 1) * split.each, split.items)
    while item < stop:
        # A tile is the next few rows of one sequence and one kv head.
        kv_head, first = divmod(item, queries.rows)
        sequence, rows, longest = paging.sequences[first // group], 0, 0
        while rows < minimum(tile.rows, minimum(stop - item, queries.rows - first)):
            token, member = divmod(first + rows, group)
            if rows > 0 and paging.sequences[token] != sequence:
                break
            position = paging.positions[token]
            problem = paged.token_fault(paging, sequence, position)
            if problem != 0:
                return problem
            ends[rows], peaks[rows], masses[rows] = position + 1 if sequence >= 0 else 0, LOWEST, 0
            longest = maximum(longest, ends[rows])
            q = head_of(queries.q, token, kv_head * group + member)
            for i in range(0, queries.padded_dim, LANES):
                store(scaled + (rows * stride + i), load(q + i, dim - i) * queries.scale)
                store(results + (rows * stride + i), 0.0)
            rows += 1
        item += rows

        for base in range(first_base, longest, advance):
            keys = minimum(reach, longest - base)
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

            shared = keys
            for row in range(rows):
                token, member = divmod(first + row, group)
                head, own = kv_head * group + member, scores + row * STRIDE
                if bias is not None:
                    _add_bias(own, keys, bias, head_of(bias.rows, token, head), base, ends[row] - 1)
                if mask is None:
                    peak, mass, shown = _weigh(own, keys, ends[row] - base, None, 0, bias)
                else:
                    allowed = head_of(mask.rows, token, head) + base * mask.stride
                    peak, mass, shown = _weigh(
                        own, keys, ends[row] - base, allowed, mask.stride, bias
                    )
                shared = minimum(shared, shown)
                old_shares[row], new_shares[row] = _merge(peaks + row, masses + row, peak, mass)

            for i in range(0, dim, tile.columns * LANES):
                values = cache.data + (cache.width * dim + i)
                sums = _gather_values(tile, scores, values, cache, offsets, keys, shared)
                sums *= spread(new_shares, tile.rows, 1)
                so_far = load_tile(results + i, tile.rows, tile.columns, stride)
                store_tile(results + i, fma(so_far, spread(old_shares, tile.rows, 1), sums), stride)

            if parts is not None:  # Put the segment aside, and start the next afresh.
                for row in range(rows):
                    kept = _kept(parts, item - rows + row, base // reach)
                    kept[0], kept[1], peaks[row], masses[row] = peaks[row], masses[row], LOWEST, 0
                    for i in range(0, dim, LANES):
                        store(kept + (LANES + i), load(results + (row * stride + i)))
                        store(results + (row * stride + i), 0.0)

        if parts is None:
            for row in range(rows):
                token, member = divmod(first + row, group)
                out = head_of(queries.out, token, kv_head * group + member)
                _finish(out, results + row * stride, masses[row], dim)
    return 0


def merge_segments(
    chunk: int, split: Split, queries: Queries, dim: int, reach: int, paging: Paging, parts: Parts
) -> None:
    """With the same arithmetic as when one thread takes a query's segments in turn."""
    results, state = mine(queries.work), stack("float32", 2)
    for item in part(split, chunk):
        kv_head, row = divmod(item, queries.rows)
        token, member = divmod(row, queries.group)
        last = paging.positions[token] if paging.sequences[token] >= 0 else -1
        state[0], state[1] = LOWEST, 0
        for i in range(0, dim, LANES):
            store(results + i, 0.0)
        for segment in range(minimum(last // reach + 1, parts.segments)):
            kept = _kept(parts, item, segment)
            old, new = _merge(state, state + 1, kept[0], kept[1])
            for i in range(0, dim, LANES):
                store(results + i, fma(load(results + i), old, load(kept + (LANES + i)) * new))
        out = head_of(queries.out, token, kv_head * queries.group + member)
        _finish(out, results, state[1], dim)
