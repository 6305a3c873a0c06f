"""A family written from the shared layers: GPT-NeoX, which is also Pythia's network.

Its attention and MLP run side by side, one matrix holds q, k and v head by head, and rope turns a
quarter of each head. Import this file, and `LanguageModel` loads its checkpoints.
"""

from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from treadle import TensorLike, models
from treadle.models import Tensors
from treadle.models.layers import MLP, Activation, LayerNorm, Linear


class NeoXSettings(models.RotarySettings):
    vocab_size: PositiveInt = 50432
    hidden_size: PositiveInt = 6144
    intermediate_size: PositiveInt = 24576
    num_hidden_layers: models.LayerCount = 44
    num_attention_heads: PositiveInt = 64
    hidden_act: Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    use_parallel_residual: bool = True
    partial_rotary_factor: PositiveFloat = 0.25
    # Llama has these two, and GPT-NeoX does not.
    num_key_value_heads: None = None
    head_dim: None = None

    has_partial_rope: ClassVar = True
    synonyms: ClassVar = {"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"}


def make_block(tensors: Tensors, settings: NeoXSettings, rotary: models.Rotary) -> models.Block:
    width, inner, head_dim = settings.hidden_size, settings.intermediate_size, settings.head_width
    fused = Linear(
        tensors.at("attention.query_key_value"), width, 3 * width, settings.attention_bias
    )
    out = Linear(tensors.at("attention.dense"), width, width, settings.attention_bias)
    up = Linear(tensors.at("mlp.dense_h_to_4h"), width, inner, bias=True)
    down = Linear(tensors.at("mlp.dense_4h_to_h"), inner, width, bias=True)

    def qkv(x: TensorLike) -> list[TensorLike]:
        heads = fused(x).reshape((len(x), -1, 3, head_dim))
        return [heads[:, :, part] for part in range(3)]

    block = models.ParallelBlock if settings.use_parallel_residual else models.SequentialBlock
    return block(
        LayerNorm(tensors.at("input_layernorm"), width, settings.layer_norm_eps),
        models.Attention(tensors, qkv, out, head_dim, rotary=rotary),
        LayerNorm(tensors.at("post_attention_layernorm"), width, settings.layer_norm_eps),
        MLP(up, settings.hidden_act, down),
    )


class NeoX(models.Decoder):
    def __init__(self, tensors: Tensors, settings: NeoXSettings) -> None:
        super().__init__(tensors)
        self.sizes, width = settings.sizes, settings.hidden_size
        self.embedding, self.head = models.embedding_and_head(
            tensors, "gpt_neox.embed_in", settings.vocab_size, width, settings.tie_word_embeddings
        )
        rotary = models.Rotary(tensors, settings.rope, settings.head_width)
        self.blocks = [
            make_block(tensors.at(f"gpt_neox.layers.{layer}"), settings, rotary)
            for layer in range(settings.num_hidden_layers)
        ]
        self.norm = LayerNorm(
            tensors.at("gpt_neox.final_layer_norm"), width, settings.layer_norm_eps
        )
        tensors.ignore(r".*\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)")


RENAMES = {r"^embed_out\.": "lm_head."}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}

models.register(
    models.Family("gpt_neox", NeoXSettings, NeoX, RENAMES, TINY, ignored_keys=["is_decoder"])
)
