"""Makes tiles, pointers and compile-time constants known to Numba.

`@primitive` functions run while a kernel compiles, and emit instructions. `@routine` functions
are compiled by Numba, once for each set of argument types, and inlined.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.codegen import CodeLibrary
from numba.core.datamodel import models
from numba.core.registry import cpu_target
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    infer,
    infer_global,
    signature,
)
from numba.extending import infer_getattr, lower_builtin, lower_getattr_generic, register_model

from treadle.cpu.vector.pointer import ADDRESS, Pointer
from treadle.cpu.vector.tile import KINDS, LANES, Tile, emit, emitting

F = TypeVar("F", bound=Callable[..., Any])

_SCALARS = {kind: getattr(types, kind) for kind in KINDS if kind != "bool"} | {"bool": types.bool_}
_KIND_OF = {scalar: kind for kind, scalar in _SCALARS.items()}


@dataclass(frozen=True)
class Static:
    """An argument that is fixed at compile time. Kernels read its fields as literals."""


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str, rows: int, columns: int) -> None:
        self.kind, self.rows, self.columns = kind, rows, columns
        super().__init__(f"Tile({kind}, {rows}, {columns})")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


class StaticType(types.Type):  # type: ignore[misc]
    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(repr(value))


@register_model(TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: TileType) -> None:
        register = ir.VectorType(KINDS[tile.kind], LANES)
        super().__init__(manager, tile, ir.ArrayType(register, tile.rows * tile.columns))


register_model(PointerType)(models.OpaqueModel)
register_model(StaticType)(models.OpaqueModel)


@infer_getattr
class _StaticFields(AttributeTemplate):  # type: ignore[misc]
    key = StaticType

    def generic_resolve(self, static: StaticType, name: str) -> Any:
        value = getattr(static.value, name)
        return types.float32 if isinstance(value, float) else types.literal(value)


@lower_getattr_generic(StaticType)  # type: ignore[untyped-decorator]
def _lower_field(context: Any, builder: Any, static: StaticType, _: Any, name: str) -> ir.Value:
    value = getattr(static.value, name)
    return ADDRESS(None) if isinstance(value, str) else Tile.of(value).value


def _unpack(of: Any, value: ir.Value) -> Any:
    """A Numba value as a primitive receives it."""
    if isinstance(of, TileType):
        flat = [emit().extract_value(value, at) for at in range(of.rows * of.columns)]
        return Tile(of.kind, [flat[at : at + of.columns] for at in range(0, len(flat), of.columns)])
    if isinstance(of, PointerType):
        return Pointer(of.element, value)
    if isinstance(of, StaticType):
        return of.value
    if isinstance(of, types.Literal):
        return of.literal_value
    if isinstance(of, types.Function):
        return of.typing_key
    if isinstance(of, types.BaseTuple):
        items = [_unpack(item, emit().extract_value(value, at)) for at, item in enumerate(of)]
        return of.instance_class(*items) if hasattr(of, "instance_class") else tuple(items)
    return None if of == types.none else Tile(_KIND_OF[of], [[value]])


def _pack(result: Any) -> tuple[Any, ir.Value]:
    """A primitive's result as a Numba type and value."""
    if result is None:
        return types.none, ADDRESS(None)
    if isinstance(result, Pointer):
        return PointerType(result.dtype), result.address
    tile = Tile.of(result)
    if not tile.is_vector:
        return _SCALARS[tile.kind], tile.value
    flat = [value for row in tile.grid for value in row]
    packed = ir.Constant(ir.ArrayType(tile.value.type, len(flat)), ir.Undefined)
    for at, value in enumerate(flat):
        packed = emit().insert_value(packed, value, at)
    return TileType(tile.kind, tile.rows, tile.columns), packed


def _run(fn: Callable[..., Any], builder: Any, of: Sequence[Any], values: Any) -> tuple[Any, Any]:
    with emitting(builder):
        return _pack(fn(*map(_unpack, of, values)))


