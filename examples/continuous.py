"""Continuous batching: requests join and leave a running batch between its steps."""

import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import anyio
import numpy as np

from llama import PAGE_SIZE, Batch, Llama
from treadle import (
    ComputeBackend,
    Graph,
    InvalidArgumentError,
    JobCancelledError,
    NotInitializedError,
    TensorLike,
)
from treadle.serving import OverloadedError, Scheduler, background, retry_in_halves

log = logging.getLogger("treadle.examples")

PROMPT_TOKENS = 96
"""How much prompt one step takes in. It bounds the pause that a long prompt causes the others."""
GRAPH_SIZES = 1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48
"""The decoding batches that get a graph. Those between are padded."""


class Sampling(NamedTuple):
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    seed: int = 0


@dataclass(eq=False)
class Generation:
    """One request. Iterating gives its new tokens as they come."""

    tokens: list[int]
    """The prompt, and then what has been chosen."""
    limit: int
    """The length at which it ends, unless one of `stops` comes first."""
    sampling: Sampling
    stops: Collection[int]
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    ended: bool = False
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.prompt_length = self._read = len(self.tokens)
        self._news = anyio.Event()

    @property
    def pages_needed(self) -> int:
        return math.ceil(self.limit / PAGE_SIZE)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.ended |= token in self.stops or len(self.tokens) == self.limit
        self._news.set()

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self.ended, self.error = True, error
            self._news.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        while self._read == len(self.tokens):
            if self.ended:
                raise self.error or StopAsyncIteration
            self._news = anyio.Event()
            await self._news.wait()
        self._read += 1
        return self.tokens[self._read - 1]


class Share(NamedTuple):
    """A generation's part in a step: it takes in its tokens up to `end`."""

    generation: Generation
    end: int


class Stepper:
    """The tensor work of a step. Steps that only decode replay a graph."""

    def __init__(self, model: Llama, slots: int, context: int, pages: int) -> None:
        self._model, self._caches = model, model.new_caches(pages)
        self._table_shape = slots, math.ceil(context / PAGE_SIZE)
        self._graphs: dict[int, Graph[TensorLike]] = {}

    async def capture(self) -> None:
        backend, slots = self._model.backend, self._table_shape[0]
        if backend.capabilities().supports_graphs:
            for size in *(size for size in GRAPH_SIZES if size < slots), slots:
                inputs = await backend.run(self._inputs, (), size)
                self._graphs[size] = await backend.capture(self._choose, *inputs)

    def step(self, backend: ComputeBackend, shares: Sequence[Share]) -> list[int]:
        """The token that follows each share."""
        lasts = np.cumsum([end - generation.cached for generation, end in shares]) - 1
        if self._graphs and lasts[-1] < len(shares):
            size = next(size for size in self._graphs if size >= len(shares))
            chosen = self._graphs[size](*self._inputs(shares, size - len(shares)))
        else:
            inputs = [*self._inputs(shares), backend.factory.from_numpy(lasts)]
            chosen = self._choose(*inputs)
        tokens: list[int] = chosen.tolist()
        return tokens[: len(shares)]

    def _inputs(self, shares: Sequence[Share], padding: int = 0) -> list[TensorLike]:
        table = np.zeros(self._table_shape, np.int32)
        tokens, int_settings, float_settings = list[Any](), list[Any](), list[Any]()
        for row, (generation, end) in enumerate(shares):
            table[row, : len(generation.pages)] = generation.pages
            tokens += [(generation.tokens[at], row, at) for at in range(generation.cached, end)]
            int_settings.append((generation.sampling.seed, end - 1, generation.sampling.top_k))
            float_settings.append((generation.sampling.temperature, generation.sampling.top_p))
        columns = (
            np.array(tokens + [(0, -1, 0)] * padding, np.int64).T,
            np.array(int_settings + [(0, 0, 0)] * padding, np.int64).T,
            np.array(float_settings + [(0, 1)] * padding, np.float32).T,
        )
        return [self._model.backend.factory.from_numpy(array) for array in (*columns, table)]

    def _choose(
        self,
        tokens: TensorLike,
        int_settings: TensorLike,
        float_settings: TensorLike,
        table: TensorLike,
        wanted: TensorLike | None = None,
    ) -> TensorLike:
        batch = Batch(tokens[0], tokens[1], tokens[2], table, wanted)
        return self._model.backend.ops.sample(
            self._model.forward(self._caches, batch),
            seeds=int_settings[0],
            positions=int_settings[1],
            top_k=int_settings[2],
            temperature=float_settings[0],
            top_p=float_settings[1],
        )


