import pytest

from treadle_testkit import MockBackend
from treadle_testkit.conformance import BackendConformance


class TestMock(BackendConformance):
    @pytest.fixture
    def backend_factory(self):
        return MockBackend
