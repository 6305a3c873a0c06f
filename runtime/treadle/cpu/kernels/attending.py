"""Flash attention over the paged layout.

A row is one query head of one token. A tile is a few rows that share a sequence and a kv head, so
they read each key once between them. A tile meets its keys one segment at a time:

    scores = cap(q @ k.T) + bias                     _score, cap, add_bias
    weights = exp(scores - max(scores))              _softmax_step
    output = output * old + (weights @ v) * new      _accumulate_values

where `old` and `new` bring the earlier segments and this one to a common maximum. At the end,
`normalize` divides the output by the sum of all weights.

Segments start at fixed positions and every sum runs in key order, so a row's result does not
depend on which rows share its tile, or on which threads take its segments. A window only skips
work: segments and runs that come before it, whose weights would all be zero.
"""

from typing import Any, NamedTuple

from treadle.cpu.kernels import cache as paged
from treadle.cpu.kernels.attention_tiles import (
    KEY_COLUMNS,
    MOST_ROWS,
    SCORES_STRIDE,
    SEGMENT_RUNS,
    TileShape,
    add_keys,
    add_visible_keys,
    as_operands,
    score_runs,
    store_query,
)
from treadle.cpu.kernels.cache import BAD_PAGE, Heads, Pages, Paging, head_of
from treadle.cpu.kernels.scores import (
    Bias,
    Mask,
    Segment,
    add_bias,
    apply_causal_mask,
    apply_mask,
    cap,
    exponentiate,
    first_hidden,
    hide,
    merge_softmax,
    normalize,
    reset_softmax,
)
from treadle.cpu.kernels.strided import row_of
from treadle.cpu.plan import Own, Split, fault, mine, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    fma,
    load,
    load_tile,
    maximum,
    minimum,
    routine,
    spread,
    stack,
    store,
    store_tile,
    zeros,
)

_RUN_OFFSETS = SEGMENT_RUNS + KEY_COLUMNS
_SCORES_SIZE = MOST_ROWS * SCORES_STRIDE

# The cells of one partial result.
PARTIAL_MAX, PARTIAL_SUM, PARTIAL_OUTPUT = 0, 1, LANES


class Queries(NamedTuple):
    q: Heads
    out: Heads
    rows: int
    """For each kv head: one for each token and each query head of its group."""
    group: int
    """Query heads for each kv head."""
    scale: float
    scratch: Own
    """For each row of a tile: its query, then its output so far, each `padded_dim` long."""
    padded_dim: int
    window: int
    """A row sees at most this many keys, of which the last is at its position."""
    keys: int
    """No row sees a key from here on, whatever its position."""
    softcap: float
    """0 for none."""


class Unpaged(NamedTuple):
    """Keys and values that are not in a cache. A thread lays out one segment of them at a time."""

    k: Heads
    v: Heads


class Partials(NamedTuple):
    """Where threads share a row's keys, each segment's result waits here to be merged."""

    threads: int
    """That share each tile."""
    data: Any
    segments: int
    """For each row."""
    size: int
    """Of one partial result."""


class _QueryTile(NamedTuple):
    kv_head: int
    sequence: int
    first_row: int
    rows: int


class _State(NamedTuple):
    """A thread's working memory. All but `run_offsets` have an entry for each row of its tile."""

    queries: Pointer
    outputs: Pointer
    stride: int
    """From row to row, in `queries` and `outputs`."""
    starts: Pointer
    lengths: Pointer
    """The first key in the row's window, and one past its last."""
    maxes: Pointer
    sums: Pointer
    """The largest score so far, and the sum of the weights, which are relative to it."""
    old_factors: Pointer
    new_factors: Pointer
    """What the output so far, and this segment's, are multiplied by as they are merged."""
    scores: Pointer
    weights: Pointer
    """Of this segment. The weights replace the scores, in the type that the product takes."""
    run_offsets: Pointer
    """Where each of this segment's runs starts in the cache."""


