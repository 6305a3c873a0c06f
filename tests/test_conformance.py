from functools import partial

import numpy as np
import pytest
import treadle_tiny

import treadle
from treadle import QuantType
from treadle_testkit import MockBackend
from treadle_testkit.conformance import BackendConformance
from treadle_testkit.conformance.quantized import QuantizedTests
from treadle_testkit.helpers import initialized

COMMON_FORMATS = tuple(map(QuantType.parse, ("q8_0", "q4_0", "q5_0", "q4_k", "q6_k", "q1_0")))


@pytest.mark.parametrize("make", [partial(treadle.registry.create, "cpu"), MockBackend])
def test_a_hidden_value_may_be_nan(make):
    with initialized(backend := make()):
        tensor = backend.factory.from_numpy
        q, v = tensor([[[[0.0]]]]), tensor([[[[np.nan], [3]]]])
        k = backend.factory.zeros_like(v)
        assert backend.ops.attention(q, k, v, tensor([False, True])).item() == 3
        assert backend.ops.attention(q, k, v, bias=tensor([-np.inf, 0])).item() == 3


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
