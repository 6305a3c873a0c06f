"""BERT, and RoBERTa and XLM-R, which differ from it in their positions and classifier."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveFloat, model_validator

from treadle.models.encoding import layers
from treadle.models.encoding.network import EncoderNetwork, EncoderSettings
from treadle.models.family import register_built_in
from treadle.models.layers import Activation
from treadle.models.settings import LayerCount, Size, require_multiple
from treadle.models.tensors import Tensors

BLOCK = layers.BlockNames(
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    output_norm="output.LayerNorm",
)


class BertSizes(EncoderSettings):
    """The keys that other families spell as BERT does."""

    vocab_size: Size = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 12
    hidden_act: Activation = "gelu"
    max_position_embeddings: Size = 512
    layer_norm_eps: PositiveFloat = 1e-12

    @property
    def block(self) -> layers.BlockSizes:
        widths = self.hidden_size, self.intermediate_size, self.num_attention_heads
        return layers.BlockSizes(*widths, self.hidden_act, self.layer_norm_eps)

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        require_multiple(self, "hidden_size", "num_attention_heads")
        return self


class BertSettings(BertSizes):
    type_vocab_size: Size = 2
    position_embedding_type: Literal["absolute"] | None = None
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False


class RobertaSettings(BertSettings):
    vocab_size: Size = 50265
    pad_token_id: NonNegativeInt = 1


class XlmRobertaSettings(RobertaSettings):
    vocab_size: Size = 30522


class Bert(EncoderNetwork):
    classifier_names = "pooler.dense", "classifier"

    def __init__(self, tensors: Tensors, settings: BertSettings) -> None:
        super().__init__(tensors)
        self.vocabulary, self.width = settings.vocab_size, settings.hidden_size
        self.context, self.labels = settings.max_position_embeddings, settings.labels
        self.token_types = settings.type_vocab_size
        tables = self.vocabulary, self.context, self.token_types
        self.embeddings = layers.Embeddings(tensors.at("embeddings"), settings.block, *tables)
        self.blocks = [
            layers.PostNormBlock(tensors.at(f"encoder.layer.{layer}"), BLOCK, settings.block)
            for layer in range(settings.num_hidden_layers)
        ]
        tensors.ignore(r"(pooler|cls|lm_head|qa_outputs)\..*")
        if self.labels:
            hidden, out = map(tensors.at, self.classifier_names)
            labels = len(self.labels)
            self.classifier = layers.Classifier(hidden, "tanh", out, self.width, labels)
        else:
            tensors.ignore(r"classifier\..*")


class Roberta(Bert):
    classifier_names = "classifier.dense", "classifier.out_proj"

    def __init__(self, tensors: Tensors, settings: RobertaSettings) -> None:
        super().__init__(tensors, settings)
        self.padding = settings.pad_token_id
        self.context -= self.padding + 1

    def positions(self, ids: NDArray[np.int32]) -> NDArray[np.integer]:
        return layers.positions_after_padding(ids, self.padding)


TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_BERT_NAMES = {r"^bert\.": "", **layers.OLD_NORM_NAMES}
_ROBERTA_NAMES = {r"^roberta\.": "", **layers.OLD_NORM_NAMES}

register_built_in("bert", BertSettings, Bert, _BERT_NAMES, TINY)
register_built_in("roberta", RobertaSettings, Roberta, _ROBERTA_NAMES, TINY)
register_built_in("xlm-roberta", XlmRobertaSettings, Roberta, _ROBERTA_NAMES, TINY)
