"""Rotary embeddings. Angles are reduced in float64, so they are accurate at any position."""

import math

import numpy as np

from treadle.cpu.kernels.cache import Heads, head_of, token_heads
from treadle.cpu.kernels.strided import contiguous
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    cos_turns,
    evens,
    fma,
    interleave,
    load,
    load_tile,
    odds,
    sin_turns,
    store,
    store_tile,
    to,
)
from treadle.engine.planning import Address, Ref
from treadle_interfaces import DataType


def rotate(
    chunk: int,
    split: Split,
    x: Heads,
    heads: int,
    dim: int,
    pairs: int,
    positions: Pointer,
    frequencies: Pointer,
    interleaved: int,
    out: Pointer,
) -> None:
    for token in part(split, chunk):
        for i in range(0, pairs, LANES):
            count = pairs - i
            turns = to("float64", load(frequencies + i, count)) * (positions[token] / math.tau)
            cos, sin = cos_turns(turns), sin_turns(turns)
            first = head_of(x, token, 0)
            for head in range(heads):
                source, target = first + head * x.head, out + (token * heads + head) * dim
                if interleaved:
                    both = load_tile(source + 2 * i, 1, 2, 0, None, 2 * count)
                    a, b = evens(both), odds(both)
                else:
                    a, b = load(source + i, count), load(source + (pairs + i), count)
                a, b = fma(a, cos, -b * sin), fma(a, sin, b * cos)
                if interleaved:
                    store_tile(target + 2 * i, interleave(a, b), 0, None, 2 * count)
                else:
                    store(target + i, a, count)
                    store(target + (pairs + i), b, count)
        for i in range(2 * pairs, dim, LANES):  # The features that are not rotated.
            for head in range(heads):
                kept = load(head_of(x, token, head) + i, dim - i)
                store(out + ((token * heads + head) * dim + i), kept, dim - i)


@lowers("rope")
def rope(
    plan: Plan,
    out: Ref,
    x: Ref,
    positions: Ref,
    theta: float,
    interleaved: bool,
    frequencies: Ref | None,
    rotary_dim: int | None = None,
) -> None:
    tokens, heads, dim = x.shape
    rotated = rotary_dim or dim
    rates: Ref | Address
    if frequencies is None:
        with np.errstate(over="ignore"):
            usual = theta ** (np.arange(0, rotated, 2) / -rotated)
        rates = plan.constant(usual.view(np.int64), "int64").address("float64")  # Not a DataType.
    else:
        rates = contiguous(plan, frequencies)
    positions = contiguous(plan, positions, DataType.INT64)
    args = heads, dim, rotated // 2, positions, rates, interleaved, out
    plan.over(rotate, tokens, dim * (0.5 + 0.12 * heads), token_heads(plan, x), *args)
