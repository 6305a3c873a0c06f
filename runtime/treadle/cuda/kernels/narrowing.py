# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code=assignment
"""Cuts a large vocabulary's keys down to a short list, with a program for each part of each row.

1. `survey_parts` finds a few peaks in each part. The best of all is the softmax's top.
2. `weigh_parts` sums each part's softmax, and counts the keys that the filters might keep.
3. `gather_parts` lists those keys in order. A row with no filter lists only the part in which its
   draw falls.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.core.sizes import aligned, ceil_div
from treadle.cuda.kernels.access import load, share, store
from treadle.cuda.kernels.keys import (
    TILE,
    Settings,
    column_peaks,
    cutoff,
    is_drawn,
    read_keys,
    relative_floor,
    uniform,
    value_of,
    weigh,
)
from treadle.cuda.kernels.rows import own_part, row_max, row_sum
from treadle.cuda.plan import Plan, View, varying
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

SHORTEST = 4 * TILE
"""A shorter row is left whole."""
_FEWEST_PARTS = 8
_MOST_PARTS = tl.constexpr(64)
_PEAKS = tl.constexpr(TILE // _MOST_PARTS.value)
"""For each part, so that those of a row fit in one tile."""


class Parts(NamedTuple):
    """What passes between the kernels. All but `peaks` are `[rows, _MOST_PARTS]`."""

    peaks: Any
    floors: Any
    counts: Any
    """Of the keys at or above the floor."""
    masses: Any
    """Of all the part's keys, in float64."""


class Listed(NamedTuple):
    """For each row, what the draw needs to know beside its list."""

    count: Any
    best: Any
    total: Any
    """The mass of the whole vocabulary, in float64."""
    skipped: Any
    """For a row with no filter, the mass of the parts before its list."""


@triton.jit
def _own_keys(keys, length, span):
    """This program's row and part, and that part's keys and their count."""
    part, first, end = own_part(length, span)
    count = end - first + tl.zeros((1, 1), length.dtype)
    return share(1)[:, None], part, View(keys.data + first, keys.strides), count


@triton.jit
def _all_peaks(row):
    """How many a row has."""
    return tl.num_programs(1) * _PEAKS + tl.zeros(row.shape, tl.int32)


@triton.jit
def _best(parts, row, BLOCK: tl.constexpr):
    return row_max(read_keys(parts.peaks, row, _all_peaks(row), 0, BLOCK))


@triton.jit
def _setting(view, row):
    return tl.broadcast_to(load(view, (row,), True), row.shape)


@triton.jit
def _filters(settings, row, length):
    """top_k, which is 0 if it keeps all, top_p and min_p."""
    k = _setting(settings.top_k, row).to(tl.int64)
    k = tl.where((k > 0) & (k < length), k, 0)
    return k, _setting(settings.top_p, row), _setting(settings.min_p, row)


