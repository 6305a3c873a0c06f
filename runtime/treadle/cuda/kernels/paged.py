# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
"""The paged cache, which holds all keys and then all values, as `[page, kv_head, slot, width]`."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.core.layout import dense
from treadle.core.sizes import ceil_div
from treadle.cuda.kernels import rounding
from treadle.cuda.kernels.access import (
    INFINITY,
    as_stored,
    at_least_once,
    load,
    load_as,
    store,
    unravel,
    within,
)
from treadle.cuda.kernels.attention import (
    SLICE,
    attend,
    binary_scale,
    contribution,
    empty_softmax,
    has_nan,
    tiling,
    value_features,
)
from treadle.cuda.kernels.rope import Rotation, rotate
from treadle.cuda.kernels.rounding import store_rounded
from treadle.cuda.kernels.rows import finite_base, normalized
from treadle.cuda.plan import Plan, View, power_of_two, varying
from treadle.engine.planning import Ref
from treadle.ops import Call
from treadle_interfaces import DataType

_PADDING = tl.constexpr(-1)
_MAX_PARTS = 32
_KEYS_PER_PART = 64
_MOST_PER_TOKEN = 4096
"""The features of a token's keys, or of its values, that one program can write at once."""


class Paging(NamedTuple):
    """Where tokens go: each index, the end of its range, and its check."""

    sequences: Any
    sequence_end: Any
    sequence_check: Any
    positions: Any
    position_end: Any
    position_check: Any
    table: Any
    page_end: Any
    page_check: Any


@triton.jit
def _locate(paging, token, live):
    """Each token's sequence and position. One that is out of range becomes padding."""
    sequence = load(paging.sequences, (token,), live).to(tl.int64)
    position = load(paging.positions, (token,), live).to(tl.int64)
    live = within(paging.sequence_check, sequence, paging.sequence_end, live)
    live = within(paging.position_check, position, paging.position_end, live & (sequence >= 0))
    sequence = tl.where(live, sequence, _PADDING).to(paging.sequence_end.dtype)
    return sequence, tl.where(live, position, _PADDING).to(paging.position_end.dtype)


@triton.jit
def _page(paging, sequence, entry, live):
    return load(paging.table, (sequence, entry), live).to(tl.int64)


@triton.jit
def _bias_at(bias, head, distance, farthest, live):
    return load(bias, (head, tl.minimum(distance, farthest)), live)


