"""Run a Llama that is too large for one worker, with a range of its layers on each of several."""

import argparse
import math
import re
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import anyio
import numpy as np

import treadle
from generate import show_text
from hub import DEFAULT_MODEL, locate
from llama import NAMES, PAGE_SIZE, PROMPT_CHUNK, Batch, Llama
from treadle import ComputeBackend, Graph, TensorLike
from treadle.serving import Scheduler, kept
from treadle.serving.cluster import WorkerSpec, start_workers
from treadle.weights import inspect
from vocabulary import Vocabulary

PIPELINING = treadle.BackendRequirements(features=["pipeline_parallelism"])


@dataclass(frozen=True)
class Part:
    """One worker's share of a model."""

    path: Path
    quantize: str | None
    layers: range
    weights: tuple[str, ...]
    slots: int
    """How many sequences can be under way, each of up to `capacity` tokens."""
    capacity: int

    async def load(self, backend: ComputeBackend) -> None:
        model = await Llama.load(backend, self.path, self.quantize, only=self.weights)
        stage = kept(backend)["stage"] = await backend.run(Stage, model, self)
        await stage.prepare()


def divide(path: Path, quantize: str | None, count: int, slots: int, capacity: int) -> list[Part]:
    """Equal ranges of layers. The first part also embeds, and the last also chooses."""
    names = list(inspect(path).tensors)
    layer_of = {name: int(found[1]) for name in names if (found := re.search(r"\.(\d+)\.", name))}
    total = max(layer_of.values(), default=-1) + 1
    if not 1 <= count <= total:
        raise ValueError(f"{total} layers cannot be split over {count} workers")
    tied = not any(f"{head}.weight" in names for head in NAMES["head"])

    def belongs(name: str, layers: range) -> bool:
        first, last, stem = layers.start == 0, layers.stop == total, name.rpartition(".")[0]
        if name in layer_of:
            return layer_of[name] in layers
        if stem in NAMES["embedding"]:
            return first or (last and tied)
        return last or stem not in NAMES["norm"] + NAMES["head"]

    ranges = [range(*ends) for ends in pairwise(total * at // count for at in range(count + 1))]
    return [
        Part(path, quantize, layers, tuple(n for n in names if belongs(n, layers)), slots, capacity)
        for layers in ranges
    ]


class Stage:
    """A part at work. Its weights and caches never leave its worker."""

    def __init__(self, model: Llama, part: Part) -> None:
        self._model, self._layers = model, part.layers
        pages = np.arange(part.slots * math.ceil(part.capacity / PAGE_SIZE))
        self._caches = model.new_caches(len(pages), part.layers)
        self._table = model.backend.factory.from_numpy(pages.reshape(part.slots, -1))
        self._lengths = [0] * part.slots
        self._graph: Graph[TensorLike] | None = None

    async def prepare(self) -> None:
        backend, first = self._model.backend, self._layers.start
        if backend.capabilities().supports_graphs:
            width = self._model.weight("attention_norm", first).shape[0]
            x = backend.factory.zeros((1, width)) if first else backend.factory.zeros(1, "int64")
            self._graph = await backend.capture(self._forward, x, self._places(0, 0, 1))

    def _places(self, slot: int, start: int, count: int) -> TensorLike:
        rows = [[slot] * count, range(start, start + count)]
        return self._model.backend.factory.from_numpy(rows, "int64")

    def _forward(self, x: TensorLike, places: TensorLike) -> TensorLike:
        model, layers = self._model, self._layers
        wanted = model.backend.factory.from_numpy([len(x) - 1]) if len(x) > 1 else None
        batch = Batch(x, places[0], places[1], self._table, wanted)
        y = model.run_layers(layers[0], self._caches, x if layers[0] else model.embed(x), batch)
        return model.backend.ops.argmax(y) if layers.stop == model.config.layers else y

    def advance(self, slot: int, start: int, x: Any) -> Any:
        """Takes ids or the stream of the stage before. Gives its own stream, or the next id."""
        if start not in (0, self._lengths[slot]):
            raise RuntimeError("a worker restarted and lost its cache. Start the sequence again")
        if not self._layers.start:
            x = self._model.backend.factory.from_numpy(x, "int64")
        forward = self._graph if self._graph and len(x) == 1 else self._forward
        y = forward(x, self._places(slot, start, len(x)))
        self._lengths[slot] = start + len(x)
        return y.tolist()[0] if self._layers.stop == self._model.config.layers else y


def advance(backend: ComputeBackend, slot: int, start: int, x: Any) -> Any:
    return kept(backend)["stage"].advance(slot, start, x)


class Pipeline:
    """Sends tokens through the parts in turn. Sequences in different slots overlap."""

    def __init__(self, scheduler: Scheduler, parts: Sequence[Part]) -> None:
        self.scheduler, self.parts = scheduler, parts

    async def stream(self, prompt: Sequence[int], slot: int = 0) -> AsyncIterator[int]:
        """The likeliest tokens after a prompt, until the capacity is reached."""
        length = 0
        while length + len(prompt) <= self.parts[0].capacity:
            for start in range(0, len(prompt), PROMPT_CHUNK):
                x: Any = prompt[start : start + PROMPT_CHUNK]
                for part in self.parts:
                    x = await self.scheduler.run(
                        advance,
                        slot,
                        length + start,
                        x,
                        requirements=PIPELINING,
                        weights=part.weights,
                    )
            length, prompt = length + len(prompt), [x]
            yield x


@asynccontextmanager
async def pipeline(
    parts: Sequence[Part], memory_limit: int | str | None = None, address: str | None = None
) -> AsyncIterator[Pipeline]:
    specs = [WorkerSpec(options={"memory_limit": memory_limit}, setup=part.load) for part in parts]
    async with start_workers(specs, address) as workers, Scheduler(workers) as scheduler:
        yield Pipeline(scheduler, parts)


async def generate(options: argparse.Namespace, path: Path) -> None:
    metadata = inspect(path).metadata
    folder = "general.architecture" not in metadata
    vocabulary = Vocabulary.from_folder(path) if folder else Vocabulary.from_gguf(metadata)
    prompt = vocabulary.encode_chat([{"role": "user", "content": options.prompt}])
    capacity = len(prompt) + options.max_tokens - 1
    parts = divide(path, "q8_0" if folder else None, options.workers, 1, capacity)
    async with pipeline(parts, options.memory_limit, options.address) as model:
        decode = vocabulary.decoder(prompt)
        async for token in model.stream(prompt):
            if token in vocabulary.stops:
                break
            show_text(decode(token))
        show_text("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub name, a folder or a GGUF")
    parser.add_argument("--workers", type=int, default=2, metavar="N")
    parser.add_argument("--memory-limit", help="for each worker, such as 110MiB")
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N")
    parser.add_argument("--address", help="of a Ray cluster (default: start a private one)")
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error("--max-tokens must be 1 or more")
    try:
        anyio.run(generate, options, locate(options.model))
    except (treadle.TreadleError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
