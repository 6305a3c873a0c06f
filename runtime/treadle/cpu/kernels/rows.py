"""Norms, softmax and reductions. Each row is one thread's work, in one fixed order."""

from math import inf, prod
from typing import Any

from treadle.cpu.kernels.strided import Rows, as_rows, axis_last, contiguous, row_of, writing
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Ref, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    exp,
    first_lanes,
    first_true,
    fma,
    how_many,
    largest,
    load,
    load_row,
    maximum,
    primitive,
    routine,
    splat,
    sqrt,
    store,
    to,
    total,
    where,
    zeros,
)
from treadle_interfaces import DataType

LOWEST = -3.4028234663852886e38
"""Stands for -inf as a running maximum, so that subtracting it from -inf is not NaN."""

_UNROLL = 4
_STRETCH = _UNROLL * LANES


@primitive
def _wide(x: Tile) -> Tile:
    """In the widest kind, where sums neither overflow nor drift."""
    return x.to("float64" if x.is_float else "int64")


@routine
def _sum(x: Pointer, n: int) -> Any:
    whole = n - n % _STRETCH
    rest = _wide(load(x, 0))
    sums = rest + zeros("int32", 1, _UNROLL)
    for i in range(0, whole, _STRETCH):
        sums += _wide(load_row(x + i, _UNROLL))
    for i in range(whole, n, LANES):
        rest += _wide(load(x + i, n - i))
    return total(sums) + total(rest)


@routine
def _inverse_deviation(x: Pointer, n: int, centre: float, eps: float) -> Any:
    """`1 / sqrt(mean((x - centre) ** 2) + eps)`."""
    whole = n - n % _STRETCH
    squares, rest = zeros("float64", 1, _UNROLL), zeros("float64")
    for i in range(0, whole, _STRETCH):
        values = _wide(load_row(x + i, _UNROLL)) - centre
        squares = fma(values, values, squares)
    for i in range(whole, n, LANES):
        value = where(first_lanes(n - i), _wide(load(x + i, n - i)) - centre, 0)
        rest = fma(value, value, rest)
    return 1 / sqrt((total(squares) + total(rest)) / n + eps)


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
            for i in range(0, n, LANES):
                value = load(source + i, n - i) + load(row_of(residual, row) + i, n - i)
                store(sums + (row * n + i), value, n - i)
            source = sums + row * n
        scale = _inverse_deviation(source, n, 0.0, eps)
        for i in range(0, n, LANES):
            value = load(source + i, n - i) * scale * load(weight + i, n - i)
            store(out + (row * n + i), value, n - i)


def layer_norm_rows(
    chunk: int, split: Split, n: int, x: Rows, weight: Pointer, bias: Any, eps: float, out: Pointer
) -> None:
    for row in part(split, chunk):
        source = row_of(x, row)
        mean = _sum(source, n) / n
        scale = _inverse_deviation(source, n, mean, eps)
        # The mean in two parts, since its rounding error may be large beside the deviation.
        high = to("float32", mean)
        for i in range(0, n, LANES):
            value = (load(source + i, n - i) - high - (mean - high)) * scale
            value *= load(weight + i, n - i)
            if bias is not None:
                value += load(bias + i, n - i)
            store(out + (row * n + i), value, n - i)


@routine
def _peak(x: Pointer, n: int) -> Any:
    """The largest of at least one value, and whether any is NaN, which then spoils the former."""
    whole = n - n % _STRETCH
    rest = splat(x[0])
    peaks, nans = rest + zeros("int32", 1, _UNROLL), 0
    for i in range(0, whole, _STRETCH):
        values = load_row(x + i, _UNROLL)
        peaks = maximum(peaks, values)
        nans += how_many(values != values)
    for i in range(whole, n, LANES):
        value = where(first_lanes(n - i), load(x + i, n - i), rest)
        rest = maximum(rest, value)
        nans += how_many(value != value)
    return maximum(largest(peaks), largest(rest)), nans > 0


