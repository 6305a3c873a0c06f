"""Mistral is Llama with a sliding window. Mixtral makes each MLP a mixture of experts."""

from typing import ClassVar, Self

from pydantic import NonNegativeFloat, model_validator

from treadle.models.decoder_layers import MixtureOfExperts
from treadle.models.decoder_settings import ExpertCount, RotarySettings, WindowSettings
from treadle.models.families.llama import RENAMES, TINY, Llama
from treadle.models.family import register_built_in
from treadle.models.layers import Layer
from treadle.models.settings import Size, require_at_most
from treadle.models.tensors import Tensors


class MistralSettings(WindowSettings):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072


class MixtralSettings(RotarySettings):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: NonNegativeFloat = 1e-5
    rope_theta: float = 1e6
    sliding_window: Size | None = None
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Size = 2

    synonyms: ClassVar = {"num_experts": "num_local_experts"}

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        require_at_most(self, "num_experts_per_tok", "num_local_experts")
        return self


class Mixtral(Llama):
    settings: MixtralSettings

    def make_mlp(self, tensors: Tensors, layer: int) -> Layer:
        settings = self.settings
        return MixtureOfExperts(
            tensors,
            settings.hidden_size,
            settings.intermediate_size,
            settings.hidden_act,
            experts=settings.num_local_experts,
            chosen=settings.num_experts_per_tok,
            renormalize=True,
        )


_MIXTRAL_RENAMES = {
    **RENAMES,
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}
_TINY_MIXTRAL = {**TINY, "num_local_experts": 4}

register_built_in("mistral", MistralSettings, Llama, RENAMES, TINY)
register_built_in("mixtral", MixtralSettings, Mixtral, _MIXTRAL_RENAMES, _TINY_MIXTRAL)
