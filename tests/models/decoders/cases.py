"""The checkpoints that `record.py` runs through transformers, and the tests through Treadle."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

import gpt_neox  # noqa: F401  Each of these registers a family.
import models.decoders.cohere  # noqa: F401
import own_family  # noqa: F401
from treadle_testkit import write_checkpoint

IDS = np.random.default_rng(0).integers(4, 260, 40).tolist()
"""More than any window below, and than any rope's original context."""

ABSENT = "(absent)"
FULL, SLIDING = "full_attention", "sliding_attention"


class Case(NamedTuple):
    family: str
    settings: dict
    """What the tensors are made for."""
    then: dict | None = None
    """Changes to config.json after that."""
    edit: Callable | None = None
    """From the tensors to those that are saved."""
    length: int = len(IDS)

    def write(self, folder):
        write_checkpoint(folder, self.family, **changed(self.settings, {}))
        config, weights = folder / "config.json", folder / "model.safetensors"
        config.write_text(json.dumps(changed(json.loads(config.read_text()), self.then or {})))
        edits = [edit for edit in (AS_PUBLISHED.get(self.family), self.edit) if edit]
        for edit in edits:
            save_file(edit(load_file(weights)), weights, {"format": "pt"})
        return folder


def changed(settings, changes):
    return {key: value for key, value in (settings | changes).items() if value != ABSENT}


def renaming(*pairs):
    def rename(name):
        for pattern, replacement in pairs:
            name = re.sub(pattern, replacement, name)
        return name

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def adding(extra):
    return lambda tensors: tensors | extra


AS_PUBLISHED = {
    "mixtral": renaming(
        ("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")
    ),
    "gemma3": renaming(("^", "language_model.")),
}

# Each family, with every setting off its default.


def longrope(pairs, **more):
    factors = {
        "short_factor": np.linspace(1.1, 2, pairs).round(2).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).round(2).tolist(),
    }
    return {"rope_type": "longrope", **factors, **more}


LINEAR = {"rope_type": "linear", "factor": 2.5}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 6.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 3.5,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_COMMON = _SIZES | {
    "head_dim": 24,
    "hidden_act": "gelu",
    "rms_norm_eps": 0.003,
    "tie_word_embeddings": True,
    "rope_theta": 300.0,
}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_WINDOW = {"use_sliding_window": True, "sliding_window": 7}
_GEMMA = changed(_COMMON, {"hidden_act": ABSENT, "tie_word_embeddings": False}) | {
    "hidden_activation": "silu",
    "attention_bias": True,
    "query_pre_attn_scalar": 40,
    "sliding_window": 7,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 50.0,
    "rope_scaling": LINEAR,
}

