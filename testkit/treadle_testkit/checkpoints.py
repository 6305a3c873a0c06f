"""Tiny random checkpoints of any family, for tests that should download nothing."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from treadle.core.extras import require_extra

require_extra("models", __name__)

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from treadle.models import Decoder, tensor_shapes
from treadle.models.family import find_family

START, PAD, END, TURN = "<s>", "<pad>", "</s>", "<|turn|>"
"""The control tokens, which have ids 0 to 3. Each byte then has a token of its own."""

_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_checkpoint(
    folder: str | PathLike[str], family: str = "llama", seed: int = 0, **settings: Any
) -> Path:
    """Write a Hugging Face folder with a tokenizer. `settings` are keys of its `config.json`."""
    folder, known = Path(folder), find_family(family, "write_checkpoint")
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(is_decoder=issubclass(known.network, Decoder))
    config = {
        "model_type": family,
        "vocab_size": tokenizer.get_vocab_size(),
        "bos_token_id": tokenizer.token_to_id(START),
        "pad_token_id": tokenizer.token_to_id(PAD),
        "eos_token_id": tokenizer.token_to_id(END),
        **known.tiny,
        **settings,
    }
    if "text_config" in config:
        config["text_config"] = {"vocab_size": config.pop("vocab_size"), **config["text_config"]}
    save_file(_random(tensor_shapes(config), seed), folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    about_text: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": START,
        "pad_token": PAD,
        "eos_token": END,
    }
    if issubclass(known.network, Decoder):
        about_text["chat_template"] = _TEMPLATE
    else:
        about_text["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    for name, content in ("config.json", config), ("tokenizer_config.json", about_text):
        (folder / name).write_text(json.dumps(content, indent=2), "utf-8")
    return folder


def _tokenizer(is_decoder: bool) -> Tokenizer:
    controls = [START, PAD, END, TURN]
    tokens = controls + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(controls)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if not is_decoder:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{START} $A {END}",
            pair=f"{START} $A {END} $B:1 {END}:1",
            special_tokens=[(token, tokens.index(token)) for token in (START, END)],
        )
    return tokenizer


def _random(shapes: Mapping[str, tuple[int, ...]], seed: int) -> dict[str, NDArray[np.float32]]:
    """Norms' weights lie around 1, and the rest around 0."""
    tensors = {}
    for name, shape in shapes.items():
        random = np.random.default_rng([seed, *name.encode()])  # So no tensor changes another.
        is_scale = len(shape) == 1 and name.endswith("weight")
        tensors[name] = random.normal(is_scale, 0.15, shape).astype(np.float32)
    return tensors
