"""Convolutions, along one axis or two."""

from treadle import ShapeError, TensorLike, UnsupportedError
from treadle.models.onnx.contract import FLOATS, Context, Tensor, operator
from treadle.models.onnx.ir import Node
from treadle.models.onnx.operators.arguments import AutoPad, Sizes, halves, same_padding


def too_many_axes(node: Node) -> str | None:
    ranks = [len(value.shape) for value in node.inputs if value and value.shape is not None]
    axes = max([len(node.attributes.get("kernel_shape", ())), *(rank - 2 for rank in ranks)])
    return f"along {axes} axes" if axes > 2 else None


def _spans(weight: TensorLike, kernel_shape: Sizes, dilations: Sizes) -> list[int]:
    """How far the kernel reaches along each axis."""
    kernel = weight.shape[2:]
    if len(kernel) > 2:
        raise UnsupportedError(f"Treadle has no convolution along {len(kernel)} axes")
    if kernel_shape not in ((), kernel):
        raise ShapeError(f"kernel_shape is {kernel_shape}, but the weight is {weight.shape}")
    steps = dilations or (1,) * len(kernel)
    return [(size - 1) * step + 1 for size, step in zip(kernel, steps, strict=True)]


def _pairs(pads: Sizes, axes: int) -> list[tuple[int, int]]:
    return list(zip(pads[:axes], pads[axes:], strict=True)) if pads else [(0, 0)] * axes


@operator("Conv", dtypes=FLOATS, check=too_many_axes)
def conv(
    on: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    spans = _spans(weight, kernel_shape, dilations)
    strides = strides or (1,) * len(spans)
    padding = _pairs(pads if auto_pad == "NOTSET" else (), len(spans))
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], strides, spans, strict=True)
        padding = [same_padding(size, stride, span, auto_pad) for size, stride, span in axes]
    return on.ops.conv(x, weight, bias, strides, padding, dilations or 1, group)


@operator("ConvTranspose", dtypes=FLOATS, check=too_many_axes)
def conv_transpose(
    on: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    spans, space = _spans(weight, kernel_shape, dilations), x.shape[2:]
    strides, extra = strides or (1,) * len(spans), output_padding or (0,) * len(spans)
    padding = _pairs(pads if auto_pad == "NOTSET" else (), len(spans))
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = tuple(size * stride for size, stride in zip(space, strides, strict=True))
    if output_shape:
        axes = zip(space, strides, spans, extra, output_shape[-len(space) :], strict=True)
        padding = [
            halves((size - 1) * stride + span + more - wanted, auto_pad)
            for size, stride, span, more, wanted in axes
        ]
        # Positions past the kernel's reach get only the bias. They all go at the end.
        extra = tuple(more - min(sum(pair), 0) for more, pair in zip(extra, padding, strict=True))
        padding = [pair if sum(pair) > 0 else (0, 0) for pair in padding]
    return on.ops.conv_transpose(x, weight, bias, strides, padding, dilations or 1, group, extra)