BASES = {
    "llama": _COMMON | _BIASES | {"rope_scaling": LLAMA3},
    "mistral": _COMMON | {"sliding_window": 7, "rope_scaling": LINEAR},
    "mixtral": _COMMON
    | {
        "sliding_window": 7,
        "rope_scaling": LLAMA3,
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
    },
    "qwen2": _COMMON | _WINDOW | {"max_window_layers": 1, "rope_scaling": YARN},
    "qwen3": _COMMON
    | _WINDOW
    | {"max_window_layers": 1, "attention_bias": True, "rope_scaling": YARN},
    "qwen3_moe": _COMMON
    | _WINDOW
    | {
        "num_hidden_layers": 4,
        "attention_bias": True,
        "rope_scaling": YARN,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "phi3": changed(_COMMON, {"head_dim": ABSENT})
    | {
        "sliding_window": 7,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 32,
        "rope_scaling": longrope(6),
    },
    "granite": _COMMON
    | _BIASES
    | {
        "rope_scaling": LINEAR,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 5.0,
    },
    "gemma3_text": _GEMMA | {"final_logit_softcapping": 3.0},
    "gemma3": {
        "text_config": _GEMMA | {"tie_word_embeddings": True},
        "vision_config": {
            **dict.fromkeys(("hidden_size", "intermediate_size", "image_size", "patch_size"), 4),
            **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
        },
        "mm_tokens_per_image": 1,
        "tie_word_embeddings": False,
    },
    "gpt2": {
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 128,
        "n_inner": 96,
        "activation_function": "relu",
        "layer_norm_epsilon": 0.003,
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "olmo": changed(_COMMON, {"head_dim": ABSENT, "rms_norm_eps": ABSENT})
    | {"attention_bias": True, "clip_qkv": 1.5, "rope_scaling": YARN},
}

# Changes to one setting.

_KEEP = {*_SIZES, "n_embd", "n_layer", "n_head", "n_positions", "text_config", "vision_config"}
"""At their defaults these are too large to run. Another test compares the defaults themselves."""

_RESHAPING = {
    *_KEEP,
    *_BIASES,
    *("vocab_size", "head_dim", "n_inner", "tie_word_embeddings", "moe_intermediate_size"),
    *("num_experts", "num_local_experts", "decoder_sparse_step", "mlp_only_layers"),
} - {"max_position_embeddings"}
"""Each is changed twice: with tensors to suit it, and with the tensors left as they were."""

_OTHER_SIZES = [
    {"vocab_size": 300},
    {"hidden_size": 32},
    {"intermediate_size": 64},
    {"num_hidden_layers": 1},
    {"num_hidden_layers": 5},
    {"num_attention_heads": 8},
    {"num_key_value_heads": 1},
]
_ROPES = [
    *({"rope_scaling": LLAMA3 | {key: 2}} for key in list(LLAMA3)[1:]),
    {"rope_scaling": changed(LLAMA3, {"original_max_position_embeddings": ABSENT})},
    {"original_max_position_embeddings": 16},
    {"rope_scaling": {"type": "linear", "factor": 3.0}},
    {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}},
    {"rope_scaling": longrope(12, original_max_position_embeddings=32)},
    {"rope_scaling": ABSENT, "rope_parameters": YARN | {"rope_theta": 70.0}},
    {"rope_scaling": None, "rope_parameters": LINEAR},
    {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    {"rope_scaling": LINEAR, "rope_parameters": YARN | {"rope_theta": 70.0}, "rope_theta": ABSENT},
]
_YARNS = [
    {"rope_scaling": YARN | change}
    for change in (
        {"factor": 2.0},
        {"factor": None, "original_max_position_embeddings": 16},
        {"attention_factor": 0.8},
        {"beta_fast": 2.0},
        {"beta_slow": 0.2},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"truncate": False},
    )
]
_LAYER_TYPES = [{"layer_types": [SLIDING, FULL]}, {"layer_types": [FULL, FULL]}]
_ACTIVATIONS = "swish", "relu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"

_CHANGES = {
    "llama": [
        *_OTHER_SIZES,
        *_ROPES,
        *({"hidden_act": name, "rope_scaling": None} for name in _ACTIVATIONS),
        {"num_key_value_heads": None},
    ],
    "mistral": [*_OTHER_SIZES, *_LAYER_TYPES, {"sliding_window": None}, {"sliding_window": 1}],
    "mixtral": [*_OTHER_SIZES, {"num_local_experts": 4}, {"num_experts_per_tok": 1}],
    "qwen2": [*_OTHER_SIZES, *_LAYER_TYPES, *_YARNS, {"max_window_layers": 0}],
    "qwen3": [*_OTHER_SIZES, *_LAYER_TYPES, {"sliding_window": None}],
    "qwen3_moe": [
        *_OTHER_SIZES,
        {"num_experts": 4},
        {"num_experts": 0},
        {"num_experts_per_tok": 1},
        {"moe_intermediate_size": 64},
    ],
    "phi3": [
        *(
            change
            for change in _OTHER_SIZES
            if change.keys() - {"hidden_size", "num_attention_heads"}
        ),
        {"hidden_size": 32, "num_attention_heads": 2},
        {"head_dim": 32, "rope_scaling": None},
        {"partial_rotary_factor": ABSENT, "rope_scaling": longrope(8)},
        {"max_position_embeddings": 512},
        {"original_max_position_embeddings": 39},
        {"original_max_position_embeddings": 40},
        {"rope_scaling": longrope(6, factor=9.0)},
        {"rope_scaling": longrope(6, attention_factor=0.7)},
        {"rope_scaling": longrope(4, partial_rotary_factor=0.5)},
    ],
    "granite": _OTHER_SIZES,
    "gemma3_text": [
        *_OTHER_SIZES,
        *_LAYER_TYPES[1:],
        {"layer_types": [FULL, SLIDING]},
        {"sliding_window_pattern": 1},
        {"rope_scaling": YARN | {"truncate": False}},
        {"rope_parameters": {FULL: {"rope_theta": 70.0}, SLIDING: LINEAR | {"rope_theta": 20.0}}},
        {"rope_scaling": None, "rope_parameters": {FULL: YARN, SLIDING: None}},
    ],
    "gemma3": [],
    "gpt2": [
        {"vocab_size": 300},
        {"n_embd": 32},
        {"n_layer": 1},
        {"n_head": 8},
        {"n_positions": 64},
    ],
    "olmo": [],
}
_ALWAYS_NEEDED = {
    "mixtral": {"num_local_experts"},
    "qwen3_moe": {"num_experts", "num_experts_per_tok", "moe_intermediate_size"},
    "phi3": {"partial_rotary_factor"},
    "gemma3": {"mm_tokens_per_image"},
}


def _show(change):
    def show(value):
        if isinstance(value, dict):
            return f"({_show(value)})"
        return f"{len(value)} numbers" if isinstance(value, list) and len(value) > 3 else value

    return ", ".join(f"{key}={show(value)}" for key, value in change.items())


def _changes():
    for family, base in BASES.items():
        optional = [key for key in base if key not in _KEEP | _ALWAYS_NEEDED.get(family, set())]
        for change in [*({key: ABSENT} for key in optional), *_CHANGES[family]]:
            name = f"{family}: {_show(change)}"
            yield name, Case(family, base, change)
            if change.keys() & _RESHAPING:
                # ABSENT must also remove what `write_checkpoint` would put in.
                yield (
                    f"{name}, with its tensors",
                    Case(family, _sized(family, base, change), change),
                )


def _sized(family, base, change):
    defaults = {"qwen3": 128, "gemma3_text": 256}
    if change.get("head_dim") == ABSENT and family in defaults:
        return base | {"head_dim": defaults[family]}
    return base | change


CHANGED = dict(_changes())
"""Each gives other logits than its family's base, or has the wrong tensors for its settings."""

# Other ways to save the same model.

INERT = {
    "attention_dropout": 0.5,
    "attn_pdrop": 0.5,
    "bos_token_id": 2,
    "dtype": "bfloat16",
    "embd_pdrop": 0.5,
    "eos_token_id": 3,
    "initializer_range": 0.5,
    "output_router_logits": True,
    "pad_token_id": IDS[0],
    "pretraining_tp": 2,
    "reorder_and_upcast_attn": True,
    "resid_pdrop": 0.5,
    "rope_interleaved": True,
    "router_aux_loss_coef": 0.5,
    "router_jitter_noise": 0.5,
    "summary_activation": "tanh",
    "summary_first_dropout": 0.5,
    "summary_proj_to_labels": False,
    "summary_type": "mean",
    "summary_use_proj": False,
    "torch_dtype": "float16",
    "use_cache": False,
    "boi_token_index": 1,
    "eoi_token_index": 1,
    "image_token_index": 1,
}


def _fuse_experts(tensors):
    """As transformers 5 holds them in memory, and can save them."""
    tensors = renaming(
        ("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")
    )(tensors)
    for layer in {name.split(".experts.")[0] for name in tensors if ".experts." in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{layer}.experts.{n}.{part}_proj.weight") for n in range(5)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{layer}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{layer}.experts.down_proj"] = down
    return tensors


def _copy_the_table(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}


def _same(family, then=None, edit=None):
    return Case(family, BASES[family], then, edit)


_INV_FREQ = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(12, np.float32)}
_MASKS = {
    "transformer.h.0.attn.bias": np.tri(128, dtype=bool)[None, None],
    "transformer.h.0.attn.masked_bias": np.array(-1e4, np.float32),
}
_VISION = {
    "vision_tower.vision_model.post_layernorm.weight": np.ones(4, np.float32),
    "multi_modal_projector.mm_input_projection_weight": np.ones((4, 64), np.float32),
}
_INERT_IN_ALL = "attention_dropout", "initializer_range", "pad_token_id", "torch_dtype", "use_cache"
_OLDER_LONGROPE = changed(longrope(6), {"rope_type": ABSENT})