def attend(
    chunk: int,
    split: Split,
    shape: TileShape,
    queries: Queries,
    cache: Pages,
    paging: Paging,
    mask: Mask | None,
    bias: Bias | None,
    unpaged: Unpaged | None,
    partials: Partials | None,
) -> int:
    """The items are the rows of each kv head in turn."""
    scores = stack("float32", _SCORES_SIZE)
    state = _State(
        queries=mine(queries.scratch),
        outputs=mine(queries.scratch) + queries.padded_dim,
        stride=2 * queries.padded_dim,
        starts=stack("int64", MOST_ROWS),
        lengths=stack("int64", MOST_ROWS),
        maxes=stack("float32", MOST_ROWS),
        sums=stack("float32", MOST_ROWS),
        old_factors=stack("float32", MOST_ROWS),
        new_factors=stack("float32", MOST_ROWS),
        scores=scores,
        weights=as_operands(shape, scores),
        run_offsets=stack("int64", _RUN_OFFSETS),
    )
    segment_keys = SEGMENT_RUNS * cache.width
    start, step = 0, segment_keys
    if partials is not None:  # Several chunks have the same rows, and take their segments in turn.
        chunk, turn = divmod(chunk, partials.threads)
        start, step = turn * segment_keys, partials.threads * segment_keys

    item, end = chunk * split.each, minimum((chunk + 1) * split.each, split.items)
    while item < end:
        tile = _next_tile(queries, paging, item, minimum(shape.rows, end - item))
        problem, earliest, longest = _load_queries(state, shape, tile, queries, paging, cache.dim)
        if problem != 0:
            return problem
        for first_key in range(earliest - earliest % segment_keys + start, longest, step):
            segment = _segment_at(first_key, earliest, longest, cache)
            if unpaged is None:
                problem = _find_runs(state, tile, segment, cache, paging)
                if problem != 0:
                    return problem
            else:
                _lay_out_runs(state, tile, segment, cache, unpaged, queries.scratch.member)
            _score(state, shape, segment, cache, queries.scale)
            seen_by_all = _softmax_step(state, tile, segment, queries, mask, bias)
            _accumulate_values(state, shape, segment, cache, seen_by_all)
            if partials is not None:
                _set_aside(state, tile, partials, item, first_key // segment_keys, cache.value_dim)
        if partials is None:
            for row in range(tile.rows):
                token, head = _token_and_head(queries, tile.kv_head, tile.first_row + row)
                output = state.outputs + row * state.stride
                out = head_of(queries.out, token, head)
                normalize(out, output, state.sums[row], cache.value_dim)
        item += tile.rows
    return 0


def merge_partials(
    chunk: int,
    split: Split,
    queries: Queries,
    dim: int,
    segment_keys: int,
    paging: Paging,
    partials: Partials,
) -> None:
    """With the same arithmetic as when one thread takes a row's segments in turn."""
    output = mine(queries.scratch)
    row_max, row_sum = stack("float32", 1), stack("float32", 1)
    for item in part(split, chunk):
        kv_head, row = divmod(item, queries.rows)
        token, head = _token_and_head(queries, kv_head, row)
        start, length = _window_of(queries, paging.sequences[token], paging.positions[token])
        reset_softmax(row_max, row_sum, output, dim)
        end = minimum((length + segment_keys - 1) // segment_keys, partials.segments)
        for segment in range(start // segment_keys, end):
            partial = _partial(partials, item, segment)
            old, new = merge_softmax(row_max, row_sum, partial[PARTIAL_MAX], partial[PARTIAL_SUM])
            for i in range(0, dim, LANES):
                added = load(partial + (PARTIAL_OUTPUT + i)) * new
                store(output + i, fma(load(output + i), old, added))
        normalize(head_of(queries.out, token, head), output, row_sum[0], dim)


# Queries


@routine
def _token_and_head(queries: Queries, kv_head: int, row: int) -> tuple[int, int]:
    token, within_group = divmod(row, queries.group)
    return token, kv_head * queries.group + within_group


@routine
def _window_of(queries: Queries, sequence: int, position: int) -> tuple[int, int]:
    """The first key that a token sees, and one past the last. Padding sees none."""
    if sequence < 0:
        return 0, 0
    return maximum(position + 1 - queries.window, 0), minimum(position + 1, queries.keys)


@routine
def _next_tile(queries: Queries, paging: Paging, item: int, most_rows: int) -> _QueryTile:
    """The rows from `item` on, for as long as they have one kv head and one sequence.

    A gap between two windows also ends the tile, since the pages in the gap must not be read.
    """
    kv_head, first_row = divmod(item, queries.rows)
    sequence = paging.sequences[first_row // queries.group]
    most_rows = minimum(most_rows, queries.rows - first_row)
    rows = 1
    position = paging.positions[first_row // queries.group]
    while rows < most_rows:
        token = (first_row + rows) // queries.group
        previous, position = position, paging.positions[token]
        if paging.sequences[token] != sequence or abs(position - previous) > queries.window:
            break
        rows += 1
    return _QueryTile(kv_head, sequence, first_row, rows)


@routine
def _load_queries(
    state: _State, shape: TileShape, tile: _QueryTile, queries: Queries, paging: Paging, dim: int
) -> tuple[int, int, int]:
    """Start a tile. Returns a fault or 0, and the start and end of the keys that its rows see."""
    earliest, longest = queries.keys, 0
    for row in range(tile.rows):
        token, head = _token_and_head(queries, tile.kv_head, tile.first_row + row)
        position = paging.positions[token]
        problem = paged.token_fault(paging, tile.sequence, position)
        if problem != 0:
            return problem, 0, 0
        state.starts[row], state.lengths[row] = _window_of(queries, tile.sequence, position)
        earliest = minimum(earliest, state.starts[row])
        longest = maximum(longest, state.lengths[row])

        query, copy = head_of(queries.q, token, head), state.queries + row * state.stride
        for i in range(0, queries.padded_dim, LANES):
            store_query(shape, copy, i, load(query + i, dim - i), queries.scale)
        output = state.outputs + row * state.stride
        reset_softmax(state.maxes + row, state.sums + row, output, queries.padded_dim)
    return 0, earliest, longest


# Keys


@routine
def _segment_at(first_key: int, earliest: int, longest: int, cache: Pages) -> Segment:
    keys = minimum(SEGMENT_RUNS * cache.width, longest - first_key)
    first_run = (earliest - first_key) // cache.width if earliest > first_key else 0
    return Segment(first_key, keys, first_run, first_run * cache.width // LANES * LANES)


@routine
def _run_count(segment: Segment, cache: Pages) -> int:
    return (segment.keys + cache.width - 1) // cache.width


@routine
def _find_runs(
    state: _State, tile: _QueryTile, segment: Segment, cache: Pages, paging: Paging
) -> int:
    """Look a segment up in the block table. Returns a fault or 0."""
    pages = row_of(paging.table, tile.sequence)
    entry, run_in_page = divmod(segment.first_key // cache.width + segment.first_run, cache.runs)
    for run in range(segment.first_run, _run_count(segment, cache)):
        page = pages[entry]
        if not 0 <= page < cache.pages:
            return fault(BAD_PAGE, page)
        state.run_offsets[run] = paged.run_offset(cache, page, tile.kv_head, run_in_page)
        run_in_page += 1
        if run_in_page == cache.runs:
            entry, run_in_page = entry + 1, 0
    return 0


@routine
def _lay_out_runs(
    state: _State, tile: _QueryTile, segment: Segment, cache: Pages, unpaged: Unpaged, thread: int
) -> None:
    """Copy a segment into this thread's part of `cache`, which here is only scratch."""
    for run in range(segment.first_run, _run_count(segment, cache)):
        state.run_offsets[run] = (thread * SEGMENT_RUNS + run) * paged.run_size(cache)
        target, first = cache.data + state.run_offsets[run], segment.first_key + run * LANES
        paged.fill_run(target, cache, unpaged.k, unpaged.v, tile.sequence, tile.kv_head, first)


@routine
def _score(state: _State, shape: TileShape, segment: Segment, cache: Pages, scale: float) -> None:
    """`scores = q @ k.T * scale`."""
    runs = _run_count(segment, cache)
    # The last step may reach past the last run. Give it keys to read, whose scores go unused.
    for run in range(runs, runs + KEY_COLUMNS):
        state.run_offsets[run] = state.run_offsets[segment.first_run]
    for run in range(segment.first_run, runs, KEY_COLUMNS):
        offsets = state.run_offsets + run
        scores = score_runs(shape, state.queries, state.stride, cache, offsets, scale)
        store_tile(state.scores + run * cache.width, scores, SCORES_STRIDE, None, None, cache.width)


# The softmax


@routine
def _softmax_step(
    state: _State,
    tile: _QueryTile,
    segment: Segment,
    queries: Queries,
    mask: Mask | None,
    bias: Bias | None,
) -> tuple[int, int]:
    """Turn each row's scores into weights, and take them into its running softmax.

    Returns the start and end of a stretch of the segment's keys that no row has hidden.
    """
    seen_from, seen_until = 0, segment.keys
    for row in range(tile.rows):
        token, head = _token_and_head(queries, tile.kv_head, tile.first_row + row)
        scores = state.scores + row * SCORES_STRIDE
        causal_keys = state.lengths[row] - segment.first_key
        window_start = maximum(state.starts[row] - segment.first_key, 0)
        if queries.softcap != 0:
            cap(scores, segment, queries.softcap)
        if bias is not None:
            add_bias(scores, segment, causal_keys, bias, head_of(bias.rows, token, head))
        if mask is not None:
            apply_mask(scores, segment, mask, head_of(mask.rows, token, head))
        hide(scores, segment.start, minimum(window_start, segment.keys))
        segment_max = apply_causal_mask(scores, segment, causal_keys)
        seen_from, seen_until = maximum(seen_from, window_start), minimum(seen_until, causal_keys)
        if mask is not None or bias is not None:
            seen_until = first_hidden(scores, seen_from, seen_until)
        weights = state.weights + row * SCORES_STRIDE
        segment_sum = exponentiate(scores, weights, segment, segment_max)
        state.old_factors[row], state.new_factors[row] = merge_softmax(
            state.maxes + row, state.sums + row, segment_max, segment_sum
        )
    return seen_from, seen_until


# Values


@routine
def _accumulate_values(
    state: _State, shape: TileShape, segment: Segment, cache: Pages, seen_by_all: tuple[int, int]
) -> None:
    """`output = output * old + (weights @ v) * new`, a few registers of features at a time."""
    for feature in range(0, cache.value_dim, shape.value_columns * LANES):
        added = _weighted_values(state, shape, segment, cache, seen_by_all, feature)
        added *= spread(state.new_factors, shape.rows, 1)
        outputs = state.outputs + feature
        so_far = load_tile(outputs, shape.rows, shape.value_columns, state.stride)
        store_tile(
            outputs, fma(so_far, spread(state.old_factors, shape.rows, 1), added), state.stride
        )


@routine
def _weighted_values(
    state: _State,
    shape: TileShape,
    segment: Segment,
    cache: Pages,
    seen_by_all: tuple[int, int],
    feature: int,
) -> Any:
    """`weights @ v`, for the features from `feature` on."""
    values = cache.data + (cache.width * cache.dim + feature)  # A run's values follow its keys.
    sums = zeros("float32", shape.rows, shape.value_columns)
    # Most runs hold no hidden key, and need no test for one. They lie between the others.
    runs, (seen_from, seen_until) = _run_count(segment, cache), seen_by_all
    first_plain = minimum((seen_from + cache.width - 1) // cache.width, runs)
    end_plain = maximum(seen_until // cache.width, first_plain)
    if cache.width % shape.unit:  # Each run ends in half a pair.
        end_plain = first_plain
    for run in range(segment.first_run, first_plain):
        sums = _add_visible(sums, state, shape, segment, cache, values, run)
    for run in range(first_plain, end_plain):
        value, weights = values + state.run_offsets[run], state.weights + run * cache.width
        if cache.width == LANES:  # The usual case, unrolled.
            sums = add_keys(sums, shape, weights, value, cache.value_dim, LANES)
        else:
            for key in range(0, cache.width, shape.unit):
                first = value + key * cache.value_dim
                sums = add_keys(sums, shape, weights + key, first, cache.value_dim, shape.unit)
    for run in range(end_plain, runs):
        sums = _add_visible(sums, state, shape, segment, cache, values, run)
    return sums


@routine
def _add_visible(
    sums: Any,
    state: _State,
    shape: TileShape,
    segment: Segment,
    cache: Pages,
    values: Pointer,
    run: int,
) -> Any:
    """Add one run's weighted values, for the rows that see them."""
    value = values + state.run_offsets[run]
    end = minimum((run + 1) * cache.width, segment.keys)
    for key in range(run * cache.width, end, shape.unit):
        sums = add_visible_keys(sums, shape, state.weights + key, value, cache.value_dim, end - key)
        value += shape.unit * cache.value_dim
    return sums


# Results


@routine
def _partial(partials: Partials, item: int, segment: int) -> Any:
    return partials.data + (item * partials.segments + segment) * partials.size


@routine
def _set_aside(
    state: _State, tile: _QueryTile, partials: Partials, first_item: int, segment: int, dim: int
) -> None:
    """Keep a segment's results for `merge_partials`, and start the next afresh."""
    for row in range(tile.rows):
        partial = _partial(partials, first_item + row, segment)
        output = state.outputs + row * state.stride
        partial[PARTIAL_MAX], partial[PARTIAL_SUM] = state.maxes[row], state.sums[row]
        for i in range(0, dim, LANES):
            store(partial + (PARTIAL_OUTPUT + i), load(output + i))
        reset_softmax(state.maxes + row, state.sums + row, output, dim)
