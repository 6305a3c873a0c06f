"""The kernel for a convolution that treats each channel alone.

Each value is used only a few times, so memory sets the pace. The input is therefore read in order
and where it lies, with no padded copy: a pixel leaves out the taps that would fall on padding.
"""

from typing import Any, NamedTuple

from treadle.cpu.kernels.convolving import Grid, Image
from treadle.cpu.kernels.elementwise import Blocks
from treadle.cpu.plan import Own, Split, mine, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    fma,
    load,
    load_row,
    minimum,
    routine,
    store,
    store_tile,
)

_UNROLL = 64 // LANES
_RUN = _UNROLL * LANES


class Taps(NamedTuple):
    """Along one axis of `size` inputs, the nth output reads `n * stride` plus each offset."""

    table: Any
    """For each tap: that offset, and the tap's own offset in the weight."""
    total: int
    stride: int
    size: int


@routine
def _list_terms(terms: Pointer, x: Image, down: Taps, along: Taps, row: int, column: int) -> int:
    """Note the offsets in an image and in the weight of each of a pixel's terms, and count them."""
    count = 0
    for i in range(down.total):
        x_row = row * down.stride + down.table[2 * i]
        for j in range(along.total if 0 <= x_row < down.size else 0):
            x_column = column * along.stride + along.table[2 * j]
            if 0 <= x_column < along.size:
                terms[2 * count] = x_row * x.row + x_column * x.column
                terms[2 * count + 1] = down.table[2 * i + 1] + along.table[2 * j + 1]
                count += 1
    return count


@routine
def _fill_pixel(
    terms: Pointer, count: int, x: Pointer, weight: Pointer, bias: Pointer, out: Pointer, n: int
) -> None:
    whole = n - n % _RUN
    for i in range(0, whole, _RUN):
        run = load_row(bias + i, _UNROLL)
        for at in range(0, 2 * count, 2):
            values = load_row(x + i + terms[at], _UNROLL)
            run = fma(values, load_row(weight + i + terms[at + 1], _UNROLL), run)
        store_tile(out + i, run, 0)
    for i in range(whole, n, LANES):
        sums = load(bias + i, n - i)
        for at in range(0, 2 * count, 2):
            sums = fma(load(x + i + terms[at], n - i), load(weight + i + terms[at + 1]), sums)
        store(out + i, sums, n - i)


def convolve_channels(
    chunk: int,
    split: Split,
    blocks: Blocks,
    grid: Grid,
    down: Taps,
    along: Taps,
    scratch: Own,
    x: Image,
    weight: Pointer,
    bias: Pointer,
    out: Image,
) -> None:
    """An item is a block of pixels, with all their channels."""
    terms = mine(scratch)
    for item in part(split, chunk):
        for pixel in range(item * blocks.height, minimum((item + 1) * blocks.height, blocks.rows)):
            line, column = divmod(pixel, grid.columns)
            image, row = divmod(line, grid.rows)
            count = _list_terms(terms, x, down, along, row, column)
            target = out.data + (image * out.image + row * out.row + column * out.column)
            _fill_pixel(
                terms, count, x.data + image * x.image, weight, bias, target, blocks.columns
            )
