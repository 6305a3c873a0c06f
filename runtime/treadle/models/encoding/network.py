"""What a family that encodes text gives `Encoder`."""

from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt, model_validator

from treadle import TensorLike
from treadle.models.encoding.packing import Packed
from treadle.models.settings import Settings
from treadle.models.tensors import Module

EncoderBlock: TypeAlias = Callable[[TensorLike, Packed, TensorLike | None], TensorLike]
"""Takes the tokens' states, the batch and the attention bias, and gives the next states."""


class EncoderSettings(Settings):
    """The keys that transformers reads for every encoder."""

    architectures: tuple[str, ...] | None = None
    id2label: dict[int, str | int] | None = None
    num_labels: PositiveInt | None = None
    is_causal: Literal[False] | None = None

    @property
    def classifies(self) -> bool:
        """Only the architecture can say: a token classifier's tensors have the same names."""
        return any(name.endswith("ForSequenceClassification") for name in self.architectures or ())

    @property
    def labels(self) -> tuple[str, ...]:
        """Of the sequence classifier, if there is one."""
        if not self.classifies:
            return ()
        if self.id2label is None:
            return tuple(f"LABEL_{at}" for at in range(self.num_labels or 2))
        return tuple(str(label) for _, label in sorted(self.id2label.items()))

    @model_validator(mode="after")
    def _has_a_label_for_each_logit(self) -> Self:
        ids = self.id2label
        if self.classifies and ids is not None and sorted(ids) != list(range(len(ids) or 1)):
            raise ValueError("the keys of id2label must count up from 0")
        return self


class EncoderNetwork(Module):
    """A family's constructor sets these attributes."""

    vocabulary: int
    context: int
    """The most tokens that a text may have."""
    width: int
    embeddings: Callable[[Packed], TensorLike]
    """Gives the tokens' states before the first block, `[tokens, width]`."""
    blocks: Sequence[EncoderBlock]
    token_types: int = 1
    """With more than one, it can be told which text of a pair a token belongs to."""
    labels: tuple[str, ...] = ()
    classifier: Callable[[TensorLike], TensorLike] | None = None
    """From the state of each text's first token to a logit for each label."""

    def positions(self, ids: NDArray[np.int32]) -> NDArray[np.integer]:
        """Of one text's tokens."""
        return np.arange(len(ids))

    def attention_bias(self, length: int) -> TensorLike | None:
        """`[heads, length, length]`, for every block. A shorter text takes the top left corner."""
        return None

    def forward(self, batch: Packed, depth: int | None = None) -> TensorLike:
        """The tokens' states after all the blocks, or after the first `depth`."""
        x = self.embeddings(batch)
        bias = self.attention_bias(max(run.length for run in batch.runs))
        for block in self.blocks[:depth]:
            x = block(x, batch, bias)
        return x
