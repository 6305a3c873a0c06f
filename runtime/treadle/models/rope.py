"""Rotary position embedding, and the ways of stretching it over a longer context."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from treadle import DataType, TensorLike
from treadle.models.decoder import Batch
from treadle.models.errors import ModelError
from treadle.models.settings import Settings, Size
from treadle.models.tensors import Module, Parameter, Tensors

Floats: TypeAlias = NDArray[np.float64]


class Rope(Settings):
    """Of `dim` rotated features, pair i turns by `rope_theta ** (-2i / dim)` at each position."""

    rope_theta: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_position_embeddings: Size
    full_attention: None = None
    sliding_attention: None = None
    """A family that has a rope for each type of layer takes them apart first."""

    def rotated(self, head_dim: int) -> int:
        """How many of a head's features turn."""
        return int(head_dim * self.partial_rotary_factor)

    def check(self, head_dim: int) -> None:
        if (dim := self.rotated(head_dim)) % 2 or not dim:
            raise ValueError(
                f"rope turns pairs of features, but a head_dim of {head_dim} and a "
                f"partial_rotary_factor of {self.partial_rotary_factor} give it {dim}"
            )

    def frequencies(self, dim: int) -> Floats:
        return self.rope_theta ** (np.arange(0, dim, 2) / -dim)

    @property
    def amplitude(self) -> float:
        """What the rotated features of queries and keys are multiplied by."""
        return 1.0

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    @property
    def rescaled_after(self) -> int | None:
        """The length of sequence past which the frequencies change, if they do."""
        return None


class LinearRope(Rope):
    factor: PositiveFloat

    def frequencies(self, dim: int) -> Floats:
        return super().frequencies(dim) / self.factor


class Llama3Rope(Rope):
    """Slows the slow pairs by `factor`, keeps the fast ones, and blends those between."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: Size

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError("low_freq_factor must not exceed high_freq_factor")
        return self

    def frequencies(self, dim: int) -> Floats:
        plain = super().frequencies(dim)
        turns = self.original_max_position_embeddings * plain / math.tau
        band = self.low_freq_factor, self.high_freq_factor
        return plain * np.interp(turns, band, (1 / self.factor, 1))


class _AmplifiedRope(Rope):
    """One that also sharpens attention, to make up for a longer context."""

    original_max_position_embeddings: Annotated[Size, Field(gt=1)]
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class Yarn(_AmplifiedRope):
    """Blends from the pair that makes `beta_fast` turns in the original context to `beta_slow`."""

    beta_fast: NonNegativeFloat | None = None
    beta_slow: NonNegativeFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True

    def frequencies(self, dim: int) -> Floats:
        def pair_that_makes(turns: float) -> float:
            frequency = turns * math.tau / self.original_max_position_embeddings
            return -dim / 2 * math.log(frequency, self.rope_theta)

        first, last = pair_that_makes(self.beta_fast or 32), pair_that_makes(self.beta_slow or 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        slowed = np.clip((np.arange(dim // 2) - first) / (last - first or 0.001), 0, 1)
        blend: Floats = 1 - slowed + slowed / self.stretch
        return super().frequencies(dim) * blend

    @property
    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            already_applied = yarn_gain(self.stretch, self.mscale_all_dim)
            return yarn_gain(self.stretch, self.mscale) / already_applied
        return yarn_gain(self.stretch)

    @property
    def context(self) -> int:
        """Qwen's instructions add YaRN to a config and leave `max_position_embeddings` alone."""
        return max(super().context, int(self.original_max_position_embeddings * self.stretch))


def yarn_gain(stretch: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(stretch, 1))


class LongRope(_AmplifiedRope):
    """Slows each pair by its own factor: the long one, in a sequence past the original context."""

    short_factor: list[PositiveFloat]
    long_factor: list[PositiveFloat]

    def check(self, head_dim: int) -> None:
        super().check(head_dim)
        pairs = self.rotated(head_dim) // 2
        if not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(
                f"short_factor and long_factor must each have {pairs} numbers, for a head_dim of "
                f"{head_dim} and a partial_rotary_factor of {self.partial_rotary_factor}"
            )

    def frequencies(self, dim: int) -> Floats:
        return super().frequencies(dim) / np.array(self.short_factor, np.float64)

    def long_frequencies(self, dim: int) -> Floats:
        return super().frequencies(dim) / np.array(self.long_factor, np.float64)

    @property
    def amplitude(self) -> float:
        growth = math.log(max(self.stretch, 1), self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + growth)

    @property
    def rescaled_after(self) -> int:
        return self.original_max_position_embeddings


