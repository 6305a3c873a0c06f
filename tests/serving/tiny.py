"""Small random models, laid out as Hugging Face folders. Their words are w0, w1 and so on."""

import json
import math

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from llama import NAMES

WORDS, WIDTH, INNER, HEADS, END = 96, 64, 128, 4, 0
CONTROL = "<|turn|>"


def text(ids):
    return " ".join(f"w{each}" for each in ids)


def _write(folder, shapes, config):
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        tensors[name] = random.normal(is_scale, 0.15, shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({f"w{at}": at for at in range(WORDS)}, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([CONTROL])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "max_position_embeddings": 256}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    return folder


def write_llama(folder, layers=4):
    shapes = dict.fromkeys(NAMES, (WIDTH,)) | dict.fromkeys(("q", "out"), (WIDTH, WIDTH))
    shapes |= dict.fromkeys("kv", (WIDTH // 2, WIDTH)) | {"down": (WIDTH, INNER)}
    shapes |= dict.fromkeys(("gate", "up"), (INNER, WIDTH))
    shapes |= dict.fromkeys(("embedding", "head"), (WORDS, WIDTH))
    named = {
        f"{NAMES[role][0].format(layer)}.weight": shape
        for role, shape in shapes.items()
        for layer in range(layers)
    }
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    config = {"model_type": "llama", "num_hidden_layers": layers, "num_key_value_heads": HEADS // 2}
    return _write(folder, named, config | {"rms_norm_eps": 1e-5, "eos_token_id": END})


def write_bert(folder, layers=2):
    tables = {"word": WORDS, "position": 256, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
    parts = {"embeddings.LayerNorm": (WIDTH,)}
    for layer in (f"encoder.layer.{at}" for at in range(layers)):
        for name in "self.query", "self.key", "self.value", "output.dense":
            parts[f"{layer}.attention.{name}"] = WIDTH, WIDTH
        parts[f"{layer}.intermediate.dense"] = INNER, WIDTH
        parts[f"{layer}.output.dense"] = WIDTH, INNER
        parts[f"{layer}.attention.output.LayerNorm"] = parts[f"{layer}.output.LayerNorm"] = (WIDTH,)
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    config = {"model_type": "bert", "hidden_act": "gelu", "num_hidden_layers": layers}
    return _write(folder, shapes, config | {"layer_norm_eps": 1e-12})


def plain_bert(folder, ids):
    """The published formulas, for one text, in float64."""
    weights = load_file(folder / "model.safetensors")

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": range(len(ids)), "token_type": [0]}
    x = sum(weights[f"embeddings.{k}_embeddings.weight"][at].astype("f8") for k, at in rows.items())
    x = norm("embeddings", x)
    for layer in "encoder.layer.0", "encoder.layer.1":
        q, k, v = (
            dense(f"{layer}.attention.self.{name}", x).reshape(len(ids), HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[2]))
        h = np.einsum("hqk,khd->qhd", scores / scores.sum(2, keepdims=True), v).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", h))
        h = dense(f"{layer}.intermediate.dense", x)
        h *= (1 + np.vectorize(math.erf)(h / math.sqrt(2))) / 2
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", h))
    return x.mean(0) / np.linalg.norm(x.mean(0))
