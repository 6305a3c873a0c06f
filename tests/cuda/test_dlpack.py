import numpy as np
import pytest

from treadle.cuda import CudaBackend

pytestmark = pytest.mark.anyio


@pytest.fixture
async def other(gpu):
    async with CudaBackend() as backend:
        yield backend


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
async def test_a_consumer_sees_work_that_was_still_queued(backend, other, dtype):
    values = np.arange(12).reshape(3, 4) % 2
    x = backend.factory.from_numpy(values).to_dtype(dtype)[::-1, 1:]
    shared = other.factory.from_dlpack(x)
    assert (shared.address, shared.dtype) == (x.address, dtype)
    assert shared.tolist() == values[::-1, 1:].tolist()


async def test_exported_memory_is_not_reused_under_its_consumer(backend, other):
    doubled = other.factory.from_dlpack(backend.factory.full(64, 3)) * 2
    assert backend.factory.full(64, 5).tolist() == [5] * 64
    assert doubled.tolist() == [6] * 64


async def test_an_export_outlives_shutdown(backend, other):
    shared = other.factory.from_dlpack(backend.factory.full(4, 3))
    await backend.shutdown()
    assert shared.tolist() == [3] * 4


async def test_a_weight_is_shared_read_only(backend, other):
    weight = backend.weights.put("w", [1.0, 2.0])
    assert other.factory.from_dlpack(weight).buffer.readonly
    with pytest.raises(BufferError, match="read-only"):
        weight.__dlpack__()
    assert weight.__dlpack__(copy=True) is not None


async def test_numpy_gets_a_copy_only_by_asking_for_the_cpu(backend):
    x = backend.factory.from_numpy([1.0, 2.0])
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 2]
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(x, device="cpu", copy=False)
