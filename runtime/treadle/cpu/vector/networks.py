"""Bitonic sorting networks over a row of registers, whose values are numbered left to right."""

from treadle.cpu.vector.bridge import primitive
from treadle.cpu.vector.lanes import maximum, minimum
from treadle.cpu.vector.tile import LANES, Tile, shuffle


def _permuted(register: Tile, mask: int) -> Tile:
    lanes = [lane ^ mask for lane in range(LANES)]
    return Tile(register.kind, [[shuffle(register.value, register.value, lanes)]])


def _exchanged(registers: list[Tile], mask: int) -> list[Tile]:
    """Put each value `i` in order with value `i ^ mask`."""
    apart, lane_mask = divmod(mask, LANES)
    result = []
    for at, own in enumerate(registers):
        other = _permuted(registers[at ^ apart], lane_mask)
        if apart:
            result.append(minimum(own, other) if at < at ^ apart else maximum(own, other))
        else:
            lanes = [lane if lane < lane ^ lane_mask else LANES + lane for lane in range(LANES)]
            blend = shuffle(minimum(own, other).value, maximum(own, other).value, lanes)
            result.append(Tile(own.kind, [[blend]]))
    return result


def _merged(registers: list[Tile], length: int) -> list[Tile]:
    """Sort each run of `length` values, whose two halves are sorted."""
    registers, distance = _exchanged(registers, length - 1), length // 4
    while distance:
        registers, distance = _exchanged(registers, distance), distance // 2
    return registers


def _registers(*rows: Tile) -> list[Tile]:
    return [Tile(row.kind, [[value]]) for row in rows for value in row.grid[0]]


def _as_row(registers: list[Tile]) -> Tile:
    return Tile(registers[0].kind, [[each.value for each in registers]])


@primitive
def sorted_row(row: Tile) -> Tile:
    """For integers, in a number of registers that is a power of two."""
    registers = _registers(row)
    for doublings in range(1, (row.columns * LANES).bit_length()):
        registers = _merged(registers, 2**doublings)
    return _as_row(registers)


@primitive
def merged_rows(a: Tile, b: Tile) -> Tile:
    """Two results of `sorted_row` as one."""
    return _as_row(_merged(_registers(a, b), 2 * a.columns * LANES))