class Generator(anyio.AsyncContextManagerMixin):
    """Serves up to `slots` generations at once, from one pool of cache pages.

    A generation gets all the pages that it could need before it starts, so none is ever evicted.
    `scheduler` runs the steps, and has the model's backend as its one worker.
    """

    def __init__(
        self,
        model: Llama,
        scheduler: Scheduler,
        slots: int = 16,
        context: int = 2048,
        pages: int | None = None,
        max_queued: int = 64,
    ) -> None:
        self._model, self._scheduler = model, scheduler
        self._slots, self._max_queued = slots, max_queued
        context = min(context, model.config.context)
        self.pages = pages or slots * math.ceil(context / PAGE_SIZE)
        self.context = min(context, self.pages * PAGE_SIZE)
        self._free = list(range(self.pages))
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._arrival: anyio.Event | None = None

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def status(self) -> dict[str, int]:
        usage = {"running": len(self._running), "queued": self.queued}
        return usage | {"pages": self.pages, "free_pages": len(self._free)}

    @contextmanager
    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int | None,
        sampling: Sampling,
        stops: Collection[int] = (),
    ) -> Iterator[Generation]:
        """Queue a generation. Leaving the block ends it, and frees its slot and pages."""
        if self._arrival is None:
            raise NotInitializedError("generate: the generator is not running")
        limit = self.context if max_tokens is None else len(prompt) + max_tokens
        if not 0 < len(prompt) < limit <= self.context:
            raise InvalidArgumentError(
                f"a prompt of {len(prompt)} tokens and a reply of {max_tokens or 'at least 1'} "
                f"do not fit the context of {self.context}"
            )
        if len(self._waiting) >= self._max_queued:
            raise OverloadedError(f"{len(self._waiting)} requests are waiting. Try again later")
        generation = Generation(list(prompt), limit, sampling, stops)
        self._waiting.append(generation)
        self._arrival.set()
        try:
            yield generation
        finally:
            generation.ended = True
            if generation in self._waiting:
                self._waiting.remove(generation)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        sizes = self._slots, self.context, self.pages
        stepper = await self._model.backend.run(Stepper, self._model, *sizes)
        await stepper.capture()
        async with background() as tasks:
            self._arrival = anyio.Event()
            tasks.start_soon(self._serve, stepper)
            try:
                yield self
            finally:
                self._arrival = None
                for generation in *self._running, *self._waiting:
                    generation.fail(JobCancelledError("the server is shutting down"))

    async def _serve(self, stepper: Stepper) -> None:
        while self._arrival is not None:
            self._turn_over()
            if self._running:
                await retry_in_halves(partial(self._step, stepper), list(self._shares()), _fail)
            else:
                self._arrival = anyio.Event()
                await self._arrival.wait()

    def _turn_over(self) -> None:
        """Pages change hands only here, between steps, when nothing is writing to them."""
        for generation in [each for each in self._running if each.ended]:
            self._running.remove(generation)
            self._free += reversed(generation.pages)
        while self._waiting and len(self._running) < self._slots:
            if self._waiting[0].pages_needed > len(self._free):
                break
            self._running.append(generation := self._waiting.popleft())
            generation.pages = [self._free.pop() for _ in range(generation.pages_needed)]

    def _shares(self) -> Iterator[Share]:
        """A token from each generation that is decoding, and the oldest prompts' next chunk."""
        room = PROMPT_TOKENS
        for generation in self._running:
            if generation.cached >= generation.prompt_length:
                yield Share(generation, generation.cached + 1)
            elif size := min(room, generation.prompt_length - generation.cached):
                room -= size
                yield Share(generation, generation.cached + size)

    async def _step(self, stepper: Stepper, shares: Sequence[Share]) -> None:
        """Safe to repeat, so trying it in halves leaves a failure with whoever caused it."""
        chosen = await self._scheduler.run(stepper.step, shares, priority=1)
        for (generation, end), token in zip(shares, chosen, strict=True):
            generation.cached = end
            if end == len(generation.tokens):
                generation.add(token)


def _fail(share: Share, error: Exception) -> None:
    log.warning("A generation failed: %r", error)
    share.generation.fail(error)
