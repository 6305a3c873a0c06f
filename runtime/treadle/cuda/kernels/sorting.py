# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The stable order of each row's values.

In a short row, each value counts those that come before it. A long row takes a radix sort of its
positions, four bits of the key at a time from the lowest.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from treadle.core.sizes import ceil_div
from treadle.cuda.kernels.access import at, load, share
from treadle.cuda.kernels.rows import cumulative_sum, rank
from treadle.cuda.plan import Plan, varying
from treadle.engine.planning import Ref
from treadle.engine.sorting import SIGN_BIT, sorting_planners
from treadle_interfaces import DataType

_SHORT_ROW = 1024
_DIGIT_BITS = 4
_SEGMENT = 256


@triton.jit
def _key(x, index, live, mask):
    return rank(load(x, index, live)).to(tl.int32) ^ mask


@triton.jit
def order_short_rows(out, x, mask, length, count, BLOCK: tl.constexpr, OTHERS: tl.constexpr):
    flat = share(BLOCK)[:, None]
    row, position, live = flat // length, flat % length, flat < count
    key = _key(x, (row, position), live, mask)
    earlier = tl.zeros((BLOCK, OTHERS), tl.int32)
    for start in range(0, length, OTHERS):
        other = start + tl.arange(0, OTHERS)[None, :]
        exists = live & (other < length)
        other_key = _key(x, (row, other), exists, mask)
        comes_first = (other_key < key) | ((other_key == key) & (other < position))
        earlier += (exists & comes_first).to(tl.int32)
    tl.store(at(out, (row, tl.sum(earlier, 1, keep_dims=True))), position.to(tl.int32), live)


@triton.jit
def radix_pass(
    out,
    x,
    order,
    counts,
    mask,
    shift,
    length,
    segments,
    DIGITS: tl.constexpr,
    SEGMENT: tl.constexpr,
):
    """Without `out` it counts a segment's digits. With it, `counts` has their running sums.

    `order` holds the positions as earlier passes left them. Digits are the slower axis of `counts`.
    """
    program = tl.program_id(0).to(tl.int64)
    row, segment = program // segments, program % segments
    position = segment * SEGMENT + tl.arange(0, SEGMENT)
    live = position < length
    if order is not None:
        position = load(order, (row, position), live).to(tl.int64)
    digit = (_key(x, (row, position), live, mask) >> shift) & (DIGITS - 1)
    digits = tl.arange(0, DIGITS)
    matches = ((digit[:, None] == digits[None, :]) & live[:, None]).to(tl.int32)
    own_counts = at(counts, (row, digits * segments + segment))
    if out is None:
        tl.store(own_counts, tl.sum(matches, 0))
    else:
        places = tl.load(own_counts)[None, :] + tl.cumsum(matches, 0) - 1
        tl.store(at(out, (row, tl.sum(places * matches, 1))), position.to(tl.int32), live)


def _order_long_rows(plan: Plan, x: Ref, mask: int) -> Ref:
    rows, length = x.shape
    digits, segments = 1 << _DIGIT_BITS, ceil_div(length, _SEGMENT)
    counts = plan.scratch((rows, digits * segments), DataType.INT32)
    starts = plan.scratch((rows, digits * segments + 1), DataType.INT32)
    first, second = (plan.scratch(x.shape, DataType.INT32) for _ in range(2))
    order = None
    for shift in range(0, 32, _DIGIT_BITS):
        arguments: dict[str, Any] = {
            "x": x,
            "order": order,
            "mask": np.int32(mask ^ SIGN_BIT),  # Digits are unsigned.
            "shift": np.int32(shift),
            "length": varying(length),
            "segments": varying(segments),
            "DIGITS": digits,
            "SEGMENT": _SEGMENT,
        }
        plan.launch(radix_pass, (rows * segments,), out=None, counts=counts, **arguments)
        cumulative_sum(plan, starts, counts, axis=1, include_initial=True)
        plan.launch(radix_pass, (rows * segments,), out=first, counts=starts, **arguments)
        order, first, second = first, second, first
    return second


def _order(plan: Plan, x: Ref, mask: int) -> Ref:
    if x.shape[1] > _SHORT_ROW:
        return _order_long_rows(plan, x, mask)
    out, block = plan.scratch(x.shape, DataType.INT32), 64
    plan.launch(
        order_short_rows,
        (ceil_div(x.layout.size, block),),
        out=out,
        x=x,
        mask=np.int32(mask),
        length=varying(x.shape[1]),
        count=varying(x.layout.size),
        BLOCK=block,
        OTHERS=32,
    )
    return out


PLANNERS = sorting_planners(_order)
