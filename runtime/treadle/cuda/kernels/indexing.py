# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Gathers, scatters and `arange`."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from treadle.core.layout import replaced, strided
from treadle.core.sizes import ceil_div
from treadle.cuda.kernels.access import at, load_as, report, share, store, unravel
from treadle.cuda.plan import Plan, flatten, varying
from treadle.engine import placing
from treadle.engine.placing import Indexed
from treadle.engine.planning import Ref
from treadle_interfaces import DataType, Scalar

_BLOCK = 512


@triton.jit
def _own_elements(index, step, size, check, sizes, count, BLOCK: tl.constexpr):
    """This program's elements, their offsets in the table, and which of them are in range."""
    flat = share(BLOCK)
    place, live = unravel(flat, sizes), flat < count
    chosen = load_as(index, place, live, tl.int64)
    position = tl.where(chosen < 0, chosen + size, chosen)
    fits = (position >= 0) & (position < size)
    report(check, live & ~fits, chosen, size)
    return place, position * step, live & fits


@triton.jit
def gather_elements(values, index, table, step, size, check, sizes, count, BLOCK: tl.constexpr):
    place, offset, live = _own_elements(index, step, size, check, sizes, count, BLOCK)
    tl.store(at(values, place), tl.load(at(table, place) + offset, live, other=0), live)


@triton.jit
def scatter_elements(
    values,
    index,
    table,
    winners,
    step,
    size,
    check,
    sizes,
    count,
    CLAIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """It runs twice. First each element claims its target, and then the last claimant writes."""
    place, offset, live = _own_elements(index, step, size, check, sizes, count, BLOCK)
    winner, number = at(winners, place) + offset, share(BLOCK)
    if CLAIM:
        tl.atomic_max(winner, number, live, sem="relaxed")
    else:
        won = live & (tl.load(winner, live, other=-1) == number)
        tl.store(at(table, place) + offset, tl.load(at(values, place), won, other=0), won)


@triton.jit
def count_up(out, start, step, count, BLOCK: tl.constexpr):
    flat = share(BLOCK)
    store(out, (flat,), start + flat.to(step.dtype) * step, flat < count)


def arange(plan: Plan, out: Ref, start: Scalar, step: Scalar, **_: Any) -> None:
    wide, count = np.float64 if out.dtype.is_float else np.int64, out.layout.size
    numbers: dict[str, Any] = {"start": wide(start), "step": wide(step), "count": varying(count)}
    plan.launch(count_up, (ceil_div(count, _BLOCK),), out=out, **numbers, BLOCK=_BLOCK)


def _launch(
    plan: Plan, kernel: Any, operands: Indexed, others: dict[str, Ref], **arguments: Any
) -> None:
    tensors = dict(zip(("values", "index", "table"), operands.views, strict=True)) | others
    sizes, flat = flatten(list(tensors.values()), len(operands.values.shape))
    count = operands.values.layout.size
    plan.launch(
        kernel,
        (ceil_div(count, _BLOCK),),
        **dict(zip(tensors, flat, strict=True)),  # type: ignore[arg-type]
        step=np.int64(operands.step),
        size=varying(operands.size),
        check=plan.check("index", low=None),
        sizes=sizes,
        count=count,
        BLOCK=_BLOCK,
        **arguments,
    )


def take(plan: Plan, out: Ref, x: Ref, indices: Ref, axis: int) -> None:
    _launch(plan, gather_elements, placing.taken(out, x, indices, axis), {})


def take_along_axis(plan: Plan, out: Ref, x: Ref, indices: Ref, axis: int) -> None:
    _launch(plan, gather_elements, placing.taken_along_axis(out, x, indices, axis), {})


def scatter(plan: Plan, out: Ref, x: Ref, axis: int, index: Ref, src: Ref | Scalar) -> None:
    plan.copy(out, x)
    if not index.layout.size:
        return
    operands = placing.scattered(plan, out, axis, index, src)
    winners = plan.scratch(out.shape, DataType.INT64)
    plan.fill(winners, -1)
    winners = winners.alias(strided(index.shape, replaced(out.strides, axis, 0), winners.dtype))
    for claim in True, False:
        _launch(plan, scatter_elements, operands, {"winners": winners}, CLAIM=claim)


PLANNERS: dict[str, Any] = {
    "arange": arange,
    "take": take,
    "take_along_axis": take_along_axis,
    "scatter": scatter,
    **placing.PLACING,
}
