"""From a file's blocks to panels, and back.

One kernel serves every format: it follows a table of bit moves, found by probing the format's
decoder. A format that does more than move bits is decoded in NumPy, and keeps its file bytes too.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.core.jobs import current
from treadle.core.layout import QuantLayout
from treadle.core.sizes import aligned, ceil_div
from treadle.cpu.executable import Executable
from treadle.cpu.kernels.panels import PANEL_ROWS, Packing
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    gather_words,
    load,
    minimum,
    pointer_to,
    splat,
    stack,
    store,
)
from treadle.engine.planning import Address
from treadle.quant import FORMATS, row_nbytes, row_scales
from treadle.quant.form import Bytes
from treadle.quant.rewiring import Rewiring
from treadle.tensors import host
from treadle.tensors.tensor import Quantized
from treadle_interfaces import DataType, QuantType

_MOST_WORDS = 80
_WORDS = _MOST_WORDS * LANES


class Recipe(NamedTuple):
    packing: Packing
    rewiring: Rewiring | None
    nbytes: int
    """Of a block as the kernel receives it."""
    moves: NDArray[np.int32]
    """For each unit: its offset, size, flips and count of moves; then word, rotation and mask."""


@cache
def packing_of(qtype: QuantType) -> Packing:
    return Packing(FORMATS[qtype].form)


@cache
def _recipe(qtype: QuantType) -> Recipe:
    row, packing = FORMATS[qtype], packing_of(qtype)
    rewiring = Rewiring.of(lambda raw: packing.records(row.decode(raw)), row.nbytes)
    nbytes = row.nbytes if rewiring else packing.form.nbytes
    assert nbytes <= 4 * _MOST_WORDS
    wires = rewiring or Rewiring(np.arange(8 * nbytes), np.zeros(nbytes, np.uint8))
    table = []
    for at, size in packing.units:
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for bit, source in enumerate(wires.sources[8 * at : 8 * (at + size)].tolist()):
            if source >= 0:
                word = (nbytes - 1 - source // 8) // 4
                masks[word, (bit - source + 8 * _word_start(nbytes, word)) % 32] |= 1 << bit
        table += [at, size, int.from_bytes(wires.flips[at : at + size], "little"), len(masks)]
        table += [number for move, mask in masks.items() for number in (*move, mask)]
    return Recipe(packing, rewiring, nbytes, np.array(table, np.uint32).view(np.int32))


def _word_start(nbytes: int, word: int) -> int:
    """Words count from a block's end, where its codes usually are, and never leave the block."""
    return max(0, nbytes - 4 - 4 * word)


class Matrix(NamedTuple):
    rows: int
    blocks: int
    nbytes: int
    record: int
    units: int
    panel_nbytes: int


