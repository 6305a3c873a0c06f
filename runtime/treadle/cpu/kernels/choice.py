"""`top_k` and `sample`. Neither sorts a whole row."""

from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from treadle.core.layout import strided
from treadle.cpu.kernels.reductions import position_of_largest
from treadle.cpu.kernels.strided import Rows, as_rows, contiguous, row_of
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Own, Plan, Split, fault, mine, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    bits_as,
    exp,
    first_lanes,
    how_many,
    load,
    load_row,
    lowest_bit,
    maximum,
    minimum,
    primitive,
    routine,
    stack,
    store,
    to,
    total,
    true_lanes,
    where,
    zeros,
)
from treadle.engine.planning import Ref
from treadle.ops.checks import out_of_range
from treadle.ops.choice import (
    GOLDEN,
    MIX_ROUNDS,
    NEUTRAL,
    SETTINGS,
    WORD_BITS,
    bad_setting,
    nothing_allowed,
)
from treadle_interfaces import DataType

_LAST_INDEX = 2**32 - 1
_LEAST_RANK = -(2**31)
_GROUP_REGISTERS = 8
_GROUPS = _GROUP_REGISTERS * LANES
_SHORT_ROW = 128
_KEYS = _SHORT_ROW + LANES
_BAD_SETTING, _BAD_HISTORY, _NOTHING_ALLOWED = range(3)


@primitive
def _rank(x: Tile) -> Any:
    """An int32 that orders as `x` does, with NaN highest and the two zeros equal."""
    bits = (x + 0.0).bits_as("int32")
    return where(x != x, 2**31 - 1, where(bits < 0, bits ^ 2**31 - 1, bits))


@routine
def _key(x: Pointer, index: int) -> Any:
    """Unique within a row, and higher for the better candidate."""
    return to("int64", _rank(x[index])) << 32 | _LAST_INDEX - index


@routine
def _replace_least(heap: Pointer, size: int, key: int) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += heap[minimum(child + 1, size - 1)] < heap[child]
        if heap[child] >= key:
            break
        heap[at], at = heap[child], child
    heap[at] = key


@routine
def _floor_of_best(x: Pointer, n: int, k: int) -> Any:
    """A rank that at least `k` values reach, and few more: the k-th of some groups' maxima."""
    peaks, floor = zeros("int32", 1, _GROUP_REGISTERS) + _LEAST_RANK, _LEAST_RANK
    if k <= _GROUPS <= n:
        for i in range(0, n - n % _GROUPS, _GROUPS):
            peaks = maximum(peaks, _rank(load_row(x + i, _GROUP_REGISTERS)))
        for bit in range(31, 11, -1):
            floor += (how_many(peaks >= floor + (1 << bit)) >= k) << bit
    return floor


@routine
def _keep_best(x: Pointer, n: int, heap: Pointer, k: int) -> None:
    """Fill a heap with the keys of the best `k` values, the least of them first."""
    floor = _floor_of_best(x, n, k)
    for at in range(k):
        heap[at] = floor << 32  # Below every key of that rank.
    for i in range(0, n, LANES):
        lanes = true_lanes((_rank(load(x + i, n - i)) >= heap[0] >> 32) & first_lanes(n - i))
        while lanes:
            key = _key(x, i + lowest_bit(lanes))
            if key > heap[0]:
                _replace_least(heap, k, key)
            lanes &= lanes - 1


def top_k_rows(
    chunk: int, split: Split, n: int, x: Rows, k: int, values: Pointer, indices: Pointer
) -> None:
    for row in part(split, chunk):
        source, heap = row_of(x, row), indices + row * k
        _keep_best(source, n, heap, k)
        for size in range(k - 1, -1, -1):
            index = minimum(_LAST_INDEX - (heap[0] & _LAST_INDEX), n - 1)
            _replace_least(heap, size, heap[size])
            heap[size], values[row * k + size] = index, source[index]


