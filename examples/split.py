"""Run a model that is too large for one worker, with a range of its layers on each of several.

python examples/split.py "What is a treadle?" --workers 2 --memory-limit 110MiB
"""

import argparse
import math
import re
import secrets
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import anyio

import treadle
from treadle import ComputeBackend, DataType
from treadle.cli.text import write
from treadle.models import Decoder, Piece, Prompt, Tokenizer, locate, read_checkpoint
from treadle.models.generation import (
    PAGE_SIZE,
    Capacity,
    Draws,
    Engine,
    Runner,
    Share,
    Step,
    pack,
    read_defaults,
)
from treadle.serving import Scheduler, kept
from treadle.serving.cluster import WorkerSpec, start_workers

PIPELINING = treadle.BackendRequirements(features=["pipeline_parallelism"])


@dataclass(frozen=True)
class Part:
    """One worker's share of a model. Its weights and caches never leave that worker."""

    source: str
    quantize: str | None
    layers: range
    weights: list[str]
    pages: int

    async def load(self, backend: ComputeBackend) -> None:
        checkpoint = read_checkpoint(self.source, Decoder, quantize=self.quantize)
        stack = kept(backend)["loaded"] = AsyncExitStack()  # Open for as long as the worker lives.
        loading = checkpoint.loaded(backend, progress=False, only=self.weights, prefix="")
        decoder = await stack.enter_async_context(loading)
        dtype = DataType.FLOAT16 if checkpoint.is_quantized else decoder.tensors.dtype
        tokenizer = await Tokenizer.load(self.source)
        sizes = self.pages, dtype, tokenizer.size, self.layers
        runner = await backend.run(Runner, decoder, *sizes, tokenizer.unused_ids)
        kept(backend).update(runner=runner, identity=secrets.token_hex())


def weights_of(layers: range, names: Sequence[str], count: int) -> list[str]:
    """The first part also embeds. The last also has the final norm, and the head or its twin."""
    is_first, is_last = layers.start == 0, layers.stop == count
    is_tied = "lm_head.weight" not in names

    def belongs(name: str) -> bool:
        if layer := re.search(r"\.(\d+)\.", name):
            return int(layer[1]) in layers
        if re.search("embed|wte|wpe", name):
            return is_first or (is_last and is_tied)
        return is_last

    return list(filter(belongs, names))


def identify(backend: ComputeBackend) -> Any:
    return kept(backend)["identity"]


def advance(backend: ComputeBackend, step: Step, salts: set[str], x: Any, is_last: bool) -> Any:
    """Takes the stream of the part before. Gives its own, or in the last part the next tokens."""
    if any(identify(backend) not in salt for salt in salts):
        raise RuntimeError("a worker restarted and lost its cache. Start the sequence again")
    runner = kept(backend)["runner"]
    return runner.draw(step, x) if is_last else runner.pass_on(step, x)


class Pipeline:
    """Sends each of an engine's steps through the parts in turn."""

    engine: Engine

    def __init__(self, scheduler: Scheduler, parts: Sequence[Part]) -> None:
        self.scheduler, self.parts = scheduler, parts

    async def _run(self, part: Part, job: Any, *args: Any) -> Any:
        return await self.scheduler.run(job, *args, requirements=PIPELINING, weights=part.weights)

    async def step(self, shares: Sequence[Share]) -> Draws:
        step, x = await anyio.to_thread.run_sync(pack, shares), None
        salts = {share.generation.options.cache_salt for share in shares}
        for part in self.parts[:-1]:
            x = await self._run(part, advance, step, salts, x, False)
        draws: Draws = await self._run(self.parts[-1], advance, step, salts, x, True)
        return draws

    async def stream(self, prompt: Prompt, max_tokens: int) -> AsyncIterator[Piece]:
        # The salt names the workers' processes, so no page is reused once one has restarted.
        salt = " ".join([await self._run(part, identify) for part in self.parts])
        async with self.engine.stream(prompt, max_tokens=max_tokens, cache_salt=salt) as pieces:
            async for piece in pieces:
                yield piece


@asynccontextmanager
async def pipeline(
    source: str,
    quantize: str | None,
    count: int,
    context: int,
    slots: int = 1,
    memory_limit: int | str | None = None,
    address: str | None = None,
) -> AsyncIterator[Pipeline]:
    """`count` workers with equal ranges of layers, for `slots` sequences of `context` tokens."""
    checkpoint, tokenizer = read_checkpoint(source, Decoder), await Tokenizer.load(source)
    total, sizes = len(checkpoint.network.blocks), checkpoint.network.sizes
    if not 1 <= count <= total:
        raise ValueError(f"{total} layers cannot be split over {count} workers")
    pages, parts = slots * math.ceil(context / PAGE_SIZE), []
    for start, stop in pairwise(total * at // count for at in range(count + 1)):
        weights = weights_of(range(start, stop), list(checkpoint.recipes), total)
        parts.append(Part(source, quantize, range(start, stop), weights, pages))
    specs = [WorkerSpec(options={"memory_limit": memory_limit}, setup=part.load) for part in parts]
    capacity = Capacity(min(context, sizes.context), pages, slots)
    defaults = read_defaults(checkpoint.source)
    async with start_workers(specs, address) as workers, Scheduler(workers) as scheduler:
        model = Pipeline(scheduler, parts)
        async with Engine(model.step, tokenizer, sizes, capacity, defaults) as model.engine:
            yield model


async def main(options: argparse.Namespace) -> None:
    source = locate(options.model)
    path, quantize = str(source.download()), None if source.is_gguf else "q8_0"
    prompt = Tokenizer.read(source).encode_chat([{"role": "user", "content": options.prompt}])
    context, where = len(prompt) + options.max_tokens, (options.memory_limit, options.address)
    async with pipeline(path, quantize, options.workers, context, 1, *where) as model:
        async for piece in model.stream(prompt, options.max_tokens):
            write(piece.text)
        write("\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Split a model's layers over Ray workers.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=2, metavar="N")
    parser.add_argument("--memory-limit", help="for each worker, such as 110MiB")
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N")
    parser.add_argument("--address", help="of a Ray cluster (default: start a private one)")
    try:
        anyio.run(main, parser.parse_args())
    except (treadle.TreadleError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
