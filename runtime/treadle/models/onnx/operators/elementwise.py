"""Operators that work on each element."""

from treadle.models.onnx.contract import Context, Operand, Tensor, operator


@operator("Add", host=True)
def add(on: Context, a: Operand, b: Operand) -> Tensor:
    return on.ops.add(a, b)
