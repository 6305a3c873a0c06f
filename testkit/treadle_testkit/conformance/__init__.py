"""The tests that every backend must pass. Subclass them, and supply one fixture:

class TestMyBackend(BackendConformance):
    @pytest.fixture
    def backend_factory(self):
        return MyBackend  # Takes options such as memory_limit; gives an uninitialized backend.
"""

import pytest

pytest.register_assert_rewrite(
    *(
        f"{__name__}.{name}"
        for name in (
            "attention",
            "axes",
            "claims",
            "elementwise",
            "extensions",
            "graphs",
            "lifecycle",
            "memory",
            "quantized",
            "tensors",
            "values",
        )
    )
)

from treadle_testkit.conformance.attention import AttentionTests  # noqa: E402
from treadle_testkit.conformance.axes import AxisTests  # noqa: E402
from treadle_testkit.conformance.claims import ClaimTests  # noqa: E402
from treadle_testkit.conformance.elementwise import ElementwiseTests  # noqa: E402
from treadle_testkit.conformance.extensions import ExtensionTests  # noqa: E402
from treadle_testkit.conformance.graphs import GraphTests  # noqa: E402
from treadle_testkit.conformance.lifecycle import LifecycleTests  # noqa: E402
from treadle_testkit.conformance.memory import MemoryTests  # noqa: E402
from treadle_testkit.conformance.quantized import QuantizedTests  # noqa: E402
from treadle_testkit.conformance.tensors import TensorTests  # noqa: E402
from treadle_testkit.conformance.values import ValueTests  # noqa: E402

__all__ = ["BackendConformance"]


class BackendConformance(
    AxisTests,
    ClaimTests,
    MemoryTests,
    GraphTests,
    QuantizedTests,
    ValueTests,
    ElementwiseTests,
    AttentionTests,
    ExtensionTests,
    TensorTests,
    LifecycleTests,
):
    """Whatever a backend claims must work, and whatever it does not claim must be refused."""
