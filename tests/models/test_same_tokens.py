"""On the CPU, nothing that the engine does to go faster changes a token."""

from contextlib import AsyncExitStack

import numpy as np
import psutil
import pytest

import treadle
from treadle.cpu import library
from treadle.models import LanguageModel
from treadle_testkit import write_checkpoint

pytestmark = pytest.mark.anyio

SCHEMA = {"type": "string", "pattern": "^(1234|1235|678){12,}$"}
KINDS = {
    "greedy": {},
    "sampled": {"temperature": 0.15, "top_k": 40, "top_p": 0.95, "min_p": 0.01},
    "penalized": {"repetition_penalty": 1.02, "frequency_penalty": 0.01, "presence_penalty": -1},
    "schema": {"schema": SCHEMA, "temperature": 1, "ignore_eos": False, "frequency_penalty": 0.1},
    "logprobs": {"logprobs": 2, "temperature": 0.1},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def cpu():
    async with treadle.registry.create("cpu") as backend:
        yield backend


def requests_of_every_kind():
    for seed, kind in enumerate([*KINDS] * 2):
        prompt = np.random.default_rng(seed).integers(4, 32, 17 + 13 * seed).tolist()
        yield kind, prompt, {"max_tokens": 70, "ignore_eos": True, "seed": seed, **KINDS[kind]}


async def together(llm, requests, **more):
    async with AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(llm.stream(prompt, **options, **more))
            for _, prompt, options in requests
        ]
        return [await stream.finished() for stream in streams]


def drawn(replies):
    return [(reply.tokens, reply.logprobs) for reply in replies]


@pytest.mark.parametrize("quantize", [None, "q8_0"])
async def test_a_request_gets_the_tokens_that_it_would_get_alone(cpu, tmp_path, quantize):
    folder = write_checkpoint(tmp_path, vocab_size=32)  # So few tokens soon repeat themselves.
    requests = list(requests_of_every_kind())
    async with LanguageModel(cpu, folder, quantize=quantize, progress=False) as llm:
        alone = [(await together(llm, [each], speculate=False))[0] for each in requests]
        assert (llm.status().guessed_tokens, llm.status().cached_tokens) == (0, 0)

        cached = [(await together(llm, [each], speculate=False))[0] for each in requests]
        assert all(reply.usage.cached_tokens >= 16 for reply in cached)
        assert drawn(cached) == drawn(alone)

        batched = await together(llm, requests, speculate=False, cache_salt="batch")
        assert drawn(batched) == drawn(alone)

        for kind in KINDS:
            before, own = llm.status(), [at for at, each in enumerate(requests) if each[0] == kind]
            for group in *([at] for at in own), own:
                guessed = await together(llm, [requests[at] for at in group], cache_salt="guess")
                assert drawn(guessed) == drawn(alone[at] for at in group), kind
            accepted = llm.status().accepted_tokens - before.accepted_tokens
            assert 0 < accepted < llm.status().guessed_tokens - before.guessed_tokens, kind

    async with LanguageModel(cpu, folder, quantize=quantize, pages=20, progress=False) as llm:
        assert drawn(await together(llm, requests)) == drawn(alone)
        assert llm.status().set_aside > 0
        assert llm.status().free_pages == 20


async def test_a_reply_that_outgrows_the_short_rope_is_as_if_computed_afresh(cpu, tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    write_checkpoint(tmp_path, "phi3", original_max_position_embeddings=40, rope_scaling=rope)
    tokens = np.random.default_rng(0).integers(4, 260, 35).tolist()
    async with LanguageModel(cpu, tmp_path, progress=False) as llm:
        reply = await llm.generate(tokens, max_tokens=12, ignore_eos=True, logprobs=0)
        for entry in reply.logprobs:
            logits = (await llm.logits(tokens))[-1].astype(np.float64)
            assert entry.token == logits.argmax()
            assert entry.logprob == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), 1e-5)
            tokens.append(entry.token)


async def test_pages_that_are_not_used_are_not_resident(cpu, tmp_path):
    async with LanguageModel(cpu, write_checkpoint(tmp_path), progress=False) as llm:
        await llm.generate("a", max_tokens=2)  # So that compiling is over.
    before = psutil.Process().memory_info().rss
    async with LanguageModel(cpu, tmp_path, pages=1 << 17, progress=False) as llm:
        await llm.generate("a", max_tokens=2)
        assert cpu.memory.info().used > 1 << 30
        assert psutil.Process().memory_info().rss - before < 128 << 20


@pytest.mark.parametrize(("family", "quantize"), [("llama", "q8_0"), ("mixtral", None)])
async def test_entering_compiles_what_serving_needs(cpu, tmp_path, monkeypatch, family, quantize):
    write_checkpoint(tmp_path, family, max_position_embeddings=2048)
    monkeypatch.setattr(library, "_addresses", linked := {})
    async with LanguageModel(cpu, tmp_path, quantize=quantize, progress=False) as llm:
        at_entry = set(linked)
        await llm.generate([5] * 1100, max_tokens=20, ignore_eos=True)
        await together(llm, requests_of_every_kind())
        assert at_entry
        assert set(linked) - at_entry == set()
