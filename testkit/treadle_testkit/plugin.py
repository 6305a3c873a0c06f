"""Treadle's pytest fixtures. They are plain ones, so they suit tests on any event loop, or none.

pytest loads this in every project where Treadle is installed, so imports wait for their first use,
and the hooks act only on names that start with `treadle_`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from treadle_interfaces import ComputeBackend
    from treadle_testkit.backend import MockBackend, StandIn


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "treadle_gpu: needs the real CUDA backend; skipped, with the reason, where it cannot run",
        "mock_options(**options): arguments for the MockBackend of mock_backend and mock_cuda",
    ):
        config.addinivalue_line("markers", line)


@cache
def _why_no_gpu() -> str | None:
    from treadle import registry

    return registry.examine("cuda").reason


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("treadle_gpu") and _why_no_gpu():
        pytest.skip(str(_why_no_gpu()))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "treadle_backend_name" in metafunc.fixturenames:
        from treadle import registry

        metafunc.parametrize("treadle_backend_name", dict.fromkeys(["mock", *registry.names()]))


def _mock_options(request: pytest.FixtureRequest) -> dict[str, Any]:
    nearest_last = reversed(list(request.node.iter_markers("mock_options")))
    return {name: value for marker in nearest_last for name, value in marker.kwargs.items()}


@pytest.fixture
def mock_backend(request: pytest.FixtureRequest) -> Iterator[MockBackend]:
    """An initialized mock GPU, with an empty call log."""
    from treadle_testkit.backend import MockBackend
    from treadle_testkit.helpers import initialized

    backend = MockBackend(**_mock_options(request))
    with initialized(backend):
        backend.calls.clear()
        yield backend
        backend.script.clear()


@pytest.fixture
def each_backend(treadle_backend_name: str) -> Iterator[ComputeBackend]:
    """The mock and then every installed backend, initialized. Any that cannot run is skipped."""
    from treadle import BackendUnavailableError, registry
    from treadle_testkit.backend import MockBackend
    from treadle_testkit.helpers import initialized

    name = treadle_backend_name
    try:
        backend = MockBackend() if name == "mock" else registry.create(name)
        backend.capabilities()
    except BackendUnavailableError as error:
        pytest.skip(str(error))
    with initialized(backend):
        yield backend


@pytest.fixture
def isolated_registry() -> Iterator[None]:
    """Whatever the test registers is forgotten afterwards."""
    from treadle import registry

    with registry.isolated():
        yield


@pytest.fixture
def mock_cuda(request: pytest.FixtureRequest) -> Iterator[StandIn]:
    """While the test runs, an application that asks the registry for "cuda" gets a mock."""
    from treadle import registry
    from treadle_testkit.backend import StandIn
    from treadle_testkit.helpers import wait_for

    stand_in = StandIn("cuda", **_mock_options(request))
    with registry.isolated():  # Not the fixture, whose name a project may have taken.
        registry.register("cuda", stand_in, replace=True)
        yield stand_in
    stand_in.script.clear()
    for backend in stand_in.backends:
        wait_for(backend.shutdown)


@pytest.fixture
def leak_check(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fail a test that leaves tensors or graphs alive on any of this plugin's backends."""
    from treadle_testkit.helpers import no_leaks

    used = {"mock_backend", "each_backend", "mock_cuda"} & set(request.fixturenames)
    if not used:
        pytest.fail("leak_check needs mock_backend, each_backend or mock_cuda in the same test")
    fixtures = {name: request.getfixturevalue(name) for name in sorted(used)}
    stand_in = fixtures.pop("mock_cuda", None)
    with ExitStack() as checks:
        for backend in fixtures.values():
            checks.enter_context(no_leaks(backend))
        yield
        for backend in stand_in.backends if stand_in else ():
            checks.enter_context(no_leaks(backend, baseline=0))
