"""Files as llama.cpp's converter writes them follow transformers, or are refused by name."""

import re

import anyio
import numpy as np
import pytest
from gguf import GGMLQuantizationType

import treadle
from models.decoders.cases import ABSENT, CONVERTED, IDS, changed
from models.decoders.converted import converted, write_gguf
from models.decoders.running import distance, error, logits_of
from treadle import QuantType
from treadle.models import Decoder, ModelError, read_checkpoint
from treadle_testkit import MockBackend

TOLERANCE = 1e-4
FAMILIES = [case for case in CONVERTED if "," not in case]


def edited(folder, case, changes):
    """`changes` has keys under the architecture's prefix."""
    metadata, tensors = converted(folder, case)
    prefixed = {f"{metadata['general.architecture']}.{key}": new for key, new in changes.items()}
    return write_gguf(folder, changed(metadata, prefixed), tensors)


@pytest.mark.parametrize("case", CONVERTED)
def test_logits_match_transformers(case, tmp_path):
    logits = logits_of(write_gguf(tmp_path, *converted(tmp_path, case)), IDS)
    assert error(logits, f"converted {case}") < TOLERANCE


@pytest.mark.parametrize(
    ("case", "changes", "same_as"),
    [
        ("llama, unscaled", {"rope.scale_linear": 2.5}, "llama, linear"),
        ("llama, unscaled", {"rope.scaling.factor": 2.5}, "llama, linear"),
        ("llama, linear", {"rope.scale_linear": 9.0}, "llama, linear"),
        ("llama, linear", {"rope.scaling.type": "none"}, "llama, unscaled"),
        ("llama, linear", {"rope.scaling.factor": 0.0}, "llama, unscaled"),
        ("llama", {"expert_count": 0, "expert_used_count": 0, "pooling_type": 1}, "llama"),
        ("llama", {"attention.sliding_window": 3}, "llama"),
        ("granite", {"attention.head_count_kv": [2, 2], "ssm.state_size": 8}, "granite"),
        ("qwen3_moe", {"expert_feed_forward_length": ABSENT}, "qwen3_moe"),
        ("gemma3_text", {"attention.sliding_window_pattern": 6}, "gemma3_text"),
        (
            "gemma3_text",
            {"attention.sliding_window_pattern": [layer != 5 for layer in range(7)]},
            "gemma3_text",
        ),
    ],
    ids=str,
)
def test_other_spellings_mean_what_they_do_in_llama_cpp(case, changes, same_as, tmp_path):
    logits = logits_of(edited(tmp_path, case, changes), IDS)
    assert error(logits, f"converted {same_as}") < TOLERANCE


