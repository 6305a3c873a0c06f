"""A model that generates text, on one backend."""

from collections.abc import AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
)
from functools import partial
from os import PathLike
from typing import Self, Unpack

import anyio
import numpy as np
from numpy.typing import NDArray

from treadle import ComputeBackend, DTypeLike, InvalidArgumentError, NotInitializedError, QuantLike
from treadle.models.checkpoint import Checkpoint, read_checkpoint
from treadle.models.decoder import Decoder
from treadle.models.errors import ModelError
from treadle.models.generation.capacity import (
    Capacity,
    StepLimits,
    cache_dtype,
    check_context,
    check_count,
    default_pages,
    page_nbytes,
)
from treadle.models.generation.defaults import read_defaults
from treadle.models.generation.engine import Engine, Prompt, TokenIds, checked_ids
from treadle.models.generation.local import LocalEngine
from treadle.models.generation.options import GenerationOptions
from treadle.models.generation.pages import PAGE_SIZE, pages_for
from treadle.models.generation.reply import Reply, ReplyStream
from treadle.models.generation.runner import Runner
from treadle.models.generation.scheduler import PROMPT_CHUNK, EngineStatus
from treadle.models.generation.warming import warm_up
from treadle.models.source import Source
from treadle.models.text import Tokenizer
from treadle.models.threads import in_thread
from treadle.serving import background