def repack_rows(
    chunk: int, split: Split, matrix: Matrix, moves: Pointer, source: Pointer, panels: Pointer
) -> None:
    words, row_bytes = stack("int32", _WORDS), matrix.blocks * matrix.nbytes
    for item in part(split, chunk):
        panel, lane = divmod(item * LANES, PANEL_ROWS)
        first = minimum(item * LANES, matrix.rows - 1)  # Rows that pad a panel repeat the last.
        for block in range(matrix.blocks):
            start = source + (first * row_bytes + block * matrix.nbytes)
            for word in range((matrix.nbytes + 3) // 4):
                at = start + (matrix.nbytes - minimum(4 + 4 * word, matrix.nbytes))
                store(words + word * LANES, gather_words(at, row_bytes, matrix.rows - first))
            target = panels + (panel * matrix.panel_nbytes + block * matrix.record * PANEL_ROWS)
            unit = moves
            for _ in range(matrix.units):
                value, move = splat(unit[2]), unit + 4
                for _ in range(unit[3]):
                    bits = load(words + move[0] * LANES)
                    value ^= (bits << move[1] | bits >> (32 - move[1] & 31)) & move[2]
                    move += 3
                place = target + (unit[0] * PANEL_ROWS + lane * unit[1])
                if unit[1] == 4:
                    store(pointer_to("int32", place), value)
                elif unit[1] == 2:
                    store(pointer_to("int16", place), value)
                else:
                    store(place, value)
                unit = move


def panel_nbytes(layout: QuantLayout) -> int:
    return PANEL_ROWS * FORMATS[layout.qtype].form.row_nbytes(layout.shape[-1])


def _packed_nbytes(layout: QuantLayout) -> int:
    return ceil_div(layout.shape[0], PANEL_ROWS) * panel_nbytes(layout)


def stored_nbytes(layout: QuantLayout) -> int:
    rows, length = layout.shape
    kept = 0 if _recipe(layout.qtype).rewiring else rows * row_nbytes(layout.qtype, length)
    return aligned(_packed_nbytes(layout) + kept)


def _panels(matrix: Quantized) -> tuple[Bytes, NDArray[np.float32]]:
    """Views of the panels' blocks and of their row scales, each with one row for a panel."""
    form, (rows, length) = FORMATS[matrix.qtype].form, matrix.shape
    stored = host.raw(matrix)[: _packed_nbytes(matrix.layout)]
    panels = stored.reshape(ceil_div(rows, PANEL_ROWS), panel_nbytes(matrix.layout))
    end = PANEL_ROWS * form.blocks_in(length) * form.nbytes
    return panels[:, :end], panels[:, end:].view(np.float32)


def upload(matrix: Quantized, first_row: int, blocks: Bytes) -> None:
    packing, rewiring, nbytes, moves = _recipe(matrix.qtype)
    rows, per_row = len(blocks), packing.form.blocks_in(matrix.shape[1])
    if not blocks.size:
        return
    if packing.form.row_scale:
        scales, blocks = row_scales.split(blocks, packing.form)
        padded = np.pad(scales, (0, -rows % PANEL_ROWS)).reshape(-1, PANEL_ROWS)
        _panels(matrix)[1][first_row // PANEL_ROWS :][: len(padded)] = padded
    if rewiring is None:
        start = _packed_nbytes(matrix.layout) + first_row * blocks.shape[1]
        host.raw(matrix)[start : start + blocks.size] = blocks.reshape(-1)
        blocks = packing.records(FORMATS[matrix.qtype].decode(blocks.reshape(rows * per_row, -1)))
    plan, stride = Plan(1), panel_nbytes(matrix.layout)
    sizes = Matrix(rows, per_row, nbytes, packing.form.nbytes, len(packing.units), stride)
    address = matrix.address + first_row // PANEL_ROWS * stride
    plan.over(
        repack_rows,
        aligned(rows, PANEL_ROWS) // LANES,
        0.5 * LANES * per_row * nbytes,
        sizes,
        plan.constant(moves, "int32"),
        plan.constant(blocks, "uint8"),
        Address(0, address, DataType.UINT8),
    )
    Executable.of(plan, None).run((), current.job)


def download(matrix: Quantized) -> Bytes:
    packing, rewiring, _, _ = _recipe(matrix.qtype)
    (rows, length), stored = matrix.shape, host.raw(matrix)
    packed = _packed_nbytes(matrix.layout)
    if rewiring is None or not packed:
        return stored[packed : packed + rows * row_nbytes(matrix.qtype, length)].copy()
    places = [
        at * PANEL_ROWS + np.arange(PANEL_ROWS * size).reshape(PANEL_ROWS, size)
        for at, size in packing.units
    ]
    form, (panels, scales) = packing.form, _panels(matrix)
    per_row = form.blocks_in(length)
    panels = panels.reshape(len(panels), per_row, PANEL_ROWS * form.nbytes)
    records = panels[..., np.concatenate(places, axis=1)].swapaxes(1, 2)
    blocks = rewiring.inverse(records.reshape(-1, form.nbytes)[: rows * per_row])
    if not form.row_scale:
        return blocks
    padded_rows = blocks.reshape(rows, per_row * form.block)
    return row_scales.join(scales.reshape(-1)[:rows], padded_rows, length)
