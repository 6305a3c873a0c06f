import pytest

from treadle_testkit import MockBackend
from treadle_testkit.helpers import initialized


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def host_backend():
    """The shared core on host memory, with nothing to compile."""
    backend = MockBackend("cpu")
    with initialized(backend):
        yield backend
