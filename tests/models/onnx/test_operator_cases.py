"""Each operator case that the installed `onnx` package generates passes, or is refused by name."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.runner import Runner

import treadle
from treadle.models import ModelError, OnnxModel
from treadle_testkit import MockBackend

pytestmark = pytest.mark.anyio

LEAST_PASSING = 1700


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def cases():
    """These are made in memory. The package's cases that download are of another kind."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its generators overflow and divide by zero on purpose.
        return collect_testcases()


def as_array(value):
    is_message = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_message else np.asarray(value)


def names_its_cause(error, case):
    if isinstance(error, ModelError):
        return bool(str(error).partition("needs what Treadle lacks: ")[2])
    return str(error).startswith(tuple(node.op_type for node in case.model.graph.node))


async def check(backend, path, case, runs):
    onnx.save(case.model, path)
    async with OnnxModel(backend, path, warm=False) as model:
        for inputs, outputs in case.data_sets * runs:
            got = await model.run(dict(zip(model.inputs, map(as_array, inputs), strict=True)))
            expected = list(map(as_array, outputs))
            Runner.assert_similar_outputs(expected, list(got.values()), case.rtol, case.atol)


@pytest.mark.parametrize(
    ("name", "runs"),  # A second run is a graph's, whose fused formulas each need a kernel.
    [
        pytest.param("mock", 2, marks=pytest.mark.integration),
        pytest.param("cpu", 1, marks=pytest.mark.integration),
        pytest.param("cpu", 2, marks=pytest.mark.exhaustive),
    ],
)
async def test_every_case_passes_or_is_refused_by_name(cases, tmp_path, name, runs):
    passed, wrong = 0, []
    async with MockBackend() if name == "mock" else treadle.registry.create(name) as backend:
        for case in cases:
            try:
                await check(backend, tmp_path / "case.onnx", case, runs)
                passed += 1
            except (ModelError, treadle.UnsupportedError) as error:
                if not names_its_cause(error, case):
                    wrong.append(f"{case.name}: {error}")
            except (AssertionError, treadle.TreadleError) as error:
                wrong.append(f"{case.name}: {' '.join(str(error).split()):.400}")
    print(f"{passed:,} of {len(cases):,} cases pass")
    assert not wrong, "\n".join(wrong)
    assert passed >= LEAST_PASSING
