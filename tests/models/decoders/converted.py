"""Rebuilding the files of llama.cpp's converter, from the recording of what it did."""

import gguf
import numpy as np
from safetensors.numpy import load_file

from models.decoders.cases import CONVERTED
from models.decoders.running import recorded


def _permute(tensor, heads):
    halves = tensor.reshape(heads, 2, -1, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


STEPS = {
    "copy": lambda tensor: tensor,
    "transpose": np.transpose,
    "add 1": lambda tensor: tensor + 1,
    "permute 2 heads": lambda tensor: _permute(tensor, 2),
    "permute 4 heads": lambda tensor: _permute(tensor, 4),
}


def sources(folder):
    """A checkpoint's tensors, with the experts stacked under names that have `*` for a number."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts.0." in name]:
        stack = name.replace(".experts.0.", ".experts.*.")
        names = [stack.replace("*", str(expert)) for expert in range(len(tensors))]
        tensors[stack] = np.stack([tensors[each] for each in names if each in tensors])
    return tensors


def rebuild(folder, record):
    """`{}` in a recorded name stands for each layer's number."""
    given, tensors = sources(folder), {}
    layers = next(n for key, n in record["metadata"].items() if key.endswith(".block_count"))
    for name, origin in record["tensors"].items():
        if isinstance(origin, list):
            tensors[name] = np.array(origin, np.float32)
            continue
        source, step = origin.split(": ")
        for layer in range(layers if "{}" in name else 1):
            tensors[name.format(layer)] = STEPS[step](given[source.format(layer)])
    return tensors


def converted(folder, case):
    """The metadata and the tensors of a case's GGUF."""
    record = recorded()["gguf"][case]
    return dict(record["metadata"]), rebuild(CONVERTED[case].write(folder / "source"), record)


def write_gguf(folder, metadata, tensors):
    """A tensor is an array, or its bytes and their GGML type."""
    writer = gguf.GGUFWriter(folder / "model.gguf", metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"
