"""DistilBERT: BERT without token types, under other names."""

from typing import ClassVar, Self

from pydantic import model_validator

from treadle.models.encoding import layers
from treadle.models.encoding.network import EncoderNetwork, EncoderSettings
from treadle.models.family import register_built_in
from treadle.models.layers import Activation
from treadle.models.settings import LayerCount, Size, require_multiple
from treadle.models.tensors import Tensors

BLOCK = layers.BlockNames(
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    output_norm="output_layer_norm",
)


class DistilBertSettings(EncoderSettings):
    """`sinusoidal_pos_embds` is inert: it only fills the table that the checkpoint then holds."""

    synonyms: ClassVar = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
    }

    vocab_size: Size = 30522
    dim: Size = 768
    hidden_dim: Size = 3072
    n_layers: LayerCount = 6
    n_heads: Size = 12
    activation: Activation = "gelu"
    max_position_embeddings: Size = 512

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        require_multiple(self, "dim", "n_heads")
        return self


class DistilBert(EncoderNetwork):
    def __init__(self, tensors: Tensors, settings: DistilBertSettings) -> None:
        super().__init__(tensors)
        self.vocabulary, self.width = settings.vocab_size, settings.dim
        self.context, self.labels = settings.max_position_embeddings, settings.labels
        sizes = layers.BlockSizes(
            self.width, settings.hidden_dim, settings.n_heads, settings.activation, eps=1e-12
        )
        tables = self.vocabulary, self.context
        self.embeddings = layers.Embeddings(tensors.at("embeddings"), sizes, *tables)
        self.blocks = [
            layers.PostNormBlock(tensors.at(f"transformer.layer.{layer}"), BLOCK, sizes)
            for layer in range(settings.n_layers)
        ]
        tensors.ignore(r"(vocab_transform|vocab_layer_norm|vocab_projector|qa_outputs)\..*")
        if self.labels:
            hidden, out = tensors.at("pre_classifier"), tensors.at("classifier")
            labels = len(self.labels)
            self.classifier = layers.Classifier(hidden, "relu", out, self.width, labels)
        else:
            tensors.ignore(r"(pre_classifier|classifier)\..*")


_TINY = {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 256}
_NAMES = {r"^distilbert\.": "", **layers.OLD_NORM_NAMES}

register_built_in("distilbert", DistilBertSettings, DistilBert, _NAMES, _TINY)
