"""Byte products and table lookups: the primitives that differ between instruction sets."""

from collections.abc import Iterable, Sequence
from functools import reduce

from llvmlite import ir

from treadle.cpu.target import TARGET
from treadle.cpu.vector.pointer import Pointer
from treadle.cpu.vector.tile import (
    I8,
    I16,
    I32,
    LANES,
    Tile,
    combine,
    constant,
    emit,
    intrinsic,
    shaped_like,
    shuffle,
)

_BYTES, _HALVES, _WORDS = (ir.VectorType(of, LANES * 32 // of.width) for of in (I8, I16, I32))
_WIDTH = str(32 * LANES)

SUMS_PAIRS = TARGET.isa in ("avx2", "avx512")
"""Whether byte products are first added in pairs, in 16 bits. Codes above 127 would overflow."""


def code_bias(largest: int) -> int:
    """What must come off codes up to `largest`, since only VNNI takes them all unsigned."""
    return 128 if largest > 127 and not TARGET.isa.endswith("vnni") else 0


def _as_bytes(register: ir.Value) -> ir.Value:
    return emit().bitcast(register, _BYTES)


def _x86(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    family = f"x86.avx512.{name}.512" if LANES == 16 else f"x86.avx2.{name}"
    return intrinsic(family, result, *args)


def _dot4(total: ir.Value, codes: ir.Value, values: ir.Value) -> ir.Value:
    if TARGET.isa.endswith("vnni"):
        args = total, _as_bytes(codes), _as_bytes(values)
        return intrinsic(f"x86.avx512.vpdpbusd.{_WIDTH}", _WORDS, *args)
    if TARGET.isa == "arm-dotprod":
        args = total, _as_bytes(codes), _as_bytes(values)
        return intrinsic("aarch64.neon.sdot", _WORDS, *args, of=[_WORDS, _BYTES])
    # Two signed bytes' products at a time, in 16-bit lanes, which every vector unit multiplies.
    builder, eight, sixteen = emit(), constant(_HALVES, 8), constant(_WORDS, 16)
    halves = [builder.bitcast(register, _HALVES) for register in (codes, values)]
    even = builder.mul(*(builder.ashr(builder.shl(half, eight), eight) for half in halves))
    odd = builder.mul(*(builder.ashr(half, eight) for half in halves))
    pairs = builder.bitcast(builder.add(even, odd), _WORDS)
    sums = builder.ashr(builder.shl(pairs, sixteen), sixteen), builder.ashr(pairs, sixteen)
    return reduce(builder.add, sums, total)


def _pair_sums(codes: ir.Value, values: ir.Value) -> ir.Value:
    name = "pmaddubs.w" if LANES == 16 else "pmadd.ub.sw"
    return _x86(name, _HALVES, _as_bytes(codes), _as_bytes(values))


def _pinned(tile: Tile) -> Tile:
    """The same value, computed by this point.

    Left free, LLVM finishes one row of a tile before it starts the next, and so has to keep all
    of a group's weights on the stack.
    """
    if tile.rows == 1 or TARGET.registers > 16:
        return tile
    signature = ir.FunctionType(tile.value.type, [tile.value.type])
    return tile.each(tile.kind, lambda v: emit().asm(signature, "", "=v,0", [v], side_effect=True))


def dot_bytes(total: Tile, terms: Iterable[tuple[Tile, Tile]], largest: int) -> Tile:
    """Add to each lane the products of its 4 codes, less `code_bias`, and 4 signed bytes."""
    if not SUMS_PAIRS:
        flip = 0x80808080 if code_bias(largest) else 0
        # A small tile alone would wait on the instruction's latency, so it takes turns with others.
        chains = [total, *[total & 0] * (total.rows == 1)]
        for codes, values in terms:
            chains.append(combine("int32", _dot4, chains.pop(0), codes ^ flip, values))
        return reduce(Tile.__add__, chains)

    def widened(pairs: ir.Value) -> ir.Value:
        return _x86("pmaddw.d" if LANES == 16 else "pmadd.wd", _WORDS, pairs, constant(_HALVES, 1))

    # Stay in 16 bits for as many terms as cannot overflow them.
    room = 32767 // (2 * 128 * largest)
    held, count = None, 0
    for codes, values in terms:
        pairs = combine("int32", _pair_sums, codes, values)
        held = pairs if held is None else combine("int32", emit().add, held, pairs)
        count += 1
        if count == room:
            total, held, count = _pinned(total + held.each("int32", widened)), None, 0
        else:
            held = _pinned(held)
    return total if held is None else total + held.each("int32", widened)


def store_bytes(pointer: Pointer, row: Tile) -> None:
    """Store each lane's low byte. A whole row narrows in fewer instructions than its registers."""
    parts = row.grid[0]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(a, b, range(2 * a.type.count)) for a, b in pairs]
    pointer.write(emit().trunc(parts[0], shaped_like(parts[0], I8)))


def look_up_bytes(table: Sequence[int], codes: Tile) -> Tile:
    """Replace each byte, which is below 16, by its entry."""

    def look_up(register: ir.Value) -> ir.Value:
        args = constant(_BYTES, list(table) * (LANES // 4)), _as_bytes(register)
        if TARGET.isa == "arm-dotprod":
            found = intrinsic("aarch64.neon.tbl1", _BYTES, *args, of=[_BYTES])
        elif TARGET.isa != "portable":
            found = _x86("pshuf.b", _BYTES, *args)
        else:
            found = _BYTES(None)
            for code, entry in enumerate(table):
                matches = emit().icmp_signed("==", args[1], constant(_BYTES, code))
                found = emit().select(matches, constant(_BYTES, entry), found)
        return emit().bitcast(found, _WORDS)

    return codes.each("int32", look_up)
