# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Top-k and sampling, without sorting.

Cheap bounds first cut a row's keys down to a short list, and the exact filters run on that.
"""

from math import prod
from typing import Any

import triton
import triton.language as tl

from treadle.core.sizes import ceil_div
from treadle.cuda.kernels import narrowing
from treadle.cuda.kernels.access import INFINITY, at, load, report, share, store, within
from treadle.cuda.kernels.keys import (
    LAST_ID,
    NO_KEY,
    TILE,
    Settings,
    column_peaks,
    cutoff,
    id_of,
    is_drawn,
    key_of,
    mass,
    read_keys,
    relative_floor,
    uniform,
    value_of,
    weigh,
)
from treadle.cuda.kernels.rows import arg_extreme, columns, row_max, row_sum
from treadle.cuda.plan import Plan, View, power_of_two, scalar, varying
from treadle.engine.planning import Ref
from treadle.ops import choice
from treadle_interfaces import DataType

_WORD_BITS = tl.constexpr(choice.WORD_BITS)


@triton.jit
def make_keys(keys, x, count, length, BLOCK: tl.constexpr):
    flat = share(BLOCK)
    index, live = (flat // length, flat % length), flat < count
    store(keys, index, key_of(load(x, index, live), index[1]), live)


@triton.jit
def _history_ids(history, check, count, recent, length, BLOCK: tl.constexpr):
    """This program's share of them, as an index into the logits, and which are not padding."""
    flat = share(BLOCK)
    row, live = flat // recent, flat < count
    id = load(history, (row, flat % recent), live).to(tl.int64)
    return (row, id), within(check, id, length, live) & (id >= 0)


@triton.jit
def tally(counts, history, check, count, recent, length, CLEAR: tl.constexpr, BLOCK: tl.constexpr):
    """Count each id of the history, or first clear those counts."""
    index, live = _history_ids(history, check, count, recent, length, BLOCK)
    if CLEAR:
        store(counts, index, tl.zeros((BLOCK,), tl.int32), live)
    else:
        tl.atomic_add(at(counts, index), 1, live, sem="relaxed")


@triton.jit
def penalize(keys, x, counts, settings, history, check, count, recent, length, BLOCK: tl.constexpr):
    """An id that comes twice is given the same key twice."""
    index, live = _history_ids(history, check, count, recent, length, BLOCK)
    row = (index[0],)
    value, penalty = load(x, index, live), load(settings.repetition_penalty, row, live)
    value = tl.where(value > 0, tl.div_rn(value, penalty), value * penalty)
    if counts is not None:
        repeats = load(counts, index, live) * load(settings.frequency_penalty, row, live)
        value -= repeats + load(settings.presence_penalty, row, live)
    store(keys, index, key_of(value, index[1]), live)


