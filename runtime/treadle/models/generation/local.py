"""An engine whose model is on a backend of this process."""

from collections.abc import Sequence

import anyio

from treadle import ComputeBackend
from treadle.models.decoder import Sizes
from treadle.models.generation.capacity import Capacity
from treadle.models.generation.engine import Engine
from treadle.models.generation.options import GenerationOptions
from treadle.models.generation.runner import Runner
from treadle.models.generation.scheduler import Share
from treadle.models.generation.step import Draws, pack
from treadle.models.text import Tokenizer
from treadle.serving import background

ANNOUNCE_SECONDS = 0.02
"""The longest that a piece waits for its reader to be told. A reply's first and last never wait."""


class LocalEngine(Engine):
    """One job runs step after step, for as long as no other job wants the backend.

    Going back to the event loop after every step would cost a small model a tenth of its speed.
    """

    def __init__(
        self,
        backend: ComputeBackend,
        runner: Runner,
        tokenizer: Tokenizer,
        sizes: Sizes,
        capacity: Capacity,
        defaults: GenerationOptions,
    ) -> None:
        super().__init__(self._run_one, tokenizer, sizes, capacity, defaults)
        self._backend, self._runner = backend, runner

    async def _run_one(self, shares: Sequence[Share]) -> Draws:
        return await self._backend.run(self._draw, shares)

    def _draw(self, shares: Sequence[Share]) -> Draws:
        return self._runner.draw(pack(shares, self.capacity.limits))

    async def _work(self) -> None:
        async with background() as tasks:
            tasks.start_soon(self._keep_announcing)
            await super()._work()

    async def _keep_announcing(self) -> None:
        while True:
            await anyio.sleep(ANNOUNCE_SECONDS)
            self._roster.announce()

    async def _advance(self, shares: list[Share]) -> None:
        await self._backend.run(self._run_on, shares)

    def _run_on(self, shares: list[Share]) -> None:
        while shares:
            is_urgent = self._roster.deliver(shares, self._draw(shares))
            must_return = is_urgent or self._backend.jobs_queued
            shares[:] = [] if must_return else self._roster.plan()
