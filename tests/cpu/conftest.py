import anyio
import pytest

import treadle


@pytest.fixture
def cpu():
    backend = treadle.registry.create("cpu")
    anyio.run(backend.initialize)
    yield backend
    anyio.run(backend.shutdown)
