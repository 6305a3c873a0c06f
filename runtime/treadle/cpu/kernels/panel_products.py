"""Products of rounded activations and quantized panels.

Integer sums are exact, and each output adds its groups in column order, so a row's result is
the same in any tile.
"""

from collections.abc import Iterable
from math import ceil, prod
from typing import Any, NamedTuple

from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.elementwise import Blocks
from treadle.cpu.kernels.panels import (
    COLUMNS,
    GROUP,
    PANEL_ROWS,
    QUADS,
    Packing,
    Unpacked,
    unpack_group,
)
from treadle.cpu.kernels.repack import packing_of, panel_nbytes
from treadle.cpu.kernels.rounding import (
    FIRST_HALF,
    FLIPS,
    STEP,
    STREAM_HEADER,
    SUM,
    Tokens,
    rounded,
)
from treadle.cpu.kernels.strided import Rows, row_of
from treadle.cpu.plan import Own, Plan, Split, mine, part
from treadle.cpu.target import TARGET
from treadle.cpu.vector import (
    LANES,
    Pointer,
    Tile,
    fma,
    load_row,
    load_tile,
    minimum,
    pointer_to,
    prefetch,
    prefetch_rows,
    primitive,
    routine,
    spread,
    stack,
    store_tile,
    to,
    zeros,
)
from treadle.cpu.vector.integers import code_bias, dot_bytes
from treadle.engine.planning import Ref
from treadle_interfaces import DataType, QuantType

_PREFETCH_DISTANCE = 8192
_STRIP_PANELS, _STRIP_LEAD = 4, 512
"""The most panels in a strip, and how many bytes ahead each is fetched."""
_STRIP_SUMS = _STRIP_PANELS * PANEL_ROWS
_TILE_HEIGHTS = {"avx512-vnni": (4, 6), "avx512": (4,), "arm-dotprod": (2, 4), "portable": (2,)}
HEIGHTS = 1, *_TILE_HEIGHTS.get(TARGET.isa, (4,))
_STREAM_BYTES = 512 << 10
"""How much of the activations should stay in the second-level cache while panels go by."""


class Sizes(NamedTuple):
    tokens: int
    outputs: int
    panels: int
    groups: int
    tiles: int
    tiles_at_once: int
    lead: int
    """Where prefetching starts, from the panel's start."""
    lines: int
    pace: int
    """Each entry prefetches `lines` addresses, `pace` bytes apart."""


def _of_each_token(tile: Tokens, cell: Pointer) -> Tile:
    return spread(cell, tile.count, tile.token_cells)


def _dots(
    packing: Packing, tile: Tokens, sums: Tile, quads: Iterable[tuple[Tile, Pointer]]
) -> Tile:
    """The weights' levels times the tokens' codes. Each quad is its weights and its cell."""
    if tile.signs_apart:
        flipped = (
            (_of_each_token(tile, cell), weights ^ _of_each_token(tile, cell + FLIPS))
            for weights, cell in quads
        )
        return dot_bytes(sums, flipped, 127)
    # Starting from the codes' sum takes the weights' zero point out for free.
    start = sums * (packing.zero - code_bias(packing.largest))
    terms = ((weights, _of_each_token(tile, cell)) for weights, cell in quads)
    return dot_bytes(start, terms, packing.largest)


@primitive
def _group_product(packing: Packing, tile: Tokens, panel: Pointer, group: int, x: Pointer) -> Tile:
    """The weights of one group times an entry's codes."""
    product, length = None, QUADS // packing.spans
    for span in range(packing.spans):
        sums = _of_each_token(tile, x + (SUM if packing.spans == 1 else FIRST_HALF + span))
        quads = (
            (packing.codes(panel, group, quad), x + quad)
            for quad in range(span * length, (span + 1) * length)
        )
        dots = _dots(packing, tile, sums, quads).to("float32")
        scales = packing.scales(panel, group, span)
        product = dots * scales if product is None else fma(dots, scales, product)
        if packing.has_minimum:
            # Sum the codes, not the inputs: the rounding error then cancels against the minimum.
            product = fma(-packing.minimums(panel, group, span), sums.to("float32"), product)
    assert product is not None
    return product


