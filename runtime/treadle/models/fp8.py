"""Checkpoints of 8-bit floats with scales, the one `quantization_config` that is implemented."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveInt

from treadle.models.errors import ModelError
from treadle.models.settings import Settings
from treadle.weights import Recipe, TensorInfo

ACTIVATION_SCALES = r".*\.(input_scale|input_scale_ub|activation_scale|[kv]_scale|kv_scale)"
"""These round activations to 8 bits. Treadle computes in wider floats, and needs none."""

_METHODS = "fp8", "fbgemm_fp8", "compressed-tensors"
_SCALE_SUFFIXES = "_scale", "_scale_inv"  # Despite their names, both multiply.


class _Weights(Settings):
    type: Literal["float"]
    num_bits: Literal[8]
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "block"] = "tensor"
    block_structure: tuple[PositiveInt, PositiveInt] | None = None


class _Group(Settings):
    weights: _Weights


class _Sparsity(Settings):
    format: Literal["dense"] = "dense"


class Fp8(Settings):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    format: Literal["float-quantized", "naive-quantized"] = "float-quantized"
    config_groups: Mapping[str, _Group] = {}
    sparsity_config: _Sparsity | None = None
    transform_config: dict[None, None] | None = None
    """Rotations of the weights and activations. It must be empty."""

    @property
    def block(self) -> tuple[int, int] | None:
        blocks = {group.weights.block_structure for group in self.config_groups.values()}
        blocks = (blocks | {self.weight_block_size}) - {None}
        if len(blocks) > 1:
            raise ModelError("quantization_config: several sizes of block are not implemented")
        return next(iter(blocks), None)


def read_fp8(config: Mapping[str, Any], where: str) -> Fp8:
    """Refuses any other method of quantization, by name."""
    stated = config.get("quantization_config") or config.get("quantization")
    if stated is None:
        return Fp8.model_construct()
    method = stated.get("quant_method") if isinstance(stated, dict) else None
    if method not in _METHODS:
        raise ModelError(
            f"{where}: quantization_config {method or stated!r:.100} is not implemented. Use the "
            "model's unquantized, FP8 or GGUF files"
        )
    return Fp8.parse(stated, f"{where}, quantization_config {method!r}")


def with_scales(recipe: Recipe, stored: Mapping[str, TensorInfo], fp8: Fp8, where: str) -> Recipe:
    """`recipe`, multiplying in the scales that its tensors have."""
    is_stack = isinstance(recipe.tensor, tuple)
    names = recipe.tensor if isinstance(recipe.tensor, tuple) else (recipe.tensor,)
    eight_bit = [name for name in names if stored[name].file_type.startswith("F8_")]
    scales = [name + end for name in eight_bit for end in _SCALE_SUFFIXES if name + end in stored]
    if not eight_bit:
        return recipe
    if len(scales) != len(names):
        raise ModelError(f"{where}: FP8 tensor {eight_bit[0]!r} must have one tensor of scales")
    return replace(recipe, scale=tuple(scales) if is_stack else scales[0], scale_block=fp8.block)
