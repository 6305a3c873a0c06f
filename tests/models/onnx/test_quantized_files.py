"""Files that ONNX Runtime's quantizers write."""

import numpy as np
import onnx
import pytest

from models.onnx.small_models import build, check, codes, normal, ops_in, save
from treadle import QuantizedTensor
from treadle.models import OnnxModel

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def formats(backend, path, **options):
    async with OnnxModel(backend, path, warm=False, **options):
        return [w.qtype for w in backend.weights.values() if isinstance(w, QuantizedTensor)]


# Without VNNI, ONNX Runtime saturates on signed weights of more than 7 bits.
WEIGHTS = {
    "signed": (codes(np.int8, 40, 24) // 2, abs(normal(24)), np.zeros(24, np.int8), ["int8"]),
    "unsigned": (codes(np.uint8, 40, 24), 0.1, np.uint8(128), ["int8"]),
    "lopsided": (codes(np.uint8, 40, 24), abs(normal(24)), codes(np.uint8, 24), []),
}


@pytest.mark.parametrize("kind", WEIGHTS)
async def test_dynamic_quantization(mock_backend, tmp_path, kind):
    w, scale, zero, stored = WEIGHTS[kind]
    text = """g(float[N, 40] x) => (float[N, 24] y) {
        q, x_scale, x_zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, x_zero, zero)
        floats = Cast<to=1>(sums)  both = Mul(x_scale, scale)  p = Mul(floats, both)  y = Add(b, p)
    }"""
    path = save(build(text, w=w, scale=scale, zero=zero, b=normal(24)), tmp_path)
    feeds = [{"x": x} for x in (normal(3, 40), abs(normal(2, 40)), np.zeros((1, 40), np.float32))]
    await check(mock_backend, path, *feeds, tolerance=1e-4)
    await check(mock_backend, path, *feeds, tolerance=2e-2, quantize="int8")
    assert await formats(mock_backend, path) == stored


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("turned", [False, True])
async def test_a_product_with_a_dequantized_weight(mock_backend, tmp_path, kind, turned):
    w, scale, zero, stored = WEIGHTS[kind]
    text = f"""g(float[N, 40] x) => (float[N, 24] y) {{
        q = QuantizeLinear(x, step, middle)  rounded = DequantizeLinear(q, step, middle)
        weight = DequantizeLinear<axis={0 if turned else -1}>(w, scale, zero)
        bias = DequantizeLinear(b, step)
        y = Gemm<transB={int(turned)}>(rounded, weight, bias) }}"""
    rest = {"step": 0.02, "middle": np.uint8(100), "b": np.arange(24, dtype=np.int32)}
    path = save(build(text, w=w.T if turned else w, scale=scale, zero=zero, **rest), tmp_path)
    await check(mock_backend, path, {"x": normal(3, 40)}, tolerance=1e-4)
    assert await formats(mock_backend, path) == stored


async def test_scales_along_a_weights_inputs_are_not_taken_for_its_outputs(mock_backend, tmp_path):
    text = """g(float[N, 24] x) => (float[N, 24] y) {
        weight = DequantizeLinear<axis=0>(w, scale)  y = MatMul(x, weight) }"""
    path = save(build(text, w=codes(np.int8, 24, 24), scale=abs(normal(24))), tmp_path)
    await check(mock_backend, path, {"x": normal(3, 24)})


async def test_four_bit_constants(mock_backend, tmp_path):
    text = """g(float[N, 32] x) => (float[N, 5] y) {
        weight = DequantizeLinear<axis=0, block_size=16>(w, scale)  y = MatMul(x, weight) }"""
    model = build(text, 21, scale=normal(2, 5))
    values = (codes(np.int8, 160) >> 4).tolist()
    model.graph.initializer.append(
        onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [32, 5], values)
    )
    await check(mock_backend, save(model, tmp_path), {"x": normal(3, 32)})


@pytest.mark.parametrize(
    ("depth", "block", "bits", "has_zeros", "scale_type", "stored"),
    [
        (128, 32, 4, False, np.float16, ["q4_0"]),
        (128, 64, 4, False, np.float16, ["q4_0"]),
        (128, 32, 4, False, np.float32, []),
        (96, 32, 4, True, np.float16, []),
        (40, 16, 4, False, np.float16, []),
        (64, 32, 8, True, np.float32, []),
    ],
)
async def test_n_bits(mock_backend, tmp_path, depth, block, bits, has_zeros, scale_type, stored):
    blocks = (depth + block - 1) // block
    text = f"""g(float[N, {depth}] x) => (float[N, 6] y) {{
        y = com.microsoft.MatMulNBits<K={depth}, N=6, bits={bits}, block_size={block}>
            (x, w, scales, {"zeros" if has_zeros else '""'}, "", b) }}"""
    constants = {
        "w": codes(np.uint8, 6, blocks, block * bits // 8),
        "scales": normal(6 * blocks).astype(scale_type).astype(np.float32),
        "zeros": codes(np.uint8, 6 * ((blocks * bits + 7) // 8)),
    }
    path = save(build(text, b=normal(6), **constants), tmp_path)
    await check(mock_backend, path, {"x": normal(3, depth)}, tolerance=1e-4)
    assert await formats(mock_backend, path) == stored


async def test_integer_products_are_exact_past_what_float32_holds(mock_backend, tmp_path):
    text = """g(uint8[2, 4001] a, uint8[4001, 3] b, uint8[1, 600, 4, 4] x, uint8[4, 300, 3, 3] w)
        => (int32[2, 3] product, int32[1, 4, 4, 4] filtered) {
        product = MatMulInteger(a, b, zero)
        filtered = ConvInteger<group=2, pads=[1, 1, 1, 1]>(x, w, zero) }"""
    shapes = {"a": (2, 4001), "b": (4001, 3), "x": (1, 600, 4, 4), "w": (4, 300, 3, 3)}
    inputs = {name: codes(np.uint8, *shape) for name, shape in shapes.items()}
    await check(mock_backend, save(build(text, zero=np.uint8(3)), tmp_path), inputs, tolerance=0)


async def test_a_dynamically_quantized_convolution_is_one_convolution(mock_backend, tmp_path):
    text = """g(float[1, 40, 4, 4] x) => (float[1, 3, 4, 4] y) {
        q, x_scale, x_zero = DynamicQuantizeLinear(x)
        sums = ConvInteger<pads=[1, 1, 1, 1]>(q, w, x_zero, zero)
        floats = Cast<to=1>(sums)  both = Mul(x_scale, scale)  y = Mul(floats, both) }"""
    model = build(text, w=codes(np.uint8, 3, 40, 3, 3), zero=np.uint8(120), scale=0.1)
    graph = await check(mock_backend, save(model, tmp_path), {"x": normal(1, 40, 4, 4)})
    assert ops_in(graph).count("conv") == 1


async def test_qlinear_conv_with_a_scale_for_each_filter(mock_backend, tmp_path):
    text = """g(uint8[1, 4, 5, 5] x) => (uint8[1, 3, 3, 3] y) {
        y = QLinearConv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, s, z, w, scales, zeros, out, z, b)
    }"""
    filters = {"w": codes(np.uint8, 3, 4, 3, 3), "zeros": np.full(3, 120, np.uint8)}
    scales = {"s": 0.02, "scales": [0.01, 0.02, 0.03], "out": 0.3, "z": np.uint8(110)}
    model = build(text, b=np.array([900, -400, 0], np.int32), **filters, **scales)
    await check(
        mock_backend, save(model, tmp_path), {"x": codes(np.uint8, 1, 4, 5, 5)}, tolerance=0
    )