@primitive
def _times_row_scales(packing: Packing, panel: Pointer, groups: int, sums: Tile) -> Tile:
    return sums * packing.row_scales(panel, groups) if packing.form.row_scale else sums


@routine
def ready_panel(packing: Any, sizes: Sizes, stored: Pointer, copies: Any) -> Any:
    """With `copies`, each thread unpacks a panel there once for all the tiles that meet it."""
    if copies is None:
        return stored
    for group in range(sizes.groups):
        unpack_group(packing, stored, group, mine(copies))
    return mine(copies)


@routine
def stream_product(
    packing: Any, tile: Tokens, sizes: Sizes, panel: Pointer, stream: Pointer, ahead: Pointer
) -> Any:
    """One tile of tokens times one panel. Also returns how far prefetching from `ahead` came."""
    x: Any = stream + STREAM_HEADER
    sums = zeros("float32", tile.count, COLUMNS)
    for _ in range(stream[0]):
        group = to("int64", x[tile.group_at])
        for _ in range(sizes.lines):
            prefetch(ahead)
            ahead += sizes.pace
        steps = spread(pointer_to("float32", x) + STEP, tile.count, tile.token_cells)
        sums = fma(_group_product(packing, tile, panel, group, x), steps, sums)
        x += tile.entry_cells
    return _times_row_scales(packing, panel, sizes.groups, sums), ahead


def quantized_product(
    chunk: int,
    split: Split,
    packing: Any,
    tile: Tokens,
    sizes: Sizes,
    weights: Rows,
    copies: Any,
    streams: Rows,
    bias: Any,
    out: Pointer,
) -> None:
    for item in part(split, chunk):
        batch, index = (0, item) if item < sizes.panels else divmod(item, sizes.panels)
        first, ahead = batch * sizes.tiles_at_once, row_of(weights, index) + sizes.lead
        panel = ready_panel(packing, sizes, row_of(weights, index), copies)
        for stream in range(first, minimum(first + sizes.tiles_at_once, sizes.tiles)):
            top, left = stream * tile.count, index * PANEL_ROWS
            target = out + (top * sizes.outputs + left)
            for column in range(0, PANEL_ROWS, 16):
                prefetch_rows(target + column, tile.count, sizes.outputs)
            sums, ahead = stream_product(
                packing, tile, sizes, panel, row_of(streams, stream), ahead
            )
            if bias is not None:
                sums += load_tile(bias + left, 1, COLUMNS, 0, None, sizes.outputs - left)
            store_tile(target, sums, sizes.outputs, sizes.tokens - top, sizes.outputs - left)


def lone_token_product(
    chunk: int,
    split: Split,
    packing: Packing,
    tile: Tokens,
    sizes: Sizes,
    strip: int,
    weights: Rows,
    stream: Pointer,
    bias: Any,
    out: Pointer,
) -> None:
    """An item is a `strip` of adjacent panels, which are read side by side.

    Against 8-bit weights one token waits for memory, and with 256-bit loads one stream gets two
    thirds of what four do. Narrower weights wait for their unpacking instead.
    """
    sums = stack("float32", _STRIP_SUMS)
    for item in part(split, chunk):
        first, panels = item * strip, minimum(strip, sizes.panels - item * strip)
        x: Any = stream + STREAM_HEADER
        for at in range(panels):
            store_tile(sums + at * PANEL_ROWS, zeros("float32", 1, COLUMNS), 0)
        for entry in range(stream[0]):
            group, step = to("int64", x[tile.group_at]), pointer_to("float32", x)[STEP]
            ahead = _STRIP_LEAD + entry * sizes.lines * sizes.pace
            for at in range(panels):
                panel, own = row_of(weights, first + at), sums + at * PANEL_ROWS
                for line in range(sizes.lines):
                    prefetch(panel + (ahead + line * sizes.pace))
                added = _group_product(packing, tile, panel, group, x)
                store_tile(own, fma(added, step, load_row(own, COLUMNS)), 0)
            x += tile.entry_cells
        for at in range(panels):
            panel, left = row_of(weights, first + at), (first + at) * PANEL_ROWS
            result = load_row(sums + at * PANEL_ROWS, COLUMNS)
            result = _times_row_scales(packing, panel, sizes.groups, result)
            if bias is not None:
                result += load_tile(bias + left, 1, COLUMNS, 0, None, sizes.outputs - left)
            store_tile(out + left, result, 0, None, sizes.outputs - left)


