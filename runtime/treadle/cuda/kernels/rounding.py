# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code=assignment
"""Rounding activations to int8, for few-row products with quantized weights.

Each group is rounded, and then what that lost, so that no outlier erases its neighbours.

That takes a kernel of its own, unless the kernel that makes the activations does it as well. A
fused call `request`s their rounding, that kernel's planner may `claim` it, and the product's
planner takes them `rounded` either way.
"""

from math import prod
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.core.sizes import ceil_div
from treadle.cuda import packing
from treadle.cuda.kernels.access import load, share
from treadle.cuda.kernels.unpack import GROUP
from treadle.cuda.plan import Plan, varying
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

PASSES = tl.constexpr(2)
HALF = tl.constexpr(packing.GROUP // 2)
CODE_WORDS = tl.constexpr(PASSES.value * packing.GROUP // 4)
STATS = tl.constexpr(4)
"""What one group of a rounded row takes: 32-bit words of codes, and floats of stats."""
_HUGE = tl.constexpr(2.0**64)
_BLOCK = 1024


class Rounded(NamedTuple):
    """Rounded rows as a kernel sees them."""

    codes: Any
    """Words of four int8 codes, as `[row, pass, half, group, 4]`."""
    stats: Any
    """`[row, group, 4]`: the scale of each pass, and the sum of each half in the group's `unit`."""
    groups: Any
    """In a row."""


@triton.jit
def unit(scale):
    """What a group's sums are counted in, and its inverse, given its first pass's scale.

    Huge activations would overflow their sums before a small weight scale brought them back.
    """
    return tl.where(scale > _HUGE, _HUGE, 1.0), tl.where(scale > _HUGE, 1 / _HUGE, 1.0)


@triton.jit
def _group_sum(groups):
    return tl.sum(groups, 2, keep_dims=True)


@triton.jit
def _step_size(groups):
    return tl.max(tl.abs(groups), 2, keep_dims=True) / 127


@triton.jit
def store_rounded(target, first, end, tile):
    """Round the values of a 2-D tile whose rows each start a group.

    A row holds the positions from `first`, and those from `end` on are left out. Positions count
    through all of the target's rows.
    """
    count: tl.constexpr = tile.shape[1] // GROUP
    value, lane = tile.reshape(tile.shape[0], count, GROUP), tl.arange(0, GROUP)[None, None, :]
    flat = (first // GROUP + tl.arange(0, count)[None, :])[:, :, None]
    live = (first + GROUP * tl.arange(0, count)[None, :] < end)[:, :, None]
    row, group = flat // target.groups, flat % target.groups
    codes, stats = target.codes.to(tl.pointer_type(tl.int8)), target.stats + flat * STATS

    poison = _group_sum(value * 0)  # NaN if any value is not finite.
    value = tl.where(poison == 0, value, 0.0)
    _, per_unit = unit(_step_size(value))
    left = value
    for step in tl.static_range(PASSES):
        scale = _step_size(left)
        code = tl.clamp(tl.floor(left / tl.where(scale > 0, scale, 1.0) + 0.5), -127.0, 127.0)
        left -= code * scale
        half_group = ((row * PASSES + step) * 2 + lane // HALF) * target.groups + group
        tl.store(codes + half_group * HALF + lane % HALF, code.to(tl.int8), live)
        tl.store(stats + step, scale + poison, live)
    for half in tl.static_range(2):
        # Sum what was kept, not the inputs: the rounding error then cancels against the minimum.
        kept = tl.where(lane // HALF == half, (value - left) * per_unit, 0.0)
        tl.store(stats + PASSES + half, _group_sum(kept), live)


@triton.jit
def round_activations(target, x, length, BLOCK: tl.constexpr):
    """A row that ends within a group is padded with zeros."""
    row, column = tl.program_id(1).to(tl.int64), share(BLOCK)[None, :]
    start = row * target.groups * GROUP
    first = start + tl.program_id(0).to(tl.int64) * BLOCK
    store_rounded(target, first, start + length, load(x, (row, column), column < length))


def _allocate(plan: Plan, x: Ref) -> Rounded:
    rows, groups = prod(x.shape[:-1]), ceil_div(x.shape[-1], packing.GROUP)
    codes = plan.scratch((rows, groups, CODE_WORDS.value), DataType.UINT32)
    stats = plan.scratch((rows, groups, STATS.value), DataType.FLOAT32)
    return Rounded(codes.address(), stats.address(), varying(groups))


def _is_whole_groups(x: Ref) -> bool:
    return x.layout.is_contiguous and x.shape[-1] % packing.GROUP == 0


def request(plan: Plan, x: Ref) -> None:
    """Call it before planning the kernel that writes `x`."""
    if _is_whole_groups(x):
        plan.to_round[x.address()] = x


def claim(plan: Plan, out: Ref) -> Rounded | None:
    """The target with which the kernel that writes `out` must call `store_rounded`, if any."""
    if out.address() not in plan.to_round or not _is_whole_groups(out):
        return None
    target = plan.rounded[out.address()] = _allocate(plan, plan.to_round.pop(out.address()))
    return target


def rounded(plan: Plan, x: Ref) -> Rounded:
    """`[rows, in]`, which is rounded only once in a plan."""
    if x.address() not in plan.rounded:
        rows, length = x.shape
        target = plan.rounded[x.address()] = _allocate(plan, x)
        grid = ceil_div(length, _BLOCK), rows
        plan.launch(round_activations, grid, target=target, x=x, length=length, BLOCK=_BLOCK)
    result: Rounded = plan.rounded[x.address()]
    return result
