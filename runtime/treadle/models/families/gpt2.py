"""GPT-2: learned positions, layer norms, and a bias on everything."""

from typing import ClassVar, Literal, Self

from pydantic import NonNegativeFloat, model_validator

from treadle import TensorLike
from treadle.models.decoder import Batch, Decoder, Sizes
from treadle.models.decoder_layers import (
    Attention,
    Projections,
    SequentialBlock,
    embedding_and_head,
    split_linear,
)
from treadle.models.decoder_settings import DecoderSettings
from treadle.models.family import register_built_in
from treadle.models.layers import MLP, Activation, Embedding, LayerNorm, Linear
from treadle.models.settings import LayerCount, Size, require_multiple
from treadle.models.tensors import Tensors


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


def _block(tensors: Tensors, settings: GPT2Settings, layer: int) -> SequentialBlock:
    width, eps = settings.n_embd, settings.layer_norm_epsilon
    inner = settings.n_inner or 4 * width
    transposed = not tensors.layout.is_gguf

    def linear(name: str, inputs: int, outputs: int) -> Linear:
        return Linear(tensors.at(name), inputs, outputs, bias=True, transposed=transposed)

    qkv = split_linear(tensors.at("attn.c_attn"), width, [width] * 3, True, transposed)
    out, scale = linear("attn.c_proj", width, width), settings.attention_scale(layer)
    up, down = linear("mlp.c_fc", width, inner), linear("mlp.c_proj", inner, width)
    return SequentialBlock(
        LayerNorm(tensors.at("ln_1"), width, eps),
        Attention(tensors, Projections(*qkv), out, settings.head_width, scale=scale),
        LayerNorm(tensors.at("ln_2"), width, eps),
        MLP(up, settings.activation_function, down),
    )


class GPT2(Decoder):
    def __init__(self, tensors: Tensors, settings: GPT2Settings) -> None:
        super().__init__(tensors)
        vocabulary, context, width = settings.vocab_size, settings.n_positions, settings.n_embd
        self.sizes = Sizes(
            vocabulary, context, width, settings.n_head, settings.head_width, rescaled_after=None
        )
        self.embedding, self.head = embedding_and_head(
            tensors, "transformer.wte", vocabulary, width, settings.tie_word_embeddings
        )
        self.positions = Embedding(tensors.at("transformer.wpe"), context, width, quantizable=False)
        self.blocks = [
            _block(tensors.at(f"transformer.h.{layer}"), settings, layer)
            for layer in range(settings.n_layer)
        ]
        self.norm = LayerNorm(tensors.at("transformer.ln_f"), width, settings.layer_norm_epsilon)
        tensors.ignore(r".*\.attn\.(bias|masked_bias)", r"multiple_choice_head\..*")

    def embed(self, batch: Batch) -> TensorLike:
        return self.embedding(batch.ids) + self.positions(batch.positions)


_RENAMES = {r"^(?=(wte|wpe|h|ln_f)\.)": "transformer."}
_TINY = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}

register_built_in("gpt2", GPT2Settings, GPT2, _RENAMES, _TINY)
