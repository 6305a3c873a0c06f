"""Device memory goes back as it is dropped, whatever interrupts that."""

import signal
import sys

import pytest

from treadle.cuda import CudaBackend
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
