"""Checkpoints of 8-bit floats with scales, the one `quantization_config` that is implemented."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, PositiveInt

from treadle.models.errors import ModelError
from treadle.models.settings import Settings
from treadle.weights import Recipe, TensorInfo

ACTIVATION_SCALES = r".*[._](input_scale(_ub)?|activation_scale)|.*\.(q|k|v|kv|prob)_scale"
"""These round activations to 8 bits. Treadle computes in wider floats, and needs none."""

_SCALE_SUFFIXES = "_scale", "_scale_inv"  # Despite their names, both multiply.

_Block: TypeAlias = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda size: size.split("x") if isinstance(size, str) else size),
]
"""Rows and columns, also written "128x128"."""


class Fp8(Settings):
    """A scale for each tensor or each row, which is all that `fbgemm_fp8` has."""

    @property
    def block(self) -> tuple[int, int] | None:
        return None


class _FineGrained(Fp8):
    weight_block_size: _Block | None = (128, 128)
    expert_dtype: Literal["fp8"] = "fp8"

    @property
    def block(self) -> tuple[int, int] | None:
        return self.weight_block_size


class _Weights(Settings):
    type: Literal["float"]
    num_bits: Literal[8] = 8
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "block"] | None = None
    group_size: Literal[-1] | None = None
    block_structure: _Block | None = None


class _Group(Settings):
    weights: _Weights | None = None


class _Sparsity(Settings):
    format: Literal["dense"] = "dense"


class _CompressedTensors(Fp8):
    format: Literal["float-quantized", "naive-quantized", "dense"] = "dense"
    config_groups: Mapping[str, _Group] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[None, None] | None = None
    """Rotations of the weights and activations. It must be empty."""

    @property
    def block(self) -> tuple[int, int] | None:
        groups = (self.config_groups or {}).values()
        blocks = {each.weights.block_structure for each in groups if each.weights} - {None}
        if len(blocks) > 1:
            raise ModelError("quantization_config: cannot run more than one block_structure")
        return next(iter(blocks), None)


_METHODS: Mapping[str, type[Fp8]] = {
    "fp8": _FineGrained,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": _CompressedTensors,
}


def read_fp8(config: Mapping[str, Any], where: str) -> Fp8 | None:
    """Refuses any other method of quantization, by name."""
    text = config.get("text_config")
    places = [config, text] if isinstance(text, Mapping) else [config]
    # The other two are those of early compressed-tensors, and of MLX.
    keys = "quantization_config", "compression_config", "quantization"
    found = [(key, place[key]) for place in places for key in keys if place.get(key)]
    if not found:
        return None
    key, stated = found[0]
    method = stated.get("quant_method") if isinstance(stated, Mapping) else None
    if not isinstance(method, str) or method not in _METHODS:
        raise ModelError(
            f"{where}: {key} {method or stated!r:.100} is not implemented. Use the "
            "model's unquantized, FP8 or GGUF files"
        )
    return _METHODS[method].parse(stated, f"{where}, {key} {method!r}")


def with_scales(
    recipes: Mapping[str, Recipe], stored: Mapping[str, TensorInfo], fp8: Fp8 | None, where: str
) -> Mapping[str, Recipe]:
    """The recipes, multiplying in the scales that their 8-bit tensors have."""
    if fp8 is None and not any(name.endswith(_SCALE_SUFFIXES) for name in stored):
        return recipes  # Any 8-bit floats are the weights themselves.
    block = None if fp8 is None else fp8.block
    return {name: _scaled(recipe, stored, block, where) for name, recipe in recipes.items()}


def _scaled(
    recipe: Recipe, stored: Mapping[str, TensorInfo], block: tuple[int, int] | None, where: str
) -> Recipe:
    names = (recipe.tensor,) if isinstance(recipe.tensor, str) else recipe.tensor
    if not stored[names[0]].file_type.startswith("F8_"):
        return recipe
    scales = tuple(_scale_of(name, stored, where) for name in names)
    shape, scale_shape = stored[names[0]].shape, stored[scales[0]].shape
    is_by_row = scale_shape in (shape[:-1], (*shape[:-1], 1))
    is_by_matrix = prod(scale_shape) <= prod(shape[:-2])
    if block is None and not (is_by_row or is_by_matrix):
        raise ModelError(
            f"{where}: {scales[0]!r} has scales for blocks, but no quantization_config gives "
            "their size"
        )
    return replace(
        recipe,
        scale=scales[0] if isinstance(recipe.tensor, str) else scales,
        scale_block=None if is_by_row else block,
    )


def _scale_of(name: str, stored: Mapping[str, TensorInfo], where: str) -> str:
    spellings = [name + suffix for suffix in _SCALE_SUFFIXES]
    found = [each for each in spellings if each in stored]
    if len(found) != 1:
        raise ModelError(
            f"{where}: FP8 tensor {name!r} must have its scales in one of "
            f"{' and '.join(map(repr, spellings))}, but has {len(found)}"
        )
    return found[0]