@pytest.mark.parametrize("pattern", [2, [True, False] * 3 + [True]], ids=str)
def test_gemmas_window_pattern_is_followed(pattern, tmp_path):
    path = edited(tmp_path, "gemma3_text", {"attention.sliding_window_pattern": pattern})
    folder = CONVERTED["gemma3_text"]._replace(then={"sliding_window_pattern": 2}).write(tmp_path)
    assert distance(logits_of(path, IDS), logits_of(folder, IDS)) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        *((case, {"attention.clamp_kqv": 8.0}, r"\.attention\.clamp_kqv") for case in FAMILIES),
        ("llama", {"attention.causal": False}, "attention.causal"),
        ("llama", {"block_count": 10**9}, "block_count"),
        ("llama", {"embedding_length": ABSENT}, "embedding_length is missing"),
        ("llama", {"attention.head_count_kv": [2, 1]}, "head_count_kv.*same in every layer"),
        ("llama", {"attention.value_length": 16}, "attention.value_length"),
        ("llama", {"rope.dimension_count": 12}, "rope.dimension_count"),
        ("llama", {"rope.scaling.type": "ntk"}, "rope.scaling.type = 'ntk'"),
        ("llama", {"rope.scaling.attn_factor": 2.0}, "rope.scaling.attn_factor"),
        ("llama", {"rope.scaling.type": "longrope"}, "rope_factors_short"),
        ("mixtral", {"expert_used_count": 6}, "expert_used_count"),
        ("qwen3", {"expert_count": 4}, "expert_count"),
        ("qwen3_moe", {"expert_group_count": 2}, "expert_group_count"),
        ("granite", {"rope.scaling.finetuned": False}, "rope.scaling.finetuned"),
    ],
    ids=str,
)
def test_metadata_that_cannot_be_run_is_refused_by_name(case, changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read_checkpoint(edited(tmp_path, case, changes), Decoder)


@pytest.mark.parametrize(
    ("key", "value"), [("general.architecture", "mamba"), ("prism.hadamard.version", 1)]
)
def test_another_kind_of_model_is_refused_by_name(key, value, tmp_path):
    metadata, tensors = converted(tmp_path, "qwen3")
    with pytest.raises(ModelError, match=key):
        read_checkpoint(write_gguf(tmp_path, metadata | {key: value}, tensors), Decoder)


@pytest.mark.parametrize("case", FAMILIES)
def test_each_missing_or_extra_tensor_is_refused_by_name(case, tmp_path):
    metadata, tensors = converted(tmp_path, case)
    optional = r"output\.weight|rope_freqs\.weight" + ("" if case == "gpt2" else r"|.*\.bias")
    for name in tensors:
        if re.fullmatch(optional, name) or re.match(r"blk\.[1-9]", name):
            continue
        path = write_gguf(tmp_path, metadata, {n: t for n, t in tensors.items() if n != name})
        with pytest.raises(ModelError, match=rf"{re.escape(repr(name))}.*lacks"):
            read_checkpoint(path, Decoder)
    for name in "blk.9.attn_norm.weight", "blk.0.attn_sinks.weight", "model.norm.bias":
        path = write_gguf(tmp_path, metadata, tensors | {name: np.ones(64, np.float32)})
        with pytest.raises(ModelError, match=f"holds tensor '{name}'"):
            read_checkpoint(path, Decoder)


def test_a_bias_that_is_left_out_counts_as_zero(tmp_path):
    metadata, tensors = converted(tmp_path, "llama")
    bias = tensors.pop("blk.1.attn_v.bias")
    without = logits_of(write_gguf(tmp_path, metadata, tensors), IDS)
    zeroed = logits_of(
        write_gguf(tmp_path, metadata, tensors | {"blk.1.attn_v.bias": 0 * bias}), IDS
    )
    assert distance(without, zeroed) < TOLERANCE < error(without, "converted llama")


def _fuse(tensors, parts, whole, axis):
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], whole)] = np.concatenate(pieces, axis)


@pytest.mark.parametrize("case", ["llama", "qwen3_moe"])
def test_the_converters_fused_tensors_match(case, tmp_path):
    metadata, tensors = converted(tmp_path, case)
    _fuse(tensors, ["attn_q", "attn_k", "attn_v"], "attn_qkv", 0)
    _fuse(tensors, ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", 1)
    logits = logits_of(write_gguf(tmp_path, metadata, tensors), IDS)
    assert error(logits, f"converted {case}") < TOLERANCE


def test_an_early_mixtral_with_a_tensor_for_each_expert_matches(tmp_path):
    metadata, tensors = converted(tmp_path, "mixtral")
    for name in [name for name in tensors if "_exps" in name]:
        for expert, matrix in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{expert}")] = matrix
    logits = logits_of(write_gguf(tmp_path, metadata, tensors), IDS)
    assert error(logits, "converted mixtral") < TOLERANCE


def test_rope_factors_are_loaded_unrounded_with_any_part_of_a_model(tmp_path):
    path = write_gguf(tmp_path, *converted(tmp_path, "llama"))
    checkpoint = read_checkpoint(path, Decoder, dtype="bfloat16")

    async def load():
        async with MockBackend() as backend, checkpoint.loaded(backend, only=[], progress=False):
            return [weight.dtype for weight in backend.weights.values()]

    assert anyio.run(load) == ["float32", "float32"]


def _q1_0(matrix):
    """Each block is a float16 scale, and a bit for each of 128 weights that is set if positive."""
    runs = matrix.reshape(-1, 128)
    scales = np.abs(runs[:, :1]).astype("<f2").view(np.uint8)
    blocks = np.hstack([scales, np.packbits(runs > 0, axis=1, bitorder="little")])
    return blocks.reshape(len(matrix), -1), GGMLQuantizationType.Q1_0


def test_a_qwen3_in_q1_0_runs_on_the_cpu(tmp_path):
    metadata, tensors = converted(tmp_path, "qwen3, one bit")
    packed = {name: _q1_0(each) if each.ndim == 2 else each for name, each in tensors.items()}
    path = write_gguf(tmp_path, metadata, packed)
    weights = read_checkpoint(path, Decoder).weights.tensors.values()
    assert all(each.loads_as is QuantType.Q1_0 for each in weights if len(each.shape) == 2)
    logits = logits_of(path, IDS, backend=treadle.registry.create("cpu"))
    assert error(logits, "converted qwen3, one bit") < 0.05  # Activations are rounded to 8 bits.
