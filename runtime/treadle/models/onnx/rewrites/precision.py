"""What `dtype=` and `quantize=` change: the products, and nothing between them."""

from collections.abc import Callable
from functools import cache

from treadle import DataType, DTypeError, DTypeLike, QuantLike, QuantType, quant
from treadle.models.onnx.ir import HOST_SIZE, Node, Value
from treadle.models.onnx.rewrites.products import LINEAR
from treadle.models.onnx.rewrites.rewriter import Rewriter, Rule
from treadle.models.onnx.tensors import CODES


def parse(
    quantize: QuantLike | None, dtype: DTypeLike | None
) -> tuple[QuantType | None, DataType | None]:
    """A user's two options, checked."""
    narrow = None if dtype is None else DataType.parse(dtype)
    if narrow is not None and not narrow.is_float:
        raise DTypeError(f"a model's dtype must be a float type, got {narrow}")
    return None if quantize is None else quant.encodable(quantize), narrow


def quantizing(wanted: QuantType) -> Rule:
    @cache
    def quantized(weight: Value) -> Value | None:
        rows, length = weight.sizes
        qtype = quant.nearest_format(wanted, length)
        if qtype is None or rows == 1 or weight.size <= HOST_SIZE:
            return None
        name = repr(weight.name)
        return Value(
            weight.name,
            None,
            weight.shape,
            lambda: quant.quantize(weight.array(), qtype, name),
            qtype,
        )

    def quantize(rewriter: Rewriter, node: Node) -> Value | None:
        x, weight, bias = node.inputs
        if not (weight and weight.is_constant and weight.qtype is None):
            return None
        stored = quantized(weight)
        return stored and rewriter.add(LINEAR, [x, stored, bias], node.output)

    return quantize


def narrowing(dtype: DataType, with_convolutions: bool) -> dict[str, Rule]:
    """Each product takes its operands in `dtype`, and its result is converted back."""

    @cache
    def stored(weight: Value) -> Value:
        return Value(weight.name, dtype, weight.shape, lambda: weight.array().astype(dtype.numpy))

    def cast(rewriter: Rewriter, value: Value, to: DataType) -> Value:
        return rewriter.add_once("Cast", [value], Value(value.name, to), to=CODES[to])

    def narrowed(rewriter: Rewriter, value: Value) -> Value:
        if value.is_constant:
            return stored(value)
        return _before_widening(rewriter, value, dtype) or cast(rewriter, value, dtype)

    def converting(count: int) -> Callable[[Rewriter, Node], Value | None]:
        def convert(rewriter: Rewriter, node: Node) -> Value | None:
            own, operands = node.output.dtype, [x for x in node.inputs[:count] if x]
            if own is None or own is dtype or not own.is_float or any(x.qtype for x in operands):
                return None
            inputs = [*(narrowed(rewriter, x) for x in operands), *node.inputs[count:]]
            result = rewriter.add(node.op, inputs, Value(node.name, dtype), **node.attributes)
            return cast(rewriter, result, own)

        return convert

    ops = [LINEAR, "MatMul", *(["Conv", "ConvTranspose"] if with_convolutions else [])]
    rules: dict[str, Rule] = dict.fromkeys(ops, converting(2))
    return rules | {"treadle.Attention": converting(3)} | dict.fromkeys(_VIEWS, _view_first)


_VIEWS = "Reshape", "Transpose", "treadle.TransposeMatrices", "Shape"


def _before_widening(rewriter: Rewriter, value: Value, dtype: DataType) -> Value | None:
    cast = rewriter.producer(value, "Cast")
    source = cast and cast.inputs[0]
    return source if source and source.dtype is dtype and value.dtype is DataType.FLOAT32 else None


def _view_first(rewriter: Rewriter, node: Node) -> Value | None:
    """A conversion moves past a view, where the next product may find that it needs none."""
    cast = rewriter.producer(node.inputs[0], "Cast")
    if not (cast and (source := cast.inputs[0]) and source.dtype and source.dtype.is_float):
        return None
    inputs = [source, *node.inputs[1:]]
    if node.op == "Shape":
        return rewriter.add(node.op, inputs, node.output, **node.attributes)
    view = rewriter.add(node.op, inputs, Value(node.name, source.dtype), **node.attributes)
    return rewriter.add("Cast", [view], node.output, **cast.attributes)
