"""Llama. The other rotary families are written as their differences from it."""

from treadle import KVCache, TensorLike
from treadle.models.decoder import Batch, Block, Decoder, Sizes
from treadle.models.decoder_layers import (
    Attention,
    GatedMLP,
    Layer,
    embedding_and_head,
    has_bias,
    split_linear,
)
from treadle.models.decoder_settings import Biases, RotarySettings
from treadle.models.family import Family, register
from treadle.models.layers import Linear, RMSNorm
from treadle.models.rope import Rotary
from treadle.models.tensors import Tensors


class LlamaSettings(RotarySettings):
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, out=self.attention_bias, mlp=self.mlp_bias)


class LlamaBlock:
    def __init__(self, model: "Llama", tensors: Tensors, layer: int) -> None:
        self.attention_norm = model.make_norm(tensors.at("input_layernorm"))
        self.attention = model.make_attention(tensors.at("self_attn"), layer)
        self.mlp_norm = model.make_norm(tensors.at("post_attention_layernorm"))
        self.mlp = model.make_mlp(tensors.at("mlp"), layer)

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        return x + self.attention(self.attention_norm(x), batch, cache)

    def feed_forward(self, x: TensorLike) -> TensorLike:
        return x + self.mlp(self.mlp_norm(x))


class Llama(Decoder):
    """A subclass overrides the `make_` methods of the parts in which it differs."""

    norms_heads = False
    """Whether each head of the queries and keys is normalized."""
    fuses_projections = False
    """Whether q, k and v are one matrix in the checkpoint, and gate and up another."""

    def __init__(self, tensors: Tensors, settings: RotarySettings) -> None:
        super().__init__(tensors)
        self.settings = settings
        vocabulary, width, head_dim = settings.vocab_size, settings.hidden_size, settings.head_width
        self.embedding, self.head = embedding_and_head(
            tensors, "model.embed_tokens", vocabulary, width, settings.tie_word_embeddings
        )
        self.rotary = Rotary(tensors.at("model.rotary_emb"), settings.rope, head_dim)
        self.blocks = [
            self.make_block(tensors.at(f"model.layers.{layer}"), layer)
            for layer in range(settings.num_hidden_layers)
        ]
        self.norm = self.make_norm(tensors.at("model.norm"))
        context, rescaled_after = settings.rope.context, self.rotary.rescaled_after
        self.sizes = Sizes(vocabulary, context, width, settings.kv_heads, head_dim, rescaled_after)
        tensors.ignore(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)", r".*\.position_ids")

    def embed(self, batch: Batch) -> TensorLike:
        return self.embedding(batch.ids)

    def logits(self, x: TensorLike) -> TensorLike:
        return self.head(self.norm(x))

    def make_block(self, tensors: Tensors, layer: int) -> Block:
        return LlamaBlock(self, tensors, layer)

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

    def make_qkv(self, tensors: Tensors) -> list[Layer]:
        settings, fused = self.settings, tensors.at("qkv_proj")
        width, bias = settings.hidden_size, settings.biases.qkv
        heads = settings.num_attention_heads, settings.kv_heads, settings.kv_heads
        outputs = [count * settings.head_width for count in heads]
        is_fused = self.fuses_projections
        if tensors.layout.is_gguf:  # That of any family may have them either way.
            is_fused = fused.has("weight") or (is_fused and not tensors.has("q_proj.weight"))
        if is_fused:
            return [*split_linear(fused, width, outputs, has_bias(fused, bias))]
        parts = [tensors.at(f"{x}_proj") for x in "qkv"]
        return [
            Linear(part, width, count, has_bias(part, bias))
            for part, count in zip(parts, outputs, strict=True)
        ]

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

register(Family("llama", LlamaSettings, Llama, RENAMES, TINY))
