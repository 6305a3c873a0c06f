"""The GGUF files that benchmarks share, made on first use and quantized by llama.cpp itself."""

import ctypes
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import platformdirs
from numpy.typing import NDArray
from safetensors.numpy import load_file

from benchmarks import llama_peer
from hub import DEFAULT_MODEL, locate
from llama import NAMES, Config
from treadle import DataType

FOLDER = platformdirs.user_cache_path("treadle-benchmarks")

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def _gguf_tensors(tensors: Mapping[str, Any], config: Config) -> Iterator[tuple[str, NDArray[Any]]]:
    for role, (theirs, ours) in NAMES.items():
        for layer in range(config.layers if "{}" in ours else 1):
            if (array := tensors.get(f"{theirs.format(layer)}.weight")) is None:
                continue
            if role in ("q", "k"):  # Interleave each head's two halves.
                halves = array.reshape(-1, 2, config.head_dim // 2, array.shape[1])
                array = halves.swapaxes(1, 2).reshape(array.shape)
            yield f"{ours.format(layer)}.weight", array


def _random_tensors(settings: Mapping[str, Any], config: Config) -> dict[str, Any]:
    width, inner = settings["hidden_size"], settings["intermediate_size"]
    rows = {"embedding": settings["vocab_size"], "q": width, "out": width, "gate": inner}
    rows |= {"up": inner, "k": config.kv_heads * config.head_dim}
    shapes = {role: (count, width) for role, count in rows.items()} | {"down": (width, inner)}
    shapes["v"] = shapes["k"]
    generator, tensors = np.random.default_rng(0), {}
    for role, (name, _) in NAMES.items():
        for layer in range(0 if role == "head" else config.layers if "{}" in name else 1):
            array = np.ones(width, np.float32)
            if role in shapes:
                array = (generator.standard_normal(shapes[role], np.float32) * 0.02).astype("f2")
            tensors[f"{name.format(layer)}.weight"] = array
    return tensors


def _write(path: Path, name: str) -> None:
    folder = locate(DEFAULT_MODEL)
    settings, tokenizer, chat = (
        json.loads((folder / f"{file}.json").read_bytes())
        for file in ("config", "tokenizer", "tokenizer_config")
    )
    settings |= LLAMA_1B if name == "1B" else {}
    config, writer = Config.from_hugging_face(settings), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(settings["hidden_size"])
    writer.add_feed_forward_length(settings["intermediate_size"])
    writer.add_head_count(settings["num_attention_heads"])
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(config.theta)

    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    tokens += [f"<unused{at}>" for at in range(len(tokens), settings["vocab_size"])]
    controls = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if at in controls else kinds.NORMAL for at in range(len(tokens))]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(settings["bos_token_id"])
    writer.add_eos_token_id(settings["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    _ = DataType.BFLOAT16.numpy  # Teaches NumPy the name that safetensors asks it for.
    real = name != "1B"
    tensors = load_file(folder / "model.safetensors") if real else _random_tensors(settings, config)
    for tensor, array in _gguf_tensors(tensors, config):
        writer.add_tensor(tensor, array.astype(np.float32) if real else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def model_file(name: str, kind: str = "float") -> Path:
    """`name` is "SmolLM2", or "1B" for that shape with random weights. `kind` is like "Q4_K_M"."""
    path = FOLDER / f"{name}-{kind}.gguf"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        if kind == "float":
            _write(draft, name)
        else:
            llama_peer.start()
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            source = bytes(model_file(name))
            if llama_cpp.llama_model_quantize(source, bytes(draft), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp could not quantize {name} to {kind}")
        draft.replace(path)
    return path
