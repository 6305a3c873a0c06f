"""The convolution kernel: a product whose rows are pixels, read where they lie.

The input is float32, with its channels side by side and its padding in place. A tile of sums is a
few pixels by one panel of output channels. It starts from the bias, and adds each run of terms in
turn. So an output has the same bits in any tile, batch or thread.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.cpu.kernels.elementwise import Blocks
from treadle.cpu.kernels.filters import WIDTH, Filters
from treadle.cpu.kernels.tiling import COLUMNS, ROWS
from treadle.cpu.plan import Split, part
from treadle.cpu.vector import (
    Pointer,
    Static,
    Tile,
    fma,
    load_row,
    load_tile,
    minimum,
    prefetch,
    primitive,
    routine,
    stack,
    store_tile,
)

MOST_PIXELS = 32 * ROWS
"""In one block."""
_PLACES = MOST_PIXELS + ROWS
_PANEL_LINES = max(1, WIDTH // 16)
_SHORT = ROWS - 1


@dataclass(frozen=True)
class Pixels(Static):
    """The height of a tile."""

    rows: int


class Image(NamedTuple):
    """An operand whose channels lie side by side, and its other strides."""

    data: Any
    image: int
    row: int
    column: int


class Grid(NamedTuple):
    """The output pixels of one image."""

    rows: int
    columns: int


class Runs(NamedTuple):
    """An output's terms, as runs that are contiguous in both the input and a panel.

    A run is one tap's channels, or those of a whole row of taps.
    """

    starts: Any
    """For each run: its offset from the pixel's place in the input, and its offset in a panel."""
    total: int
    length: int


class Strip(NamedTuple):
    """The operands of one panel of output channels."""

    x: Any
    panel: Any
    bias: Any
    out: Any
    channels: int


def _stacked(rows: list[Tile]) -> Tile:
    return Tile("float32", [row.grid[0] for row in rows])


@primitive
def _repeated(tile: Pixels, row: Tile) -> Tile:
    return _stacked([row] * tile.rows)


@primitive
def _one_from_each(tile: Pixels, x: Pointer, places: Pointer, term: int) -> Tile:
    """A column of registers, each filled with one channel of one pixel."""
    return _stacked([(x + places[row])[term].vector() for row in range(tile.rows)])


@primitive
def _prefetch_each(tile: Pixels, out: Pointer, places: Pointer) -> None:
    for row in range(tile.rows):
        prefetch(out + places[row], _PANEL_LINES)


@primitive
def _store_each(out: Pointer, places: Pointer, sums: Tile, count: Any) -> None:
    for row, registers in enumerate(sums.grid):
        store_tile(out + places[row], Tile(sums.kind, [registers]), 0, None, count)


@routine
def _find_places(places: Pointer, image: Image, grid: Grid, first: int, count: int) -> None:
    """The offsets of a block's pixels. Spare rows of the last tile repeat the last pixel."""
    line, column = divmod(first, grid.columns)
    index, row = divmod(line, grid.rows)
    for at in range(count):
        places[at] = index * image.image + row * image.row + column * image.column
        column += 1
        if column == grid.columns:
            row, column = row + 1, 0
            if row == grid.rows:
                index, row = index + 1, 0
    for at in range(count, count + ROWS):
        places[at] = places[count - 1]


@routine
def _fill_tile(
    tile: Pixels,
    strip: Strip,
    runs: Runs,
    sources: Pointer,
    targets: Pointer,
    ahead: Pointer,
    pace: int,
) -> Pointer:
    """Meanwhile it prefetches from `ahead` on, `pace` elements a term. Returns how far it came."""
    _prefetch_each(tile, strip.out, targets)
    sums = _repeated(tile, load_tile(strip.bias, 1, COLUMNS, 0, None, strip.channels))
    for run in range(runs.total):
        x, weights = strip.x + runs.starts[2 * run], strip.panel + runs.starts[2 * run + 1]
        for term in range(runs.length):
            prefetch(ahead)
            ahead += pace
            row = load_row(weights + term * WIDTH, COLUMNS)
            sums = fma(_one_from_each(tile, x, sources, term), row, sums)
    if strip.channels == WIDTH:
        _store_each(strip.out, targets, sums, None)
    else:
        _store_each(strip.out, targets, sums, strip.channels)
    return ahead


def convolve_blocks(
    chunk: int,
    split: Split,
    tall: Pixels,
    short: Pixels,
    blocks: Blocks,
    grid: Grid,
    filters: Filters,
    runs: Runs,
    x: Image,
    weight: Pointer,
    bias: Pointer,
    out: Image,
) -> None:
    """An item is a block of pixels by output channels. A `short` tile has one row less.

    The strides of `x` are those between the places that neighbouring output pixels read.
    """
    sources, targets = stack("int64", _PLACES), stack("int64", _PLACES)
    panel_size = filters.taps * filters.inputs * WIDTH
    for item in part(split, chunk):
        down, along = divmod(item, blocks.across)
        top, channel = down * blocks.height, along * blocks.width
        pixels = minimum(blocks.height, blocks.rows - top)
        end = minimum(channel + blocks.width, blocks.columns)
        _find_places(sources, x, grid, top, pixels)
        _find_places(targets, out, grid, top, pixels)
        pace = minimum(WIDTH * ROWS // pixels + 1, 16)  # The next panel arrives as this one ends.
        while channel < end:
            group, within = divmod(channel, filters.outputs)
            panel = weight + (group * filters.panels + within // WIDTH) * panel_size
            inputs = x.data + group * filters.inputs
            count = minimum(WIDTH, filters.outputs - within)
            strip = Strip(inputs, panel, bias + channel, out.data + channel, count)
            done, ahead = 0, panel + panel_size
            while done < pixels:
                # A few short tiles at the end leave no row spare: 49 is 4 * 6 + 5 * 5.
                left, reads, writes = pixels - done, sources + done, targets + done
                if left <= _SHORT * _SHORT and left % _SHORT == 0:
                    ahead = _fill_tile(short, strip, runs, reads, writes, ahead, pace)
                    done += _SHORT
                else:
                    ahead = _fill_tile(tall, strip, runs, reads, writes, ahead, pace)
                    done += ROWS
            channel += count
