"""List a model's metadata and tensors, and the memory that it needs, without loading it."""

import argparse
import reprlib

from treadle.cli.text import print_table
from treadle.core.extras import names_onnx, require_extra
from treadle.core.sizes import readable
from treadle.weights import inspect

_COLUMNS = "tensor", "shape", "in the file", "loads as", "memory"
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a GGUF, safetensors or ONNX file, or a folder"
    )
    parser.add_argument("--quantize", metavar="TYPE", help="as if loaded with this, such as q8_0")


def _brief(value: object) -> str:
    text = _BRIEF.repr(value)
    return f"{text} ({len(value):,} values)" if isinstance(value, list) else text


def _inspect_onnx(options: argparse.Namespace) -> None:
    require_extra("onnx")
    from treadle.models.onnx.summary import summarize

    model = summarize(options.file, options.quantize)
    inputs = [("input", *each) for each in model.inputs.items()]
    print_table([*inputs, *(("output", *each) for each in model.outputs.items())])
    print()
    print_table([("operator", "nodes"), *sorted(model.operators.items())])
    print()
    tensors = (
        (each.name, list(each.shape), each.file_type, each.loads_as, readable(each.memory))
        for each in model.weights
    )
    print_table([_COLUMNS, *tensors])
    print(f"\n{len(model.weights):,} tensors, about {readable(model.memory)} in memory")


async def run(options: argparse.Namespace) -> None:
    if names_onnx(options.file):
        _inspect_onnx(options)
        return
    model = inspect(options.file, quantize=options.quantize)
    if model.metadata:
        print_table((key, _brief(value)) for key, value in model.metadata.items())
        print()
    tensors = (
        (name, list(tensor.shape), tensor.file_type, tensor.loads_as, readable(tensor.memory))
        for name, tensor in model.tensors.items()
    )
    print_table([_COLUMNS, *tensors])
    print(
        f"\n{len(model.tensors):,} tensors, {model.parameters:,} parameters, "
        f"{readable(model.file_nbytes)} in the file, about {readable(model.memory)} in memory"
    )
