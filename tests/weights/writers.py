"""Weight files for tests: valid ones from the formats' own packages, odd ones byte by byte."""

import json
import struct

import gguf
import numpy as np
from safetensors.numpy import save_file

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def gaussian(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def write_safetensors(path, tensors, metadata=None):
    save_file(tensors, path, metadata)
    return path


def write_sharded(folder, shards):
    names = [f"model-{at + 1:05}-of-{len(shards):05}.safetensors" for at in range(len(shards))]
    homes = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return [
        write_safetensors(folder / name, shard, {"format": "pt"})
        for name, shard in zip(names, shards, strict=True)
    ]


def write_gguf(path, tensors, describe=lambda writer: None, **options):
    """A tensor is an array, or its bytes and their GGML type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    describe(writer)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def string(text, size="Q"):
    return struct.pack(f"<{size}", len(text)) + text


def gguf_bytes(keys=(), tensors=(), data=b"", version=3, counts=None):
    """A key is (name, type id, value's bytes), and a tensor is (name, dims, type id, offset)."""
    size = "I" if version == 1 else "Q"
    header = struct.pack(f"<4sI2{size}", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    header += b"".join(string(key, size) + struct.pack("<I", kind) + v for key, kind, v in keys)
    for name, dims, *rest in tensors:
        header += string(name, size) + struct.pack(
            f"<I{len(dims)}{size}IQ", len(dims), *dims, *rest
        )
    return header + bytes(-len(header) % 32) + data


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return string(text) + data


def described(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
