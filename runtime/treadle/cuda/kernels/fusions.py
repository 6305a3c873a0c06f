"""Which fused calls this backend takes, and their planners.

Those with products are for decoding, where a kernel's launch costs about as much as its work.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from treadle.core.layout import QuantLayout
from treadle.cuda.kernels import gemv, paged, rounding, rows
from treadle.cuda.kernels.rope import rotation
from treadle.cuda.plan import Plan
from treadle.engine.planning import Ref
from treadle.ops import Call, fused
from treadle.ops.formulas import operands_of


def takes(call: Call) -> bool:
    first, last = call.parts[0], call.parts[-1]
    match call.op:
        case fused.ELEMENTWISE | fused.ADD_NORM:
            return True
        case fused.SIBLINGS:
            return _has_few_rows(call)
        case fused.EPILOGUE:
            return _has_few_rows(call) and len(set(map(_is_packed, _linears(call)))) == 1
        case fused.PROLOGUE:
            return _rounds_its_input(last.call)
        case fused.FEED:
            return _can_round_its_result(first.call) and _rounds_its_input(last.call)
        case fused.ROPE_WRITE:
            ropes, k = call.parts[:-1], last.call.args["k"]
            are_independent = all(max(inputs) < len(call.inputs) for _, inputs in ropes)
            have_its_tokens = all(rope.args["x"].shape[0] == k.shape[0] for rope, _ in ropes)
            return are_independent and have_its_tokens and paged.fits_one_program(last.call)
    return False


def _linears(call: Call) -> Iterator[Call]:
    if call.op == "linear":
        yield call
    for part, _ in call.parts:
        yield from _linears(part)


def _is_packed(linear: Call) -> bool:
    return isinstance(linear.args["weight"], QuantLayout)


def _has_few_rows(call: Call) -> bool:
    return all(gemv.suits(each.args["x"].shape, each.args["weight"]) for each in _linears(call))


def _rounds_its_input(products: Call) -> bool:
    return _has_few_rows(products) and any(map(_is_packed, _linears(products)))


def _can_round_its_result(call: Call) -> bool:
    if call.op == fused.PROLOGUE:
        call = call.parts[-1].call
    return call.op in ("paged_attention", fused.EPILOGUE)


class _Part(NamedTuple):
    call: Call
    operands: list[Ref]

    def bound(self) -> tuple[dict[str, Any], list[Ref]]:
        """Its arguments by name, and its outputs."""
        return self.call.bind(self.operands)


def _parts(plan: Plan, call: Call, operands: list[Ref]) -> list[_Part]:
    """Each one's operands have the layouts that it was called with, so reshapes are kept."""
    return [
        _Part(part, list(map(Ref.alias, own, [*part.inputs, *part.outputs])))
        for part, own in call.unfused(operands, plan.scratch_like)
    ]


def _as_matrix(plan: Plan, x: Ref) -> Ref:
    return plan.reshape(x, prod(x.shape[:-1]), x.shape[-1])


def _linear(plan: Plan, part: _Part) -> gemv.Linear:
    arguments, (out,) = part.bound()
    return gemv.Linear(_as_matrix(plan, out), arguments["weight"], arguments["bias"])


def add_norm(plan: Plan, call: Call, operands: list[Ref]) -> None:
    (_, (a, b, total)), norm = _parts(plan, call, operands)
    arguments, (out,) = norm.bound()
    arguments.update(x=a, residual=b)
    rows.norm(plan, out, total, center=norm.call.op == "layer_norm", **arguments)


def epilogue(plan: Plan, call: Call, operands: list[Ref]) -> None:
    *products, last = _parts(plan, call, operands)
    arguments, (out,) = last.bound()
    inputs = [
        _as_matrix(plan, each.broadcast(out.shape)) if isinstance(each, Ref) else each
        for each in operands_of(arguments)
    ]
    x, linears = _as_matrix(plan, operands[0]), [_linear(plan, each) for each in products]
    assert last.call.formula is not None
    gemv.multiply_and_apply(plan, _as_matrix(plan, out), x, linears, last.call.formula, inputs)


def siblings(plan: Plan, call: Call, operands: list[Ref]) -> None:
    parts = _parts(plan, call, operands)
    if linears := [_linear(plan, part) for part in parts if part.call.op == "linear"]:
        gemv.multiply(plan, _as_matrix(plan, operands[0]), linears)
    for part in parts:
        if part.call.op != "linear":
            plan.add_part(*part)


def feed(plan: Plan, call: Call, operands: list[Ref]) -> None:
    producer, products = _parts(plan, call, operands)
    rounding.request(plan, products.operands[0])
    plan.add_part(*producer)
    plan.add_part(*products)


def rope_write(plan: Plan, call: Call, operands: list[Ref]) -> None:
    *ropes, write = _parts(plan, call, operands)
    bound = (rope.bound() for rope in ropes)
    rotations = [rotation(plan, out, **arguments) for arguments, (out,) in bound]
    paged.rotate_and_write(plan, rotations, **write.bound()[0])


PLANNERS: dict[str, Any] = {
    fused.ADD_NORM: add_norm,
    fused.EPILOGUE: epilogue,
    fused.SIBLINGS: siblings,
    fused.PROLOGUE: feed,
    fused.FEED: feed,
    fused.ROPE_WRITE: rope_write,
}
