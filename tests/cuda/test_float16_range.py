"""Beside float16 activations, other operands keep the range of the type that they are stored in."""

import gguf
import numpy as np
import pytest

pytestmark = pytest.mark.anyio

HUGE, TINY = 2.0**18, 2.0**-30


def assert_right(tensor, expected):
    assert tensor.dtype == "float16"
    np.testing.assert_allclose(tensor.to_numpy().astype(np.float64), expected, rtol=2**-8)


def put(backend, values, kind):
    """The weight as a float type or a format, and the values that it then holds."""
    if kind in ("float32", "bfloat16"):
        weight = backend.factory.from_numpy(values, kind)
        return weight, weight.to_numpy().astype(np.float64)
    if kind == "mxfp4":  # Treadle only reads it.
        blocks = gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4)
        weight = backend.weights.put_quantized("w", blocks, kind, values.shape)
    else:
        weight = backend.weights.put("w", values, kind)
    return weight, weight.dequantize().to_numpy().astype(np.float64)


def positive(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1, shape).astype(np.float32)


def activations(backend, size, *shape):
    """Their products with weights of this size are within float16's range."""
    x = backend.factory.from_numpy(
        positive(*shape) * (2.0**-14 if size > 1 else 2.0**14), "float16"
    )
    return x, x.to_numpy().astype(np.float64)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *((kind, HUGE) for kind in ("q8_0", "q4_k")),
        *((kind, size) for kind in ("int8", "mxfp4", "bfloat16") for size in (HUGE, TINY)),
        ("float32", HUGE),
        ("int8", 2.0**-20),  # float16 would keep 4 bits of these.
    ],
)
@pytest.mark.parametrize("rows", [1, 5])
async def test_a_product_is_right_with_few_rows_and_with_many(backend, kind, size, rows):
    x, exact_x = activations(backend, size, rows, 256)
    weight, exact = put(backend, positive(3, 256) * size, kind)
    assert_right(backend.ops.linear(x, weight), exact_x @ exact.T)


@pytest.mark.parametrize(("kind", "size"), [("q8_0", HUGE), ("mxfp4", TINY), ("bfloat16", HUGE)])
@pytest.mark.parametrize("tokens", [1, 5])
async def test_an_experts_product_is_right(backend, kind, size, tokens):
    x, exact_x = activations(backend, size, tokens, 32)
    weight, exact = put(backend, positive(2, 3, 32) * size, kind)
    ids = backend.factory.from_numpy([[1]] * tokens)
    assert_right(backend.ops.linear(x, weight, experts=ids)[:, 0], exact_x @ exact[1].T)


@pytest.mark.parametrize("rows", [1, 5])
async def test_a_fused_product_is_right(backend, rows):
    x, exact_x = activations(backend, HUGE, rows, 32)
    weight, exact = put(backend, positive(3, 32) * HUGE, "q8_0")
    graph = await backend.capture(lambda x: backend.ops.linear(x, weight) * 2, x)
    assert_right(graph(x), exact_x @ exact.T * 2)


async def test_one_row_may_hold_huge_and_tiny_weights_among_ordinary_ones(backend):
    """They lie in the last tile of outputs, and in the last part of the inputs."""
    values, x = np.ones((65, 1088), np.float32), np.zeros((5, 1088))
    values[-1, -64:-32], values[-1, -32:] = HUGE, TINY
    x[:2, -64], x[2:4, -1], x[4, 0] = 2.0**-10, 2.0**15, 1
    weight, exact = put(backend, values, "mxfp4")
    got = backend.ops.linear(backend.factory.from_numpy(x, "float16"), weight)
    assert_right(got, x @ exact.T)


@pytest.mark.parametrize(("kind", "size"), [("bfloat16", HUGE), ("float32", TINY)])
async def test_a_convolution_is_right(backend, kind, size):
    x, exact_x = activations(backend, size, 5, 16)
    weight, exact = put(backend, positive(3, 16) * size, kind)
    assert_right(backend.ops.conv(x[..., None], weight[..., None])[..., 0], exact_x @ exact.T)


def attend_to_cache(backend, q, k, v, dtype):
    """One query, given as its one feature, like each key and value."""
    make, keys = backend.factory.from_numpy, len(k)
    cache, table = backend.factory.kv_cache(1, keys, 1, 1, dtype), make([[0]])
    k, v = (make(np.reshape(each, (keys, 1, 1)), dtype) for each in (k, v))
    backend.ops.write_kv(cache, k, v, table, make([0] * keys), make(np.arange(keys)))
    q = make([[[q]]], "float16")
    return backend.ops.paged_attention(q, cache, table, make([0]), make([keys - 1]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
async def test_attention_reads_a_wider_cache_in_full(backend, dtype):
    got = attend_to_cache(backend, 2.0**-15, [HUGE, 0], [0, HUGE], dtype)
    assert_right(got, HUGE / (1 + np.exp(8)))


async def test_attention_keeps_a_slight_weight_on_a_large_value(backend):
    got = attend_to_cache(backend, 1, [18, 0], [0, 60000], "float16")
    assert_right(got, 60000 / (1 + np.exp(18)))


async def test_a_norm_fused_with_a_wider_sum_is_right(backend):
    make = backend.factory.from_numpy
    x, residual, gain = make([[1, 1]], "float16"), make([[HUGE, -HUGE]]), make([1.0, 1.0])
    graph = await backend.capture(lambda x, y: backend.ops.rms_norm(x + y, gain), x, residual)
    np.testing.assert_allclose(graph(x, residual).to_numpy(), [[1, -1]], rtol=1e-5)
