"""Operators on quantized tensors. Their arithmetic is in floats, which hold the codes exactly."""

from collections.abc import Iterator
from functools import reduce
from math import prod
from typing import Any, Literal

import numpy as np

from treadle import DataType, TensorLike, UnsupportedError
from treadle.models.onnx.contract import FLOATS, Context, Tensor, operator
from treadle.models.onnx.ir import Node
from treadle.models.onnx.operators.arguments import AutoPad, Sizes
from treadle.models.onnx.operators.convolutions import conv, too_many_axes
from treadle.models.onnx.tensors import DTYPES

_EXACT_TERMS = 2**24 // 255**2
"""How many products of two 8-bit differences float32 can add with no rounding."""


def _aligned(on: Context, values: TensorLike, x: TensorLike, axis: int, block: int) -> TensorLike:
    """Scales or zero points, so that they broadcast against `x`."""
    if block:
        blocks = on.factory.arange(x.shape[axis]) // block
        return on.ops.take(values, blocks, axis)
    if values.size == 1:
        return values.reshape(())
    shape = [1] * x.ndim
    shape[axis] = x.shape[axis]
    return values.reshape(shape)


def _centred(codes: TensorLike, zero: TensorLike | None) -> TensorLike:
    wide = codes.to_dtype("float32")
    return wide if zero is None else wide - zero.to_dtype("float32")


def _rounded(on: Context, x: TensorLike, zero: TensorLike | None, dtype: DataType) -> TensorLike:
    """The conversion saturates."""
    whole = on.ops.round(x).to_dtype("float32")
    return (whole if zero is None else whole + zero.to_dtype("float32")).to_dtype(dtype)


