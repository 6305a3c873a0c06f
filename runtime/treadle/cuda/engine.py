"""The engine: memory, transfers and programs for one GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle.backend.custom import CustomKernels
from treadle.backend.dispatch import Dispatcher
from treadle.core.jobs import Job, current
from treadle.core.layout import MAX_DIMS, AnyLayout, CacheLayout, Layout, QuantLayout, dense
from treadle.cuda import dlpack, driver, selfcheck
from treadle.cuda.driver import Driver, Gpu
from treadle.cuda.launcher import Launcher
from treadle.cuda.packing import Packing
from treadle.cuda.transfers import Transfers
from treadle.engine import EXTENSIONS, Engine, Launch, Program
from treadle.engine.planning import has_planner
from treadle.ops import PUBLIC, Call, internal, products
from treadle.quant import FORMATS
from treadle.quant.form import Bytes
from treadle.tensors.memory import Block
from treadle.tensors.tensor import Operand, Quantized, Tensor
from treadle_interfaces import (
    BackendCapabilities,
    BackendUnavailableError,
    DataType,
    Device,
    DeviceLostError,
    KernelError,
    NotInitializedError,
)

OLDEST_CAPABILITY = 80
_WARM_ROWS = 1, 512


@dataclass
class Session:
    """What the engine holds between `open` and `close`."""

    driver: Driver
    launcher: Launcher
    transfers: Transfers


class CudaEngine(Engine):
    name = "cuda"
    extensions = EXTENSIONS
    joins_neighbours = True
    kernels: CustomKernels[Any]

    def __init__(self, device: Device) -> None:
        self.device = device
        self._gpus: dict[Device, Gpu] = {}
        self._session: Session | None = None

    @property
    def session(self) -> Session:
        if (session := self._session) is None:
            raise NotInitializedError("cuda: the backend has been shut down")
        return session

    def _usable_gpus(self) -> dict[Device, Gpu]:
        if not self._gpus:
            found = driver.find_gpus()
            driver.require("triton")
            usable = [gpu for gpu in found if gpu.capability >= OLDEST_CAPABILITY]
            if not usable:
                seen = ", ".join(f"{gpu.name} ({gpu.capability / 10})" for gpu in found)
                raise BackendUnavailableError(
                    f"cuda: needs a GPU of compute capability {OLDEST_CAPABILITY / 10} or newer, "
                    f'but found {seen or "none"}. Use "cpu"'
                )
            self._gpus = {Device(f"cuda:{gpu.ordinal}"): gpu for gpu in usable}
        return self._gpus

    @property
    def gpu(self) -> Gpu:
        """If the device does not exist another describes the machine, and `initialize` refuses."""
        gpus = self._usable_gpus()
        return gpus.get(self.device) or next(iter(gpus.values()))

    @property
    def device_name(self) -> str:
        with suppress(BackendUnavailableError, KeyError):
            return self._usable_gpus()[self.device].name
        return str(self.device)

    def capabilities(self) -> BackendCapabilities:
        gpu = self.gpu
        return BackendCapabilities(
            supported_dtypes=frozenset(DataType),
            supported_devices=tuple(self._gpus),
            supported_quant_types=frozenset(FORMATS),
            supported_ops=frozenset(PUBLIC),
            max_tensor_dims=MAX_DIMS,
            total_memory=gpu.memory,
            architecture=f"sm_{gpu.capability}",
            extra={"multiprocessors": gpu.processors, "shared_memory": gpu.shared_memory},
            supports_flash_attention=True,
            supports_graphs=True,
            supports_custom_kernels=True,
        )

    def open(self) -> None:
        try:
            own = Driver(self.gpu)
            self._session = Session(own, Launcher(own), Transfers(own))
            selfcheck.run(self)
        except (KernelError, MemoryError) as error:
            reason = f"cuda: {self.device} ({self.gpu.name}) does not start: {error}"
            raise BackendUnavailableError(reason) from error

    def close(self) -> None:
        with suppress(KernelError):
            self.synchronize()
        self.kernels.clear()
        if self._session is not None:
            self._session.driver.close()
        self._session = None

    def synchronize(self) -> None:
        if (session := self._session) is not None:
            session.driver.wait()

    def status(self) -> dict[str, Any]:
        if (session := self._session) is None:
            return {}
        return {"gpu": session.driver.gpu.name, "kernels_loaded": session.launcher.kernels_loaded}

    def prepare(self, call: Call) -> Program | None:
        from treadle.cuda.kernels import PLANNERS, plan_call  # This imports Triton.

        if not has_planner(call, PLANNERS):
            return None
        return self.session.launcher.program(plan_call(call, self.gpu))

    def takes(self, call: Call) -> bool:
        from treadle.cuda.kernels import fusions

        return fusions.takes(call)

    def warm(self, layout: AnyLayout) -> None:
        if len(layout.shape) == 2 and (isinstance(layout, QuantLayout) or layout.dtype.is_float):
            for rows in _WARM_ROWS:
                x = dense((rows, layout.shape[1]), DataType.FLOAT32)
                self.prepare(products.linear.check(x, layout, None, False))

    def link(self, launches: Sequence[Launch]) -> Callable[[Job], None]:
        return self.session.launcher.link(launches)

    def memory(self) -> tuple[int, int]:
        # Asking what is free takes a context, which takes memory, so it waits for `open`.
        total, session = self.gpu.memory, self._session
        try:
            return total, total if session is None else session.driver.free_memory()
        except DeviceLostError:
            return total, 0

    def allocate(self, nbytes: int, lasting: bool) -> Block:
        return self.session.driver.allocate(nbytes)

    def stored_nbytes(self, layout: QuantLayout | CacheLayout) -> int:
        if isinstance(layout, QuantLayout):
            return Packing(layout).nbytes
        return super().stored_nbytes(layout)

    def upload(self, tensor: Tensor, array: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):
            converted = np.ascontiguousarray(array, tensor.dtype.numpy)
        self.session.transfers.upload(tensor.address, converted)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        if not tensor.is_contiguous:
            tensor = tensor.buffer.owner.apply(internal.copy, (tensor, tensor.dtype))
        return self._read(tensor, np.empty(tensor.shape, tensor.dtype.numpy))

    def upload_blocks(self, matrix: Quantized, first_row: int, blocks: Bytes) -> None:
        if blocks.size:
            for offset, array in Packing(matrix.layout).pack(first_row, blocks):
                self.session.transfers.upload(matrix.address + offset, array)

    def download_blocks(self, matrix: Quantized) -> Bytes:
        packing = Packing(matrix.layout)
        stored = self._read(matrix, np.empty(packing.nbytes, np.uint8))
        return packing.unpack(stored) if stored.size else stored

    def _read(self, source: Operand[Any], array: NDArray[Any]) -> NDArray[Any]:
        with cast(Dispatcher, source.buffer.owner).watching():
            self.session.transfers.download(array, source.address)
            if current.job.deferred_checks:  # Or the host could see what a bad index left unset.
                self.session.launcher.faults.raise_any(has_waited=array.size > 0)
        return array

    def import_dlpack(self, source: Any) -> tuple[Layout, Block, bool]:
        return dlpack.share(self.session.driver, source)

    def export_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        return dlpack.export(self.session.driver, tensor, **options)
