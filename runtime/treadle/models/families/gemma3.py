"""Gemma 3 has a norm on both sides of each branch, and local layers with a rope of their own."""

import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from treadle import KVCache, TensorLike
from treadle.models.decoder import Batch, Block
from treadle.models.decoder_settings import (
    Biases,
    DecoderSettings,
    HeadDim,
    LayerType,
    WindowSettings,
)
from treadle.models.families.llama import RENAMES, TINY, Llama
from treadle.models.family import register_built_in
from treadle.models.layers import Activation, Layer, RMSNorm
from treadle.models.rope import LongRope, Rope, Rotary
from treadle.models.settings import LayerCount, Size
from treadle.models.tensors import Tensors


class Gemma3Settings(WindowSettings):
    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: HeadDim = 256
    hidden_act: Annotated[Activation, Field(alias="hidden_activation")] = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: Size = 6
    """One layer in so many sees everything."""
    rope_parameters: dict[LayerType, dict[str, Any] | None] | None = None  # type: ignore[assignment]
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    final_logit_softcapping: PositiveFloat | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, out=self.attention_bias)

    @property
    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    @cached_property
    def rope(self) -> Rope:
        return self._rope_of("full_attention", self.rope_theta, self.rope_scaling or {})

    @cached_property
    def local_rope(self) -> Rope:
        return self._rope_of("sliding_attention", self.rope_local_base_freq, {})

    def _rope_of(self, layer_type: LayerType, theta: float, scaling: dict[str, Any]) -> Rope:
        stated = (self.rope_parameters or {}).get(layer_type) or {"rope_type": "default"}
        # transformers does not look for `truncate` in the rope of a type of layer.
        return self.complete_rope({"rope_theta": theta, **stated, **scaling, "truncate": True})

    @model_validator(mode="after")
    def _check_ropes(self) -> Self:
        if self.rope_scaling and "rope_type" not in self.rope_scaling:
            # Versions of transformers disagree on whether the older `type` counts here.
            raise ValueError("rope_scaling must name its rope_type")
        if isinstance(self.local_rope, LongRope):
            raise ValueError("rope_parameters: cannot run longrope in sliding_attention layers")
        return self


class Gemma3Block:
    def __init__(self, model: "Gemma3", tensors: Tensors, layer: int) -> None:
        self.before_attention = model.make_norm(tensors.at("input_layernorm"))
        self.attention = model.make_attention(tensors.at("self_attn"), layer)
        self.after_attention = model.make_norm(tensors.at("post_attention_layernorm"))
        self.before_mlp = model.make_norm(tensors.at("pre_feedforward_layernorm"))
        self.mlp = model.make_mlp(tensors.at("mlp"), layer)
        self.after_mlp = model.make_norm(tensors.at("post_feedforward_layernorm"))

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        return x + self.after_attention(self.attention(self.before_attention(x), batch, cache))

    def feed_forward(self, x: TensorLike) -> TensorLike:
        return x + self.after_mlp(self.mlp(self.before_mlp(x)))


class Gemma3(Llama):
    settings: Gemma3Settings
    norms_heads = True
    fits_float16 = False

    def __init__(self, tensors: Tensors, settings: Gemma3Settings) -> None:
        local = tensors.at("model.rotary_emb_local")
        self.local_rotary = Rotary(local, settings.local_rope, settings.head_dim)
        super().__init__(tensors, settings)

    def make_block(self, tensors: Tensors, layer: int) -> Block:
        return Gemma3Block(self, tensors, layer)

    def make_norm(self, tensors: Tensors, width: int | None = None) -> Layer:
        """It scales by 1 + weight. A GGUF has the 1 added already."""
        settings, offset = self.settings, 0.0 if tensors.layout.is_gguf else 1.0
        return RMSNorm(tensors, width or settings.hidden_size, settings.rms_norm_eps, offset)

    def rotary_of(self, layer: int) -> Rotary:
        return self.local_rotary if self.settings.slides(layer) else self.rotary

    def embed(self, batch: Batch) -> TensorLike:
        return super().embed(batch) * math.sqrt(self.settings.hidden_size)

    def logits(self, x: TensorLike) -> TensorLike:
        logits, cap = super().logits(x), self.settings.final_logit_softcapping
        return logits if cap is None else self.ops.tanh(logits / cap) * cap


class _TextOfMultimodal(Gemma3Settings):
    final_logit_softcapping: None = None
    """transformers leaves it out of a multimodal model, and llama.cpp does not."""


class MultimodalSettings(DecoderSettings):
    text_config: _TextOfMultimodal
    tie_word_embeddings: bool | None = True


class MultimodalGemma3(Gemma3):
    """Only the text model, which is all that text passes through."""

    def __init__(self, tensors: Tensors, settings: MultimodalSettings) -> None:
        tying = {"tie_word_embeddings": bool(settings.tie_word_embeddings)}
        super().__init__(tensors, settings.text_config.model_copy(update=tying))
        tensors.ignore(r"(model\.)?(vision_tower|multi_modal_projector)\..*")


_TINY = {**TINY, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window_pattern": 2}
_TINY_MULTIMODAL = {"text_config": _TINY}
_MULTIMODAL_RENAMES = {r"^(model\.)?language_model\.": "", **RENAMES}

register_built_in("gemma3_text", Gemma3Settings, Gemma3, RENAMES, _TINY)
register_built_in(
    "gemma3", MultimodalSettings, MultimodalGemma3, _MULTIMODAL_RENAMES, _TINY_MULTIMODAL
)
