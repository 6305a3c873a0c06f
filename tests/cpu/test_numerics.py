"""What only the CPU's own arithmetic and tiling could get wrong."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
import pytest

import treadle
from treadle import DataType
from treadle.backend import Backend
from treadle.core.layout import dense
from treadle.cpu.backend import CpuEngine
from treadle.cpu.kernels import lower
from treadle.cpu.kernels.table import LOWERINGS
from treadle.ops import PUBLIC
from treadle_testkit import assert_close, random_quantized

normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)


@pytest.mark.parametrize("dtype", [DataType.FLOAT16, DataType.BFLOAT16])
def test_every_half_value_and_midpoint_converts_as_numpy_does(cpu, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        middles = wide[:-1] / 2 + wide[1:] / 2
        probes = [wide, middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)]
        probes = np.concatenate([*probes, np.float32([65519.99, 65520, 3.4e38])])
        expected = probes.astype(dtype.numpy).astype(np.float32)
        narrowed = cpu.factory.from_numpy(probes).to_dtype(dtype).to_numpy().astype(np.float32)
    np.testing.assert_array_equal(cpu.factory.from_numpy(halves).to_dtype("float32"), wide)
    np.testing.assert_array_equal(narrowed, expected)


@pytest.mark.parametrize(
    ("op", "exact", "reach", "rtol"),
    [
        ("exp", math.exp, 85, 4e-7),
        ("tanh", math.tanh, 12, 1e-6),
        ("silu", lambda x: x / (1 + math.exp(-x)), 80, 6e-7),
        ("gelu", lambda x: x * math.erfc(-x / math.sqrt(2)) / 2, 6, 3e-6),
    ],
)
def test_functions_keep_their_relative_accuracy_over_the_whole_range(cpu, op, exact, reach, rtol):
    x = np.geomspace(1e-20, reach, 20000, dtype=np.float32)
    x = np.concatenate([x, -x, np.linspace(-reach, reach, 20000, dtype=np.float32)])
    result = getattr(cpu.ops, op)(cpu.factory.from_numpy(x))
    assert_close(result, [exact(value) for value in x.tolist()], rtol=rtol, atol=0)


def test_outliers_far_apart_in_size_do_not_erase_their_neighbours(cpu):
    weight = cpu.weights.put("w", np.float32([[0, 0, 0] + [127] * 29]), quantize="q8_0")
    x = cpu.factory.from_numpy(np.float32([[1e6, 7.31e5, -2.9e5] + [1] * 29]))
    assert_close(cpu.ops.linear(x, weight), [[29 * 127]], rtol=0.01)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_quantized_products_hold_at_extreme_magnitudes(cpu, size):
    data, values = random_quantized("q4_k", (40, 256))
    x = normal((3, 256))
    weight = cpu.weights.put_quantized("w", data, "q4_k", (40, 256))
    result = cpu.ops.linear(cpu.factory.from_numpy(x * size), weight, precise=True).to_numpy()
    assert_close(result / size, x @ values.T, atol=2e-3)


@pytest.mark.parametrize("depth", [301, 1201, 3077])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_products_that_span_several_cache_blocks_are_right_and_invariant(cpu, dtype, depth):
    x, w = (cpu.factory.from_numpy(normal((rows, depth)), dtype) for rows in (260, 131))
    bias = cpu.factory.from_numpy(normal(131))
    exact = x.to_numpy().astype(np.float64) @ w.to_numpy().astype(np.float64).T
    whole = cpu.ops.linear(x, w, bias).to_numpy()
    assert_close(whole, exact + bias.to_numpy(), atol=1e-3)
    assert_close(x @ cpu.factory.from_tensor(cpu.ops.transpose(w)), exact, atol=1e-3)
    for rows in 1, 3, 8, 11, 13, 17:
        assert cpu.ops.linear(x[-rows:], w, bias).to_numpy().tobytes() == whole[-rows:].tobytes()


@pytest.mark.parametrize("qtype", ["q2_k", "q4_k", "q6_k", "iq4_xs"])
def test_a_panel_unpacked_for_many_rows_gives_the_same_bits(cpu, qtype):
    weight = cpu.weights.put_quantized("w", random_quantized(qtype, (70, 512))[0], qtype, (70, 512))
    x = cpu.factory.from_numpy(normal((150, 512)) ** 5)
    alone = [cpu.ops.linear(row, weight).to_numpy() for row in x]
    assert cpu.ops.linear(x, weight).to_numpy().tobytes() == np.stack(alone).tobytes()


@pytest.mark.parametrize("op", ["sum", "max", "argmax"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_reductions_are_right_along_every_axis_of_a_large_tensor(cpu, op, axis):
    x = normal((35, 7, 601))
    x[3, 2, 600] = x[9, 2, 600] = np.nan
    expected = getattr(np, op)(x.astype(np.float64), axis)
    assert_close(getattr(cpu.ops, op)(cpu.factory.from_numpy(x), axis), expected)
    turned = cpu.ops.permute(cpu.factory.from_numpy(x.T), (2, 1, 0))
    assert_close(getattr(cpu.ops, op)(turned, axis), expected)


def test_the_first_true_is_found_wherever_it_lies(cpu):
    flags = np.tri(151, 150, dtype=bool)[:, ::-1] & (np.arange(151) > 0)[:, None]
    x = cpu.factory.from_numpy(flags)
    np.testing.assert_array_equal(cpu.ops.argmax(x), flags.argmax(1))
    np.testing.assert_array_equal(cpu.ops.max(x, 1), flags.max(1))


@pytest.mark.parametrize("columns", [64, 67, 1027])
def test_one_odd_flag_decides_its_own_column_alone(cpu, columns):
    random = np.random.default_rng(columns)
    rare = random.random((2, 19, columns + 1)) < 0.03
    any_true_byte = random.integers(1, 256, rare.shape, np.uint8)
    for op, flags in ("any", rare), ("max", rare), ("all", ~rare), ("min", ~rare):
        x = cpu.factory.from_dlpack((flags * any_true_byte).view(bool))[..., 1:]
        result = getattr(cpu.ops, op)(x, 1).to_numpy()
        np.testing.assert_array_equal(result.view(np.uint8), getattr(np, op)(flags[..., 1:], 1))


def test_threads_that_run_at_once_do_not_share_small_scratch(cpu):
    def repeat(k):
        x = np.random.default_rng(0).standard_normal((600, 600), np.float32)
        tensor = cpu.factory.from_numpy(x)  # Its mask is small, but it lets go of the GIL.
        return all(np.array_equal(cpu.ops.tril(tensor, k), np.tril(x, k)) for _ in range(30))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(repeat, [-200, 0, 200]))


def test_transposes_are_right_past_one_block(cpu):
    a, b = normal((3, 150, 77)), normal((77, 150))
    x, y = cpu.ops.transpose(cpu.factory.from_numpy(a)), cpu.factory.from_numpy(b)
    np.testing.assert_array_equal(x + y, a.swapaxes(1, 2) + b)
    np.testing.assert_array_equal(x - x[::-1], (a - a[::-1]).swapaxes(1, 2))
    np.testing.assert_array_equal(x * x + y[0], (a * a).swapaxes(1, 2) + b[0])
    assert cpu.ops.transpose(x * x).is_contiguous
    np.testing.assert_array_equal(x.to_dtype("int8"), a.swapaxes(1, 2).astype(np.int8))


@pytest.mark.parametrize("width", [1024, 1031])
def test_outputs_too_large_for_the_cache_are_right(cpu, width):
    a = normal((4100, width))
    x = cpu.factory.from_numpy(a)
    np.testing.assert_array_equal(x + x[0], a + a[0])
    np.testing.assert_array_equal(x.to_dtype("int64"), a.astype(np.int64))
    np.testing.assert_array_equal(cpu.ops.concat([x[:1], x]), np.concatenate([a[:1], a]))
    assert (cpu.factory.full(4 * a.size + 1, 7, "uint8").to_numpy() == 7).all()


def test_results_have_the_same_bits_on_any_number_of_threads():
    x, w, q = normal((70, 512)), normal((300, 512)), normal((2, 4, 300, 32))

    async def results(threads):
        async with Backend(CpuEngine(threads)) as backend:
            ops, (tx, tw, tq) = backend.ops, map(backend.factory.from_numpy, (x, w, q))
            packed = backend.weights.put("w", w, quantize="q4_0")
            outputs = (
                ops.linear(tx, tw),
                ops.linear(tx, packed),
                ops.attention(tq, tq, tq),
                ops.sum(tw),
            )
            return [output.to_numpy().tobytes() for output in outputs]

    assert anyio.run(results, 1) == anyio.run(results, 2) == anyio.run(results, 7)


@pytest.mark.parametrize("page_size", [5, 16])
def test_threads_that_share_a_long_context_give_the_same_bits(page_size):
    length, bias = 1500, normal((6, 300))
    q, k, v = (normal((length, heads, 20)) for heads in (6, 3, 3))
    at = np.arange(length)
    asked = [length - 1, 700, 0], [0, 0, -1]

    async def results(threads):
        async with Backend(CpuEngine(threads)) as backend:
            ops, make = backend.ops, backend.factory.from_numpy
            pages = -(-length // page_size)
            cache = backend.factory.kv_cache(pages, page_size, 3, 20)
            table = make([range(pages)] * 3)
            ops.write_kv(cache, make(k), make(v), table, make(0 * at), make(at))
            whole = ops.paged_attention(
                make(q), cache, table, make(0 * at), make(at), None, make(bias)
            )
            positions, sequences = map(make, asked)
            few = ops.paged_attention(
                make(q[asked[0]]), cache, table, sequences, positions, None, make(bias)
            )
            np.testing.assert_array_equal(few[:2], whole.to_numpy()[asked[0][:2]])
            assert not few[2].to_numpy().any()
            plain = ops.attention(*(make(x.swapaxes(0, 1)[None]) for x in (q[-1:], k, v)))
            return few.to_numpy(), plain.to_numpy()

    alone = anyio.run(results, 1)
    scores = k[:, 0].astype(float) @ q[-1, 0] / 20**0.5 + bias[0, np.minimum(at[::-1], 299)]
    assert_close(alone[0][0, 0], np.exp(scores) @ v[:, 0] / np.exp(scores).sum())
    for threads in 2, 7:
        np.testing.assert_equal(anyio.run(results, threads), alone)


def test_log_keeps_its_relative_accuracy_down_to_the_subnormals(cpu):
    x = np.concatenate([np.geomspace(1e-45, 3e38, 20000), np.linspace(0.5, 2, 20000)], dtype="f4")
    assert_close(cpu.ops.log(cpu.factory.from_numpy(x)), np.log(x, dtype="f8"), rtol=4e-7, atol=0)


def test_a_graph_shares_a_rounding_only_while_it_is_valid(cpu):
    ops = cpu.ops
    a, b = (cpu.weights.put(name, normal((64, 64)), quantize=name) for name in ("q8_0", "q4_0"))

    def layers(x):
        results = [ops.linear(x, a), ops.linear(x, b), ops.linear(x, b, precise=True)]
        for scale in range(2, 8):  # Each input takes the memory of the last.
            y = x * scale
            results.append(ops.linear(y, a))
            results += [ops.exp(cpu.factory.zeros(size)) for size in (64, 128, 256, 336, 640)]
            results.append(ops.linear(y, b, results[0][0]).to_dtype("float16"))
            del y
        return results

    for rows in 1, 9:
        x = cpu.factory.from_numpy(normal((rows, 64)))
        graph = anyio.run(cpu.capture, layers, x)
        for replayed, eager in zip(graph(x), layers(x), strict=True):
            np.testing.assert_array_equal(replayed, eager)


def test_batched_decoding_can_be_cancelled_and_shared_between_sequences():
    q, keys = dense((64, 8, 1, 128), DataType.FLOAT32), dense((64, 1, 16384, 128), DataType.FLOAT32)
    plan = lower(PUBLIC["attention"].check(q, keys, keys, None, False, None, None), threads=2)
    assert len(plan.stages[-1][0].chunks) == 64


def test_threads_never_pass_the_quota():
    quota = treadle.registry.create("cpu").status().backend_specific["threads"]
    crowded = treadle.registry.create("cpu", threads=4 * quota)
    assert crowded.status().backend_specific["threads"] == quota
    assert crowded.capabilities().extra["threads"] == quota


def test_an_op_with_no_kernel_is_composed_from_others(cpu, monkeypatch):
    monkeypatch.delitem(LOWERINGS, "softmax")
    shares = [1 / (1 + math.e), 1 / (1 + math.exp(-1))]
    assert_close(cpu.ops.softmax(cpu.factory.from_numpy([0.0, 1.0])), shares)


def test_a_huge_angle_does_not_change_its_neighbours_sines(cpu):
    x = normal(4096) * 1000
    mixed = np.where(np.arange(x.size) % 4, x, np.float32(1e30))
    alone, beside = (cpu.ops.sin(cpu.factory.from_numpy(each)).to_numpy() for each in (x, mixed))
    np.testing.assert_array_equal(beside[x == mixed], alone[x == mixed])


def test_sines_are_accurate_at_the_floats_nearest_to_their_zeros(cpu):
    # The last two are huge, and yet lie within 1e-8 of a multiple of pi / 2.
    x = np.float32([*np.arange(1, 100_000) * np.pi / 2, 16367173 * 2.0**72, 16367173 * 2.0**73])
    for op, exact in (cpu.ops.sin, np.sin), (cpu.ops.cos, np.cos):
        assert_close(op(cpu.factory.from_numpy(x)), exact(x.astype(float)), rtol=2**-23, atol=0)


def test_fused_functions_of_mixed_dtypes_give_the_same_bits_as_eager(cpu):
    def chain(x, half, small, wide):
        whole = (~small << 1) // (wide % 7) + small**3
        wave = cpu.ops.sin(x * 1e4) * half + cpu.ops.log1p(abs(half)) % 0.3
        return cpu.ops.where((whole > 0) ^ cpu.ops.signbit(x), wave, whole.to_dtype("float16"))

    make = partial(cpu.factory.normal, 1001, 0, 40)
    dtypes = "float32", "bfloat16", "int8", "uint8"
    inputs = [make(seed).to_dtype(dtype) for seed, dtype in enumerate(dtypes)]
    assert cpu.compile(chain)(*inputs).to_numpy().tobytes() == chain(*inputs).to_numpy().tobytes()


def test_a_precise_product_of_small_whole_numbers_is_exact(cpu):
    random = np.random.default_rng(0)
    codes, x = random.integers(-127, 128, (20, 100)), random.integers(-100, 101, (7, 100))
    codes[:, 0] = 127  # Each row's scale is then 1.
    weight = cpu.weights.put("whole", codes.astype(np.float32), quantize="int8")
    result = cpu.ops.linear(cpu.factory.from_numpy(x, "float32"), weight, precise=True)
    np.testing.assert_array_equal(result.to_numpy(), x @ codes.T)
