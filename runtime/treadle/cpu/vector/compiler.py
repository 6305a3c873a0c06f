"""From a Python kernel to object code."""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import llvmlite.binding as llvm

from treadle.cpu.target import TARGET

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
    from treadle.cpu.vector import frontend

    with frontend.lock:
        module, *others = map(llvm.parse_assembly, frontend.modules(fn, kinds, symbol))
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


def object_code(fn: Callable[..., Any], kinds: Kinds, symbol: str) -> bytes:
    from treadle.cpu.vector import frontend

    with frontend.lock:
        return bytes(machine().emit_object(optimized(fn, kinds, symbol)))
