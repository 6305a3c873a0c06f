"""The devices that the mock can pose as."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from treadle.core.layout import MAX_DIMS
from treadle.engine import supported_ops
from treadle_interfaces import (
    BackendCapabilities,
    DataType,
    Device,
    InvalidArgumentError,
    QuantType,
)
from treadle_interfaces.models import IMPLIED_FLAGS
from treadle_testkit.kernels import KERNELS


class Gpu(NamedTuple):
    name: str
    memory: int
    architecture: str
    shared_memory: int
    """The most that one block of a kernel may have."""
    bf16: bool = True


GPUS = {
    "t4": Gpu("Tesla T4", 16 << 30, "sm_75", 64 << 10, bf16=False),
    "l4": Gpu("NVIDIA L4", 24 << 30, "sm_89", 99 << 10),
    "a10g": Gpu("NVIDIA A10G", 24 << 30, "sm_86", 99 << 10),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 24 << 30, "sm_89", 99 << 10),
    "a100": Gpu("NVIDIA A100 80GB", 80 << 30, "sm_80", 163 << 10),
    "h100": Gpu("NVIDIA H100 80GB", 80 << 30, "sm_90", 227 << 10),
}
"""Memory sizes are nominal. The mock takes host memory only for what is allocated."""

DEFAULT_GPU = "a100"


def find(name: str) -> Gpu:
    if name.lower() not in GPUS:
        raise InvalidArgumentError(f"mock: {name!r} is not a preset. Use one of: {', '.join(GPUS)}")
    return GPUS[name.lower()]


def _devices(device: Device, count: int | None) -> list[Device]:
    """The machine's devices. With no `count`, it has just enough GPUs to include `device`."""
    if count is None:
        count = device.index + 1
    if not isinstance(count, int) or count < 1:
        raise InvalidArgumentError(
            f"mock: device_count must be 1 or more, got {count!r}. For no GPU, use unavailable="
        )
    if device.kind == "cpu":
        return [device]
    return [Device(f"cuda:{index}") for index in range(count)]


def describe(
    gpu: Gpu,
    device: Device,
    changes: BackendCapabilities | Mapping[str, Any] | None = None,
    device_count: int | None = None,
) -> BackendCapabilities:
    """A GPU's capabilities with `changes`. Taking away a flag takes away what it stands for."""
    fields: dict[str, Any] = {
        "supported_dtypes": DataType,
        "supported_devices": _devices(device, device_count),
        "supported_quant_types": QuantType,
        "supported_ops": supported_ops(KERNELS),
        "max_tensor_dims": MAX_DIMS,
        "total_memory": gpu.memory,
        "architecture": gpu.architecture,
        "supports_bf16": gpu.bf16,
        "supports_flash_attention": True,
        "supports_graphs": True,
        "supports_custom_kernels": device.kind == "cuda",
    }
    try:
        stated = BackendCapabilities(**fields | dict(changes or {}))
    except ValidationError as error:
        raise InvalidArgumentError(f"mock: bad capabilities: {error}") from None
    fields = dict(stated)
    for flag, name, members in IMPLIED_FLAGS:
        if not fields[flag]:
            fields[name] -= members
    return stated.model_copy(update=fields)
