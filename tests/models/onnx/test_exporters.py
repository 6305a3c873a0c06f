"""Habits of PyTorch's exporters, checked against ONNX Runtime."""

import numpy as np
import pytest

from models.onnx.small_models import build, check, normal, save
from treadle.models import ModelError, OnnxModel

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("scale", [0.6, 0.7, 1.1, 1.2, 1.3, 2.1])
@pytest.mark.parametrize(
    "how",
    [
        "",
        '<nearest_mode="round_prefer_ceil">',
        '<coordinate_transformation_mode="asymmetric", nearest_mode="floor">',
    ],
)
async def test_a_scale_that_float32_rounds_picks_the_same_pixel(mock_backend, tmp_path, scale, how):
    text = f"g(float[40] x) => (float[?] y) {{ y = Resize{how}(x, , scales) }}"
    await check(mock_backend, save(build(text, scales=[scale]), tmp_path), {"x": normal(40)})


@pytest.mark.parametrize("op", ["IsInf", "IsInf<detect_negative=0>", "IsNaN"])
async def test_a_float64_that_is_only_tested_runs(mock_backend, tmp_path, op):
    text = f"g(float[4] x) => (bool[4] y) {{ wide = Cast<to=11>(x)  y = {op}(wide) }}"
    x = np.float32([3e38, np.inf, -np.inf, np.nan])
    await check(mock_backend, save(build(text, 14), tmp_path), {"x": x})


@pytest.mark.parametrize(
    ("output", "reader"), [("double[4] wide", ""), ("float[4] z", "z = Cast<to=1>(wide)")]
)
async def test_a_float64_with_another_use_is_refused(mock_backend, tmp_path, output, reader):
    text = f"""g(float[4] x) => (bool[4] y, {output}) {{
        wide = Cast<to=11>(x)  y = IsInf(wide)  {reader} }}"""
    with pytest.raises(ModelError, match="the type float64"):
        async with OnnxModel(mock_backend, save(build(text), tmp_path)):
            pass
