"""Operators that work on each element. Most activations run by ONNX's own definitions."""

from functools import reduce
from typing import Any, Literal

import numpy as np

from treadle import DataType
from treadle.models.onnx.contract import Context, Either, Operand, Tensor, operator
from treadle.models.onnx.tensors import DTYPES

_UNARY = {
    "Abs": "abs",
    "Acos": "acos",
    "Acosh": "acosh",
    "Asin": "asin",
    "Asinh": "asinh",
    "Atan": "atan",
    "Atanh": "atanh",
    "BitwiseNot": "bitwise_invert",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "mul",
    "Or": "logical_or",
    "Sub": "sub",
    "Xor": "logical_xor",
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


def _unary(name: str, op: str) -> None:
    @operator(name, host=True)
    def apply(on: Context, x: Tensor) -> Either:
        return getattr(on.ops, op)(x)


def _binary(name: str, op: str) -> None:
    @operator(name, host=True)
    def apply(on: Context, a: Operand, b: Operand) -> Either:
        return getattr(on.ops, op)(a, b)


def _variadic(name: str, op: str) -> None:
    @operator(name, host=True)
    def apply(on: Context, *inputs: Tensor) -> Either:
        return reduce(getattr(on.ops, op), inputs)


for _register, _table in (_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC):
    for _name, _op in _table.items():
        _register(_name, _op)


def _dtype(*operands: Any) -> DataType:
    """Of the first that is not a number."""
    return next(DataType(x.dtype) for x in operands if hasattr(x, "dtype"))


def _is_float(*operands: Any) -> bool:
    return _dtype(*operands).is_float


@operator("Div", host=True)
def divide(on: Context, a: Operand, b: Operand) -> Tensor:
    """Integers round toward zero, where `floor_divide` rounds down."""
    if _is_float(a, b):
        return on.ops.div(a, b)
    floor = on.ops.floor_divide(a, b)
    is_inexact = on.ops.remainder(a, b) != 0
    return on.ops.where((floor < 0) & is_inexact, floor + 1, floor)


@operator("Mod", host=True)
def mod(on: Context, a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    """The result has the sign of `b`, or with `fmod` that of `a`."""
    if not fmod:
        return on.ops.remainder(a, b)
    if _is_float(a):
        return on.ops.copysign(on.ops.remainder(abs(a), abs(b)), a)
    return a - divide(on, a, b) * b


@operator("Pow", host=True)
def power(on: Context, x: Tensor, exponent: Either) -> Either:
    """The two may differ in type, and the result has that of `x`."""
    if _is_float(x) and isinstance(exponent, np.ndarray) and not exponent.ndim:
        number = float(exponent)
        return x * x if number == 2 else on.cast(on.ops.pow(x, number), x.dtype)
    exponent = on.tensor(exponent)
    if _is_float(x) == _is_float(exponent):
        return on.cast(on.ops.pow(x, exponent), x.dtype)
    real = on.cast(on.ops.pow(on.cast(x, "float32"), on.cast(exponent, "float32")), x.dtype)
    if _is_float(x):
        return real
    # In floats, an integer's whole power could fall just short, and be cut to the integer below.
    whole = on.cast(on.ops.pow(x, on.cast(exponent, "int64")), x.dtype)
    return on.ops.where(on.ops.floor(exponent) == exponent, whole, real)


@operator("Mean")
def mean(on: Context, *inputs: Tensor) -> Either:
    total = reduce(on.ops.add, (on.cast(x, "float32") for x in inputs))
    return on.cast(total / len(inputs), inputs[0].dtype)


@operator("BitShift")
def bit_shift(
    on: Context, x: Operand, count: Operand, *, direction: Literal["LEFT", "RIGHT"]
) -> Either:
    return x << count if direction == "LEFT" else x >> count


@operator("Clip", since=11, host=True)
def clip(
    on: Context, x: Operand, low: Operand | None = None, high: Operand | None = None
) -> Tensor:
    if not hasattr(x, "dtype"):  # A number, between bounds of which one is a tensor.
        x = on.factory.full((), x, _dtype(low, high))
    return on.ops.clip(x, low, high)


@operator("Where", host=True)
def where(on: Context, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return on.ops.where(condition, a, b)


@operator("IsInf")
def is_inf(on: Context, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    is_wanted = ((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive))
    return on.ops.isinf(x) & is_wanted


@operator("Erf")
def erf(on: Context, x: Tensor) -> Either:
    return on.ops.erf(x) if _is_float(x) else on.cast(on.ops.erf(on.cast(x, "float32")), x.dtype)


@operator("Relu")
def relu(on: Context, x: Tensor) -> Tensor:
    return on.ops.relu(x) if _is_float(x) else on.ops.maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(on: Context, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return on.ops.where(x < 0, x * alpha, x)


@operator("PRelu", since=9)
def prelu(on: Context, x: Tensor, slope: Tensor) -> Tensor:
    return on.ops.where(x < 0, x * slope, x)


@operator("Gelu")
def gelu(on: Context, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return on.ops.gelu(x, approximate)


# `saturate` and `round_mode` apply only to 8-bit floats, which are refused by their type.


@operator("Cast")
def cast(on: Context, x: Either, *, to: int, saturate: int = 1, round_mode: str = "up") -> Either:
    with np.errstate(all="ignore"):
        return on.cast(x, DTYPES[to])


@operator("CastLike")
def cast_like(
    on: Context, x: Either, like: Either, *, saturate: int = 1, round_mode: str = "up"
) -> Either:
    with np.errstate(all="ignore"):
        return on.cast(x, like.dtype)
