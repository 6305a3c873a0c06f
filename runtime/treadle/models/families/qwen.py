"""Qwen2 is Llama with biases on q, k and v. Qwen3 normalizes their heads, and may have experts."""

from typing import ClassVar, Self

from pydantic import model_validator

from treadle.models.decoder_layers import MixtureOfExperts
from treadle.models.decoder_settings import (
    Biases,
    ExpertCount,
    HeadDim,
    RotarySettings,
    WindowSettings,
)
from treadle.models.families.llama import RENAMES, TINY, Llama
from treadle.models.family import register_built_in
from treadle.models.layers import Layer
from treadle.models.settings import LayerCount, Size, require_at_most
from treadle.models.tensors import Tensors


class Qwen2Settings(WindowSettings):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28
    """How many of the first layers see everything."""

    @property
    def biases(self) -> Biases:
        return Biases(qkv=True)

    @property
    def stated_window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides_by_default(self, layer: int) -> bool:
        return super().slides_by_default(layer) and layer >= self.max_window_layers


class Qwen3Settings(Qwen2Settings):
    head_dim: HeadDim = 128
    attention_bias: bool = False

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, out=self.attention_bias)


class Qwen3MoeSettings(RotarySettings):
    vocab_size: Size = 151936
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: LayerCount = 24
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    num_experts: ExpertCount = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    synonyms: ClassVar = {"num_local_experts": "num_experts"}

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, out=self.attention_bias)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def has_experts(self, layer: int) -> bool:
        is_due = (layer + 1) % self.decoder_sparse_step == 0
        return is_due and self.num_experts > 0 and layer not in (self.mlp_only_layers or ())

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts:
            require_at_most(self, "num_experts_per_tok", "num_experts")
        return self


class Qwen3(Llama):
    norms_heads = True


class Qwen3Moe(Qwen3):
    settings: Qwen3MoeSettings

    def make_mlp(self, tensors: Tensors, layer: int) -> Layer:
        settings = self.settings
        if not settings.has_experts(layer):
            return super().make_mlp(tensors, layer)
        return MixtureOfExperts(
            tensors,
            settings.hidden_size,
            settings.moe_intermediate_size,
            settings.hidden_act,
            experts=settings.num_experts,
            chosen=settings.num_experts_per_tok,
            renormalize=settings.norm_topk_prob,
        )


_TINY_MOE = {**TINY, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

register_built_in("qwen2", Qwen2Settings, Llama, RENAMES, TINY)
register_built_in("qwen3", Qwen3Settings, Qwen3, RENAMES, {**TINY, "head_dim": 16})
register_built_in("qwen3_moe", Qwen3MoeSettings, Qwen3Moe, RENAMES, _TINY_MOE)
