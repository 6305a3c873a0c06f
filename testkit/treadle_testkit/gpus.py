"""The devices that the mock can pose as."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from treadle.ops import PUBLIC
from treadle_interfaces import (
    BackendCapabilities,
    DataType,
    Device,
    InvalidArgumentError,
    QuantType,
)


class Gpu(NamedTuple):
    name: str
    memory: int
    architecture: str
    bf16: bool = True


GPUS = {
    "t4": Gpu("Tesla T4", 16 << 30, "sm_75", bf16=False),
    "l4": Gpu("NVIDIA L4", 24 << 30, "sm_89"),
    "a10g": Gpu("NVIDIA A10G", 24 << 30, "sm_86"),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 24 << 30, "sm_89"),
    "a100": Gpu("NVIDIA A100 80GB", 80 << 30, "sm_80"),
    "h100": Gpu("NVIDIA H100 80GB", 80 << 30, "sm_90"),
}
"""Memory sizes are nominal. The mock takes host memory only for what is allocated."""

DEFAULT_GPU = "a100"

# Each flag, the set that says the same thing, and the members that it stands for.
_FLAGS: tuple[tuple[str, str, frozenset[Any]], ...] = (
    ("supports_fp16", "supported_dtypes", frozenset({DataType.FLOAT16})),
    ("supports_bf16", "supported_dtypes", frozenset({DataType.BFLOAT16})),
    ("supports_int8", "supported_dtypes", frozenset({DataType.INT8})),
    ("supports_paged_attention", "supported_ops", frozenset({"write_kv", "paged_attention"})),
)


def find(name: str) -> Gpu:
    if name.lower() not in GPUS:
        raise InvalidArgumentError(f"mock: {name!r} is not a preset. Use one of: {', '.join(GPUS)}")
    return GPUS[name.lower()]


def describe(
    gpu: Gpu, device: Device, changes: BackendCapabilities | Mapping[str, Any] | None = None
) -> BackendCapabilities:
    """A GPU's capabilities with `changes`. Taking away a flag takes away what it stands for."""
    others = (Device(f"cuda:{index}") for index in range(device.index))
    fields: dict[str, Any] = {
        "supported_dtypes": DataType,
        "supported_devices": (*others, device),
        "supported_quant_types": QuantType,
        "supported_ops": set(PUBLIC),
        "total_memory": gpu.memory,
        "architecture": gpu.architecture,
        "supports_fp16": True,
        "supports_bf16": gpu.bf16,
        "supports_int8": True,
        "supports_flash_attention": True,
        "supports_paged_attention": True,
        "supports_graphs": True,
        "supports_custom_kernels": device.kind == "cuda",
    }
    try:
        stated = BackendCapabilities(**fields | dict(changes or {}))
    except ValidationError as error:
        raise InvalidArgumentError(f"mock: bad capabilities: {error}") from None
    fields = dict(stated)
    for flag, name, members in _FLAGS:
        if not (fields[flag] and members <= fields[name]):
            fields[flag], fields[name] = False, fields[name] - members
    return stated.model_copy(update=fields)
