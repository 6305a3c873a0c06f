from functools import partial

import pytest
import treadle_tiny

import treadle
from treadle import QuantType
from treadle_testkit import MockBackend
from treadle_testkit.conformance import BackendConformance
from treadle_testkit.conformance.quantized import QuantizedTests

COMMON_FORMATS = tuple(
    map(QuantType.parse, ("q8_0", "q4_0", "q5_0", "q4_k", "q6_k", "q1_0", "int8"))
)


class OnCpu:
    @pytest.fixture
    def backend_factory(self):
        return partial(treadle.registry.create, "cpu")


class TestCpu(OnCpu, BackendConformance):
    quant_types = COMMON_FORMATS


@pytest.mark.exhaustive
class TestCpuOnOtherFormats(OnCpu, QuantizedTests):
    quant_types = tuple(qtype for qtype in QuantType if qtype not in COMMON_FORMATS)


class TestMock(BackendConformance):
    examples = 40

    @pytest.fixture
    def backend_factory(self):
        return MockBackend


class TestMockWithFewCapabilities(BackendConformance):
    examples, quant_types = 3, (QuantType.Q8_0,)

    @pytest.fixture
    def backend_factory(self):
        few = {
            "supported_quant_types": ["q8_0"],
            "supports_graphs": False,
            "supports_paged_attention": False,
            "max_tensor_dims": 5,
            "max_batch_size": 64,
            "max_sequence_length": 1024,
        }
        return partial(MockBackend, "cpu", gpu="t4", capabilities=few)


class TestThirdPartyBackend(BackendConformance):
    """It declines every op that has a composition, so this tests those too."""

    quant_types = (QuantType.Q8_0,)

    @pytest.fixture
    def backend_factory(self):
        return treadle_tiny.create
