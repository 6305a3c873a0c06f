"""Tensors with real values on any device, with no backend and no event loop."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.backend.dispatch import Dispatcher
from treadle.backend.factory import Factory
from treadle.core.layout import Layout
from treadle.tensors import host
from treadle.tensors.tensor import CPU, HOST, Tensor
from treadle_interfaces import (
    ComputeBackend,
    Device,
    DeviceLike,
    DTypeLike,
    ShapeLike,
    TensorLike,
)
from treadle_testkit import gpus
from treadle_testkit.engine import NumpyEngine


class MockTensor(Tensor):
    """A mock's tensor. Those that no backend made move freely, and compute within one device."""

    __slots__ = ()

    @staticmethod
    def zeros(shape: ShapeLike, dtype: DTypeLike = "float32", device: DeviceLike = CPU) -> Tensor:
        return MockTensorFactory(device).zeros(shape, dtype)

    @staticmethod
    def from_f32(data: ArrayLike, shape: ShapeLike, device: DeviceLike = CPU) -> Tensor:
        return MockTensorFactory(device).from_slice(data, shape, "float32")

    @staticmethod
    def from_u32(ids: ArrayLike, shape: ShapeLike, device: DeviceLike = CPU) -> Tensor:
        return MockTensorFactory(device).from_slice(ids, shape, "uint32")

    @property
    def _is_free(self) -> bool:
        return self.buffer.owner in (HOST, *_free_devices.values())

    def to_device(self, target: ComputeBackend | DeviceLike) -> TensorLike:
        if self._is_free and isinstance(target, Device | str) and Device(target) != self.device:
            return MockTensorFactory(target).from_tensor(self)
        return super().to_device(target)

    def to_cpu(self) -> Tensor:
        copy = super().to_cpu()
        return MockTensor(copy.layout, copy.buffer, copy.address) if self._is_free else copy


class PoisoningFactory(Factory):
    """Its `empty` holds NaN or the largest integer, so code that counts on zeros fails."""

    def empty(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", device: DeviceLike | None = None
    ) -> Tensor:
        tensor = super().empty(shape, dtype, device)
        kind = tensor.dtype
        host.view(tensor).fill(np.iinfo(kind.numpy).max if kind.is_integer else np.nan)
        return tensor


class MockTensorFactory(PoisoningFactory):
    """A `TensorFactory` for any device. Fills with no seed of their own follow from `seed`."""

    def __init__(self, device: DeviceLike = CPU, seed: int | None = 0) -> None:
        super().__init__(_free_device(Device(device)))
        self._seeds = np.random.default_rng(seed)

    def _on(self, op: str, device: DeviceLike | None) -> Dispatcher:
        return self._dispatcher if device is None else _free_device(Device(device))

    def _random(
        self,
        op: str,
        layout: Layout,
        seed: int | None,
        device: DeviceLike | None,
        draw: Callable[[np.random.Generator, int], NDArray[Any]],
    ) -> Tensor:
        seed = int(self._seeds.integers(2**63)) if seed is None else seed
        return super()._random(op, layout, seed, device, draw)


_free_devices: dict[Device, Dispatcher] = {}
_free_devices_lock = threading.Lock()


def _free_device(device: Device) -> Dispatcher:
    """The owner of every tensor on `device` that has no backend."""
    with _free_devices_lock:
        if device not in _free_devices:
            engine = NumpyEngine(device, gpus.describe(gpus.find(gpus.DEFAULT_GPU), device))
            engine.tensor_type = MockTensor
            _free_devices[device] = Dispatcher(engine, None)
            _free_devices[device].open(engine.capabilities())
        return _free_devices[device]
