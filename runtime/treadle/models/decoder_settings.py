"""The settings that decoders share, with the meanings that transformers gives them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from treadle.models.decoder import Sizes
from treadle.models.layers import Activation
from treadle.models.rope import ROPE_TYPES, Rope, parse_rope
from treadle.models.settings import LayerCount, Settings, Size, require_multiple

ExpertCount: TypeAlias = Annotated[int, Field(ge=0, le=1024)]
HeadDim: TypeAlias = Annotated[int, Field(gt=0, le=4096)]
LayerType: TypeAlias = Literal["full_attention", "sliding_attention"]

_GENERATORS = "ForCausalLM", "LMHeadModel", "DoubleHeadsModel", "ForConditionalGeneration"


class DecoderSettings(Settings):
    """What transformers reads for every decoder, whatever its family."""

    architectures: list[str] | None = None
    is_causal: Literal[True] = True
    per_layer_config: dict[None, None] | None = None
    """Settings that differ between layers. It must be empty."""

    @field_validator("architectures")
    @classmethod
    def _check_it_generates(cls, names: list[str] | None) -> list[str] | None:
        if names and not any(name.endswith(_GENERATORS) for name in names):
            raise ValueError("it is not a causal language model, so it cannot generate text")
        return names


class Biases(NamedTuple):
    """Which projections have one."""

    qkv: bool = False
    out: bool = False
    mlp: bool = False


class RotarySettings(DecoderSettings):
    """Of a decoder with grouped-query attention and rotary positions. The defaults are Llama's."""

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: HeadDim | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: NonNegativeFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: dict[str, Any] | None = None
    # The older spellings of what `rope_parameters` holds.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10000.0
    partial_rotary_factor: PositiveFloat | None = None
    original_max_position_embeddings: Size | None = None

    rope_types: ClassVar[Mapping[str, type[Rope]]] = ROPE_TYPES
    has_partial_rope: ClassVar[bool] = False
    """Whether `partial_rotary_factor` may be less than 1."""

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def sizes(self) -> Sizes:
        return Sizes(
            vocabulary=self.vocab_size,
            context=self.rope.context,
            width=self.hidden_size,
            kv_heads=self.kv_heads,
            head_dim=self.head_width,
            rescaled_after=self.rope.rescaled_after,
        )

    @property
    def biases(self) -> Biases:
        return Biases()

    @property
    def attention_scale(self) -> float:
        return float(self.head_width**-0.5)

    def window(self, layer: int) -> int | None:
        """How many tokens this layer sees, if not all."""
        return None

    @cached_property
    def rope(self) -> Rope:
        """`rope_scaling` replaces the whole of `rope_parameters`."""
        stated = {
            "rope_theta": self.rope_theta,
            **(self.rope_scaling or self.rope_parameters or {}),
        }
        if self.original_max_position_embeddings is not None:
            stated["original_max_position_embeddings"] = self.original_max_position_embeddings
        return self.complete_rope(stated)

    def complete_rope(self, stated: Mapping[str, Any]) -> Rope:
        """Fill in what a rope takes from the rest of the config, and check the two together."""
        defaults = {
            "original_max_position_embeddings": self.max_position_embeddings,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
        }
        whole = {**defaults, **stated, "max_position_embeddings": self.max_position_embeddings}
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        rope = parse_rope(whole, key, self.rope_types)
        if rope.partial_rotary_factor != 1 and not self.has_partial_rope:
            raise ValueError("this family turns whole heads, so partial_rotary_factor must be 1")
        rope.check(self.head_width)
        return rope

    @model_validator(mode="after")
    def _check_attention(self) -> Self:
        if self.head_dim is None:
            require_multiple(self, "hidden_size", "num_attention_heads")
            if self.head_width > 4096:
                raise ValueError("hidden_size / num_attention_heads must be at most 4096")
        if self.num_key_value_heads is not None:
            require_multiple(self, "num_attention_heads", "num_key_value_heads")
        self.rope  # noqa: B018  Reading it checks it.
        return self


class WindowSettings(RotarySettings):
    """Of a decoder whose `layer_types` say which layers see only a `sliding_window`."""

    sliding_window: Size | None = 4096
    layer_types: list[LayerType] | None = None

    @property
    def stated_window(self) -> int | None:
        return self.sliding_window

    def slides_by_default(self, layer: int) -> bool:
        """Where there are no `layer_types`."""
        return self.stated_window is not None

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return self.layer_types[layer] == "sliding_attention"

    def window(self, layer: int) -> int | None:
        return self.stated_window if self.slides(layer) else None

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        layers = self.num_hidden_layers
        if self.layer_types is not None and len(self.layer_types) != layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries, "
                f"but num_hidden_layers is {layers}"
            )
        if self.stated_window is None and any(map(self.slides, range(layers))):
            raise ValueError(
                "layer_types has sliding_attention, but there is no sliding_window, "
                "or use_sliding_window is false"
            )
        return self
