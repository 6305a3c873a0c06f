"""A published ONNX file, against ONNX Runtime."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from models.onnx.small_models import check

pytestmark = [pytest.mark.anyio, pytest.mark.integration]


async def test_minilm(backend):
    mask = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    ids = np.array([[101, 1037, 2235, 5217, 102], [101, 3329, 102, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
    await check(backend, hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs)
