"""List a model's metadata and tensors, and the memory that it needs, without loading it."""

import argparse
import reprlib

from treadle.cli.text import print_table
from treadle.core.sizes import readable
from treadle.weights import inspect

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a GGUF or safetensors file, or a folder")
    parser.add_argument("--quantize", metavar="TYPE", help="as if loaded with this, such as q8_0")


async def run(options: argparse.Namespace) -> None:
    model = inspect(options.file, quantize=options.quantize)
    if model.metadata:
        print_table(
            (
                key,
                _BRIEF.repr(value)
                + (f" ({len(value):,} values)" if isinstance(value, list) else ""),
            )
            for key, value in model.metadata.items()
        )
        print()
    tensors = (
        (name, list(tensor.shape), tensor.file_type, tensor.loads_as, readable(tensor.memory))
        for name, tensor in model.tensors.items()
    )
    print_table([("tensor", "shape", "in the file", "loads as", "memory"), *tensors])
    print(
        f"\n{len(model.tensors):,} tensors, {model.parameters:,} parameters, "
        f"{readable(model.file_nbytes)} in the file, about {readable(model.memory)} in memory"
    )
