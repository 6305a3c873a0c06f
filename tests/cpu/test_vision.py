"""What the CPU promises of convolutions and their neighbours, beyond their values."""

import sys

import numpy as np
import pytest

import treadle
from cpu.test_bounds import fenced
from treadle_testkit import assert_close
from treadle_testkit.conformance.records import vision as reference

pytestmark = pytest.mark.anyio


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def with_channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def every_op(backend, x, tensor):
    ops, channels = backend.ops, x.shape[1]
    square, bias = tensor(normal(channels, channels, 3, 3)), tensor(normal(channels))
    yield ops.conv(x, square, bias, padding=1)
    yield ops.conv(x, square[:, :, 1:2, 1:2], bias)
    yield ops.conv(x, tensor(normal(channels, 1, 3, 3)), bias, groups=channels)
    yield ops.conv(x, tensor(normal(channels, 1, 3, 3)), bias, padding=1, groups=channels)
    yield ops.conv_transpose(x, square, bias, stride=2)
    yield from (pool(x, 3, 2, 1, ceil_mode=True) for pool in (ops.max_pool, ops.avg_pool))
    yield from (ops.resize(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "linear"))
    yield ops.group_norm(x, 2, bias, bias)


def test_bits_depend_on_neither_the_batch_nor_the_memory_order(cpu):
    def results(array):
        return every_op(cpu, cpu.factory.from_dlpack(array), cpu.factory.from_numpy)

    x = normal(3, 38, 17, 19)
    for whole, last, alone in zip(*map(results, (x, with_channels_last(x), x[1:2])), strict=True):
        np.testing.assert_array_equal(whole, last)
        np.testing.assert_array_equal(whole[1:2], alone)