@triton.jit
def forbid(keys, allowed, count, length, BLOCK: tl.constexpr):
    """A token that is not allowed loses its key."""
    flat = share(BLOCK)
    row, id, live = flat // length, flat % length, flat < count
    word = load(allowed, (row, id // _WORD_BITS), live).to(tl.int64)
    forbidden = ((word >> (id % _WORD_BITS)) & 1) == 0
    store(keys, (row, id), tl.full((BLOCK,), NO_KEY, tl.int64), live & forbidden)


@triton.jit
def _keep(keys, row, count, floor, BLOCK: tl.constexpr):
    """Drop the keys below the floor, close the gaps in order, and return the new count."""
    kept = tl.zeros(row.shape, tl.int32)
    for start in range(0, tl.max(count), BLOCK):
        key = read_keys(keys, row, count, start, BLOCK)
        stays = (key >= floor).to(tl.int32)
        tl.debug_barrier()
        store(keys, (row, kept + tl.cumsum(stays, 1) - 1), key, stays > 0)
        kept += row_sum(stays)
    tl.debug_barrier()
    return kept


@triton.jit
def _keep_best(keys, spare, peaks, row, count, k, length, BLOCK: tl.constexpr):
    if tl.max(count) > BLOCK:
        # The k-th best of the peaks is no higher than the k-th best of all.
        index, mask = columns((row,), True, 0, count, BLOCK)
        store(spare, index, peaks, mask)
        tl.debug_barrier()
        bound = cutoff(spare, row, tl.minimum(count, BLOCK), k, None, length, BLOCK)
        count = _keep(keys, row, count, bound, BLOCK)
    return _keep(keys, row, count, cutoff(keys, row, count, k, None, length, BLOCK), BLOCK)


@triton.jit
def shortlist(keys, spare, k, rows, length, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = share(ROWS)[:, None]
    count = tl.where(row < rows, length, 0)
    _keep_best(keys, spare, column_peaks(keys, row, count, BLOCK), row, count, k, length, BLOCK)


@triton.jit
def arrange(values, ids, keys, x, k, count, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A key's place among the k is the number of better ones."""
    flat = share(SIZE)[:, None]
    row, live = flat // k, flat < count
    key = load(keys, (row, flat % k), live)
    place = mass(keys, row, tl.where(live, k, 0), key + 1, None, BLOCK)
    store(values, (row, place), load(x, (row, id_of(key)), live), live)
    store(ids, (row, place), id_of(key), live)


@triton.jit
def draw(
    out,
    keys,
    spare,
    listed,
    settings,
    checks,
    mask_check,
    rows,
    length,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`keys` are whole rows, or else the short lists that `listed` describes."""
    row = share(ROWS)[:, None]
    live = row < rows
    own = [load(each, (row,), live) for each in settings]
    seed, position, temperature, k, p, penalty, min_p, frequency, presence = own
    k = k.to(tl.int64)
    is_valid = (
        (temperature >= 0) & (temperature < INFINITY),
        k >= 0,
        (p >= 0) & (p <= 1),
        (penalty > 0) & (penalty < INFINITY),
        (min_p >= 0) & (min_p <= 1),
        tl.abs(frequency) < INFINITY,
        tl.abs(presence) < INFINITY,
    )
    for setting in tl.static_range(len(is_valid)):
        if checks[setting] is not None:
            report(checks[setting], live & ~is_valid[setting], row, rows)

    count = tl.where(live, length if listed is None else tl.load(listed.count + row), 0)
    peaks = column_peaks(keys, row, count, BLOCK)
    best = row_max(peaks) if listed is None else tl.load(listed.best + row)
    if mask_check is not None:
        report(mask_check, live & (best == NO_KEY), row, rows)
    best = tl.maximum(best, 0)
    softmax = value_of(best), temperature
    count = tl.where(is_drawn(softmax), count, 0)
    most = tl.where(k > 0, tl.minimum(k, count), count)
    if tl.max(count - most) > 0:
        count = _keep_best(keys, spare, peaks, row, count, most, length, BLOCK)
    total = mass(keys, row, count, 0, softmax, BLOCK)
    if listed is not None:  # Only top-k changes the total that top-p takes its share of.
        total = tl.where((k > 0) & (k < length), total, tl.load(listed.total + row))
    if tl.max(tl.where(p < 1, count, 0)) > 0:
        # Keys that each weigh less than this hold, together, half of what top-p must drop.
        slight = (0.5 * (1 - p) * total / count).to(tl.float32)
        bound = relative_floor(slight, softmax, best)
        count = _keep(keys, row, count, tl.where(p < 1, bound, 0), BLOCK)
        floor = tl.minimum(cutoff(keys, row, count, p * total, softmax, length, BLOCK), best)
        count = _keep(keys, row, count, tl.where(p < 1, floor, 0), BLOCK)
        total = mass(keys, row, count, 0, softmax, BLOCK)
    if tl.max(tl.where(min_p > 0, count, 0)) > 0:
        least = relative_floor(min_p, softmax, best)
        count = _keep(keys, row, count, tl.where(min_p > 0, least, 0), BLOCK)
        total = mass(keys, row, count, 0, softmax, BLOCK)

    left = uniform(seed, position) * total
    if listed is not None:
        left -= tl.load(listed.skipped + row)
    chosen = tl.full(row.shape, LAST_ID, tl.int64)
    for start in range(0, tl.max(count), BLOCK):
        key = read_keys(keys, row, count, start, BLOCK)
        weight = weigh(key, 0, softmax)
        passed = tl.where((tl.cumsum(weight, 1) > left) & (weight > 0), id_of(key), LAST_ID)
        chosen = tl.minimum(chosen, tl.min(passed, 1, keep_dims=True))
        left -= row_sum(weight)
    store(out, (row,), tl.where(chosen == LAST_ID, id_of(best), chosen), live)


def _keys(plan: Plan, x: Ref) -> Ref:
    keys, count = plan.scratch(x.shape, DataType.INT64), x.layout.size
    plan.launch(
        make_keys,
        (ceil_div(count, 1024),),
        keys=keys,
        x=x,
        count=count,
        length=x.shape[1],
        BLOCK=1024,
    )
    return keys


def _filter(plan: Plan, kernel: Any, keys: Ref, **arguments: Any) -> None:
    rows, length = keys.shape
    block = power_of_two(length, 64, TILE)
    plan.launch(
        kernel,
        (ceil_div(rows, TILE // block),),
        warps=16,
        registers=128,
        keys=keys,
        spare=plan.scratch((rows, block), DataType.INT64),
        rows=varying(rows),
        length=varying(length),
        ROWS=TILE // block,
        BLOCK=block,
        **arguments,
    )


def top_k(plan: Plan, values: Ref, ids: Ref, x: Ref, k: int) -> None:
    rows = prod(x.shape[:-1])
    x = plan.reshape(x, rows, x.shape[-1])
    keys = _keys(plan, x)
    _filter(plan, shortlist, keys, k=varying(k))
    plan.launch(
        arrange,
        (ceil_div(rows * k, 32),),
        values=values.shaped(rows, k),
        ids=ids.shaped(rows, k),
        keys=keys,
        x=x,
        k=varying(k),
        count=varying(rows * k),
        SIZE=32,
        BLOCK=64,
    )


def _penalize(
    plan: Plan, keys: Ref, logits: Ref, history: Ref, settings: Settings, counts_repeats: bool
) -> None:
    grid = (ceil_div(history.layout.size, 256),)
    ids: dict[str, Any] = {
        "history": history,
        "check": plan.check("history id", low=-1),
        "count": varying(history.layout.size),
        "recent": varying(history.shape[1]),
        "length": varying(logits.shape[1]),
        "BLOCK": 256,
    }
    counts = None
    if counts_repeats:
        counts = plan.scratch(logits.shape, DataType.INT32)
        for clear in True, False:
            plan.launch(tally, grid, counts=counts, CLEAR=clear, **ids)
    plan.launch(penalize, grid, keys=keys, x=logits, counts=counts, settings=settings, **ids)


def sample(
    plan: Plan, out: Ref, logits: Ref, history: Ref | None, allowed: Ref | None = None, **given: Any
) -> None:
    rows, length = logits.shape
    counts_repeats = "frequency_penalty" in given or "presence_penalty" in given
    given = choice.NEUTRAL | given
    per_row = {name for name in choice.SETTINGS if isinstance(given[name], Ref)}
    is_long = length >= narrowing.SHORTEST
    is_plain = history is None and allowed is None and not per_row
    if given["temperature"] == 0 and is_plain and not is_long:
        arg_extreme(plan, out, logits, axis=1)
        return

    def setting(value: Any) -> Ref | View:
        if isinstance(value, Ref):
            return value.broadcast((rows,))
        return View(scalar(value, DataType.INT64 if isinstance(value, int) else DataType.FLOAT32))

    settings, keys = Settings(**{n: setting(x) for n, x in given.items()}), _keys(plan, logits)
    if history is not None:
        _penalize(plan, keys, logits, history, settings, counts_repeats)
    if allowed is not None:
        count = logits.layout.size
        sizes: dict[str, Any] = {"count": varying(count), "length": varying(length), "BLOCK": 1024}
        plan.launch(forbid, (ceil_div(count, 1024),), keys=keys, allowed=allowed, **sizes)
    checks = tuple(plan.check(name) if name in per_row else None for name in choice.SETTINGS)
    mask_check = allowed and plan.check("allowed")
    keys, listed = narrowing.narrowed(plan, keys, settings) if is_long else (keys, None)
    arguments = {"listed": listed, "settings": settings, "checks": checks, "mask_check": mask_check}
    _filter(plan, draw, keys, out=out, **arguments)


PLANNERS: dict[str, Any] = {"top_k": top_k, "sample": sample}
