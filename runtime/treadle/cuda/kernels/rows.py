# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
"""Softmax, norms, reductions and scans. A program takes `ROWS` rows, `BLOCK` columns at a time."""

from functools import partial
from math import prod
from typing import Any

import triton
import triton.language as tl

from treadle.core.sizes import aligned, ceil_div
from treadle.cuda.kernels import elementwise, rounding
from treadle.cuda.kernels.access import INFINITY, as_stored, load, share, store, unravel
from treadle.cuda.kernels.rounding import store_rounded
from treadle.cuda.plan import Plan, flatten, power_of_two, scalar, varying
from treadle.engine.axes import TRUTH_TESTS, after_initial, with_one_axis
from treadle.engine.planning import Ref
from treadle.ops.formulas import Expression, Input, formula_of
from treadle.ops.reductions import Axes, degrees_of_freedom
from treadle_interfaces import DataType

_LONG_ROW = 1 << 15


@triton.jit
def own_rows(sizes, rows, ROWS: tl.constexpr):
    """The index of this program's rows, and which of them exist."""
    flat = share(ROWS)[:, None]
    return unravel(flat, sizes), flat < rows


@triton.jit
def columns(row, live, start, end, BLOCK: tl.constexpr):
    """The index of a tile of the rows, and its mask."""
    column = start + tl.arange(0, BLOCK)[None, :]
    return row + (column,), live & (column < end)


@triton.jit
def row_sum(tile):
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def row_max(tile):
    return tl.max(tile, 1, keep_dims=True)


@triton.jit
def finite_base(peak):
    """What to subtract before `exp`, so that a row of -inf gives zeros and not NaN."""
    return tl.where(peak == -INFINITY, 0.0, peak)


@triton.jit
def normalized(values, total):
    return values / tl.where(total == 0, 1.0, total)


