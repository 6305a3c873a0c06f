"""GPT-2: learned positions, layer norms, and a bias on everything."""

from typing import ClassVar, Literal, Self

from pydantic import NonNegativeFloat, model_validator

from treadle import KVCache, TensorLike
from treadle.models.decoder import Batch, Decoder, Sizes
from treadle.models.decoder_layers import Attention, embedding_and_head, split_linear
from treadle.models.decoder_settings import DecoderSettings, LayerCount, require_multiple
from treadle.models.family import Family, register
from treadle.models.layers import Activation, Embedding, LayerNorm, Linear, activate
from treadle.models.settings import Size
from treadle.models.tensors import Module, Tensors


class GPT2Settings(DecoderSettings):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: LayerCount = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: NonNegativeFloat = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False
    tie_word_embeddings: bool = True

    synonyms: ClassVar = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    @property
    def head_width(self) -> int:
        return self.n_embd // self.n_head

    def attention_scale(self, layer: int) -> float:
        scale: float = self.head_width**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        require_multiple(self, "n_embd", "n_head")
        return self


class GPT2Block(Module):
    def __init__(self, tensors: Tensors, settings: GPT2Settings, layer: int) -> None:
        super().__init__(tensors)
        width, eps = settings.n_embd, settings.layer_norm_epsilon
        inner = settings.n_inner or 4 * width
        transposed = not tensors.layout.is_gguf

        def linear(name: str, inputs: int, outputs: int) -> Linear:
            return Linear(tensors.at(name), inputs, outputs, bias=True, transposed=transposed)

        self.attention_norm = LayerNorm(tensors.at("ln_1"), width, eps)
        self.attention = Attention(
            tensors,
            split_linear(tensors.at("attn.c_attn"), width, [width] * 3, True, transposed),
            linear("attn.c_proj", width, width),
            settings.head_width,
            scale=settings.attention_scale(layer),
        )
        self.mlp_norm = LayerNorm(tensors.at("ln_2"), width, eps)
        self.up, self.down = linear("mlp.c_fc", width, inner), linear("mlp.c_proj", inner, width)
        self.activation: Activation = settings.activation_function

    def attend(self, x: TensorLike, batch: Batch, cache: KVCache) -> TensorLike:
        return x + self.attention(self.attention_norm(x), batch, cache)

    def feed_forward(self, x: TensorLike) -> TensorLike:
        return x + self.down(activate(self.ops, self.activation, self.up(self.mlp_norm(x))))


class GPT2(Decoder):
    def __init__(self, tensors: Tensors, settings: GPT2Settings) -> None:
        super().__init__(tensors)
        vocabulary, context, width = settings.vocab_size, settings.n_positions, settings.n_embd
        self.sizes = Sizes(vocabulary, context, width, settings.n_head, settings.head_width)
        self.embedding, self.head = embedding_and_head(
            tensors, "transformer.wte", vocabulary, width, settings.tie_word_embeddings
        )
        self.positions = Embedding(tensors.at("transformer.wpe"), context, width, quantizable=False)
        self.blocks = [
            GPT2Block(tensors.at(f"transformer.h.{layer}"), settings, layer)
            for layer in range(settings.n_layer)
        ]
        self.norm = LayerNorm(tensors.at("transformer.ln_f"), width, settings.layer_norm_epsilon)
        tensors.ignore(r".*\.attn\.(bias|masked_bias)", r"multiple_choice_head\..*")

    def embed(self, batch: Batch) -> TensorLike:
        return self.embedding(batch.ids) + self.positions(batch.positions)

    def logits(self, x: TensorLike) -> TensorLike:
        return self.head(self.norm(x))


_RENAMES = {r"^(?=(wte|wpe|h|ln_f)\.)": "transformer."}
_TINY = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}

register(Family("gpt2", GPT2Settings, GPT2, _RENAMES, _TINY))
