"""The stand-in refuses what a GPU would, or the other tests would prove little."""

import sys

import numpy as np
import pytest

from cuda.stand_in import arithmetic
from cuda.stand_in.machine import CUDARuntimeError
from treadle_interfaces import DeviceLostError

pytestmark = pytest.mark.anyio


@pytest.fixture
def cuda(install):
    install(capabilities=(90, 90))
    return sys.modules["cupy"].cuda


def test_it_refuses_host_copies_and_waits_during_capture(cuda):
    runtime, stream = cuda.runtime, cuda.Stream(non_blocking=True)
    host, device = runtime.hostAlloc(8, runtime.hostAllocMapped), runtime.malloc(8)
    stream.begin_capture()
    with pytest.raises(CUDARuntimeError, match="being captured"):
        runtime.memcpyAsync(host, device, 8, runtime.memcpyDefault, stream.ptr)
    with pytest.raises(CUDARuntimeError, match="being captured"):
        stream.synchronize()


def test_it_refuses_the_wrong_current_device(cuda):
    stream = cuda.Stream(non_blocking=True)
    cuda.runtime.setDevice(1)
    with pytest.raises(CUDARuntimeError, match="not the current one"):
        stream.record(cuda.Event())


@pytest.fixture
def command(machine, backend):
    """A launch of `exp`, to be spoiled."""
    from treadle.ops import elementwise

    x, operands = backend.factory.ones(16), []
    program = backend.dispatcher.prepare(elementwise.exp, [x], operands).program
    (command,) = program.run.commands([*operands, x])
    return command


@pytest.mark.parametrize("spoil", [lambda args: args[:-1], lambda args: [np.int32(0), *args[1:]]])
async def test_it_checks_arguments_against_the_parameter_list(backend, command, spoil):
    with pytest.raises(AssertionError, match="map_elements takes"):
        backend.engine.session.driver.launch([command._replace(arguments=spoil(command.arguments))])


@pytest.mark.parametrize(("offset", "fault"), [(16, "not allocated"), (4, "promised alignment")])
async def test_an_overrun_or_a_broken_hint_kills_the_context(backend, command, offset, fault):
    command.arguments[0] += np.uint64(offset)
    backend.engine.session.driver.launch([command])
    with pytest.raises(DeviceLostError, match=fault):
        await backend.synchronize()


async def test_a_kernel_that_is_unloaded_before_it_runs_kills_the_context(backend, command):
    driver = backend.engine.session.driver
    driver.launch([command])
    driver.close()
    with pytest.raises(DeviceLostError, match="has been unloaded"):
        await backend.synchronize()


@pytest.mark.parametrize(
    ("product", "a", "b", "expected"),
    [
        (arithmetic.tf32_product, 1 + 2**-10 + 2**-11, 1, 1 + 2**-10),
        (arithmetic.tf32x3_product, 1 + 2**-10 + 2**-11, 1, 1 + 2**-10 + 2**-11),
        (arithmetic.tf32x3_product, 1 + 2**-12, 1 + 2**-12, 1 + 2**-11),
        (arithmetic.tf32x3_product, np.inf, 1, np.inf),
        (arithmetic.tf32x3_product, 1e30, -1e30, np.nan),
    ],
)
def test_it_multiplies_as_tensor_cores_do(product, a, b, expected):
    with np.errstate(all="ignore"):
        np.testing.assert_equal(product(np.float32([a]), np.float32([b])), np.float32(expected))


def test_it_divides_by_a_reciprocal_over_the_whole_range():
    x = np.float32([41, 2.0**127, 2.0**-140])
    assert arithmetic.quotient(x, x).tolist() == [1 - 2**-24, 1, 1]
