"""A small inference service, written for a GPU. Its tests run it, unchanged, on a laptop."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import anyio
from numpy.typing import ArrayLike

import treadle


class Classifier:
    """Gives each text, as token ids, the class that its mean embedding scores highest."""

    def __init__(self, backend: treadle.ComputeBackend) -> None:
        self._backend = backend

    @property
    def healthy(self) -> bool:
        return self._backend.status().is_ready

    async def classify(self, texts: Sequence[Sequence[int]], deadline: float = 5) -> list[int]:
        """Raises `TimeoutError`, having stopped the work, after `deadline` seconds."""
        with anyio.fail_after(deadline):
            return await self._fitting(texts)

    async def _fitting(self, texts: Sequence[Sequence[int]]) -> list[int]:
        """Halve a batch until it fits in memory."""
        try:
            return await self._backend.run(self._forward, texts)
        except treadle.OutOfMemoryError:
            if len(texts) == 1:
                raise
            half = len(texts) // 2
            return await self._fitting(texts[:half]) + await self._fitting(texts[half:])

    def _forward(self, texts: Sequence[Sequence[int]]) -> list[int]:
        ops, weights = self._backend.ops, self._backend.weights
        ids = self._backend.factory.from_numpy(texts, "int32")
        pooled = ops.mean(ops.embedding(weights["embed"], ids), axis=1)
        classes: list[int] = ops.argmax(ops.linear(pooled, weights["head"])).tolist()
        return classes


@asynccontextmanager
async def serve(weights: Mapping[str, ArrayLike], on: str = "cuda") -> AsyncIterator[Classifier]:
    async with treadle.registry.create(on) as backend:
        for name, array in weights.items():
            await backend.run(backend.weights.put, name, array)
        yield Classifier(backend)
