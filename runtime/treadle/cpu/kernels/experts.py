"""`linear` with `experts`.

A pair is one token with one of its experts, and gives one row of the result. A first stage sorts
the pairs by expert, into slots, and cuts each expert's slots into blocks:

    ids      2 0 | 0 3 | 2 0            three tokens, so pairs 0 to 5
    slots    1 2 5 _ | 0 4 | 3 _        each expert starts a new tile, here of two slots
    blocks   expert 0, expert 2, expert 3

A block then meets its expert's matrix in the routines of the plain product, so its rows have the
same bits. The plan has room for the most blocks that any ids could need, and the rest stay empty.
"""

from math import prod
from typing import Any, NamedTuple

from treadle.core.layout import QuantLayout, quantized
from treadle.core.sizes import ceil_div
from treadle.cpu.kernels import dot_products, panel_products, slab_products, tiling
from treadle.cpu.kernels.panel_products import ready_panel, stream_product
from treadle.cpu.kernels.panels import COLUMNS, PANEL_ROWS
from treadle.cpu.kernels.products import takes_slabs
from treadle.cpu.kernels.repack import stored_nbytes
from treadle.cpu.kernels.rounding import Tokens, round_tile, scratch_streams
from treadle.cpu.kernels.strided import (
    Plane,
    Rows,
    as_rows,
    contiguous,
    plane,
    row_of,
    with_adjacent_rows,
    writing,
)
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, fault, part
from treadle.cpu.vector import (
    LANES,
    Pointer,
    load,
    load_tile,
    minimum,
    prefetch,
    routine,
    stack,
    store,
    store_tile,
)
from treadle.engine.planning import Ref
from treadle.ops.checks import out_of_range
from treadle.ops.products import EXPERT_LINEAR
from treadle_interfaces import DataType, QuantType

_EMPTY = -1
_EXPERT, _FIRST_SLOT, _ROWS, _BLOCK_CELLS = range(4)
_TILE_SUMS = max(panel_products.HEIGHTS) * PANEL_ROWS


class Routing(NamedTuple):
    """The pairs, sorted by expert."""

    ids: Any
    """Each pair's expert."""
    pairs: Any
    sources: Any
    """For each slot: its pair or `_EMPTY`, and that pair's row of `x`."""
    slots: int
    blocks: Rows
    block_count: int


def sort_pairs(
    chunk: int,
    routing: Routing,
    count: int,
    pairs_per_row: int,
    experts: int,
    tile_rows: int,
    block_rows: int,
    cursors: Pointer,
) -> int:
    """A counting sort. Each expert's cursor first counts its pairs, and is then its next slot."""
    for expert in range(experts):
        cursors[expert] = 0
    for pair in range(count):
        expert = routing.ids[pair]
        if not 0 <= expert < experts:
            return fault(0, expert)
        cursors[expert] += 1

    slot, used_blocks = 0, 0
    for expert in range(experts):
        rows, cursors[expert] = cursors[expert], slot
        if rows > 0:
            for first in range(0, rows, block_rows):
                block = row_of(routing.blocks, used_blocks)
                block[_EXPERT], block[_FIRST_SLOT] = expert, slot + first
                block[_ROWS] = minimum(block_rows, rows - first)
                used_blocks += 1
            slot += (rows + tile_rows - 1) // tile_rows * tile_rows
    for spare in range(used_blocks, routing.block_count):
        row_of(routing.blocks, spare)[_ROWS] = 0

    for slot in range(routing.slots):
        routing.pairs[slot] = _EMPTY
    for pair in range(count):
        slot = cursors[routing.ids[pair]]
        cursors[routing.ids[pair]] = slot + 1
        routing.pairs[slot], routing.sources[slot] = pair, pair // pairs_per_row
    return 0


def _route(plan: Plan, ids: Ref, x: Ref, experts: int, tile_rows: int, block_rows: int) -> Routing:
    """Plan the sort. `block_rows` is a multiple of `tile_rows`."""
    count = ids.layout.size
    chosen = min(experts, count)
    slots = tile_rows * ceil_div(count + chosen * (tile_rows - 1), tile_rows)
    blocks = chosen + (count - chosen) // block_rows
    routing = Routing(
        ids=plan.copied(ids, DataType.INT64),  # Which nothing can change once they are checked.
        pairs=plan.scratch((slots,), DataType.INT64),
        sources=plan.scratch((slots,), DataType.INT64),
        slots=slots,
        blocks=Rows(plan.scratch((blocks, _BLOCK_CELLS), DataType.INT64), _BLOCK_CELLS),
        block_count=blocks,
    )
    pairs_per_row = count // prod(x.shape[:-1])
    cursors = plan.scratch((experts,), DataType.INT64)
    args = routing, count, pairs_per_row, experts, tile_rows, block_rows, cursors
    plan.step(
        sort_pairs, 1, *args, faults=[lambda id: out_of_range("linear", "expert", id, 0, experts)]
    )
    return routing


