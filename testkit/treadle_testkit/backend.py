"""The mock backend: the runtime's own rules, lifecycle and accounting, on a scriptable device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backend import Backend
from treadle.core.jobs import Job
from treadle.engine import Operands
from treadle.ops import Call
from treadle.quant.form import Bytes
from treadle.tensors.tensor import Quantized, Tensor
from treadle_interfaces import (
    BackendCapabilities,
    BackendUnavailableError,
    Device,
    DeviceError,
    DeviceLike,
    ShapeError,
)
from treadle_testkit import gpus
from treadle_testkit.calls import CallLog, CallRecord
from treadle_testkit.custom import MockKernels
from treadle_testkit.engine import NumpyEngine, contents
from treadle_testkit.script import Script, Scripted
from treadle_testkit.tensor import MockTensor, PoisoningFactory


class MockEngine(NumpyEngine):
    """Logs each call, and lets the script act on it, before carrying it out."""

    tensor_type = MockTensor
    calls: CallLog
    script: Script
    gpu: gpus.Gpu
    unavailable: str | None = None
    kernels: MockKernels | None = None

    @property
    def device_name(self) -> str:
        return f"{self.gpu.name if self.device.kind == 'cuda' else 'CPU'} (mock)"

    def begin(self, *details: Any) -> Scripted | None:
        record = CallRecord.of(self.device, *details)
        self.calls.add(record)
        return self.script.play(record)

    def capabilities(self) -> BackendCapabilities:
        if self.unavailable is not None:
            raise BackendUnavailableError(f"{self.name}: {self.unavailable}")
        return super().capabilities()

    def open(self) -> None:
        self.begin("initialize")

    def close(self) -> None:
        if self.kernels is not None:
            self.kernels.clear()
        self.begin("shutdown")

    def synchronize(self) -> None:
        self.begin("synchronize")

    def run(self, call: Call, operands: Operands, job: Job) -> None:
        args, outputs = call.bind(operands)
        fixed = self.begin(call.op, operands[: len(operands) - len(outputs)], args)
        if fixed is None:
            super().run(call, operands, job)
            return
        if callable(fixed):
            result = fixed(**{name: contents(arg) for name, arg in args.items()})
            fixed = result if isinstance(result, tuple) else (result,)
        try:
            self.store(outputs, fixed)
        except ValueError:
            raise ShapeError(
                f"{call.op}: the scripted results, of shapes {[np.shape(x) for x in fixed]}, "
                f"do not fit {list(call.outputs)}"
            ) from None

    def begin_composition(self, call: Call, inputs: Operands) -> None:
        self.begin(call.op, inputs, call.bind(inputs)[0])

    def begin_replay(self) -> None:
        self.begin("replay")

    def upload(self, tensor: Tensor, array: NDArray[Any]) -> None:
        self.begin("upload", [tensor])
        super().upload(tensor, array)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        self.begin("download", [tensor])
        return super().download(tensor)

    def upload_blocks(self, matrix: Quantized, first_row: int, blocks: Bytes) -> None:
        if first_row == 0:
            self.begin("upload", [matrix])
        super().upload_blocks(matrix, first_row, blocks)

    def download_blocks(self, matrix: Quantized) -> Bytes:
        self.begin("download", [matrix])
        return super().download_blocks(matrix)


class MockBackend(Backend):
    """A full backend that computes with NumPy and keeps a GPU's rules.

    `gpu` names one of `GPUS`. `capabilities` replaces some of its fields, as in
    `{"supports_graphs": False}`, or all of them. `unavailable` is a reason why it cannot run.
    `device_count` is the number of GPUs in its machine, of which it drives one.
    """

    engine_type = MockEngine

    def __init__(
        self,
        device: DeviceLike = "cuda:0",
        memory_limit: int | str | None = None,
        capabilities: BackendCapabilities | Mapping[str, Any] | None = None,
        *,
        gpu: str = gpus.DEFAULT_GPU,
        device_count: int | None = None,
        unavailable: str | None = None,
        name: str = "mock",
        calls: CallLog | None = None,
        script: Script | None = None,
    ) -> None:
        device, model = Device(device), gpus.find(gpu)
        can = gpus.describe(model, device, capabilities, device_count)
        engine = self.engine_type(device, can)
        engine.name, engine.gpu, engine.unavailable = name, model, unavailable
        self._calls = engine.calls = CallLog() if calls is None else calls
        self._script = engine.script = Script() if script is None else script
        self._has_several_gpus = device_count is not None and device_count > 1
        if memory_limit is not None:
            from treadle.core.options import Options  # pydantic-settings is slow to import.

            memory_limit = Options.read(name, memory_limit=memory_limit).memory_limit
        super().__init__(engine, memory_limit)
        self.factory = PoisoningFactory(self.dispatcher)
        if can.supports_custom_kernels:
            engine.kernels = MockKernels(self.dispatcher, model, engine.begin)

    @property
    def calls(self) -> CallLog:
        """The log of the GPU that it drives, which `initialize(device)` may change."""
        if self._has_several_gpus:
            return self._calls.for_device(self.engine.device)
        return self._calls

    @property
    def script(self) -> Script:
        """The script of the GPU that it drives."""
        if self._has_several_gpus:
            return self._script.for_device(self.engine.device)
        return self._script


class MockDevice(NamedTuple):
    """One GPU's own log and script."""

    calls: CallLog
    script: Script


class StandIn:
    """A backend factory for the registry: a machine with one mock GPU, or `device_count` of them.

    `calls` and `script` cover every mock that it makes, so a test can script a backend that the
    application has yet to create. `options` go to each new `MockBackend`, and win over the
    application's own.
    """

    def __init__(self, name: str, **options: Any) -> None:
        self.calls, self.script = CallLog(), Script()
        # The test says how many GPUs there are, whichever the application then asks for.
        device_count = Device(options.get("device", "cuda:0")).index + 1
        self.options = {"name": name, "device_count": device_count, **options}
        self.backends: list[MockBackend] = []

    def __call__(self, **options: Any) -> MockBackend:
        given = {name: value for name, value in options.items() if value is not None}
        backend = MockBackend(**given | self.options, calls=self.calls, script=self.script)
        self.backends.append(backend)
        return backend

    def device(self, name: DeviceLike) -> MockDevice:
        """The log and script of one GPU, such as "cuda:1"."""
        device = Device(name)
        if not MockBackend(**self.options).supports_device(device):
            raise DeviceError(
                f"mock: there is no device {device}. For more GPUs, set the option device_count"
            )
        return MockDevice(self.calls.for_device(device), self.script.for_device(device))
