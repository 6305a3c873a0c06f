"""The BERT model and the continuous-batching loop, without a server."""

import json
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import numpy as np
import pytest

import treadle
from bert import DEFAULT_ENCODER, Bert
from continuous import PROMPT_TOKENS, Generator, Sampling
from hub import locate
from llama import Conversation, Llama
from serving import tiny
from serving.jobs import collect
from treadle.serving import OverloadedError, Scheduler

pytestmark = pytest.mark.anyio


def words(count, seed=0):
    return np.random.default_rng(seed).integers(2, tiny.WORDS, count).tolist()


async def test_bert_follows_the_formulas_whatever_the_batch(cpu, bert_folder):
    texts = [words(length, seed) for seed, length in enumerate([7, 1, 256, 7, 250, 30, 256, 7])]
    model = await Bert.load(cpu, bert_folder)
    together = await cpu.run(model.embed, texts)
    expected = [tiny.plain_bert(bert_folder, ids) for ids in texts]
    np.testing.assert_allclose(together, expected, atol=1e-5)
    alone = [(await cpu.run(model.embed, [ids]))[0] for ids in texts]
    np.testing.assert_array_equal(together, alone)


@pytest.mark.exhaustive
async def test_minilm_matches_sentence_transformers():
    recorded = json.loads(Path(__file__).with_name("sentence_transformers.json").read_bytes())
    async with treadle.registry.create("cpu") as cpu:
        model = await Bert.load(cpu, locate(DEFAULT_ENCODER))
        ours = await cpu.run(model.embed, model.encode(list(recorded)))
    theirs = np.array(list(recorded.values()))
    assert ((ours * theirs).sum(1) / np.linalg.norm(theirs, axis=1)).min() >= 0.9999


@asynccontextmanager
async def generating(backend, folder, quantize=None, **sizes):
    model = await Llama.load(backend, folder, quantize)
    async with Generator(model, Scheduler([backend]), **sizes) as generator:
        yield model, generator


@pytest.mark.parametrize("quantize", [None, "q8_0"])
async def test_each_of_many_gets_the_tokens_that_it_would_get_alone(cpu, llama_folder, quantize):
    requests = [(words(1 + 13 * at, at), 5 + at, at % 3 / 2, at) for at in range(16)]
    async with generating(cpu, llama_folder, quantize, slots=7, pages=50) as (model, generator):
        with ExitStack() as stack:
            generations = [
                stack.enter_context(generator.generate(prompt, count, Sampling(heat, seed=seed)))
                for prompt, count, heat, seed in requests
            ]
            together = [await collect(generation) for generation in generations]
        for (prompt, count, heat, seed), tokens in zip(requests, together, strict=True):
            alone = Conversation(model, len(prompt) + count - 1, heat, seed)
            assert tokens == await collect(alone.stream(prompt))
        assert generator.status()["free_pages"] == 50


async def test_decoding_goes_on_between_the_chunks_of_a_long_prompt(mock_backend, llama_folder):
    async with generating(mock_backend, llama_folder, slots=2) as (_, generator):
        with generator.generate([2], 200, Sampling()) as short:
            await anext(short)
            before = len(short.tokens)
            with generator.generate(words(2 * PROMPT_TOKENS + 1), 1, Sampling()) as long:
                await anext(long)
            assert len(short.tokens) - before >= 3


async def test_a_request_that_breaks_a_step_fails_alone(mock_backend, llama_folder):
    async with generating(mock_backend, llama_folder, slots=2) as (model, generator):
        with (
            generator.generate([2, 3], 6, Sampling()) as good,
            generator.generate([tiny.WORDS], 6, Sampling()) as bad,
        ):
            with pytest.raises(treadle.OutOfRangeError):
                await collect(bad)
            assert await collect(good) == await collect(Conversation(model, 7).stream([2, 3]))


async def test_too_much_is_refused_at_once(mock_backend, llama_folder):
    async with generating(mock_backend, llama_folder, slots=1, pages=2, max_queued=1) as (_, one):
        with ExitStack() as stack:
            with pytest.raises(treadle.InvalidArgumentError, match="context of 32"):
                stack.enter_context(one.generate(words(30), 3, Sampling()))
            stack.enter_context(one.generate(words(30), 2, Sampling()))
            with pytest.raises(OverloadedError):
                stack.enter_context(one.generate([2], 1, Sampling()))
        assert one.queued == 0


async def test_a_load_can_take_only_some_tensors(mock_backend, llama_folder):
    weights = mock_backend.weights
    await weights.load(llama_folder, "part.", only=["model.norm.weight"])
    with pytest.raises(treadle.WeightNotFoundError, match="no tensor named 'absent'"):
        await weights.load(llama_folder, only=["lm_head.weight", "absent"])
    assert list(weights) == ["part.model.norm.weight"]
