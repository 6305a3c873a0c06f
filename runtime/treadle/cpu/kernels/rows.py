"""Norms, variance and softmax. Each row is one thread's work, in one fixed order."""

from math import inf
from typing import Any

from treadle.cpu.kernels.reductions import STRETCH, UNROLL, over_rows, row_peak, row_sum, widest
from treadle.cpu.kernels.strided import Rows, as_rows, contiguous, row_of, writing
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    exp,
    first_lanes,
    fma,
    halves,
    load,
    load_row,
    log,
    maximum,
    prefetch,
    prefetch_rows,
    routine,
    splat,
    sqrt,
    store,
    store_tile,
    to,
    total,
    where,
    zeros,
)
from treadle.engine.axes import with_one_axis
from treadle.engine.planning import Ref
from treadle.ops.reductions import Axes, degrees_of_freedom
from treadle.ops.rows import LOWEST
from treadle_interfaces import DataType


@routine
def _squared_distance(x: Pointer, n: int, centre: float, soon: Pointer) -> Any:
    """`sum((x - centre) ** 2)`. Meanwhile the row at `soon` is fetched."""
    whole = n - n % STRETCH
    squares, rest = zeros("float64", 1, UNROLL), zeros("float64")
    for i in range(0, whole, STRETCH):
        prefetch_rows(soon + i, UNROLL, LANES)
        values = widest(load_row(x + i, UNROLL)) - centre
        squares = fma(values, values, squares)
    for i in range(whole, n, LANES):
        value = where(first_lanes(n - i), widest(load(x + i, n - i)) - centre, 0)
        rest = fma(value, value, rest)
    return total(squares) + total(rest)


@routine
def _inverse_deviation(x: Pointer, n: int, centre: float, eps: float, soon: Pointer) -> Any:
    return 1 / sqrt(_squared_distance(x, n, centre, soon) / n + eps)


@routine
def _summed(a: Pointer, b: Pointer, n: int, sums: Pointer) -> Pointer:
    for i in range(0, n, LANES):
        store(sums + i, load(a + i, n - i) + load(b + i, n - i), n - i)
    return sums


def rms_norm_rows(
    chunk: int,
    split: Split,
    n: int,
    x: Rows,
    residual: Any,
    weight: Pointer,
    eps: float,
    out: Pointer,
    sums: Any,
) -> None:
    for row in part(split, chunk):
        source = row_of(x, row)
        if residual is not None:
            source = _summed(source, row_of(residual, row), n, sums + row * n)
        scale = _inverse_deviation(source, n, 0.0, eps, out + row * n)
        for i in range(0, n, LANES):
            prefetch(row_of(x, row + 1) + i)
            value = load(source + i, n - i) * scale * load(weight + i, n - i)
            store(out + (row * n + i), value, n - i)


def layer_norm_rows(
    chunk: int,
    split: Split,
    n: int,
    x: Rows,
    residual: Any,
    weight: Pointer,
    bias: Any,
    eps: float,
    out: Pointer,
    sums: Any,
) -> None:
    for row in part(split, chunk):
        source = row_of(x, row)
        if residual is not None:
            source = _summed(source, row_of(residual, row), n, sums + row * n)
        mean = row_sum(source, n) / n
        scale = _inverse_deviation(source, n, mean, eps, out + row * n)
        # The mean in two parts, since its rounding error may be large beside the deviation.
        high = to("float32", mean)
        for i in range(0, n, LANES):
            prefetch(row_of(x, row + 1) + i)
            value = (load(source + i, n - i) - high - (mean - high)) * scale
            value *= load(weight + i, n - i)
            if bias is not None:
                value += load(bias + i, n - i)
            store(out + (row * n + i), value, n - i)


@routine
def _folded(values: Tile) -> Any:
    """The sum of four registers, widened."""
    pairs = halves(values, 0) + halves(values, 1)
    return widest(halves(pairs, 0) + halves(pairs, 1))


