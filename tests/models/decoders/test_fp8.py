"""FP8 checkpoints run as their scaled weights. Other kinds of quantization are refused."""

import ml_dtypes
import numpy as np
import pytest

from models.decoders.cases import CASES, IDS
from models.decoders.running import distance, logits_of
from treadle.models import Decoder, ModelError, read_checkpoint

BLOCK = 40, 48
"""It divides no matrix evenly, and straddles the parts of those that are fused."""


def compressed(**weights):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "group_size": None, **weights}
    group = {"targets": ["Linear"], "weights": scheme, "input_activations": {"dynamic": True}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }


def one(shape):
    return np.ones(()), shape


def by_row(shape):
    return np.ones((*shape[:-1], 1)), (1, shape[-1])


def by_block(shape, block=BLOCK):
    return np.ones((*shape[:-2], *np.ceil(np.divide(shape[-2:], block)).astype(int))), block


def quantized(tensors, scaling, suffix):
    """The tensors of an FP8 checkpoint, and those of a float32 one with the same values."""
    random, eight_bit, plain = np.random.default_rng(0), dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if "proj" in name and weight.ndim > 1:
            ones, (height, width) = scaling(weight.shape)[0], scaling(weight.shape)[1][-2:]
            scales = np.asarray(random.uniform(0.005, 0.02, ones.shape), np.float32)
            spread = np.atleast_2d(scales).repeat(height, -2).repeat(width, -1)
            spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
            codes = (weight / spread).astype(ml_dtypes.float8_e4m3fn)
            eight_bit |= {name: codes, name + suffix: scales}
            eight_bit[name.removesuffix(".weight") + ".input_scale"] = np.ones((), np.float32)
            plain[name] = codes.astype(np.float32) * spread
    return eight_bit, plain


def write(folder, case, config, edit):
    original = CASES[case]
    before = original.edit or dict
    then = {"quantization_config": config}
    return original._replace(then=then, edit=lambda tensors: edit(before(tensors))).write(folder)


FINE_GRAINED = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}


@pytest.mark.parametrize(
    ("case", "config", "scaling", "suffix"),
    [
        ("llama", {"quant_method": "fp8", "activation_scheme": "static"}, one, "_scale"),
        ("llama", {"quant_method": "fp8"}, lambda s: by_block(s, (128, 128)), "_scale_inv"),
        ("llama", {"quant_method": "fbgemm_fp8"}, by_row, "_scale"),
        ("llama", compressed(strategy="tensor"), one, "_scale"),
        ("phi3", compressed(strategy="channel"), by_row, "_scale"),
        ("phi3", compressed(strategy="block", block_structure=BLOCK), by_block, "_scale"),
        ("llama", compressed(strategy="block", block_structure="40x48"), by_block, "_scale"),
        ("llama", compressed(strategy="block", block_structure=BLOCK), by_row, "_scale"),
        ("gemma3", FINE_GRAINED, by_block, "_scale_inv"),
        ("qwen3_moe", FINE_GRAINED, by_block, "_scale_inv"),
        ("qwen3_moe: fused experts", FINE_GRAINED, by_block, "_scale_inv"),
        ("llama", None, one, "_scale"),
    ],
)
def test_fp8_runs_as_its_scaled_weights(case, config, scaling, suffix, tmp_path):
    fp8 = write(tmp_path / "fp8", case, config, lambda t: quantized(t, scaling, suffix)[0])
    plain = write(tmp_path / "plain", case, None, lambda t: quantized(t, scaling, suffix)[1])
    assert distance(logits_of(fp8, IDS), logits_of(plain, IDS)) < 1e-5


def test_8_bit_floats_that_have_no_scales_are_the_weights(tmp_path):
    def narrow(tensors):
        return {name: each.astype(ml_dtypes.float8_e4m3fn) for name, each in tensors.items()}

    def widen(tensors):
        return {name: each.astype(np.float32) for name, each in narrow(tensors).items()}

    fp8, plain = (write(tmp_path / edit.__name__, "llama", None, edit) for edit in (narrow, widen))
    assert distance(logits_of(fp8, IDS), logits_of(plain, IDS)) < 1e-5


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("config", [FINE_GRAINED, None])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{UP}_scale_inv", None),
        (f"{UP}_scale_inv", np.ones((5, 5), np.float32)),
        (f"{UP}_scale_inv", np.ones((), np.uint8)),
        (f"{UP}_scale", np.ones((), np.float32)),
        (f"{UP}_zero_point", np.ones((), np.float32)),
        ("model.norm.weight_scale", np.ones((), np.float32)),
    ],
)
def test_scales_that_are_missing_or_do_not_fit_are_refused_by_name(config, name, tensor, tmp_path):
    def edit(tensors):
        changed = quantized(tensors, one, "_scale_inv")[0] | {name: tensor}
        return {key: each for key, each in changed.items() if each is not None}

    with pytest.raises(ModelError, match=name):
        read_checkpoint(write(tmp_path, "llama", config, edit), Decoder)


def test_blocks_of_an_unstated_size_are_not_guessed(tmp_path):
    write(tmp_path, "qwen3_moe", None, lambda t: quantized(t, by_block, "_scale_inv")[0])
    with pytest.raises(ModelError, match="weight_scale_inv"):
        read_checkpoint(tmp_path, Decoder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({"quant_method": name, "bits": 4}, name) for name in ("gptq", "awq", "mxfp4", "hqq")),
        ({"load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": ["fp8"]}, "is not implemented"),
        (FINE_GRAINED | {"expert_dtype": "fp4"}, "fp4"),
        (compressed(type="int"), "type = 'int'"),
        (compressed(num_bits=4), "num_bits = 4"),
        (compressed(symmetric=False), "symmetric"),
        (compressed(strategy="group", group_size=32), "strategy = 'group'"),
        (compressed() | {"format": "pack-quantized"}, "pack-quantized"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_quantization_is_refused_by_name_without_the_weights(config, message, tmp_path):
    write(tmp_path, "llama", config, dict)
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match=f"quantization_config.*{message}"):
        read_checkpoint(tmp_path, Decoder)