@routine
def position_of_largest(x: Pointer, n: int) -> Any:
    peak, has_nan = _peak(x, n)
    for i in range(0, n, LANES):
        value = load(x + i, n - i)
        lane = first_true(((value != value) if has_nan else (value == peak)) & first_lanes(n - i))
        if lane < LANES:
            return i + lane
    return 0  # Only if another thread is writing the row.


def softmax_rows(chunk: int, split: Split, n: int, x: Rows, out: Pointer) -> None:
    for row in part(split, chunk):
        source, target = row_of(x, row), out + row * n
        peak = maximum(_peak(source, n)[0], LOWEST)
        sums = zeros("float64")
        for i in range(0, n, LANES):
            value = exp(where(first_lanes(n - i), load(source + i, n - i), -inf) - peak)
            store(target + i, value, n - i)
            sums += _wide(value)
        mass = total(sums)
        scale = 0.0 if mass == 0 else 1 / mass
        for i in range(0, n, LANES):
            store(target + i, load(target + i, n - i) * scale, n - i)


def sum_rows(chunk: int, split: Split, n: int, x: Rows, divisor: Any, out: Pointer) -> None:
    for row in part(split, chunk):
        if divisor is None:
            out[row] = _sum(row_of(x, row), n)
        else:
            out[row] = _sum(row_of(x, row), n) / divisor


def max_rows(chunk: int, split: Split, n: int, x: Rows, out: Pointer) -> None:
    for row in part(split, chunk):
        source = row_of(x, row)
        peak, has_nan = _peak(source, n)
        out[row] = source[position_of_largest(source, n)] if has_nan else peak


def argmax_rows(chunk: int, split: Split, n: int, x: Rows, out: Pointer) -> None:
    for row in part(split, chunk):
        out[row] = position_of_largest(row_of(x, row), n)


def _over_rows(plan: Plan, kernel: Any, cost: float, x: Ref, *args: Any) -> None:
    n = x.shape[-1]
    plan.over(kernel, prod(x.shape[:-1]), 15 + cost * n, n, as_rows(plan, x), *args)


@lowers("rms_norm")
def rms_norm(plan: Plan, out: Ref, x: Ref, weight: Ref, eps: float) -> None:
    _over_rows(plan, rms_norm_rows, 0.15, x, None, contiguous(plan, weight), eps, out, None)


@lowers("add_rms_norm")
def add_rms_norm(
    plan: Plan, out: Ref, sums: Ref, x: Ref, residual: Ref, weight: Ref, eps: float
) -> None:
    args = as_rows(plan, residual), contiguous(plan, weight), eps, out, sums
    _over_rows(plan, rms_norm_rows, 0.2, x, *args)


@lowers("layer_norm")
def layer_norm(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, eps: float) -> None:
    args = contiguous(plan, weight), bias and contiguous(plan, bias), eps, out
    _over_rows(plan, layer_norm_rows, 0.2, x, *args)


@lowers("softmax")
def softmax(plan: Plan, out: Ref, x: Ref, axis: int) -> None:
    with writing(plan, axis_last(out, axis), DataType.FLOAT32) as target:
        _over_rows(plan, softmax_rows, 0.4, axis_last(x, axis), target)


def _reduced(plan: Plan, x: Ref, axis: int | None) -> Ref:
    return contiguous(plan, x).reshaped(x.layout.size) if axis is None else axis_last(x, axis)


@lowers("sum")
def sum_(plan: Plan, out: Ref, x: Ref, axis: int | None, **_: object) -> None:
    _over_rows(plan, sum_rows, 0.08, _reduced(plan, x, axis), None, out)


@lowers("mean")
def mean(plan: Plan, out: Ref, x: Ref, axis: int | None, **_: object) -> None:
    x = _reduced(plan, x, axis)
    _over_rows(plan, sum_rows, 0.08, x, float(x.shape[-1]), out)


@lowers("max")
def max_(plan: Plan, out: Ref, x: Ref, axis: int | None, **_: object) -> None:
    _over_rows(plan, max_rows, 0.05, _reduced(plan, x, axis), out)


@lowers("argmax")
def argmax(plan: Plan, out: Ref, x: Ref, axis: int | None) -> None:
    _over_rows(plan, argmax_rows, 0.08, _reduced(plan, x, axis), out)
