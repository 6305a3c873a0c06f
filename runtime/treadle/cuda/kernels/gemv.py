# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code=assignment
"""Products with few rows, whose speed is the speed of reading the weights."""

from typing import Any

import triton
import triton.language as tl

from treadle.core.sizes import ceil_div
from treadle.cuda import packing
from treadle.cuda.kernels.access import load, share, store
from treadle.cuda.kernels.rows import row_max, row_sum
from treadle.cuda.kernels.unpack import GROUP, PANEL, dot4, read_levels, read_scales
from treadle.cuda.plan import Plan, power_of_two, varying
from treadle.engine.planning import Ref
from treadle_interfaces import DataType

_THREADS = 128
_PASSES = tl.constexpr(2)
_HALF = tl.constexpr(packing.GROUP // 2)
_HUGE = tl.constexpr(2.0**64)
CODE_WORDS = tl.constexpr(_PASSES.value * packing.GROUP // 4)
STATS = tl.constexpr(4)
"""What one group of a rounded row takes: 32-bit words of codes, and floats of stats."""


@triton.jit
def _unit(scale):
    """What a group's sums are counted in, and its inverse, given its first pass's scale.

    Huge activations would overflow their sums before a small weight scale brought them back.
    """
    return tl.where(scale > _HUGE, _HUGE, 1.0), tl.where(scale > _HUGE, 1 / _HUGE, 1.0)


@triton.jit
def round_activations(codes, stats, x, groups, GROUPS: tl.constexpr):
    """Round each group to int8, and then what that lost, so that no outlier erases its neighbours.

    `codes` is [row, pass, half, group, 16]. `stats` is [row, group, 4]: the scale of each pass,
    and the sum of each half, counted in the group's `_unit`.
    """
    row, group, lane = tl.program_id(1), share(GROUPS)[:, None], tl.arange(0, GROUP)[None, :]
    live = group < groups
    value = load(x, (row, group * GROUP + lane), live)
    poison = row_sum(value * 0)  # NaN if any value is not finite.
    value = tl.where(poison == 0, value, 0.0)
    _, per_unit = _unit(row_max(tl.abs(value)) / 127)
    left = value
    for step in tl.static_range(_PASSES):
        scale = row_max(tl.abs(left)) / 127
        code = tl.clamp(tl.floor(left / tl.where(scale > 0, scale, 1.0) + 0.5), -127.0, 127.0)
        left -= code * scale
        store(codes, (row, step, lane // _HALF, group, lane % _HALF), code, live)
        store(stats, (row, group, step), scale + poison, live)
    for half in tl.static_range(2):
        # Sum what was kept, not the inputs: the rounding error then cancels against the minimum.
        kept = tl.where(lane // _HALF == half, (value - left) * per_unit, 0.0)
        store(stats, (row, group, _PASSES + half), row_sum(kept), live)


@triton.jit
def _load_four(pointer, vector, live):
    """One 16-byte load, as four columns."""
    four = tl.load(pointer + vector * 4 + tl.arange(0, 4)[None, :], live, other=0)
    even, odd = tl.split(four.reshape(four.shape[0], 1, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _group_product(quads, scales, codes, stats, row, group, groups, live, FORM: tl.constexpr):
    """A group of weights times the same group of one rounded row of x."""
    about = _load_four(stats, row * groups + group, live)
    unit, per_unit = _unit(about[0])
    words = ()
    for vector in tl.static_range(_PASSES * 2):
        words += _load_four(codes, (row * _PASSES * 2 + vector) * groups + group, live)
    total = tl.zeros(quads[0].shape, tl.float32)
    for span in tl.static_range(len(scales)):
        scale, minimum = scales[span]
        product = tl.zeros_like(total)
        for step in tl.static_range(_PASSES):
            exact = tl.zeros(total.shape, tl.int32)
            for quad in tl.static_range(span * FORM.span // 4, (span + 1) * FORM.span // 4):
                exact = dot4(quads[quad], words[step * 8 + quad], exact)
            product += exact * (about[step] * per_unit)
        total += scale * product
        if FORM.minimum:
            for half in tl.static_range(span * FORM.span // _HALF, (span + 1) * FORM.span // _HALF):
                total += minimum * about[_PASSES + half]
    return total * unit


@triton.jit
def packed_gemv(
    out,
    codes,
    stats,
    w,
    bias,
    outputs,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    PANELS: tl.constexpr,
    LANES: tl.constexpr,
):
    """`LANES` threads share each panel, and take its groups in turn."""
    thread, row = tl.arange(0, PANELS * LANES)[:, None], tl.arange(0, PANEL)[None, :]
    panel = tl.program_id(0).to(tl.int64) * PANELS + thread // LANES
    totals = ()
    for _ in tl.static_range(ROWS):
        totals += (tl.zeros((PANELS * LANES, PANEL), tl.float32),)
    for start in range(0, w.groups, LANES):
        group = start + thread % LANES
        place, live = (panel, group, row), (panel < w.panels) & (group < w.groups)
        quads, scales, updated = (), (), ()
        for quad in tl.static_range(8):
            quads += (read_levels(w, place, quad, live, FORM),)
        for span in tl.static_range(GROUP // FORM.span):
            scales += (read_scales(w, place, span * FORM.span // 4, live, FORM),)
        for token in tl.static_range(ROWS):
            more = _group_product(quads, scales, codes, stats, token, group, w.groups, live, FORM)
            updated += (totals[token] + more,)
        totals = updated
    output = share(PANELS)[:, None] * PANEL + row
    for token in tl.static_range(ROWS):
        total = tl.sum(totals[token].reshape(PANELS, LANES, PANEL), 1)
        if bias is not None:
            total += load(bias, (output,), output < outputs)
        store(out, (token, output), total, output < outputs)


@triton.jit
def float_gemv(out, x, w, bias, outputs, inputs, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr):
    output = share(OUTPUTS)[:, None]
    live = output < outputs
    totals = tl.zeros((OUTPUTS, BLOCK), tl.float32)
    for start in range(0, inputs, BLOCK):
        k = start + tl.arange(0, BLOCK)[None, :]
        totals += load(w, (output, k), live & (k < inputs)) * load(x, (0, k), k < inputs)
    total = row_sum(totals)
    if bias is not None:
        total += load(bias, (output,), live)
    store(out, (0, output), total, live)


def rounded(plan: Plan, x: Ref) -> tuple[Ref, Ref]:
    """Plan the rounding of `[rows, in]`, and return its codes and stats."""
    rows, groups = x.shape[0], x.shape[1] // packing.GROUP
    codes = plan.scratch((rows, _PASSES.value, 2, groups, _HALF.value), DataType.INT8)
    stats = plan.scratch((rows, groups, STATS.value), DataType.FLOAT32)
    plan.launch(
        round_activations,
        (ceil_div(groups, 32), rows),
        codes=codes,
        stats=stats,
        x=x,
        groups=varying(groups),
        GROUPS=32,
    )
    return codes, stats


def packed_arguments(weight: Ref, codes: Ref, stats: Ref) -> tuple[int, dict[str, Any]]:
    """How many programs of `packed_gemv` cover a matrix, and the arguments that follow from it."""
    layout = packing.Packing(weight.layout)
    # A small matrix needs every thread it can get, and a large one repays fewer final sums.
    lanes = power_of_two(layout.groups // 4 if layout.panels > 2048 else layout.groups, 8, _THREADS)
    return ceil_div(layout.panels, _THREADS // lanes), {
        "warps": _THREADS // 32,
        "codes": codes.address(DataType.UINT32),
        "stats": stats.address(),
        "w": layout.argument(weight),
        "outputs": varying(layout.rows),
        "FORM": layout.form,
        "PANELS": _THREADS // lanes,
        "LANES": lanes,
    }


def packed(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None) -> None:
    """`[rows, in]` against a quantized matrix."""
    programs, arguments = packed_arguments(weight, *rounded(plan, x))
    plan.launch(packed_gemv, (programs,), out=out, bias=bias, ROWS=x.shape[0], **arguments)


def float_arguments(weight: Ref) -> tuple[int, dict[str, Any]]:
    """As `packed_arguments`, for `float_gemv`."""
    outputs, inputs = weight.shape[-2:]
    block = power_of_two(inputs, 128, 1024)
    sizes = {
        "outputs": varying(outputs),
        "inputs": inputs,
        "OUTPUTS": 4096 // block,
        "BLOCK": block,
    }
    return ceil_div(outputs, 4096 // block), {"w": weight, **sizes}


def floats(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None) -> None:
    """`[1, in]` against a float matrix."""
    programs, arguments = float_arguments(weight)
    plan.launch(float_gemv, (programs,), out=out, x=x, bias=bias, **arguments)
