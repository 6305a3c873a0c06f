"""The options that a checkpoint recommends, which hold unless a request gives its own."""

from typing import Any, Literal

from pydantic import Field

from treadle.models.generation.options import GenerationOptions
from treadle.models.settings import Settings
from treadle.models.source import Source

_GGUF_PREFIX = "general.sampling."


class _GenerationConfig(Settings):
    """The reply's length and the temperature are always the caller's choice."""

    top_k: int | None = Field(None, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1e-6, le=1e6)

    # These forbid, force or favour tokens, in ways that are not implemented.
    bad_words_ids: tuple[()] | None = None
    suppress_tokens: tuple[()] | None = None
    begin_suppress_tokens: tuple[()] | None = None
    sequence_bias: tuple[()] | None = None
    stop_strings: tuple[()] | None = None
    forced_bos_token_id: None = None
    forced_eos_token_id: None = None
    exponential_decay_length_penalty: None = None
    watermarking_config: None = None
    top_h: None = None
    no_repeat_ngram_size: Literal[0] | None = None
    min_length: Literal[0, 1] | None = None
    min_new_tokens: Literal[0] | None = None
    guidance_scale: float | None = Field(None, ge=1, le=1)
    typical_p: float | None = Field(None, ge=1)
    epsilon_cutoff: float | None = Field(None, le=0)
    eta_cutoff: float | None = Field(None, le=0)


def read_defaults(source: Source) -> GenerationOptions:
    """From `generation_config.json`, or a GGUF's keys for sampling. It blocks."""
    stated: Any
    if source.is_gguf:
        metadata, where = source.inspect().metadata, f"{source.name}, {_GGUF_PREFIX}*"
        stated = {name: metadata.get(_GGUF_PREFIX + name) for name in ("top_k", "top_p", "min_p")}
        stated["repetition_penalty"] = metadata.get(f"{_GGUF_PREFIX}penalty_repeat")
    else:
        stated = source.json("generation_config.json") or {}
        where = f"{source.name}, generation_config.json"
    config = _GenerationConfig.parse(stated, where)
    return {
        "top_k": max(config.top_k or 0, 0),
        "top_p": config.top_p,
        "min_p": config.min_p,
        "repetition_penalty": config.repetition_penalty,
    }