def rank_rows(
    chunk: int, split: Split, n: int, x: Rows, k: int, values: Pointer, indices: Pointer
) -> None:
    """In a short row, a value's place is the number that beat it."""
    keys = stack("int64", _KEYS)
    for row in part(split, chunk):
        source = row_of(x, row)
        store(keys + n, _LEAST_RANK << 32)
        for index in range(n):
            keys[index] = _key(source, index)
        for index in range(n):
            place = 0
            for i in range(0, n, LANES):
                place += how_many(load(keys + i) > keys[index])
            if place < k:
                indices[row * k + place], values[row * k + place] = index, source[index]


@lowers("top_k")
def top_k(plan: Plan, values: Ref, indices: Ref, x: Ref, k: int) -> None:
    rows, n = prod(x.shape[:-1]), x.shape[-1]
    ranked = n <= _SHORT_ROW and n * n <= 400 * k
    kernel, cost = (rank_rows, 0.05 * n * n) if ranked else (top_k_rows, 0.1 * n + 150 * k)
    plan.over(kernel, rows, cost, n, as_rows(plan, x), k, values, indices)


class Settings(NamedTuple):
    seeds: Rows
    positions: Rows
    temperature: Rows
    top_k: Rows
    top_p: Rows
    repetition_penalty: Rows
    min_p: Rows
    frequency_penalty: Rows
    presence_penalty: Rows


class History(NamedTuple):
    ids: Rows
    length: int
    counts: Own
    """How often each token comes in the row. Only the entries of its own ids are kept up."""


class Allowed(NamedTuple):
    words: Rows
    length: int
    """Of words in a row, or 0 where every token is allowed."""
    bits: Any
    """Each of a word's bits, alone."""


@primitive
def _uniform(seed: Any, position: Any) -> Any:
    def mix(x: Tile) -> Tile:
        for shift, factor in MIX_ROUNDS:
            x = (x ^ x >> shift) * factor
        return x

    return (mix(mix(seed + GOLDEN) + (position + 1) * GOLDEN) >> 11).to("float64") * 2.0**-53


@routine
def _mass_above(weights: Pointer, n: int, level: float) -> Any:
    sums = zeros("float64")
    for start in range(0, n, 64 * LANES):  # Short enough for float32 to add up well.
        piece = zeros("float32")
        for i in range(start, minimum(start + 64 * LANES, n), LANES):
            value = load(weights + i, n - i)
            piece += where(value > level, value, 0)
        sums += piece
    return total(sums)


@routine
def _drop(weights: Pointer, n: int, level: float, ties: int) -> None:
    """Keep the weights above `level`, and the first `ties` that equal it."""
    for i in range(0, n, LANES):
        value = load(weights + i, n - i)
        store(weights + i, where(value < level, 0, value), n - i)
        if how_many(value == level) > 0:
            for index in range(i, minimum(i + LANES, n)):
                if weights[index] == level:
                    weights[index], ties = level if ties > 0 else 0, ties - 1


@routine
def _keep_top_k(logits: Pointer, n: int, ids: Pointer, k: int) -> None:
    """Move the best `k` to the front, still in order, and list their ids."""
    _keep_best(logits, n, ids, k)
    least, kept = ids[0], 0
    level = logits[_LAST_INDEX - (least & _LAST_INDEX)]
    for i in range(0, n, LANES):
        lanes = true_lanes((load(logits + i, n - i) >= level) & first_lanes(n - i))
        while lanes:
            index = i + lowest_bit(lanes)
            if _key(logits, index) >= least:
                logits[kept], ids[kept], kept = logits[index], index, kept + 1
            lanes &= lanes - 1