class LanguageModel(anyio.AsyncContextManagerMixin):
    """A decoder from a Hub name, a folder or a GGUF. Entering loads it, and leaving frees it.

    Up to `slots` requests run at once and `max_queued` more wait. They share a cache of `pages`,
    each for 16 tokens. `context` defaults to the model's own, as far as the pages hold it.
    Unless `warm`, entering leaves kernels and text tables to the first request that needs them.
    """

    def __init__(
        self,
        backend: ComputeBackend,
        source: Source | str | PathLike[str],
        *,
        quantize: QuantLike | None = None,
        dtype: DTypeLike | None = None,
        context: int | None = None,
        slots: int = 16,
        pages: int | None = None,
        max_queued: int = 1024,
        speculate: bool = True,
        warm: bool = True,
        progress: bool = True,
    ) -> None:
        for name, count in ("context", context), ("slots", slots), ("pages", pages):
            check_count(name, count)
        check_count("max_queued", max_queued, least=0)
        if context is not None and pages is not None and pages < pages_for(context):
            raise InvalidArgumentError(
                f"a context of {context} tokens needs {pages_for(context)} pages, "
                f"but pages is {pages}"
            )
        self.backend = backend
        self.name = source.name if isinstance(source, Source) else str(source)
        self._read = partial(read_checkpoint, source, Decoder, quantize=quantize, dtype=dtype)
        self._context, self._pages = context, pages
        self._slots, self._max_queued = slots, max_queued
        self._speculate, self._warm, self._progress = speculate, warm, progress
        self._entered: Engine | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply together."""
        return self._engine.capacity.context

    @property
    def slots(self) -> int:
        """How many requests run at once. The backend's `max_batch_size` may lower it."""
        return self._entered.capacity.slots if self._entered else self._slots

    def status(self) -> EngineStatus:
        return self._engine.status()

    async def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Reply:
        """Continue raw text or token ids, or answer chat messages. Cancelling stops the work."""
        return await self._engine.generate(prompt, **options)

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> AbstractAsyncContextManager[ReplyStream]:
        """As `generate`, in pieces. Entering checks and queues the request, and leaving ends it."""
        return self._engine.stream(prompt, **options)

    async def logits(self, ids: TokenIds) -> NDArray[np.float32]:
        """The logits that follow each token, as `[tokens, vocabulary]`."""
        context, vocabulary = self.context, self._decoder.sizes.vocabulary
        tokens = await in_thread(checked_ids, ids, vocabulary)
        if len(tokens) > context:
            raise InvalidArgumentError(
                f"logits: {len(tokens)} tokens do not fit the context of {context}"
            )
        logits = np.empty((len(tokens), vocabulary), np.float32)

        def fill(runner: Runner, start: int) -> None:
            end = min(start + PROMPT_CHUNK, len(tokens))
            logits[start:end] = runner.logits(tokens, start, end)

        async with self._scoring:  # Each call has a cache of its own, so they take turns.
            with ExitStack() as stack:
                make = partial(self._runner, self.tokenizer, pages_for(len(tokens)))
                runner = await self.backend.run(lambda: stack.enter_context(make()))
                for start in range(0, len(tokens), PROMPT_CHUNK):
                    await self.backend.run(fill, runner, start)
        return logits

    @property
    def _engine(self) -> Engine:
        if self._entered is None:
            raise NotInitializedError(f"{self.name} is not loaded. Use it inside `async with`")
        return self._entered

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        checkpoint: Checkpoint[Decoder] = await in_thread(self._read)
        self.name, self._decoder = checkpoint.source.name, checkpoint.network
        check_context(self._context, self._decoder)
        defaults = await in_thread(read_defaults, checkpoint.source)
        defaults["speculate"] = self._speculate
        self._cache_dtype = cache_dtype(checkpoint, self.backend)
        self._scoring = anyio.Lock()
        async with AsyncExitStack() as stack:
            tokenizer = await self._load(checkpoint, stack)
            capacity = await self.backend.run(self._capacity)
            runners = stack.enter_context(ExitStack())
            runner = await self.backend.run(self._start_runner, runners, tokenizer, capacity)
            sizes = self._decoder.sizes
            engine = LocalEngine(self.backend, runner, tokenizer, sizes, capacity, defaults)
            if self._warm:
                await in_thread(engine.warm_up)
            self._entered = await stack.enter_async_context(engine)
            try:
                yield self
            finally:
                self._entered = None

    async def _load(self, checkpoint: Checkpoint[Decoder], stack: AsyncExitStack) -> Tokenizer:
        """Read the tokenizer while the weights load."""
        loaded = anyio.Event()

        async def load_weights() -> None:
            await stack.enter_async_context(
                checkpoint.loaded(self.backend, progress=self._progress)
            )
            loaded.set()

        async with background() as tasks:
            tasks.start_soon(load_weights)
            tokenizer = await in_thread(_read_tokenizer, checkpoint.source)
            await loaded.wait()
        return tokenizer

    def _capacity(self) -> Capacity:
        limits = StepLimits.of(self.backend)
        longest = limits.pages * PAGE_SIZE
        if self._context is not None and self._context > longest:
            raise InvalidArgumentError(
                f"context is {self._context}, but this backend's max_sequence_length allows "
                f"at most {longest} tokens"
            )
        context = self._context or min(self._decoder.sizes.context, longest)
        slots, pages = min(self._slots, limits.draws), self._pages
        if pages is None:
            free = self.backend.memory.info().free // page_nbytes(self._decoder, self._cache_dtype)
            pages = max(default_pages(context, slots, free), pages_for(self._context or 0))
        return Capacity(min(context, pages * PAGE_SIZE), pages, slots, self._max_queued, limits)

    def _start_runner(self, stack: ExitStack, tokenizer: Tokenizer, capacity: Capacity) -> Runner:
        runner = stack.enter_context(self._runner(tokenizer, capacity.pages))
        if self._warm:
            last_layers = range(len(self._decoder.blocks))[-2:]
            with self._runner(tokenizer, 1, last_layers) as ending:
                warm_up(runner, ending, capacity)
        return runner

    def _runner(
        self, tokenizer: Tokenizer, pages: int, layers: range | None = None
    ) -> AbstractContextManager[Runner]:
        """Enter it in the job that makes it, since a cancelled job's result is dropped."""
        choices, unused = tokenizer.size, tokenizer.unused_ids
        return closing(Runner(self._decoder, pages, self._cache_dtype, choices, layers, unused))


def _read_tokenizer(source: Source) -> Tokenizer:
    tokenizer = Tokenizer.read(source)
    if not tokenizer.size:  # Its first use takes a while, so that is here, off the loop.
        raise ModelError(f"{source.name}: the tokenizer has no tokens")
    return tokenizer
