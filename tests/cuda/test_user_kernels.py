import ctypes

import numpy as np
import pytest

from cuda import stand_in
from treadle_interfaces import (
    DeviceError,
    DTypeError,
    InvalidArgumentError,
    KernelError,
    LaunchConfig,
    ShapeError,
)

pytestmark = pytest.mark.anyio

SOURCE = """
extern "C" __global__ void scale(float* out, const float* x, float factor, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = factor * x[i];
}
"""
CONFIG = LaunchConfig.for_n_elements(300)


def scale(grid, block, arguments):
    *addresses, factor, n = arguments
    count = min(n, grid[0] * block[0])
    out, x = (np.frombuffer((ctypes.c_float * count).from_address(int(a)), "f") for a in addresses)
    out[:] = factor * x


@pytest.fixture
def kernels(backend, request):
    """The stand-in cannot run CUDA, so it is told what this source means."""
    if not stand_in.ON_HARDWARE:
        from cuda.stand_in.machine import Kernel

        meaning = Kernel("scale", ["i64", "i64", "f32", "i32"], scale)
        request.getfixturevalue("machine").sources[SOURCE] = meaning
    backend.kernels.load("scale", SOURCE)
    return backend.kernels


@pytest.fixture
def tripled_between_ops(backend, kernels):
    def fn(x):
        out = backend.factory.zeros(300)
        kernels.run("scale", CONFIG, out, x + 1, 3.0, 300)
        return out + 1

    return fn


async def test_a_kernel_runs_in_order_with_ops(backend, tripled_between_ops):
    x = backend.factory.from_numpy(np.arange(300.0))
    assert tripled_between_ops(x).tolist() == [3 * n + 4 for n in range(300)]


async def test_a_graph_replays_a_kernel_even_after_it_is_unloaded(backend, tripled_between_ops):
    graph = await backend.capture(tripled_between_ops, backend.factory.zeros(300))
    backend.kernels.unload("scale")
    assert graph(backend.factory.ones(300)).tolist() == [7] * 300
    with pytest.raises(InvalidArgumentError, match="'scale' is not among"):
        tripled_between_ops(backend.factory.ones(300))


async def test_a_kernel_may_have_more_than_the_default_shared_memory(backend, kernels):
    x = backend.factory.ones(4)
    kernels.run("scale", LaunchConfig((1, 1, 1), (4, 1, 1), 64 << 10), x, x, 2.0, np.int32(4))
    assert x.tolist() == [2] * 4


async def test_a_compile_error_carries_the_compilers_message(backend):
    with pytest.raises(KernelError, match=r"(?s)broken does not compile.*error.*undeclared_name"):
        backend.kernels.load("broken", 'extern "C" __global__ void broken() { undeclared_name; }')
    assert backend.status().is_ready


async def test_a_name_must_be_new_and_in_the_source(kernels):
    with pytest.raises(InvalidArgumentError, match="Unload it first"):
        kernels.load("scale", SOURCE)
    with pytest.raises(KernelError, match='no extern "C" function shift'):
        kernels.load("shift", SOURCE)


async def test_bad_launches_are_refused(backend, kernels):
    x = backend.factory.ones(8)
    for error, config, *args in [
        (InvalidArgumentError, LaunchConfig((1, 1, 1), (64, 32, 1)), x, x, 1.0, 8),
        (InvalidArgumentError, LaunchConfig((1, 70000, 1), (1, 1, 1)), x, x, 1.0, 8),
        (InvalidArgumentError, LaunchConfig((1, 1, 1), (1, 1, 1), 1 << 20), x, x, 1.0, 8),
        (InvalidArgumentError, CONFIG, x, x, 1.0, 2**31),
        (ShapeError, CONFIG, x, x[::2], 1.0, 4),
        (DeviceError, CONFIG, x, x.to_cpu(), 1.0, 8),
        (DTypeError, CONFIG, x, np.ones(8), 1.0, 8),
        (DTypeError, (1, 1), x, x, 1.0, 8),
    ]:
        with pytest.raises(error, match=r"^scale: "):
            kernels.run("scale", config, *args)
