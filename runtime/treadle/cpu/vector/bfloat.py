"""Products of bfloat16 pairs, where the processor has an instruction for them."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from treadle.cpu.vector.access import load, row_pointers
from treadle.cpu.vector.pointer import Pointer
from treadle.cpu.vector.tile import I16, LANES, Tile, combine, emit, intrinsic, shuffle


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    __hash__ = ir.Type.__hash__


def load_pairs(pointer: Pointer, rows: int, stride: int, valid: Any, count: Any) -> Tile:
    """Like `load_tile`, for one column. The bits of each lane are two bfloat16 values."""
    starts = row_pointers(pointer, rows, stride, valid)
    return Tile("float32", [[load(Pointer("float32", at.address), count).value] for at in starts])


def zip_pairs(starts: Iterable[Pointer], apart: Any) -> Tile:
    """A register for each start. A lane pairs an element with the one `apart` elements later."""
    halves, floats = ir.VectorType(I16, LANES), ir.VectorType(ir.FloatType(), LANES)
    in_turn = [at // 2 + at % 2 * LANES for at in range(2 * LANES)]
    zipped = (shuffle(at.read(halves), (at + apart).read(halves), in_turn) for at in starts)
    return Tile("float32", [[emit().bitcast(register, floats) for register in zipped]])


def spread_pairs(pointer: Pointer, rows: int, stride: int, valid: int | None = None) -> Tile:
    starts = row_pointers(pointer, rows, stride, valid)
    return Tile("float32", [[Pointer("float32", at.address)[0].vector().value] for at in starts])


def dot_pairs(a: Tile, b: Tile, sums: Tile) -> Tile:
    def dot(total: ir.Value, *sides: ir.Value) -> ir.Value:
        pairs = (emit().bitcast(side, ir.VectorType(_BFloat(), 2 * LANES)) for side in sides)
        return intrinsic("x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)

    return combine("float32", dot, sums, a, b)
