"""The paths that only large or awkward inputs reach, which the conformance suite leaves out."""

import numpy as np
import pytest

from treadle import quant
from treadle.cpu import CpuBackend
from treadle_interfaces import InvalidArgumentError, OutOfRangeError, QuantType, UnsupportedError

pytestmark = pytest.mark.anyio


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def error(tensor, expected):
    return np.abs(tensor.to_numpy().astype(np.float64) - expected).max() / np.abs(expected).max()


def attend(q, k, v):
    """One query's `[heads, dim]` over `[keys, kv_heads, dim]`, in float64."""
    k, v = (np.repeat(each, len(q) // k.shape[1], 1).astype(np.float64) for each in (k, v))
    scores = np.einsum("hd,khd->hk", q, k) / np.sqrt(q.shape[1])
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 7, 4352), (3, 70, 512), (9, 70, 2304), (1100, 9, 256)]
)
async def test_quantized_products_are_right_in_every_tiling(backend, rows, outputs, inputs):
    blocks = quant.quantize(normal(outputs, inputs), QuantType.Q4_K)
    weight = backend.weights.put_quantized("w", blocks, "q4_k", (outputs, inputs))
    x, bias = normal(rows, inputs), normal(outputs)
    dense = quant.dequantize(np.frombuffer(blocks, np.uint8), QuantType.Q4_K)
    expected = x.astype(np.float64) @ dense.reshape(outputs, inputs).T + bias
    x, bias = map(backend.factory.from_numpy, (x, bias))
    assert error(backend.ops.linear(x, weight, bias), expected) < 2e-3
    assert error(backend.ops.linear(x, weight, bias, precise=True), expected) < 1e-4


@pytest.mark.parametrize("rows", [1, 8])
async def test_a_huge_outlier_does_not_erase_its_neighbours(backend, rows):
    weight = backend.weights.put("w", [[0.0] + [127.0] * 31], "q8_0")
    x = backend.factory.from_numpy([[2.0**30] + [1.0] * 31] * rows)
    assert error(backend.ops.linear(x, weight), np.full((rows, 1), 31 * 127)) < 1e-3


async def test_rows_past_the_first_upload_land_in_their_own_panels(backend, tmp_path):
    from safetensors.numpy import save_file

    array = normal(4099, 1024)
    save_file({"layer.weight": array}, tmp_path / "w.safetensors")
    await backend.weights.load(tmp_path / "w.safetensors", quantize="q8_0")
    expected = bytes(quant.quantize(array, QuantType.Q8_0))
    assert backend.weights["layer.weight"].to_bytes() == expected


async def test_long_reductions_are_split_and_joined(backend):
    values = normal(2, 70001)
    values[1, -1] = 9
    x = backend.factory.from_numpy(values)
    assert error(backend.ops.sum(x, 1), values.sum(1, dtype=np.float64)) < 1e-5
    assert error(backend.ops.mean(x), values.mean(dtype=np.float64)) < 1e-5
    assert backend.ops.max(x, 1).tolist() == values.max(1).tolist()
    assert backend.ops.argmax(x, 1).tolist() == values.argmax(1).tolist()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "sequences", "positions"),
    [
        pytest.param(4, 1, 16, [1], [150], id="split over keys"),
        pytest.param(4, 1, 16, [0, 1], [3, 70], id="empty parts"),
        pytest.param(6, 2, 16, [0] * 30 + [1, -1, 0, 1], [*range(30), 9, 0, 2, 5], id="mixed tile"),
        pytest.param(71, 1, 16, [1, 0], [20, 40], id="a token spans tiles"),
        pytest.param(2, 1, 256, [0], [40], id="widest head"),
    ],
)
async def test_paged_attention_is_right_however_tokens_fall_in_tiles(
    backend, heads, kv_heads, dim, sequences, positions
):
    make = backend.factory.from_numpy
    table = make(np.random.default_rng(0).permutation(96).reshape(2, 48))
    cache, length = backend.factory.kv_cache(96, 16, kv_heads, dim), max(positions) + 1
    k, v = (normal(2, length, kv_heads, dim, seed=seed) for seed in (1, 2))
    for sequence in set(sequences) - {-1}:
        places = make([sequence] * length), make(np.arange(length))
        backend.ops.write_kv(cache, make(k[sequence]), make(v[sequence]), table, *places)
    q = normal(len(sequences), heads, dim)
    expected = [
        attend(query, k[s, : p + 1], v[s, : p + 1]) if s >= 0 else 0 * query
        for query, s, p in zip(q, sequences, positions, strict=True)
    ]
    got = backend.ops.paged_attention(make(q), cache, table, make(sequences), make(positions))
    assert error(got, np.array(expected)) < 1e-5


async def test_a_bad_page_is_found_in_any_part_of_the_keys(backend):
    make, cache = backend.factory.from_numpy, backend.factory.kv_cache(1, 16, 1, 16)
    table, q = make([[0] * 46 + [7, 0]]), backend.factory.ones((1, 1, 16))
    with pytest.raises(OutOfRangeError, match="page 7 is outside the range 0 to 0"):
        backend.ops.paged_attention(q, cache, table, make([0]), make([767]))


