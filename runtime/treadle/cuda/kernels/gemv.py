# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code="assignment, var-annotated"
"""Products with few rows, whose speed is the speed of reading the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.core.layout import QuantLayout
from treadle.core.sizes import ceil_div
from treadle.cuda import packing
from treadle.cuda.compiler import WARP, Constant
from treadle.cuda.kernels import elementwise, rounding
from treadle.cuda.kernels.access import load, store
from treadle.cuda.kernels.elementwise import evaluate
from treadle.cuda.kernels.rounding import HALF, PASSES, store_rounded
from treadle.cuda.kernels.unpack import GROUP, PANEL, dot4, read_levels, read_scales
from treadle.cuda.plan import Plan, power_of_two, varying
from treadle.engine.planning import Ref
from treadle.ops.formulas import Formula
from treadle_interfaces import Scalar

FEW_ROWS = 4
_THREADS = 128
_FLOAT_TILE = 4096


@dataclass(frozen=True)
class Tile:
    """A program's share of a product."""

    form: packing.PackedForm | None
    """None for float weights."""
    rows: int
    outputs: int
    lanes: int
    """How many partial sums each output has: one for each group, or float, that is read at once."""


class Product(NamedTuple):
    """As a kernel sees it. Beside packed weights, `x` is `Rounded`."""

    x: Any
    w: Any
    bias: Any
    outputs: Any
    inputs: Any
    tile: Any


class Linear(NamedTuple):
    """The operands of a product, but for its `x`. `out` is `[rows, outputs]`."""

    out: Ref
    weight: Ref
    bias: Ref | None


