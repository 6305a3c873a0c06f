"""The Llama example, with random weights, against the CPU backend."""

import numpy as np
import pytest

from llama import NAMES, Config, Conversation, Llama
from treadle.cpu import CpuBackend
from treadle.cuda import CudaBackend

pytestmark = pytest.mark.anyio

CONFIG = Config(layers=2, kv_heads=2, head_dim=16, context=64, eps=1e-5, theta=10000.0)
WIDTH, INNER, VOCABULARY = 64, 96, 100
SHAPES = {
    "embedding": (VOCABULARY, WIDTH),
    "head": (VOCABULARY, WIDTH),
    **dict.fromkeys(("q", "out"), (WIDTH, WIDTH)),
    **dict.fromkeys(("k", "v"), (CONFIG.kv_heads * CONFIG.head_dim, WIDTH)),
    **dict.fromkeys(("gate", "up"), (INNER, WIDTH)),
    "down": (WIDTH, INNER),
}
PROMPT = np.random.default_rng(1).integers(0, VOCABULARY, 19).tolist()


def random_llama(backend, quantize):
    generator = np.random.default_rng(0)
    for role, (name, _) in NAMES.items():
        for layer in range(CONFIG.layers if "{}" in name else 1):
            key = f"{name.format(layer)}.weight"
            if role in SHAPES:
                backend.weights.put(key, generator.normal(0, 0.1, SHAPES[role]), quantize)
            else:
                backend.weights.put(key, generator.uniform(0.5, 1.5, WIDTH))
    return Llama(backend, CONFIG)


def logits(model):
    """A prompt that crosses a page, then a step of three tokens and a step of one."""
    conversation = Conversation(model, 32)
    return np.concatenate([conversation.logits(ids).to_numpy() for ids in (PROMPT, [5, 6, 7], [8])])


# Against quantized weights each product of the prompt is in TF32, which keeps 11 bits.
@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-5), ("q4_0", 5e-3)])
async def test_logits_match_the_cpu(backend, quantize, tolerance):
    async with CpuBackend(threads=1) as cpu:
        reference = random_llama(cpu, quantize)
        # The same weights as floats, so that the CPU's own int8 rounding hides nothing.
        for name, weight in list(cpu.weights.items()):
            if hasattr(weight, "qtype"):
                cpu.weights.put(name, weight.dequantize().to_numpy(), replace=True)
        expected = await cpu.run(logits, reference)
    got = await backend.run(logits, random_llama(backend, quantize))
    assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected)


async def test_replayed_decoding_draws_the_tokens_that_the_cpu_draws(gpu):
    async def generate(backend):
        async with backend:
            conversation = Conversation(random_llama(backend, None), 25, temperature=0.9, seed=3)
            await conversation.prepare()
            return [token async for token in conversation.stream(PROMPT)]

    expected = await generate(CpuBackend(threads=1))
    assert len(set(expected)) > 3
    assert await generate(CudaBackend()) == expected


async def test_a_decoding_step_launches_kernels_as_they_were_compiled(install, assembler):
    """Here the stand-in takes each parameter list from real PTX."""
    machine = install(assembler=assembler)
    async with CudaBackend() as backend:
        conversation = Conversation(random_llama(backend, "q4_0"), 16, temperature=1.0)
        await conversation.prepare()
        assert 0 <= conversation.next_token([1]) < VOCABULARY
    assert {"packed_gemv", "paged_flash_attention", "draw", "graph"} <= set(machine.launched)