@routine
def _keep_top_p(weights: Pointer, n: int, share: float) -> None:
    """Bisect for the least weight that is still needed. Weights from 0 to 1 order as their bits."""
    needed = share * _mass_above(weights, n, 0.0)
    low, high = 0, 0x3F800000
    while low < high:
        middle = (low + high) // 2
        if _mass_above(weights, n, bits_as("float32", to("int32", middle))) < needed:
            high = middle
        else:
            low = middle + 1
    level = bits_as("float32", to("int32", high))
    copies = minimum((needed - _mass_above(weights, n, level)) / level, n)
    whole = to("int64", copies)
    _drop(weights, n, level, whole + (whole < copies or whole == 0))


@routine
def _draw(weights: Pointer, n: int, uniform: float) -> Any:
    left = uniform * _mass_above(weights, n, 0.0)
    for i in range(0, n, LANES):
        mass = total(to("float64", load(weights + i, n - i)))
        if mass > left:
            for index in range(i, minimum(i + LANES, n)):
                left -= weights[index]
                if left < 0:
                    return index
        else:
            left -= mass
    return position_of_largest(weights, n)  # Rounding left a sliver past the last token.


@routine
def _keep_min_p(weights: Pointer, n: int, min_p: float) -> None:
    """The best token's weight is 1."""
    for i in range(0, n, LANES):
        weight = load(weights + i, n - i)
        store(weights + i, where(weight < min_p, 0, weight), n - i)


@routine
def _check_settings(settings: Settings, row: int) -> int:
    """Returns a fault or 0. The tests are in the order of `SETTINGS`."""
    valid = (
        0 <= row_of(settings.temperature, row)[0] < inf,
        row_of(settings.top_k, row)[0] >= 0,
        0 <= row_of(settings.top_p, row)[0] <= 1,
        0 < row_of(settings.repetition_penalty, row)[0] < inf,
        0 <= row_of(settings.min_p, row)[0] <= 1,
        -inf < row_of(settings.frequency_penalty, row)[0] < inf,
        -inf < row_of(settings.presence_penalty, row)[0] < inf,
    )
    for setting in range(len(valid)):
        if not valid[setting]:
            return fault(_BAD_SETTING, row * len(valid) + setting)
    return 0


def _setting_error(value: int) -> Exception:
    row, setting = divmod(value, len(SETTINGS))
    return bad_setting(list(SETTINGS)[setting], row)


@routine
def _count(counts: Pointer, n: int, ids: Pointer, length: int) -> None:
    for at in range(length):
        seen = ids[at]
        if 0 <= seen < n:
            counts[seen] = counts[seen] + 1


@routine
def _charge(
    work: Pointer, counts: Pointer, n: int, ids: Pointer, length: int, each: float, once: float
) -> None:
    """Take from each id's logit, and clear its count so that a repeat takes nothing more."""
    for at in range(length):
        seen = ids[at]
        count = counts[seen] if 0 <= seen < n else 0
        if count > 0:
            work[seen], counts[seen] = work[seen] - (count * each + once), 0


@routine
def _penalize(
    work: Pointer, logits: Pointer, n: int, settings: Settings, history: History, row: int
) -> int:
    """Put the penalized logits of the row's history in `work`. Returns a fault or 0."""
    repetition = row_of(settings.repetition_penalty, row)[0]
    frequency = row_of(settings.frequency_penalty, row)[0]
    presence = row_of(settings.presence_penalty, row)[0]
    ids, counts = row_of(history.ids, row), mine(history.counts)
    for at in range(history.length):
        seen = ids[at]
        if not -1 <= seen < n:
            return fault(_BAD_HISTORY, seen)
        if seen >= 0:
            logit = logits[seen]
            work[seen], counts[seen] = logit / repetition if logit > 0 else logit * repetition, 0
    if frequency != 0 or presence != 0:
        _count(counts, n, ids, history.length)
        _charge(work, counts, n, ids, history.length, frequency, presence)
    return 0


