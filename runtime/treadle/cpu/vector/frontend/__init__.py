"""From a Python kernel to LLVM IR. Numba does the work, and is imported only to compile."""

import os
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from treadle.cpu.target import TARGET
from treadle.cpu.vector.bridge import Static
from treadle.cpu.vector.compiler import MEMBER, Kinds
from treadle.cpu.vector.frontend.calls import call_lowered, lowered, register_new_functions
from treadle.cpu.vector.frontend.values import NO_VALUE, PointerType, StaticType
from treadle.cpu.vector.pointer import ADDRESS, Pointer
from treadle.cpu.vector.tile import I64, Tile, emit, emitting

lock = global_compiler_lock
"""To be held while compiling."""

if hasattr(os, "register_at_fork"):  # A child must not inherit half a compilation.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


def modules(fn: Callable[..., Any], kinds: Kinds, symbol: str) -> list[str]:
    """LLVM modules that together define `int64 symbol(cells, operands, chunk, member)`."""
    register_new_functions()
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(I64, [ADDRESS, ADDRESS, I64, I64]), symbol)
    entry.attributes.add("nounwind")
    # Or a register that is spilled may straddle two cache lines.
    entry.attributes.alignstack = 4 * TARGET.lanes
    cells, operands, chunk, member = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())
    if kinds is None:
        args = [(PointerType("int64"), table) for table in (cells, operands)]
    else:
        with emitting(builder):
            unread = (Pointer("int64", cells)[index] for index in count())
            args = [_decode(kind, unread, Pointer("int64", operands), member) for kind in kinds]
    arg_types, values = zip((types.int64, chunk), *args, strict=True)
    kernel = lowered(fn, arg_types)
    returned = call_lowered(kernel, builder, values)
    builder.ret(returned if returned.type == I64 else I64(0))
    return [str(module), *kernel.library.sources]


def _decode(
    kind: Any, cells: Iterator[Tile], operands: Pointer, member: ir.Value
) -> tuple[Any, ir.Value]:
    """The inverse of `encode`, as native code: an argument's Numba type and value."""
    if kind == MEMBER:
        return types.int64, member
    if kind in ("int64", "float64"):
        return getattr(types, kind), next(cells).bits_as(kind).value
    if isinstance(kind, str):
        slot, offset = next(cells), next(cells)
        address = operands[slot] + offset
        return PointerType(kind.removesuffix("*")), emit().inttoptr(address.value, ADDRESS)
    if isinstance(kind, tuple):
        tuple_class, *item_kinds = kind
        items = [_decode(item, cells, operands, member) for item in item_kinds]
        item_types, values = zip(*items, strict=True)
        tuple_type = types.BaseTuple.from_types(item_types, tuple_class)
        return tuple_type, cpu_target.target_context.make_tuple(emit(), tuple_type, values)
    if isinstance(kind, Static):
        return StaticType(kind), NO_VALUE
    return cpu_target.typing_context.resolve_value_type(kind), NO_VALUE