@operator("QuantizeLinear", since=10)
def quantize(
    on: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 2, 3] = 0,
    precision: Literal[0, 1, 10, 16] = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` bears only on 8-bit floats, which are refused."""
    dtype = DTYPES.get(output_dtype, DataType.UINT8) if zero is None else zero.dtype
    divides_in = DTYPES.get(precision, scale.dtype if scale.dtype.is_float else DataType.FLOAT32)
    ratio = x.to_dtype(divides_in) / _aligned(on, scale, x, axis, block_size).to_dtype(divides_in)
    zero = None if zero is None else _aligned(on, zero, x, axis, block_size)
    return _rounded(on, ratio, zero, dtype)


@operator("DequantizeLinear", since=10)
def dequantize(
    on: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10, 16] = 0,
) -> Tensor:
    zero = None if zero is None else _aligned(on, zero, x, axis, block_size)
    values = _centred(x, zero) * _aligned(on, scale, x, axis, block_size)
    return values.to_dtype(DTYPES.get(output_dtype, scale.dtype))


@operator("DynamicQuantizeLinear", since=11, outputs=3)
def quantize_dynamically(on: Context, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ops = on.ops
    values = x if x.size else on.factory.zeros((1,))
    least, most = ops.minimum(ops.min(values), 0.0), ops.maximum(ops.max(values), 0.0)
    scale = ops.where(most == least, 1.0, (most - least) / 255.0)
    zero = _rounded(on, -least / scale, None, DataType.UINT8)
    return _rounded(on, x / scale, zero, DataType.UINT8), scale, zero


def _by_row(values: TensorLike) -> TensorLike:
    """A vector has an entry for each row of a product's first operand."""
    return values[:, None] if values.ndim == 1 and values.size > 1 else _by_column(values)


def _by_column(values: TensorLike) -> TensorLike:
    return values.reshape(()) if values.size == 1 else values


def _pieces(depth: int, most: int) -> Iterator[slice]:
    return (slice(start, start + most) for start in range(0, max(depth, 1), most))


@operator("MatMulInteger", since=10)
def matmul_integer(
    on: Context, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a = _centred(a, None if a_zero is None else _by_row(a_zero))
    b = _centred(b, None if b_zero is None else _by_column(b_zero))
    sums = (
        on.ops.matmul(a[..., piece], b[..., piece, :] if b.ndim > 1 else b[piece])
        for piece in _pieces(max(a.shape[-1], b.shape[-2:][0]), _EXACT_TERMS)
    )
    return reduce(on.ops.add, (each.to_dtype("int32") for each in sums))


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    on: Context,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = on.ops.matmul(_centred(a, _by_row(a_zero)), _centred(b, _by_column(b_zero)))
    factor = _by_row(a_scale).to_dtype("float32") * _by_column(b_scale) / _by_row(y_scale)
    return _rounded(on, sums * factor, _by_row(y_zero), y_zero.dtype)


def _centred_filters(on: Context, weight: TensorLike, zero: TensorLike | None) -> TensorLike:
    return _centred(weight, None if zero is None else _aligned(on, zero, weight, 0, 0))


@operator("ConvInteger", since=10, check=too_many_axes)
def conv_integer(
    on: Context,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    (batch, _, *space), (_, depth, *kernel) = x.shape, weight.shape
    if prod(kernel) > _EXACT_TERMS:
        raise UnsupportedError(f"its kernel {kernel} has over {_EXACT_TERMS} positions")
    grouped = _centred(x, x_zero).reshape((batch, group, depth, *space))
    filters = _centred_filters(on, weight, w_zero)
    settings: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "group": group}
    settings |= {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}

    def exact_sums(piece: slice) -> TensorLike:
        some = grouped[:, :, piece]
        some = some.reshape((batch, group * some.shape[2], *space))
        return conv(on, some, filters[:, piece], **settings).to_dtype("int32")

    return reduce(on.ops.add, map(exact_sums, _pieces(depth, _EXACT_TERMS // prod(kernel))))


@operator("QLinearConv", since=10, check=too_many_axes)
def qlinear_conv(
    on: Context,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    w_scale: Tensor,
    w_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    sums = conv(
        on,
        _centred(x, x_zero),
        _centred_filters(on, weight, w_zero),
        None if bias is None else bias.to_dtype("float32"),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    factor = x_scale * _aligned(on, w_scale, sums, 1, 0) / y_scale
    return _rounded(on, sums * factor, y_zero, y_zero.dtype)


def _unpacked(on: Context, packed: TensorLike, rows: int, bits: int) -> TensorLike:
    """Each row's codes, which fill its bytes from the lowest bit."""
    shifts = on.tensor(np.arange(0, 8, bits, dtype=np.uint8))
    shifted = on.ops.bitwise_right_shift(packed.reshape((rows, -1, 1)), shifts)
    return on.ops.bitwise_and(shifted, 2**bits - 1).reshape((rows, -1))


@operator("treadle.UnpackNBits")
def unpack_n_bits(
    on: Context,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
) -> Tensor:
    """The `[N, K]` weight of a `MatMulNBits`."""
    codes = _unpacked(on, packed, N, bits).reshape((N, -1, block_size))
    blocks = codes.shape[1]
    if zeros is None:
        zeros = on.factory.full((N, blocks), 2 ** (bits - 1), "uint8")
    elif zeros.dtype is DataType.UINT8:
        zeros = _unpacked(on, zeros, N, bits)[:, :blocks]
    values = _centred(codes, zeros.reshape((N, blocks, 1))) * scales.reshape((N, blocks, 1))
    return values.to_dtype(scales.dtype).reshape((N, -1))[:, :K]


def _check_n_bits(node: Node) -> str | None:
    if node.input(4) is not None:
        return "with g_idx"
    has_all = {"K", "N", "block_size"} <= node.attributes.keys() and node.input(1) and node.input(2)
    return None if has_all else "without its weights, scales, K, N and block_size"


@operator("com.microsoft.MatMulNBits", dtypes=FLOATS, check=_check_n_bits)
def matmul_n_bits(
    on: Context,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` is the least that the file accepts, and float32 meets them all."""
    weight = unpack_n_bits(on, packed, scales, zeros, K=K, N=N, bits=bits, block_size=block_size)
    return on.ops.linear(x, weight, bias)
