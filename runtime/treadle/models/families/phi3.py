"""Phi-3 is Llama with fused projections, a sliding window, and LongRoPE on part of each head."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import NonNegativeFloat

from treadle.models.decoder_settings import RotarySettings
from treadle.models.families.llama import RENAMES, TINY, Llama
from treadle.models.family import register_built_in
from treadle.models.rope import LongRope, Rope
from treadle.models.settings import Size


class Phi3Settings(RotarySettings):
    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: NonNegativeFloat = 1e-5
    sliding_window: Size | None = None

    # The first releases called LongRoPE "su" or "yarn".
    rope_types: ClassVar[Mapping[str, type[Rope]]] = {
        "default": Rope,
        **dict.fromkeys(("longrope", "su", "yarn"), LongRope),
    }
    has_partial_rope: ClassVar[bool] = True

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Phi3(Llama):
    fuses_projections = True


register_built_in("phi3", Phi3Settings, Phi3, RENAMES, TINY)
