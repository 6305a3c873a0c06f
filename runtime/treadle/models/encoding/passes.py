"""Running texts through a network a pass at a time, with those of concurrent calls joined."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Self

import anyio
import numpy as np
from anyio.to_thread import run_sync
from numpy.typing import NDArray

from treadle import ComputeBackend
from treadle.models.encoding.packing import Packed, Tokens, find_runs, plan_passes
from treadle.models.encoding.pipeline import Pipeline, Task
from treadle.serving import Batcher

Rows = NDArray[np.float32]

PASS_TOKENS = 768
"""Few enough that their activations stay in a CPU's cache."""

_CALLS_JOINED = 64
_COMPILED_LENGTH = 128
"""A lone text up to this long runs as a graph. A larger pass gains little, and seldom recurs."""
_WARMING_PASSES = (
    # Products choose their kernels by the rows: tokens in a block, and texts in a head.
    *([1] * texts for texts in (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 64)),
    # Attention chooses by a text's length, and runs of several lengths are joined by copying.
    [2],
    [24],
    [1, 1, 2, 2, 160],
    [24] * (PASS_TOKENS // 24),
)
"""The lengths of the texts in each."""
_PLANNED_ON_THE_LOOP = 1024


class Passes(anyio.AsyncContextManagerMixin):
    """One task of a loaded pipeline. Each pass is a job of its own, so other work gets its turn."""

    def __init__(
        self,
        backend: ComputeBackend,
        pipeline: Pipeline,
        task: Task,
        pass_tokens: int,
        max_calls: int,
    ) -> None:
        self._backend, self._network, self._pass_tokens = backend, pipeline.network, pass_tokens
        self._width, self._forward = pipeline.widths[task], partial(pipeline.forward, task)
        self._compiled = backend.compile(self._forward, max_variants=_COMPILED_LENGTH)
        self._capabilities = backend.capabilities()
        self._lengths_seen: set[int] = set()
        self._batcher = Batcher(self._run_joined, _CALLS_JOINED, 0, max_calls, concurrency=1)

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        with self._compiled:
            async with self._batcher:
                yield self

    @property
    def queued(self) -> int:
        return self._batcher.queued

    async def warm(self, max_length: int) -> None:
        """Compile the kernels of every size of pass. One block is enough, as all are alike."""
        longest = min(max_length, self._capabilities.max_sequence_length or max_length)
        for lengths in _WARMING_PASSES:
            await self._backend.run(self._try_first_block, [min(n, longest) for n in lengths])

    def _try_first_block(self, lengths: Sequence[int]) -> None:
        texts = [Tokens(zeros, zeros) for zeros in (np.zeros(n, np.int32) for n in lengths)]
        batch, forward = self._pack(texts), partial(self._forward, depth=1)
        forward(batch).to_numpy()
        if self._suits_a_graph(texts):
            with self._backend.compile(forward) as compiled:
                compiled(batch).to_numpy()

    async def run(self, texts: Sequence[Tokens]) -> Rows:
        """A call queues one pass at a time, so that a short call never waits for a long one."""
        rows = np.empty((len(texts), self._width), np.float32)
        for chosen in await self._plan(texts):
            rows[chosen] = await self._batcher([texts[at] for at in chosen])
        return rows

    async def _plan(self, texts: Sequence[Tokens]) -> list[NDArray[np.intp]]:
        if len(texts) > _PLANNED_ON_THE_LOOP:
            return await run_sync(plan_passes, texts, self._pass_tokens)
        return plan_passes(texts, self._pass_tokens)

    async def _run_joined(self, calls: list[list[Tokens]]) -> list[Rows]:
        if len(calls) == 1:
            return [await self._backend.run(self._run_pass, calls[0])]
        texts = [text for call in calls for text in call]
        rows = np.empty((len(texts), self._width), np.float32)
        for chosen in await self._plan(texts):
            rows[chosen] = await self._backend.run(self._run_pass, [texts[at] for at in chosen])
        return np.split(rows, np.cumsum([len(call) for call in calls[:-1]]))

    def _run_pass(self, texts: Sequence[Tokens]) -> Rows:
        forward = self._compiled if self._is_worth_a_graph(texts) else self._forward
        return forward(self._pack(texts)).to_numpy()

    def _suits_a_graph(self, texts: Sequence[Tokens]) -> bool:
        is_short_and_alone = len(texts) == 1 and len(texts[0].ids) <= _COMPILED_LENGTH
        return self._capabilities.supports_graphs and is_short_and_alone

    def _is_worth_a_graph(self, texts: Sequence[Tokens]) -> bool:
        """Capturing costs about as much as a short pass, so it waits until a length recurs."""
        if not self._suits_a_graph(texts):
            return False
        length = len(texts[0].ids)
        recurs = length in self._lengths_seen
        self._lengths_seen.add(length)
        return recurs

    def _pack(self, texts: Sequence[Tokens]) -> Packed:
        columns = (
            [text.ids for text in texts],
            [text.type_ids for text in texts],
            [self._network.positions(text.ids) for text in texts],
        )
        ids, type_ids, positions = (
            self._backend.factory.from_numpy(np.concatenate(column, dtype=np.int32))
            for column in columns
        )
        runs = find_runs(texts, self._capabilities.max_batch_size or len(texts))
        return Packed(ids, type_ids, positions, runs)
