"""Generate text with a Llama-family model. The text goes to stdout, and all else to stderr."""

import argparse
import logging
import math
import random
import re
import sys
import time
from pathlib import Path

import anyio

import treadle
from hub import DEFAULT_MODEL, locate
from llama import Conversation, Llama
from vocabulary import Vocabulary

log = logging.getLogger("treadle")

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hub name, a folder or a GGUF")
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=["q8_0", "q4_0", "none"],
        help="for float weights (default: q8_0, but none for a GGUF)",
    )
    parser.add_argument("--backend", help="such as cpu or cuda (default: the best available)")
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N")
    parser.add_argument("--temperature", type=float, default=0, metavar="T", help="0 is greedy")
    parser.add_argument("--raw", action="store_true", help="no chat template; control tokens count")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end of the text")
    options = parser.parse_args()
    if options.max_tokens < 1 or not 0 <= options.temperature < math.inf:
        parser.error("--max-tokens must be 1 or more, and --temperature 0 or more")
    return options


def default_quantization(path: Path) -> str:
    """A GGUF runs as its author made it, whether it is named by its file or by its folder."""
    files = path.iterdir() if path.is_dir() else [path]
    return "q8_0" if any(".safetensors" in file.suffixes for file in files) else "none"


def show_progress(progress: treadle.LoadProgress) -> None:
    if sys.stderr.isatty():
        print(f"{progress.done / progress.total:.0%}", end="\r", file=sys.stderr)


def show_text(text: str) -> None:
    if sys.stdout.isatty():
        text = _TERMINAL_CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)
    print(text, end="", flush=True)


async def generate(options: argparse.Namespace, path: Path, quantize: str) -> None:
    named = options.backend
    backend = treadle.registry.create(named) if named else await treadle.registry.select()
    async with backend:
        log.info("Loading %s on %s", options.model, backend.device_name)
        model = await Llama.load(
            backend, path, None if quantize == "none" else quantize, show_progress
        )
        gguf = model.config.gguf
        vocabulary = Vocabulary.from_gguf(model.metadata) if gguf else Vocabulary.from_folder(path)
        if options.raw:
            prompt = vocabulary.encode(options.prompt)
        else:
            prompt = vocabulary.encode_chat([{"role": "user", "content": options.prompt}])
        context = model.config.context
        if not 0 < len(prompt) <= context:
            raise ValueError(f"the prompt has {len(prompt)} tokens; the model takes 1 to {context}")

        capacity = min(len(prompt) + options.max_tokens - 1, context)
        conversation = Conversation(model, capacity, options.temperature, random.getrandbits(63))
        await conversation.prepare()
        decode = vocabulary.decoder(prompt)
        times = [time.perf_counter()]
        async for token in conversation.stream(prompt):
            times.append(time.perf_counter())
            if token in vocabulary.stops and not options.ignore_eos:
                break
            show_text(decode(token))
        show_text("\n")

    log.info("Prompt: %d tokens, %.0f tokens/s", len(prompt), len(prompt) / (times[1] - times[0]))
    if steps := len(times) - 2:
        log.info("Decode: %d tokens, %.0f tokens/s", steps, steps / (times[-1] - times[1]))


def main() -> None:
    options = parse_arguments()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        path = locate(options.model)
        anyio.run(generate, options, path, options.quantize or default_quantization(path))
    except (BrokenPipeError, KeyboardInterrupt):
        sys.exit(130)
    except (treadle.TreadleError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
