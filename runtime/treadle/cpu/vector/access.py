"""Loads and stores. Given a `count` below `LANES`, they touch no memory past that many elements."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from treadle.cpu.target import TARGET
from treadle.cpu.vector.bridge import primitive
from treadle.cpu.vector.lanes import first_lanes, minimum
from treadle.cpu.vector.pointer import ADDRESS, DTYPES, Pointer
from treadle.cpu.vector.tile import (
    I32,
    I64,
    LANES,
    Operand,
    Tile,
    constant,
    either,
    emit,
    intrinsic,
    repeated,
)


@primitive
def stack(dtype: str, count: int) -> Pointer:
    """Memory for a fixed number of elements, for as long as the routine runs."""
    builder = emit()
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(DTYPES[dtype][0], count))
        memory.align = 64
    return Pointer(dtype, builder.bitcast(memory, ADDRESS))


@primitive
def pointer_to(dtype: str, address: Any) -> Pointer:
    """From a pointer of another dtype, or from an integer."""
    if isinstance(address, Pointer):
        return Pointer(dtype, address.address)
    return Pointer(dtype, emit().inttoptr(Tile.of(address).value, ADDRESS))


@primitive
def prefetch(pointer: Pointer, lines: int = 1) -> None:
    for line in range(lines):
        address = (Pointer("uint8", pointer.address) + 64 * line).address
        intrinsic("prefetch", ir.VoidType(), address, I32(0), I32(3), I32(1), of=[ADDRESS])


def _by_count(count: Any, whole: Callable[[], Any], partial: Callable[[Any], Any]) -> ir.Value:
    if count is None or (isinstance(count, int) and count >= LANES):
        return whole()
    is_whole = (Tile.of(count) >= LANES).value
    return either(is_whole, whole, lambda: partial(first_lanes(count).value))


def _read(pointer: Pointer, count: Any) -> ir.Value:
    of = ir.VectorType(pointer.element, LANES)

    def partial(mask: ir.Value) -> ir.Value:
        args = pointer.address, I32(1), mask, of(None)
        return intrinsic("masked.load", of, *args, of=[of, ADDRESS])

    return _by_count(count, lambda: pointer.read(of), partial)


@primitive
def load(pointer: Pointer, count: int | None = None) -> Tile:
    """One register. The lanes from `count` on hold zeros."""
    return pointer.widen(_read(pointer, count))


@primitive
def store(pointer: Pointer, value: Operand, count: int | None = None) -> None:
    stored = pointer.narrow(Tile.of(value).vector())

    def partial(mask: ir.Value) -> ir.Value:
        args = stored, pointer.address, I32(1), mask
        return intrinsic("masked.store", ir.VoidType(), *args, of=[stored.type, ADDRESS])

    _by_count(count, lambda: pointer.write(stored), partial)


def stream_out(pointer: Pointer, value: Tile) -> None:
    """Store one register at an aligned address, without first reading the line into the cache."""
    instruction = pointer.write(pointer.narrow(value.vector()))
    instruction.align = LANES * min(pointer.itemsize, 4)
    instruction.set_metadata("nontemporal", emit().module.add_metadata([I32(1)]))


@primitive
def end_streams() -> None:
    """Other threads may read what `stream_out` stored only after this."""
    if TARGET.is_x86:
        intrinsic("x86.sse.sfence", ir.VoidType())


def _read_apart(pointer: Pointer, element: ir.Type, stride: int, count: int) -> ir.Value:
    """The lanes from `count` on repeat the last."""
    lanes = Tile("int64", [[constant(ir.VectorType(I64, LANES), range(LANES))]])
    offsets = minimum(lanes, Tile.of(count) - 1) * (Tile.of(stride) * pointer.itemsize)
    return _read_at(pointer, element, offsets)


def _read_at(pointer: Pointer, element: ir.Type, offsets: Tile) -> ir.Value:
    """`offsets` are in bytes."""
    start = Tile("int64", [[emit().ptrtoint(pointer.address, I64)]])
    addresses = emit().inttoptr((offsets + start).value, ir.VectorType(ADDRESS, LANES))
    of = ir.VectorType(element, LANES)
    args = addresses, I32(1), first_lanes(LANES).value, of(None)
    return intrinsic("masked.gather", of, *args, of=[of, addresses.type])


@primitive
def gather_at(pointer: Pointer, indices: Tile) -> Tile:
    """The element at each lane's index."""
    return pointer.widen(_read_at(pointer, pointer.element, indices.to("int64") * pointer.itemsize))


@primitive
def gather_words(pointer: Pointer, stride: int, count: int) -> Tile:
    """The 32 bits at each of `count` places, `stride` elements apart."""
    return Tile("int32", [[_read_apart(pointer, I32, stride, count)]])


