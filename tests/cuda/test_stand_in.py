"""The stand-in refuses what a GPU would, or the other tests would prove little."""

import sys

import numpy as np
import pytest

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
