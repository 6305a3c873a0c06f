# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""What the kernels that choose tokens share.

Each value becomes a key: its rank, then its id reversed. Keys are distinct and in the order of
choice, so a filter is a floor on the keys, which bisection finds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.cuda.kernels.access import INFINITY, load
from treadle.cuda.kernels.rows import columns, rank, row_sum
from treadle.ops import choice

_ID_BITS = tl.constexpr(31)
LAST_ID = tl.constexpr(choice.MAX_CHOICES)
NO_KEY = tl.constexpr(-1)
_GOLDEN = tl.constexpr(choice.GOLDEN)
_MIX_ROUNDS = tl.constexpr(choice.MIX_ROUNDS)
TILE = 2048


class Settings(NamedTuple):
    seeds: Any
    positions: Any
    temperature: Any
    top_k: Any
    top_p: Any
    repetition_penalty: Any
    min_p: Any
    frequency_penalty: Any
    presence_penalty: Any


@triton.jit
def key_of(value, id):
    return ((rank(value).to(tl.int64) + 2**31) << _ID_BITS) | (id ^ LAST_ID)


@triton.jit
def id_of(key):
    return ~key & LAST_ID


@triton.jit
def value_of(key):
    bits = ((key >> _ID_BITS) - 2**31).to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def read_keys(keys, row, count, start, BLOCK: tl.constexpr):
    """A tile of each row's list, which is `count` long."""
    index, mask = columns((row,), True, start, count, BLOCK)
    return tl.where(mask, load(keys, index, mask), NO_KEY)


@triton.jit
def weigh(key, floor, softmax):
    """0 below the floor. Otherwise 1, or given (top, temperature) the softmax's numerator."""
    if softmax is None:
        weight = (key >= floor).to(tl.int32)
    else:
        top, temperature = softmax
        weight = tl.exp((value_of(key) - top) / temperature)
        weight = tl.where(key >= floor, weight, 0.0).to(tl.float64)
    return weight


@triton.jit
def mass(keys, row, count, floor, softmax, BLOCK: tl.constexpr):
    totals = weigh(read_keys(keys, row, count, 0, BLOCK), floor, softmax)
    for start in range(BLOCK, tl.max(count), BLOCK):
        totals += weigh(read_keys(keys, row, count, start, BLOCK), floor, softmax)
    return row_sum(totals)


@triton.jit
def cutoff(keys, row, count, goal, softmax, length, BLOCK: tl.constexpr):
    """The highest floor that keeps a mass of `goal`, or 0."""
    floor = tl.zeros(row.shape, tl.int64)
    bit = tl.full((), 2**62, tl.int64)
    while bit > 0:
        trial = floor | bit
        if (bit >= length) & (bit <= LAST_ID):  # No id is this large, so every key has the bit.
            floor = trial
        else:
            floor = tl.where(mass(keys, row, count, trial, softmax, BLOCK) >= goal, trial, floor)
        bit >>= 1
    return floor


@triton.jit
def column_peaks(keys, row, count, BLOCK: tl.constexpr):
    """The best key in each column of the tiles."""
    peaks = read_keys(keys, row, count, 0, BLOCK)
    for start in range(BLOCK, tl.max(count), BLOCK):
        peaks = tl.maximum(peaks, read_keys(keys, row, count, start, BLOCK))
    return peaks


@triton.jit
def is_drawn(softmax):
    """Whether chance has a say. If not, the best key is chosen."""
    top, temperature = softmax
    return (temperature > 0) & (tl.abs(top) < INFINITY)


@triton.jit
def relative_floor(ratio, softmax, best):
    """The floor for keys that weigh at least `ratio` times the best."""
    top, temperature = softmax
    return tl.minimum(key_of(top + temperature * tl.log(ratio), LAST_ID), best)


@triton.jit
def _mix(x):
    for round in tl.static_range(len(_MIX_ROUNDS.value)):
        x = (x ^ (x >> _MIX_ROUNDS.value[round][0])) * _MIX_ROUNDS.value[round][1]
    return x


@triton.jit
def uniform(seed, position):
    seed, step = seed.to(tl.int64).to(tl.uint64), position.to(tl.int64).to(tl.uint64) + 1
    return (_mix(_mix(seed + _GOLDEN) + step * _GOLDEN) >> 11).to(tl.float64) * 2.0**-53
