"""Kernels read whole registers, but never past a tensor. Here an overrun would kill the process."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from treadle.quant import quantize

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


def fenced(array, at_end):
    """A copy that touches an unreadable page."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in 0, mmap.PAGESIZE + size:
        page = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def every_op(backend, tensor, width):
    ops, random = backend.ops, np.random.default_rng(width)

    def floats(*shape):
        return tensor(random.standard_normal(shape).astype(np.float32))

    x, row, heads, batch = (
        floats(19, width),
        floats(width),
        floats(3, 2, width),
        floats(1, 2, 19, width),
    )
    ids, mask = tensor(np.int64([0, 18, 2])), tensor(random.random((19, 19)) < 0.8)
    yield from (x + row, ops.exp(ops.transpose(x)), x[:, ::-1] * x[:, :1], ops.stack([x, x], 2))
    yield from (ops.softmax(x), ops.layer_norm(x, row, row), ops.add_rms_norm(x, x, row)[0])
    yield from (op(x, axis) for op in (ops.sum, ops.max, ops.argmax) for axis in (0, 1))
    along_axes = ops.min, ops.prod, ops.var, ops.log_softmax, ops.cumulative_sum, ops.sort
    yield from (op(x, axis) for op in (*along_axes, ops.argsort) for axis in (0, 1))
    yield from (ops.all(mask), ops.take(x, ids, 0), ops.scatter(x[:, 0], 0, ids, x[-3:, -1]))
    yield ops.any(tensor(random.random((19, width)) < 0.05), 0)
    yield from (ops.linear(x, x), ops.linear(row, x), x @ floats(width, 21), ops.embedding(x, ids))
    yield from (
        ops.rope(heads, ids),
        ops.rope(heads, ids, interleaved=True, frequencies=floats(width // 2)),
    )
    yield from (ops.top_k(x, 2)[1], ops.sample(x, 0, 0, top_k=2, top_p=0.9))
    yield from (
        ops.attention(batch, batch, batch, mask),
        ops.attention(batch[:, :, :1], batch, batch),
    )
    cache, places = (
        backend.factory.kv_cache(4, 5, 2, width),
        (tensor(np.arange(4)[None]), ids * 0, ids),
    )
    ops.write_kv(cache, heads, heads, *places)
    yield ops.paged_attention(heads, cache, *places)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("width", [2, 18, 70])
def test_no_op_reads_outside_its_inputs(cpu, width, at_end):
    guarded = every_op(cpu, lambda array: cpu.factory.from_dlpack(fenced(array, at_end)), width)
    for result, expected in zip(guarded, every_op(cpu, cpu.factory.from_numpy, width), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_long_products_read_only_their_operands(cpu, dtype, at_end):
    x = np.random.default_rng(0).standard_normal((259, 531)).astype(dtype)
    guarded, plain = cpu.factory.from_dlpack(fenced(x, at_end)), cpu.factory.from_numpy(x)
    for rows in 1, 3, 7, 259:
        for part in np.s_[:rows], np.s_[-rows:]:
            results = (cpu.ops.linear(t[part], t, t[-1, -259:]) for t in (guarded, plain))
            np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("at_end", [False, True])
def test_repacking_reads_only_the_given_blocks(cpu, at_end):
    blocks = quantize(np.random.default_rng(0).standard_normal((5, 96), np.float32), "q4_0")
    weight = cpu.weights.put_quantized("w", fenced(blocks, at_end), "q4_0", (5, 96))
    assert weight.to_bytes() == blocks.tobytes()