def _usual_rows(ids: Ref, experts: int) -> int:
    """How many pairs a chosen expert has, if they are spread evenly. It steers only the speed."""
    return ceil_div(ids.layout.size, max(experts, 1))


# Quantized experts


def round_slots(
    chunk: int,
    split: Split,
    tile: Tokens,
    routing: Routing,
    x: Rows,
    length: int,
    precise: int,
    streams: Rows,
) -> None:
    for index in part(split, chunk):
        first, tokens = index * tile.count, 0
        while tokens < tile.count and routing.pairs[first + tokens] != _EMPTY:
            tokens += 1
        if tokens > 0:
            stream = row_of(streams, index)
            round_tile(tile, x, routing.sources + first, tokens, length, precise, stream)


def quantized_experts(
    chunk: int,
    split: Split,
    packing: Any,
    tile: Tokens,
    sizes: panel_products.Sizes,
    routing: Routing,
    weights: Rows,
    expert_nbytes: int,
    copies: Any,
    streams: Rows,
    bias: Any,
    out: Pointer,
) -> None:
    """An item is one block times one panel of its expert."""
    tile_sums = stack("float32", _TILE_SUMS)
    for item in part(split, chunk):
        number, index = divmod(item, sizes.panels)
        block = row_of(routing.blocks, number)
        if block[_ROWS] == 0:
            continue
        expert, end = block[_EXPERT], block[_FIRST_SLOT] + block[_ROWS]
        stored = row_of(weights, index) + expert * expert_nbytes
        panel, ahead = ready_panel(packing, sizes, stored, copies), stored + sizes.lead
        left = index * PANEL_ROWS
        columns = minimum(PANEL_ROWS, sizes.outputs - left)
        for slot in range(block[_FIRST_SLOT], end, tile.count):
            pairs, rows = routing.pairs + slot, minimum(tile.count, end - slot)
            for row in range(rows):
                for column in range(0, PANEL_ROWS, 16):
                    prefetch(out + (pairs[row] * sizes.outputs + left + column))
            stream = row_of(streams, slot // tile.count)
            sums, ahead = stream_product(packing, tile, sizes, panel, stream, ahead)
            if bias is not None:
                terms = bias + (expert * sizes.outputs + left)
                sums += load_tile(terms, 1, COLUMNS, 0, None, columns)
            store_tile(tile_sums, sums, PANEL_ROWS)
            for row in range(rows):
                target = out + (pairs[row] * sizes.outputs + left)
                _copy_row(target, tile_sums + row * PANEL_ROWS, columns)


@routine
def _copy_row(target: Pointer, source: Pointer, length: int) -> None:
    for i in range(0, length, LANES):
        store(target + i, load(source + i, length - i), length - i)


def _tile_for(rows: int, qtype: QuantType) -> Tokens:
    """An expert's last tile is half empty on average, and each tile costs half a token more."""

    def cost(height: int) -> float:
        return (rows + (height - 1) / 2) / height * (height + 0.5)

    return Tokens.against(qtype, min(panel_products.HEIGHTS, key=cost))


def _plan_quantized(
    plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool, ids: Ref
) -> None:
    experts, _, inputs = weight.shape
    rows = _usual_rows(ids, experts)
    tile = _tile_for(rows, weight.layout.qtype)
    matrix = weight.alias(quantized(weight.shape[1:], weight.layout.qtype))
    packing, sizes, weights, copies, cost = panel_products.schedule(plan, tile, rows, matrix)
    block_rows = tile.count * panel_products.most_tiles_at_once(tile, inputs)
    routing = _route(plan, ids, x, experts, tile.count, block_rows)

    tiles = routing.slots // tile.count
    streams = scratch_streams(plan, tile, tiles, sizes.groups)
    rounding = tile, routing, as_rows(plan, x), inputs, precise, streams
    plan.over(round_slots, tiles, 10 * sizes.groups * tile.count, *rounding)
    expert_nbytes = stored_nbytes(matrix.layout)
    args = packing, tile, sizes, routing, weights, expert_nbytes, copies, streams, bias, out
    plan.over(quantized_experts, routing.block_count * sizes.panels, cost, *args)


# Float experts. Their kernels take rows at even distances, so rows are copied to and from slots.


class Operands(NamedTuple):
    """`sums = x @ weight`, where `x` and `sums` have a row for each slot."""

    x: Plane
    weight: Plane
    expert_stride: int
    sums: Any


def gather_slots(
    chunk: int, split: Split, routing: Routing, x: Rows, length: int, by_slot: Rows
) -> None:
    for slot in part(split, chunk):
        _copy_row(row_of(by_slot, slot), row_of(x, routing.sources[slot]), length)


@routine
def _block_product(routing: Routing, sizes: tiling.Sizes, operands: Operands, number: int) -> Any:
    """One block as a plain product: its sizes, its two operands, and its result."""
    block, x, weight = row_of(routing.blocks, number), operands.x, operands.weight
    expert, slot = block[_EXPERT], block[_FIRST_SLOT]
    return (
        tiling.with_rows(sizes, block[_ROWS]),
        Plane(x.data + slot * x.row, x.outer, x.row, x.column),
        Plane(
            weight.data + expert * operands.expert_stride, weight.outer, weight.row, weight.column
        ),
        operands.sums + slot * sizes.columns,
    )


def dot_experts(
    chunk: int,
    split: Split,
    tile: dot_products.Dots,
    sizes: tiling.Sizes,
    routing: Routing,
    operands: Operands,
    lead: int,
    copies: Any,
) -> None:
    """An item is one block times one strip of its expert."""
    for item in part(split, chunk):
        number, strip = divmod(item, sizes.strips)
        if row_of(routing.blocks, number)[_ROWS] > 0:
            own, a, b, out = _block_product(routing, sizes, operands, number)
            strips = Split(sizes.strips, 1)
            dot_products.dot_products(strip, strips, tile, own, a, b, None, out, lead, copies)


def slab_experts(
    chunk: int,
    split: Split,
    tile: slab_products.Slabs,
    sizes: tiling.Sizes,
    routing: Routing,
    operands: Operands,
) -> None:
    """An item is one block times one strip of its expert."""
    for item in part(split, chunk):
        number, strip = divmod(item, sizes.strips)
        if row_of(routing.blocks, number)[_ROWS] > 0:
            own, a, b, out = _block_product(routing, sizes, operands, number)
            strips = Split(sizes.strips, 1)
            slab_products.slab_products(strip, strips, tile, own, a, b, None, out)


def scatter_slots(
    chunk: int, split: Split, routing: Routing, sums: Rows, length: int, bias: Any, out: Pointer
) -> None:
    for slot in part(split, chunk):
        pair = routing.pairs[slot]
        for i in range(0, length, LANES):
            values = load(row_of(sums, slot) + i, length - i)
            if bias is not None:
                values += load(bias + (routing.ids[pair] * length + i), length - i)
            store(out + (pair * length + i), values, length - i)


def _plan_float_sums(plan: Plan, sums: Ref, x: Ref, weight: Ref, ids: Ref) -> Routing:
    """Plan the products, with a row of `sums` for each slot."""
    experts, outputs, inputs = weight.shape
    rows, paired = _usual_rows(ids, experts), tiling.pairs_up(x, weight)
    b = with_adjacent_rows(plan, weight).axis_last(-2)
    kernel: Any
    tile: tiling.Tiling
    if takes_slabs(x, weight):
        kernel, tile = slab_experts, slab_products.tile_for(rows, turned=True, paired=paired)
        strip, span, rest = tile.width, outputs, list[Any]()
    else:
        kernel = dot_experts
        tile, strip, span, *rest = dot_products.schedule(plan, rows, b, paired)
    width, strips = strip * ceil_div(outputs, span), ceil_div(span, strip)
    block_rows = tiling.most_rows(tile, inputs, width)
    routing = _route(plan, ids, x, experts, 1, block_rows)

    dtype = x.dtype if paired else DataType.FLOAT32
    a = dot_products.scratch_rows(plan, (routing.slots, inputs), dtype)
    gathering = routing, as_rows(plan, x), inputs, Rows(a, a.strides[0])
    plan.over(gather_slots, routing.slots, 5 + 0.2 * inputs, *gathering)

    pace = tiling.prefetch_pace(tile, ceil_div(rows, tile.rows), b)
    sizes = tiling.Sizes(rows, outputs, inputs, rows, 1, span, strip, strips, pace)
    matrices = plane(plan, a, [], *a.strides), plane(plan, b, [], *b.strides[1:])
    operands = Operands(*matrices, b.strides[0], sums)
    cost = tiling.item_nanoseconds(min(rows, block_rows), inputs, width)
    plan.over(kernel, routing.block_count * strips, cost, tile, sizes, routing, operands, *rest)
    return routing


def _plan_float(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, ids: Ref) -> None:
    experts, outputs, inputs = weight.shape
    sums = plan.scratch((ids.layout.size, outputs))
    if inputs:
        routing = _plan_float_sums(plan, sums, x, weight, ids)
    else:
        routing = _route(plan, ids, x, experts, 1, ids.layout.size)
        plan.copy(sums, plan.constant(0, "float32"))
    args = routing, Rows(sums, outputs), outputs, bias, out
    plan.over(scatter_slots, routing.slots, 5 + 0.2 * outputs, *args)


@lowers(EXPERT_LINEAR)
def expert_linear(
    plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool, experts: Ref
) -> None:
    bias = bias and contiguous(plan, bias)
    with writing(plan, out, DataType.FLOAT32) as sums:
        if isinstance(weight.layout, QuantLayout):
            _plan_quantized(plan, sums, x, weight, bias, precise, experts)
        else:
            _plan_float(plan, sums, x, weight, bias, experts)