@triton.jit
def softmax_rows(
    out, x, sizes, rows, length, LOG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row, live = own_rows(sizes, rows, ROWS)
    peak = tl.full((ROWS, 1), -INFINITY, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, length, BLOCK):
        index, mask = columns(row, live, start, length, BLOCK)
        value = tl.where(mask, load(x, index, mask), -INFINITY)
        earlier, peak = peak, tl.maximum(peak, row_max(value))
        base = finite_base(peak)
        total = total * tl.exp(earlier - base) + row_sum(tl.exp(value - base))
    for start in range(0, length, BLOCK):
        index, mask = columns(row, live, start, length, BLOCK)
        shifted = load(x, index, mask) - finite_base(peak)
        if LOG:
            store(out, index, shifted - tl.log(tl.where(total == 0, 1.0, total)), mask)
        else:
            store(out, index, normalized(tl.exp(shifted), total), mask)


@triton.jit
def summand(x, residual, index, mask):
    """`x + residual`, rounded as `add` would round it."""
    value = load(x, index, mask)
    if residual is not None:
        value = as_stored(x, value + load(residual, index, mask))
    return value


@triton.jit
def norm_rows(
    out,
    out_sum,
    rounded,
    x,
    residual,
    weight,
    bias,
    eps,
    sizes,
    rows,
    length,
    CENTER: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, live = own_rows(sizes, rows, ROWS)
    origin, mean = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    if CENTER:
        # Measuring from the first value keeps a large offset out of the sums.
        origin = summand(x, residual, row, live)
        for start in range(0, length, BLOCK):
            index, mask = columns(row, live, start, length, BLOCK)
            mean += row_sum(tl.where(mask, summand(x, residual, index, mask) - origin, 0.0))
        mean /= length
    squares = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, length, BLOCK):
        index, mask = columns(row, live, start, length, BLOCK)
        value = tl.where(mask, summand(x, residual, index, mask) - origin - mean, 0.0)
        squares += row_sum(value * value)
    inverse = tl.rsqrt(squares / length + eps)
    for start in range(0, length, BLOCK):
        index, mask = columns(row, live, start, length, BLOCK)
        value = summand(x, residual, index, mask)
        if out_sum is not None:
            store(out_sum, index, value, mask)
        result = (value - origin - mean) * inverse * load(weight, index, mask)
        if bias is not None:
            result += load(bias, index, mask)
        store(out, index, result, mask)
        if rounded is not None:
            first = share(ROWS)[:, None] * length
            end = tl.where(live, first + length, 0)
            store_rounded(rounded, first + start, end, as_stored(out, result))


@triton.jit
def own_part(length, span):
    """The columns of a row that fall to this program, by the grid's second axis."""
    part = tl.program_id(1).to(length.dtype)
    return part, part * span, tl.minimum(length, (part + 1) * span)


@triton.jit
def sum_rows(out, x, divisor, sizes, rows, length, span, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, live = own_rows(sizes, rows, ROWS)
    part, first, end = own_part(length, span)
    wide: tl.constexpr = tl.float32 if x.data.dtype.element_ty.is_floating() else tl.int64
    totals = tl.zeros((ROWS, BLOCK), wide)
    for start in range(first, end, BLOCK):
        index, mask = columns(row, live, start, end, BLOCK)
        totals += load(x, index, mask).to(wide)
    total = row_sum(totals)
    if divisor is not None:
        total = tl.div_rn(total, divisor)
    store(out, row + (part,), total, live)


@triton.jit
def _times(a, b):
    return a * b


@triton.jit
def product_rows(out, x, sizes, rows, length, span, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """In float64, where a partial product seldom overflows if the whole one does not."""
    row, live = own_rows(sizes, rows, ROWS)
    part, first, end = own_part(length, span)
    wide: tl.constexpr = tl.float64 if x.data.dtype.element_ty.is_floating() else tl.int64
    products = tl.full((ROWS, BLOCK), 1, wide)
    for start in range(first, end, BLOCK):
        index, mask = columns(row, live, start, end, BLOCK)
        products *= tl.where(mask, load(x, index, mask).to(wide), 1)
    store(out, row + (part,), tl.reduce(products, 1, _times, keep_dims=True), live)


@triton.jit
def scan_rows(out, x, sizes, rows, length, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Running sums. Floats add in float64, so that a long row does not drift."""
    row, live = own_rows(sizes, rows, ROWS)
    wide: tl.constexpr = tl.float64 if x.data.dtype.element_ty.is_floating() else tl.int64
    so_far = tl.zeros((ROWS, 1), wide)
    for start in range(0, length, BLOCK):
        index, mask = columns(row, live, start, length, BLOCK)
        value = load(x, index, mask).to(wide)
        store(out, index, so_far + tl.cumsum(value, 1), mask)
        so_far += row_sum(value)


@triton.jit
def rank(x):
    """Integers in the order of the values, with NaN highest and the two zeros equal."""
    if x.dtype.is_floating():
        bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
        x = tl.where(x != x, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    return x


@triton.jit
def _merit(x, LEAST: tl.constexpr):
    """The `rank` of a value, or one in the opposite order. NaN is highest in both."""
    if LEAST:
        x = x * -1.0 if x.dtype.is_floating() else ~x
    return rank(x)


@triton.jit
def best_of_rows(
    out,
    x,
    sizes,
    rows,
    length,
    span,
    LEAST: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The first of the largest or `LEAST` values, or its `INDEX`."""
    row, live = own_rows(sizes, rows, ROWS)
    part, first, end = own_part(length, span)
    places = tl.zeros((ROWS, BLOCK), length.dtype) + first
    ranks = tl.broadcast_to(_merit(load(x, row + (first,), live), LEAST), (ROWS, BLOCK))
    for start in range(first, end, BLOCK):
        index, mask = columns(row, live, start, end, BLOCK)
        found = _merit(load(x, index, mask), LEAST)
        better = mask & (found > ranks)
        ranks, places = tl.where(better, found, ranks), tl.where(better, index[-1], places)
    best = tl.min(tl.where(ranks == row_max(ranks), places, length), 1, keep_dims=True)
    if not INDEX:
        best = load(x, row + (best,), live)
    store(out, row + (part,), best, live)


def launch_rows(
    plan: Plan, kernel: Any, tensors: dict[str, Ref | None], parts: int = 1, **arguments: Any
) -> None:
    """Launch over the rows of `tensors["x"]`. The tensors agree in all axes but the last."""
    given = {name: ref for name, ref in tensors.items() if ref is not None}
    *leading, length = given["x"].shape
    sizes, flat = flatten(list(given.values()), len(leading))
    arguments.update(tensors, **dict(zip(given, flat, strict=True)))
    across = given["x"].layout.strides[-1] != 1 and prod(leading) >= 32  # Rows are adjacent.
    block = power_of_two(length, 16, 32 if across else 4096)
    rows = max(1, 1024 // block)
    plan.launch(
        kernel,
        (ceil_div(prod(leading), rows), parts),
        warps=max(4, block // 256),
        sizes=sizes,
        rows=varying(prod(leading)),
        length=length,
        ROWS=rows,
        BLOCK=block,
        **arguments,
    )


def softmax(plan: Plan, out: Ref, x: Ref, axis: int, log: bool = False) -> None:
    launch_rows(plan, softmax_rows, {"out": out.axis_last(axis), "x": x.axis_last(axis)}, LOG=log)


def norm(
    plan: Plan,
    out: Ref,
    out_sum: Ref | None = None,
    *,
    x: Ref,
    weight: Ref,
    eps: float,
    residual: Ref | None = None,
    bias: Ref | None = None,
    center: bool = False,
) -> None:
    tensors = {"out": out, "out_sum": out_sum, "x": x, "residual": residual}
    tensors |= {"weight": weight.broadcast(x.shape), "bias": bias and bias.broadcast(x.shape)}
    rounded = rounding.claim(plan, out)
    launch_rows(plan, norm_rows, tensors, rounded=rounded, eps=scalar(eps), CENTER=center)


def _as_rows(plan: Plan, out: Ref, x: Ref, axis: Axes) -> tuple[Ref, Ref]:
    """A reduction's output and input, with the reduced axis last in both."""
    x, axis = with_one_axis(plan, x, axis)
    x = x.axis_last(axis)
    return out.shaped(*x.shape[:-1], 1), x


def _reduce(plan: Plan, kernel: Any, out: Ref, x: Ref, **arguments: Any) -> None:
    launch_rows(plan, kernel, {"out": out, "x": x}, span=x.shape[-1], **arguments)


def _shortened(plan: Plan, kernel: Any, x: Ref, dtype: DataType, **arguments: Any) -> Ref:
    """`x`, or if its rows are long and few, the results for parts of them."""
    *leading, length = x.shape
    if (parts := plan.splits(prod(leading), length // _LONG_ROW)) == 1:
        return x
    span = aligned(ceil_div(length, parts))
    results = plan.scratch((*leading, ceil_div(length, span)), dtype)
    launch_rows(plan, kernel, {"out": results, "x": x}, results.shape[-1], span=span, **arguments)
    return results


def _sum_rows(plan: Plan, out: Ref, x: Ref, divisor: float | None) -> None:
    wide = DataType.FLOAT32 if x.dtype.is_float else DataType.INT64
    x = _shortened(plan, sum_rows, x, wide, divisor=None)
    _reduce(plan, sum_rows, out, x, divisor=None if divisor is None else scalar(divisor))


def sum_or_mean(plan: Plan, out: Ref, x: Ref, axis: Axes, **_: Any) -> None:
    out, x = _as_rows(plan, out, x, axis)
    _sum_rows(plan, out, x, x.shape[-1] if plan.op == "mean" else None)


def _squared_difference(a: Expression, b: Expression) -> Any:
    difference = a - b
    return difference * difference


def var(plan: Plan, out: Ref, x: Ref, axis: Axes, keepdims: bool, correction: float) -> None:
    out, x = _as_rows(plan, out, x, axis)
    means, squares = plan.scratch(out.shape), plan.scratch(x.shape)
    _sum_rows(plan, means, x, x.shape[-1])
    formula = formula_of(_squared_difference, "float32", Input(str(x.dtype)), Input("float32"))
    elementwise.apply(plan, squares, formula, [x, means])
    _sum_rows(plan, out, squares, degrees_of_freedom(x.shape[-1], correction))


def product(plan: Plan, out: Ref, x: Ref, axis: Axes, **_: Any) -> None:
    _reduce(plan, product_rows, *_as_rows(plan, out, x, axis))


def extreme(plan: Plan, out: Ref, x: Ref, axis: Axes, least: bool = False, **_: Any) -> None:
    out, x = _as_rows(plan, out, x, axis)
    x = _shortened(plan, best_of_rows, x, x.dtype, LEAST=least, INDEX=False)
    _reduce(plan, best_of_rows, out, x, LEAST=least, INDEX=False)


def arg_extreme(plan: Plan, out: Ref, x: Ref, axis: Axes, least: bool = False, **_: Any) -> None:
    _reduce(plan, best_of_rows, *_as_rows(plan, out, x, axis), LEAST=least, INDEX=True)


def cumulative_sum(plan: Plan, out: Ref, x: Ref, axis: int, include_initial: bool) -> None:
    out = after_initial(plan, out, axis, include_initial)
    launch_rows(plan, scan_rows, {"out": out.axis_last(axis), "x": x.axis_last(axis)})


PLANNERS: dict[str, Any] = {
    "softmax": softmax,
    "log_softmax": partial(softmax, log=True),
    "layer_norm": partial(norm, center=True),
    "rms_norm": norm,
    "add_rms_norm": norm,
    "sum": sum_or_mean,
    "mean": sum_or_mean,
    "var": var,
    "prod": product,
    "max": extreme,
    "min": partial(extreme, least=True),
    "argmax": arg_extreme,
    "argmin": partial(arg_extreme, least=True),
    "cumulative_sum": cumulative_sum,
    **TRUTH_TESTS,
}
