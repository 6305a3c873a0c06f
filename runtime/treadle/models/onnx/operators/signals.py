"""Fourier transforms of short frames, as products with a table of sines and cosines."""

import numpy as np

from treadle import InvalidArgumentError, UnsupportedError
from treadle.models.onnx.contract import Context, Either, Host, Tensor, operator
from treadle.models.onnx.ir import Node
from treadle.models.onnx.operators.arguments import axis_of

LONGEST_FRAME = 2048
"""A table grows with the square of the length."""


def _table(length: int, inverse: bool, onesided: bool) -> Host:
    """`[frequency or time out, its parts, frequency or time in, its parts]`."""
    turns = np.arange(length) / length
    # Rounding makes the zeros exact, so that a real signal's first and middle bins stay real.
    cos, sin = (wave(2 * np.pi * turns).round(12).astype(np.float32) for wave in (np.cos, np.sin))
    half = np.arange(length // 2 + 1 if onesided else length, dtype=np.int32)
    whole = np.arange(length, dtype=np.int32)
    phases = (np.outer(whole, half) if inverse else np.outer(half, whole)) % length
    cos, sin = cos[phases], sin[phases] * (1 if inverse else -1)
    table = np.stack([np.stack([cos, -sin], -1), np.stack([sin, cos], -1)], 1)
    if inverse and onesided:  # Each bin with a mirror image stands for that too.
        has_mirror = (half > 0) & (2 * half < length)
        table = table[:, :1] * np.where(has_mirror, 2, 1).astype(np.float32)[:, None]
    return table


def _transform(on: Context, x: Tensor, length: int, inverse: bool, onesided: bool) -> Either:
    """Of `[..., samples, 1 or 2]`. Samples past `length` are left out, and missing ones are 0."""
    if length > LONGEST_FRAME:
        raise UnsupportedError(f"its length is {length:,}, but the limit is {LONGEST_FRAME:,}")
    if length < 1 or x.shape[-1] not in (1, 2):
        raise InvalidArgumentError(f"{x.shape} has no transform of length {length}")
    table = _table(length, inverse, onesided)[:, :, : x.shape[-2], : x.shape[-1]]
    outputs, parts, samples, given = table.shape
    rows = on.cast(x[..., :samples, :], "float32").reshape((*x.shape[:-2], samples * given))
    y = on.ops.linear(rows, on.tensor(table.reshape(outputs * parts, samples * given)))
    return on.cast(y / length if inverse else y, x.dtype).reshape((*y.shape[:-1], outputs, parts))


def _is_complex_inverse(node: Node) -> str | None:
    """ONNX's cases for it expect one FFT's rounding errors, which no other method reproduces."""
    is_complex = node.attributes.get("inverse") and not node.attributes.get("onesided")
    return "with inverse=1 and onesided=0" if is_complex else None


@operator("DFT", since=20, check=_is_complex_inverse)
def dft(
    on: Context,
    x: Tensor,
    length: Host | None = None,
    axis: Host | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    at = axis_of(-2 if axis is None else axis.item(), x.ndim)
    usual = 2 * (x.shape[at] - 1) if inverse and onesided else x.shape[at]
    count = usual if length is None else length.item()
    y = _transform(on, on.ops.transpose(x, at, -2), count, bool(inverse), bool(onesided))
    return on.ops.transpose(y, at, -2)


@operator("DFT", since=17, check=_is_complex_inverse)
def dft_before_20(
    on: Context,
    x: Tensor,
    length: Host | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    return dft(on, x, length, np.array(axis), inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    on: Context,
    x: Tensor,
    step: Host,
    window: Tensor | None = None,
    length: Host | None = None,
    *,
    onesided: int = 1,
) -> Either:
    x = x[..., None] if x.ndim == 2 else x  # As PyTorch exports a real signal.
    usual = x.shape[1] if window is None else window.shape[0]
    count = usual if length is None else length.item()
    starts = on.factory.arange(0, x.shape[1] - count + 1, step.item())
    frames = on.ops.take(x, starts[:, None] + on.factory.arange(count), 1)
    if window is not None:
        frames = frames * window[:, None]
    return _transform(on, frames, count, inverse=False, onesided=bool(onesided))
