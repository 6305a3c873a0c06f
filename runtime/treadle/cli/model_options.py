"""The flags of the commands that run a model."""

import argparse

from treadle import registry
from treadle_interfaces import ComputeBackend

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def count(text: str) -> int:
    """The type of a flag that takes a whole number from 1."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"a Hub name, a folder or a GGUF ({DEFAULT_MODEL})")
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=["q8_0", "int8", "q4_0", "q4_k", "none"],
        help="for the language model's float weights (default: q8_0, but none for a GGUF)",
    )
    parser.add_argument("--backend", help="such as cpu or cuda (default: the best available)")
    parser.add_argument("--memory-limit", help="such as 4GiB")


def quantization(options: argparse.Namespace, is_gguf: bool) -> str | None:
    """By default a GGUF runs as its author made it."""
    chosen: str = options.quantize or ("none" if is_gguf else "q8_0")
    return None if chosen == "none" else chosen


async def create_backend(options: argparse.Namespace) -> ComputeBackend:
    limit = {"memory_limit": options.memory_limit} if options.memory_limit else {}
    return registry.create(options.backend or (await registry.select()).name, **limit)
