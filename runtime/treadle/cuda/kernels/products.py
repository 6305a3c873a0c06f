# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
"""Products on the tensor cores, and looking up rows of a table."""

from math import prod
from typing import Any

import triton
import triton.language as tl

from treadle.core.layout import dense
from treadle.core.sizes import aligned, ceil_div
from treadle.cuda.kernels import gemv
from treadle.cuda.kernels.access import at_least_once, load, load_as, share, store, unravel, within
from treadle.cuda.kernels.rows import own_part
from treadle.cuda.kernels.tf32 import dot
from treadle.cuda.kernels.unpack import GROUP, PANEL, exceeds_float16, read_weights
from treadle.cuda.packing import Packing, packing_of
from treadle.cuda.plan import Plan, flatten, varying
from treadle.engine.planning import Ref, as_matrices
from treadle_interfaces import DataType

_BAND = 8
"""Tiles of x that run side by side, so that both operands are found in the L2 cache."""
_SCANNED = tl.constexpr(512)
"""The weights of a row whose scales are checked at once."""


@triton.jit
def _places(w, tile, start, end, N: tl.constexpr, K: tl.constexpr):
    """Those of `[N, K]` packed weights, and which of them exist."""
    panel = tile * (N // PANEL) + tl.arange(0, N // PANEL)[:, None, None]
    row = tl.arange(0, PANEL)[None, :, None]
    group = start // GROUP + tl.arange(0, K // GROUP)[None, None, :]
    return (panel, group, row), (panel < w.panels) & (group < tl.cdiv(end, GROUP))


@triton.jit
def _tile_exceeds_float16(w, tile, first, end, FORM: tl.constexpr, N: tl.constexpr):
    """This reads only the scales."""
    found = tl.zeros((N // PANEL, PANEL, _SCANNED // GROUP), tl.int1)
    for start in range(first, end, _SCANNED):
        place, live = _places(w, tile, start, end, N, _SCANNED)
        found |= exceeds_float16(w, place, live, FORM)
    return tl.max(found.to(tl.int32)) != 0


@triton.jit
def _evens_first(weights, start):
    """The tile with each 16 columns in the order 0, 2, ... 14, 1, 3, ... 15, and each column's k.

    A thread decodes neighbours, which this puts 8 apart. Each of Triton's layouts for TF32 gives
    such columns to one thread. Otherwise the tile would go through shared memory in 8 rounds.
    """
    rows: tl.constexpr = weights.shape[0]
    columns: tl.constexpr = weights.shape[1]
    reordered = weights.reshape(rows, columns // 16, 8, 2).permute(0, 1, 3, 2)
    at = tl.arange(0, columns)
    return reordered.reshape(rows, columns), start + at // 16 * 16 + at % 8 * 2 + at // 8 % 2


@triton.jit
def _sums_in(
    x,
    w,
    batch,
    m,
    live,
    tile_n,
    outputs,
    first,
    end,
    FORM: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """`tile_sums`, with both operands converted to `OPERAND` whatever their range."""
    n = tile_n * N + tl.arange(0, N)[:, None]
    total = tl.zeros((N, m.shape[1]), tl.float32)
    for start in range(first, at_least_once(first, end), K):
        k = start + tl.arange(0, K)
        if FORM is None:
            weights = load_as(
                w, batch + (n, k[None, :]), (n < outputs) & (k < end)[None, :], OPERAND
            )
        else:
            place, exists = _places(w, tile_n, start, end, N, K)
            weights = read_weights(w, place, exists, FORM, OPERAND).reshape(N, K)
            if OPERAND.is_fp32():
                weights, k = _evens_first(weights, start)
        values = load_as(x, batch + (m, k[:, None]), live & (k < end)[:, None], OPERAND)
        total = dot(weights, values, total, PRECISION)
    return total


@triton.jit
def tile_sums(
    x,
    w,
    batch,
    m,
    live,
    tile_n,
    outputs,
    first,
    end,
    FORM: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Tile `tile_n` of the weights times the `live` rows `m` of x, over k from `first` to `end`."""
    total = _sums_in(
        x, w, batch, m, live, tile_n, outputs, first, end, FORM, OPERAND, PRECISION, N, K
    )
    may_not_fit: tl.constexpr = FORM is not None and OPERAND.is_fp16()
    if may_not_fit and _tile_exceeds_float16(w, tile_n, first, end, FORM, N):
        # That is rare, so such a tile is summed again in TF32, which has float32's range.
        total = _sums_in(
            x, w, batch, m, live, tile_n, outputs, first, end, FORM, tl.float32, PRECISION, N, GROUP
        )
    return total


@triton.jit
def tiled_product(
    out,
    x,
    w,
    bias,
    batches,
    tiles,
    rows,
    outputs,
    inputs,
    span,
    FORM: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """`out[..., m, n, part] = sum(x[..., m, k] * w[..., n, k])`, over one part of the k.

    It is computed transposed, because Hopper's instruction is 64 rows tall but may be narrow.
    """
    flat, band, tile_n, in_band = unravel(tl.program_id(0).to(tl.int64), tiles)
    batch, first_row = unravel(flat, batches), (band * tiles[3] + in_band) * M
    if first_row >= rows:
        return
    m, n = first_row + tl.arange(0, M)[None, :], tile_n * N + tl.arange(0, N)[:, None]
    part, first, end = own_part(inputs, span)
    total = tile_sums(
        x, w, batch, m, m < rows, tile_n, outputs, first, end, FORM, OPERAND, PRECISION, N, K
    )
    if bias is not None:
        total += load(bias, (n,), (n < outputs) & (part == 0))
    store(out, batch + (m, n, part), total, (m < rows) & (n < outputs))


@triton.jit
def add_parts(out, partial, parts, count, BLOCK: tl.constexpr):
    flat, total = share(BLOCK), tl.zeros((BLOCK,), tl.float32)
    for part in range(parts):
        total += load(partial, (part, flat), flat < count)
    store(out, (flat,), total, flat < count)


@triton.jit
def gather_rows(
    out, table, ids, check, count, rows, length, FORM: tl.constexpr, SIZE: tl.constexpr
):
    """A thread copies 32 values. Without `ids` it is every row, in order."""
    groups, flat = tl.cdiv(length, GROUP), share(SIZE)[:, None]
    token, group = flat // groups, flat % groups
    row, live = token, token < count
    if ids is not None:
        row = load(ids, (token,), live).to(tl.int64)
        live = within(check, row, rows, live)
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    if FORM is None:
        values = load(table, (row, column), live & (column < length))
    else:
        place = [axis[None, :, :] for axis in (row // PANEL, group, row % PANEL)]
        values = read_weights(table, place, live[None, :, :], FORM, tl.float32).reshape(SIZE, GROUP)
    store(out, (token, column), values, (token < count) & (column < length))


def operand_type(*refs: Ref) -> Any:
    """What tensor cores take these as: their one 16-bit type, or else float32."""
    dtypes = {ref.dtype for ref in refs}
    return getattr(tl, dtypes.pop() if len(dtypes) == 1 else "float32")


def _tile(count: int, wide: bool, small: bool) -> dict[str, int]:
    """The tile for `count` rows of x. float32 is `wide`."""
    if count <= 16:
        return {"M": 16, "N": 64, "K": 64 if wide or small else 128, "warps": 4}
    if count <= 64 or small:
        return {"M": 64, "N": 128, "K": 32 if wide else 64, "warps": 8}
    return {"M": 128, "N": 128, "K": 32 if wide else 64, "warps": 8}


def tiling(count: int, x: Ref, w: Ref, precise: bool) -> dict[str, Any]:
    """The constants of a kernel that calls `tile_sums` on about `count` rows of x."""
    packing = packing_of(w)
    if packing is None:
        # TF32 holds every value of both 16-bit types, so a mix of them takes only one product.
        is_exact = DataType.FLOAT32 not in (x.dtype, w.dtype)
        operand, precision = operand_type(x, w), "tf32" if is_exact else "tf32x3"
    else:
        operand, precision = (tl.float32, "tf32x3") if precise else (operand_type(x), "tf32")
    wide = operand == tl.float32
    # Three TF32 products need more registers, and so do rows that must be read value by value.
    small = (wide and precision == "tf32x3") or x.shape[-1] % 16 != 0
    tile = _tile(count, wide, small)
    return {"FORM": packing and packing.form, "OPERAND": operand, "PRECISION": precision, **tile}


def _multiply(plan: Plan, out: Ref, x: Ref, w: Ref, bias: Ref | None, precise: bool) -> None:
    """`[..., m, k]` times the transpose of `[..., n, k]`, with the leading axes of `out`."""
    *batch, count, outputs = out.shape
    packing = packing_of(w)
    tile, inputs = tiling(count, x, w, precise), x.shape[-1]

    row_tiles = ceil_div(count, tile["M"])
    bands = ceil_div(row_tiles, _BAND)
    tiles = prod(batch), bands, ceil_div(outputs, tile["N"]), ceil_div(row_tiles, bands)
    # With few rows the weights' bytes set the pace, and many programs must be loading at once.
    parts = plan.splits(prod(tiles), min(16, inputs // 512), per_processor=4 if count <= 16 else 1)
    span = aligned(ceil_div(inputs or 1, parts), tile["K"])
    parts = ceil_div(inputs or 1, span)
    target = out[..., None]
    if parts > 1:
        target = plan.scratch((parts, *out.shape), DataType.FLOAT32).axis_last(0)
    batches, (flat_target, flat_x, *flat_w) = flatten(
        [target, x, *([] if packing else [w])], len(batch)
    )
    plan.launch(
        tiled_product,
        (prod(tiles), parts),
        registers=255,
        out=flat_target,
        x=flat_x,
        w=packing.argument(w) if packing else flat_w[0],
        bias=bias,
        batches=batches,
        tiles=tuple(map(varying, tiles)),
        rows=varying(count),
        outputs=outputs,
        inputs=inputs,
        span=span,
        **tile,
    )
    if parts > 1:
        size = out.layout.size
        plan.launch(
            add_parts,
            (ceil_div(size, 512),),
            out=out.shaped(size),
            partial=target.shaped(parts, size),
            parts=varying(parts),
            count=size,
            BLOCK=512,
        )


def linear(plan: Plan, out: Ref, x: Ref, weight: Ref, bias: Ref | None, precise: bool) -> None:
    count, (outputs, inputs) = prod(x.shape[:-1]), weight.shape
    x = plan.reshape(x, count, inputs)
    out = out.shaped(count, outputs)
    if gemv.suits(x.shape, weight.layout):
        gemv.multiply(plan, x, [gemv.Linear(out, weight, bias)])
    else:
        _multiply(plan, out, x, weight, bias, precise)


def matmul(plan: Plan, out: Ref, a: Ref, b: Ref, transpose_b: bool) -> None:
    out, a, b = as_matrices(out, a, b, transpose_b)
    a, b = (each.broadcast(out.shape[:-2] + each.shape[-2:]) for each in (a, b))
    _multiply(plan, out, a, b, bias=None, precise=True)


def embedding(plan: Plan, out: Ref, table: Ref, ids: Ref | None, **_: Any) -> None:
    *leading, length = out.shape
    count = prod(leading)
    packing = packing_of(table)
    plan.launch(
        gather_rows,
        (ceil_div(count * ceil_div(length, GROUP.value), 128),),
        registers=128,
        out=out.shaped(count, length),
        table=packing.argument(table) if packing else table,
        ids=ids and plan.reshape(ids, count),
        check=ids and plan.check("id"),
        count=varying(count),
        rows=varying(table.shape[-2]),
        length=length,
        FORM=packing and packing.form,
        SIZE=128,
    )


def dequantize(plan: Plan, out: Ref, weight: Ref) -> None:
    matrix, stored = dense(out.shape[-2:], out.dtype), Packing(weight.layout).nbytes
    for at in range(prod(out.shape[:-2])):
        source = weight.alias(weight.layout, at * stored)
        embedding(plan, out.alias(matrix, at * matrix.nbytes), source, ids=None)


PLANNERS: dict[str, Any] = {each.__name__: each for each in (linear, matmul, embedding, dequantize)}
