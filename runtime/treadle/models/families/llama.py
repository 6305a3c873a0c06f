"""Llama. The other rotary families are written as their differences from it."""

from treadle.models.decoder import Block, Decoder
from treadle.models.decoder_layers import (
    QKV,
    Attention,
    GatedMLP,
    Projections,
    SequentialBlock,
    embedding_and_head,
    has_bias,
    split_linear,
)
from treadle.models.decoder_settings import Biases, RotarySettings
from treadle.models.family import register_built_in
from treadle.models.layers import Layer, Linear, RMSNorm
from treadle.models.rope import Rotary
from treadle.models.tensors import Tensors


class LlamaSettings(RotarySettings):
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, out=self.attention_bias, mlp=self.mlp_bias)


class Llama(Decoder):
    """A subclass overrides the `make_` methods of the parts in which it differs."""

    norms_heads = False
    """Whether each head of the queries and keys is normalized."""
    fuses_projections = False
    """Whether q, k and v are one matrix in the checkpoint, and gate and up another."""
    interleaves_rope = False
    """Whether rope's pairs of features are neighbours."""

    def __init__(self, tensors: Tensors, settings: RotarySettings) -> None:
        super().__init__(tensors)
        self.settings, self.sizes = settings, settings.sizes
        vocabulary, width, head_dim = settings.vocab_size, settings.hidden_size, settings.head_width
        self.embedding, self.head = embedding_and_head(
            tensors, "model.embed_tokens", vocabulary, width, settings.tie_word_embeddings
        )
        self.rotary = Rotary(
            tensors.at("model.rotary_emb"), settings.rope, head_dim, self.interleaves_rope
        )
        self.blocks = [
            self.make_block(tensors.at(f"model.layers.{layer}"), layer)
            for layer in range(settings.num_hidden_layers)
        ]
        self.norm = self.make_norm(tensors.at("model.norm"))
        tensors.ignore(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)", r".*\.position_ids")

    def make_block(self, tensors: Tensors, layer: int) -> Block:
        return SequentialBlock(
            self.make_norm(tensors.at("input_layernorm")),
            self.make_attention(tensors.at("self_attn"), layer),
            self.make_norm(tensors.at("post_attention_layernorm")),
            self.make_mlp(tensors.at("mlp"), layer),
        )

    def make_norm(self, tensors: Tensors, width: int | None = None) -> Layer:
        return RMSNorm(tensors, width or self.settings.hidden_size, self.settings.rms_norm_eps)

    def make_attention(self, tensors: Tensors, layer: int) -> Attention:
        settings, head_dim = self.settings, self.settings.head_width
        out, queries = tensors.at("o_proj"), settings.num_attention_heads * head_dim
        norms = None
        if self.norms_heads:
            q_norm, k_norm = (self.make_norm(tensors.at(f"{x}_norm"), head_dim) for x in "qk")
            norms = q_norm, k_norm
        return Attention(
            tensors,
            self.make_qkv(tensors),
            Linear(out, queries, settings.hidden_size, has_bias(out, settings.biases.out)),
            head_dim,
            rotary=self.rotary_of(layer),
            norms=norms,
            scale=settings.attention_scale,
            window=settings.window(layer),
        )

    def make_qkv(self, tensors: Tensors) -> QKV:
        settings, fused = self.settings, tensors.at("qkv_proj")
        width, bias = settings.hidden_size, settings.biases.qkv
        heads = settings.num_attention_heads, settings.kv_heads, settings.kv_heads
        outputs = [count * settings.head_width for count in heads]
        is_fused = self.fuses_projections
        if tensors.layout.is_gguf:  # A GGUF of any family may hold them fused or apart.
            is_fused = fused.has("weight") or (is_fused and not tensors.has("q_proj.weight"))
        if is_fused:
            return Projections(*split_linear(fused, width, outputs, has_bias(fused, bias)))
        q, k, v = (
            Linear(part, width, count, has_bias(part, bias))
            for part, count in zip((tensors.at(f"{x}_proj") for x in "qkv"), outputs, strict=True)
        )
        return Projections(q, k, v)

    def make_mlp(self, tensors: Tensors, layer: int) -> Layer:
        settings = self.settings
        sizes = settings.hidden_size, settings.intermediate_size
        return GatedMLP(
            tensors, *sizes, settings.hidden_act, settings.biases.mlp, self.fuses_projections
        )

    def rotary_of(self, layer: int) -> Rotary:
        return self.rotary


RENAMES = {r"^(?=(embed_tokens|layers|norm|rotary_emb)\.)": "model."}
"""A base model is saved without its prefix."""

TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}

register_built_in("llama", LlamaSettings, Llama, RENAMES, TINY)
