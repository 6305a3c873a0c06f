"""Treadle: an async tensor runtime for inference services."""

from typing import TYPE_CHECKING

from treadle import quant, registry, weights
from treadle_interfaces import (
    BackendCapabilities,
    BackendRequirements,
    BackendStatus,
    BackendUnavailableError,
    CompiledFunction,
    ComputeBackend,
    DataType,
    DeadlockError,
    Device,
    DeviceError,
    DeviceLike,
    DeviceLostError,
    DTypeError,
    DTypeLike,
    Graph,
    GraphError,
    InvalidArgumentError,
    JobAbortedError,
    JobCancelledError,
    KernelError,
    KernelManager,
    KVCache,
    LaunchConfig,
    LoadProgress,
    MemoryInfo,
    MemoryManager,
    MissingFileError,
    NotInitializedError,
    OutOfMemoryError,
    OutOfRangeError,
    ProbeResult,
    QuantizedTensor,
    QuantLike,
    QuantType,
    Scalar,
    ShapeError,
    ShapeLike,
    TensorFactory,
    TensorLike,
    TensorOps,
    TreadleError,
    UnsupportedError,
    Weight,
    WeightFileError,
    WeightNotFoundError,
    WeightStore,
)

if TYPE_CHECKING:
    from treadle.backend import Backend

__all__ = [
    "Backend",
    "BackendCapabilities",
    "BackendRequirements",
    "BackendStatus",
    "BackendUnavailableError",
    "CompiledFunction",
    "ComputeBackend",
    "DTypeError",
    "DTypeLike",
    "DataType",
    "DeadlockError",
    "Device",
    "DeviceError",
    "DeviceLike",
    "DeviceLostError",
    "Graph",
    "GraphError",
    "InvalidArgumentError",
    "JobAbortedError",
    "JobCancelledError",
    "KVCache",
    "KernelError",
    "KernelManager",
    "LaunchConfig",
    "LoadProgress",
    "MemoryInfo",
    "MemoryManager",
    "MissingFileError",
    "NotInitializedError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "ProbeResult",
    "QuantLike",
    "QuantType",
    "QuantizedTensor",
    "Scalar",
    "ShapeError",
    "ShapeLike",
    "TensorFactory",
    "TensorLike",
    "TensorOps",
    "TreadleError",
    "UnsupportedError",
    "Weight",
    "WeightFileError",
    "WeightNotFoundError",
    "WeightStore",
    "quant",
    "registry",
    "weights",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """`Backend` loads on first use, since it brings in most of the runtime."""
        if name == "Backend":
            from treadle.backend import Backend

            return Backend
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
