"""Cohere's Command R: one norm with no bias before a parallel block, and interleaved rope."""

from typing import Literal

from treadle import TensorLike, models
from treadle.models import Biases, Tensors
from treadle.models.families import llama
from treadle.models.layers import Layer, LayerNorm


class CohereSettings(models.RotarySettings):
    layer_norm_eps: float = 1e-5
    logit_scale: float = 0.0625
    rope_theta: float = 500000.0
    attention_bias: bool = False
    tie_word_embeddings: bool = True
    use_qk_norm: Literal[False] = False

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, out=self.attention_bias)


class Cohere(llama.Llama):
    settings: CohereSettings
    interleaves_rope = True

    def make_norm(self, tensors: Tensors, width: int | None = None) -> Layer:
        settings = self.settings
        return LayerNorm(tensors, settings.hidden_size, settings.layer_norm_eps, bias=False)

    def make_block(self, tensors: Tensors, layer: int) -> models.Block:
        norm = self.make_norm(tensors.at("input_layernorm"))
        attention = self.make_attention(tensors.at("self_attn"), layer)
        return models.ParallelBlock(norm, attention, norm, self.make_mlp(tensors.at("mlp"), layer))

    def logits(self, x: TensorLike) -> TensorLike:
        return super().logits(x) * self.settings.logit_scale


models.register(models.Family("cohere", CohereSettings, Cohere, tiny=llama.TINY))