@cache
def _result_type(fn: Callable[..., Any], of: tuple[Any, ...]) -> Any:
    """Found by a dry run, so that a primitive needs no type rule of its own."""
    parameters = map(cpu_target.target_context.get_value_type, of)
    draft = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), list(parameters)), "draft")
    return _run(fn, ir.IRBuilder(draft.append_basic_block()), of, draft.args)[0]


def _declare(fn: Any, result_type: Callable[[tuple[Any, ...]], Any], literals: bool) -> None:
    class Template(AbstractTemplate):  # type: ignore[misc]
        key, prefer_literal = fn, literals

        def generic(self, args: tuple[Any, ...], keywords: Any) -> Any:
            result = None if keywords else result_type(tuple(args))
            return None if result is None else signature(result, *args)

    infer_global(fn, types.Function(infer(Template)))


def _lowering(fn: Callable[..., Any]) -> Callable[..., ir.Value]:
    return lambda context, builder, call, args: _run(fn, builder, call.args, args)[1]


def primitive(fn: F) -> F:
    _declare(fn, lambda args: _result_type(fn, args), literals=True)
    lower_builtin(fn, types.VarArg(types.Any))(_lowering(fn))
    return fn


def _operator(key: Any, fn: Any, *patterns: tuple[Any, ...]) -> None:
    def result_type(args: tuple[Any, ...]) -> Any:
        ours = any(all(map(isinstance, args, pattern)) for pattern in patterns)
        return _result_type(fn, args) if ours else None

    _declare(key, result_type, literals=False)
    for pattern in patterns:
        lower_builtin(key, *pattern)(_lowering(fn))


_NUMBERS = types.Number, types.Boolean
_BINARY = [(TileType, TileType)]
_BINARY += [pair for of in _NUMBERS for pair in ((TileType, of), (of, TileType))]
for _name in "add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift":
    for _spelling in f"__{_name}__", f"__i{_name}__":
        _operator(getattr(operator, _spelling), getattr(operator, f"__{_name}__"), *_BINARY)
for _comparison in operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne:
    _operator(_comparison, _comparison, *_BINARY)
for _unary in operator.neg, operator.invert, abs:
    _operator(_unary, _unary, (TileType,))
for _addition in operator.add, operator.iadd:
    _operator(_addition, operator.add, (PointerType, types.Integer))
_operator(operator.getitem, operator.getitem, (PointerType, types.Integer))
_operator(
    operator.setitem, operator.setitem, *((PointerType, types.Integer, of) for of in _NUMBERS)
)


class Modules(CodeLibrary):  # type: ignore[misc]
    """Collects Numba's LLVM IR as it is, so that each kernel is optimized once, as a whole."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.sources: dict[str, None] = {}

    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            if not function.is_declaration:
                function.attributes.add("alwaysinline")
        self.sources[str(module)] = None

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, Modules):
            self.sources |= library.sources
        elif library.name != "nrt":  # Kernels never allocate.
            self.sources[library.get_llvm_str()] = None

    def finalize(self, *_: object) -> None:
        raise NotImplementedError("These modules are linked by `compiler.build`.")

    get_function = get_llvm_str = get_asm_str = finalize


@cache
def lowered(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Numba's `CompileResult`, taken as far as LLVM IR."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, fn, args, None, flags, {}, Modules(fn.__name__))


def call_lowered(result: Any, builder: ir.IRBuilder, args: Sequence[ir.Value]) -> ir.Value:
    context = cpu_target.target_context
    return context.call_internal_no_propagate(builder, result.fndesc, result.signature, args)[1]


def routine(fn: F) -> F:
    def lower(context: Any, builder: Any, call: Any, args: Any) -> ir.Value:
        result = lowered(fn, call.args)
        context.add_linking_libs([result.library])
        return call_lowered(result, builder, args)

    _declare(fn, lambda args: lowered(fn, args).signature.return_type, literals=False)
    lower_builtin(fn, types.VarArg(types.Any))(lower)
    return fn
