from contextlib import ExitStack

import pytest

import treadle
from treadle_testkit import MockBackend
from treadle_testkit.helpers import initialized


@pytest.fixture
async def cpu():
    async with treadle.registry.create("cpu", memory_limit="64MiB") as backend:
        yield backend


@pytest.fixture
def gpu():
    """Makes initialized mocks. Each holds a weight that bears its own name."""
    with ExitStack() as stack:

        def make(name, **options):
            backend = MockBackend(name=name, **options)
            stack.enter_context(initialized(backend))
            stack.callback(backend.script.clear)
            backend.weights.put(name, [1.0])
            return backend

        yield make
