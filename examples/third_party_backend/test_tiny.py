from functools import partial

import pytest

import treadle
from treadle_testkit.conformance import BackendConformance


class TestTiny(BackendConformance):
    @pytest.fixture
    def backend_factory(self):
        return partial(treadle.registry.create, "tiny")
