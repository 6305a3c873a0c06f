"""Llama on Treadle's public API, from a Hugging Face folder or a GGUF file."""

import json
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from treadle import ComputeBackend, KVCache, LoadProgress, TensorLike, Weight

PAGE_SIZE = 16
PROMPT_CHUNK = 512

# Each weight's name in Hugging Face checkpoints, and in GGUF files.
NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "attention_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "q": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "k": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "v": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "out": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
    "norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
}


@dataclass(frozen=True)
class Config:
    layers: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float
    theta: float
    stretch: Any = 1.0
    """What each rotary frequency is divided by, to lengthen the context."""
    gguf: bool = False
    """GGUF files have their own names, and interleave the rotary pairs."""

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        _require("model_type", config.get("model_type"), "llama")
        _require("hidden_act", config.get("hidden_act", "silu"), "silu")
        heads = config["num_attention_heads"]
        dim = config.get("head_dim") or config["hidden_size"] // heads
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        theta = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
        kind, stretch = rope.get("rope_type", rope.get("type", "default")), rope.get("factor", 1.0)
        _require("rope_type", kind, "default", "linear", "llama3")
        if kind == "llama3":  # Stretch slow rotations, keep fast ones, and blend those between.
            turns = rope["original_max_position_embeddings"] * _frequencies(theta, dim) / math.tau
            band = rope["low_freq_factor"], rope["high_freq_factor"]
            stretch = 1 / np.interp(turns, band, (1 / stretch, 1))
        kv_heads = config.get("num_key_value_heads") or heads
        sizes = config["num_hidden_layers"], kv_heads, dim, config["max_position_embeddings"]
        return cls(*sizes, config["rms_norm_eps"], theta, stretch)

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any], stretch: TensorLike | None) -> Self:
        _require("general.architecture", metadata.get("general.architecture"), "llama")
        llama = {key.removeprefix("llama."): value for key, value in metadata.items()}
        _require("rope.scaling.type", llama.get("rope.scaling.type", "none"), "none", "linear")
        heads = llama["attention.head_count"]
        return cls(
            layers=llama["block_count"],
            kv_heads=llama.get("attention.head_count_kv", heads),
            head_dim=llama.get("attention.key_length", llama["embedding_length"] // heads),
            context=llama["context_length"],
            eps=llama["attention.layer_norm_rms_epsilon"],
            theta=llama.get("rope.freq_base", 10000.0),
            stretch=(llama.get("rope.scaling.factor") or 1.0)
            * (1.0 if stretch is None else stretch.to_numpy()),
            gguf=True,
        )


def _require(setting: str, value: object, *known: str) -> None:
    if value not in known:
        raise ValueError(f"this model's {setting} is {value!r}; the example knows {known}")


def _frequencies(theta: float, dim: int) -> Any:
    return theta ** (np.arange(0, dim, 2) / -dim)


class Batch(NamedTuple):
    """Tokens from any number of sequences, in one flat list."""

    ids: TensorLike
    sequences: TensorLike
    positions: TensorLike
    block_table: TensorLike
    wanted: TensorLike | None = None
    """Which tokens need logits. None means all of them."""


class Llama:
    def __init__(self, backend: ComputeBackend, config: Config, prefix: str = "") -> None:
        self.backend, self.config, self.prefix = backend, config, prefix
        self.metadata: Mapping[str, Any] = {}
        frequencies = _frequencies(config.theta, config.head_dim) / config.stretch
        self.frequencies = backend.factory.from_numpy(frequencies)

    @classmethod
    async def load(
        cls,
        backend: ComputeBackend,
        path: Path,
        quantize: str | None = None,
        progress: Callable[[LoadProgress], object] | None = None,
        prefix: str = "",
        only: Sequence[str] | None = None,
    ) -> Self:
        metadata = await backend.weights.load(
            path, prefix, quantize=quantize, progress=progress, only=only
        )

        def build() -> Any:
            if "general.architecture" in metadata:
                stretch = backend.weights.get(f"{prefix}rope_freqs.weight")
                return cls(backend, Config.from_gguf(metadata, stretch), prefix)
            folder = path if path.is_dir() else path.parent
            settings = json.loads((folder / "config.json").read_bytes())
            return cls(backend, Config.from_hugging_face(settings), prefix)

        try:
            model: Self = await backend.run(build)
        except KeyError as missing:
            raise ValueError(f"the settings of {path} lack {missing}") from None
        model.metadata = metadata
        return model

    def _name(self, weight: str, layer: int = 0) -> str:
        return self.prefix + NAMES[weight][self.config.gguf].format(layer)

    def weight(self, name: str, layer: int = 0) -> Weight:
        return self.backend.weights[f"{self._name(name, layer)}.weight"]

    def project(self, x: TensorLike, name: str, layer: int = 0) -> TensorLike:
        bias = self.backend.weights.get(f"{self._name(name, layer)}.bias")
        return self.backend.ops.linear(x, self.weight(name, layer), bias)

    def norm(self, x: TensorLike, name: str, layer: int = 0) -> TensorLike:
        return self.backend.ops.rms_norm(x, self.weight(name, layer), self.config.eps)

    def feed_forward(self, x: TensorLike, layer: int) -> TensorLike:
        gate, up = self.project(x, "gate", layer), self.project(x, "up", layer)
        return self.project(self.backend.ops.silu(gate) * up, "down", layer)

    def new_caches(self, pages: int, layers: range | None = None) -> list[KVCache]:
        """One per layer. Beside quantized weights, float16 keys and values lose next to nothing."""
        config, layers = self.config, layers or range(self.config.layers)
        dtype = "float16" if hasattr(self.weight("q", layers[0]), "qtype") else "float32"
        return [
            self.backend.factory.kv_cache(pages, PAGE_SIZE, config.kv_heads, config.head_dim, dtype)
            for _ in layers
        ]

    def attend(self, x: TensorLike, layer: int, cache: KVCache, batch: Batch) -> TensorLike:
        ops, heads = self.backend.ops, (len(x), -1, self.config.head_dim)
        q, k, v = (self.project(x, name, layer).reshape(heads) for name in "qkv")
        q, k = (
            ops.rope(each, batch.positions, self.config.theta, self.config.gguf, self.frequencies)
            for each in (q, k)
        )
        places = batch.block_table, batch.sequences, batch.positions
        ops.write_kv(cache, k, v, *places)
        return ops.paged_attention(q, cache, *places).reshape((len(x), -1))

    def forward(self, caches: Sequence[KVCache], batch: Batch) -> TensorLike:
        """Add the batch to the caches, and return the logits of the tokens that want them."""
        return self.run_layers(0, caches, self.embed(batch.ids), batch)

    def embed(self, ids: TensorLike) -> TensorLike:
        return self.backend.ops.embedding(self.weight("embedding"), ids)

    def run_layers(
        self, first: int, caches: Sequence[KVCache], stream: TensorLike, batch: Batch
    ) -> TensorLike:
        """Run a layer for each cache. The model's last gives logits, and any other its stream."""
        ops, end = self.backend.ops, first + len(caches)
        for layer, cache in enumerate(caches, first):
            attended = self.attend(self.norm(stream, "attention_norm", layer), layer, cache, batch)
            if layer == self.config.layers - 1 and batch.wanted is not None:
                attended, stream = (ops.embedding(x, batch.wanted) for x in (attended, stream))
            stream = stream + self.project(attended, "out", layer)
            stream = stream + self.feed_forward(self.norm(stream, "mlp_norm", layer), layer)
        if end < self.config.layers:
            return stream
        tied = f"{self._name('head')}.weight" not in self.backend.weights
        return self.project(self.norm(stream, "norm"), "embedding" if tied else "head")


def _choose(
    model: Llama,
    caches: Sequence[KVCache],
    table: TensorLike,
    columns: TensorLike,
    temperature: float,
    seed: int,
) -> TensorLike:
    """Take in the tokens of `columns`, and draw the one that follows."""
    backend, count = model.backend, columns.shape[1]
    wanted = backend.factory.from_numpy([count - 1]) if count > 1 else None
    logits = model.forward(caches, Batch(columns[0], columns[1], columns[2], table, wanted))
    return backend.ops.sample(logits, seed, columns[2, -1:], temperature)


class Conversation:
    """One sequence of up to `capacity` tokens. After `prepare`, it runs as fused graphs."""

    def __init__(self, model: Llama, capacity: int, temperature: float = 0, seed: int = 0) -> None:
        self.model, self.capacity, self.length = model, capacity, 0
        self.temperature, self.seed = temperature, seed
        pages = -(-capacity // PAGE_SIZE)
        self._caches = model.new_caches(pages)
        self._table = model.backend.factory.from_numpy(np.arange(pages)[None])
        self._step: Callable[..., TensorLike] = partial(_choose, model, self._caches, self._table)

    def _columns(self, ids: Sequence[int]) -> TensorLike:
        """The next tokens' ids, sequences and positions."""
        positions = range(self.length, self.length + len(ids))
        return self.model.backend.factory.from_numpy([ids, [0] * len(ids), positions], "int64")

    def logits(self, ids: Sequence[int]) -> TensorLike:
        """Take in tokens, and return the logits after each."""
        columns = self._columns(ids)
        logits = self.model.forward(
            self._caches, Batch(columns[0], columns[1], columns[2], self._table)
        )
        self.length += len(ids)
        return logits

    def next_token(self, ids: Sequence[int]) -> int:
        """Take in at least one token, and choose the one that follows."""
        for start in range(0, len(ids), PROMPT_CHUNK):
            chunk = ids[start : start + PROMPT_CHUNK]
            token: int = self._step(self._columns(chunk), self.temperature, self.seed).item()
            self.length += len(chunk)
        return token

    async def prepare(self) -> None:
        """Compile the step, where the backend can. Each new length of chunk is then captured."""
        backend = self.model.backend
        if backend.capabilities().supports_graphs:
            self._step = backend.compile(self._step)

    async def stream(self, prompt: Sequence[int]) -> AsyncIterator[int]:
        """The tokens that follow a prompt, until the capacity is reached."""
        while self.length + len(prompt) <= self.capacity:
            prompt = [await self.model.backend.run(self.next_token, prompt)]
            yield prompt[0]
