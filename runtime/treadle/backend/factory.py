"""The tensor factory of every backend."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.backend.dispatch import Dispatcher
from treadle.core import arrays
from treadle.core.jobs import current
from treadle.core.layout import Layout, dense, integers, paged
from treadle.ops import internal, ranges
from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Cache, Tensor
from treadle_interfaces import (
    DataType,
    Device,
    DeviceError,
    DeviceLike,
    DTypeError,
    DTypeLike,
    GraphError,
    InvalidArgumentError,
    Scalar,
    ShapeError,
    ShapeLike,
    TensorLike,
)

_DLPACK_KINDS = {1: "cpu", 2: "cuda", 3: "cpu"}  # 3 is pinned host memory.
_RANDOM_BATCH = 1 << 18


class Factory:
    """Implements `TensorFactory`."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def _on(self, op: str, device: DeviceLike | None) -> Dispatcher:
        own = self._dispatcher.device
        if device is not None and Device(device) != own:
            raise DeviceError(f"{op}: this factory makes tensors on {own}, not on {device}")
        return self._dispatcher

    def _upload(
        self, op: str, array: NDArray[Any], dtype: DataType, device: DeviceLike | None
    ) -> Tensor:
        dispatcher = self._on(op, device)
        tensor = dispatcher.new_tensor(op, dense(array.shape, dtype))
        with dispatcher.watching():
            dispatcher.engine.upload(tensor, array)
        return _constant(tensor)

    def from_numpy(
        self, array: ArrayLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        return self._upload("from_numpy", *arrays.as_array("from_numpy", array, dtype), device)

    def from_slice(
        self,
        data: ArrayLike,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
    ) -> Tensor:
        array, dtype = arrays.as_array("from_slice", data, dtype)
        layout = _layout("from_slice", shape, dtype)
        if array.size != layout.size:
            raise ShapeError(
                f"from_slice: shape {layout.shape} holds {layout.size} values, got {array.size}"
            )
        return self._upload("from_slice", array.reshape(layout.shape), dtype, device)

    def from_dlpack(self, source: Any) -> Tensor:
        if not hasattr(source, "__dlpack_device__"):
            raise DTypeError(f"from_dlpack: {type(source).__name__} does not support DLPack")
        kind, index = source.__dlpack_device__()
        if kind not in _DLPACK_KINDS:
            raise DeviceError(f"from_dlpack: DLPack device type {kind} is not supported")
        device = "cpu" if _DLPACK_KINDS[kind] == "cpu" else f"cuda:{index}"
        dispatcher = self._on("from_dlpack", device)
        dispatcher.require_ready("from_dlpack")
        layout, block, readonly = dispatcher.engine.import_dlpack(source)
        dispatcher.check_layout("from_dlpack", layout)
        buffer = Buffer(block, dispatcher)
        buffer.readonly = readonly
        return dispatcher.engine.tensor_type(layout, buffer, block.address)

    def from_tensor(
        self, tensor: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        dtype = _dtype_of("from_tensor", tensor, dtype)
        dispatcher = self._on("from_tensor", device)
        if (
            isinstance(tensor, Tensor)
            and tensor.buffer.owner.acting_for("from_tensor") is dispatcher
        ):
            result: Tensor = dispatcher.apply(internal.copy, (tensor, dtype))
            return result
        return self._upload("from_tensor", tensor.to_numpy(), tensor.dtype, device).to_dtype(dtype)

    def empty(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", device: DeviceLike | None = None
    ) -> Tensor:
        return self._on("empty", device).new_tensor("empty", _layout("empty", shape, dtype))

    def full(
        self,
        shape: ShapeLike,
        value: Scalar,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
    ) -> Tensor:
        args = integers("full", "shape", shape), value, dtype
        result: Tensor = self._on("full", device).apply(internal.full, args)
        return result

    def zeros(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", device: DeviceLike | None = None
    ) -> Tensor:
        self._dispatcher.require_ready("zeros")
        return self.full(shape, False, dtype, device)

    def ones(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", device: DeviceLike | None = None
    ) -> Tensor:
        self._dispatcher.require_ready("ones")
        return self.full(shape, True, dtype, device)

    def arange(
        self,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
    ) -> Tensor:
        dispatcher, args = self._on("arange", device), (start, stop, step, dtype)
        if "factory.arange" in dispatcher.engine.extensions:
            result: Tensor = dispatcher.apply(ranges.arange, args)
            return result
        call = ranges.arange.check(*(x.item() if isinstance(x, np.generic) else x for x in args))
        return self._upload("arange", ranges.values(**call.args), call.outputs[0].dtype, device)

    def zeros_like(
        self, tensor: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        dtype = _dtype_of("zeros_like", tensor, dtype)
        return self.zeros(tensor.shape, dtype, device)

    def uniform(
        self,
        shape: ShapeLike,
        low: float = 0,
        high: float = 1,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
    ) -> Tensor:
        layout = _float_layout("uniform", shape, dtype)
        kind, low, high = layout.dtype.numpy, *_finite("uniform", low=low, high=high)
        # Rounding to the dtype must not carry a value out of the interval.
        with np.errstate(over="ignore"):
            least, most = np.array([low, high], np.float64).astype(kind)
        if not (low < high and math.isfinite(least) and math.isfinite(most)):
            raise InvalidArgumentError(f"uniform: [{low}, {high}) is not a finite interval")
        least = np.nextafter(least, kind.type(np.inf)) if float(least) < low else least
        most = np.nextafter(most, kind.type(-np.inf)) if float(most) >= high else most
        if least > most:
            raise InvalidArgumentError(f"uniform: no {layout.dtype} lies in [{low}, {high})")

        def draw(generator: np.random.Generator, count: int) -> NDArray[Any]:
            # In halves, since the interval's length may not fit a float32.
            values = generator.random(count, np.float32) * (high / 2 - low / 2) + low / 2
            return (values * 2).clip(float(least), float(most))

        return self._random("uniform", layout, seed, device, draw)

    def normal(
        self,
        shape: ShapeLike,
        mean: float = 0,
        std: float = 1,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
    ) -> Tensor:
        mean, std = _finite("normal", mean=mean, std=std)
        if std < 0:
            raise InvalidArgumentError(f"normal: std must be zero or more, got {std}")

        def draw(generator: np.random.Generator, count: int) -> NDArray[Any]:
            return generator.standard_normal(count, np.float32) * std + mean

        return self._random("normal", _float_layout("normal", shape, dtype), seed, device, draw)

    def _random(
        self,
        op: str,
        layout: Layout,
        seed: int | None,
        device: DeviceLike | None,
        draw: Callable[[np.random.Generator, int], NDArray[Any]],
    ) -> Tensor:
        if seed is None and current.job.recorder is not None:
            raise GraphError(f"{op}: every replay would repeat these values. Give a seed")
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise InvalidArgumentError(f"{op}: seed must be an integer from 0 up, got {seed!r}")
        dispatcher, generator = self._on(op, device), np.random.default_rng(seed)
        flat = dispatcher.new_tensor(op, layout).reshape(layout.size)
        for start in range(0, layout.size, _RANDOM_BATCH):
            current.job.checkpoint()
            part = flat[start : start + _RANDOM_BATCH]
            with dispatcher.watching(), np.errstate(all="ignore"):
                dispatcher.engine.upload(part, draw(generator, part.size))
        return _constant(flat.alias(layout))

    def kv_cache(
        self,
        pages: int,
        page_size: int,
        kv_heads: int,
        dim: int,
        dtype: DTypeLike = "float32",
        device: DeviceLike | None = None,
        value_dim: int | None = None,
    ) -> Cache:
        if current.job.recorder is not None:
            raise GraphError(
                "kv_cache: a graph would keep this cache's contents from one replay to the next. "
                "Make it before the capture"
            )
        keys, values = (
            _float_layout("kv_cache", (pages, page_size, kv_heads, width), dtype)
            for width in (dim, dim if value_dim is None else value_dim)
        )
        for sizes in keys, values:
            if not sizes.size:
                raise ShapeError(f"kv_cache: every size must be positive, got {sizes.shape}")
        dispatcher = self._on("kv_cache", device)
        pages, page_size, kv_heads, dim = keys.shape
        layout = paged(pages, page_size, kv_heads, dim, keys.dtype, values.shape[-1])
        buffer = dispatcher.reserve("kv_cache", layout, lasting=True)
        cache = Cache(layout, buffer, buffer.block.address)
        if buffer.block.starts_zeroed:  # Pages then become resident only as they are written.
            return cache
        whole = dense((cache.nbytes // keys.dtype.itemsize,), keys.dtype)
        with dispatcher.watching():
            target = Tensor(whole, buffer, cache.address)
            dispatcher.overwrite(target, internal.full, whole.shape, 0, whole.dtype)
        return cache


def _constant(tensor: Tensor) -> Tensor:
    """A graph that is being captured may count on these values."""
    if (recorder := current.job.recorder) is not None:
        recorder.add_constant(tensor)
    return tensor


def _is_finite(value: Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


def _finite(op: str, **numbers: Any) -> list[float]:
    for name, value in numbers.items():
        if not isinstance(value, Real) or not _is_finite(value):
            raise InvalidArgumentError(f"{op}: {name} must be a number, and finite, got {value!r}")
    return [float(value) for value in numbers.values()]


def _layout(op: str, shape: ShapeLike, dtype: DTypeLike) -> Layout:
    sizes = integers(op, "shape", shape)
    try:
        return dense(sizes, DataType.parse(dtype))
    except InvalidArgumentError as error:
        raise type(error)(f"{op}: {error}") from None


def _float_layout(op: str, shape: ShapeLike, dtype: DTypeLike) -> Layout:
    layout = _layout(op, shape, dtype)
    if not layout.dtype.is_float:
        raise DTypeError(f"{op}: dtype must be a float type, got {layout.dtype}")
    return layout


def _dtype_of(op: str, tensor: TensorLike, dtype: DTypeLike | None) -> DataType:
    if not isinstance(tensor, Tensor | TensorLike):
        raise DTypeError(f"{op}: expected a tensor, got {type(tensor).__name__}")
    return DataType.parse(tensor.dtype if dtype is None else dtype)
