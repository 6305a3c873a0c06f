"""Products with weights that the file has quantized.

Where one of Treadle's formats holds a weight exactly, it stays quantized, and its product is
`precise`. Any other weight becomes floats.
"""

from collections.abc import Collection

import numpy as np

from treadle import DataType, QuantType
from treadle.models.onnx.ir import Array, Node, Value
from treadle.models.onnx.rewrites.products import LINEAR, as_product
from treadle.models.onnx.rewrites.rewriter import Rewriter, Rule
from treadle.quant import row_scales

_DYNAMIC = "Mul", ("Cast", "sums"), ("Mul", "x_scale", "scale")
_Q4_0_BLOCK = 32
_ONE = Value.of("one", np.ones((), np.float32))


class QuantizedProducts:
    """With `may_round`, the user has passed `quantize`, so the file's rounding need not be kept."""

    def __init__(self, formats: Collection[QuantType], may_round: bool) -> None:
        self._formats, self._may_round = formats, may_round

    def rules(self) -> dict[str, Rule]:
        return {
            "MatMul": self._dequantized,
            "Gemm": self._dequantized,
            "Mul": self._dynamic,
            "Cast": _conv_integer,
            "QLinearConv": _qlinear_conv,
            "com.microsoft.MatMulNBits": self._n_bits,
        }

    def _dequantized(self, rewriter: Rewriter, node: Node) -> Value | None:
        """A product with a `DequantizeLinear` of a constant."""
        product = as_product(node)
        source = product and rewriter.producer(product.weight, "DequantizeLinear")
        if not (product and source) or source.attributes.get("block_size"):
            return None
        codes, scale, zero = (source.input(at) for at in range(3))
        is_per_row = source.attributes.get("axis", 1) % 2 == (1 if product.is_transposed else 0)
        if not (is_per_row or (scale and scale.is_constant and scale.size == 1)):
            return None
        weight = self._int8(codes, scale, zero, product.is_transposed)
        return weight and self._linear(rewriter, node, product.x, weight, product.bias)

    def _dynamic(self, rewriter: Rewriter, node: Node) -> Value | None:
        """`MatMulInteger` on a `DynamicQuantizeLinear`, and the scales that follow it."""
        for found in rewriter.matches(node.output, _DYNAMIC):
            product = rewriter.producer(found["sums"], "MatMulInteger")
            rounding = product and rewriter.producer(product.inputs[0], "DynamicQuantizeLinear")
            if not (product and rounding and (x := rounding.input(0))):
                continue
            if rounding.outputs[1:] != [found["x_scale"], product.input(2)]:
                continue
            if weight := self._int8(product.input(1), found["scale"], product.input(3), True):
                if self._may_round:
                    return self._linear(rewriter, node, x, weight, None)
                # The scale comes last, since a precise product is fastest on whole numbers.
                codes, x_scale, zero = rounding.outputs
                whole = rewriter.add_once("DequantizeLinear", [codes, _ONE, zero], x)
                sums = self._linear(rewriter, node, whole, weight, None)
                return rewriter.add("Mul", [sums, x_scale], node.output)
        return None

    def _linear(
        self, rewriter: Rewriter, node: Node, x: Value | None, weight: Value, bias: Value | None
    ) -> Value:
        is_precise = weight.qtype is not None and not self._may_round
        return rewriter.add(LINEAR, [x, weight, bias], node.output, precise=is_precise)

    def _int8(
        self, codes: Value | None, scale: Value | None, zero: Value | None, is_transposed: bool
    ) -> Value | None:
        """The `[out, in]` weight for a matrix of bytes with one scale, or one for each output."""
        if not (codes and codes.is_constant and codes.dtype in (DataType.INT8, DataType.UINT8)):
            return None
        shape = codes.sizes[::-1] if is_transposed else codes.sizes
        if len(shape) != 2 or not codes.size or scale is None:
            return None
        rows = [each for each in (scale, zero) if each]
        if not all(row.is_constant and row.shape in ((), (1,), shape[:1]) for row in rows):
            return None
        scales = np.broadcast_to(scale.array().astype(np.float32), shape[:1]).copy()

        def levels() -> Array:
            wide = (codes.array().T if is_transposed else codes.array()).astype(np.int16)
            return wide if zero is None else wide - zero.array().reshape(-1, 1)

        def blocks() -> Array:
            return row_scales.join(scales, levels().astype(np.uint8), shape[1])

        if QuantType.INT8 in self._formats and _fits_int8(levels()):
            return Value(codes.name, None, shape, blocks, QuantType.INT8)
        return Value(codes.name, DataType.FLOAT32, shape, lambda: levels() * scales[:, None])

    def _n_bits(self, rewriter: Rewriter, node: Node) -> Value | None:
        x, packed, scales, zeros, _, bias = (node.input(at) for at in range(6))
        if not (packed and packed.is_constant and scales and scales.is_constant):
            return None
        sizes = {name: node.attributes.get(name, 4) for name in ("K", "N", "bits", "block_size")}
        weight = None if zeros else self._q4_0(packed, scales, **sizes)
        if weight is None:
            like = Value(packed.name, scales.dtype)
            weight = rewriter.add("treadle.UnpackNBits", [packed, scales, zeros], like, **sizes)
        return self._linear(rewriter, node, x, weight, bias)

    def _q4_0(
        self, packed: Value, scales: Value, K: int, N: int, bits: int, block_size: int
    ) -> Value | None:
        """Its scales are float16, so others are rounded to that only with `may_round`."""
        if (
            QuantType.Q4_0 not in self._formats
            or (bits, packed.dtype) != (4, DataType.UINT8)
            or min(K, N, block_size) < 1
            or block_size % _Q4_0_BLOCK
            or K % block_size
            or (packed.size * 2, scales.size * block_size) != (N * K, N * K)
        ):
            return None
        exact = scales.array().astype(np.float32).reshape(-1, 1)
        with np.errstate(all="ignore"):
            halves = exact.astype("<f2")
        if not np.allclose(halves, exact, rtol=2**-10 if self._may_round else 0, atol=0):
            return None

        def blocks() -> Array:
            # ONNX pairs neighbours in a byte, and Q4_0 pairs code i with code i + 16.
            pairs = packed.array().reshape(-1, _Q4_0_BLOCK // 2)
            codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, 2, _Q4_0_BLOCK // 2)
            heads = halves.view(np.uint8).repeat(block_size // _Q4_0_BLOCK, 0)
            return np.hstack([heads, codes[:, 0] | (codes[:, 1] << 4)])

        return Value(packed.name, None, (N, K), blocks, QuantType.Q4_0)


def _centred(rewriter: Rewriter, codes: Value, zero: Value | None) -> Value:
    """As floats. Constant filters then fold, and are packed once and not at every run."""
    like = Value(codes.name, DataType.FLOAT32)
    return rewriter.add("DequantizeLinear", [codes, _ONE, zero], like, axis=0)


def _conv_integer(rewriter: Rewriter, node: Node) -> Value | None:
    """Sums that are cast to float32 at once may as well be made in it."""
    conv = rewriter.producer(node.inputs[0], "ConvInteger")
    if conv is None or node.output.dtype is not DataType.FLOAT32:
        return None
    x, filters, x_zero, zero = (conv.input(at) for at in range(4))
    if not (x and filters and filters.is_constant):
        return None
    inputs = _centred(rewriter, x, x_zero), _centred(rewriter, filters, zero)
    return rewriter.add("Conv", inputs, node.output, **conv.attributes)


def _qlinear_conv(rewriter: Rewriter, node: Node) -> Value | None:
    inputs = list(node.inputs)
    if not ((filters := node.input(3)) and filters.is_constant and node.input(5)):
        return None
    inputs[3], inputs[5] = _centred(rewriter, filters, inputs[5]), None
    return rewriter.add(node.op, inputs, node.output, **node.attributes)


def _fits_int8(levels: Array) -> bool:
    return bool(levels.min() >= -128 and levels.max() <= 127)