@triton.jit
def _load_four(pointer, vector, live):
    """One 16-byte load, as four columns."""
    four = tl.load(pointer + vector * 4 + tl.arange(0, 4)[None, :], live, other=0)
    even, odd = tl.split(four.reshape(four.shape[0], 1, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _group_product(quads, scales, x, row, group, live, FORM: tl.constexpr):
    """A group of weights times the same group of one rounded row of x."""
    stats = _load_four(x.stats, row * x.groups + group, live)
    unit, per_unit = rounding.unit(stats[0])
    words = ()
    for vector in tl.static_range(PASSES * 2):
        words += _load_four(x.codes, (row * PASSES * 2 + vector) * x.groups + group, live)
    total = tl.zeros(quads[0].shape, tl.float32)
    for span in tl.static_range(len(scales)):
        scale, minimum = scales[span]
        product = tl.zeros_like(total)
        for step in tl.static_range(PASSES):
            exact = tl.zeros(total.shape, tl.int32)
            for quad in tl.static_range(span * FORM.span // 4, (span + 1) * FORM.span // 4):
                exact = dot4(quads[quad], words[step * 8 + quad], exact)
            product += exact * (stats[step] * per_unit)
        total += scale * product
        if FORM.minimum:
            for half in tl.static_range(span * FORM.span // HALF, (span + 1) * FORM.span // HALF):
                total += minimum * stats[PASSES + half]
    return total * unit


@triton.jit
def _packed_sums(
    x, w, block, FORM: tl.constexpr, ROWS: tl.constexpr, PANELS: tl.constexpr, LANES: tl.constexpr
):
    """`LANES` threads share each panel, and take its groups in turn."""
    thread, row = tl.arange(0, PANELS * LANES)[:, None], tl.arange(0, PANEL)[None, :]
    panel = block * PANELS + thread // LANES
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
            more = _group_product(quads, scales, x, token, group, live, FORM)
            updated += (totals[token] + more,)
        totals = updated
    return [tl.sum(each.reshape(PANELS, LANES, PANEL), 1) for each in totals]


@triton.jit
def _float_sums(product, block, OUTPUTS: tl.constexpr, LANES: tl.constexpr):
    output = block * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    totals = tl.zeros((OUTPUTS, LANES), tl.float32)
    for start in range(0, product.inputs, LANES):
        k = start + tl.arange(0, LANES)[None, :]
        live = k < product.inputs
        weights = load(product.w, (output, k), live & (output < product.outputs))
        totals += weights * load(product.x, (0, k), live)
    return (tl.sum(totals, 1),)


@triton.jit
def _own_outputs(product, block, TILE: tl.constexpr):
    output = block * TILE.outputs + tl.arange(0, TILE.outputs)[None, :]
    return output, output < product.outputs


@triton.jit
def _results(product, block, TILE: tl.constexpr):
    """One block of the outputs, as a `[1, outputs]` tile for each row of x."""
    if TILE.form is None:
        sums = _float_sums(product, block, TILE.outputs, TILE.lanes)
    else:
        panels: tl.constexpr = TILE.outputs // PANEL
        form: tl.constexpr = tl.constexpr(TILE.form)
        sums = _packed_sums(product.x, product.w, block, form, TILE.rows, panels, TILE.lanes)
    results = ()
    for token in tl.static_range(len(sums)):
        result = sums[token].reshape(1, TILE.outputs)
        if product.bias is not None:
            output, live = _own_outputs(product, block, TILE)
            result += load(product.bias, (output,), live)
        results += (result,)
    return results


@triton.jit
def multiply_block(out, product, block, TILE: tl.constexpr):
    results = _results(product, block, TILE)
    output, live = _own_outputs(product, block, TILE)
    for token in tl.static_range(len(results)):
        store(out, (token, output), results[token], live)


@triton.jit
def gemv(outs, products, spans):
    """Each product has a span of the programs."""
    program = tl.program_id(0).to(tl.int64)
    for at in tl.static_range(len(spans)):
        if (program >= spans[at][0]) & (program < spans[at][1]):
            multiply_block(outs[at], products[at], program - spans[at][0], products[at].tile)


@triton.jit
def gemv_epilogue(
    out,
    rounded,
    products,
    sources,
    operands,
    INPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
    PROGRAM: tl.constexpr,
    TILE: tl.constexpr,
):
    """Each input of the formula is the product that `sources` names, or else in `operands`."""
    block, outputs = tl.program_id(0).to(tl.int64), products[0].outputs
    results = [_results(each, block, each.tile) for each in products]
    output, live = _own_outputs(products[0], block, TILE)
    for token in tl.static_range(len(results[0])):
        values = ()
        for at in tl.static_range(INPUTS):
            if sources[at] is None:
                values += (load(operands[at], (token, output), live),)
            else:
                values += (results[sources[at]][token].to(DTYPE).to(tl.float32),)
        value = evaluate(values, PROGRAM)
        store(out, (token, output), value, live)
        if rounded is not None:
            start = token * outputs
            store_rounded(rounded, start + block * TILE.outputs, start + outputs, value)


def suits(x_shape: tuple[int, ...], weight: Any) -> bool:
    """Whether a `linear` with a weight of this layout has few enough rows."""
    return prod(x_shape[:-1]) <= (FEW_ROWS if isinstance(weight, QuantLayout) else 1)


def tile_for(rows: int, weight: Ref, whole_group: bool = False) -> Tile:
    """With `whole_group`, a program makes a group of outputs, and so can round them."""
    if not isinstance(weight.layout, QuantLayout):
        lanes = power_of_two(weight.shape[-1], 128, 1024)
        return Tile(None, rows, _FLOAT_TILE // lanes, lanes)
    layout = packing.Packing(weight.layout)
    # A small matrix needs every thread it can get, and a large one repays fewer final sums.
    lanes = power_of_two(layout.groups // 4 if layout.panels > 2048 else layout.groups, 8, _THREADS)
    if whole_group:
        return Tile(layout.form, rows, packing.GROUP, power_of_two(lanes, 16, 32))
    return Tile(layout.form, rows, _THREADS // lanes * packing.PANEL, lanes)


def product_of(plan: Plan, x: Ref, weight: Ref, bias: Ref | None, tile: Tile) -> Product:
    outputs, inputs = weight.shape[-2:]
    if tile.form is None:
        return Product(x, weight, bias, varying(outputs), inputs, Constant(tile))
    w = packing.Packing(weight.layout).argument(weight)
    return Product(rounding.rounded(plan, x), w, bias, varying(outputs), None, Constant(tile))


def _registers(x: Ref) -> int | None:
    """Several rows need about 128, and the assembler would spill to stay within that."""
    return 255 if x.shape[0] > 1 else None


def multiply(plan: Plan, x: Ref, linears: Sequence[Linear]) -> None:
    """`[rows, in]` against any number of matrices, in one launch."""
    products, counts = [], []
    for out, weight, bias in linears:
        tile = tile_for(x.shape[0], weight)
        products.append(product_of(plan, x, weight, bias, tile))
        counts.append(ceil_div(out.shape[1], tile.outputs))
    plan.launch(
        gemv,
        (sum(counts),),
        registers=_registers(x),
        outs=tuple(linear.out for linear in linears),
        products=tuple(products),
        spans=tuple(pairwise(map(varying, accumulate(counts, initial=0)))),
    )


def multiply_and_apply(
    plan: Plan,
    out: Ref,
    x: Ref,
    linears: Sequence[Linear],
    formula: Formula,
    inputs: Sequence[Ref | Scalar],
) -> None:
    """A formula of products that are never stored. Its tensors all have the shape of `out`.

    The weights are all quantized, or all floats.
    """
    is_packed = isinstance(linears[0].weight.layout, QuantLayout)
    rounded = rounding.claim(plan, out) if is_packed else None
    tiles = [tile_for(x.shape[0], each.weight, rounded is not None) for each in linears]
    products = [
        product_of(plan, x, weight, bias, tile)
        for (_, weight, bias), tile in zip(linears, tiles, strict=True)
    ]
    numbers = {linear.out.address(): at for at, linear in enumerate(linears)}
    sources = [numbers.get(each.address()) if isinstance(each, Ref) else None for each in inputs]
    operands = zip(sources, elementwise.as_operands(formula, inputs), strict=True)
    tile = tiles[0]
    threads = tile.outputs // packing.PANEL * tile.lanes if is_packed else _THREADS
    plan.launch(
        gemv_epilogue,
        (ceil_div(out.shape[1], tile.outputs),),
        warps=threads // WARP,
        registers=_registers(x),
        out=out,
        rounded=rounded,
        products=tuple(products),
        sources=tuple(map(Constant, sources)),
        operands=tuple(operand if source is None else None for source, operand in operands),
        INPUTS=len(inputs),  # Triton 3.6 cannot take the length of a tuple that holds None.
        DTYPE=getattr(tl, x.dtype),
        PROGRAM=elementwise.instructions(formula),
        TILE=tile,
    )
