"""Operators that normalize: the softmaxes and the norms."""

from collections.abc import Callable
from math import inf, nan, prod
from typing import Literal

from treadle.models.onnx.contract import Context, Either, Tensor, operator
from treadle.models.onnx.operators.arguments import axis_of, spread


def as_rows(x: Tensor, axis: int) -> Tensor:
    """With `axis` and all after it taken as one."""
    axis = axis_of(axis, x.ndim)
    return x.reshape((*x.shape[:axis], prod(x.shape[axis:])))


def _hardmax(on: Context, x: Tensor, axis: int) -> Either:
    positions = spread(on.factory.arange(x.shape[axis]), axis_of(axis, x.ndim), x.ndim)
    return on.cast(positions == on.ops.argmax(x, axis, keepdims=True), x.dtype)


def softmax(on: Context, x: Tensor, axis: int) -> Tensor:
    """A row that is all `-inf` gives NaN by ONNX's formula, where `ops.softmax` gives zeros."""
    probs = on.ops.softmax(x, axis)
    if not x.size:
        return probs
    return on.ops.where(on.ops.max(x, axis, keepdims=True) == -inf, nan, probs)


def _log_softmax(on: Context, x: Tensor, axis: int) -> Either:
    """ONNX asks for a small relative error near 0 too, so the sum's leading 1 goes to `log1p`."""
    if not x.size:
        return x
    wide = on.cast(x, "float32")
    shifted = wide - on.ops.max(wide, axis, keepdims=True)
    others = on.ops.exp(shifted) * (1 - _hardmax(on, wide, axis))
    return on.cast(shifted - on.ops.log1p(on.ops.sum(others, axis, keepdims=True)), x.dtype)


def _register(name: str, function: Callable[[Context, Tensor, int], Tensor]) -> None:
    @operator(name)
    def from_the_axis_on(on: Context, x: Tensor, *, axis: int = 1) -> Tensor:
        return function(on, as_rows(x, axis), -1).reshape(x.shape)

    @operator(name, since=13)
    def along_the_axis(on: Context, x: Tensor, *, axis: int = -1) -> Tensor:
        return function(on, x, axis)


_register("Softmax", softmax)
_register("LogSoftmax", _log_softmax)
_register("Hardmax", _hardmax)


@operator("LayerNormalization")
def layer_norm(
    on: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    """A node that also gives its statistics runs by ONNX's definition."""
    rows = as_rows(x, axis)
    width = rows.shape[-1:]
    if all(each is None or each.shape == x.shape[axis:] for each in (scale, bias)):
        shift = None if bias is None else bias.reshape(width)
        return on.ops.layer_norm(rows, scale.reshape(width), shift, epsilon).reshape(x.shape)
    scaled = on.ops.layer_norm(rows, on.factory.ones(width), None, epsilon).reshape(x.shape) * scale
    return scaled if bias is None else scaled + bias


@operator("RMSNormalization")
def rms_norm(
    on: Context,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Either:
    rows = as_rows(x, axis)
    width = rows.shape[-1:]
    if scale.shape == x.shape[axis:] and scale.dtype is x.dtype:
        return on.ops.rms_norm(rows, scale.reshape(width), epsilon).reshape(x.shape)
    normed = on.ops.rms_norm(rows, on.factory.ones(width), epsilon).reshape(x.shape)
    return on.cast(normed * scale, scale.dtype)


@operator("InstanceNormalization")
def instance_norm(
    on: Context, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return on.ops.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("GroupNormalization", since=21)
def group_norm(
    on: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    return on.ops.group_norm(x, num_groups, scale, bias, epsilon)


@operator("treadle.GroupNorm")
def unweighted_group_norm(on: Context, x: Tensor, *, groups: int, epsilon: float = 1e-5) -> Tensor:
    """As exporters spell it out after a convolution."""
    return on.ops.group_norm(x, groups, eps=epsilon)


@operator("BatchNormalization", since=9)
def batch_norm(
    on: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Either:
    """`momentum` matters only in training."""
    scale, bias, mean, variance = (
        spread(on.cast(each, "float32"), 1, x.ndim) for each in (scale, bias, mean, variance)
    )
    return on.cast((x - mean) * (scale / on.ops.sqrt(variance + epsilon)) + bias, x.dtype)


@operator("MeanVarianceNormalization")
def standardize(
    on: Context, x: Tensor, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Either:
    wide, chosen = on.cast(x, "float32"), axes or None
    deviation = on.ops.sqrt(on.ops.var(wide, chosen, keepdims=True))
    return on.cast((wide - wide.mean(chosen, keepdims=True)) / (deviation + epsilon), x.dtype)


@operator("LpNormalization")
def lp_norm(on: Context, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Either:
    wide = on.cast(x, "float32")
    total = on.ops.sum(abs(wide) if p == 1 else wide * wide, axis, keepdims=True)
    norm = total if p == 1 else on.ops.sqrt(total)
    return on.cast(on.ops.where(norm == 0, 0.0, wide / norm), x.dtype)


@operator("LRN")
def local_response_norm(
    on: Context, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Either:
    wide = on.cast(x, "float32")
    across = on.ops.transpose((wide * wide).reshape((*x.shape[:2], prod(x.shape[2:]))), 1, 2)
    means = on.ops.avg_pool(across, size, 1, [((size - 1) // 2, size // 2)])
    means = on.ops.transpose(means, 1, 2).reshape(x.shape)
    return on.cast(wide / (bias + alpha * means) ** beta, x.dtype)
