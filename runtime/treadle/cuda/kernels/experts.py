# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""`linear` with `experts`. A pair is one token with one of its experts, and gives one row.

With few tokens, each pair is a one-row product of its own. With more, the pairs are sorted by
expert, and each expert's rows meet its matrix on the tensor cores.
"""

from typing import Any

import triton
import triton.language as tl

from treadle.core.sizes import ALIGNMENT, ceil_div
from treadle.cuda.kernels import gemv
from treadle.cuda.kernels.access import load, report, store, within
from treadle.cuda.kernels.gemv import FEW_ROWS, Product, multiply_block
from treadle.cuda.kernels.products import tile_sums, tiling
from treadle.cuda.kernels.rounding import CODE_WORDS, STATS, Rounded
from treadle.cuda.packing import Packed, packing_of
from treadle.cuda.plan import Plan, View, varying
from treadle.engine.planning import Ref
from treadle.ops.products import EXPERT_LINEAR
from treadle_interfaces import DataType

_LINE = tl.constexpr(ALIGNMENT)
"""A packed matrix is whole lines of this many bytes. Counting in them keeps loads wide."""
_MOST_LONE_PAIRS = 1024


@triton.jit
def _entry(view, index):
    """`view[index]`."""
    return View(view.data + index * view.strides[0], view.strides[1:])


@triton.jit
def _packed_matrix(w, lines):
    """The matrix that starts this many lines after `w`."""
    words, longs = lines * (_LINE // 4), lines * (_LINE // 8)
    return Packed(
        w.panels,
        w.groups,
        w.codes + words,
        w.scale + longs,
        w.minimum + longs,
        w.factors + words,
        w.min_factors + words,
        w.row_scale + words,
    )


@triton.jit
def multiply_pairs(out, stack, ids, check, experts, pairs_per_row, lines):
    """`stack` is the product of all rows with all experts. The grid's second axis is the pairs."""
    pair = tl.program_id(1).to(tl.int64)
    expert, row = load(ids, (pair,), True).to(tl.int64), pair // pairs_per_row
    exists = (expert >= 0) & (expert < experts)
    report(check, ~exists, expert, experts)
    if exists:
        if lines is None:
            x, w = _entry(stack.x, row), _entry(stack.w, expert)
        else:
            codes, stats, groups = stack.x
            x = Rounded(codes + row * groups * CODE_WORDS, stats + row * groups * STATS, groups)
            w = _packed_matrix(stack.w, expert * lines)
        bias = None if stack.bias is None else _entry(stack.bias, expert)
        product = Product(x, w, bias, stack.outputs, stack.inputs, None)
        multiply_block(_entry(out, pair), product, tl.program_id(0).to(tl.int64), stack.tile)


@triton.jit
def sort_pairs(pairs, bounds, ids, check, experts, count, BLOCK: tl.constexpr):
    """Each program lists one expert's pairs, after those of all lower experts."""
    expert, start = tl.program_id(0), tl.zeros((), count.dtype)
    for first in range(0, count, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        id = load(ids, (pair,), pair < count).to(tl.int64)
        start += tl.sum((within(check, id, experts, pair < count) & (id < expert)).to(tl.int32))
    end = start
    for first in range(0, count, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        id = load(ids, (pair,), pair < count).to(tl.int64)
        mine = ((pair < count) & (id == expert)).to(tl.int32)
        slot = end + tl.cumsum(mine, 0) - 1
        store(pairs, (slot,), pair, (mine > 0) & (slot < count))
        end += tl.sum(mine)
    store(bounds, (expert, 0), start, True)
    store(bounds, (expert, 1), end, True)


@triton.jit
def tiled_experts(
    out,
    x,
    w,
    bias,
    pairs,
    bounds,
    pairs_per_row,
    lines,
    tiles,
    outputs,
    inputs,
    FORM: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """A program has one tile of one expert's outputs. The grid's second axis shares its rows."""
    flat = tl.program_id(0).to(tl.int64)
    expert, tile_n = flat // tiles, flat % tiles
    matrix = _entry(w, expert) if FORM is None else _packed_matrix(w, expert * lines)
    start, end = load(bounds, (expert, 0), True), load(bounds, (expert, 1), True)
    n = tile_n * N + tl.arange(0, N)[:, None]
    for first in range(start + tl.program_id(1) * M, end, tl.num_programs(1) * M):
        slot = first + tl.arange(0, M)[None, :]
        live = slot < end
        pair = load(pairs, (slot,), live)
        m = pair // pairs_per_row
        total = tile_sums(
            x, matrix, (), m, live, tile_n, outputs, 0, inputs, FORM, OPERAND, PRECISION, N, K
        )
        if bias is not None:
            total += load(bias, (expert, n), n < outputs)
        store(out, (pair, n), total, live & (n < outputs))


def _lines(weight: Ref) -> Any:
    """How many each expert's matrix takes, or None for floats."""
    packing = packing_of(weight)
    return packing and varying(packing.nbytes // ALIGNMENT)


def _pair_by_pair(
    plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, **shared: Any
) -> None:
    (count, outputs), tile = out.shape, gemv.tile_for(1, weight)
    is_packed = tile.form is not None
    plan.launch(
        multiply_pairs,
        (ceil_div(outputs, tile.outputs), count),
        out=out[:, None],
        stack=gemv.product_of(plan, x if is_packed else x[:, None], weight, bias, tile),
        lines=_lines(weight),
        **shared,
    )


def _expert_by_expert(
    plan: Plan, out: Ref, x: Ref, weight: Ref, precise: bool, routing: dict[str, Any], **shared: Any
) -> None:
    count, (experts, outputs, inputs) = out.shape[0], weight.shape
    programs = max(experts, 1)  # With no experts, one program still reports the ids.
    index_type = DataType(varying(count).dtype.name)
    pairs, bounds = plan.scratch((count,), index_type), plan.scratch((programs, 2), index_type)
    lists: dict[str, Any] = {"pairs": pairs, "bounds": bounds}
    plan.launch(sort_pairs, (programs,), count=varying(count), BLOCK=1024, **lists, **routing)

    usual_rows = ceil_div(count, programs)
    tile = tiling(usual_rows, x, weight, precise)
    tiles, packing = ceil_div(outputs, tile["N"]), packing_of(weight)
    plan.launch(
        tiled_experts,
        (experts * tiles, min(2 * ceil_div(usual_rows, tile["M"]), 64)),
        registers=255,
        out=out,
        x=x,
        w=packing.argument(weight) if packing else weight,
        lines=_lines(weight),
        tiles=varying(tiles),
        outputs=outputs,
        inputs=inputs,
        **lists,
        **shared,
        **tile,
    )


def expert_linear(
    plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool, experts: Ref
) -> None:
    tokens, k, outputs = out.shape
    pairs_per_row = k if len(x.shape) == 2 else 1
    x = plan.reshape(x, tokens * k // pairs_per_row, x.shape[-1])
    out = out.shaped(tokens * k, outputs)
    routing: dict[str, Any] = {
        "ids": plan.reshape(experts, tokens * k),
        "check": plan.check("expert", op="linear"),
        "experts": varying(weight.shape[0]),
    }
    shared: dict[str, Any] = {"bias": bias, "pairs_per_row": varying(pairs_per_row)}
    if tokens <= FEW_ROWS and tokens * k <= _MOST_LONE_PAIRS:
        _pair_by_pair(plan, out, x, weight, **routing, **shared)
    else:
        _expert_by_expert(plan, out, x, weight, precise, routing, **shared)


PLANNERS: dict[str, Any] = {EXPERT_LINEAR: expert_linear}
