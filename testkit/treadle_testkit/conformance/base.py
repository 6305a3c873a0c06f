"""The fixtures and settings that all parts of the suite share."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, TypeAlias

import anyio
import pytest

from treadle.registry import BackendFactory
from treadle_interfaces import BackendRequirements, ComputeBackend, QuantType
from treadle_testkit.helpers import initialized

LOOPS = ("asyncio", "trio") if find_spec("trio") else ("asyncio",)
PATIENCE = 60
"""Seconds after which a wait for an event counts as a hang."""

AsyncTest: TypeAlias = Callable[[Any, BackendFactory], Awaitable[None]]


class Suite:
    examples = 12
    """Random cases for each op and dtype. Lower it for a slow backend."""
    seed = 0
    quant_types: Sequence[QuantType] = tuple(QuantType)
    """The formats to test, of those that the backend claims."""

    @pytest.fixture
    def backend(self, backend_factory: BackendFactory) -> Iterator[ComputeBackend]:
        backend = backend_factory()
        with initialized(backend):
            yield backend

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "qtype" in metafunc.fixturenames:
            metafunc.parametrize("qtype", self.quant_types, ids=str)


def on_each_loop(test: AsyncTest) -> Callable[..., None]:
    """Run an async test with no plugin, so that a project's own choice of one does not matter."""

    @pytest.mark.parametrize("loop", LOOPS)
    def run(self: Suite, backend_factory: BackendFactory, loop: str) -> None:
        anyio.run(test, self, backend_factory, backend=loop)

    return run


def needs(backend: ComputeBackend, **requirements: Any) -> None:
    """Skip, with the reason, unless the backend claims all this."""
    if unmet := backend.capabilities().unmet(BackendRequirements(**requirements)):
        pytest.skip(f"{backend.name} {'; '.join(unmet)}")
