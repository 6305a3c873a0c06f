"""The backend that users create."""

from treadle.backend import Backend
from treadle.core.options import Options
from treadle.cuda.custom import UserKernels
from treadle.cuda.engine import CudaEngine
from treadle_interfaces import Device, DeviceError, DeviceLike


class CudaBackend(Backend):
    """Drives one NVIDIA GPU, `cuda:0` unless told otherwise."""

    def __init__(
        self,
        device: DeviceLike | None = None,
        memory_limit: int | str | None = None,
        **rest: object,
    ) -> None:
        options = Options.read("cuda", memory_limit=memory_limit, **rest)
        device = Device("cuda" if device is None else device)
        if device.kind != "cuda":
            raise DeviceError(f'cuda: {device} is not a CUDA device. Use "cuda:N"')
        engine = CudaEngine(device)
        super().__init__(engine, options.memory_limit)
        engine.kernels = UserKernels(engine, self.dispatcher)