@triton.jit
def survey_parts(parts, keys, length, span, BLOCK: tl.constexpr):
    row, part, own, count = _own_keys(keys, length, span)
    columns = column_peaks(own, row, count, BLOCK).reshape(BLOCK // _PEAKS, _PEAKS)
    place = part * _PEAKS + tl.arange(0, _PEAKS)[None, :]
    store(parts.peaks, (row, place), tl.max(columns, 0, keep_dims=True), True)


@triton.jit
def weigh_parts(parts, keys, settings, length, span, BLOCK: tl.constexpr):
    row, part, own, count = _own_keys(keys, length, span)
    best = tl.maximum(_best(parts, row, BLOCK), 0)
    softmax = value_of(best), _setting(settings.temperature, row)
    count = tl.where(is_drawn(softmax), count, 0)
    k, p, min_p = _filters(settings, row, length)
    # The top weighs 1, so keys that each weigh less than this hold, together, under a quarter of
    # what top-p must drop. The draw applies the exact filters, so min-p has a margin too.
    slight = tl.where(p < 1, 0.25 * (1 - p) / length, 0.5 * min_p)
    floor = tl.where(slight > 0, relative_floor(slight, softmax, best), 0)
    if tl.max(tl.where(k > 0, count, 0)) > 0:
        # The k-th best of the peaks is no higher than the k-th best of all.
        floor = cutoff(parts.peaks, row, _all_peaks(row), k, None, length, BLOCK)
    masses, counts = tl.zeros((1, BLOCK), tl.float64), tl.zeros((1, BLOCK), tl.int32)
    for start in range(0, tl.max(count), BLOCK):
        key = read_keys(own, row, count, start, BLOCK)
        masses += weigh(key, 0, softmax)
        counts += weigh(key, floor, None)
    place = row * _MOST_PARTS + part
    tl.store(parts.floors + place, floor)
    tl.store(parts.counts + place, row_sum(counts))
    tl.store(parts.masses + place, row_sum(masses))


@triton.jit
def gather_parts(lists, listed, parts, keys, settings, length, span, BLOCK: tl.constexpr):
    row, part, own, count = _own_keys(keys, length, span)
    each = tl.arange(0, _MOST_PARTS)[None, :]
    places, exists = row * _MOST_PARTS + each, each < tl.num_programs(1)
    counts = tl.load(parts.counts + places, exists, other=0)
    masses = tl.load(parts.masses + places, exists, other=0)
    total = row_sum(masses)

    goal = uniform(_setting(settings.seeds, row), _setting(settings.positions, row)) * total
    passed = (tl.cumsum(masses, 1) > goal) & (masses > 0)
    drawn_part = tl.min(tl.where(passed, each, _MOST_PARTS), 1, keep_dims=True)
    k, p, min_p = _filters(settings, row, length)
    is_filtered = (k > 0) | (p < 1) | (min_p > 0)
    counts = tl.where(is_filtered | (each == drawn_part), counts, 0)
    if part == 0:
        skipped = row_sum(tl.where(~is_filtered & (each < drawn_part), masses, 0))
        tl.store(listed.count + row, row_sum(counts))
        tl.store(listed.best + row, _best(parts, row, BLOCK))
        tl.store(listed.total + row, total)
        tl.store(listed.skipped + row, skipped)

    floor = tl.load(parts.floors + row * _MOST_PARTS + part)
    count = tl.where(row_sum(tl.where(each == part, counts, 0)) > 0, count, 0)
    filled = row_sum(tl.where(each < part, counts, 0))
    for start in range(0, tl.max(count), BLOCK):
        key = read_keys(own, row, count, start, BLOCK)
        stays = weigh(key, floor, None)
        store(lists, (row, filled + tl.cumsum(stays, 1) - 1), key, stays > 0)
        filled += row_sum(stays)


def narrowed(plan: Plan, keys: Ref, settings: Settings) -> tuple[Ref, Listed]:
    """Plan each row's short list."""
    rows, length = keys.shape
    wanted = max(_FEWEST_PARTS, plan.splits(rows, _MOST_PARTS.value))
    span = aligned(ceil_div(length, wanted), TILE)

    def array(dtype: str, per_row: int = 1) -> Any:
        return plan.scratch((rows, per_row), DataType.INT64).address(dtype)

    per_part = (array(dtype, _MOST_PARTS.value) for dtype in ("int64", "int32", "float64"))
    parts = Parts(plan.scratch((rows, TILE), DataType.INT64), *per_part)
    listed = Listed(*map(array, ("int32", "int64", "float64", "float64")))
    lists = plan.scratch(keys.shape, DataType.INT64)
    grid = rows, ceil_div(length, span)
    shared: dict[str, Any] = {"warps": 8, "parts": parts, "keys": keys, "BLOCK": TILE}
    shared |= {"registers": 255, "length": varying(length), "span": varying(span)}
    plan.launch(survey_parts, grid, **shared)
    plan.launch(weigh_parts, grid, settings=settings, **shared)
    plan.launch(gather_parts, grid, lists=lists, listed=listed, settings=settings, **shared)
    return lists, listed
