"""Fused calls around products. Each part is planned as usual, and then their stages are joined."""

from collections.abc import Iterator
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

from treadle.core.layout import Layout, QuantLayout, reshaped
from treadle.cpu.kernels import panel_products, rows
from treadle.cpu.kernels.convolutions import conv_blocks
from treadle.cpu.kernels.elementwise import Axis, Blocks, over_blocks, strides_of
from treadle.cpu.kernels.products import linear_sums
from treadle.cpu.kernels.strided import writing
from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Stage
from treadle.engine.planning import Ref
from treadle.ops import Call, fused
from treadle.ops.formulas import operands_of
from treadle_interfaces import DataType, Scalar


def takes(call: Call) -> bool:
    linears = list(_linears(call))
    if any(not linear.args["x"].size for linear in linears):
        return False
    if call.op == fused.EPILOGUE:  # Narrower products are rounded in a stage of their own.
        return linears[0].outputs[0].dtype is DataType.FLOAT32
    if call.op == fused.PROLOGUE:
        return any(isinstance(linear.args["weight"], QuantLayout) for linear in linears)
    return True


def _linears(call: Call) -> Iterator[Call]:
    if call.op == "linear":
        yield call
    for part, _ in call.parts:
        yield from _linears(part)


class _Part(NamedTuple):
    call: Call
    operands: list[Ref]


def _parts(plan: Plan, call: Call, operands: list[Ref]) -> list[_Part]:
    return [_Part(*each) for each in call.unfused(operands, plan.scratch_like)]


@lowers(fused.ADD_NORM)
def add_norm(plan: Plan, call: Call, operands: list[Ref]) -> None:
    (_, (a, b, total)), norm = _parts(plan, call, operands)
    args, (out,) = norm.call.bind(norm.operands)
    planner = rows.rms_norm if norm.call.op == "rms_norm" else rows.layer_norm
    args.update(x=a, residual=b)
    planner(plan, out, total, **args)


def _as_matrix(operand: Ref | Scalar, like: Ref) -> Ref | Scalar | None:
    """Broadcast to `like`, with the leading axes merged. None if that would take a copy."""
    if not isinstance(operand, Ref):
        return operand
    matrix = prod(like.shape[:-1]), like.shape[-1]
    layout, is_view = reshaped(operand.layout.broadcast(like.shape), matrix)
    return operand.alias(layout) if is_view else None


def _epilogue(plan: Plan, call: Call, operands: list[Ref], afterwards: ExitStack) -> list[Stage]:
    """Each block of the products meets the formula at once, on the thread that made it."""
    *linears, last = _parts(plan, call, operands)
    products, cuts = [], set[Blocks | None]()
    for linear in linears:
        args, (out,) = linear.call.bind(linear.operands)
        cuts.add(linear_sums(plan, out, **args))
        products.append(plan.stages.pop())

    args, (out,) = last.call.bind(last.operands)
    matrices: list[Any] = [_as_matrix(each, out) for each in (out, *operands_of(args))]
    blocks = cuts.pop()
    if cuts or blocks is None or any(each is None for each in matrices):
        afterwards.callback(plan.add, last.call, last.operands)
        return products
    return [_then_formula(plan, products, blocks, last.call, matrices)]


def _then_formula(
    plan: Plan, products: list[Stage], blocks: Blocks, last: Call, matrices: list[Any]
) -> Stage:
    """One stage, in which the elementwise call follows the products over each of their blocks."""
    assert last.formula is not None
    downs, alongs = zip(*strides_of(matrices, 2), strict=True)
    axes = Axis(blocks.rows, downs), Axis(blocks.columns, alongs)
    over_blocks(plan, last.formula, matrices, blocks, axes)
    steps = [step for stage in (*products, plan.stages.pop()) for step in stage]
    plan.add_in_turn(steps, [1] * len(steps))
    return plan.stages.pop()


@lowers(fused.CONV_EPILOGUE)
def conv_epilogue(plan: Plan, call: Call, operands: list[Ref]) -> None:
    """Where it can, the convolution writes to the output, and the formula works in place."""
    out = operands[-1]

    def place_for_sums(layout: Layout) -> Ref:
        is_alike = (layout.strides, layout.dtype) == (out.strides, out.dtype)
        return out if is_alike else plan.scratch_like(layout)

    conv, last = (_Part(*each) for each in call.unfused(operands, place_for_sums))
    args, (sums,) = conv.call.bind(conv.operands)
    blocks = conv_blocks(plan, sums, **args)
    pixels = [
        each.broadcast(out.shape).axis_last(1) if isinstance(each, Ref) else each
        for each in (out, *operands_of(last.call.bind(last.operands)[0]))
    ]
    matrices = [_as_matrix(each, out.axis_last(1)) for each in pixels]
    if any(each is None for each in matrices):
        plan.add(*last)
    else:
        plan.stages.append(_then_formula(plan, [plan.stages.pop()], blocks, last.call, matrices))


@lowers(fused.SIBLINGS)
@lowers(fused.EPILOGUE)
def products(plan: Plan, call: Call, operands: list[Ref]) -> None:
    """Siblings, or one epilogue: all the products run in one stage."""
    members = [_Part(call, operands)] if call.op == fused.EPILOGUE else _parts(plan, call, operands)
    stages: list[Stage] = []
    with ExitStack() as afterwards:
        for member in members:
            if member.call.op == fused.EPILOGUE:
                stages += _epilogue(plan, *member, afterwards)
            else:
                args, (out,) = member.call.bind(member.operands)
                sums = afterwards.enter_context(writing(plan, out, DataType.FLOAT32))
                linear_sums(plan, sums, **args)
                stages.append(plan.stages.pop())
        plan.add_side_by_side(stages)


@lowers(fused.PROLOGUE)
def prologue(plan: Plan, call: Call, operands: list[Ref]) -> None:
    """Each tile of rows is rounded as soon as it is normalized."""
    norm, rest = _parts(plan, call, operands)
    plan.add(*norm)
    (normalizing,) = plan.stages.pop()
    products = (linear.args for linear in _linears(rest.call))
    first = next(args for args in products if isinstance(args["weight"], QuantLayout))
    normalized = rest.operands[0]
    tile = panel_products.tile_for(normalized, first["weight"].qtype)
    panel_products.rounded_input(plan, normalized, tile, first["precise"])
    (rounding,) = plan.stages.pop()
    plan.add_in_turn([normalizing, rounding], [tile.count, 1])
    plan.add(*rest)
