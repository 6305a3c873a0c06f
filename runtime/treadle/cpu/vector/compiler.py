"""From a Python kernel to object code."""

import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeAlias

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from treadle.cpu.target import TARGET
from treadle.cpu.vector.bridge import PointerType, Static, StaticType, call_lowered, lowered
from treadle.cpu.vector.pointer import ADDRESS, Pointer
from treadle.cpu.vector.tile import I64, Tile, emit, emitting

Kinds: TypeAlias = tuple[Any, ...] | None
"""What `encode` gave for each argument, or None for a function that takes the raw tables."""


MEMBER = "member"
"""As an argument: which of the team's threads is running the chunk, counted from 0."""


def encode(arg: Any, cells: list[int], pointers: list[int]) -> Any:
    """Append an argument's cells, note where its pointers are, and return its specialization."""
    if isinstance(arg, int):
        cells.append(int(arg))
        return "int64"
    if isinstance(arg, float):
        cells.append(struct.unpack("q", struct.pack("d", arg))[0])
        return "float64"
    if hasattr(arg, "slot"):  # `offset` bytes past the operand table's entry `slot`.
        pointers.append(len(cells))
        cells += arg.slot, arg.offset
        return f"{arg.dtype}*"
    if isinstance(arg, tuple):
        return type(arg), *(encode(item, cells, pointers) for item in arg)
    return arg  # None, MEMBER, a Static or a primitive.


def _decode(kind: Any, cells: Iterator[Tile], operands: Pointer) -> tuple[Any, ir.Value]:
    """The inverse of `encode`, as native code: an argument's Numba type and value."""
    if kind == MEMBER:
        return types.int64, emit().function.args[3]
    if kind in ("int64", "float64"):
        return getattr(types, kind), next(cells).bits_as(kind).value
    if isinstance(kind, str):
        address = operands[next(cells)] + next(cells)
        return PointerType(kind.removesuffix("*")), emit().inttoptr(address.value, ADDRESS)
    if isinstance(kind, tuple):
        of, values = zip(*(_decode(item, cells, operands) for item in kind[1:]), strict=True)
        whole = types.BaseTuple.from_types(of, kind[0])
        return whole, cpu_target.target_context.make_tuple(emit(), whole, values)
    if isinstance(kind, Static):
        return StaticType(kind), ADDRESS(None)
    return cpu_target.typing_context.resolve_value_type(kind), ADDRESS(None)


def _entry_point(fn: Callable[..., Any], kinds: Kinds, symbol: str) -> list[str]:
    """Modules that define `int64 symbol(cells, operands, chunk, member)`."""
    cpu_target.typing_context.refresh()
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(I64, [ADDRESS, ADDRESS, I64, I64]), symbol)
    entry.attributes.add("nounwind")
    builder = ir.IRBuilder(entry.append_basic_block())
    with emitting(builder):
        cells, operands = (Pointer("int64", arg) for arg in entry.args[:2])
        stream = (cells[at] for at in range(1 << 16))
        if kinds is None:
            args = [(PointerType("int64"), arg) for arg in entry.args[:2]]
        else:
            args = [_decode(kind, stream, operands) for kind in kinds]
    of, values = zip((types.int64, entry.args[2]), *args, strict=True)
    result = lowered(fn, of)
    returned = call_lowered(result, builder, values)
    builder.ret(returned if returned.type == I64 else I64(0))
    return [str(module), *result.library.sources]


@cache
def machine() -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(TARGET.triple).create_target_machine(
        cpu=TARGET.cpu,
        features=TARGET.features,
        opt=2,
        reloc="static" if TARGET.is_x86 else "default",
        jit=True,
    )


def optimized(fn: Callable[..., Any], kinds: Kinds, symbol: str) -> llvm.ModuleRef:
    """One kernel, specialized for its arguments, with everything inlined."""
    with global_compiler_lock:
        module, *others = map(llvm.parse_assembly, _entry_point(fn, kinds, symbol))
        for part in module, *others:
            part.triple, part.data_layout = TARGET.triple, str(machine().target_data)
        for part in others:
            module.link_in(part)
        for value in *module.functions, *module.global_variables:
            if not value.is_declaration and value.name != symbol:
                value.linkage = "internal"
        # Kernels choose their own vectors and unrolling; LLVM's would only cost compile time.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_interleaving = tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(machine(), tuning)
        passes.getModulePassManager().run(module, passes)
        return module
