"""The fused calls that a graph may offer to an engine. A call's `parts` say what it stands for."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from treadle.core.layout import AnyLayout, Layout
from treadle.ops.formulas import Expression, Formula, Input, operands_of, trace
from treadle.ops.op import Call, Part

ELEMENTWISE = "fused_elementwise"
"""Elementwise ops with one result. Its `formula` is all of theirs in one."""
ADD_NORM = "fused_add_norm"
"""An `add` of two tensors of one shape, then an `rms_norm` or `layer_norm` of the sum."""
EPILOGUE = "fused_epilogue"
"""`linear`s of one input, then an elementwise call that alone reads their results."""
CONV_EPILOGUE = "fused_conv_epilogue"
"""A `conv`, then an elementwise call that alone reads its result."""
SIBLINGS = "fused_siblings"
"""`linear`s and epilogues of one input."""
PROLOGUE = "fused_prologue"
"""A norm or an add and norm, then a `linear`, an epilogue or siblings of its result."""
FEED = "fused_feed"
"""Any call, then a `linear`, an epilogue or siblings of its result, which they may see reshaped."""
ROPE_WRITE = "fused_rope_write"
"""One or two `rope`s, then a `write_kv`."""


def fused_call(
    kind: str, inputs: Sequence[AnyLayout], parts: tuple[Part, ...], results: tuple[int, ...]
) -> Call:
    layouts: list[Any] = [*inputs, *(layout for part, _ in parts for layout in part.outputs)]
    operands: list[Any] = list(inputs)
    formula = None
    if kind == ELEMENTWISE:
        formula = _joined(len(inputs), tuple((part.formula, at) for part, at in parts))
        for part, _ in parts:
            operands += [each for each in operands_of(part.args) if not isinstance(each, Layout)]
    outputs = tuple(layouts[number] for number in results)
    args = {f"x{at}": operand for at, operand in enumerate(operands)}
    call = Call(outputs, args, op=kind, formula=formula, parts=parts, results=results)
    call.can_fault = any(part.can_fault for part, _ in parts)
    call.mutates = tuple(sources[at] for part, sources in parts for at in part.mutates)
    return call


@lru_cache(256)
def _joined(count: int, parts: tuple[tuple[Formula, tuple[int, ...]], ...]) -> Formula:
    """One formula, whose inputs are `count` tensors and then each part's numbers in turn."""
    dtype = parts[-1][0].dtype
    tensor_inputs: dict[int, Input] = {}
    number_inputs: list[Input] = []
    for formula, sources in parts:
        tensors = [each for each in formula.inputs if not each.is_number]
        tensor_inputs.update(zip(sources, tensors, strict=True))
        number_inputs += [each for each in formula.inputs if each.is_number]

    def whole(*variables: Expression) -> Expression:
        tensors, numbers = list(variables[:count]), iter(variables[count:])
        for formula, sources in parts:
            own = (tensors[source] for source in sources)
            operands = [next(numbers if each.is_number else own) for each in formula.inputs]
            tensors.append(formula.inlined(operands))
        result = tensors[-1]
        storing_converts = (result.primitive, result.text) == ("convert", dtype)
        return result.arguments[0] if storing_converts else result

    inputs = [tensor_inputs[number] for number in range(count)] + number_inputs
    return trace(whole, inputs, dtype)
