"""Numba's types for tiles, pointers and statics, and their values on either side of a primitive."""

from collections.abc import Hashable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import models
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, register_model

from treadle.cpu.vector.pointer import ADDRESS, Pointer
from treadle.cpu.vector.tile import KINDS, LANES, Tile, emit

NO_VALUE = ADDRESS(None)
"""Stands in at run time for an argument whose type says everything, such as None or a static."""

_SCALAR_TYPES = {kind: types.bool_ if kind == "bool" else getattr(types, kind) for kind in KINDS}
_SCALAR_KINDS = {numba_type: kind for kind, numba_type in _SCALAR_TYPES.items()}


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str, rows: int, columns: int) -> None:
        self.kind, self.rows, self.columns = kind, rows, columns
        super().__init__(f"Tile({kind}, {rows}, {columns})")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


class StaticType(types.Type):  # type: ignore[misc]
    """Each value is a type of its own, so Numba specializes a function for it."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(repr(value))


@register_model(TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    """In LLVM, a tile is an array of its registers, row by row."""

    def __init__(self, manager: Any, tile: TileType) -> None:
        register = ir.VectorType(KINDS[tile.kind], LANES)
        super().__init__(manager, tile, ir.ArrayType(register, tile.rows * tile.columns))


register_model(PointerType)(models.OpaqueModel)
register_model(StaticType)(models.OpaqueModel)


@infer_getattr
class _StaticFieldType(AttributeTemplate):  # type: ignore[misc]
    key = StaticType

    def generic_resolve(self, static: StaticType, name: str) -> Any:
        value = getattr(static.value, name)
        # Numba has no literal type for floats.
        return types.float32 if isinstance(value, float) else types.literal(value)


@lower_getattr_generic(StaticType)  # type: ignore[untyped-decorator]
def _static_field(context: Any, builder: Any, static: StaticType, _: Any, name: str) -> ir.Value:
    value = getattr(static.value, name)
    return NO_VALUE if isinstance(value, str) else Tile.of(value).value


def from_numba(numba_type: Any, value: ir.Value) -> Any:
    """An argument as a primitive receives it."""
    if numba_type == types.none:
        return None
    if isinstance(numba_type, TileType):
        return _tile_from_array(numba_type, value)
    if isinstance(numba_type, PointerType):
        return Pointer(numba_type.element, value)
    if isinstance(numba_type, StaticType):
        return numba_type.value
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if isinstance(numba_type, types.Function):
        return numba_type.typing_key
    if isinstance(numba_type, types.BaseTuple):
        items = [
            from_numba(item_type, emit().extract_value(value, index))
            for index, item_type in enumerate(numba_type)
        ]
        is_named = hasattr(numba_type, "instance_class")
        return numba_type.instance_class(*items) if is_named else tuple(items)
    return Tile(_SCALAR_KINDS[numba_type], [[value]])


def to_numba(result: Any) -> tuple[Any, ir.Value]:
    """A primitive's result as a Numba type and value."""
    if result is None:
        return types.none, NO_VALUE
    if isinstance(result, Pointer):
        return PointerType(result.dtype), result.address
    tile = Tile.of(result)
    if tile.is_vector:
        return TileType(tile.kind, tile.rows, tile.columns), _array_from_tile(tile)
    return _SCALAR_TYPES[tile.kind], tile.value


def _tile_from_array(tile_type: TileType, array: ir.Value) -> Tile:
    rows, columns = tile_type.rows, tile_type.columns
    grid = [
        [emit().extract_value(array, row * columns + column) for column in range(columns)]
        for row in range(rows)
    ]
    return Tile(tile_type.kind, grid)


def _array_from_tile(tile: Tile) -> ir.Value:
    registers = [register for row in tile.grid for register in row]
    array = ir.Constant(ir.ArrayType(tile.value.type, len(registers)), ir.Undefined)
    for index, register in enumerate(registers):
        array = emit().insert_value(array, register, index)
    return array
