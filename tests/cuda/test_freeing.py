"""Memory goes back as it is dropped, whatever interrupts that, and kernels at shutdown."""

import signal
import sys

import pytest

from treadle.cuda import CudaBackend
from treadle.ops import elementwise
from treadle_interfaces import NotInitializedError
from treadle_testkit.helpers import initialized


@pytest.mark.parametrize("call", ["setDevice", "free"])
def test_an_interrupt_while_freeing_is_raised_and_the_memory_is_freed(machine, monkeypatch, call):
    runtime = sys.modules["cupy"].cuda.runtime
    original, armed = getattr(runtime, call), []

    def interrupted(argument):
        original(argument)
        if armed:
            signal.raise_signal(armed.pop())

    monkeypatch.setattr(runtime, call, interrupted)
    backend = CudaBackend()

    def remove_and_go_on():
        backend.weights.remove("w")
        backend.status()

    with initialized(backend):
        before = machine.used(0)
        backend.weights.put("w", [1.0, 2.0])
        armed.append(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            remove_and_go_on()
        assert (machine.used(0), backend.memory.info().used) == (before, 0)


@pytest.mark.anyio
async def test_shutdown_unloads_kernels_and_graphs_that_are_still_held(install):
    """A traceback or a cycle can hold a program, as this test does."""
    machine = install(capabilities=(90, 90))
    async with CudaBackend("cuda:1") as backend:
        x, operands, driver = backend.factory.ones(4), [], backend.engine.session.driver
        program = backend.dispatcher.prepare(elementwise.exp, [x], operands).program
        commands = program.run.commands([*operands, x])
        graph = driver.capture(commands)
        driver.replay(graph)
        assert machine.modules
        assert machine.graphs == 1
    assert (machine.modules, machine.graphs, machine.failure) == (0, 0, None)
    assert machine.unloaded_on == {1}
    with pytest.raises(NotInitializedError, match="shut down"):
        driver.launch(commands)
    with pytest.raises(NotInitializedError, match="shut down"):
        driver.replay(graph)
