"""Whole models, as users call them: through `LanguageModel` and `Encoder`."""

import asyncio
import itertools
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks.gpu.bench import EAGER, GRAPHS, Bench
from benchmarks.gpu.sizes import Shape
from benchmarks.gpu.weights import llama_matrices, write_llama
from benchmarks.harness import check
from treadle.models import Encoder, LanguageModel
from treadle.models.generation.pages import pages_for
from treadle_testkit import write_checkpoint

Target = tuple[str, float]
"""Over which contender, and by how much."""

_CHECKED_TOKENS = 16
_TOLERANCE = 0.1
"""PyTorch rounds to 8 bits after each op, which comes to about 0.02 over 32 layers."""


def _random_ids(shape: Shape, count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(shape.vocabulary, size=(count, length)).tolist()


class _LlamaRace:
    """Treadle in Q4_K, and PyTorch on the same weights in bfloat16."""

    def __init__(self, bench: Bench, shape: Shape, stack: ExitStack) -> None:
        self._bench, self._shape, sizes = bench, shape, bench.sizes
        slots, context = max(sizes.batches), max(sizes.context, *sizes.prompts) + 1
        with bench.step("Writing a GGUF"):
            matrices = llama_matrices(shape)
            path = write_llama(bench.folder / "llama.gguf", shape, matrices, context)
        llm = LanguageModel(
            bench.backend,
            path,
            slots=slots,
            pages=2 * slots * pages_for(sizes.context) + pages_for(context),
            speculate=False,  # Random weights repeat themselves, so guesses would all be right.
            warm=False,
            progress=False,
        )
        with bench.step("Loading it"):
            self._llm = stack.enter_context(bench.portal.wrap_async_context_manager(llm))
        path.unlink()
        self._theirs: Any = None
        if bench.peer is not None:
            with bench.guard("Loading it in PyTorch"):
                self._theirs = bench.peer.llama(shape, matrices)

    def compare_logits(self, job: str) -> None:
        (ids,) = _random_ids(self._shape, 1, _CHECKED_TOKENS)
        with self._bench.step(job):
            logits = self._bench.portal.call(self._llm.logits, ids)
            if self._theirs is not None:
                check(job, logits, self._theirs.logits(ids), _TOLERANCE)

    def prompt(self, job: str, length: int) -> dict[str, float]:
        """Up to its first token."""
        (ids,), calls = _random_ids(self._shape, 1, length), itertools.count()

        async def ours() -> None:
            reply = await self._llm.generate(ids, max_tokens=1, cache_salt=f"{job} {next(calls)}")
            assert reply.usage.cached_tokens == 0

        return self._bench.race(
            job,
            partial(self._bench.portal.call, ours),
            lambda _: self._theirs.prompt(ids),
            rate=(length, "tokens/s"),
        )

    def decode(self, job: str, batch: int) -> dict[str, float]:
        """Each prompt is in the prefix cache, but for its last token."""
        context, steps = self._bench.sizes.context, self._bench.sizes.steps
        prompts = _random_ids(self._shape, batch, context - steps + 1)
        generate = partial(self._llm.generate, ignore_eos=True)
        for ids in prompts:
            self._bench.portal.call(partial(generate, ids, max_tokens=1))

        async def ours() -> None:
            replies = await asyncio.gather(*(generate(ids, max_tokens=steps) for ids in prompts))
            usages = {(each.usage.cached_tokens, len(each.tokens)) for each in replies}
            assert usages == {(context - steps, steps)}, usages

        return self._bench.race(
            job,
            partial(self._bench.portal.call, ours),
            lambda _: self._theirs.decode(batch, context, steps),
            steps,
            rate=(batch, "tokens/s"),
        )


def _llama(bench: Bench, shape: Shape, decoding: Target, prompts: Target | None) -> None:
    with ExitStack() as stack:
        race = _LlamaRace(bench, shape, stack)
        batches = [batch for batch in bench.sizes.batches if batch > 1]
        # Those with targets go first, in case the stage runs out of time.
        jobs = [
            ("Decoding step, batch of 1", race.decode, 1, decoding),
            *((f"Prompt of {n}", race.prompt, n, prompts) for n in bench.sizes.prompts),
            *((f"Decoding step, batch of {n}", race.decode, n, None) for n in batches),
        ]
        if bench.peer is not None or not bench.is_timed:
            with bench.guard("Logits agree with PyTorch's") as job:
                race.compare_logits(job)
        for job, run, size, target in jobs:
            with bench.guard(job):
                seconds = run(job, size)
                if target:
                    bench.target_speedup(seconds, *target)


def llama_8b(bench: Bench) -> None:
    _llama(bench, bench.sizes.llama_8b, decoding=(GRAPHS, 2.5), prompts=(GRAPHS, 0.8))


def llama_1b(bench: Bench) -> None:
    _llama(bench, bench.sizes.llama_1b, decoding=(EAGER, 2), prompts=None)


def _embed(bench: Bench, job: str, model: Encoder, count: int, length: int) -> None:
    shape, repeats = bench.sizes.encoder, bench.sizes.repeats
    texts = _random_ids(shape, count, length)

    async def ours() -> None:
        for _ in range(repeats):
            vectors = await model.embed(texts)
        assert np.isfinite(vectors).all()

    bench.race(
        job,
        partial(bench.portal.call, ours),
        lambda peer: peer.encoder(shape, texts, repeats),
        repeats,
        rate=(count, "texts/s"),
    )


def encoder(bench: Bench) -> None:
    """A BERT in bfloat16, given token ids, with each call in one pass."""
    shape, texts = bench.sizes.encoder, bench.sizes.texts
    folder = write_checkpoint(
        bench.folder,
        "bert",
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        vocab_size=shape.vocabulary,
        max_position_embeddings=max(length for _, length in texts),
    )
    most = max(count * length for count, length in texts)
    model = Encoder(bench.backend, folder, dtype="bfloat16", progress=False, pass_tokens=most)
    with bench.portal.wrap_async_context_manager(model):
        for count, length in texts:
            with bench.guard(f"Embedding {count} x {length} tokens") as job:
                _embed(bench, job, model, count, length)
