"""Products of bfloat16 pairs, where the processor has an instruction for them."""

from typing import Any

from llvmlite import ir

from treadle.cpu.target import TARGET
from treadle.cpu.vector.access import load, row_pointers
from treadle.cpu.vector.pointer import Pointer
from treadle.cpu.vector.tile import LANES, Tile, combine, emit, intrinsic

HAS_BFLOAT_DOT = LANES == 16 and "+avx512bf16" in TARGET.features.split(",")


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


def spread_pairs(pointer: Pointer, rows: int, stride: int, valid: int) -> Tile:
    starts = row_pointers(pointer, rows, stride, valid)
    return Tile("float32", [[Pointer("float32", at.address)[0].vector().value] for at in starts])


def dot_pairs(a: Tile, b: Tile, sums: Tile) -> Tile:
    def dot(total: ir.Value, *sides: ir.Value) -> ir.Value:
        pairs = (emit().bitcast(side, ir.VectorType(_BFloat(), 2 * LANES)) for side in sides)
        return intrinsic("x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)

    return combine("float32", dot, sums, a, b)
