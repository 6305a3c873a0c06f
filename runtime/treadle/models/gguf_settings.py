"""The `config.json` that a GGUF file's metadata stands for. Keys mean what they do in llama.cpp."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from treadle.models import gguf_names
from treadle.models.decoder_settings import ExpertCount, HeadDim
from treadle.models.errors import ModelError
from treadle.models.rope import yarn_gain
from treadle.models.settings import LayerCount, Settings, Size
from treadle.models.tensors import Layout
from treadle.weights import ModelInfo

Config: TypeAlias = dict[str, Any]

_INERT = re.compile(
    r"vocab_size(_unpadded)?|pooling_type|tensor_data_layout|use_parallel_residual|ssm\..*"
    r"|expert_(shared_)?feed_forward_length|expert_group_used_count"
    r"|attention\.(layer_norm_(rms_)?epsilon|sliding_window)"
    r"|rope\.scaling\.(finetuned|yarn_(attn_factor|ext_factor|log_multiplier))"
)
"""llama.cpp lets these change no logit of an architecture below that does not declare them."""


def _same_in_each_layer(value: object) -> object:
    if not isinstance(value, list):
        return value
    if not value or any(each != value[0] for each in value):
        raise ValueError("it must be the same in every layer")
    return value[0]


PerLayer: TypeAlias = Annotated[Size, BeforeValidator(_same_in_each_layer)]


class _Metadata(Settings):
    """The keys under an architecture's prefix."""

    context_length: Size
    embedding_length: Size
    block_count: LayerCount
    feed_forward_length: PerLayer
    heads: PerLayer = Field(alias="attention.head_count")
    causal: Literal[True] = Field(True, alias="attention.causal")
    expert_count: Literal[0] = 0
    expert_used_count: Literal[0] = 0
    expert_group_count: Literal[0, 1] = 0

    model_type: ClassVar[str]
    names: ClassVar[gguf_names.Names] = gguf_names.LLAMA
    interleaves_rope: ClassVar[bool] = False

    def config(self, tensors: Collection[str]) -> Config:
        return {
            "model_type": self.model_type,
            "max_position_embeddings": self.context_length,
            "hidden_size": self.embedding_length,
            "num_hidden_layers": self.block_count,
            "num_attention_heads": self.heads,
            "tie_word_embeddings": "output.weight" not in tensors,
        }


class _GPT2(_Metadata):
    eps: NonNegativeFloat = Field(alias="attention.layer_norm_epsilon")

    model_type = "gpt2"
    names = gguf_names.GPT2

    def config(self, tensors: Collection[str]) -> Config:
        own = {"n_inner": self.feed_forward_length, "layer_norm_epsilon": self.eps}
        return super().config(tensors) | own


