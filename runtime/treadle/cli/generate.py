"""Answer a prompt with a language model. The text goes to stdout, and all else to stderr."""

import argparse
import sys
import time
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from treadle.cli.model_options import (
    DEFAULT_MODEL,
    add_model_options,
    count,
    create_backend,
    quantization,
)
from treadle.cli.text import printable, write
from treadle.core.extras import require_extra

if TYPE_CHECKING:
    from treadle.models import LanguageModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt")
    add_model_options(parser)
    parser.add_argument("--max-tokens", type=count, default=256, metavar="N")
    parser.add_argument("--temperature", type=float, default=0, metavar="T", help="0 is greedy")
    parser.add_argument("--seed", type=int, metavar="N", help="default: random")
    parser.add_argument("--raw", action="store_true", help="no chat template; control tokens count")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end of the text")


async def run(options: argparse.Namespace) -> None:
    require_extra("models")
    from treadle.models import LanguageModel, locate

    source = await run_sync(locate, options.model or DEFAULT_MODEL, abandon_on_cancel=True)
    async with await create_backend(options) as backend:
        _tell(f"Loading {source.name} on {backend.device_name}")
        quantize = quantization(options, source.is_gguf)
        async with LanguageModel(backend, source, quantize=quantize, slots=1, warm=False) as llm:
            await _answer(llm, options)


def _prompt(llm: "LanguageModel", options: argparse.Namespace) -> list[int]:
    if not options.raw:
        if llm.tokenizer.has_chat_template:
            return llm.tokenizer.encode_chat([{"role": "user", "content": options.prompt}])
        _tell("This model has no chat template, so it continues the text")
    return llm.tokenizer.encode_prompt(options.prompt)


async def _answer(llm: "LanguageModel", options: argparse.Namespace) -> None:
    prompt = _prompt(llm, options)
    times = [time.perf_counter()]
    async with llm.stream(
        prompt,
        max_tokens=max(1, min(options.max_tokens, llm.context - len(prompt))),
        temperature=options.temperature,
        seed=options.seed,
        ignore_eos=options.ignore_eos,
    ) as pieces:
        async for piece in pieces:
            times.append(time.perf_counter())
            write(piece.text)
    write("\n")
    _tell(f"Prompt: {len(prompt)} tokens, {len(prompt) / (times[1] - times[0]):.0f} tokens/s")
    if decoded := pieces.reply.usage.completion_tokens - 1:
        _tell(f"Decode: {decoded} tokens, {decoded / (times[-1] - times[1]):.0f} tokens/s")


def _tell(message: str) -> None:
    print(printable(message), file=sys.stderr)