def softmax_rows(chunk: int, split: Split, n: int, x: Rows, out: Pointer) -> None:
    for row in part(split, chunk):
        source, target = row_of(x, row), out + row * n
        peak = maximum(row_peak(source, n)[0], LOWEST)
        sums, whole = zeros("float64"), n - n % STRETCH
        for i in range(0, whole, STRETCH):
            prefetch_rows(source + (x.stride + i), UNROLL, LANES)
            values = exp(load_row(source + i, UNROLL) - peak)
            store_tile(target + i, values, 0)
            sums += _folded(values)
        for i in range(whole, n, LANES):
            value = exp(where(first_lanes(n - i), load(source + i, n - i), -inf) - peak)
            store(target + i, value, n - i)
            sums += widest(value)
        mass = total(sums)
        scale = 0.0 if mass == 0 else 1 / mass
        for i in range(0, whole, STRETCH):
            prefetch_rows(target + (n + i), UNROLL, LANES)
            store_tile(target + i, load_row(target + i, UNROLL) * scale, 0)
        for i in range(whole, n, LANES):
            store(target + i, load(target + i, n - i) * scale, n - i)


def log_softmax_rows(chunk: int, split: Split, n: int, x: Rows, out: Pointer) -> None:
    for row in part(split, chunk):
        source, target = row_of(x, row), out + row * n
        peak = maximum(row_peak(source, n)[0], LOWEST)
        sums, whole = zeros("float64"), n - n % STRETCH
        for i in range(0, whole, STRETCH):
            prefetch_rows(source + (x.stride + i), UNROLL, LANES)
            sums += _folded(exp(load_row(source + i, UNROLL) - peak))
        for i in range(whole, n, LANES):
            sums += widest(exp(where(first_lanes(n - i), load(source + i, n - i), -inf) - peak))
        # The peak alone adds 1, so this floor changes only a row that is all -inf.
        log_mass = log(splat(to("float32", maximum(total(sums), 1.0))))
        for i in range(0, n, LANES):
            store(target + i, load(source + i, n - i) - peak - log_mass, n - i)


def variance_rows(chunk: int, split: Split, n: int, x: Rows, divisor: float, out: Pointer) -> None:
    for row in part(split, chunk):
        source = row_of(x, row)
        mean = row_sum(source, n) / n
        out[row] = _squared_distance(source, n, mean, row_of(x, row + 1)) / divisor


@lowers("rms_norm")
@lowers("add_rms_norm")
def rms_norm(
    plan: Plan,
    out: Ref,
    sums: Ref | None = None,
    *,
    x: Ref,
    weight: Ref,
    eps: float,
    residual: Ref | None = None,
) -> None:
    """With a `residual`, it is the norm of the sum, which goes to `sums`."""
    args = residual and as_rows(plan, residual), contiguous(plan, weight), eps, out, sums
    over_rows(plan, rms_norm_rows, 0.2 if residual else 0.15, x, *args)


@lowers("layer_norm")
def layer_norm(
    plan: Plan,
    out: Ref,
    sums: Ref | None = None,
    *,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    eps: float,
    residual: Ref | None = None,
) -> None:
    parameters = contiguous(plan, weight), bias and contiguous(plan, bias), eps
    args = residual and as_rows(plan, residual), *parameters, out, sums
    over_rows(plan, layer_norm_rows, 0.2, x, *args)


@lowers("softmax")
def softmax(plan: Plan, out: Ref, x: Ref, axis: int) -> None:
    with writing(plan, out.axis_last(axis), DataType.FLOAT32) as target:
        over_rows(plan, softmax_rows, 0.4, x.axis_last(axis), target)


@lowers("log_softmax")
def log_softmax(plan: Plan, out: Ref, x: Ref, axis: int) -> None:
    with writing(plan, out.axis_last(axis)) as target:
        over_rows(plan, log_softmax_rows, 0.4, x.axis_last(axis), target)


@lowers("var")
def var(plan: Plan, out: Ref, x: Ref, axis: Axes, keepdims: bool, correction: float) -> None:
    x, axis = with_one_axis(plan, x, axis)
    divisor = degrees_of_freedom(x.shape[axis], correction)
    over_rows(plan, variance_rows, 0.2, x.axis_last(axis), divisor, out)
