"""The paged cache's layout, and `write_kv`.

A page holds each head in turn, and a head holds runs of up to `LANES` tokens. A run has its keys
as `[dim, tokens]`, so that one register meets a query with many keys, then its values as
`[tokens, value_dim]`.
"""

from functools import partial
from typing import Any, NamedTuple

from treadle.core.layout import CacheLayout
from treadle.core.sizes import ceil_div
from treadle.cpu.kernels.strided import (
    Rows,
    as_rows,
    contiguous,
    row_of,
    transpose_block,
    with_adjacent_rows,
)
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Explain, Plan, Split, fault, part
from treadle.cpu.vector import LANES, Pointer, load, minimum, routine, scatter, store
from treadle.engine.planning import Ref
from treadle.ops.checks import out_of_range
from treadle_interfaces import DataType

SLACK = 256
"""Bytes after the last page. Attention reads whole registers, and drops the lanes it overran."""

BAD_SEQUENCE, BAD_POSITION, BAD_PAGE = range(3)
_TOKENS_AT_ONCE = 2048


class Heads(NamedTuple):
    """Rows by token and head. Tokens are numbered across the batch, `length` to an entry."""

    data: Any
    length: int
    batch: int
    token: int
    head: int


@routine
def head_of(x: Heads, token: int, head: int) -> Any:
    entry, at = (0, token) if token < x.length else divmod(token, x.length)
    return x.data + (entry * x.batch + at * x.token + head * x.head)


def token_heads(plan: Plan, x: Ref) -> Heads:
    """From `[tokens, heads, dim]`."""
    x = with_adjacent_rows(plan, x)
    return Heads(x, x.shape[0], 0, *x.strides[:2])


def batch_heads(x: Ref) -> Heads:
    """From `[batch, heads, seq, any]`."""
    batch, head, token, _ = x.strides
    return Heads(x, x.shape[2], batch, token, head)


class Pages(NamedTuple):
    data: Any
    pages: int
    heads: int
    dim: int
    value_dim: int
    runs: int
    """Per page."""
    width: int
    """Tokens per run."""


class Paging(NamedTuple):
    """Where each token is."""

    table: Rows
    table_rows: int
    capacity: int
    sequences: Any
    positions: Any


def pages_of(data: Ref, layout: CacheLayout) -> Pages:
    width = max(n for n in range(1, LANES + 1) if layout.page_size % n == 0)
    runs = layout.page_size // width
    return Pages(data, layout.pages, layout.kv_heads, layout.dim, layout.value_dim, runs, width)


def paging_of(plan: Plan, cache: Pages, block_table: Ref, sequences: Ref, positions: Ref) -> Paging:
    rows, length = block_table.shape
    return Paging(
        as_rows(plan, block_table, DataType.INT64),
        rows,
        length * cache.runs * cache.width,
        contiguous(plan, sequences, DataType.INT64),
        contiguous(plan, positions, DataType.INT64),
    )


def paging_faults(op: str, cache: Pages, paging: Paging) -> list[Explain]:
    return [
        partial(out_of_range, op, "sequence", low=-1, end=paging.table_rows),
        partial(out_of_range, op, "position", low=0, end=paging.capacity),
        partial(out_of_range, op, "page", low=0, end=cache.pages),
    ]


@routine
def token_fault(paging: Paging, sequence: int, position: int) -> int:
    if not -1 <= sequence < paging.table_rows:
        return fault(BAD_SEQUENCE, sequence)
    if sequence >= 0 and not 0 <= position < paging.capacity:
        return fault(BAD_POSITION, position)
    return 0


@routine
def run_size(cache: Pages) -> int:
    return (cache.dim + cache.value_dim) * cache.width


@routine
def run_offset(cache: Pages, page: int, head: int, run: int) -> int:
    return ((page * cache.heads + head) * cache.runs + run) * run_size(cache)


@routine
def _fill(
    run: Pointer,
    cache: Pages,
    slot: int,
    count: int,
    keys: Pointer,
    key_stride: int,
    values: Pointer,
    value_stride: int,
) -> None:
    """Put `count` tokens into a run, from `slot` on."""
    dim, value_dim, width = cache.dim, cache.value_dim, cache.width
    if count == LANES:
        transpose_block(keys, key_stride, run, width, dim, count)
    for at in range(count):
        if count < LANES:
            for i in range(0, dim, LANES):
                key = load(keys + (at * key_stride + i), dim - i)
                scatter(run + (i * width + slot + at), width, key, dim - i)
        for i in range(0, value_dim, LANES):
            value = load(values + (at * value_stride + i), value_dim - i)
            store(run + (width * dim + (slot + at) * value_dim + i), value, value_dim - i)


def write_tokens(
    chunk: int, split: Split, tokens: int, cache: Pages, paging: Paging, k: Heads, v: Heads
) -> int:
    width = cache.width
    for item in part(split, chunk):
        batch, head = divmod(item, cache.heads)
        token, end = batch * _TOKENS_AT_ONCE, minimum((batch + 1) * _TOKENS_AT_ONCE, tokens)
        while token < end:
            sequence, position = paging.sequences[token], paging.positions[token]
            problem = token_fault(paging, sequence, position)
            if problem != 0:
                return problem
            if sequence < 0:
                token += 1
                continue
            run, slot = divmod(position, width)
            page = row_of(paging.table, sequence)[run // cache.runs]
            if not 0 <= page < cache.pages:
                return fault(BAD_PAGE, page)
            count = 1  # Tokens that follow each other within a run are written together.
            while count < minimum(width - slot, end - token):
                following = paging.sequences[token + count], paging.positions[token + count]
                if following != (sequence, position + count):
                    break
                count += 1
            target = cache.data + run_offset(cache, page, head, run % cache.runs)
            key, value = head_of(k, token, head), head_of(v, token, head)
            _fill(target, cache, slot, count, key, k.token, value, v.token)
            token += count
    return 0


@lowers("write_kv")
def write_kv(plan: Plan, cache: Ref, k: Ref, v: Ref, **places: Ref) -> None:
    tokens, pages = k.shape[0], pages_of(cache, cache.layout)
    paging = paging_of(plan, pages, **places)
    items = pages.heads * ceil_div(tokens, _TOKENS_AT_ONCE)
    cost = min(tokens, _TOKENS_AT_ONCE) * (15 + 0.6 * pages.dim)
    args = tokens, pages, paging, token_heads(plan, k), token_heads(plan, v)
    plan.over(write_tokens, items, cost, *args, faults=paging_faults("write_kv", pages, paging))


@routine
def fill_run(
    run: Pointer, cache: Pages, k: Heads, v: Heads, entry: int, head: int, first: int
) -> None:
    """Lay out up to `LANES` tokens of one entry of a batch as a run."""
    count = minimum(LANES, k.length - first)
    keys = k.data + (entry * k.batch + head * k.head + first * k.token)
    values = v.data + (entry * v.batch + head * v.head + first * v.token)
    _fill(run, cache, 0, count, keys, k.token, values, v.token)


def fill_runs(chunk: int, split: Split, cache: Pages, k: Heads, v: Heads) -> None:
    """Each entry of a batch becomes one page."""
    for item in part(split, chunk):
        strip, run = divmod(item, cache.runs)
        entry, head = divmod(strip, cache.heads)
        target = cache.data + run_offset(cache, entry, head, run)
        fill_run(target, cache, k, v, entry, head, run * LANES)
