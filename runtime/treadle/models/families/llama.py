"""Llama."""

from pydantic import PositiveFloat, PositiveInt

from treadle import KVCache, TensorLike
from treadle.models.decoder import Batch, Decoder, Sizes
from treadle.models.family import Family, register
from treadle.models.layers import Activation, Embedding, Linear, RMSNorm, activate
from treadle.models.settings import Settings
from treadle.models.tensors import Module, Tensors


class LlamaSettings(Settings):
    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: None = None
    rope_parameters: None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class LlamaBlock(Module):
    def __init__(self, tensors: Tensors, settings: LlamaSettings) -> None:
        super().__init__(tensors)
        self.settings = settings
        width, inner, eps = settings.hidden_size, settings.intermediate_size, settings.rms_norm_eps
        queries = settings.num_attention_heads * settings.head_width
        keys, bias = settings.kv_heads * settings.head_width, settings.attention_bias
        self.attention_norm = RMSNorm(tensors.at("input_layernorm"), width, eps)
        self.q = Linear(tensors.at("self_attn.q_proj"), width, queries, bias)
        self.k = Linear(tensors.at("self_attn.k_proj"), width, keys, bias)
        self.v = Linear(tensors.at("self_attn.v_proj"), width, keys, bias)
        self.out = Linear(tensors.at("self_attn.o_proj"), queries, width, bias)
        self.mlp_norm = RMSNorm(tensors.at("post_attention_layernorm"), width, eps)
        self.gate = Linear(tensors.at("mlp.gate_proj"), width, inner, settings.mlp_bias)
        self.up = Linear(tensors.at("mlp.up_proj"), width, inner, settings.mlp_bias)
        self.down = Linear(tensors.at("mlp.down_proj"), inner, width, settings.mlp_bias)

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        ops, h = self.ops, self.attention_norm(x)
        heads = len(x), -1, self.settings.head_width
        q, k, v = (project(h).reshape(heads) for project in (self.q, self.k, self.v))
        q, k = (ops.rope(each, batch.positions, self.settings.rope_theta) for each in (q, k))
        places = batch.block_table, batch.sequences, batch.positions
        ops.write_kv(cache, k, v, *places)
        return x + self.out(ops.paged_attention(q, cache, *places).reshape((len(x), -1)))

    def feed_forward(self, x: TensorLike) -> TensorLike:
        h = self.mlp_norm(x)
        gate, up = self.gate(h), self.up(h)
        return x + self.down(activate(self.ops, self.settings.hidden_act, gate) * up)


class Llama(Decoder):
    def __init__(self, tensors: Tensors, settings: LlamaSettings) -> None:
        super().__init__(tensors)
        vocabulary, width = settings.vocab_size, settings.hidden_size
        context = settings.max_position_embeddings
        self.sizes = Sizes(vocabulary, context, width, settings.kv_heads, settings.head_width)
        self.embedding = Embedding(tensors.at("model.embed_tokens"), vocabulary, width)
        self.blocks = [
            LlamaBlock(tensors.at(f"model.layers.{layer}"), settings)
            for layer in range(settings.num_hidden_layers)
        ]
        self.norm = RMSNorm(tensors.at("model.norm"), width, settings.rms_norm_eps)
        is_tied = settings.tie_word_embeddings and not tensors.has("lm_head.weight")
        self.head = (
            self.embedding.project if is_tied else Linear(tensors.at("lm_head"), width, vocabulary)
        )
        tensors.ignore(r".*\.rotary_emb\.inv_freq")

    def embed(self, batch: Batch) -> TensorLike:
        return self.embedding(batch.ids)

    def logits(self, x: TensorLike) -> TensorLike:
        return self.head(self.norm(x))


_TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}

register(Family("llama", LlamaSettings, Llama, tiny=_TINY))