class _Rotary(_Metadata):
    kv_heads: PerLayer | None = Field(None, alias="attention.head_count_kv")
    key_length: HeadDim | None = Field(None, alias="attention.key_length")
    value_length: HeadDim | None = Field(None, alias="attention.value_length")
    eps: NonNegativeFloat = Field(alias="attention.layer_norm_rms_epsilon")
    rotated: HeadDim | None = Field(None, alias="rope.dimension_count")
    theta: float = Field(10000.0, alias="rope.freq_base", gt=1)
    scaling: Literal["none", "linear", "yarn", "longrope"] = Field(
        "linear", alias="rope.scaling.type"
    )
    factor: NonNegativeFloat | None = Field(None, alias="rope.scaling.factor")
    older_factor: NonNegativeFloat = Field(0.0, alias="rope.scale_linear")
    amplitude: PositiveFloat = Field(1.0, alias="rope.scaling.attn_factor")
    original_context: int = Field(0, alias="rope.scaling.original_context_length", ge=0)
    beta_fast: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_beta_fast")
    beta_slow: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_beta_slow")
    truncate: bool = Field(True, alias="rope.scaling.yarn_truncate")

    has_partial_rope: ClassVar[bool] = False

    @property
    def head_dim(self) -> int:
        return self.key_length or self.embedding_length // self.heads

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if not 0 < self.head_dim <= 4096:
            raise ValueError("embedding_length / attention.head_count must be from 1 to 4096")
        if self.value_length not in (None, self.head_dim):
            raise ValueError("attention.value_length must equal attention.key_length")
        rotated = self.rotated or self.head_dim
        if rotated > self.head_dim or (rotated < self.head_dim and not self.has_partial_rope):
            raise ValueError(f"rope.dimension_count is {rotated}, but a head has {self.head_dim}")
        return self

    def config(self, tensors: Collection[str]) -> Config:
        return super().config(tensors) | {
            "intermediate_size": self.feed_forward_length,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rms_norm_eps": self.eps,
            "original_max_position_embeddings": self.original_context or self.context_length,
            "rope_parameters": self.rope(tensors),
        }

    def rope(self, tensors: Collection[str]) -> Config:
        """Llama 3's and LongRoPE's factors are tensors, which multiply those given here."""
        factor = self.older_factor if self.factor is None else self.factor
        factor = 1.0 if self.scaling == "none" else factor or 1.0
        rotated = self.rotated or self.head_dim
        share = min((rotated + 0.5) / self.head_dim, 1)  # The half keeps rounding down exact.
        plain = {"rope_theta": self.theta, "partial_rotary_factor": share}
        if self.scaling == "yarn":
            return plain | {
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": self.original_context or self.context_length,
                "attention_factor": self.amplitude * yarn_gain(factor),
                "beta_fast": self.beta_fast,
                "beta_slow": self.beta_slow,
                "truncate": self.truncate,
            }
        if self.scaling == "longrope" or any(name.startswith("rope_factors_") for name in tensors):
            return plain | {
                "rope_type": "longrope",
                "attention_factor": self.amplitude,
                "short_factor": [factor] * (rotated // 2),
                "long_factor": [factor] * (rotated // 2),
            }
        if self.amplitude != 1:
            raise ValueError("rope.scaling.attn_factor needs YaRN, or LongRoPE's rope_factors")
        return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


class _WithExperts(_Rotary):
    expert_count: ExpertCount = 0  # type: ignore[assignment]
    expert_used_count: ExpertCount = 0  # type: ignore[assignment]

    def experts(self) -> Config:
        if not min(self.expert_count, 1) <= self.expert_used_count <= self.expert_count:
            raise ValueError(
                f"expert_used_count is {self.expert_used_count}, "
                f"but expert_count is {self.expert_count}"
            )
        return {"num_experts": self.expert_count, "num_experts_per_tok": self.expert_used_count}


class _Llama(_WithExperts):
    """Mistral and Mixtral too. The converter leaves out their windows."""

    model_type = "llama"
    interleaves_rope = True

    def config(self, tensors: Collection[str]) -> Config:
        config, experts = super().config(tensors), self.experts()
        return config | experts | {"model_type": "mixtral"} if self.expert_count else config


class _Granite(_Rotary):
    """A scale of 0 means that there is none."""

    logit_scale: PositiveFloat
    embedding_scale: float = 0.0
    residual_scale: float = 0.0
    attention_scale: NonNegativeFloat = Field(0.0, alias="attention.scale")
    has_rope: Literal[True] = Field(True, alias="rope.scaling.finetuned")

    model_type = "granite"
    interleaves_rope = True

    def config(self, tensors: Collection[str]) -> Config:
        return super().config(tensors) | {
            "logits_scaling": self.logit_scale,
            "embedding_multiplier": self.embedding_scale or 1.0,
            "residual_multiplier": self.residual_scale or 1.0,
            "attention_multiplier": self.attention_scale or self.head_dim**-0.5,
        }


class _Qwen2(_Rotary):
    model_type = "qwen2"


class _Qwen3(_Rotary):
    model_type = "qwen3"


class _Qwen3Moe(_WithExperts):
    expert_feed_forward_length: PerLayer | None = None

    model_type = "qwen3_moe"

    def config(self, tensors: Collection[str]) -> Config:
        shared_out = self.feed_forward_length // max(self.expert_used_count, 1)
        inner = self.expert_feed_forward_length or shared_out
        own = {"moe_intermediate_size": inner, "norm_topk_prob": True}
        return super().config(tensors) | self.experts() | own


class _Phi3(_Rotary):
    window: int = Field(0, alias="attention.sliding_window", ge=0)
    """The model was trained with it, though llama.cpp has switched it off."""

    model_type = "phi3"
    names = gguf_names.PHI3
    has_partial_rope = True

    def config(self, tensors: Collection[str]) -> Config:
        return super().config(tensors) | {"sliding_window": self.window or None}


class _Gemma3(_Rotary):
    window: int = Field(0, alias="attention.sliding_window", ge=0)
    pattern: Size | list[bool] = Field(6, alias="attention.sliding_window_pattern")
    """One layer in so many sees everything, or else whether each layer slides."""
    local_theta: float = Field(10000.0, alias="rope.freq_base_swa", gt=1)
    final_logit_softcapping: NonNegativeFloat = 0.0

    model_type = "gemma3_text"
    names = gguf_names.GEMMA3

    def config(self, tensors: Collection[str]) -> Config:
        is_27b = self.block_count == 62  # No key gives its scale, so llama.cpp goes by this too.
        scalar = self.embedding_length // self.heads if is_27b else self.head_dim
        own = {
            "query_pre_attn_scalar": scalar,
            "rope_parameters": {"full_attention": self.rope(tensors)},
            "rope_local_base_freq": self.local_theta,
            "final_logit_softcapping": self.final_logit_softcapping or None,
        }
        return super().config(tensors) | own | self._windows()

    def _windows(self) -> Config:
        if not self.window:
            return {"sliding_window_pattern": 1}
        if isinstance(self.pattern, int):
            return {"sliding_window": self.window, "sliding_window_pattern": self.pattern}
        types = ["sliding_attention" if slides else "full_attention" for slides in self.pattern]
        return {"sliding_window": self.window, "layer_types": types}


ARCHITECTURES: Mapping[str, type[_Metadata]] = {
    "gemma3": _Gemma3,
    "gpt2": _GPT2,
    "granite": _Granite,
    "llama": _Llama,
    "phi3": _Phi3,
    "qwen2": _Qwen2,
    "qwen3": _Qwen3,
    "qwen3moe": _Qwen3Moe,
}


class Translation(NamedTuple):
    config: Config
    names: gguf_names.Names
    layout: Layout


def translate(info: ModelInfo, where: str) -> Translation:
    """Refuses, by name, any key that could change the result and is not understood."""
    architecture = info.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ModelError(
            f"{where}: general.architecture {architecture!r:.80} cannot be run from GGUF. "
            f"These can: {', '.join(ARCHITECTURES)}"
        )
    kind, prefix = ARCHITECTURES[architecture], f"{architecture}."
    own = {
        key.removeprefix(prefix): value
        for key, value in info.metadata.items()
        if key.startswith(prefix)
    }
    known = kind.declared_keys()
    unknown = [prefix + key for key in own if key not in known and not _INERT.fullmatch(key)]
    # These mark a LoRA adapter, and weights that expect their inputs to be rotated.
    unknown += [key for key in info.metadata if key.startswith(("adapter.", "prism.hadamard."))]
    if unknown:
        raise ModelError(
            f"{where}: metadata {unknown[0]!r:.100} is not implemented, and could change the result"
        )
    metadata = kind.parse(own, f"{where}, {architecture} metadata")
    try:
        config = metadata.config(info.tensors)
    except ValueError as error:
        raise ModelError(f"{where}, {architecture} metadata: {error}") from None
    embedding = info.tensors.get("token_embd.weight")
    if embedding is None or not embedding.shape:
        raise ModelError(f"{where}: it needs a table 'token_embd.weight', which it lacks")
    config["vocab_size"] = embedding.shape[0]
    layout = Layout(is_gguf=True, interleaves_rope=kind.interleaves_rope, spell=kind.names.spell)
    return Translation(config, kind.names, layout)