@primitive
def gather(pointer: Pointer, stride: Any, count: int) -> Tile:
    """Like `load`, for elements `stride` apart. The lanes from `count` on are arbitrary."""
    step = Tile.of(stride)

    def not_adjacent() -> ir.Value:
        return either(
            (step == 0).value,
            lambda: repeated(pointer.read(pointer.element)),
            lambda: _read_apart(pointer, pointer.element, stride, count),
        )

    if isinstance(stride, int) and stride in (0, 1):
        return load(pointer, count) if stride else Tile.of(pointer[0]).vector()
    return pointer.widen(either((step == 1).value, lambda: _read(pointer, count), not_adjacent))


@primitive
def scatter(pointer: Pointer, stride: int, value: Tile, count: int) -> None:
    """Like `store`, for elements `stride` apart."""
    if isinstance(stride, int) and stride == 1:
        store(pointer, value, count)
        return
    from numba.core.cgutils import for_range  # Only a process that compiles imports Numba.

    builder = emit()
    with builder.if_else((Tile.of(stride) == 1).value, likely=True) as (adjacent, apart):
        with adjacent:
            store(pointer, value, count)
        with apart:
            spilled = stack(pointer.dtype, LANES)
            store(spilled, value)
            with for_range(builder, Tile.of(minimum(count, LANES)).value) as loop:
                lane = Tile("int64", [[loop.index]])
                (pointer + lane * stride).write((spilled + lane).read(pointer.element))


def row_pointers(pointer: Pointer, rows: int, stride: int, valid: int | None) -> list[Pointer]:
    """Rows from `valid` on repeat the last valid one, so a partial tile needs no other code."""
    index: Any = range(rows)
    if valid is not None:
        index = [minimum(row, Tile.of(valid) - 1) if row else 0 for row in index]
    return [pointer + Tile.of(stride) * row for row in index]


@primitive
def zeros(kind: str, rows: int = 1, columns: int = 1) -> Tile:
    return Tile(kind, [[Tile.of(0, kind).vector().value] * columns] * rows)


@primitive
def load_row(pointer: Pointer, columns: int) -> Tile:
    """A row of consecutive registers."""
    return load_tile(pointer, 1, columns, 0)


@primitive
def load_tile(
    pointer: Pointer,
    rows: int,
    columns: int,
    stride: int,
    valid: int | None = None,
    count: int | None = None,
) -> Tile:
    """Rows of consecutive registers, `stride` elements apart, each `count` elements long."""
    grid = [
        [load(row + c * LANES, _less(count, c * LANES)).value for c in range(columns)]
        for row in row_pointers(pointer, rows, stride, valid)
    ]
    return Tile(pointer.kind, grid)


@primitive
def load_at(pointer: Pointer, offsets: Pointer, columns: int) -> Tile:
    """A row of registers, from the element offsets in a table."""
    return Tile(pointer.kind, [[load(pointer + offsets[c]).value for c in range(columns)]])


@primitive
def spread(pointer: Pointer, rows: int, stride: int, valid: int | None = None) -> Tile:
    """A column of registers, each filled with one element."""
    grid = [[row[0].vector().value] for row in row_pointers(pointer, rows, stride, valid)]
    return Tile(pointer.kind, grid)


@primitive
def store_tile(
    pointer: Pointer,
    tile: Tile,
    stride: int,
    valid: int | None = None,
    count: int | None = None,
    pitch: int = LANES,
) -> None:
    """Store the first `valid` rows. Within a row, registers start `pitch` elements apart."""
    for r, row in enumerate(row_pointers(pointer, tile.rows, stride, None)):
        with emit().if_then((Tile.of(tile.rows if valid is None else valid) > r).value):
            for c in range(tile.columns):
                register = Tile(tile.kind, [[tile.at(r, c)]])
                store(row + Tile.of(pitch) * c, register, _less(count, c * LANES))


@primitive
def scatter_tile(
    pointer: Pointer, column: Tile, stride: int, step: int, valid: int, count: int
) -> None:
    """Like `store_tile` for one column of registers, with lanes `step` elements apart."""
    for r, row in enumerate(row_pointers(pointer, column.rows, stride, None)):
        with emit().if_then((Tile.of(valid) > r).value):
            scatter(row, step, Tile(column.kind, [column.grid[r]]), count)


def _less(count: Any, used: int) -> Any:
    return None if count is None else count - used


@primitive
def prefetch_rows(pointer: Pointer, rows: int, stride: int) -> None:
    for row in row_pointers(pointer, rows, stride, None):
        prefetch(row)
