"""Teaches Numba to call primitives, routines, and the operators of tiles and pointers.

Numba asks two things of each call: its result's type, and later the instructions that compute it,
which it calls lowering.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.codegen import CodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer, infer_global, signature
from numba.extending import lower_builtin

from treadle.cpu.vector import bridge
from treadle.cpu.vector.frontend.values import PointerType, TileType, from_numba, to_numba
from treadle.cpu.vector.tile import emitting

Function: TypeAlias = Callable[..., Any]
Types: TypeAlias = tuple[Any, ...]
"""The Numba type of each argument."""

_ANY_ARGUMENTS = types.VarArg(types.Any)


def register_new_functions() -> None:
    """Tell Numba of each primitive and routine that was marked since the last call."""
    while bridge.new_primitives:
        _register_primitive(bridge.new_primitives.pop())
    while bridge.new_routines:
        _register_routine(bridge.new_routines.pop())
    cpu_target.typing_context.refresh()


def _register_typing(fn: Function, result_type: Callable[[Types], Any], literals: bool) -> None:
    """`result_type` gives None to decline a call. With `literals`, constants keep their values."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = fn
        prefer_literal = literals

        def generic(self, arg_types: Types, keywords: Any) -> Any:
            result = None if keywords else result_type(tuple(arg_types))
            return None if result is None else signature(result, *arg_types)

    infer_global(fn, types.Function(infer(Template)))


# Primitives


def _register_primitive(fn: Function) -> None:
    _register_typing(fn, partial(_primitive_result_type, fn), literals=True)
    lower_builtin(fn, _ANY_ARGUMENTS)(_primitive_lowering(fn))


def _run_primitive(
    fn: Function, builder: ir.IRBuilder, arg_types: Types, args: Sequence[ir.Value]
) -> tuple[Any, ir.Value]:
    """Emit `fn`'s instructions, and return its result's type and value."""
    with emitting(builder):
        return to_numba(fn(*map(from_numba, arg_types, args)))


@cache
def _primitive_result_type(fn: Function, arg_types: Types) -> Any:
    """Found by a dry run, so that a primitive needs no type rule of its own."""
    parameters = [cpu_target.target_context.get_value_type(each) for each in arg_types]
    draft = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "draft")
    builder = ir.IRBuilder(draft.append_basic_block())
    result_type, _ = _run_primitive(fn, builder, arg_types, draft.args)
    return result_type


def _primitive_lowering(fn: Function) -> Callable[..., ir.Value]:
    def lower(context: Any, builder: ir.IRBuilder, call: Any, args: Any) -> ir.Value:
        _, value = _run_primitive(fn, builder, call.args, args)
        return value

    return lower


# Routines


class _UnoptimizedLibrary(CodeLibrary):  # type: ignore[misc]
    """Collects Numba's LLVM IR as it is, so that each kernel is optimized once, as a whole."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.sources: dict[str, None] = {}
        """The text of each module, as an ordered set."""

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            if not function.is_declaration:
                function.attributes.add("alwaysinline")
        self.sources[str(module)] = None

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, _UnoptimizedLibrary):
            self.sources |= library.sources
        elif library.name != "nrt":  # Numba's runtime is for allocating, which kernels never do.
            self.sources[library.get_llvm_str()] = None

    def finalize(self, *_: object) -> None:
        raise NotImplementedError("These modules are linked by `compiler.optimized`.")

    get_function = get_llvm_str = get_asm_str = finalize


@cache
def lowered(fn: Function, arg_types: Types) -> Any:
    """Numba's `CompileResult` for a kernel or routine, taken as far as LLVM IR."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"  # Dividing by zero does not raise.
    return compiler.compile_extra(
        cpu_target.typing_context,
        cpu_target.target_context,
        fn,
        arg_types,
        return_type=None,
        flags=flags,
        locals={},
        library=_UnoptimizedLibrary(fn.__name__),
    )


def call_lowered(callee: Any, builder: ir.IRBuilder, args: Sequence[ir.Value]) -> ir.Value:
    """Emit a call of what `lowered` gave. Kernels never raise, so the status is dropped."""
    context = cpu_target.target_context
    _, value = context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, args)
    return value


def _register_routine(fn: Function) -> None:
    def result_type(arg_types: Types) -> Any:
        return lowered(fn, arg_types).signature.return_type

    def lower(context: Any, builder: ir.IRBuilder, call: Any, args: Any) -> ir.Value:
        callee = lowered(fn, call.args)
        context.add_linking_libs([callee.library])
        return call_lowered(callee, builder, args)

    _register_typing(fn, result_type, literals=False)
    lower_builtin(fn, _ANY_ARGUMENTS)(lower)


# Operators


def _register_operator(spelling: Function, fn: Function, patterns: Sequence[Types]) -> None:
    """Treat the operator `spelling` as the primitive `fn`, where its operands fit a pattern."""

    def result_type(arg_types: Types) -> Any:
        fits = any(all(map(isinstance, arg_types, pattern)) for pattern in patterns)
        return _primitive_result_type(fn, arg_types) if fits else None

    _register_typing(spelling, result_type, literals=False)
    for pattern in patterns:
        lower_builtin(spelling, *pattern)(_primitive_lowering(fn))


def _register_operators() -> None:
    """Each runs the method of that name on `Tile` or `Pointer`."""
    numbers = types.Number, types.Boolean
    tile_and_operand = [
        (TileType, TileType),
        *((TileType, number) for number in numbers),
        *((number, TileType) for number in numbers),
    ]
    for name in "add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift":
        plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
        _register_operator(plain, plain, tile_and_operand)
        _register_operator(in_place, plain, tile_and_operand)
    for comparison in operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne:
        _register_operator(comparison, comparison, tile_and_operand)
    for unary in operator.neg, operator.invert, abs:
        _register_operator(unary, unary, [(TileType,)])

    pointer_and_index = PointerType, types.Integer
    _register_operator(operator.add, operator.add, [pointer_and_index])
    _register_operator(operator.iadd, operator.add, [pointer_and_index])
    _register_operator(operator.getitem, operator.getitem, [pointer_and_index])
    assignments = [(*pointer_and_index, number) for number in numbers]
    _register_operator(operator.setitem, operator.setitem, assignments)


_register_operators()
