"""Arithmetic within and across lanes. Most of it takes scalars too."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir

from treadle.cpu.vector.bridge import primitive
from treadle.cpu.vector.pointer import Pointer
from treadle.cpu.vector.tile import (
    I32,
    LANES,
    Operand,
    Tile,
    combine,
    constant,
    emit,
    intrinsic,
    select,
    shuffle,
    unified,
)


@primitive
def where(condition: Any, chosen: Operand, otherwise: Operand) -> Tile:
    return select(condition, chosen, otherwise)


@primitive
def minimum(a: Any, b: Any) -> Any:
    """`a` if either is NaN."""
    a, b = unified(a, b)
    return select(b < a, b, a)


@primitive
def maximum(a: Any, b: Any) -> Any:
    """`a` if either is NaN."""
    a, b = unified(a, b)
    return select(b > a, b, a)


@primitive
def fma(a: Operand, b: Operand, c: Operand) -> Tile:
    """`a * b + c`, with one rounding wherever the processor can."""
    tiles = unified(a, b, c)
    return combine(
        tiles[0].kind, lambda *v: intrinsic("fmuladd", v[0].type, *v, of=[v[0].type]), *tiles
    )


def floor(x: Tile) -> Tile:
    return x.each(x.kind, lambda v: intrinsic("floor", v.type, v, of=[v.type]))


@primitive
def sqrt(x: Any) -> Any:
    return x.each(x.kind, lambda v: intrinsic("sqrt", v.type, v, of=[v.type]))


@primitive
def to(kind: str, x: Any) -> Any:
    return Tile.of(x, kind)


@primitive
def bits_as(kind: str, x: Any) -> Any:
    return x.bits_as(kind)


@primitive
def splat(x: Operand) -> Tile:
    return Tile.of(x).vector()


@primitive
def saturated(pointer: Pointer, x: Tile) -> Any:
    """`x`, made safe to store: floats bound for an integer dtype are clamped, and NaN is 0."""
    if not x.is_float or "int" not in pointer.dtype:
        return x
    bounds = np.iinfo(pointer.dtype)
    fits = (x > float(bounds.min)) & (x < float(bounds.max + 1))
    inside = select(fits, x, 0).to(pointer.kind)
    return select(
        x >= float(bounds.max + 1), bounds.max, select(x <= bounds.min, bounds.min, inside)
    )


@primitive
def lane_numbers() -> Tile:
    return Tile("int32", [[constant(ir.VectorType(I32, LANES), range(LANES))]])


@primitive
def first_lanes(count: int) -> Any:
    """True in the first `count` lanes."""
    return lane_numbers() < maximum(minimum(count, LANES), 0)


@primitive
def transposed(tile: Tile) -> Tile:
    """The grid of registers, transposed. Lanes stay where they are."""
    return Tile(tile.kind, list(zip(*tile.grid, strict=True)))


@primitive
def flipped(square: Tile) -> Tile:
    """A column of `LANES` registers, with lanes and rows exchanged."""
    rows = [Tile(square.kind, [row]) for row in square.grid]
    for _ in range(LANES.bit_length() - 1):
        pairs = map(interleave, rows[: LANES // 2], rows[LANES // 2 :])
        rows = [Tile(square.kind, [[value]]) for pair in pairs for value in pair.grid[0]]
    return Tile(square.kind, [row.grid[0] for row in rows])


def _fold(kind: str, registers: list[ir.Value], fn: Callable[[Tile, Tile], Tile]) -> ir.Value:
    """Reduce register i into lane i. The order of operations is the same for any number."""
    width = LANES
    while width > 1:
        low = [at for at in range(2 * LANES) if at % width < width // 2]
        halves = low, [at + width // 2 for at in low]
        pairs = zip(registers[::2], [*registers[1::2], registers[-1]], strict=False)
        registers = [
            fn(*(Tile(kind, [[shuffle(*pair, half)]]) for half in halves)).value for pair in pairs
        ]
        width //= 2
    return registers[0]


@primitive
def lane_sums(tile: Tile) -> Tile:
    """A column of registers: lane c of row r is the sum of the register at (r, c)."""
    return Tile(tile.kind, [[_fold(tile.kind, list(row), operator.add)] for row in tile.grid])


def _reduce(tile: Tile, fn: Callable[[Tile, Tile], Tile]) -> Tile:
    merged = reduce(fn, (Tile(tile.kind, [[value]]) for row in tile.grid for value in row))
    width = LANES
    while width > 1:
        width //= 2
        halves = (shuffle(merged.value, merged.value, range(at, at + width)) for at in (0, width))
        merged = fn(*(Tile(tile.kind, [[half]]) for half in halves))
    return Tile(tile.kind, [[emit().extract_element(merged.value, I32(0))]])


@primitive
def total(tile: Tile) -> Any:
    return _reduce(tile, operator.add)


@primitive
def product(tile: Tile) -> Any:
    return _reduce(tile, operator.mul)


@primitive
def largest(tile: Tile) -> Any:
    """The largest value in a tile that holds no NaN."""
    return _reduce(tile, maximum)


def _lane_bits(mask: ir.Value) -> ir.Value:
    return emit().zext(emit().bitcast(mask, ir.IntType(LANES)), I32)


@primitive
def how_many(mask: Tile) -> Any:
    counts = (intrinsic("ctpop", I32, _lane_bits(v), of=[I32]) for row in mask.grid for v in row)
    return Tile("int32", [[reduce(emit().add, counts)]]).to("int64")


@primitive
def true_lanes(mask: Tile) -> Any:
    """One bit for each lane of one register."""
    return Tile("int32", [[_lane_bits(mask.value)]]).to("int64")


@primitive
def lowest_bit(bits: Any) -> Any:
    return bits.each("int64", lambda v: intrinsic("cttz", v.type, v, ir.IntType(1)(0), of=[v.type]))


@primitive
def evens(pair: Tile) -> Tile:
    """Every other value of a row of two registers."""
    return Tile(pair.kind, [[shuffle(pair.at(0, 0), pair.at(0, 1), range(0, 2 * LANES, 2))]])


@primitive
def odds(pair: Tile) -> Tile:
    return Tile(pair.kind, [[shuffle(pair.at(0, 0), pair.at(0, 1), range(1, 2 * LANES, 2))]])


@primitive
def interleave(a: Tile, b: Tile) -> Tile:
    """The row of two registers whose `evens` are `a` and whose `odds` are `b`."""
    lanes = [at // 2 + at % 2 * LANES for at in range(2 * LANES)]
    return Tile(a.kind, [[shuffle(a.value, b.value, lanes[at : at + LANES]) for at in (0, LANES)]])


@primitive
def halves(row: Tile, which: int) -> Tile:
    """The first or second half of a row of registers."""
    width = row.columns // 2
    return Tile(row.kind, [row.grid[0][which * width : (which + 1) * width]])
