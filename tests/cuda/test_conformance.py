import pytest

from cuda import stand_in
from treadle.cuda import CudaBackend
from treadle_interfaces import QuantType
from treadle_testkit.conformance import BackendConformance
from treadle_testkit.conformance.values import ValueTests


class TestCuda(BackendConformance):
    """A few cases of each op, and a format for each way of reading codes and factors."""

    examples = 3
    quant_types = tuple(
        map(QuantType.parse, ("INT8", "Q8_0", "Q1_0", "Q2_K", "Q4_K", "Q6_K", "MXFP4"))
    )

    @pytest.fixture
    def backend_factory(self, gpu):
        return CudaBackend


@pytest.mark.exhaustive
class TestCudaInFull(BackendConformance):
    @pytest.fixture
    def backend_factory(self, request):
        """The stand-in's second GPU is an Ampere, and no thread has it as its current device."""
        if stand_in.ON_HARDWARE:
            return CudaBackend
        request.getfixturevalue("install")(capabilities=(90, 80))
        request.getfixturevalue("quick_start")
        return lambda **options: CudaBackend(**{"device": "cuda:1"} | options)


@pytest.mark.exhaustive
class TestCudaCompiled(ValueTests):
    """The interpreter accepts code that the compiler refuses, so each dtype meets the compiler."""

    examples = 1

    @pytest.fixture
    def backend_factory(self, install, assembler, quick_start):
        install(assembler=assembler)
        return CudaBackend