def tile_for(x: Ref, qtype: QuantType) -> Tokens:
    """The height that wastes least. Each pass over the weights costs about half a token."""
    tokens = prod(x.shape[:-1])
    best = min(HEIGHTS, key=lambda height: ceil_div(tokens, height) * (height + 0.5))
    return Tokens.against(qtype, best)


def _worth_unpacking(packing: Packing, tiles: int) -> bool:
    """With AVX-512 VNNI, spare units hide the unpacking of all but the most intricate forms."""
    if TARGET.isa == "avx512-vnni":
        return packing.spans > 1 and tiles >= 14
    return packing.form.bits < 8 and tiles >= 8


def rounded_input(plan: Plan, x: Ref, tile: Tokens, precise: bool) -> Rows:
    """Each tile's stream. Products that share a plan and an input round it once."""
    key = rounded, x, tile, precise
    if key not in plan.shared:
        plan.shared[key] = rounded(plan, x, prod(x.shape[:-1]), tile, precise)
    streams: Rows = plan.shared[key]
    return streams


class Schedule(NamedTuple):
    """How some tokens meet a weight. An item is one panel times `sizes.tiles_at_once` tiles."""

    packing: Packing
    sizes: Sizes
    weights: Rows
    copies: Own | None
    item_nanoseconds: float


def most_tiles_at_once(tile: Tokens, inputs: int) -> int:
    return max(1, _STREAM_BYTES // max(1, ceil_div(inputs, GROUP) * 4 * tile.entry_cells))


def schedule(plan: Plan, tile: Tokens, tokens: int, weight: Ref) -> Schedule:
    outputs, inputs = weight.shape
    tiles, count = ceil_div(tokens, tile.count), ceil_div(outputs, PANEL_ROWS)
    groups = ceil_div(inputs, GROUP)
    batches = ceil_div(tiles, most_tiles_at_once(tile, inputs))
    at_once, weights = ceil_div(tiles, batches), Rows(weight, panel_nbytes(weight.layout))
    # While several tiles pass over one panel, fetch the next at an even pace.
    lead = _PREFETCH_DISTANCE if at_once == 1 else weights.stride
    each = weights.stride / max(1, at_once * groups)
    lines = max(1, ceil(each / 64))
    sizes = Sizes(tokens, outputs, count, groups, tiles, at_once, lead, lines, ceil(each / lines))
    cost = weights.stride / 25 + sizes.tiles_at_once * tile.count * inputs * PANEL_ROWS / 250
    packing, copies = packing_of(weight.layout.qtype), None
    if tile.count == HEIGHTS[-1] and _worth_unpacking(packing, at_once):
        packing = Unpacked(packing.form)
        copies = plan.own_scratch(sizes.groups * packing.group_nbytes, DataType.UINT8)
    return Schedule(packing, sizes, weights, copies, 10 + cost)


def product(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool) -> Blocks:
    """Returns the block of `out` that each item fills."""
    tile = tile_for(x, weight.layout.qtype)
    streams = rounded_input(plan, x, tile, precise)
    packing, sizes, weights, copies, cost = schedule(plan, tile, out.shape[0], weight)
    if sizes.tokens == 1 and LANES == 8 and packing.form.bits == 8:
        # Each thread needs a few strips, for their shares to come out even.
        strip = max(1, min(_STRIP_PANELS, sizes.panels // (4 * plan.threads)))
        blocks = Blocks.of(1, sizes.outputs, 1, strip * PANEL_ROWS)
        operands = strip, weights, streams.data, bias, out
        plan.over(lone_token_product, blocks.total, strip * cost, packing, tile, sizes, *operands)
        return blocks
    args = packing, tile, sizes, weights, copies, streams, bias, out
    blocks = Blocks.of(sizes.tokens, sizes.outputs, sizes.tiles_at_once * tile.count, PANEL_ROWS)
    plan.over(quantized_product, blocks.total, cost, *args)
    return blocks