@routine
def _forbid(work: Pointer, n: int, allowed: Allowed, row: int) -> Any:
    """Give -inf to the tokens that are not allowed. Returns the first that is, or at least `n`."""
    words, first = row_of(allowed.words, row), n
    for i in range(0, n, LANES):
        is_allowed = load(allowed.bits + i % WORD_BITS) & words[i // WORD_BITS] != 0
        store(work + i, where(is_allowed, load(work + i, n - i), -inf), n - i)
        if first == n and true_lanes(is_allowed):
            first = i + lowest_bit(true_lanes(is_allowed))
    return first


def sample_rows(
    chunk: int,
    split: Split,
    n: int,
    logits: Rows,
    settings: Settings,
    history: History,
    allowed: Allowed,
    scratch: Own,
    heaps: Own,
    out: Pointer,
) -> int:
    for row in part(split, chunk):
        problem = _check_settings(settings, row)
        if problem != 0:
            return problem
        temperature, k = row_of(settings.temperature, row)[0], row_of(settings.top_k, row)[0]
        share, min_p = row_of(settings.top_p, row)[0], row_of(settings.min_p, row)[0]

        source, work = row_of(logits, row), mine(scratch)
        for i in range(0, n, LANES):
            store(work + i, load(source + i, n - i), n - i)
        problem = _penalize(work, source, n, settings, history, row)
        if problem != 0:
            return problem
        first_allowed = _forbid(work, n, allowed, row) if allowed.length else 0
        if first_allowed >= n:
            return fault(_NOTHING_ALLOWED, row)

        best = position_of_largest(work, n)
        peak = work[best]
        out[row] = first_allowed if peak == -inf else best
        if temperature > 0 and -inf < peak < inf:
            count = minimum(k, heaps.stride) if 0 < k < n else n
            if count < n:
                _keep_top_k(work, n, mine(heaps), count)
            for i in range(0, count, LANES):
                store(work + i, exp((load(work + i, count - i) - peak) / temperature), count - i)
            if share < 1:
                _keep_top_p(work, count, share)
            if min_p > 0:
                _keep_min_p(work, count, min_p)
            uniform = _uniform(row_of(settings.seeds, row)[0], row_of(settings.positions, row)[0])
            drawn = _draw(work, count, uniform)
            out[row] = mine(heaps)[drawn] if count < n else drawn
    return 0


def _per_row(plan: Plan, name: str, value: Ref | float) -> Rows:
    dtype = DataType.INT64 if name in ("seeds", "positions", "top_k") else DataType.FLOAT32
    if isinstance(value, Ref):
        return Rows(contiguous(plan, value, dtype), int(value.layout.size > 1))
    return Rows(plan.constant(value, dtype), 0)


def _allowed(plan: Plan, mask: Ref) -> Allowed:
    words = mask.alias(strided(mask.shape, mask.strides, DataType.INT32))
    bits = (np.uint32(1) << np.arange(WORD_BITS, dtype=np.uint32)).view(np.int32)
    return Allowed(as_rows(plan, words), mask.shape[1], plan.constant(bits, "int32"))


@lowers("sample")
def sample(
    plan: Plan, out: Ref, logits: Ref, history: Ref | None, allowed: Ref | None = None, **given: Any
) -> None:
    rows, n = logits.shape
    given = NEUTRAL | given
    settings = Settings(**{name: _per_row(plan, name, value) for name, value in given.items()})
    counts = plan.own_scratch(n if history else 0, DataType.INT32)
    history = history or plan.scratch((rows, 0), DataType.INT64)
    heap_size = n if isinstance(given["top_k"], Ref) else min(n, given["top_k"])
    plan.over(
        sample_rows,
        rows,
        0.5 * n,
        n,
        as_rows(plan, logits),
        settings,
        History(as_rows(plan, history, DataType.INT64), history.shape[1], counts),
        _allowed(plan, allowed or plan.scratch((rows, 0), DataType.INT32)),
        plan.own_scratch(n),
        plan.own_scratch(heap_size, DataType.INT64),
        out,
        faults=[
            _setting_error,
            lambda token: out_of_range("sample", "history id", token, -1, n),
            nothing_allowed,
        ],
    )
