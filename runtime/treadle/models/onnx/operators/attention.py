"""Attention: ONNX's operator, and the one that stands for what exporters spell out."""

from functools import reduce
from math import inf, nan
from typing import Any, Literal

import numpy as np

from treadle import DataType, TensorLike
from treadle.models.onnx.contract import FLOATS, Context, Either, Host, Tensor, operator
from treadle.models.onnx.operators.norms import as_rows, softmax
from treadle.models.onnx.operators.shapes import with_sizes_copied

_WIDEST_HEAD = 256
"""That `ops.attention` takes on every backend."""


def _heads(on: Context, x: TensorLike, count: int) -> TensorLike:
    if x.ndim == 4:
        return x
    batch, length, width = x.shape
    return on.ops.transpose(x.reshape((batch, length, count, width // count)), 1, 2)


@operator("Attention", since=23, outputs=3, dtypes=FLOATS)
def attention(
    on: Context,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1] = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """A node that also asks for the scores runs by ONNX's definition."""
    ops, is_flat = on.ops, q.ndim == 3
    q, k, v = _heads(on, q, q_num_heads), _heads(on, k, kv_num_heads), _heads(on, v, kv_num_heads)
    offset: Any = 0  # The first query's position among the keys.
    if past_key is not None and past_value is not None:
        offset = past_key.shape[2]
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    (batch, heads, queries, _), keys = q.shape, k.shape[2]

    masks, bias = [], None
    if attn_mask is not None:
        is_bool = attn_mask.dtype is DataType.BOOL
        if attn_mask.ndim and (missing := keys - attn_mask.shape[-1]) > 0:
            attn_mask = ops.pad(attn_mask, (0, missing), value=False if is_bool else -inf)
        masks, bias = ([attn_mask], None) if is_bool else ([], on.cast(attn_mask, "float32"))
    causal = bool(is_causal) and nonpad_kv_seqlen is None and offset == keys - queries
    ahead = 0 if is_causal and not causal else right_window_size
    if nonpad_kv_seqlen is not None:
        lengths = nonpad_kv_seqlen.reshape((-1, 1, 1, 1))
        masks.append(on.factory.arange(keys) < lengths)
        offset = lengths - queries
    if max(ahead, left_window_size) >= 0:
        distance = on.factory.arange(keys) - (on.factory.arange(queries)[:, None] + offset)
        masks += [distance <= ahead] if ahead >= 0 else []
        masks += [distance >= -left_window_size] if left_window_size >= 0 else []

    mask = reduce(ops.logical_and, masks) if masks else None
    values = on.cast(v, q.dtype)
    y = ops.attention(q, k, values, mask, causal, scale, bias, softcap=softcap or None)
    if is_flat:
        y = ops.transpose(y, 1, 2).reshape((batch, queries, heads * v.shape[3]))
    return y, k, v


def _times(on: Context, x: TensorLike, factor: Any) -> tuple[TensorLike, float]:
    """A tensor and a number, whose product is `x * factor`."""
    if isinstance(factor, np.ndarray) and factor.shape in ((), (1,)):
        return x, float(factor.item())
    return (x if factor is None else x * on.tensor(factor)), 1.0


def _is_all_hidden(on: Context, bias: Tensor) -> Tensor:
    """For each query."""
    return (on.ops.max(bias, -1, keepdims=True) if bias.ndim else bias) == -inf


@operator("treadle.Attention")
def spelled_out(
    on: Context,
    q: Tensor,
    k_transposed: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    q_factor: Either | None,
    k_factor: Either | None,
    *,
    scale: float,
    axis: int,
    flattens: bool,
    filler: float,
    masks_nothing: bool,
    bias_is_finite: bool,
    guard: Literal["nan", "hidden"] | None,
) -> Tensor:
    """`softmax(where(mask, q @ k_transposed * scale + bias, filler)) @ v`, on any shapes.

    Before opset 13, a softmax `flattens` the axes from `axis` on. After the softmax, the file's
    `guard` puts zeros in the place of each NaN, or of each row whose keys are all hidden.
    """
    ops = on.ops
    q, q_scale = _times(on, q, q_factor)
    k_transposed, k_scale = _times(on, k_transposed, k_factor)
    scale *= q_scale * k_scale
    shape = (*q.shape[:-1], k_transposed.shape[-1])
    is_fusable = (
        q.ndim in (3, 4)
        and all(shape)
        and axis in (-1, q.ndim - 1)
        and q.shape[:-2] == k_transposed.shape[:-2] == v.shape[:-2]
        and max(q.shape[-1], v.shape[-1]) <= _WIDEST_HEAD
        and all(x is None or np.broadcast_shapes(x.shape, shape) == shape for x in (mask, bias))
    )
    if is_fusable:
        mask = None if masks_nothing else mask
        if bias is not None and not (guard or bias_is_finite):
            # A row of NaN in a bias makes that query's result NaN. Layers share this work.
            bias = ops.where(_is_all_hidden(on, bias), nan, bias)
        q4, k4, v4 = (x if x.ndim == 4 else x[None] for x in (q, k_transposed.mT, v))
        y = ops.attention(q4, k4, v4, mask, scale=scale, bias=bias)
        y = y if q.ndim == 4 else y[0]
        if guard == "nan":
            # Zero weights give zeros, but for a column of `v` that is itself not finite.
            y = ops.where(ops.isnan(y), ops.mean(v, -2, keepdims=True) * 0.0, y)
        if mask is not None and not (guard and filler == -inf):
            # `ops.attention` gives zeros to a query that sees no key. Equal scores give the mean.
            if_all_hidden = nan if filler == -inf else ops.mean(v, -2, keepdims=True)
            y = ops.where(ops.any(mask, -1, keepdims=True) if mask.ndim else mask, y, if_all_hidden)
        return y

    scores = on.cast(ops.matmul(q, k_transposed), "float32") * scale
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else ops.where(mask, scores, filler)
    rows = as_rows(scores, axis) if flattens else scores
    probs = ops.softmax(rows, axis) if guard else softmax(on, rows, axis)
    probs = probs.reshape(scores.shape)
    if guard == "nan":
        probs = ops.where(ops.isnan(probs), 0.0, probs)
    elif guard and bias is not None:
        probs = ops.where(_is_all_hidden(on, bias), 0.0, probs)
    return ops.matmul(on.cast(probs, v.dtype), v)


@operator("treadle.TransposeMatrices")
def transpose_matrices(on: Context, x: Tensor, stacked: Host, final: Host) -> Tensor:
    """Reshape to a stack of matrices, transpose each, and reshape. Where it can, it only views."""
    stack = _reshaped(x.shape, stacked)
    transposed = (*stack[:-2], stack[-1], stack[-2])
    shape = _reshaped(transposed, final)
    if stack[-2:] == x.shape[-2:] and shape == x.mT.shape:
        return x.mT
    return x.reshape(stack).mT.reshape(shape)


def _reshaped(before: tuple[int, ...], shape: Host) -> tuple[int, ...]:
    """The shape of `Reshape`'s result."""
    return np.broadcast_to(0, before).reshape(with_sizes_copied(shape, before)).shape
