"""Activations rounded to int8, for products with quantized weights.

A tile of tokens becomes a stream of entries. An entry covers one group of 32 columns: each
token's codes, its step, and the sums of its codes. Where rounding loses too much of a token's
group, a further entry for the same group holds what was lost; the other tokens' steps are 0
there, so their results do not change.

Without VNNI, x86 cannot multiply two whole bytes unless one is below 128. So against weights of 8
bits a code's sign is kept apart, as a byte that flips the weight's bits:

    code * w == abs(code) * ~w + abs(code)      where code < 0, since ~w == -w - 1
"""

from dataclasses import dataclass
from typing import Any, Self

from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.kernels.panels import GROUP, QUADS
from treadle.cpu.kernels.repack import packing_of
from treadle.cpu.kernels.strided import Rows, as_rows, row_of
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    ROUNDER,
    Pointer,
    Static,
    Tile,
    bits_as,
    fma,
    halves,
    how_many,
    largest,
    load_row,
    load_tile,
    maximum,
    minimum,
    pointer_to,
    primitive,
    routine,
    stack,
    to,
    total,
    where,
)
from treadle.cpu.vector.integers import SUMS_PAIRS, store_bytes
from treadle.engine.planning import Ref
from treadle_interfaces import DataType, QuantType

REGISTERS = GROUP // LANES
MOST_PASSES = 4
"""Each pass gains 8 bits, so four reach past float32's own precision."""
OUTLIER = 12
"""A group gets a second pass if its largest magnitude is this many times its mean."""
TINY = 2.0**-64
"""A group below this is first divided by it, which is exact, or `127 / peak` could overflow."""

# The 32-bit cells of one token in an entry, after its codes. The sums are negated. With signs
# apart, the codes are magnitudes, the sums are those of the negative codes, and flips follow.
STEP, SUM, FIRST_HALF, SECOND_HALF, FLIPS = range(QUADS, QUADS + 5)
STREAM_HEADER = 16


@dataclass(frozen=True)
class Tokens(Static):
    """How many tokens make a tile. An entry has their cells, and then its group's number."""

    count: int
    signs_apart: bool

    @classmethod
    def against(cls, qtype: QuantType, count: int) -> Self:
        return cls(count, SUMS_PAIRS and packing_of(qtype).largest > 127)

    @property
    def token_cells(self) -> int:
        return FLIPS + (QUADS if self.signs_apart else 0)

    @property
    def group_at(self) -> int:
        return self.count * self.token_cells

    @property
    def entry_cells(self) -> int:
        return self.group_at + 1


@primitive
def _store_codes(tile: Tokens, codes: Tile, cells: Pointer) -> None:
    terms = -codes
    if tile.signs_apart:
        # A weight is stored plus 128, so its top bit is flipped once more.
        store_bytes(cells + FLIPS, where(codes < 0, Tile.of(0x7F, "int32"), 0x80))
        terms = maximum(terms, 0)
        codes = maximum(codes, terms)
    store_bytes(cells, codes)
    cells[FIRST_HALF], cells[SECOND_HALF] = total(halves(terms, 0)), total(halves(terms, 1))
    cells[SUM] = cells[FIRST_HALF] + cells[SECOND_HALF]


@routine
def _round(tile: Tokens, values: Any, peak: float, cells: Pointer) -> Any:
    """Fill one token's cells, and return the codes."""
    unit = to("float32", 1)
    if peak < TINY:
        values, peak, unit = (
            values * (1 / TINY),
            peak * to("float32", 1 / TINY),
            to("float32", TINY),
        )
    inverse = to("float32", minimum(127 / peak, 1e37))  # The limit is for a group of zeros.
    scaled = values * inverse
    shifted = scaled + ROUNDER
    codes = shifted - ROUNDER
    _store_codes(tile, bits_as("int32", shifted) - bits_as("int32", to("float32", ROUNDER)), cells)
    # The step that fits best by least squares. NaN or inf in the group makes it NaN.
    energy = total(codes * codes)
    pointer_to("float32", cells)[STEP] = (
        0 if energy == 0 else total(scaled * codes) / energy / inverse * unit
    )
    return codes


@routine
def _are_codes(values: Any, peak: float) -> Any:
    """Whether a step of 1 holds them exactly, as it does what a model has already rounded."""
    return peak <= 127 and how_many((values + ROUNDER) - ROUNDER != values) == 0


@routine
def _open_entry(tile: Tokens, entry: Pointer, group: int) -> None:
    entry[tile.group_at] = group
    for token in range(tile.count):
        entry[token * tile.token_cells + STEP] = 0


@routine
def round_tile(
    tile: Tokens, x: Rows, rows: Pointer, tokens: int, length: int, precise: int, stream: Pointer
) -> None:
    """Fill one stream, from the `tokens` rows of `x` that `rows` lists. Zeros pad a last group."""
    entries = 0
    for group in range((length + GROUP - 1) // GROUP):
        left = length - group * GROUP
        first, opened = stream + (STREAM_HEADER + entries * tile.entry_cells), 1
        _open_entry(tile, first, group)
        for token in range(tokens):
            start = row_of(x, rows[token]) + group * GROUP
            if left >= GROUP:
                values = load_row(start, REGISTERS)
            else:
                values = load_tile(start, 1, REGISTERS, 0, None, left)
            cells, peak = first + token * tile.token_cells, largest(abs(values))
            again = precise != 0 or peak * (GROUP / OUTLIER) > total(abs(values))
            if precise != 0 and _are_codes(values, peak):
                peak, again = to("float32", 127), False
            codes = _round(tile, values, peak, cells)
            erased, present = (codes == 0) & (values != 0), how_many(values != 0)
            passes = 1
            while (again or 2 * how_many(erased) > present) and passes < MOST_PASSES:
                if passes == opened:
                    _open_entry(tile, first + opened * tile.entry_cells, group)
                    opened += 1
                values = fma(codes, -pointer_to("float32", cells)[STEP], values)
                cells += tile.entry_cells
                codes = _round(tile, values, largest(abs(values)), cells)
                erased, again, passes = erased & (codes == 0), False, passes + 1
        entries += opened
    stream[0] = entries


def round_tiles(
    chunk: int,
    split: Split,
    tile: Tokens,
    x: Rows,
    tokens: int,
    length: int,
    precise: int,
    streams: Rows,
) -> None:
    rows = stack("int64", tile.count)
    for index in part(split, chunk):
        for token in range(tile.count):
            rows[token] = index * tile.count + token
        count = minimum(tile.count, tokens - index * tile.count)
        round_tile(tile, x, rows, count, length, precise, row_of(streams, index))


def scratch_streams(plan: Plan, tile: Tokens, tiles: int, groups: int) -> Rows:
    stride = aligned(STREAM_HEADER + MOST_PASSES * groups * tile.entry_cells, 16)
    return Rows(plan.scratch((tiles, stride), DataType.INT32), stride)


def rounded(plan: Plan, x: Ref, tokens: int, tile: Tokens, precise: bool) -> Rows:
    """Plan the rounding, and return each tile's stream."""
    groups, tiles = ceil_div(x.shape[-1], GROUP), ceil_div(tokens, tile.count)
    streams = scratch_streams(plan, tile, tiles, groups)
    args = tile, as_rows(plan, x), tokens, x.shape[-1], precise, streams
    plan.over(round_tiles, tiles, 10 * groups * tile.count, *args)
    return streams