@triton.jit
def scatter_kv(
    keys,
    values,
    k,
    v,
    paging,
    heads,
    dim,
    value_dim,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
):
    token = tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    d = tl.program_id(2) * DIM + tl.arange(0, DIM)[None, :]
    sequence, position = _locate(paging, token, token >= 0)
    page = _page(paging, sequence, position // PAGE, sequence != _PADDING)
    live = within(paging.page_check, page, paging.page_end, sequence != _PADDING)
    live &= head < heads
    slot = page, head, position % PAGE, d
    in_key, in_value = live & (d < dim), live & (d < value_dim)
    store(keys, slot, load(k, (token, head, d), in_key), in_key)
    store(values, slot, load(v, (token, head, d), in_value), in_value)


@triton.jit
def rotate_and_scatter(
    rotations,
    keys,
    values,
    k,
    v,
    paging,
    heads,
    dim,
    value_dim,
    ROTATIONS: tl.constexpr,
    TURNED_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
):
    """A program has all of one token, so it may read back the keys that it has turned."""
    for at in tl.static_range(ROTATIONS):
        rotate(rotations[at], TURNED_HEADS, PAIRS)
    tl.debug_barrier()
    scatter_kv(keys, values, k, v, paging, heads, dim, value_dim, PAGE, HEADS, DIM)


@triton.jit
def paged_flash_attention(
    out,
    log_totals,
    q,
    keys,
    values,
    paging,
    bias,
    farthest,
    scale,
    tiles,
    group,
    tokens,
    window,
    dim,
    value_dim,
    PAGE: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
):
    """A tile of rows has a program for each of its tokens, and for each part of the keys.

    The first token of a sequence in the tile does the work for them all. So a prompt reads its keys
    once per tile, and the sequences of a decode step still run side by side.
    """
    tile, kv_head, nth = unravel(tl.program_id(0), tiles)
    flat = tile.to(tokens.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, d = flat // group, kv_head * group + flat % group, tl.arange(0, DIM)[None, :]
    leader = tile.to(tokens.dtype) * ROWS // group + nth
    sequences, positions = _locate(paging, token, token < tokens)
    sequence = tl.max(tl.where(token == leader, sequences, _PADDING))
    in_sequence = (sequences == sequence) & (token < tokens)
    if tl.min(tl.where(in_sequence, token, leader + 1)) != leader:
        return
    key_end = tl.where(in_sequence, positions + 1, 0)
    part, length = tl.program_id(1), tl.max(key_end)
    earliest = 0
    if window is not None:
        starts = tl.maximum(key_end - window, 0).to(length.dtype)
        earliest = tl.min(tl.where(in_sequence, starts, length))
    span = tl.cdiv(length - earliest, KEYS * tl.num_programs(1)) * KEYS
    first = earliest + part * span
    end = tl.minimum(length, first + span)

    # Checking pages here keeps stores out of the main loop, whose loads can then run ahead.
    at_once: tl.constexpr = 128 if window is None else 16
    for start in range(first // PAGE, tl.cdiv(end, PAGE), at_once):
        entry = start + tl.arange(0, at_once)
        used = entry < tl.cdiv(end, PAGE)
        if window is not None:  # The rows' windows may have gaps between them.
            entries = entry[None, :]
            reached = (entries >= starts // PAGE) & (entries < tl.cdiv(key_end, PAGE))
            used &= tl.max(reached.to(tl.int32), 0) != 0
        within(paging.page_check, _page(paging, sequence, entry, used), paging.page_end, used)

    q_tile = load_as(q, (token, head, d), in_sequence & (d < dim), OPERAND)
    if value_dim is None:  # One set of offsets then serves both.
        values = View(values.data, keys.strides)
    e, width = value_features(d, dim, value_dim, VALUE_DIM)
    state = empty_softmax(ROWS, VALUE_DIM)
    # Only a tile of 64 rows takes Hopper's instruction. A shorter one's parts are often empty.
    for start in range(first, at_least_once(first, end) if ROWS >= 64 else end, KEYS):
        key = start + tl.arange(0, KEYS)
        page = _page(paging, sequence, key // PAGE, key < end)
        present = (key < end) & (page >= 0) & (page < paging.page_end)
        visible = key[None, :] < key_end
        if window is not None:
            visible &= key_end - key[None, :] <= window
        slot = page[:, None], kv_head, key[:, None] % PAGE
        k = load_as(keys, slot + (d,), present[:, None] & (d < dim), OPERAND)
        v = load_as(values, slot + (e,), present[:, None] & (e < width), OPERAND)
        distance = key_end - 1 - key[None, :]
        bias_tile = None if bias is None else _bias_at(bias, head, distance, farthest, visible)
        state = attend(state, q_tile, k, v, visible, scale, bias_tile)
    peak, total, weighted = state
    store(out, (token, head, part, e), normalized(weighted, total), in_sequence & (e < width))
    if has_nan(weighted):
        tl.debug_barrier()
        for offset in range(0, width, SLICE):
            features = offset + tl.arange(0, SLICE)[None, :]
            redone = tl.zeros((ROWS, SLICE), tl.float32)
            for key_at in tl.range(first, end, num_stages=1):
                its_page = _page(paging, sequence, key_at // PAGE, True)
                exists = (its_page >= 0) & (its_page < paging.page_end)
                sees = key_at < key_end
                if window is not None:
                    sees &= key_end - key_at <= window
                its_slot = its_page, kv_head, key_at % PAGE
                its_k = load(keys, its_slot + (d,), exists & (d < dim))
                its_v = load(values, its_slot + (features,), exists & (features < width))
                gap = key_end - 1 - key_at
                its_bias = None if bias is None else _bias_at(bias, head, gap, farthest, sees)
                redone += contribution(q_tile, its_k, its_v, sees, peak, scale, its_bias)
            inside = in_sequence & (features < width)
            store(out, (token, head, part, features), normalized(redone, total), inside)
    if log_totals is not None:
        store(log_totals, (token, head, part), peak + tl.log2(total), in_sequence)


@triton.jit
def merge_parts(
    out, rounded, partial, log_totals, heads, parts, dim, PARTS: tl.constexpr, DIM: tl.constexpr
):
    """Average the parts' results, each by its share of the softmax."""
    row = tl.program_id(0) // heads, tl.program_id(0) % heads
    part, d = tl.arange(0, PARTS)[:, None], tl.arange(0, DIM)[None, :]
    logs = tl.where(part < parts, load(log_totals, row + (part,), part < parts), -INFINITY)
    weights = tl.exp2(logs - finite_base(tl.max(logs)))
    weighted = weights * load(partial, row + (part, d), (part < parts) & (d < dim))
    result = normalized(tl.sum(weighted, 0, keep_dims=True), tl.sum(weights))
    store(out, row + (d,), result, d < dim)
    if rounded is not None:
        first = tl.program_id(0) * dim
        store_rounded(rounded, first, first + dim, as_stored(out, result))


def _addressing(
    plan: Plan, op: str, cache: Ref, block_table: Ref, sequences: Ref, positions: Ref
) -> dict[str, Any]:
    pages, page_size, kv_heads, dim = cache.shape
    rows, entries = block_table.shape
    paging = Paging(
        *(sequences, varying(rows), plan.check("sequence", low=_PADDING.value, op=op)),
        *(positions, varying(entries * page_size), plan.check("position", op=op)),
        *(block_table, varying(pages), plan.check("page", op=op)),
    )
    keys, values = (
        dense((pages, kv_heads, page_size, width), cache.dtype)
        for width in (dim, cache.layout.value_dim)
    )
    stored = {"keys": cache.alias(keys), "values": cache.alias(values, keys.nbytes)}
    return {**stored, "paging": paging, "PAGE": page_size}


def _scattering(plan: Plan, k: Ref, v: Ref, **paging: Ref) -> dict[str, Any]:
    sizes = {"heads": varying(k.shape[1]), "dim": k.shape[2], "value_dim": v.shape[2]}
    return {"k": k, "v": v, **sizes, **_addressing(plan, "write_kv", **paging)}


def write_kv(plan: Plan, k: Ref, v: Ref, **paging: Ref) -> None:
    tokens, heads, dim = k.shape
    grid = tokens, ceil_div(heads, 8), ceil_div(max(dim, v.shape[2]), 128)
    plan.launch(scatter_kv, grid, HEADS=8, DIM=128, **_scattering(plan, k, v, **paging))


def _whole_token(k: Any, v: Any) -> tuple[int, int]:
    """The heads and features of a tile that holds one token's keys, or its values."""
    return power_of_two(k.shape[1]), power_of_two(max(k.shape[2], v.shape[2]))


def fits_one_program(write: Call) -> bool:
    heads, dim = _whole_token(write.args["k"], write.args["v"])
    return heads * dim <= _MOST_PER_TOKEN


def rotate_and_write(
    plan: Plan, rotations: Sequence[Rotation], k: Ref, v: Ref, **paging: Ref
) -> None:
    pairs = power_of_two(max(each.pairs for each in rotations))
    heads, dim = _whole_token(k, v)
    plan.launch(
        rotate_and_scatter,
        (k.shape[0],),
        warps=8,
        rotations=tuple(rotations),
        ROTATIONS=len(rotations),
        TURNED_HEADS=power_of_two(2048 // pairs, most=32),
        PAIRS=pairs,
        HEADS=heads,
        DIM=dim,
        **_scattering(plan, k, v, **paging),
    )


def paged_attention(
    plan: Plan,
    out: Ref,
    q: Ref,
    scale: float,
    distance_bias: Ref | None,
    window: int | None = None,
    softcap: float | None = None,
    **paging: Ref,
) -> None:
    (tokens, heads, value_dim), (_, page_size, kv_heads, _) = out.shape, paging["cache"].shape
    group, (sequences, entries) = heads // kv_heads, paging["block_table"].shape
    most_keys = min(entries * page_size, window or entries * page_size)
    rows_together = ceil_div(tokens, sequences or 1) * group
    tile = tiling(
        plan, rows_together, value_dim, distance_bias, bool(window or softcap), q, paging["cache"]
    )
    rows = tile["ROWS"]
    row_tiles = ceil_div(tokens * group, rows)
    # Unless groups fill a tile evenly, one may straddle its start.
    tokens_per_tile = ceil_div(rows, group) + (rows % group > 0)
    tiles = row_tiles, kv_heads, min(tokens, tokens_per_tile)
    busy_programs = kv_heads * max(row_tiles, min(tokens, sequences))
    parts = plan.splits(busy_programs, min(_MAX_PARTS, most_keys // _KEYS_PER_PART))
    partial, log_totals = out[:, :, None], None
    if parts > 1:
        partial = plan.scratch((tokens, heads, parts, value_dim), DataType.FLOAT32)
        log_totals = plan.scratch((tokens, heads, parts), DataType.FLOAT32)
    plan.launch(
        paged_flash_attention,
        (prod(tiles), parts),
        out=partial,
        log_totals=log_totals,
        q=q,
        bias=distance_bias,
        farthest=distance_bias and varying(distance_bias.shape[1] - 1),
        scale=binary_scale(scale, softcap),
        tiles=tuple(map(varying, tiles)),
        group=varying(group),
        tokens=varying(tokens),
        window=window and varying(most_keys),
        **tile,
        **_addressing(plan, "paged_attention", **paging),
    )
    if parts > 1:
        plan.launch(
            merge_parts,
            (tokens * heads,),
            out=out,
            rounded=rounding.claim(plan, out),
            partial=partial,
            log_totals=log_totals,
            heads=varying(heads),
            parts=varying(parts),
            dim=value_dim,
            PARTS=_MAX_PARTS,
            DIM=power_of_two(value_dim, 16),
        )


PLANNERS: dict[str, Any] = {"write_kv": write_kv, "paged_attention": paged_attention}
