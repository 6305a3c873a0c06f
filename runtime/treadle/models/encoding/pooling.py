"""From a state for each token to one vector for each text."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field, field_validator, model_validator

from treadle import ComputeBackend, TensorLike
from treadle.models.encoding.packing import Packed, Run, join
from treadle.models.settings import Settings

Mode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_MODE_OF_FLAG: Mapping[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Older versions save a flag for each mode, and join the modes' vectors in this order."""


class Pooling(Settings):
    pooling_mode: Annotated[tuple[Mode, ...], Field(min_length=1)] = ("mean",)
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_flags(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        flagged = [key for key, on in config.items() if on and key.startswith("pooling_mode_")]
        if unknown := [key for key in flagged if key not in _MODE_OF_FLAG]:
            raise ValueError(f"{unknown[0]} is not a known way to pool")
        modes = [mode for flag, mode in _MODE_OF_FLAG.items() if flag in flagged]
        return {"pooling_mode": modes or ["mean"], **config}

    @field_validator("pooling_mode", mode="before")
    @classmethod
    def _as_list(cls, modes: object) -> object:
        return [modes] if isinstance(modes, str) else modes

    def pool(self, backend: ComputeBackend, states: TensorLike, batch: Packed) -> TensorLike:
        """`[texts, modes * width]` from `[tokens, width]`."""
        ops = backend.ops
        runs = list(zip(batch.by_run(ops, states, -1), batch.runs, strict=True))
        vectors = [
            join(ops, [_pool_run(backend, mode, part, run) for part, run in runs])
            for mode in self.pooling_mode
        ]
        return join(ops, vectors, axis=1)


def _pool_run(backend: ComputeBackend, mode: Mode, states: TensorLike, run: Run) -> TensorLike:
    ops, x = backend.ops, states[:, run.unpooled :]
    match mode:
        case "cls":
            return x[:, 0]
        case "lasttoken":
            return x[:, -1]
        case "max":
            return ops.max(x, 1)
        case "mean":
            return ops.mean(x, 1)
        case "mean_sqrt_len_tokens":
            return ops.sum(x, 1) / math.sqrt(x.shape[1])
        case "weightedmean":
            places = np.arange(run.unpooled, run.length, dtype=np.float32) + 1
            return ops.sum(x * backend.factory.from_numpy(places[:, None] / places.sum()), 1)
