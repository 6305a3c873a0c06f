"""These tests run on the stand-in, or with TREADLE_TEST_GPU=1 on a real GPU."""

import contextlib
import importlib.util

import pytest

from cuda import stand_in
from cuda.stand_in.assembler import Assembler
from treadle.cuda import CudaBackend, selfcheck, transfers

if importlib.util.find_spec("triton") is None:  # It has wheels for Linux only.
    collect_ignore_glob = ["*"]
elif stand_in.ON_HARDWARE:  # These import the stand-in, which turns Triton into an interpreter.
    collect_ignore = [
        "test_assembler.py",
        "test_benchmark.py",
        "test_device.py",
        "test_machine_code.py",
        "test_stand_in.py",
        "test_steps.py",
    ]
else:
    import cuda.stand_in.interpreter  # noqa: F401


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def assembler():
    with contextlib.closing(Assembler()) as assembler:
        yield assembler


@pytest.fixture
def install(monkeypatch):
    """Makes a stand-in machine to order, for tests that look inside it."""
    if stand_in.ON_HARDWARE:
        pytest.skip("needs the stand-in")
    return lambda **options: stand_in.install(monkeypatch, **options)


@pytest.fixture
def machine(install):
    return install()


@pytest.fixture
def quick_start(monkeypatch):
    """On the stand-in, the self-check and filling the pinned buffers outlast most tests."""
    monkeypatch.setattr(transfers, "CHUNK", 256 << 10)
    monkeypatch.setattr(selfcheck, "run", lambda engine: None)


@pytest.fixture
def gpu(request):
    """A GPU of either kind."""
    if not stand_in.ON_HARDWARE:
        request.getfixturevalue("machine")
        request.getfixturevalue("quick_start")


@pytest.fixture
async def backend(gpu):
    async with CudaBackend() as backend:
        yield backend