ROPE_TYPES: Mapping[str, type[Rope]] = {
    "default": Rope,
    "dynamic": Rope,  # It differs only past `max_position_embeddings`, where the context ends.
    "linear": LinearRope,
    "llama3": Llama3Rope,
    "yarn": Yarn,
    "longrope": LongRope,
}


def parse_rope(stated: Mapping[str, Any], key: str, types: Mapping[str, type[Rope]]) -> Rope:
    """`key` names the setting in an error."""
    rope_type = stated.get("rope_type", stated.get("type", "default"))
    if not isinstance(rope_type, str) or rope_type not in types:
        raise ValueError(
            f"{key}: cannot run rope_type = {rope_type!r:.80}. This family has {', '.join(types)}"
        )
    return types[rope_type].parse(stated, key)


class Rotary(Module):
    """Turns queries and keys by their positions. Layers with the same rope share one.

    A pair is features i and i + dim / 2, as in Llama, or if `interleaved` 2i and 2i + 1.
    """

    def __init__(
        self, tensors: Tensors, rope: Rope, head_dim: int, interleaved: bool = False
    ) -> None:
        super().__init__(tensors)
        self.dim = dim = rope.rotated(head_dim)
        self.interleaved = interleaved or tensors.layout.interleaves_rope
        self.rescaled_after = rope.rescaled_after
        if isinstance(rope, LongRope):
            self._short = self._table("short", rope.frequencies(dim), is_optional=False)
            self._long = self._table("long", rope.long_frequencies(dim), is_optional=False)
        else:
            self._short = self._table("all", rope.frequencies(dim), is_optional=True)
        # The amplitude of the keys is moved to the queries, and from there to the scale if it can.
        self.score_scale = gain = rope.amplitude**2
        self._query_gains: Parameter | None = None
        if dim < head_dim and gain != 1:
            gains = np.where(np.arange(head_dim) < dim, gain, 1).astype(np.float32)
            self.score_scale, self._query_gains = 1.0, tensors.derive("gains", lambda: gains)

    def _table(self, name: str, frequencies: Floats, is_optional: bool) -> Parameter:
        """A GGUF holds each pair's factor as a tensor, where a config has settings."""
        tensors, stored = self.tensors, f"{name}_factors"
        needs = []
        if tensors.layout.is_gguf and (tensors.has(stored) or not is_optional):
            needs.append(tensors.take(stored, frequencies.shape, dtype=DataType.FLOAT32))

        def make() -> NDArray[np.float32]:
            factors = needs[0].value.to_numpy() if needs else np.ones(1)
            if not np.all(factors > 0):
                raise ModelError("the GGUF's rope factors are not all positive. Download it again")
            return (frequencies / factors).astype(np.float32)

        return tensors.derive(f"{name}_frequencies", make, needs)

    def __call__(self, q: TensorLike, k: TensorLike, batch: Batch) -> tuple[TensorLike, TensorLike]:
        """Each is `[tokens, heads, head_dim]`. Their scores must be scaled by `score_scale`."""
        if self._query_gains is not None:
            q = (q * self._query_gains.value).to_dtype(q.dtype)
        if self.rescaled_after is None:
            return self._turn(q, k, batch.positions, self._short)
        # Each token goes through both tables. At position 0, the other one leaves it as it is.
        is_long = batch.lengths > self.rescaled_after
        q, k = self._turn(q, k, self.ops.where(is_long, 0, batch.positions), self._short)
        return self._turn(q, k, self.ops.where(is_long, batch.positions, 0), self._long)

    def _turn(
        self, q: TensorLike, k: TensorLike, positions: TensorLike, table: Parameter
    ) -> tuple[TensorLike, TensorLike]:
        rope = partial(
            self.ops.rope,
            interleaved=self.interleaved,
            frequencies=table.value,
            rotary_dim=self.dim,
        )
        return rope(q, positions), rope(k, positions)