SAME = {
    **{f"{family}: inert settings": _same(family, INERT) for family in BASES},
    # A family that is not built in accepts only the keys that are inert in every family.
    "olmo: inert settings": _same("olmo", {key: INERT[key] for key in _INERT_IN_ALL}),
    **{
        f"{family}: no prefix": _same(family, edit=renaming((r"^(model|transformer)\.", "")))
        for family in ("llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "gpt2")
    },
    "llama: other families' settings": _same("llama", {"sliding_window": 3, "logits_scaling": 2}),
    "llama: inv_freq": _same("llama", edit=adding(_INV_FREQ)),
    "llama: the table under both names": _same("llama", edit=_copy_the_table),
    "llama: the table as lm_head": _same("llama", edit=renaming(("model.embed_tokens", "lm_head"))),
    "llama: rope_parameters": _same(
        "llama",
        {
            "rope_scaling": ABSENT,
            "rope_theta": ABSENT,
            "rope_parameters": LLAMA3 | {"rope_theta": 300.0},
        },
    ),
    "mixtral: fused experts": _same("mixtral", edit=_fuse_experts),
    "mixtral: num_experts": _same("mixtral", {"num_local_experts": ABSENT, "num_experts": 5}),
    "qwen3_moe: fused experts": _same("qwen3_moe", edit=_fuse_experts),
    "qwen3_moe: num_local_experts": _same(
        "qwen3_moe", {"num_experts": ABSENT, "num_local_experts": 5}
    ),
    "phi3: su": _same("phi3", {"rope_scaling": _OLDER_LONGROPE | {"type": "su"}}),
    "phi3: yarn": _same("phi3", {"rope_scaling": _OLDER_LONGROPE | {"type": "yarn"}}),
    "gemma3_text: hidden_act": _same("gemma3_text", {"hidden_act": "relu"}),
    "gemma3: vision tensors": _same("gemma3", edit=adding(_VISION)),
    "gemma3: newer names": _same(
        "gemma3",
        edit=renaming(
            (r"^language_model\.model", "model.language_model"), (r"^language_model\.", "")
        ),
    ),
    "gpt2: masks": _same("gpt2", edit=adding(_MASKS)),
    "gpt2: Llama's spellings": _same("gpt2", {"n_head": ABSENT, "num_attention_heads": 4}),
}

_NEOX = {
    "use_parallel_residual": False,
    "attention_bias": False,
    "hidden_act": "gelu_fast",
    "layer_norm_eps": 0.003,
    "tie_word_embeddings": True,
    "max_position_embeddings": 128,
    "rope_parameters": YARN | {"rope_theta": 300.0, "partial_rotary_factor": 0.5},
}

OTHERS = {
    "gpt_neox": Case("gpt_neox", {}),
    "gpt_neox: as Pythia spells it": Case(
        "gpt_neox",
        {"rotary_pct": 0.5, "rotary_emb_base": 300},
        edit=renaming(("lm_head", "embed_out")),
    ),
    "gpt_neox: off its defaults": Case("gpt_neox", _NEOX),
    "cohere": Case("cohere", {"attention_bias": True, "logit_scale": 0.3}),
    "phi3: within the original context": Case("phi3", BASES["phi3"], length=32),
    "llama: tied, with another lm_head": Case(
        "llama", BASES["llama"] | {"tie_word_embeddings": False}, {"tie_word_embeddings": True}
    ),
    **{f"{family}: tiny": Case(family, {}) for family in BASES if family != "gemma3"},
}

# What llama.cpp's converter is given. It drops the settings that GGUF has no key for.


def _one_bit(tensors):
    """Each run of 128 weights of a matrix becomes its signs times one float16, as in Q1_0."""

    def rounded(matrix):
        runs = matrix.reshape(-1, 128)
        scales = np.abs(runs).mean(axis=1, keepdims=True).astype(np.float16)
        return np.where(runs < 0, -scales, scales).astype(np.float32).reshape(matrix.shape)

    return {name: rounded(each) if each.ndim == 2 else each for name, each in tensors.items()}


def _convertible(family, architecture, edit=None, **changes):
    dropped = dict.fromkeys(("hidden_act", "hidden_activation", *_WINDOW), ABSENT)
    settings = BASES[family] | dropped | {"architectures": [architecture]} | changes
    return Case(family, settings, edit=edit)


_GEMMA_GGUF = {
    "num_hidden_layers": 7,
    "sliding_window": 7,
    "sliding_window_pattern": 6,
    "query_pre_attn_scalar": 24,
}
_FINE_YARN = YARN | {"beta_fast": 2.0, "beta_slow": 0.2, "truncate": False}

CONVERTED = {
    "llama": _convertible("llama", "LlamaForCausalLM"),
    "llama, unscaled": _convertible(
        "llama", "LlamaForCausalLM", rope_scaling=ABSENT, tie_word_embeddings=False
    ),
    "llama, linear": _convertible(
        "llama", "LlamaForCausalLM", rope_scaling=LINEAR, tie_word_embeddings=False
    ),
    "mistral": _convertible("mistral", "MistralForCausalLM", sliding_window=None),
    "mixtral": _convertible("mixtral", "MixtralForCausalLM"),
    "qwen2": _convertible("qwen2", "Qwen2ForCausalLM", head_dim=ABSENT),
    "qwen3": _convertible("qwen3", "Qwen3ForCausalLM", rope_scaling=_FINE_YARN),
    "qwen3, one bit": _convertible(
        "qwen3", "Qwen3ForCausalLM", _one_bit, hidden_size=128, intermediate_size=256, head_dim=32
    ),
    "qwen3_moe": _convertible(
        "qwen3_moe", "Qwen3MoeForCausalLM", decoder_sparse_step=1, mlp_only_layers=[]
    ),
    "phi3": _convertible("phi3", "Phi3ForCausalLM", sliding_window=7),
    "phi3, short": _convertible("phi3", "Phi3ForCausalLM", original_max_position_embeddings=64),
    "granite": _convertible("granite", "GraniteForCausalLM", head_dim=ABSENT),
    "gemma3_text": _convertible("gemma3_text", "Gemma3ForCausalLM", **_GEMMA_GGUF),
    "gemma3_text, 62 layers": _convertible(
        "gemma3_text",
        "Gemma3ForCausalLM",
        **_GEMMA_GGUF | {"num_hidden_layers": 62, "query_pre_attn_scalar": 16},
    ),
    "gpt2": _convertible(
        "gpt2",
        "GPT2LMHeadModel",
        n_ctx=128,
        **dict.fromkeys(("n_inner", "activation_function", "scale_attn_weights"), ABSENT),
        scale_attn_by_inverse_layer_idx=False,
    ),
}

CASES = {
    **{family: _same(family) for family in BASES},
    **CHANGED,
    **SAME,
    **OTHERS,
    **{f"converted {name}": case for name, case in CONVERTED.items()},
}

REAL_MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
