"""Typed addresses, and how each dtype widens into a register and narrows back."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from treadle.cpu.target import TARGET
from treadle.cpu.vector.tile import I8, I16, I32, KINDS, Operand, Tile, emit, select, shaped_like

ADDRESS = I8.as_pointer()

# For each dtype: its type in memory, its size, and the kind of register that holds it.
DTYPES = {
    "bool": (I8, 1, "int32"),
    "uint8": (I8, 1, "int32"),
    "int8": (I8, 1, "int32"),
    "int16": (I16, 2, "int32"),
    "int32": (I32, 4, "int32"),
    "uint32": (I32, 4, "int64"),
    "int64": (KINDS["int64"], 8, "int64"),
    "float16": (I16, 2, "float32"),
    "bfloat16": (I16, 2, "float32"),
    "float32": (KINDS["float32"], 4, "float32"),
    "float64": (KINDS["float64"], 8, "float64"),
}

# Elsewhere LLVM would call a runtime library that may not be there.
_NATIVE_HALF = TARGET.isa != "portable"


class Pointer:
    """The address of elements of one dtype. It need not be aligned."""

    def __init__(self, dtype: str, address: ir.Value) -> None:
        self.dtype, self.address = dtype, address
        self.element, self.itemsize, self.kind = DTYPES[dtype]

    def __add__(self, elements: Tile | int) -> Pointer:
        offset = Tile.of(elements, "int64") * self.itemsize
        return Pointer(self.dtype, emit().gep(self.address, [offset.value]))

    def __getitem__(self, index: Any) -> Any:
        return self.widen((self + index).read(self.element))

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index).write(self.narrow(value))

    def read(self, of: ir.Type) -> ir.Value:
        return emit().load(emit().bitcast(self.address, of.as_pointer()), align=1, typ=of)

    def write(self, value: ir.Value) -> ir.Value:
        return emit().store(value, emit().bitcast(self.address, value.type.as_pointer()), align=1)

    def widen(self, stored: ir.Value) -> Tile:
        builder, wide = emit(), shaped_like(stored, KINDS[self.kind])
        if self.dtype == "float16" and _NATIVE_HALF:
            half = builder.bitcast(stored, shaped_like(stored, ir.HalfType()))
            return Tile("float32", [[builder.fpext(half, wide)]])
        if self.dtype in ("float16", "bfloat16"):
            bits = Tile("int32", [[builder.zext(stored, shaped_like(stored, I32))]])
            return _from_half(bits) if self.dtype == "float16" else (bits << 16).bits_as("float32")
        if stored.type != wide:
            stored = (builder.sext if self.dtype.startswith("int") else builder.zext)(stored, wide)
        return Tile(self.kind, [[stored]])

    def narrow(self, operand: Operand) -> ir.Value:
        """Floats round to nearest even, and integers wrap."""
        value = Tile.of(Tile.of(operand, "bool") if self.dtype == "bool" else operand, self.kind)
        builder, stored = emit(), shaped_like(value.value, self.element)
        if self.dtype == "float16" and _NATIVE_HALF:
            half = builder.fptrunc(value.value, shaped_like(value.value, ir.HalfType()))
            return builder.bitcast(half, stored)
        if self.dtype in ("float16", "bfloat16"):
            value = _to_half(value) if self.dtype == "float16" else _to_bfloat(value)
        return value.value if value.value.type == stored else builder.trunc(value.value, stored)


def _to_bfloat(value: Tile) -> Tile:
    bits = value.bits_as("int32")
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    return select(value == value, rounded, bits | 0x400000) >> 16


def _from_half(bits: Tile) -> Tile:
    shifted = (bits & 0x7FFF) << 13
    subnormal = ((bits & 0x3FF).to("float32") * 2.0**-24).bits_as("int32")
    rebiased = shifted + select(shifted >= 31 << 23, Tile.of(224 << 23, "int32"), 112 << 23)
    return (select(shifted < 1 << 23, subnormal, rebiased) | (bits & 0x8000) << 16).bits_as(
        "float32"
    )


def _to_half(value: Tile) -> Tile:
    size = abs(value)
    bits = size.bits_as("int32")
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Beside 0.5, a float32's last bit is worth as much as a subnormal float16's.
    subnormal = (size + 0.5).bits_as("int32") - (126 << 23)
    result = select(size >= 65520.0, 0x7C00, select(size < 2.0**-14, subnormal, normal))
    return select(size == size, result, 0x7E00) | value.bits_as("int32") >> 16 & 0x8000