@pytest.mark.parametrize("shape", [(2, 6, 37, 41), (2, 300, 5, 7), (3, 6, 1, 2)])
def test_group_norm_keeps_its_accuracy_beside_a_large_mean_in_either_order(cpu, shape):
    x = normal(*shape) + np.float32(1e6)
    x[1, 0, 0, 0] = 0  # Distances are measured from the first value, so make one an outlier.
    orders = x, with_channels_last(x)
    first, last = (cpu.ops.group_norm(cpu.factory.from_dlpack(each), 3) for each in orders)
    expected = reference.group_norm(x.astype(np.float64), 3)
    np.testing.assert_allclose(first, expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(first, last)


@pytest.mark.parametrize("size", [1e-30, 1e-19, 1e19, 1e30])
def test_group_norm_holds_where_float32_squares_would_not(cpu, size):
    x = normal(2, 6, 20, 21) * np.float32(size)
    for each in x, with_channels_last(x):
        result = cpu.ops.group_norm(cpu.factory.from_dlpack(each), 3, eps=0)
        expected = reference.group_norm(x.astype(np.float64), 3, eps=0)
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


def test_channels_stay_last_between_layers(cpu):
    x = cpu.factory.from_dlpack(with_channels_last(normal(2, 6, 5, 7)))
    assert {y.layout.strides[1] for y in every_op(cpu, x, cpu.factory.from_numpy)} == {1}


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_no_op_reads_outside_its_inputs(cpu, order, at_end):
    def guarded(array, order=None):
        copy = fenced(array if order is None else array.transpose(order), at_end)
        return cpu.factory.from_dlpack(copy if order is None else copy.transpose(np.argsort(order)))

    x, plain = normal(1, 18, 5, 7), cpu.factory.from_numpy
    results = every_op(cpu, guarded(x, order), guarded), every_op(cpu, plain(x), plain)
    for result, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(150, 200, 1), (48, 40, 4), (96, 128, 2), (600, 1, 1)]
)
def test_a_convolution_of_many_blocks_is_right(cpu, inputs, outputs, groups):
    x, weight = normal(2, inputs, 15, 14), normal(outputs * groups, inputs // groups, 3, 3) / 32
    result = cpu.ops.conv(*map(cpu.factory.from_numpy, (x, weight)), padding=1, groups=groups)
    assert_close(result, reference.conv(x, weight, padding=1, groups=groups), atol=1e-4)


def test_a_stored_weight_is_packed_once_and_its_copy_goes_with_it(cpu):
    x = cpu.factory.ones((1, 64, 3, 3))
    empty = cpu.memory.info().used
    weight = cpu.weights.put("w", normal(64, 64, 3, 3))
    for _ in range(2):
        cpu.ops.conv(x, weight)
        assert cpu.memory.info().used == empty + 2 * weight.nbytes
    del weight
    cpu.weights.remove("w")
    assert cpu.memory.info().used == empty


async def test_a_packed_copy_counts_against_the_memory_limit():
    array = normal(256, 256, 3, 3)
    async with treadle.registry.create("cpu", memory_limit=array.nbytes * 3 // 2) as backend:
        weight = backend.weights.put("w", array)
        with pytest.raises(treadle.OutOfMemoryError, match="conv"):
            backend.ops.conv(backend.factory.ones((1, 256, 3, 3)), weight)


def test_each_view_and_use_of_a_stored_weight_has_its_own_copy(cpu):
    array, x = normal(8, 4, 3, 3), normal(1, 4, 5, 5)
    weight, tensor = cpu.weights.put("w", array), cpu.factory.from_numpy(x)
    for part in np.s_[:4], np.s_[4:], np.s_[::2]:
        for op in "conv", "conv_transpose":
            expected = getattr(reference, op)(x, array[part])
            assert_close(getattr(cpu.ops, op)(tensor, weight[part]), expected, atol=1e-5)


async def test_a_shared_weight_is_never_stale(cpu):
    array, x = np.ones((1, 1, 1), np.float32), cpu.factory.ones((1, 1, 1))
    read_only = array.view()
    read_only.flags.writeable = False
    weight = cpu.factory.from_dlpack(read_only)
    graph = await cpu.capture(lambda x: cpu.ops.conv(x, weight), x)
    for value in 2, 3:
        array[...] = value
        assert graph(x).to_numpy().item() == cpu.ops.conv(x, weight).to_numpy().item() == value


async def test_a_graph_packs_no_stored_or_constant_weight(cpu):
    ops, stored = cpu.ops, cpu.weights.put("w", normal(4, 4, 3))

    def layers(x):
        return ops.conv(ops.conv(x, stored), cpu.factory.from_numpy(normal(4, 4, 3)) * 2)

    x = cpu.factory.from_numpy(normal(1, 4, 9))
    graph = await cpu.capture(layers, x)
    assert "pack" not in str(graph)
    np.testing.assert_array_equal(graph(x), layers(x))


def test_a_compiled_function_sees_a_replaced_weight(cpu):
    step = cpu.compile(lambda x: cpu.ops.conv(x, cpu.weights["w"]))
    for value in 2.0, 3.0:
        cpu.weights.put("w", np.float32([[[value]]]), replace=True)
        assert step(cpu.factory.ones((1, 1, 1))).to_numpy().item() == value


EPILOGUES = {
    "residual": lambda ops, y, x: ops.relu(y + ops.conv(x, x[:1, :, :1, :1])),
    "per channel": lambda ops, y, x: ops.silu(y * x[0, :, :1, :1]) + y,
    "channels first": lambda ops, y, x: y + x,
    "per column": lambda ops, y, x: y - x[0, 0, 0],
    "another dtype": lambda ops, y, x: y > 0,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("groups", [1, 2, 40])
@pytest.mark.parametrize("epilogue", EPILOGUES.values(), ids=list(EPILOGUES))
async def test_a_fused_epilogue_gives_the_eager_bits(cpu, epilogue, groups, dtype):
    weight = cpu.weights.put("w", normal(40, 40 // groups, 3, 3))

    def layer(x):
        return epilogue(cpu.ops, cpu.ops.conv(x, weight, padding=1, groups=groups), x)

    x = cpu.factory.from_numpy(normal(2, 40, 13, 11)).to_dtype(dtype)
    graph = await cpu.capture(layer, x)
    assert "conv(" in str(graph).splitlines()[-2]
    assert graph(x).to_numpy().tobytes() == layer(x).to_numpy().tobytes()
