"""Each fused call gives what its parts give one by one, in fewer kernels."""

import numpy as np
import pytest

from cuda import stand_in
from treadle_interfaces import OutOfRangeError
from treadle_testkit import assert_close

pytestmark = pytest.mark.anyio

WIDTH, INNER, HEADS, DIM = 96, 160, 2, 32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def matrix(backend, name, qtype, *shape):
    return backend.weights.put(name, normal(*shape, seed=ord(name)) / 8, qtype)


@pytest.fixture
def replay(backend, request):
    """Checks a function's graph against its eager calls, and on the stand-in its kernels."""

    async def check(fn, *arguments, kernels):
        launched = [] if stand_in.ON_HARDWARE else request.getfixturevalue("machine").launched
        launched.clear()
        graph = await backend.capture(fn, *arguments)
        assert stand_in.ON_HARDWARE or launched == kernels.split()
        for got, expected in zip(graph(*arguments), fn(*arguments), strict=True):
            assert_close(got, expected.to_numpy())

    return check


@pytest.mark.parametrize(
    ("qtype", "rows", "dtype"),
    [("q4_0", 1, "bfloat16"), ("int8", 3, "float32"), (None, 1, "float16")],
)
async def test_a_gated_mlp_with_its_norm_and_residual_is_three_kernels(
    backend, replay, qtype, rows, dtype
):
    ops, make = backend.ops, backend.factory.from_numpy
    gate, up = (matrix(backend, name, qtype, INNER, WIDTH) for name in "gu")
    down, gain, bias = matrix(backend, "d", qtype, WIDTH, INNER), normal(WIDTH), normal(INNER)
    gain, bias = make(gain), make(bias)

    def block(x, residual):
        x = x + residual
        h = ops.rms_norm(x, gain)
        return (
            x * 0.5 + ops.linear(ops.silu(ops.linear(h, gate, bias)) * ops.linear(h, up), down),
        )

    x, residual = (make(normal(rows, WIDTH, seed=seed), dtype) for seed in (1, 2))
    await replay(block, x, residual, kernels="norm_rows gemv_epilogue gemv_epilogue")


@pytest.mark.parametrize(("width", "rounding"), [(64, ""), (45, "round_activations")])
async def test_siblings_of_any_formats_are_one_kernel(backend, replay, width, rounding):
    ops, make = backend.ops, backend.factory.from_numpy
    formats = ("a", "int8", 70), ("b", None, 9), ("c", "q4_0" if width == 64 else "int8", 33)
    weights = [matrix(backend, name, qtype, outputs, width) for name, qtype, outputs in formats]
    gain, bias = make(normal(width)), make(normal(width, seed=1))

    def project(x, residual):
        h = ops.layer_norm(x + residual, gain, bias)
        return [h, *(ops.linear(h, weight) for weight in weights)]

    x, residual = make(normal(1, 1, width)), make(normal(1, 1, width, seed=1) + 100)
    await replay(project, x, residual, kernels=f"norm_rows {rounding} gemv")


async def test_an_epilogue_takes_broadcast_operands_and_gives_any_dtype(backend, replay):
    ops, weight = backend.ops, matrix(backend, "w", "q8_0", 37, 64)

    def compare(x, limits):
        y = ops.linear(x[:, :, ::2], weight)
        return (y * y > limits,)

    x, limits = map(backend.factory.from_numpy, (normal(2, 2, 128), np.abs(normal(2, 1, 37))))
    # The limits repeat along an axis that the rows merge, so they are copied first.
    await replay(compare, x, limits, kernels="map_elements round_activations gemv_epilogue")


async def test_a_result_is_rounded_in_the_shape_in_which_it_is_read(backend, replay):
    ops = backend.ops
    first, second = matrix(backend, "a", "q8_0", 64, 32), matrix(backend, "b", "q8_0", 5, 32)

    def chain(x):
        return (ops.linear(ops.relu(ops.linear(x, first)).reshape((4, 32)), second),)

    x = backend.factory.from_numpy(normal(2, 32))
    await replay(chain, x, kernels="round_activations gemv_epilogue gemv")


def attention_layer(backend, **rope):
    ops, make = backend.ops, backend.factory.from_numpy
    cache, table = backend.factory.kv_cache(8, 16, 1, DIM), make([[3, 1, 0, 2, 4, 5, 6, 7]])
    out, earlier = matrix(backend, "o", "q4_0", 40, HEADS * DIM), make(normal(70, 1, DIM))
    ops.write_kv(cache, earlier, earlier, table, make([0] * 70), make(np.arange(70)))

    def attend(q, k, v, sequences, positions):
        q, k = (ops.rope(each, positions, **rope) for each in (q, k))
        ops.write_kv(cache, k, v, table, sequences, positions)
        heads = ops.paged_attention(q, cache, table, sequences, positions)
        return (ops.linear(heads.reshape((len(q), -1)), out),)

    shapes = enumerate((HEADS, 1, 1))
    return attend, [make(normal(3, heads, DIM, seed=seed)) for seed, heads in shapes]


@pytest.mark.parametrize(
    ("rope", "copies"), [({}, 0), ({"interleaved": True, "rotary_dim": 12}, 2)]
)
async def test_an_attention_layer_is_four_kernels(backend, replay, rope, copies):
    attend, qkv = attention_layer(backend, **rope)
    places = map(backend.factory.from_numpy, ([0, 0, -1], [70, 71, 0]))
    kernels = "map_elements " * copies + "rotate_and_scatter paged_flash_attention merge_parts gemv"
    await replay(attend, *qkv, *places, kernels=kernels)


async def test_a_bad_index_in_a_fused_call_names_its_own_op(backend):
    attend, qkv = attention_layer(backend)
    places = [backend.factory.from_numpy(each) for each in ([0, 0, 0], [70, 71, 128])]
    graph = await backend.capture(attend, *qkv, *places)
    with pytest.raises(OutOfRangeError, match=r"^write_kv: position 128 "):
        graph(*qkv, *places)
