"""Sentence embeddings from a BERT encoder, such as all-MiniLM-L6-v2, on Treadle's public API."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from treadle import ComputeBackend, InvalidArgumentError, TensorLike, Weight

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PASS_TOKENS = 768
"""About how many tokens go through the layers together, so that their activations stay in cache."""


class Bert:
    """Texts lie end to end with no padding, so a text's embedding owes nothing to its batch."""

    def __init__(self, backend: ComputeBackend, folder: Path, prefix: str = "") -> None:
        self.backend, self.prefix = backend, prefix
        self.config: Mapping[str, Any] = json.loads((folder / "config.json").read_bytes())
        for setting, known in ("model_type", "bert"), ("hidden_act", "gelu"):
            if (value := self.config.get(setting)) != known:
                raise ValueError(f"this model's {setting} is {value!r}; the example knows {known}")
        longest = self.config["max_position_embeddings"]
        if (sentences := folder / "sentence_bert_config.json").exists():
            longest = json.loads(sentences.read_bytes())["max_seq_length"]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(longest)

    @classmethod
    async def load(
        cls, backend: ComputeBackend, folder: Path, quantize: str | None = None, prefix: str = ""
    ) -> Self:
        await backend.weights.load(folder, prefix, quantize=quantize)
        return await backend.run(cls, backend, folder, prefix)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, cut to the length that the model was trained on."""
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(list(texts))]

    def embed(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """A unit vector for each list of tokens."""
        if not all(texts):
            raise InvalidArgumentError("a text with no tokens has no embedding")
        vectors = np.empty((len(texts), self.config["hidden_size"]), np.float32)
        lengths = np.array([len(text) for text in texts])
        order = np.argsort(lengths)
        passes = (np.cumsum(lengths[order]) - 1) // PASS_TOKENS
        for number in np.unique(passes):
            chosen = order[passes == number]
            vectors[chosen] = self.forward([texts[at] for at in chosen]).to_numpy()
        return vectors

    def forward(self, texts: Sequence[Sequence[int]]) -> TensorLike:
        ops, tensor = self.backend.ops, self.backend.factory.from_numpy
        runs = [(len(list(run)), length) for length, run in groupby(map(len, texts))]
        x = self.look_up("word", tensor(np.concatenate(texts)))
        x += self.look_up("token_type", tensor([0]))
        x += self.look_up("position", tensor(np.concatenate([range(len(t)) for t in texts])))
        x = self.norm("embeddings", x)
        for layer in (f"encoder.layer.{at}" for at in range(self.config["num_hidden_layers"])):
            h = self.project(f"{layer}.attention.output.dense", self.attend(layer, x, runs))
            x = self.norm(f"{layer}.attention.output", x + h)
            h = ops.gelu(self.project(f"{layer}.intermediate.dense", x))
            x = self.norm(f"{layer}.output", x + self.project(f"{layer}.output.dense", h))
        x = ops.concat([ops.mean(run, 1) for run in self.by_run(x, runs, -1)])
        return x / ops.sqrt(ops.sum(x * x, 1, keepdims=True))

    def attend(self, layer: str, x: TensorLike, runs: Sequence[tuple[int, int]]) -> TensorLike:
        ops, heads = self.backend.ops, self.config["num_attention_heads"]
        q, k, v = (
            self.by_run(self.project(f"{layer}.attention.self.{name}", x), runs, heads, -1)
            for name in ("query", "key", "value")
        )
        attended = (
            ops.attention(*(ops.transpose(each, 1, 2) for each in run))  # type: ignore[arg-type]
            for run in zip(q, k, v, strict=True)
        )
        return ops.concat([ops.transpose(run, 1, 2).reshape((-1, x.shape[1])) for run in attended])

    def by_run(
        self, x: TensorLike, runs: Sequence[tuple[int, int]], *features: int
    ) -> list[TensorLike]:
        """A `[texts, length, *features]` view for each run of texts of one length."""
        parts = self.backend.ops.split(x, [count * length for count, length in runs])
        return [part.reshape((*run, *features)) for part, run in zip(parts, runs, strict=True)]

    def weight(self, name: str) -> Weight:
        return self.backend.weights[self.prefix + name]

    def look_up(self, table: str, ids: TensorLike) -> TensorLike:
        return self.backend.ops.embedding(self.weight(f"embeddings.{table}_embeddings.weight"), ids)

    def project(self, name: str, x: TensorLike) -> TensorLike:
        weight, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return self.backend.ops.linear(x, weight, bias)

    def norm(self, name: str, x: TensorLike) -> TensorLike:
        scale, shift = (self.weight(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        return self.backend.ops.layer_norm(x, scale, shift, self.config["layer_norm_eps"])
