"""The models that benchmarks share, made on first use. llama.cpp itself quantizes the GGUFs."""

import ctypes
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import platformdirs
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from benchmarks import llama_peer
from treadle import DataType
from treadle.cli.model_options import DEFAULT_MODEL
from treadle.models import locate, tensor_shapes

FOLDER = platformdirs.user_cache_path("treadle-benchmarks")

MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def _gguf_tensors(
    tensors: Mapping[str, Any], settings: Mapping[str, Any]
) -> Iterator[tuple[str, NDArray[Any]]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings["num_hidden_layers"])
    head_dim = settings["hidden_size"] // settings["num_attention_heads"]
    for name, array in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Interleave each head's two halves.
            halves = array.reshape(-1, 2, head_dim // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        yield str(names.get_name(name, [".weight"])), array


def _random_tensors(settings: Mapping[str, Any]) -> dict[str, Any]:
    generator, tensors = np.random.default_rng(0), {}
    for name, shape in tensor_shapes(settings).items():
        tensors[name] = np.ones(shape, np.float32)
        if len(shape) > 1:
            tensors[name] = (generator.standard_normal(shape, np.float32) * 0.02).astype("f2")
    return tensors


def model_folder(name: str) -> Path:
    """As transformers saves it. See `model_file` for the names."""
    if name != "1B":
        return locate(MEDIUM_MODEL if name == "SmolLM2-360M" else DEFAULT_MODEL).download()
    path = FOLDER / name
    if not path.exists():
        draft = shutil.copytree(model_folder("SmolLM2"), FOLDER / "1B.part", dirs_exist_ok=True)
        settings = json.loads((draft / "config.json").read_bytes()) | LLAMA_1B
        (draft / "config.json").write_text(json.dumps(settings))
        save_file(_random_tensors(settings), draft / "model.safetensors")
        draft.replace(path)
    return path


def _write(path: Path, name: str) -> None:
    source = locate(model_folder(name))
    settings, tokenizer, chat = (
        source.json(f"{file}.json") for file in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(settings["num_hidden_layers"])
    writer.add_context_length(settings["max_position_embeddings"])
    writer.add_embedding_length(settings["hidden_size"])
    writer.add_feed_forward_length(settings["intermediate_size"])
    writer.add_head_count(settings["num_attention_heads"])
    writer.add_head_count_kv(settings["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    writer.add_rope_freq_base(settings["rope_theta"])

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
    real, tensors = name != "1B", load_file(source.download() / "model.safetensors")
    for tensor, array in _gguf_tensors(tensors, settings):
        writer.add_tensor(tensor, array.astype(np.float32) if real else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def model_file(name: str, kind: str = "float") -> Path:
    """`name` is "SmolLM2", "SmolLM2-360M", or "1B" for that shape with random weights.

    `kind` is like "Q4_K_M".
    """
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
