"""MPNet: RoBERTa without token types, and with a bias on attention for the distance to a key."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from treadle import TensorLike
from treadle.models.encoding import layers
from treadle.models.encoding.network import EncoderNetwork
from treadle.models.families import bert
from treadle.models.family import register_built_in
from treadle.models.settings import Size
from treadle.models.tensors import Tensors

# The reference fixes these, whatever `pad_token_id` and `relative_attention_num_buckets` say.
PADDING, BUCKETS = 1, 32
BUCKET_STARTS = 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91
"""The least distance in each bucket but the first. From 8 on, they grow by the root of 2."""

BLOCK = bert.BLOCK._replace(
    query="attention.attn.q",
    key="attention.attn.k",
    value="attention.attn.v",
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)


class MPNetSettings(bert.BertSizes):
    vocab_size: Size = 30527
    relative_attention_num_buckets: int = Field(BUCKETS, ge=BUCKETS)


def distance_buckets(length: int) -> NDArray[np.intp]:
    """`[queries, keys]`. Keys after their query take the second half of the buckets."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    by_distance = np.digitize(np.arange(length), BUCKET_STARTS)
    buckets: NDArray[np.intp] = by_distance[np.abs(ahead)]
    buckets[ahead > 0] += BUCKETS // 2
    return buckets


class MPNet(EncoderNetwork):
    def __init__(self, tensors: Tensors, settings: MPNetSettings) -> None:
        super().__init__(tensors)
        self.vocabulary, self.width = settings.vocab_size, settings.hidden_size
        self.context, self.labels = settings.max_position_embeddings - PADDING - 1, settings.labels
        tables = self.vocabulary, settings.max_position_embeddings
        self.embeddings = layers.Embeddings(tensors.at("embeddings"), settings.block, *tables)
        biases = settings.relative_attention_num_buckets, settings.num_attention_heads
        self.bucket_bias = tensors.take("encoder.relative_attention_bias.weight", biases)
        self.blocks = [
            layers.PostNormBlock(tensors.at(f"encoder.layer.{layer}"), BLOCK, settings.block)
            for layer in range(settings.num_hidden_layers)
        ]
        tensors.ignore(r"(pooler|lm_head|qa_outputs)\..*")
        if self.labels:
            hidden, out = tensors.at("classifier.dense"), tensors.at("classifier.out_proj")
            labels = len(self.labels)
            self.classifier = layers.Classifier(hidden, "tanh", out, self.width, labels)
        else:
            tensors.ignore(r"classifier\..*")

    def positions(self, ids: NDArray[np.int32]) -> NDArray[np.integer]:
        return layers.positions_after_padding(ids, PADDING)

    def attention_bias(self, length: int) -> TensorLike:
        factory = self.tensors.backend.factory
        buckets = factory.from_numpy(distance_buckets(length))
        bias = self.ops.embedding(self.bucket_bias.value, buckets, self.tensors.dtype)
        return factory.from_tensor(self.ops.permute(bias, (2, 0, 1)))


_NAMES = {r"^mpnet\.": "", **layers.OLD_NORM_NAMES}

register_built_in("mpnet", MPNetSettings, MPNet, _NAMES, bert.TINY)
