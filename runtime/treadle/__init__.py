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
    from treadle.core.jobs import deferred_checks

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
    "deferred_checks",
    "quant",
    "registry",
    "weights",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """These load on first use. `Backend` brings in most of the runtime."""
        if name == "Backend":
            from treadle.backend import Backend

            return Backend
        if name == "deferred_checks":
            from treadle.core.jobs import deferred_checks

            return deferred_checks
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
