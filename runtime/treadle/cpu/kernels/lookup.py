"""`embedding` and `dequantize`."""

from math import log2, prod
from typing import Any, NamedTuple

from treadle.core.layout import QuantLayout, quantized
from treadle.cpu.kernels import repack
from treadle.cpu.kernels.panels import GROUP, PANEL_ROWS, QUADS, Packing
from treadle.cpu.kernels.strided import Rows, contiguous, row_of
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, fault, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    gather,
    load_row,
    pointer_to,
    primitive,
    stack,
    store,
    store_tile,
)
from treadle.engine.planning import Ref
from treadle.ops.checks import out_of_range
from treadle_interfaces import DataType


class Table(NamedTuple):
    rows: int
    width: int
    data: Rows
    step: int
    """Between a float table's columns, or between the matrices of a quantized stack."""


def copy_rows(chunk: int, split: Split, table: Table, ids: Pointer, out: Pointer) -> int:
    for at in part(split, chunk):
        row = ids[at]
        if not 0 <= row < table.rows:
            return fault(0, row)
        for i in range(0, table.width, LANES):
            value = gather(row_of(table.data, row) + i * table.step, table.step, table.width - i)
            store(out + (at * table.width + i), value, table.width - i)
    return 0


@primitive
def _decode_group(
    packing: Packing, panel: Pointer, group: int, lane: int, width: int, out: Pointer
) -> None:
    """One group of a row of `width` weights. `out` is where the group goes."""
    spilled, codes = stack("int32", PANEL_ROWS), stack("int32", QUADS)

    def of_this_row(tile: Any) -> Any:
        place = pointer_to(tile.kind, spilled)
        store_tile(place, tile, 0)
        return place[lane]

    for quad in range(QUADS):
        codes[quad] = of_this_row(packing.codes(panel, group, quad))
    for span in range(packing.spans):
        start, size = span * packing.form.span, packing.form.span
        levels = load_row(pointer_to("uint8", codes) + start, size // LANES) - packing.zero
        if packing.form.row_scale:
            groups = (Tile.of(width) + (GROUP - 1)) >> int(log2(GROUP))
            scales = packing.row_scales(panel, groups)
        else:
            scales = packing.scales(panel, group, span)
        values = levels.to("float32") * of_this_row(scales)
        if packing.has_minimum:
            values += of_this_row(packing.minimums(panel, group, span))
        left: Any = Tile.of(width) - (Tile.of(group) * GROUP + start)
        store_tile(out + start, values, 0, None, left)


def decode_rows(
    chunk: int, split: Split, packing: Packing, table: Table, ids: Any, out: Pointer
) -> int:
    """With no ids, every row of every matrix."""
    for at in part(split, chunk):
        matrix, row = divmod(at, table.rows) if ids is None else (0, ids[at])
        if not 0 <= row < table.rows:
            return fault(0, row)
        panel = row_of(table.data, row // PANEL_ROWS) + matrix * table.step
        for group in range((table.width + GROUP - 1) // GROUP):
            target = out + (at * table.width + group * GROUP)
            _decode_group(packing, panel, group, row % PANEL_ROWS, table.width, target)
    return 0


@lowers("dequantize")
def dequantize(plan: Plan, out: Ref, weight: Ref, ids: Ref | None = None, **how: Any) -> None:
    rows, width = weight.shape[-2:]
    matrix = quantized((rows, width), weight.layout.qtype)
    data = Rows(weight, repack.panel_nbytes(matrix))
    args = repack.packing_of(matrix.qtype), Table(rows, width, data, repack.stored_nbytes(matrix))
    plan.over(decode_rows, prod(out.shape[:-1]), 10 + width, *args, ids, out, **how)


@lowers("embedding")
def embedding(plan: Plan, out: Ref, table: Ref, ids: Ref, **_: object) -> None:
    (rows, width), ids = table.shape, contiguous(plan, ids, DataType.INT64)
    faults = [lambda value: out_of_range("embedding", "id", value, 0, rows)]
    if isinstance(table.layout, QuantLayout):
        dequantize(plan, out, table, ids, faults=faults)
    else:
        source = Table(rows, width, Rows(table, table.strides[0]), table.strides[1])
        plan.over(copy_rows, ids.layout.size, 20 + 0.2 * width, source, ids, out, faults=faults)
