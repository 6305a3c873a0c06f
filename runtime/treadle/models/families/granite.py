"""Granite is Llama with a multiplier on its embeddings, scores, residual branches and logits."""

from pydantic import PositiveFloat

from treadle import KVCache, TensorLike
from treadle.models.decoder import Batch, Block
from treadle.models.families.llama import RENAMES, TINY, Llama, LlamaSettings
from treadle.models.family import register_built_in
from treadle.models.tensors import Tensors


class GraniteSettings(LlamaSettings):
    embedding_multiplier: float = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier


class GraniteBlock:
    def __init__(self, model: "Granite", tensors: Tensors, layer: int) -> None:
        self.attention_norm = model.make_norm(tensors.at("input_layernorm"))
        self.attention = model.make_attention(tensors.at("self_attn"), layer)
        self.mlp_norm = model.make_norm(tensors.at("post_attention_layernorm"))
        self.mlp = model.make_mlp(tensors.at("mlp"), layer)
        self.multiplier = model.settings.residual_multiplier

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        return x + self.attention(self.attention_norm(x), batch, cache) * self.multiplier

    def feed_forward(self, x: TensorLike) -> TensorLike:
        return x + self.mlp(self.mlp_norm(x)) * self.multiplier


class Granite(Llama):
    settings: GraniteSettings

    def make_block(self, tensors: Tensors, layer: int) -> Block:
        return GraniteBlock(self, tensors, layer)

    def embed(self, batch: Batch) -> TensorLike:
        return super().embed(batch) * self.settings.embedding_multiplier

    def logits(self, x: TensorLike) -> TensorLike:
        return super().logits(x) / self.settings.logits_scaling


register_built_in("granite", GraniteSettings, Granite, RENAMES, TINY)
