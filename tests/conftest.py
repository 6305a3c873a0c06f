import signal
import zlib

import pytest

from treadle_testkit import MockBackend
from treadle_testkit.conformance.functions import FunctionRecord
from treadle_testkit.helpers import initialized

ALIKE_IN_EVERY_DTYPE = {
    *("take", "take_along_axis", "scatter", "tile", "repeat", "pad", "tril", "triu"),
    *("any", "all", "prod", "argmin", "cumulative_sum"),
}
"""Ops whose kernels differ little between dtypes. They take turns as elementwise functions do."""


def pytest_configure():
    # A shell's background job starts with Ctrl-C ignored, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--every-dtype",
        action="store_true",
        help="test every op in every dtype on the CPU and CUDA too",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Each elementwise function is a kernel to compile for each dtype, which takes minutes in all.

    So the CPU and CUDA run each in its usual dtype, and in the exhaustive tier in a third of
    the others. The mock runs the same expressions in every dtype. Other ops leave all their
    other dtypes to the exhaustive tier.
    """
    if config.getoption("--every-dtype"):
        return
    left_out = set()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        record, dtype = params.get("record"), params.get("dtype")
        compiles = item.cls is not None and item.cls.__name__.startswith(("TestCpu", "TestCuda"))
        if not (compiles and record and dtype):
            continue
        is_function, is_usual = isinstance(record, FunctionRecord), dtype is record.usual_dtype
        if not (is_function or record.name in ALIKE_IN_EVERY_DTYPE):
            if not is_usual:
                item.add_marker(pytest.mark.exhaustive)
            continue
        at_edges = "edges" in item.name or not is_function  # Other ops have only the one test.
        has_its_turn = (zlib.crc32(record.name.encode()) + record.dtypes.index(dtype)) % 3 == 0
        if not (is_usual or (at_edges and has_its_turn)):
            left_out.add(item)
        elif not (is_usual and at_edges):
            item.add_marker(pytest.mark.exhaustive)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def host_backend():
    """The shared core on host memory, with nothing to compile."""
    backend = MockBackend("cpu")
    with initialized(backend):
        yield backend
