"""The networks' names for the tensors of a GGUF file."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_EXPERT_PARTS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


class Names(NamedTuple):
    """Each key is a whole name, or one without its `.weight` or `.bias`."""

    outer: Mapping[str, str]
    blocks: str
    inner: Mapping[str, str]
    """For what follows `blk.N.`"""

    def rename(self, name: str) -> str:
        """A name that is not known is kept apart from those that a network may ask for."""
        if in_block := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            found = _look_up(self.inner, in_block[2])
            found = found and f"{self.blocks}.{in_block[1]}.{found}"
        else:
            found = _look_up(self.outer, name)
        return found or f"gguf:{name}"

    def spell(self, name: str) -> str:
        """The file's name for one of the network's."""
        if in_block := re.fullmatch(rf"{self.blocks}\.(\d+)\.(.*)", name):
            return f"blk.{in_block[1]}.{_look_up(_inverse(self.inner), in_block[2]) or in_block[2]}"
        return _look_up(_inverse(self.outer), name) or name


def _inverse(names: Mapping[str, str]) -> dict[str, str]:
    return {ours: theirs for theirs, ours in names.items()}


def _look_up(names: Mapping[str, str], name: str) -> str | None:
    stem, _, kind = name.rpartition(".")
    if one_expert := re.fullmatch(r"ffn_(gate|up|down)\.(\d+)", stem):  # Before April 2024.
        return f"mlp.experts.{one_expert[2]}.{_EXPERT_PARTS[one_expert[1]]}.{kind}"
    return f"{names[stem]}.{kind}" if stem in names else names.get(name)


LLAMA = Names(
    {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
        "rope_freqs.weight": "model.rotary_emb.all_factors",
        "rope_factors_short.weight": "model.rotary_emb.short_factors",
        "rope_factors_long.weight": "model.rotary_emb.long_factors",
    },
    "model.layers",
    {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_qkv": "self_attn.qkv_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps.weight": "mlp.experts.gate_proj",
        "ffn_up_exps.weight": "mlp.experts.up_proj",
        "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
        "ffn_down_exps.weight": "mlp.experts.down_proj",
    },
)

PHI3 = LLAMA._replace(inner={**LLAMA.inner, "ffn_up": "mlp.gate_up_proj"})

GEMMA3 = LLAMA._replace(
    inner={
        **LLAMA.inner,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
)

GPT2 = Names(
    {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    },
    "transformer.h",
    {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
)
