"""A Llama and a BERT with random weights, against the CPU backend."""

import numpy as np
import pytest

from treadle.cpu import CpuBackend
from treadle.cuda import CudaBackend
from treadle.models import Batch, Decoder, Encoder, LanguageModel, read_checkpoint
from treadle_testkit import write_checkpoint

pytestmark = pytest.mark.anyio

PROMPT = np.random.default_rng(1).integers(0, 100, 19).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), max_position_embeddings=64)


def logits(backend, decoder, cache_dtype):
    """A prompt that crosses a page, then a step of three tokens and a step of one."""
    make, sizes, start, results = backend.factory, decoder.sizes, 0, []
    page = 16, sizes.kv_heads, sizes.head_dim
    caches = [make.kv_cache(2, *page, cache_dtype) for _ in decoder.blocks]
    for ids in PROMPT, [5, 6, 7], [8]:
        end = start + len(ids)
        columns = ids, [0] * len(ids), range(start, end), [end] * len(ids), [[0, 1]]
        batch = Batch(*(make.from_numpy(column, "int64") for column in columns))
        results.append(decoder.forward(batch, caches).to_numpy())
        start = end
    return np.concatenate(results)


# Against quantized weights each product of a float32 prompt is in TF32, which keeps 11 bits.
# By default such a model computes in bfloat16, which keeps 8.
@pytest.mark.parametrize(
    ("quantize", "dtype", "cache", "tolerance"),
    [
        (None, "float32", "float32", 1e-5),
        ("q4_0", "float32", "float16", 5e-3),
        ("int8", None, "bfloat16", 4 * 2**-8),
    ],
)
async def test_logits_match_the_cpu(backend, folder, quantize, dtype, cache, tolerance):
    checkpoint = read_checkpoint(folder, Decoder, quantize=quantize, dtype=dtype)
    async with CpuBackend(threads=1) as cpu, checkpoint.loaded(cpu) as reference:
        # The same weights as floats, so that the CPU's own int8 rounding hides nothing.
        for name, weight in list(cpu.weights.items()):
            if hasattr(weight, "qtype"):
                cpu.weights.put(name, weight.dequantize().to_numpy(), replace=True)
        expected = await cpu.run(logits, cpu, reference, "float32")
    async with checkpoint.loaded(backend) as decoder:
        got = await backend.run(logits, backend, decoder, cache)
    assert np.linalg.norm(got.astype(np.float32) - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("warm", [False, pytest.param(True, marks=pytest.mark.integration)])
async def test_replayed_decoding_draws_the_tokens_that_the_cpu_draws(gpu, folder, warm):
    async def generate(backend, warm):
        async with backend, LanguageModel(backend, folder, slots=1, warm=warm) as llm:
            reply = await llm.generate(PROMPT, max_tokens=7, temperature=0.9, seed=3)
            return reply.tokens

    expected = await generate(CpuBackend(threads=1), warm=False)
    assert len(set(expected)) > 3
    assert await generate(CudaBackend(), warm) == expected


@pytest.mark.integration
async def test_a_decoding_step_launches_kernels_as_they_were_compiled(install, assembler, folder):
    """Here the stand-in takes each parameter list from real PTX."""
    machine = install(assembler=assembler)
    backend = CudaBackend()
    async with backend, LanguageModel(backend, folder, quantize="q4_0", warm=False) as llm:
        assert len((await llm.generate([1], max_tokens=1, temperature=1.0)).tokens) == 1
    assert {"gemv", "gemv_epilogue", "paged_flash_attention", "draw", "graph"} <= set(
        machine.launched
    )


@pytest.mark.integration
@pytest.mark.parametrize(("quantize", "least"), [(None, 1 - 1e-6), ("int8", 0.999)])
async def test_an_encoder_gives_the_vectors_that_the_cpu_gives(gpu, tmp_path, quantize, least):
    folder = write_checkpoint(tmp_path, "bert", max_position_embeddings=16)

    async def embed(backend):
        async with backend, Encoder(backend, folder, quantize=quantize) as encoder:
            vectors = await encoder.embed(["a", "longer text"])
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    cosines = (await embed(CudaBackend()) * await embed(CpuBackend(threads=1))).sum(1)
    assert cosines.min() > least