async def test_padded_keys_may_hold_nan(backend):
    make = backend.factory.from_numpy
    kv = make(np.array([1, 3, np.nan]).reshape(1, 1, 3, 1))
    q = backend.factory.zeros((1, 1, 2, 1))
    assert backend.ops.attention(q, kv, kv, make([True, True, False])).tolist() == [[[[2], [2]]]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("hiding", ["causal", "mask", "bias", "paged"])
async def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it(
    backend, hiding, bad
):
    make, ops, length = backend.factory.from_numpy, backend.ops, 6
    q, k, v = normal(length, 2, 20), normal(length, 1, 20), normal(length, 1, 20, seed=1)
    v[4, 0, 3] = bad
    if hiding == "paged":
        cache = backend.factory.kv_cache(2, 4, 1, 20)
        places = make([[1, 0]]), make([0] * length), make(np.arange(length))
        ops.write_kv(cache, make(k), make(v), *places)
        got = ops.paged_attention(make(q), cache, *places).to_numpy()
    else:
        seen = np.tri(length) > 0
        rules = {"causal": True, "mask": make(seen), "bias": make(np.where(seen, 0, -np.inf))}
        rule = {hiding: rules[hiding]}
        operands = (make(each.swapaxes(0, 1)[None]) for each in (q, k, v))
        got = ops.attention(*operands, **rule).to_numpy()[0].swapaxes(0, 1)
    expected = np.array([attend(q[at], k[: at + 1], v[: at + 1]) for at in range(length)])
    finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(got), finite)
    np.testing.assert_allclose(got[finite], expected[finite], atol=1e-5)


async def test_a_head_that_is_too_wide_is_refused(backend):
    x = backend.factory.ones((1, 1, 1, 257))
    with pytest.raises(UnsupportedError, match="up to 256"):
        backend.ops.attention(x, x, x)


@pytest.mark.parametrize("k", [1, 70, pytest.param(2100, marks=pytest.mark.exhaustive)])
async def test_top_k_of_a_long_row_is_a_stable_sort(backend, k):
    values = normal(5000).round(1)
    found, ids = backend.ops.top_k(backend.factory.from_numpy(values), k)
    expected = np.argsort(-values, kind="stable")[:k]
    assert ids.tolist() == expected.tolist()
    assert found.tolist() == values[expected].tolist()


@pytest.mark.parametrize("length", [5000, 8300], ids=["whole", "split"])
async def test_sampling_a_large_vocabulary_draws_what_the_cpu_draws(backend, length):
    settings = {
        "seeds": [1, 2, 3, -4, 5, 2**62, 7, 8, 9, 10],
        "positions": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9],
        "temperature": [1.0, 0.7, 1.3, 1.0, 0.0, 2.0, 3.0, 2.0, 9.0, 9.0],
        "top_k": [0, 40, 0, 3000, 0, 0, 0, length, 0, 50],
        "top_p": [1.0, 1.0, 0.9, 0.5, 1.0, 0.2, 1.0, 0.1, 1.0, 0.8],
        "min_p": [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.1, 0.3, 0.0, 0.0],
    }

    def draw(on):
        logits = on.factory.from_numpy(3 * normal(10, length).round(1))
        return on.ops.sample(logits, **{n: on.factory.from_numpy(x) for n, x in settings.items()})

    async with CpuBackend(threads=1) as cpu:
        assert draw(backend).tolist() == draw(cpu).tolist()


async def test_a_split_vocabulary_honours_masks_and_values_that_are_not_finite(backend):
    make, length = backend.factory.from_numpy, 8224
    logits, allowed = normal(4, length), np.full((4, length // 32), -1, np.int32)
    logits[0, [5000, 8000]], logits[1, [3000, 7000]] = np.nan, np.inf
    logits[2, :-1], allowed[3] = -np.inf, 0
    with pytest.raises(InvalidArgumentError, match="row 3"):
        backend.ops.sample(make(logits), 1, 2, 1.0, allowed=make(allowed))
    allowed[3, 200] = 4
    for settings in {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.9}, {"temperature": 0}:
        drawn = backend.ops.sample(make(logits), 1, 2, allowed=make(allowed), **settings)
        assert drawn.tolist() == [5000, 3000, length - 1, 200 * 32 + 2]


async def test_a_product_of_the_two_16_bit_types_loses_no_bits(backend):
    x, weight = np.full((2, 16), 1 + 2**-10), np.full((3, 16), 1 + 2**-7)
    weight[:, 1:] = 0
    make = backend.factory.from_numpy
    bias = make(np.full(3, -(1 + 2**-7)))
    result = backend.ops.linear(make(x, "float16"), make(weight, "bfloat16"), bias)
    assert result.tolist() == [[2**-10 + 2**-17] * 3] * 2


async def test_a_view_off_a_16_byte_boundary_gets_a_kernel_of_its_own(backend):
    values = normal(80)
    x = backend.factory.from_numpy(values)
    for start in 0, 1:
        assert (x[start : start + 64] * 2).tolist() == (values[start : start + 64] * 2).tolist()
