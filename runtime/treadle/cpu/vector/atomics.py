"""What threads need to share work: int64 cells with ordering, and calls by address."""

from typing import Any

from llvmlite import ir

from treadle.cpu.target import TARGET
from treadle.cpu.vector.bridge import primitive
from treadle.cpu.vector.pointer import Pointer
from treadle.cpu.vector.tile import I32, I64, Tile, emit, intrinsic


def _cell(pointer: Pointer) -> ir.Value:
    return emit().bitcast(pointer.address, I64.as_pointer())


def _word(value: Any) -> ir.Value:
    if isinstance(value, Pointer):
        return emit().ptrtoint(value.address, I64)
    return Tile.of(value, "int64").value


@primitive
def peek(cell: Pointer) -> Any:
    return Tile("int64", [[emit().load_atomic(_cell(cell), "acquire", 8, typ=I64)]])


@primitive
def publish(cell: Pointer, value: Any) -> None:
    emit().store_atomic(_word(value), _cell(cell), "release", 8)


@primitive
def exchange(cell: Pointer, value: int) -> Any:
    return Tile("int64", [[emit().atomic_rmw("xchg", _cell(cell), _word(value), "seq_cst")]])


@primitive
def fetch_add(cell: Pointer, amount: int) -> Any:
    return Tile("int64", [[emit().atomic_rmw("add", _cell(cell), _word(amount), "seq_cst")]])


@primitive
def pause() -> None:
    if TARGET.is_x86:
        intrinsic("x86.sse2.pause", ir.VoidType())
    elif TARGET.triple.startswith(("aarch64", "arm64")):
        intrinsic("aarch64.isb", ir.VoidType(), I32(15))


@primitive
def call(address: int, *args: Any) -> Any:
    """Call a C function whose arguments are integers or pointers."""
    function = emit().inttoptr(_word(address), ir.FunctionType(I64, [I64] * len(args)).as_pointer())
    return Tile("int64", [[emit().call(function, [_word(arg) for arg in args])]])
