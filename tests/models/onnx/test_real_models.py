"""Published ONNX files, against ONNX Runtime."""

from collections import Counter

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from models.onnx.small_models import check, ops_in, reference
from treadle.cpu import CpuBackend
from treadle.models import OnnxModel, Tokenizer

pytestmark = [pytest.mark.anyio, pytest.mark.integration]

MINILM = "Xenova/all-MiniLM-L6-v2"
TEXT = "A treadle turns the steady rocking of a foot into the spin of a wheel. " * 6


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def sentences():
    """One short one, and a padded batch."""
    ids = np.array([101, *(await Tokenizer.load(MINILM)).encode(TEXT)])
    feeds = []
    for lengths in [17], [80, 9, 50]:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        words = ids[: max(lengths)] * mask
        feeds.append({"input_ids": words, "attention_mask": mask, "token_type_ids": 0 * mask})
    return feeds


async def test_minilm_runs_as_a_person_would_write_it(each_backend):
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    steps = Counter(ops_in(await check(each_backend, path, *await sentences())))
    assert [steps[op] for op in ("linear", "attention", "gelu", "layer_norm")] == [36, 6, 6, 13]
    assert steps.total() <= 90


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


async def test_quantized_minilm_is_as_near_as_its_own_rounding_allows():
    """A last bit that differs flips a code, and that grows from layer to layer.

    So two right answers differ, ONNX Runtime's own too, by less than either does from the floats.
    """
    floats, path = (hf_hub_download(MINILM, f"onnx/model{x}.onnx") for x in ("", "_quantized"))
    async with CpuBackend() as backend, OnnxModel(backend, path) as model:
        for inputs in await sentences():
            (got,) = (await model.run(inputs)).values()
            (expected,), (exact,) = (reference(each, inputs).values() for each in (path, floats))
            assert distance(got, expected) < distance(expected, exact)
            assert distance(got, exact) < 1.1 * distance(expected, exact)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"dtype": "bfloat16"}, 0.02), ({"quantize": "int8"}, 0.06)]
)
async def test_minilm_with_faster_products(options, tolerance):
    path = hf_hub_download(MINILM, "onnx/model.onnx")
    async with CpuBackend() as backend:
        await check(backend, path, *await sentences(), tolerance=tolerance, **options)


async def test_a_piper_voice_with_no_noise():
    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    scales = np.array([0, 1, 0], np.float32)
    feeds = [
        {"input": np.arange(n)[None] * 7 % 50 + 3, "input_lengths": np.array([n]), "scales": scales}
        for n in (21, 90)
    ]
    async with CpuBackend() as backend:
        await check(backend, path, *feeds, tolerance=5e-4)
